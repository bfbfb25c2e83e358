"""A fused op's state has a row for each item of the batch, whatever size the file gave it."""

from __future__ import annotations

from moco_nb.canonical import infer
from moco_nb.dialects.tfl.lower.recurrent import STATEFUL
from moco_nb.importers.selection import select
from moco_nb.importers.tflite.tensors import initial_state
from moco_nb.ir import Graph, TensorType, Value
from moco_nb.ir.provenance import Selection


def with_batches_of_state(graph: Graph, selection: Selection) -> Graph:
    """Retypes the state inputs of a newly read graph, if its batch may have changed."""
    inputs = set(graph.inputs)
    states = [
        state
        for node in graph.nodes
        if node.op.name in STATEFUL
        for state in (node.inputs[i] for i in node.attrs.get("state_inputs", ()))
        if state in inputs and state.rank == 2 and isinstance(state.shape[1], int)
    ]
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
