"""Runs a file in LiteRT, onnxruntime or onert. Only the child process imports those."""

from __future__ import annotations

import platform
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from moco_nb.formats.flatbuffer_reader import Flatbuffer
from moco_nb.formats.flatbuffer_schema import schema
from moco_nb.formats.onnx import DTYPE_CODES, SCHEMA
from moco_nb.ir import Array
from moco_nb.ir.dtypes import dtype_name
from moco_nb.ir.names import bare
from moco_nb.verify.running.process import Arrays, CannotRun, Job, Run, Unavailable, guarded


def _lookup(indexes: dict[str, int], name: str) -> int | None:
    return indexes.get(name, indexes.get(bare(name)))


def _read(model: Any, index: int, subgraph: int) -> Any:
    if 0 in (shape := model.TensorSize(index, subgraph)):  # LiteRT cannot read an empty tensor.
        return np.empty(shape, model.TensorType(index, subgraph))
    return model.GetTensor(index, subgraph)


def tflite_ports(plain: Any, job: Job) -> tuple[int, dict[str, int], dict[str, int]]:
    """The subgraph of the job's signature, and the tensor index of each input and each output."""
    key, subgraph = job.selection.signature, 0
    sides = plain.get_input_details(), plain.get_output_details()
    named = [dict(zip(names, details)) for names, details in zip(job.io_names, sides)]
    if key is not None:
        runner = plain.get_signature_runner(key)
        subgraph = runner._subgraph_index
        if subgraph or not any(job.io_names):
            named = [runner.get_input_details(), runner.get_output_details()]
    inputs, outputs = ({name: tensor["index"] for name, tensor in side.items()} for side in named)
    # A fused recurrent layer keeps its state in a tensor, which can be set and read.
    variables = {name: i for name, i in job.variables.items() if i is not None}
    inputs |= variables
    outputs |= {job.state[name]: i for name, i in variables.items() if name in job.state}
    return subgraph, inputs, outputs


def feed_tflite(
    model: Any, subgraph: int, inputs: dict[str, int], feeds: Arrays, is_new: bool
) -> None:
    """Resizes and sets the inputs of the interpreter that LiteRT's public class wraps."""
    arrays = {_lookup(inputs, name): array for name, array in feeds.items()}
    if None in arrays:
        raise CannotRun("it cannot feed an inner tensor or a variable")
    resized = [i for i, x in arrays.items() if tuple(model.TensorSize(i, subgraph)) != x.shape]
    for index in resized:
        model.ResizeInputTensor(index, np.array(arrays[index].shape, np.int32), False, subgraph)
    if resized or is_new:
        model.AllocateTensors(subgraph)
    for index, array in arrays.items():
        model.SetTensor(index, array, subgraph)


def _with_inputs(path: str, subgraph: int, tensors: set[int]) -> str:
    """Writes a copy of a TFLite file in which these tensors are inputs, and gives its path."""
    import flatbuffers
    from ai_edge_litert.schema_py_generated import ModelT

    model, builder = ModelT.InitFromPackedBuf(Path(path).read_bytes()), flatbuffers.Builder()
    graph = model.subgraphs[subgraph]
    graph.operators = [each for each in graph.operators if tensors.isdisjoint(each.outputs)]
    graph.inputs = [*graph.inputs, *tensors]
    builder.Finish(model.Pack(builder), b"TFL3")
    (copy := Path(path).with_name("fed.tflite")).write_bytes(builder.Output())
    return str(copy)


def open_tflite(job: Job) -> Run:
    from ai_edge_litert.interpreter import Interpreter

    plain = Interpreter(path := job.path)
    subgraph, inputs, outputs = tflite_ports(plain, job)
    if job.draws:
        named = {tensor["name"]: tensor["index"] for tensor in plain.get_tensor_details(subgraph)}
        drawn = {name: named[name] for name in job.draws if name in named}
        inputs, path = inputs | drawn, _with_inputs(path, subgraph, set(drawn.values()))
    hidden = {job.state.get(name) for name in job.variables}
    has_inner = any(_lookup(outputs, name) is None for name in job.wanted if name not in hidden)
    inner = plain.get_tensor_details(subgraph) if has_inner else []
    counts = Counter(tensor["name"] for tensor in inner)
    tensors = {t["name"]: t["index"] for t in inner if counts[t["name"]] == 1} | outputs
    wanted = {name: i for name in job.wanted if (i := _lookup(tensors, name)) is not None}
    model: Any = None

    def run(feeds: Arrays, continues: bool) -> Arrays:
        nonlocal model
        if not continues:  # Only a new interpreter has every variable at its first value.
            model = Interpreter(path, experimental_preserve_all_tensors=has_inner)
            model = model._interpreter  # The public class can address only the first subgraph.
        feed_tflite(model, subgraph, inputs, feeds, is_new=not continues)
        model.Invoke(subgraph)
        return {name: _read(model, index, subgraph) for name, index in wanted.items()}

    return run


def _read_names(node: Any) -> Iterator[str]:
    """The names that a NodeProto reads, with those that its subgraphs take from outside."""
    yield from node.input
    for attribute in node.attribute:
        yield from (output.name for output in attribute.g.output)
        for inner in attribute.g.node:
            yield from _read_names(inner)


def _cut(graph: Any, feeds: Arrays, wanted: tuple[str, ...]) -> None:
    """Makes the feeds a GraphProto's inputs, in any shape, and the wanted tensors its outputs."""
    known = {*feeds, *(tensor.name for tensor in graph.initializer)}
    known.update(name for node in graph.node for name in node.output)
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


def onnx_options(job: Job) -> Any:
    """Options for a quiet session that is given the file's bytes, and finds any data beside it."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    folder = str(Path(job.path).parent)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    return options


def _as_tensor(result: Any) -> Any:
    """A classifier's list of maps is a matrix in our graphs."""
    is_maps = isinstance(result, list) and all(isinstance(row, dict) for row in result)
    return np.array([list(row.values()) for row in result], np.float32) if is_maps else result


def open_onnx(job: Job) -> Run:
    import onnxruntime

    options = onnx_options(job)
    session: Any = None

    def run(feeds: Arrays, continues: bool) -> Arrays:
        nonlocal session
        if session is None:
            model = Path(job.path).read_bytes()
            if job.is_cut:
                proto = SCHEMA.parse("ModelProto", model)
                _cut(proto.graph, feeds, job.wanted)
                model = proto.SerializeToString()
            providers = ["CPUExecutionProvider"]
            session = guarded(CannotRun, onnxruntime.InferenceSession, model, options, providers)
        names = [output.name for output in session.get_outputs()]
        results = session.run(None, feeds)
        return dict(zip(names, map(_as_tensor, results)))

    return run


def _with_signature_first(path: Path, key: str | None) -> Path:
    """The Circle file, or a copy in which the signature's subgraph and the first change places."""
    file = Flatbuffer(memoryview(data := bytearray(path.read_bytes())), schema("circle"))
    root = file.root("Model")
    indexes = {table["signature_key"]: table["subgraph_index"] for table in root["signature_defs"]}
    if not (index := indexes.get(key)):
        return path
    # Each entry of the vector is the distance from that entry to its subgraph.
    entries = np.frombuffer(data, "<u4", index + 1, root.position_of("subgraphs") + 4)
    entries[0], entries[index] = entries[index] + 4 * index, entries[0] - 4 * index
    (moved := path.with_name("reordered.circle")).write_bytes(data)
    return moved


def _lacks_instructions(path: Path) -> bool:
    """The kernels for GGML_Q4_0 in onert's x86-64 wheel were compiled for AVX-512 alone."""
    if platform.machine() != "x86_64" or "avx512bw" in Path("/proc/cpuinfo").read_text():
        return False
    graphs = Flatbuffer(memoryview(path.read_bytes()), schema("circle")).root("Model")["subgraphs"]
    return any(tensor["type"] == "ggml_q4_0" for graph in graphs for tensor in graph["tensors"])


def _resize_inputs(session: Any, arrays: list[Array]) -> None:
    """Only an input whose shape changes is declared anew, as that fails for some."""
    for index, array in enumerate(arrays):
        if tuple((info := session.input_tensorinfo(index)).dims) == array.shape:
            continue
        info.rank, info.dims = array.ndim, list(array.shape)
        try:
            session.set_input_tensorinfo(index, info)
        except Exception:
            if array.dtype != np.uint8:
                raise
            raise Unavailable("its Python interface cannot resize a uint8 input") from None


def open_circle(job: Job) -> Run:
    """onert runs only a file's first subgraph, and knows its tensors only by position.

    Its `infer` method can feed no scalar and no uint8, so the session beneath is used.
    """
    from onert.native.libnnfw_api_pybind import infer, prepare_config

    inputs, outputs = job.io_names
    path = _with_signature_first(Path(job.path), job.selection.signature)
    if _lacks_instructions(path):
        raise Unavailable("its kernels for GGML_Q4_0 need a processor with AVX-512")
    session: Any = None

    def run(feeds: Arrays, continues: bool) -> Arrays:
        nonlocal session
        if feeds.keys() != set(inputs):
            raise CannotRun("it cannot feed an inner tensor or a variable")
        arrays = [np.asarray(feeds[name], order="C") for name in inputs]
        session = session if continues else infer.nnfw_session(str(path), "cpu")
        _resize_inputs(session, arrays)
        if not continues:
            session.set_prepare_config(prepare_config.ENABLE_INTERNAL_OUTPUT_ALLOC)
            session.prepare()
        for index, array in enumerate(arrays):
            session.set_input(index, array)
        session.run()
        return {name: np.array(session.get_output(index)) for index, name in enumerate(outputs)}

    return run
