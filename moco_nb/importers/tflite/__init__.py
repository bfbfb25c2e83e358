"""Reads TFLite and Circle files, which differ only in a few ops and types."""

from __future__ import annotations

from typing import Any

import moco_nb.dialects.circle.lower
import moco_nb.dialects.tfl.lower  # noqa: F401  (registers the lowerings)
from moco_nb.errors import Unsupported, UsageError
from moco_nb.formats import state
from moco_nb.formats.flatbuffer_reader import Table
from moco_nb.importers.source import Source
from moco_nb.importers.state import with_recorded_state
from moco_nb.importers.tflite.archive import appended_zip
from moco_nb.importers.tflite.batches import with_batches_of_state
from moco_nb.importers.tflite.model import Model
from moco_nb.importers.tflite.sub_byte import widening_notes
from moco_nb.importers.tflite.subgraphs import Keys, SubgraphReader, Subgraphs
from moco_nb.ir import Graph
from moco_nb.ir.state import without_state
from moco_nb.options import Selection
from moco_nb.targets.tflite.metadata import interface


def read(source: Source, selection: Selection) -> Graph:
    assert source.data is not None
    model = Model(source.data)
    if "COMPRESSION_METADATA" in model.metadata:
        raise Unsupported(
            "The model's weights are compressed for TFLite Micro, which cannot be read. Convert "
            "the file from which it was compressed."
        )
    signatures = {table["signature_key"]: table for table in model.root["signature_defs"]}
    key = _chosen(signatures, selection.signature)
    resized = any(type_.shape is not None for type_ in (selection.inputs or {}).values())
    subgraphs = Subgraphs(model, resized)
    signature = signatures.pop(key, None)
    graph = _graph(subgraphs, signature, selection)
    metadata: dict[str, Any] = dict(graph.metadata)
    index = signature["subgraph_index"] if signature else 0
    metadata["notes"] = widening_notes(model.subgraph(index))
    is_whole = selection.outputs is None and not selection.constants
    if is_whole and set(selection.inputs or ()) <= set(graph.input_names):
        # These describe the model's own inputs and outputs.
        entries = {k: data for k, data in model.metadata.items() if not k.startswith(state.KEY)}
        in_file = without_state(graph, graph.metadata.get("runtime_state", ()))
        metadata["tflite_metadata"] = entries
        # A description of the inputs and outputs is always that of the first subgraph's.
        metadata["tflite_interface"] = None if index else interface(in_file)
        metadata |= {"appended_files": files} if (files := appended_zip(source.data)) else {}
    if signatures and is_whole and selection.signature is None and selection.inputs is None:
        is_void = subgraphs.variables.restores_constants
        void = [key for key, table in signatures.items() if is_void(table["subgraph_index"])]
        others = (
            _graph(subgraphs, signatures[key], Selection()) for key in signatures if key not in void
        )
        metadata["other_signatures"] = tuple(others)
        metadata["notes"] += [
            f"The signature {key!r} is left out: the variables that it restores are now constants."
            for key in void
        ]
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
    keys: list[Keys] = []
    if signature:
        metadata["signature"], index = signature["signature_key"], signature["subgraph_index"]
        keys = [
            [(t["name"], t["tensor_index"]) for t in signature[s]] for s in ("inputs", "outputs")
        ]
    reader = SubgraphReader(subgraphs, index, selection.cuts)
    graph = with_batches_of_state(reader.read(*keys), selection)
    if described := (entries := subgraphs.model.metadata).get(state.KEY):
        own = [
            r for r in state.decode(bytes(described)) if r.signature == metadata.get("signature")
        ]
        graph = with_recorded_state(graph, own, entries.get)
    if subgraphs.is_hybrid:
        metadata["is_hybrid"] = True
    return graph.replace(metadata={**graph.metadata, **metadata})
