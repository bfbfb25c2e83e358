"""Reads TFLite and Circle files, which differ only in a few ops and types."""

from __future__ import annotations

from typing import Any

import moco_nb.dialects.circle.lower
import moco_nb.dialects.tfl.lower  # noqa: F401  (registers the lowerings)
from moco_nb.errors import UsageError
from moco_nb.formats.flatbuffer_reader import Table
from moco_nb.importers.source import Source
from moco_nb.importers.tflite.archive import appended_zip
from moco_nb.importers.tflite.model import Model
from moco_nb.importers.tflite.subgraphs import SubgraphReader, Subgraphs
from moco_nb.ir import Graph
from moco_nb.options import Selection

_STATE_NOTE = (
    "The fused recurrent layers keep their state between runs in TFLite. In any other format each "
    "run starts from zeros, unless the states are named in inputs=."
)


def read(source: Source, selection: Selection) -> Graph:
    assert source.data is not None
    model = Model(source.data)
    signatures = {table["signature_key"]: table for table in model.root["signature_defs"]}
    key = _chosen(signatures, selection.signature)
    resized = any(type_.shape is not None for type_ in (selection.inputs or {}).values())
    subgraphs = Subgraphs(model, resized)
    graph = _graph(subgraphs, signatures.pop(key, None), selection)
    metadata: dict[str, Any] = dict(graph.metadata)
    if any("variable_inputs" in node.attrs for node in graph.nodes):
        metadata["notes"] = (_STATE_NOTE,)
    is_whole = selection.outputs is None and not selection.constants
    if is_whole and set(selection.inputs or ()) <= set(graph.input_names):
        # These describe the model's own inputs and outputs.
        entries = {table["name"]: model.buffer(table["buffer"]) for table in model.root["metadata"]}
        metadata |= {"tflite_metadata": entries} if entries else {}
        metadata |= {"appended_files": files} if (files := appended_zip(source.data)) else {}
    if signatures and is_whole and selection.signature is None and selection.inputs is None:
        others = (_graph(subgraphs, table, Selection()) for table in signatures.values())
        metadata["other_signatures"] = tuple(others)
    return graph.replace(metadata=metadata)


def _chosen(signatures: dict[str, Table], asked: str | None) -> Any:
    """By default the one that the runtimes run, which is the first subgraph's."""
    if asked is None:
        return next((key for key, table in signatures.items() if not table["subgraph_index"]), None)
    if asked not in signatures:
        known = ", ".join(map(repr, signatures)) or "none"
        raise UsageError(f"There is no signature {asked!r}. The model has {known}.")
    return asked


def _graph(subgraphs: Subgraphs, signature: Table | None, selection: Selection) -> Graph:
    metadata: dict[str, Any] = {"format": subgraphs.model.format}
    index = 0
    keys: list[dict[int, str]] = [{}, {}]
    if signature:
        metadata["signature"], index = signature["signature_key"], signature["subgraph_index"]
        keys = [{t["tensor_index"]: t["name"] for t in signature[s]} for s in ("inputs", "outputs")]
    reader = SubgraphReader(subgraphs, index, selection.cuts)
    graph = reader.read(*keys)
    if subgraphs.is_hybrid:
        metadata["is_hybrid"] = True
    return graph.replace(metadata={**graph.metadata, **metadata})
