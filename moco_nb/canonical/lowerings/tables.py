"""Lookup tables whose keys and values are fixed."""

from __future__ import annotations

from typing import Any

import numpy as np

from moco_nb.canonical import Builder, require
from moco_nb.errors import Unsupported
from moco_nb.ir import Array, Constant, Value
from moco_nb.ir.dtypes import INTEGERS

_MOST_COMPARED = 32
"""With more integer keys than this, a search is less work than comparing with each."""
_MOST_SLOTS_PER_KEY = 4


def table_constant(keys: Array, values: Array) -> Constant:
    """A table as one constant, which takes the place of its handle."""
    if np.ndim(keys) != 1 or np.shape(values)[:1] != np.shape(keys):
        raise Unsupported("A lookup table does not have one value for each of its keys.")
    return Constant.lazy("resource", (), _holder, keys, values)


def _holder(*_: Array) -> Array:
    return np.empty((), object)


def contents(table: Value) -> tuple[Array, Array]:
    """The keys and the values behind a handle."""
    computation = table.const and table.const.computation
    if not computation or computation.function is not _holder:
        raise Unsupported("its table is not a fixed one whose keys and values the model holds")
    keys, values = computation.arguments
    return keys.numpy(), values.numpy()


def places_in(b: Builder, keys: Array, x: Value) -> Value:
    """The int32 index of each element among the sorted keys, or their number if it is absent."""
    count = len(keys)
    if not count:
        return b.fill(b.shape(x), 0)
    if x.dtype not in INTEGERS or count <= _MOST_COMPARED:
        is_same = b.equal(b.unsqueeze(x, [-1]), b.const(keys))
        return count - b.reduce_sum(b.cast(is_same, "int32") * (count - np.arange(count)), [-1])
    first, span = int(keys[0]), int(keys[-1]) - int(keys[0]) + 1
    if span <= _MOST_SLOTS_PER_KEY * count:
        slots = np.minimum(np.searchsorted(keys, first + np.arange(span)), count - 1)
        inside = b.minimum(b.maximum(x, first), int(keys[-1]))
        place = b.gather(b.const(slots, "int32"), b.cast(inside - first, "int32"))
    else:  # This is a binary search for the last key that is not larger.
        place = b.fill(b.shape(x), 0)
        for bit in reversed(range((count - 1).bit_length())):
            further = b.minimum(place + 2**bit, count - 1)
            place = b.where(b.less_equal(b.gather(b.const(keys), further), x), further, place)
    return b.where(b.equal(b.gather(b.const(keys), place), x), place, count)


def look_up(b: Builder, keys: Array, values: Array, x: Value, default: Value) -> Value:
    """The value of each element's key, or the default. Of equal keys, the first counts."""
    require(len(keys) == len(values), "it does not have one value for each key")
    distinct: Any = np.unique(keys, return_index=True)
    places, rows = places_in(b, distinct[0], x), b.const(values[distinct[1]], default.dtype)
    last = b.broadcast_to(default, [1, *values.shape[1:]])
    return b.gather(b.concat([rows, last], 0), places)
