"""Reads an ONNX model from a file, from bytes or from a ModelProto."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

import moco_nb.dialects.onnx.lower  # noqa: F401  (registers the lowerings)
from moco_nb.dialects.onnx.reader import Reader, opsets_of, text
from moco_nb.errors import InvalidModel, Unsupported, UsageError
from moco_nb.formats import state
from moco_nb.formats.onnx import NEWEST_OPSET, SCHEMA, WEIGHTS_ROUTE
from moco_nb.formats.onnx.tensors import Tensors
from moco_nb.formats.wire import Detached
from moco_nb.importers.onnx.branches import settle_branches
from moco_nb.importers.state import with_recorded_state
from moco_nb.ir import Array, Graph
from moco_nb.ir.names import bare
from moco_nb.ir.provenance import Extras, Provenance, Selection, Source


def read(source: Source, selection: Selection) -> Graph:
    if selection.signature not in (None, "*") or selection.tags:
        raise UsageError("An ONNX model has no signatures or tags to choose from.")
    assert source.data is not None
    try:
        detached = Detached(source.data, WEIGHTS_ROUTE)
        model = SCHEMA.parse("ModelProto", detached.message)
        opsets = _opsets(model)
        cuts = {spelling for cut in selection.cuts for spelling in (cut, bare(cut))}
        tensors = Tensors(detached.payload, source.path, source.files)
        graph = Reader(tensors, model.functions, cuts).model(model.graph, opsets)
    except InvalidModel as error:
        raise InvalidModel(f"{source.label} is not a valid ONNX model: {error}.") from None
    outputs = dict(zip(graph.output_names, graph.outputs))
    properties = {text(entry.key): text(entry.value) for entry in model.metadata_props}
    graph = graph.replace(outputs=outputs.values(), output_names=outputs)
    notes = tuple(settle_branches(graph, selection))
    # The description of the state leaves the properties, so that it is never copied when stale.
    if (described := properties.pop(state.KEY, None)) is not None:
        graph = with_recorded_state(graph, state.decode(described), partial(_weight, graph))
    extras = Extras(onnx_properties=properties)
    return graph.replace(provenance=Provenance("onnx", extras=extras, notes=notes))


def _weight(graph: Graph, name: str) -> Array | None:
    value = graph.values.get(name)
    return np.ascontiguousarray(value.array) if value and value.const else None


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
