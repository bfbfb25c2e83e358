"""Reductions over axes and over windows, and sorting. A region says how elements combine."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from moco_nb.canonical import Builder, ops, require
from moco_nb.canonical.lowerings.control import Regions
from moco_nb.canonical.lowerings.indexing import ordered
from moco_nb.canonical.lowerings.operands import Ints, Values, dilated, flat, known_elements
from moco_nb.canonical.lowerings.reductions import arg_extreme, reduce_over, running
from moco_nb.canonical.lowerings.windows import MOST_TAPS
from moco_nb.canonical.windows import Window
from moco_nb.dialects.stablehlo.dialect import stablehlo
from moco_nb.dialects.stablehlo.lower.operands import from_order, others, padded, pairs
from moco_nb.dialects.stablehlo.lower.regions import REDUCTIONS, behaves_like, combiner, on_scalars
from moco_nb.errors import Unsupported
from moco_nb.ir import Array, Op, Value, forwards
from moco_nb.ir.dtypes import FLOATS, value_range


def _neutral(op: Op, dtype: str) -> Any:
    lowest, highest = value_range(dtype)
    return {ops.Mul: 1, ops.Maximum: lowest, ops.Minimum: highest, ops.And: True}.get(op, 0)


def _is_neutral(op: Op, start: Value) -> bool:
    return bool(start.const and start.item == _neutral(op, start.dtype))


def _from_start(b: Builder, op: Op, y: Value, start: Value) -> Value:
    return y if _is_neutral(op, start) else b.apply(op, y, start)


def _first_extreme(better: Any, x: Array, i: Array, y: Array, j: Array) -> list[Array]:
    takes_first = better(x, y) | ((x == y) & (i < j))
    return [np.where(takes_first, x, y), np.where(takes_first, i, j)]


@stablehlo.op("reduce")
def reduce_(
    b: Builder, *inputs: Value, dimensions: Ints = (), iota_axis: int = -1, regions: Regions
) -> Values:
    """The operands are followed by the value that each starts from.

    The reader gives `iota_axis` if the second is an iota, as it is for an argmax.
    """
    data, starts = inputs[: len(inputs) // 2], list(map(b.scalar, inputs[len(inputs) // 2 :]))
    require(data and len(data) == len(starts), "it needs a starting value for each operand")
    x, dtypes = data[0], [each.dtype for each in data]
    if len(data) == 1 and (op := combiner(regions, x.dtype)) and op in REDUCTIONS:
        y = reduce_over(b, REDUCTIONS[op], x, dimensions, False) if dimensions else x
        return [_from_start(b, op, y, starts[0])]
    region = on_scalars(regions, dtypes * 2)
    if len(data) == 2 and dimensions == (iota_axis,):
        for op, better in ((ops.Maximum, np.greater), (ops.Minimum, np.less)):
            is_plain = _is_neutral(op, starts[0]) and starts[1].const and not starts[1].item
            if is_plain and behaves_like(region, partial(_first_extreme, better)):
                places = arg_extreme(b, x, b.const(iota_axis), op is ops.Maximum, dtypes[1])
                return [reduce_over(b, REDUCTIONS[op], x, dimensions, False), places]
    return _in_halves(b, data, starts, dimensions, regions)


def _in_halves(b: Builder, data: Values, starts: Values, axes: Ints, regions: Regions) -> Values:
    """Applies the region to neighbours, as whole tensors, until one of each row is left."""
    kept = others(axes, data[0].rank)
    count, sizes = math.prod(map(data[0].static_dim, axes)), [b.dim(data[0], i) for i in kept]
    rows = [b.reshape(b.transpose(x, [*axes, *kept]), [count, *sizes]) for x in data]
    rows = [b.concat([b.broadcast_to(s, [1, *sizes]), x], 0) for s, x in zip(starts, rows)]
    while (count := rows[0].static_dim(0)) > 1:
        even = count - count % 2
        halves = [b.slice_axis(x, 0, first, even, 2) for first in (0, 1) for x in rows]
        combined = b.inline(regions[0], halves)
        rows = [b.concat([y, b.slice_axis(x, 0, even)], 0) for x, y in zip(rows, combined)]
    return [b.squeeze(x, [0]) for x in rows]


def reduce_windows(
    b: Builder,
    op: Op,
    x: Value,
    start: Value,
    *,
    window_dimensions: Sequence[Any] = (),
    window_strides: Ints = (),
    base_dilations: Ints = (),
    window_dilations: Ints = (),
    padding: Sequence[Any] = (),
) -> Value:
    """Combines the elements of each window. The gaps and the padding hold the starting value."""
    x, amounts = dilated(b, x, base_dilations, start), pairs(padding, x.rank)
    is_unstrided = max((*window_strides, *window_dilations), default=1) == 1
    may_be_running = is_unstrided and _is_neutral(op, start)
    if may_be_running and (y := _running(b, op, x, window_dimensions, amounts)):
        return y
    window = Window.of(
        [b.const(n).item for n in window_dimensions], window_strides, window_dilations
    )
    require(len(window.kernel) == x.rank, "its window and its operand differ in rank")
    sliding = [i for i, n in enumerate(zip(window.kernel, window.strides)) if max(n) > 1]
    if x.dtype in FLOATS and op in (ops.Add, ops.Maximum) and 0 < len(sliding) <= 3:
        is_plain = max(window.dilations) == 1 or op is ops.Maximum
        if is_plain and len(sliding) + 2 <= x.rank <= 5:
            return _from_start(b, op, _pooled(b, op, x, start, window, amounts, sliding), start)
    if sum(window.kernel) > MOST_TAPS:
        raise Unsupported(f"its window is more than {MOST_TAPS} elements long")
    x = padded(b, x, amounts, start)
    for axis in sliding:
        size, stride, gap = (part[axis] for part in window)
        span = b.size(b.maximum(b.const(b.dim(x, axis)) - (size - 1) * gap, 0))
        taps = [b.slice_axis(x, axis, i * gap, span + i * gap, stride) for i in range(size)]
        x = reduce(partial(b.apply, op), taps)
    return _from_start(b, op, x, start)


def _running(
    b: Builder, op: Op, x: Value, sizes: Sequence[Any], amounts: Sequence[Any]
) -> Value | None:
    """A cumulative sum or the like, if the window and its padding span one whole axis."""
    wide = [axis for axis, (n, pair) in enumerate(zip(sizes, amounts)) if (n, *pair) != (1, 0, 0)]
    if len(wide) != 1:
        return None
    axis, whole = wide[0], x.shape[wide[0]]
    lengths = [known_elements(b.vector([n]))[0] for n in (sizes[axis], *amounts[axis])]
    if lengths not in ([whole, whole - 1, 0], [whole, 0, whole - 1]):
        return None
    if op is ops.Add:
        return b.cumsum(x, axis, reverse=lengths[1] == 0)
    scan = running(lambda b, *pair: b.apply(op, *pair), _neutral(op, x.dtype))
    y: Value = scan(b, x, b.const(axis), reverse=lengths[1] == 0)
    return y


def _pooled(
    b: Builder,
    op: Op,
    x: Value,
    start: Value,
    window: Window,
    amounts: Sequence[Any],
    sliding: Sequence[int],
) -> Value:
    """The first and the last axis that the window leaves alone are the batch and the channels."""
    batch, *_, channels = others(sliding, x.rank)
    spatial = others([batch, channels], x.rank)
    inner, order = [amounts[axis] for axis in spatial], [batch, *spatial, channels]
    kernel, strides, dilations = ([part[axis] for axis in spatial] for part in window)
    limits = (n if axis in spatial else 1 for axis, n in enumerate(window.extents))
    fits = all(
        isinstance(n, int) and 0 <= n < most for pair, most in zip(amounts, limits) for n in pair
    )
    if not (fits and op is ops.Maximum and _is_neutral(op, start)):
        x, inner = padded(b, x, amounts, start), pairs((), len(spatial))
    pool = b.max_pool if op is ops.Maximum else b.avg_pool
    y = pool(b.transpose(x, order), kernel, strides=strides, dilations=dilations, padding=inner)
    return from_order(b, y if op is ops.Maximum else y * math.prod(kernel), order)


@stablehlo.op("reduce_window")
@forwards(reduce_windows)
def reduce_window(b: Builder, *inputs: Value, regions: Regions, **attrs: Any) -> Value:
    if len(inputs) != 2 or (op := combiner(regions, inputs[0].dtype)) not in REDUCTIONS:
        raise Unsupported("its region is not one sum, product, maximum or minimum")
    assert op
    return reduce_windows(b, op, inputs[0], b.scalar(inputs[1]), **attrs)


@stablehlo.op("dynamic_reduce_window")
def dynamic_reduce_window(b: Builder, *inputs: Value, regions: Regions) -> Value:
    """The attributes of `reduce_window` are its last five operands."""
    require(len(inputs) > 5, "it lacks its window")
    *data, sizes, strides, base, gaps, amounts = inputs
    attrs = {"window_strides": strides.ints, "base_dilations": base.ints}
    attrs |= {"window_dilations": gaps.ints}
    open_ = {"window_dimensions": b.elements(sizes), "padding": b.elements(flat(b, amounts))}
    return reduce_window(b, *data, regions=regions, **attrs, **open_)


def _precedes(count: int, before: Any, *pairs_: Array) -> list[Array]:
    """The dictionary order of the first `count` operands, each of which comes as two arguments."""
    result = np.zeros(len(pairs_[0]), bool)
    for x, y in reversed(list(zip(pairs_[::2], pairs_[1::2]))[:count]):
        result = before(x, y) | ((x == y) & result)
    return [result]


@stablehlo.op("sort")
def sort(b: Builder, *data: Value, dimension: int = -1, regions: Regions) -> Values:
    """A stable sort by each key in turn, from the last, gives their dictionary order."""
    region = on_scalars(regions, [x.dtype for x in data for _ in range(2)])
    orders = ((n + 1, before) for n in range(len(data)) for before in (np.less, np.greater))
    found = next((each for each in orders if behaves_like(region, partial(_precedes, *each))), None)
    if not found:
        raise Unsupported("its region is not a rising or a falling order")
    rows = [b.move_axis(x, dimension, -1) for x in data]
    for key in reversed(range(found[0])):
        keys = b.cast(rows[key], "int32") if rows[key].dtype == "bool" else rows[key]
        order = ordered(b, keys, b.dim(keys, -1), largest=found[1] is np.greater)[1]
        rows = [b.gather_elements(x, order, -1) for x in rows]
    return [b.move_axis(x, -1, dimension) for x in rows]


@stablehlo.op("chlo.top_k", "dynamic_top_k")
def top_k(
    b: Builder, x: Value, count: Value | None = None, *, k: int = 0, largest: bool = True
) -> Values:
    return ordered(b, x, b.size(count) if count else k, largest)
