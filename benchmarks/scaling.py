"""How time and memory grow with the nodes, the weights and the number of conversions.

    python benchmarks/scaling.py [--nodes 10000] [--past-2gb]

Each figure is from a process of its own, and leaves out what a tiny model costs.
"""

from __future__ import annotations

import argparse
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

import moco_nb as mn
from moco_nb import examples
from moco_nb.formats.tensorflow import SCHEMA

FLOAT = 1


class GraphDef:
    def __init__(self, width: int = 4) -> None:
        self.proto = SCHEMA["GraphDef"]()
        x = self.proto.node.add(name="x", op="Placeholder")
        x.attr["dtype"].type = FLOAT
        for size in (1, width):
            x.attr["shape"].shape.dim.add(size=size)

    def add(self, name: str, op: str, *inputs: str) -> str:
        self.proto.node.add(name=name, op=op, input=inputs).attr["T"].type = FLOAT
        return name

    def const(self, name: str, array: np.ndarray) -> str:
        node = self.proto.node.add(name=name, op="Const")
        node.attr["dtype"].type = node.attr["value"].tensor.dtype = FLOAT
        node.attr["value"].tensor.tensor_content = array.astype("float32").tobytes()
        for size in array.shape:
            node.attr["value"].tensor.tensor_shape.dim.add(size=size)
        return name


def chain(count: int, scope: Callable[[int], str] = lambda i: "") -> bytes:
    graph, x = GraphDef(), "x"
    for i in range(count):
        x = graph.add(f"{scope(i)}n{i}", ("Tanh", "Identity", "Sin")[i % 3], x)
    return graph.proto.SerializeToString()


def deep_scopes(count: int) -> bytes:
    return chain(count, lambda i: "".join(f"s{i >> bit & 1}/" for bit in range(20, 0, -1)))


def fan(count: int) -> bytes:
    graph = GraphDef()
    scaled = [
        graph.add(f"n{i}", "Mul", "x", graph.const(f"c{i}", np.full(4, i + 2)))
        for i in range(count // 3)
    ]
    graph.add("y", "AddN", *scaled)
    graph.proto.node[-1].attr["N"].i = len(scaled)
    return graph.proto.SerializeToString()


def nested_loops(count: int) -> bytes:
    def nest(b: mn.Builder, x: Any, depth: int) -> Any:
        def body(b: mn.Builder, i: Any, y: Any) -> list[Any]:
            return [b.add(i, 1), b.tanh(nest(b, y, depth - 1) if depth > 1 else y)]

        return b.while_loop(lambda b, i, y: b.less(i, 2), body, [b.const(0), x])[1]

    b = mn.Builder()
    x = b.input("x", "float32", [1, 4])
    for _ in range(count // 16):
        x = nest(b, x, 4)
    return bytes(mn.convert(b.graph({"y": x}), to="tflite"))


def built(build: Callable[[mn.Builder, Any], Any], shape: list[int]) -> bytes:
    """An ONNX file of `build(builder, input)`, with the passes off that would shorten it."""
    b = mn.Builder()
    graph = b.graph({"y": build(b, b.input("x", "float32", shape))})
    passes = "merge_concats", "merge_reshapes", "merge_transposes", "move_pointwise", "fold_padding"
    return bytes(mn.convert(graph, to="onnx", skip_passes=passes))


def strided_convolutions(count: int) -> bytes:
    """All read one tensor, and all go into one concat."""

    def build(b: mn.Builder, x: Any) -> Any:
        kernels = np.random.default_rng(0).random((count // 4, 2, 2, 1, 1), "float32")
        x = b.tanh(x)
        return b.concat(
            [b.conv(x, b.const(w), strides=(2, 2), channels_last=False) for w in kernels], 1
        )

    return built(build, [1, 2, 4, 4])


def pieces_of_a_concat(count: int) -> bytes:
    def build(b: mn.Builder, x: Any) -> Any:
        parts = count // 5
        whole = b.concat([b.mul(x, i + 2) for i in range(parts)], 0)
        slices = [b.slice_axis(whole, 0, i, i + 1) for i in range(parts)]
        splits = [b.split(whole, 0, [i, parts - i])[0] for i in range(1, parts)]
        return b.concat([*slices[::-1], *[b.reduce_max(x, [0], True) for x in splits]], 1)

    return built(build, [1, 4])


def shared_constant(count: int) -> bytes:
    def build(b: mn.Builder, x: Any) -> Any:
        matrix = b.const(np.random.default_rng(0).random((4, 4), "float32"))
        for _ in range(count // 2):
            x = b.tanh(b.matmul(x, matrix))
        return x

    return built(build, [1, 4])


def moves(count: int) -> bytes:
    """A long run of each op that only moves data."""
    steps = (
        lambda b, x, first: b.transpose(x, (1, 2, 0)),
        lambda b, x, first: b.reshape(x, [x.shape[2], *x.shape[:2]]),
        lambda b, x, first: b.pad(x, [(1, 0), (0, 0), (0, 0)]),
        lambda b, x, first: b.concat([x, b.slice_axis(first, 0, 0, 1)], 0),
        lambda b, x, first: b.slice_axis(x, 0, 1),
    )

    def build(b: mn.Builder, x: Any) -> Any:
        for step in steps:
            first = x
            for _ in range(count // len(steps)):
                x = step(b, x, first)
        return x

    return built(build, [2, 3, 4])


def weights(count: int) -> bytes:
    """4 MB for each 1,000 of `count`."""
    graph, x, rng = GraphDef(1000), "x", np.random.default_rng(0)
    for i in range(max(count // 1000, 1)):
        matrix = graph.const(f"w{i}", rng.normal(0, 0.03, (1000, 1000)))
        x = graph.add(f"t{i}", "Tanh", graph.add(f"m{i}", "MatMul", x, matrix))
    return graph.proto.SerializeToString()


GRAPHS = (
    *(chain, fan, deep_scopes, nested_loops),
    *(strided_convolutions, pieces_of_a_concat, shared_constant, moves),
)


def status_megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def cost(path: Path, to: str) -> tuple[float, float]:
    """Seconds, and growth of the peak memory in MB."""
    mn.convert(chain(3), to).save(path.with_name("out"))
    before, start = status_megabytes("VmHWM"), time.perf_counter()
    mn.convert(path, to).save(path.with_name("out"))
    return time.perf_counter() - start, status_megabytes("VmHWM") - before


def drawing_time() -> float:
    model, start = chain(20_000), time.perf_counter()
    mn.load(model)._repr_html_()
    return time.perf_counter() - start


def growth_over_conversions() -> float:
    sizes = []
    for _ in range(220):
        bytes(mn.convert(examples.digits()))
        sizes.append(status_megabytes("RssAnon"))
    return sizes[-1] - sizes[19]


def write_large_onnx(path: Path, layers: int = 48, width: int = 4000) -> None:
    """3 GB of dense layers, written by the onnx library with external data."""
    from onnx import TensorProto, helper, save

    rng, nodes, tensors = np.random.default_rng(0), [], []
    with path.with_suffix(".data").open("wb") as data:
        for i in range(layers):
            tensor = TensorProto(
                name=f"w{i}", dims=[width, width], data_type=FLOAT, data_location=1
            )
            place = {
                "location": Path(data.name).name,
                "offset": data.tell(),
                "length": 4 * width**2,
            }
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            data.write(rng.standard_normal((width, width), "float32") / np.float32(width**0.5))
            tensors.append(tensor)
            nodes.append(helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"m{i}"]))
            nodes.append(helper.make_node("Tanh", [f"m{i}"], [f"x{i + 1}"]))
    ends = ([helper.make_tensor_value_info(f"x{i}", FLOAT, [1, width])] for i in (0, layers))
    graph = helper.make_graph(nodes, "large", *ends, tensors)
    save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)]), path)


def convert_large(source: Path, destination: Path) -> tuple[float, float]:
    """Seconds, and the most anonymous memory seen, in MB."""
    seen, done = [0.0], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            seen.append(status_megabytes("RssAnon"))

    threading.Thread(target=watch).start()
    start = time.perf_counter()
    try:
        mn.convert(source, destination.suffix[1:]).save(destination)
    finally:
        done.set()
    return time.perf_counter() - start, max(seen)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=10_000, help="the smaller of the two sizes")
    parser.add_argument("--past-2gb", action="store_true", help="needs 12 GB of disk")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print(
            "| Graph | To | Smaller | Ten times larger | Time | Memory |\n|---|---|---|---|---|---|"
        )
        for make in (*GRAPHS, weights):
            paths = [Path(folder, name) for name in ("small", "large")]
            for path, factor in zip(paths, (1, 10)):
                path.write_bytes(in_new_process(make, arguments.nodes * factor))
            for to in ("tflite", "onnx"):
                small, large = (min(in_new_process(cost, p, to) for _ in range(2)) for p in paths)
                cells = [f"{seconds:.2f} s, {size:.0f} MB" for seconds, size in (small, large)]
                cells += [f"{b / a:.1f}x" for a, b in zip(small, large)]
                print(
                    f"| {make.__name__.replace('_', ' ')} | {to} | {' | '.join(cells)} |",
                    flush=True,
                )
        print(f"\n200 conversions grow memory by {in_new_process(growth_over_conversions):.1f} MB.")
        print(f"A graph of 20,000 nodes loads and draws in {in_new_process(drawing_time):.1f} s.")
        if arguments.past_2gb:
            write_large_onnx(source := Path(folder, "source.onnx"))
            for to in ("tflite", "onnx"):
                converted = Path(folder, f"converted.{to}")
                seconds, size = in_new_process(convert_large, source, converted)
                verdict = "matches" if mn.compare(source, converted).ok else "DOES NOT MATCH"
                print(f"3 GB to {to}: {seconds:.1f} s, {size:.0f} MB anonymous; {verdict}.")


if __name__ == "__main__":
    main()
