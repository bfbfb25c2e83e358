"""Runs a file in LiteRT, onnxruntime or onert. Only the child process imports those."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from moco_nb.formats.onnx import DTYPE_CODES, SCHEMA
from moco_nb.ir.dtypes import dtype_name
from moco_nb.ir.names import bare
from moco_nb.verify.jobs import Arrays, CannotRun, Job, Run, complaint


def _by_key(details: dict[str, Any]) -> dict[str, int]:
    return {key: detail["index"] for key, detail in details.items()}


def _by_name(details: list[Any]) -> dict[str, int]:
    """The tensors whose names are distinct."""
    counts = Counter(detail["name"] for detail in details)
    return {detail["name"]: detail["index"] for detail in details if counts[detail["name"]] == 1}


def _lookup(indexes: dict[str, int], name: str) -> int | None:
    return indexes.get(name, indexes.get(bare(name)))


def _read(model: Any, index: int, subgraph: int) -> Any:
    if 0 in (shape := model.TensorSize(index, subgraph)):  # LiteRT will not read an empty tensor
        return np.empty(shape, model.TensorType(index, subgraph))
    return model.GetTensor(index, subgraph)


def open_tflite(job: Job) -> Run:
    from ai_edge_litert.interpreter import Interpreter

    plain = Interpreter(job.path)
    subgraph, inputs, outputs = 0, {}, {}
    if signatures := plain.get_signature_list():
        runner = plain.get_signature_runner(job.details["signature"] or next(iter(signatures)))
        subgraph = runner._subgraph_index
        inputs, outputs = _by_key(runner.get_input_details()), _by_key(runner.get_output_details())
    if not subgraph and "ends" in job.details:  # tensors may have no names, or the same ones
        sides = zip(job.details["ends"], (plain.get_input_details(), plain.get_output_details()))
        inputs, outputs = (_by_key(dict(zip(names, details))) for names, details in sides)
    # A fused recurrent layer keeps its state in a tensor, which can be set and read.
    variables = {name: i for name, i in job.details.get("variables", {}).items() if i is not None}
    inputs |= variables
    outputs |= {after: variables[n] for n, after in job.details.get("state", ()) if n in variables}
    hidden = {after for _, after in job.details.get("state", ())}
    has_inner = any(_lookup(outputs, name) is None for name in set(job.wanted) - hidden)
    tensors = _by_name(plain.get_tensor_details(subgraph) if has_inner else []) | outputs
    wanted = {name: i for name in job.wanted if (i := _lookup(tensors, name)) is not None}
    model: Any = None

    def run(feeds: Arrays, continues: bool) -> Arrays:
        nonlocal model
        if not continues:  # Only a new interpreter has every variable at its first value.
            model = Interpreter(job.path, experimental_preserve_all_tensors=has_inner)
            model = model._interpreter  # The public class can address only the first subgraph.
        arrays = {_lookup(inputs, name): array for name, array in feeds.items()}
        if None in arrays:
            raise CannotRun("it cannot feed an inner tensor or a variable")
        resized = [i for i, x in arrays.items() if tuple(model.TensorSize(i, subgraph)) != x.shape]
        for index in resized:
            model.ResizeInputTensor(index, np.array(arrays[index].shape, np.int32), False, subgraph)
        if resized or not continues:
            model.AllocateTensors(subgraph)
        for index, array in arrays.items():
            model.SetTensor(index, array, subgraph)
        model.Invoke(subgraph)
        return {name: _read(model, index, subgraph) for name, index in wanted.items()}

    return run


def _read_names(node: Any) -> Iterator[str]:
    """With what its subgraphs take from outside."""
    yield from node.input
    for attribute in node.attribute:
        yield from (output.name for output in attribute.g.output)
        for inner in attribute.g.node:
            yield from _read_names(inner)


def _cut(graph: Any, feeds: Arrays, wanted: tuple[str, ...]) -> None:
    """Makes the feeds a GraphProto's inputs, in any shape, and the wanted tensors its outputs."""
    known = {
        *feeds,
        *(t.name for t in graph.initializer),
        *(o for n in graph.node for o in n.output),
    }
    outputs = [name for name in wanted if name in known]
    live, kept = set(outputs) - feeds.keys(), []
    for node in reversed(graph.node):
        if not live.isdisjoint(node.output):
            live |= set(_read_names(node)) - feeds.keys() - {""}
            node.output[:] = [f"{name}/unused" if name in feeds else name for name in node.output]
            kept.append(node)
    declared = [value for value in graph.input if value.name in live]
    for field in ("node", "input", "output", "value_info"):
        graph.ClearField(field)
    graph.node.extend(reversed(kept))
    graph.input.extend(declared)
    for name, array in feeds.items():
        graph.input.add(name=name).type.tensor_type.elem_type = DTYPE_CODES[dtype_name(array.dtype)]
    for name in outputs:
        graph.output.add(name=name)


def open_onnx(job: Job) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    folder = job.details.get("folder") or str(Path(job.path).parent)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    session = None

    def run(feeds: Arrays, continues: bool) -> Arrays:
        nonlocal session
        if session is None:
            model = Path(job.path).read_bytes()
            if job.details.get("is_cut"):
                proto = SCHEMA.parse("ModelProto", model)
                _cut(proto.graph, feeds, job.wanted)
                model = proto.SerializeToString()
            try:
                session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
            except Exception as error:
                raise CannotRun(complaint(error)) from None
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(None, feeds)))

    return run


def open_circle(job: Job) -> Run:
    """onert knows tensors only by position."""
    import onert

    inputs, outputs = job.details["ends"]
    session: Any = None

    def run(feeds: Arrays, continues: bool) -> Arrays:
        nonlocal session
        if feeds.keys() != set(inputs):
            raise CannotRun("it cannot feed an inner tensor or a variable")
        session = session if continues else onert.infer.session(job.path, "cpu")
        results = session.infer([feeds[name] for name in inputs])
        return dict(zip(outputs, map(np.array, results)))

    return run
