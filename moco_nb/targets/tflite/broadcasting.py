"""Brings broadcasting operands down to the rank that a kernel can broadcast at."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import groupby

from moco_nb.canonical import Builder, Size
from moco_nb.ir import Shape, Value
from moco_nb.targets.tflite.kernels import merge_axes


def broadcasts_past(operands: Sequence[Value], shape: Shape | None, rank: int) -> bool:
    """Operands of one shape are run through as vectors, so any rank will do for them."""
    return shape is not None and len(shape) > rank and any(x.shape != shape for x in operands)


def broadcast_sizes(b: Builder, operands: Sequence[Value], shape: Shape) -> list[Size]:
    """The leading sizes, known so far as `shape`, of the broadcast of operands of equal rank."""

    def size(axis: int) -> Size:
        if full := [x for x in operands if x.shape[axis] == shape[axis]]:
            return b.dim(full[0], axis)
        sizes = [b.const(b.dim(x, axis)) for x in operands]
        return reduce(lambda one, other: b.where(b.equal(one, 1), other, one), sizes)

    return list(map(size, range(len(shape))))


def at_lower_rank(
    b: Builder,
    function: Callable[..., Value],
    operands: Sequence[Value],
    shape: Shape,
    rank: int,
    kept: int = 0,
) -> Value:
    """Merges neighbouring axes that broadcast alike; the last `kept` take no part.

    If more than `rank` axes would remain, the operands are broadcast first.
    """
    operands = [b.at_rank(x, len(shape)) for x in operands]
    shape = shape[: len(shape) - kept]
    sizes = broadcast_sizes(b, operands, shape)

    def pattern(axis: int) -> object:
        column = [x.shape[axis] for x in operands]
        is_known = all(size in (1, shape[axis]) for size in column)
        return [size == 1 for size in column] if is_known else axis

    axes = [axis for axis, size in enumerate(shape) if size != 1]
    groups = [list(group) for _, group in groupby(axes, pattern)]
    if len(groups) + kept > rank:
        operands = [b.broadcast_to(x, [*sizes, *b.dims(x)[len(shape) :]]) for x in operands]
        groups = [axes]
    tail = [[axis] for axis in range(len(shape), len(shape) + kept)]
    y = function(*[merge_axes(b, x, groups + tail) for x in operands])
    return b.reshape(y, [*sizes, *[b.dim(y, axis) for axis in range(-kept, 0)]])
