"""Reads an ONNX model from a file, from bytes or from a ModelProto."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import moco_nb.dialects.onnx.lower  # noqa: F401  (registers the lowerings)
from moco_nb.canonical import infer
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.dialects.onnx.reader import Reader, opsets_of, text
from moco_nb.errors import InvalidModel, Unsupported, UsageError, listed
from moco_nb.formats import state
from moco_nb.formats.onnx import NEWEST_OPSET, SCHEMA, WEIGHTS_ROUTE
from moco_nb.formats.onnx.tensors import Tensors
from moco_nb.formats.wire import Detached
from moco_nb.importers.selection import select
from moco_nb.importers.state import with_recorded_state
from moco_nb.ir import Array, Graph, Node
from moco_nb.ir.names import bare
from moco_nb.ir.provenance import Extras, Selection, Source

_MOST_TRIED = 32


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
    notes = tuple(_settle_branches(graph, selection))
    # The description of the state leaves the properties, so that it is never copied when stale.
    if (described := properties.pop(state.KEY, None)) is not None:
        graph = with_recorded_state(graph, state.decode(described), partial(_weight, graph))
    extras = Extras(onnx_properties=properties)
    hybrid = frozenset([node.name for node in graph.walk() if _rounds_its_data(node)])
    notes += tuple(_notes_on_maps(graph))
    return graph.with_provenance(format="onnx", extras=extras, notes=notes, hybrid_nodes=hybrid)


def _rounds_its_data(node: Node) -> bool:
    return node.attrs.get("accuracy_level") == 4 or node.op.name.endswith(".DynamicQuantizeLSTM")


def _notes_on_maps(graph: Graph) -> Iterator[str]:
    for node in graph.nodes:
        if node.op.name == "ai.onnx.ml.ZipMap":
            attrs = node.attrs
            labels = attrs.get("classlabels_strings") or attrs.get("classlabels_int64s", ())
            yield (
                f"{node.output.name!r} is a matrix in place of a list of maps, with a column for "
                f"each of the classes {listed(map(repr, labels))}."
            )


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


def _settle_branches(graph: Graph, selection: Selection) -> list[str]:
    """Sets `only_branch` on each If after whose other branch the model fails, and gives notes.

    PyTorch writes `squeeze` on a dynamic size as an If whose branches differ in rank. Nothing after
    it has a known type until one branch is ruled out.
    """
    if not any(node.op is onnx["If"] for node in graph.nodes):
        return []
    selected, notes, tried = select(graph, selection), [], set[str]()
    typed = infer(selected)
    while len(tried) < _MOST_TRIED and any(node.blocker for node in typed.nodes):
        node = next((n for n, _ in _ifs(typed) if n.name not in tried and _is_stuck(n)), None)
        if node is None:
            break
        tried.add(node.name)
        attrs: Any = node.attrs  # Inference shares it with the node that was read.
        trials = {}
        for branch in (0, 1):
            attrs["only_branch"] = branch
            if not _fails_around(trial := infer(selected), node.name):
                trials[branch] = trial
        del attrs["only_branch"]
        if len(trials) == 1:
            attrs["only_branch"], typed = trials.popitem()
            kept = ("then", "else")[attrs["only_branch"]]
            notes.append(f"{node.name!r} keeps its {kept} branch: the model fails after the other.")
    return notes


def _ifs(graph: Graph) -> Iterator[tuple[Node, Graph]]:
    """Each If outside loops, with the graph that it is in, inner ones first."""
    for node in graph.nodes:
        if node.op is onnx["If"] and (node.blocker or node.lowered is not None):
            for region in node.regions:
                yield from _ifs(region)
            yield node, graph


def _is_stuck(node: Node) -> bool:
    """Whether the condition is computed at run time, and the branches disagree on a rank."""
    is_open = node.inputs and node.inputs[0] and not node.inputs[0].const
    return bool(is_open) and any(value.type.shape is None for value in node.outputs)


def _fails_around(typed: Graph, name: str) -> bool:
    """Whether a node in the same graph as this If breaks a rule of its op."""
    errors = (n.blocker for node, graph in _ifs(typed) if node.name == name for n in graph.nodes)
    return any(isinstance(error, InvalidModel) and not error.__cause__ for error in errors)
