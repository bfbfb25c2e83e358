"""Reads TFLite and Circle files, which differ only in a few ops and types."""

from __future__ import annotations

import moco_nb.dialects.circle.lower
import moco_nb.dialects.tfl.lower  # noqa: F401  (registers the lowerings)
from moco_nb.canonical import infer
from moco_nb.dialects.tfl.lower.control import COMPILED, UNCOMPILED
from moco_nb.dialects.tfl.lower.recurrent import STATEFUL
from moco_nb.errors import Unsupported
from moco_nb.formats import state as records
from moco_nb.formats.flatbuffer_reader import Table
from moco_nb.importers.selection import select
from moco_nb.importers.state import with_recorded_state
from moco_nb.importers.tflite.model_file import ModelFile, appended_zip
from moco_nb.importers.tflite.sub_byte import widening_notes
from moco_nb.importers.tflite.subgraphs import SubgraphReader, Subgraphs
from moco_nb.importers.tflite.tensors import initial_state
from moco_nb.ir import Graph, TensorType, Value
from moco_nb.ir.model import no_such_signature
from moco_nb.ir.provenance import Extras, Selection, Source
from moco_nb.ir.state import without_state

_OF_THE_WRITER = ("min_runtime_version", "CONVERSION_METADATA", "keep_stablehlo_constant")
"""Metadata entries that say how the source file was made. No runtime acts on them."""


def read(source: Source, selection: Selection) -> Graph:
    assert source.data is not None
    model = ModelFile(source.data)
    if "COMPRESSION_METADATA" in model.metadata:
        raise Unsupported(
            "The model's weights are compressed for TFLite Micro, which cannot be read. Convert "
            "the file from which it was compressed."
        )
    codes = {table["custom_code"] for table in model.root["operator_codes"]}
    compiled = [
        f"{source.label} was compiled by {COMPILED[code]}." for code in codes & COMPILED.keys()
    ]
    if "ethos-u" in codes:  # Its tensors have no data, as they are places in the NPU's memory.
        raise Unsupported(f"{compiled[0]} {UNCOMPILED}")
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
        notes=(*graph.provenance.notes, *notes, *compiled),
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
    foreign = (name for name in model.metadata if not name.startswith(records.KEY))
    entries = {name: bytes(model.metadata[name]) for name in foreign if name not in _OF_THE_WRITER}
    described = without_state(graph, graph.provenance.runtime_state).interface
    return Extras(entries, described if is_first else None, bytes(appended_zip(data) or b""))


def _graph(subgraphs: Subgraphs, signature: Table | None, selection: Selection) -> Graph:
    model, key, index = subgraphs.model, None, 0
    if signature:
        key, index = signature["signature_key"], signature["subgraph_index"]
    sides = (signature["inputs"], signature["outputs"]) if signature else ((), ())
    inputs, outputs = ([(t["name"], t["tensor_index"]) for t in side] for side in sides)
    graph = SubgraphReader(subgraphs, index).read(inputs, outputs, selection.cuts)
    graph = _with_batches_of_state(graph, selection)
    if described := model.metadata.get(records.KEY):
        own = [record for record in records.decode(bytes(described)) if record.signature == key]
        graph = with_recorded_state(graph, own, model.metadata.get)
    return graph.with_provenance(
        format=model.format,
        signature=key,
        notes=tuple(widening_notes(model.subgraph(index))),
        is_hybrid=subgraphs.is_hybrid,
    )


def _with_batches_of_state(graph: Graph, selection: Selection) -> Graph:
    """Retypes the state inputs of a newly read graph, if its batch may have changed.

    A fused op's state has a row for each item of the batch, whatever size the file gave it.
    """
    inputs = set(graph.inputs)
    fused = [node for node in graph.nodes if node.op.name in STATEFUL]
    states = [node.inputs[i] for node in fused for i in node.attrs.get("state_inputs", ())]
    states = [s for s in states if s in inputs and s.rank == 2 and isinstance(s.shape[1], int)]
    if not states or (not selection.inputs and all(value.is_static for value in inputs)):
        return graph
    for state in states:
        _set_batch(state, None)
    typed = infer(select(graph, selection))
    outputs, first_state = dict(zip(typed.output_names, typed.outputs)), {}
    for state in states:
        after = outputs.get(graph.state[state.name])
        batch = after.shape[0] if after and after.type.shape else None
        _set_batch(state, batch if isinstance(batch, int) else None)
        rows = batch if isinstance(batch, int) else 1
        first_state[state.name] = initial_state(state.type, (rows, state.static_dim(1))).numpy()
    return graph.replace(first_state={**graph.first_state, **first_state})


def _set_batch(state: Value, batch: int | None) -> None:
    state.type = TensorType(state.dtype, [batch, state.shape[1]], state.type.quantization)
