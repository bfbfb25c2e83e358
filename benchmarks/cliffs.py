"""Surveys where LiteRT and onnxruntime run an op far slower than others of its family.

    python benchmarks/cliffs.py [FAMILY ...] [--to tflite onnx] [--modes float dynamic int8]

Each case is a graph of one op, converted twice: "plain" without the passes that avoid cliffs, and
"steered" with them. A row gives the median time on one thread, as picoseconds for each
multiply-add or, for an op that has none, for each byte read and written. "!" marks a case that
takes over three times its family's median, and the last column has what XNNPACK did not take.
"""

import argparse
import statistics
import time
import warnings
from collections import defaultdict

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter

import moco_nb as mn
from moco_nb.canonical.cost import multiply_adds
from moco_nb.targets.profiles.xnnpack import refusal, unpacks_constant

STEERING = {
    "tflite": ["simplify_attention", "tune_for_xnnpack", "stay_in_xnnpack"],
    "onnx": ["simplify_attention"],
}
CLIFF = 3
CASES = defaultdict(dict)
rng = np.random.default_rng(0)


def weights(b, *shape):
    return b.const(rng.normal(0, 0.1, shape).astype("float32"))


def case(family, name, build, *shapes):
    CASES[family][name] = build, shapes


def convolution(family, size, inputs, outputs, kernel, stride=1, groups=1, dilation=1):
    def build(b, x):
        layer = weights(b, outputs, *kernel, inputs // groups), weights(b, outputs)
        geometry = {"strides": (stride, stride), "dilations": (dilation, dilation)}
        return b.conv(x, *layer, padding="same", groups=groups, **geometry)

    extras = {"stride": stride, "dilation": dilation, "groups": groups if groups < inputs else 1}
    name = f"{kernel[0]}x{kernel[1]}, {size}x{size}x{inputs} to {outputs}"
    name += "".join(f", {key} {n}" for key, n in extras.items() if n > 1)
    case(family, name, build, [1, size, size, inputs])


for size, channels in (112, 16), (56, 96), (14, 384), (7, 768):
    for kernel in (3, 3), (5, 5), (7, 7), (9, 9), (1, 31):
        convolution("depthwise", size, channels, channels, kernel, groups=channels)
convolution("depthwise", 56, 96, 96, (7, 7), stride=2, groups=96)
convolution("depthwise", 56, 96, 96, (3, 3), groups=96, dilation=2)
convolution("depthwise", 56, 96, 192, (3, 3), groups=96)
for size, inputs, outputs in [
    *[(112, 16, 96), (112, 32, 16), (56, 11, 11), (56, 24, 144), (56, 144, 24), (56, 64, 256)],
    *[(28, 32, 32), (28, 192, 32), (14, 64, 384), (14, 1024, 256), (7, 960, 320), (1, 1152, 48)],
]:
    convolution("pointwise", size, inputs, outputs, (1, 1))
for size, inputs, outputs in (112, 8, 8), (56, 16, 16), (56, 64, 64), (28, 128, 32), (7, 512, 512):
    convolution("convolution", size, inputs, outputs, (3, 3))
for outputs, kernel, stride in (32, 3, 2), (64, 7, 2), (96, 4, 4), (384, 14, 14):
    convolution("convolution", 224, 3, outputs, (kernel, kernel), stride)
for groups in 2, 8, 32:
    convolution("convolution", 28, 256, 256, (3, 3), groups=groups)
for rows, inputs, outputs in [
    *[(1, 768, 3072), (49, 32, 32), (128, 384, 1536), (128, 3072, 768), (3136, 32, 32)],
    *[(3136, 32, 128), (3136, 128, 32), (3136, 96, 384)],
]:
    case(
        "dense",
        f"{rows}x{inputs} to {outputs}",
        lambda b, x, shape=(outputs, inputs): b.dense(x, weights(b, *shape)),
        [1, rows, inputs],
    )
for heads, rows, keys, size in (12, 128, 128, 64), (6, 1500, 1500, 64), (9, 1, 1024, 64):
    for transposed in False, True:
        case(
            "matmul",
            f"{heads} of {rows}x{size} by {keys}{', transposed' * transposed}",
            lambda b, x, y, transposed=transposed: b.matmul(x, y, transpose_y=transposed),
            [1, heads, rows, size],
            [1, heads, keys, size] if transposed else [1, heads, size, keys],
        )
case(
    "matmul",
    "9 of 1x64 by 3 repeated of 1024",
    lambda b, x, y: b.matmul(
        x, b.reshape(b.broadcast_to(y, [1, 3, 3, 1024, 64]), [1, 9, 1024, 64]), transpose_y=True
    ),
    [1, 9, 1, 64],
    [1, 3, 1, 1024, 64],
)

IMAGE = [1, 56, 56, 96]
for name in [
    "relu",
    "sigmoid",
    "tanh",
    "gelu",
    "hard_swish",
    "elu",
    "softplus",
    "exp",
    "erf",
    "abs",
    "floor",
    "sin",
]:
    case("elementwise", name, lambda b, x, name=name: getattr(b, name)(x), IMAGE)
for name in ["add", "mul", "div", "maximum", "squared_difference"]:
    for other, shape in {"whole": IMAGE, "channels": [96], "pixels": [1, 56, 56, 1]}.items():
        case("elementwise", f"{name}, {other}", getattr(mn.Builder, name), IMAGE, shape)
case("elementwise", "mul, pixels of 4", mn.Builder.mul, [1, 224, 224, 4], [1, 224, 224, 1])
case("elementwise", "where", lambda b, x, y: b.where(b.less(x, y), x, 0), IMAGE, IMAGE)
case("elementwise", "pow", lambda b, x: b.pow(b.abs(x), 1.7), IMAGE)
for shape in [3136, 32], [784, 384], [6, 1500, 1500], [192, 49, 49], [50176, 4]:
    size = "x".join(map(str, shape))
    case("reduction", f"mean, {size}", lambda b, x: b.reduce_mean(x, [-1], True), shape)
    case("reduction", f"softmax, {size}", lambda b, x: b.softmax(x), shape)
    case("reduction", f"log_softmax, {size}", lambda b, x: b.log_softmax(x), shape)
    case("reduction", f"norm, {size}", lambda b, x: b.layer_norm(x, None, None, [-1], 1e-5), shape)
case("reduction", "mean over pixels", lambda b, x: b.reduce_mean(x, [1, 2], True), IMAGE)
case("reduction", "argmax", lambda b, x: b.argmax(x, -1), IMAGE)
for name in "max_pool", "avg_pool":
    for kernel, stride, padding in (
        (3, 1, "same"),
        (3, 2, "same"),
        (3, 2, [(1, 1)] * 2),
        (1, 2, "valid"),
    ):
        case(
            "pool",
            f"{name} {kernel}x{kernel}, stride {stride}, {padding}",
            lambda b, x, how=(name, kernel, stride, padding): getattr(b, how[0])(
                x, (how[1],) * 2, strides=(how[2],) * 2, padding=how[3]
            ),
            IMAGE,
        )
case("pool", "max_pool 13x13", lambda b, x: b.max_pool(x, (13, 13), padding="same"), IMAGE)
for name, build in {
    "transpose to channels first": lambda b, x: b.transpose(x, (0, 3, 1, 2)),
    "transpose rows and columns": lambda b, x: b.transpose(x, (0, 2, 1, 3)),
    "pad": lambda b, x: b.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]),
    "pad with ones": lambda b, x: b.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], 1),
    "pad by reflection": lambda b, x: b.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], mode="reflect"),
    "slice": lambda b, x: b.slice_axis(x, 3, 0, 48),
    "slice with a step": lambda b, x: b.slice_axis(x, 2, 0, 56, 2),
    "slice channels with a step": lambda b, x: b.slice_axis(x, 3, 0, 96, 2),
    "split evenly": lambda b, x: b.split(x, 3, 2),
    "split in six": lambda b, x: b.split(x, 3, 6),
    "split unevenly": lambda b, x: b.split(x, 3, [32, 64]),
    "concat of 2": lambda b, x: b.concat([x] * 2, 3),
    "concat of 6": lambda b, x: b.concat([x] * 6, 3),
    "stack": lambda b, x: b.stack([x, x], 3),
    "tile": lambda b, x: b.tile(x, [1, 1, 1, 2]),
    "broadcast": lambda b, x: b.broadcast_to(b.unsqueeze(x, [3]), [1, 56, 56, 3, 96]),
    "reverse": lambda b, x: b.reverse(x, [2]),
    "gather channels": lambda b, x: b.gather(x, rng.permutation(96), 3),
    "depth to space": lambda b, x: b.depth_to_space(x, 2),
    "space to depth": lambda b, x: b.space_to_depth(x, 2),
    "resize, nearest": lambda b, x: b.resize(x, [112, 112], "nearest", "asymmetric"),
    "resize, linear": lambda b, x: b.resize(x, [112, 112], "linear", "half_pixel"),
}.items():
    case("movement", name, build, IMAGE)


def graph_of(build, shapes):
    b = mn.Builder()
    return b.graph(build(b, *[b.input(f"x{i}", "float32", s) for i, s in enumerate(shapes)]))


def work(graph):
    """The multiply-adds, or else the bytes that the graph reads and writes."""
    ports = (*graph.inputs, *graph.outputs)
    return sum(map(multiply_adds, graph.nodes)) or sum(4 * value.type.size for value in ports)


def runner(result, feeds):
    if result.options.to == "onnx":
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(bytes(result), options)
        named = {port.name: feed for port, feed in zip(session.get_inputs(), feeds)}
        return lambda: session.run(None, named)
    interpreter = Interpreter(model_content=bytes(result), num_threads=1)
    interpreter.allocate_tensors()
    for port, feed in zip(interpreter.get_input_details(), feeds):
        interpreter.set_tensor(port["index"], feed)
    return interpreter.invoke


def median_seconds(calls, budget=0.1):
    """Runs the calls in turn, so that a change in the machine's speed meets all alike."""
    rounds, start = [], time.perf_counter()
    while len(rounds) < 7 or time.perf_counter() - start < budget:
        marks = [time.perf_counter()]
        for call in calls:
            call()
            marks.append(time.perf_counter())
        rounds.append(np.diff(marks))
    return np.median(rounds[2:], axis=0)


def outside_delegate(result):
    if result.options.to == "onnx":
        return ""
    unpacked, left = set(), set()
    for node in result.graph.nodes:
        if unpacks_constant(node, unpacked):
            unpacked.update(node.outputs)
        elif refusal(node, unpacked):
            left.add(node.op.name)
    return " ".join(sorted(left))


def survey(family, to, mode):
    rows = []
    for name, (build, shapes) in CASES[family].items():
        graph = graph_of(build, shapes)
        feeds = [rng.uniform(0.1, 1, shape).astype("float32") for shape in shapes]
        keywords = {"to": to, "quantize": None if mode == "float" else mode}
        if mode.startswith("int"):
            keywords["calibration"] = [feeds]
        results = [mn.convert(graph, skip_passes=skip, **keywords) for skip in (STEERING[to], ())]
        seconds = median_seconds([runner(result, feeds) for result in results])
        rows.append((name, seconds, seconds / work(graph) * 1e12, outside_delegate(results[1])))
    usual = statistics.median(rates[1] for _, _, rates, _ in rows)
    print(f"\n{family}, {to}, {mode}: median {usual:.1f} ps")
    for name, seconds, rates, outside in rows:
        cells = [f"{rate:8.1f}{'!' if rate > CLIFF * usual else ' '}" for rate in rates]
        print(
            f"  {name:44} {seconds[1] * 1e6:9.0f} us  plain{cells[0]} steered{cells[1]} {outside}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(CASES))
    parser.add_argument("--to", nargs="+", default=list(STEERING), choices=list(STEERING))
    parser.add_argument("--modes", nargs="+", default=["float", "dynamic", "int8"])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for family in arguments.families or CASES:
        for to in arguments.to:
            for mode in arguments.modes:
                has_weights = family in ("depthwise", "pointwise", "convolution", "dense")
                if has_weights or mode not in ("dynamic", "float16"):
                    survey(family, to, mode)
