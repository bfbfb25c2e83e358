"""Reads TFLite and Circle files, which differ only in a few ops and types."""

from __future__ import annotations

import moco_nb.dialects.circle.lower
import moco_nb.dialects.tfl.lower  # noqa: F401  (registers the lowerings)
from moco_nb.errors import Unsupported
from moco_nb.formats import state
from moco_nb.formats.flatbuffer_reader import Table
from moco_nb.importers.state import with_recorded_state
from moco_nb.importers.tflite.archive import appended_zip
from moco_nb.importers.tflite.batches import with_batches_of_state
from moco_nb.importers.tflite.model_file import ModelFile
from moco_nb.importers.tflite.sub_byte import widening_notes
from moco_nb.importers.tflite.subgraphs import Keys, SubgraphReader, Subgraphs
from moco_nb.ir import Graph
from moco_nb.ir.model import no_such_signature
from moco_nb.ir.provenance import Extras, Selection, Source
from moco_nb.ir.state import without_state

_ABOUT_THE_WRITER = ("min_runtime_version", "CONVERSION_METADATA", "keep_stablehlo_constant")
"""Metadata entries that say how the source file was made. No runtime acts on them."""


def read(source: Source, selection: Selection) -> Graph:
    assert source.data is not None
    model = ModelFile(source.data)
    if "COMPRESSION_METADATA" in model.metadata:
        raise Unsupported(
            "The model's weights are compressed for TFLite Micro, which cannot be read. Convert "
            "the file from which it was compressed."
        )
    resized = any(type_.shape is not None for type_ in (selection.inputs or {}).values())
    subgraphs = Subgraphs(model, resized)
    signatures = {table["signature_key"]: table for table in model.root["signature_defs"]}
    chosen = _chosen(signatures, selection.signature)
    others = {key: table for key, table in signatures.items() if table is not chosen}
    is_void = subgraphs.variables.restores_constants
    void = [key for key, table in others.items() if is_void(table["subgraph_index"])]
    graph = _graph(subgraphs, chosen, selection)
    is_whole = selection.outputs is None and not selection.constants
    if is_whole and set(selection.inputs or ()) <= set(graph.input_names):
        is_first = not (chosen and chosen["subgraph_index"])
        graph = graph.with_provenance(extras=_extras(model, source.data, graph, is_first))
    notes = [
        f"The signature {key!r} is left out: the variables that it restores are now constants."
        for key in void
    ]
    has_companions = is_whole and selection.signature is None and selection.inputs is None
    companions = [table for key, table in others.items() if has_companions and key not in void]
    return graph.with_provenance(
        signatures=tuple(key for key in signatures if key not in void),
        companions=tuple(_graph(subgraphs, table, Selection()) for table in companions),
        notes=(*graph.provenance.notes, *notes),
    )


def _chosen(signatures: dict[str, Table], asked: str | None) -> Table | None:
    """By default the one that the runtimes run, which is the first subgraph's."""
    if asked is None or asked == "*":
        return next((table for table in signatures.values() if not table["subgraph_index"]), None)
    if asked not in signatures:
        raise no_such_signature(asked, list(signatures))
    return signatures[asked]


def _extras(model: ModelFile, data: memoryview, graph: Graph, is_first: bool) -> Extras:
    """A description of the inputs and outputs is always that of the first subgraph's."""
    entries = {
        name: bytes(content)
        for name, content in model.metadata.items()
        if not name.startswith(state.KEY) and name not in _ABOUT_THE_WRITER
    }
    described = without_state(graph, graph.provenance.runtime_state).interface
    return Extras(entries, described if is_first else None, bytes(appended_zip(data) or b""))


def _graph(subgraphs: Subgraphs, signature: Table | None, selection: Selection) -> Graph:
    model, key, index = subgraphs.model, None, 0
    names: list[Keys] = []
    if signature:
        key, index = signature["signature_key"], signature["subgraph_index"]
        names = [
            [(t["name"], t["tensor_index"]) for t in signature[s]] for s in ("inputs", "outputs")
        ]
    reader = SubgraphReader(subgraphs, index, selection.cuts)
    graph = with_batches_of_state(reader.read(*names), selection)
    if described := model.metadata.get(state.KEY):
        own = [record for record in state.decode(bytes(described)) if record.signature == key]
        graph = with_recorded_state(graph, own, model.metadata.get)
    return graph.with_provenance(
        format=model.format,
        signature=key,
        notes=tuple(widening_notes(model.subgraph(index))),
        is_hybrid=subgraphs.is_hybrid,
    )
