"""Reads an ONNX model from a file, from bytes or from a ModelProto."""

from __future__ import annotations

from typing import Any

import moco_nb.dialects.onnx.lower  # noqa: F401  (registers the lowerings)
from moco_nb.dialects.onnx.reader import Reader, opsets_of, text
from moco_nb.errors import InvalidModel, Unsupported, UsageError
from moco_nb.formats.onnx import NEWEST_OPSET, SCHEMA, WEIGHTS_ROUTE
from moco_nb.formats.onnx.tensors import Tensors
from moco_nb.formats.wire import Detached
from moco_nb.importers.onnx.branches import settle_branches
from moco_nb.importers.source import Source
from moco_nb.importers.state import with_onnx_state
from moco_nb.ir import Graph
from moco_nb.options import Selection


def read(source: Source, selection: Selection) -> Graph:
    if selection.signature is not None or selection.tags:
        raise UsageError("An ONNX model has no signatures or tags to choose from.")
    assert source.data is not None
    try:
        detached = Detached(source.data, WEIGHTS_ROUTE)
        model = SCHEMA.parse("ModelProto", detached.message)
        opsets = _opsets(model)
        cuts = {spelling for cut in selection.cuts for spelling in (cut, cut.removesuffix(":0"))}
        tensors = Tensors(detached.payload, source.path, source.files)
        graph = Reader(tensors, model.functions, cuts).model(model.graph, opsets)
    except InvalidModel as error:
        raise InvalidModel(f"{source.label} is not a valid ONNX model: {error}.") from None
    outputs = dict(zip(graph.output_names, graph.outputs))
    properties = {text(entry.key): text(entry.value) for entry in model.metadata_props}
    graph = graph.replace(outputs=outputs.values(), output_names=outputs)
    notes = settle_branches(graph, selection)
    metadata = {"format": "onnx", "opsets": opsets, "onnx_properties": properties, "notes": notes}
    return with_onnx_state(graph.replace(metadata=metadata))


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
