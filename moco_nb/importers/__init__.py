"""From a file or a live object to a graph in its own framework's dialect.

An importer is a module with `read(source, selection) -> Graph`, which reads one signature and lists
the others in the graph's provenance. Its values carry the types that the file declares. It must
keep every tensor that the selection names, and may drop what they do not need. Cutting the graph
and shape inference are the same for every format, and happen here.
"""

from __future__ import annotations

import os
import re
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from moco_nb import collector, limits
from moco_nb.canonical import infer
from moco_nb.errors import InvalidModel, LimitExceeded, UsageError
from moco_nb.formats.files import checked_path, snapshot
from moco_nb.formats.wire import delimited_fields
from moco_nb.importers.selection import select
from moco_nb.ir import Graph
from moco_nb.ir.provenance import Selection, Source

_ONNX_GRAPH_FIELD = 7
_PT2 = "moco_nb.formats.pt2"
_NOT_MODELS = {
    (b"version https://git-lfs",): "is a Git LFS pointer; fetch the model with `git lfs pull`",
    (b"<!doctype html", b"<html"): "is a web page, not a model; download the raw file",
    (b"\x1f\x8b",): "is a gzip archive; unpack it first",
    (b"\x80\x02", b"\x80\x04"): "is a Python pickle; export the model to ONNX first",
}
_MLIR_START = rb"ML\xefR|(\xef\xbb\xbf)?(\s|//.*\n)*+(module\b|func\.func |#loc\d* = )"
_LIVE_PACKAGES = "onnx", "keras", "tf_keras", "tensorflow"


def import_graph(source: Source, selection: Selection) -> Graph:
    """One signature of the source, cut down to the selection, with its types inferred."""
    importer = collector.imported(f"moco_nb.importers.{source.importer}")
    is_live = source.live is not None and source.data is None
    may_trace_users_code = is_live or source.importer == "keras"
    with collector.as_usual() if may_trace_users_code else nullcontext():
        graph = importer.read(source, selection)

    def finished(graph: Graph, selection: Selection) -> Graph:
        name = graph.name or (source.path.stem if source.path else "model")
        graph = graph.replace(name=name).with_provenance(source=source, selection=selection)
        return typed_part(graph, selection)

    graph = finished(graph, selection)
    companions = [finished(each, Selection()) for each in graph.provenance.companions]
    return graph.with_provenance(companions=tuple(companions))


def typed_part(graph: Graph, selection: Selection) -> Graph:
    """The selected part with its types inferred. A node that is not valid raises InvalidModel."""
    graph = infer(select(graph, selection))
    for node in graph.nodes:
        if isinstance(node.blocker, InvalidModel):
            types = ", ".join(str(value.type) for value in node.inputs[:6] if value)
            where = f"Node {node.name!r} ({node.op.name} of {types})"
            raise InvalidModel(f"{where} is not valid: {node.blocker}.") from node.blocker.__cause__
    return graph


def read_file(source: Source, path: Path) -> memoryview:
    """The content of a file that belongs to the model, as it was when first read."""
    if path not in source.files:
        source.files[path] = snapshot(path)
    return source.files[path]


def open_source(given: Any, example: Any = None, inputs: Any = None) -> Source:
    """Takes a private copy of a path's or a message's content, and recognises its format.

    The content decides the format, never the name. A PyTorch module is exported with its `example`,
    at the sizes in `inputs`.
    """
    packages = {kind.__module__.partition(".")[0] for kind in type(given).__mro__}
    if "torch" in packages and hasattr(type(given), "model_proto"):  # It is an ONNXProgram.
        return open_source(given.model_proto, example)
    if "torch" in packages and not (example is None and "keras" in packages):
        from moco_nb.importers.pytorch.live import opened

        with collector.as_usual():
            return opened(given, example, inputs or {})
    if example is not None:
        raise UsageError(f"example= is for a PyTorch module, not a {type(given).__name__}.")
    if isinstance(given, bytes | bytearray | memoryview):
        return _recognise(memoryview(bytes(given)))
    if isinstance(given, str | os.PathLike):
        path = checked_path(given).absolute()
        if os.path.isdir(path):
            is_keras = (path / "config.json").is_file() and (path / "model.weights.h5").is_file()
            return Source("keras" if is_keras else "tensorflow", path=path)
        return _recognise(snapshot(path), path)
    if "jax" in packages and hasattr(given, "mlir_module_serialized"):
        return Source("jax", live=given)
    if package := next((name for name in _LIVE_PACKAGES if name in packages), None):
        return _open_live(package.removeprefix("tf_"), given)
    raise UsageError(
        f"Cannot load a {type(given).__name__}. Give a path, bytes, a GraphDef, an ONNX "
        "ModelProto, a Keras model, a tf.function, a tf.Module, a PyTorch module or program, or "
        "what jax.export gives."
    )


def _open_live(importer: str, live: Any) -> Source:
    """A protobuf message is serialised at once, as its owner may go on to change it."""
    from google.protobuf.message import Error as ProtobufError

    kind = type(live).__name__
    if importer == "onnx" and kind != "ModelProto":
        raise UsageError(f"Cannot load an ONNX {kind}. Give a ModelProto.")
    message = live.as_graph_def() if hasattr(live, "as_graph_def") else live
    if not hasattr(message, "SerializeToString"):
        return Source(importer, live=live)
    try:
        return Source(importer, memoryview(message.SerializeToString()))
    except (ValueError, ProtobufError):
        raise UsageError(
            f"A {kind} past 2 GB cannot be read. Save it with its weights in other files (external "
            "data, or a SavedModel's variables) and give its path."
        ) from None


def _recognise(data: memoryview, path: Path | None = None) -> Source:
    head = bytes(data[:1024])
    if head[4:8] in (b"TFL3", b"CIR0"):
        return Source("tflite", data, path)
    if head.startswith(b"PK\x03\x04") and collector.imported(_PT2).is_from_pytorch(data):
        return Source("pytorch", data, path)
    if head.startswith((b"\x89HDF", b"PK\x03\x04")):
        return Source("keras", data, path)
    if re.match(_MLIR_START, head):
        return Source("jax", data, path)
    source = Source("onnx" if _is_onnx(data) else "tensorflow", data, path)
    text = head.removeprefix(b"\xef\xbb\xbf").strip().lower()
    if not text and len(data) <= len(head):
        raise InvalidModel(f"{source.label} is empty.")
    for start, complaint in _NOT_MODELS.items():
        if text.startswith(start):
            raise InvalidModel(f"{source.label} {complaint}.")
    return source


def _is_onnx(data: memoryview) -> bool:
    """A ModelProto has a number in field 1, as a SavedModel does, but its graph is in field 7."""
    try:
        for number, *_ in delimited_fields(data):
            if number in (1, _ONNX_GRAPH_FIELD):
                return number == _ONNX_GRAPH_FIELD
    except InvalidModel:
        # The file is cut short, so go by field 1, which in a SavedModel is always 1.
        return data[0] == 0x08 and bytes(data[1:2]) > b"\x01"
    return False


def check_size(size: int) -> None:
    """Refuses a model that has this many nodes, if that is too many."""
    if size > limits.NODES:
        raise LimitExceeded(
            f"With its functions inlined the model has over {limits.NODES} nodes, the limit."
        )


def check_nesting(depth: int) -> None:
    """Refuses a model whose regions or calls nest this deep, if that is too deep."""
    if depth > limits.NESTING:
        raise LimitExceeded(
            f"Calls, branches and loops are nested over {limits.NESTING} deep, the limit."
        )
