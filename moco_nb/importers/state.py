"""Recovers the state of a file that we wrote, from the records in its metadata."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from moco_nb.errors import InvalidModel
from moco_nb.formats.state import StateRecord
from moco_nb.ir import Array, Graph, TensorType, Value
from moco_nb.ir.dtypes import numpy_dtype
from moco_nb.ir.names import bare

Stored = Callable[[str], "Array | memoryview | None"]
"""Gives the data that the file holds under a name, if it holds any."""


def with_recorded_state(graph: Graph, records: Iterable[StateRecord], stored: Stored) -> Graph:
    """Skips what another tool has since renamed or removed, as the file still runs without it."""
    inputs = {bare(value.name): value for value in graph.inputs}
    outputs = set(graph.output_names)
    pairs, first_state = dict(graph.state), dict(graph.first_state)
    for record in records:
        state = inputs.get(bare(record.input))
        if state and record.output in outputs:
            pairs[state.name] = record.output
            if (first := _first_value(record, state, stored)) is not None:
                first_state[state.name] = first
    return graph.replace(state=pairs, first_state=first_state)


def _first_value(record: StateRecord, state: Value, stored: Stored) -> Array | None:
    data = None if record.first is None else stored(record.first)
    if record.shape is None or (record.first is not None and data is None):
        return None
    try:
        state.type.merge(TensorType(None, record.shape))
        if data is None:
            return np.broadcast_to(np.zeros((), numpy_dtype(state.dtype)), record.shape)
        return np.frombuffer(data, numpy_dtype(state.dtype)).reshape(record.shape)
    except (ValueError, TypeError, InvalidModel):
        raise InvalidModel(f"The first value of {state.name!r} is not a {state.type}.") from None
