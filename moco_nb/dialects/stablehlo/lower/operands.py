"""The operands and attributes that several families of ops share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from moco_nb.canonical import END, Builder, Size, require
from moco_nb.canonical.lowerings.operands import Types
from moco_nb.errors import UnknownType
from moco_nb.ir import Value


def result_dtype(output_types: Types) -> str:
    """The dtype that the file gives the node's first result."""
    if (dtype := output_types[0].dtype) is None:
        raise UnknownType("the dtype of its result is not declared")
    return dtype


def result_shape(output_types: Types) -> tuple[int, ...]:
    """The shape that the file gives the node's first result, which must be static."""
    return Value(output_types[0], "its result").static_shape


def pairs(flat: Sequence[Any], count: int) -> list[tuple[Any, Any]]:
    """Reads a flat list of the amounts before and after each axis. An empty one means none."""
    require(len(flat) in (0, 2 * count), "it needs two amounts of padding for each axis")
    return list(zip(flat[::2], flat[1::2])) or [(0, 0)] * count


def _at_least_zero(b: Builder, amount: Size) -> Size:
    return b.size(b.maximum(b.const(amount), 0))


def padded(b: Builder, x: Value, amounts: Sequence[tuple[Size, Size]], fill: Value | None) -> Value:
    """Pads each axis, or crops it where an amount is negative."""
    require(len(amounts) == x.rank, "it needs two amounts of padding for each axis")
    if all(isinstance(n, int) and not n for pair in amounts for n in pair):
        return x
    added = [(_at_least_zero(b, before), _at_least_zero(b, after)) for before, after in amounts]
    y = b.pad(x, added, fill)
    begin = [b.size(b.const(more[0]) - pair[0]) for pair, more in zip(amounts, added)]
    crops = [b.size(b.const(more[1]) - pair[1]) for pair, more in zip(amounts, added)]
    return b.slice(y, begin, [END if n == 0 else size - n for size, n in zip(b.dims(y), crops)])


def from_order(b: Builder, x: Value, order: Sequence[int]) -> Value:
    """Undoes a transpose by `order`."""
    return b.transpose(x, map(list(order).index, range(x.rank)))


def others(axes: Sequence[int], rank: int) -> list[int]:
    """The axes that are not among these."""
    require(len(set(axes)) == len(axes) and set(axes) <= set(range(rank)), "its axes are not valid")
    return [axis for axis in range(rank) if axis not in axes]
