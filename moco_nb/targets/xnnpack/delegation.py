"""Other forms for the operators that XNNPACK leaves to LiteRT's own kernels.

Those kernels are mostly slower, and each such operator cuts the delegate's graph in two.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import accumulate, pairwise

from moco_nb.canonical import END, Builder, ops
from moco_nb.canonical.registry import Ints
from moco_nb.ir import Op, Value
from moco_nb.ir.dims import fixed_sizes
from moco_nb.passes.matching import LAYERS
from moco_nb.rewrite import Match, Replacement
from moco_nb.rewrite.passes import decompose
from moco_nb.targets.legalizer import Rules, TargetRule
from moco_nb.targets.xnnpack.costs import LARGE

rules = Rules()
MOST_JOINED, _MOST_SPLIT = 5, 4
_MOST_COPIES = MOST_JOINED**2
_HEAVY = {*LAYERS, ops.MatMul}


def is_worth_delegating(m: Match) -> bool:
    """Whether the node moves float data of known rank, either much of it or between layers."""
    x = m.inputs[0]
    if m.output.type.dtype != "float32" or x.type.shape is None or m.output.type.size == 0:
        return False
    return (m.output.type.size or 0) >= LARGE or not m.graph.ops.isdisjoint(_HEAVY)


def _rule(*roots: Op) -> Callable[[TargetRule], TargetRule]:
    return rules.guarded(roots, lambda rule, m: rule(m) if is_worth_delegating(m) else None)


@_rule(ops.Concat)
def nested_concat(m: Match, *, axis: int) -> Replacement:
    """XNNPACK joins at most five tensors. The smallest neighbours are joined first."""
    parts = list(m.inputs)
    if not MOST_JOINED < len(parts) <= _MOST_COPIES:
        return None
    count = min(len(parts) - MOST_JOINED + 1, MOST_JOINED)
    sizes = [size if isinstance(size := part.shape[axis], int) else math.inf for part in parts]
    first = min(range(len(parts) - count + 1), key=lambda i: sum(sizes[i : i + count]))
    parts[first : first + count] = [m.b.concat(parts[first : first + count], axis)]
    return m.b.concat(parts, axis)


@_rule(ops.Split)
def split_by_slices(m: Match, x: Value, *, axis: int, sizes: Ints) -> Replacement:
    """XNNPACK splits only into up to four equal parts."""
    is_taken = len(set(sizes)) == 1 and len(sizes) <= _MOST_SPLIT
    if is_taken or len(sizes) > _MOST_COPIES or 0 in sizes:
        return None
    return [
        m.b.slice_axis(x, axis, start, end) for start, end in pairwise(accumulate(sizes, initial=0))
    ]


@_rule(ops.MaxPool, ops.AvgPool)
def pool_of_one_pixel(m: Match, x: Value, *, kernel: Ints, strides: Ints) -> Replacement:
    """A window of one pixel only skips pixels, which a slice does too."""
    padding = m.attrs["padding"]
    if max(kernel) > 1 or (padding != "same" and any(map(any, padding))) or not _is_reshapable(x):
        return None
    return m.b.slice(x, [0] * x.rank, [END] * x.rank, [1, *strides, 1])


def _is_reshapable(x: Value) -> bool:
    """XNNPACK takes a reshape only with a constant shape, so at most the batch may be dynamic."""
    return fixed_sizes(x.shape) is not None and all(isinstance(n, int) for n in x.shape[1:])


@_rule(ops.Slice)
def slice_in_steps(m: Match, x: Value, begin: Value, end: Value, *, steps: Ints) -> Replacement:
    """Every nth element is the first of each n, once those have an axis of their own."""
    if min(steps, default=1) < 1 or max(steps, default=1) == 1 or steps[-1] > 1 or steps[0] > 1:
        return None
    if not begin.const or not end.const or not _is_reshapable(x):
        return None
    starts, stops = begin.ints, end.ints
    if starts[0] or stops[0] < END:
        x = m.b.slice_axis(x, 0, starts[0], stops[0])
    for axis in range(1, x.rank):
        taken = range(x.static_dim(axis))[starts[axis] : stops[axis] : steps[axis]]
        x = _every_nth(m.b, x, axis, taken)
    return [x]


def _every_nth(b: Builder, x: Value, axis: int, taken: range) -> Value:
    size, step = x.static_dim(axis), taken.step
    span = len(taken) * step
    first = max(min(taken.start, size - span), taken.start - step + 1, 0)
    if first or span < size:
        x = b.slice_axis(x, axis, first, first + span)
    if step == 1:
        return x
    if (missing := first + span - size) > 0:
        x = b.pad(x, [(0, missing * (i == axis)) for i in range(x.rank)])
    sizes = [-1, *map(x.static_dim, range(1, x.rank))]
    blocks = b.reshape(x, [-1, step, math.prod(sizes[axis + 1 :])])
    picked = b.slice_axis(blocks, 1, taken.start - first, taken.start - first + 1)
    return b.reshape(picked, [*sizes[:axis], len(taken), *sizes[axis + 1 :]])


@_rule(ops.Gather)
def gather_run(m: Match, x: Value, indices: Value, *, axis: int, batch_dims: int) -> Replacement:
    """Neighbouring entries, such as a transformer's first token, are a slice."""
    if x.const or batch_dims or not indices.const or indices.rank > 1:
        return None
    first, count = indices.ints[0], len(indices.ints)
    is_known = isinstance(x.shape[axis], int) and 0 <= first <= x.static_dim(axis) - count
    if not is_known or indices.ints != list(range(first, first + count)):
        return None
    part = m.b.slice_axis(x, axis, first, first + count)
    return part if indices.rank else m.b.squeeze(part, [axis])


@_rule(ops.Tile, ops.BroadcastTo)
def repeat_by_concat(m: Match, x: Value) -> Replacement:
    """A few copies are a concat on each axis."""
    if x.const or x.rank != m.output.rank:
        return None
    counts = [1 if old == new else new // old for old, new in zip(x.shape, m.output.shape)]
    few = [count for count in counts if isinstance(count, int) and 0 < count <= _MOST_COPIES]
    if len(few) < x.rank:
        return None
    for axis, count in reversed(list(enumerate(few))):
        x = m.b.concat([x] * count, axis) if count > 1 else x
    return [x]


@_rule(ops.Pad)
def mirror_by_slices(m: Match, b: Builder, x: Value, pads: Value, *, mode: str) -> Replacement:
    """MIRROR_PAD finds each element by itself, 60 times as slowly as a concat copies it."""
    if mode == "constant" or not pads.const or pads.array.sum(1).max() >= _MOST_COPIES:
        return None
    edge, amounts = int(mode == "reflect"), list(enumerate(pads.array.tolist()))
    sizes = {axis: x.shape[axis] for axis, pair in amounts if any(pair)}
    if any(isinstance(n, int) and n < max(amounts[axis][1]) + edge for axis, n in sizes.items()):
        return None
    for axis, (before, after) in reversed(amounts):
        head = [b.slice_axis(x, axis, n + edge, n + edge + 1) for n in reversed(range(before))]
        tail = [b.slice_axis(x, axis, -n - edge - 1, -n - edge or END) for n in range(after)]
        x = b.concat([*head, x, *tail], axis)
    return [x]


@_rule(ops.Softplus)
def softplus_without_select(m: Match, b: Builder, x: Value) -> Replacement:
    """log(1 + t) is log(u) for the rounded sum u, less what rounding added to t, over u."""
    small = b.exp(-abs(x))
    total = small + 1
    return b.relu(x) + (b.log(total) - ((total - 1) - small) / total)


@_rule(ops.LogSoftmax)
def log_softmax_by_parts(m: Match, x: Value) -> Replacement:
    """XNNPACK has each of its parts. An integer one is left to `is_slow_in_bytes`."""
    return None if m.producer(x, ops.Dequantize) else decompose(m)
