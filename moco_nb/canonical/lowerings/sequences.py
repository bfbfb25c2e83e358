"""Running totals, reversal and distinct elements along an axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from moco_nb.canonical import Builder
from moco_nb.canonical.lowerings.operands import counting, repeat
from moco_nb.canonical.registry import normal_axis
from moco_nb.ir import Value


def scan(
    b: Builder,
    x: Value,
    axis: int,
    combine: Callable[[Builder, Value, Value], Value],
    neutral: float,
    exclusive: bool = False,
    reverse: bool = False,
) -> Value:
    """A running total in logarithmic time: each round combines elements twice as far apart."""
    size = b.dim(x, axis)
    positions = counting(b, size)

    def shifted(b: Builder, y: Value, distance: Value) -> Value:
        sources = (b.add if reverse else b.sub)(positions, distance)
        inside = b.minimum(b.maximum(sources, 0), size - 1)
        is_inside = b.along(b.equal(sources, inside), axis, y.rank)
        return b.where(is_inside, b.gather(y, inside, axis), neutral)

    def double(b: Builder, _: Value | None, distance: Value, y: Value) -> list[Value]:
        return [distance * 2, combine(b, y, shifted(b, y, distance))]

    state = [b.const(1), shifted(b, x, b.const(1)) if exclusive else x]
    if not isinstance(size, int):
        rounds = b.reduce_sum(b.cast(b.less([2**n for n in range(31)], size), "int32"))
        return b.reshape(repeat(b, rounds, double, state)[1], b.shape(x))
    for _ in range(max(size - 1, 0).bit_length()):
        state = double(b, None, *state)
    return state[1]


def cumprod(
    b: Builder, x: Value, axis: int, exclusive: bool = False, reverse: bool = False
) -> Value:
    return scan(b, x, axis, lambda b, x, y: x * y, 1, exclusive, reverse)


def reverse_sequence(
    b: Builder, x: Value, lengths: Value, time_axis: int, batch_axis: int
) -> Value:
    """Reverses the first `lengths[i]` steps of each sequence."""
    front = [normal_axis(batch_axis, x.rank), normal_axis(time_axis, x.rank)]
    perm = front + [axis for axis in range(x.rank) if axis not in front]
    steps = counting(b, b.dim(x, time_axis))
    mirrored = b.unsqueeze(b.cast(lengths, "int32") - 1, [1]) - steps
    y = b.gather(b.transpose(x, perm), b.where(b.less(mirrored, 0), steps, mirrored), 1, 1)
    return b.transpose(y, map(perm.index, range(x.rank)))


def true_positions(b: Builder, mask: Value) -> Value:
    """Where a vector is true, as int32."""
    return b.cast(b.squeeze(b.nonzero(mask), [1]), "int32")


class Unique(NamedTuple):
    """In order of first occurrence. All but the values are int32."""

    values: Value
    first_indices: Value
    inverse: Value
    counts: Value


def _first_occurrences(b: Builder, x: Value) -> Value:
    """For each slice on axis 0, the index of the first that equals it."""
    if x.rank > 1:
        rows = b.reshape(x, [b.dim(x, 0), b.product(b.dims(x)[1:])])
        same = b.reduce_all(b.equal(b.unsqueeze(rows, [1]), rows), [-1])
        return b.argmax(b.cast(same, "int32"), 1)
    ranked, order = b.top_k(b.cast(x, "int32") if x.dtype == "bool" else x, b.dim(x, 0))
    places = counting(b, b.dim(x, 0))
    before = b.gather(ranked, b.maximum(places - 1, 0))
    starts_run = b.logical_or(b.equal(places, 0), b.not_equal(ranked, before))
    run = b.cumsum(b.cast(starts_run, "int32"), 0) - 1
    leaders = b.gather(order, b.gather(true_positions(b, starts_run), run))
    return b.scatter_nd(places, b.unsqueeze(order, [1]), leaders)


def unique(b: Builder, x: Value, axis: int = 0) -> Unique:
    """The distinct slices along an axis."""
    leaders = _first_occurrences(b, b.move_axis(x, axis, 0))
    is_first = b.equal(leaders, counting(b, b.dim(x, axis)))
    firsts = true_positions(b, is_first)
    inverse = b.gather(b.cumsum(b.cast(is_first, "int32"), 0, exclusive=True), leaders)
    zeros, ones = b.fill_like(leaders, 0), b.fill_like(leaders, 1)
    counts = b.gather(b.scatter_nd(zeros, b.unsqueeze(leaders, [1]), ones, "add"), firsts)
    return Unique(b.gather(x, firsts, axis), firsts, inverse, counts)
