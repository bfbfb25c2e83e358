"""Reads an ONNX model from a file, from bytes or from a ModelProto."""

from __future__ import annotations

from typing import Any

from google.protobuf.message import Error as ProtobufError

import moco_nb.dialects.onnx.lower  # noqa: F401  (registers the lowerings)
from moco_nb.dialects.onnx.reader import Reader, opsets_of, text
from moco_nb.errors import InvalidModel, Unsupported, UsageError
from moco_nb.formats.onnx import NEWEST_OPSET, SCHEMA, WEIGHTS_ROUTE
from moco_nb.formats.onnx.tensors import Tensors
from moco_nb.formats.wire import Detached
from moco_nb.importers.onnx.branches import settle_branches
from moco_nb.importers.source import Source
from moco_nb.ir import Graph
from moco_nb.options import Selection


def read(source: Source, selection: Selection) -> Graph:
    if selection.signature is not None or selection.tags:
        raise UsageError("An ONNX model has no signatures or tags to choose from.")
    data = _serialized(source.live) if source.data is None else source.data
    try:
        detached = Detached(data, WEIGHTS_ROUTE)
        model = SCHEMA.parse("ModelProto", detached.message)
        opsets = _opsets(model)
        cuts = {spelling for cut in selection.cuts for spelling in (cut, cut.removesuffix(":0"))}
        reader = Reader(Tensors(detached.payload, source.path), model.functions, cuts)
        graph = reader.model(model.graph, opsets)
    except InvalidModel as error:
        raise InvalidModel(f"{source.label} is not a valid ONNX model: {error}.") from None
    outputs = dict(zip(graph.output_names, graph.outputs))
    properties = {text(entry.key): text(entry.value) for entry in model.metadata_props}
    graph = graph.replace(outputs=outputs.values(), output_names=outputs)
    notes = settle_branches(graph, selection)
    return graph.replace(
        metadata={"format": "onnx", "opsets": opsets, "onnx_properties": properties, "notes": notes}
    )


def _serialized(model: Any) -> memoryview:
    if type(model).__name__ != "ModelProto":
        raise UsageError(f"Cannot load an ONNX {type(model).__name__}. Give a ModelProto.")
    try:
        return memoryview(model.SerializeToString())
    except (ValueError, ProtobufError):
        raise UsageError(
            "A ModelProto past 2 GB cannot be read. Save it with external data and give its path."
        ) from None


def _opsets(model: Any) -> dict[str, int]:
    opsets = opsets_of(model)
    if not model.HasField("graph"):
        raise InvalidModel("it has no graph")
    if not opsets and model.ir_version >= 3:
        raise InvalidModel("it names no opset, so it may be cut short")
    if opsets.get("", 0) > NEWEST_OPSET:
        raise Unsupported(
            f"The model uses opset {opsets['']}, whose ops may have changed; the newest known is "
            f"{NEWEST_OPSET}. Export it with an older opset."
        )
    return opsets
