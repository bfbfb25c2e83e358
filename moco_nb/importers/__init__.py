"""From a file or a live object to a graph in its own framework's dialect.

An importer is a module with `read(source, selection) -> Graph`, which reads one signature and lists
the others in the graph's provenance. Its values carry the types that the file declares. It must
keep every tensor that the selection names, and may drop what they do not need. Cutting the graph
and shape inference are the same for every format, and happen here.
"""

from __future__ import annotations

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from moco_nb import collector, limits
from moco_nb.canonical import infer
from moco_nb.errors import InvalidModel, LimitExceeded, UsageError
from moco_nb.formats.files import checked_path, snapshot
from moco_nb.importers.recognition import recognise
from moco_nb.importers.selection import select
from moco_nb.ir import Graph
from moco_nb.ir.provenance import Selection, Source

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

    A PyTorch module is exported with its `example`, at the sizes in `inputs`.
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
        return recognise(memoryview(bytes(given)))
    if isinstance(given, str | os.PathLike):
        path = checked_path(given).absolute()
        if os.path.isdir(path):
            is_keras = (path / "config.json").is_file() and (path / "model.weights.h5").is_file()
            return Source("keras" if is_keras else "tensorflow", path=path)
        return recognise(snapshot(path), path)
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
