"""Slices, read and written."""

from __future__ import annotations

from typing import Any

from moco_nb.canonical import END, Builder, Size
from moco_nb.canonical.lowerings.operands import counting, flat
from moco_nb.canonical.registry import require
from moco_nb.dialects.tf.dialect import tf
from moco_nb.ir import Value


def _bounds(b: Builder, vector: Value) -> list[Size]:
    """The entries as int32, where "to the end" is often the largest int64."""
    if vector.dtype == "int64" and not vector.const and vector.elements is None:
        vector = b.maximum(b.minimum(vector, END), -END)
    return b.elements(vector)


@tf.op("Slice")
def slice_(b: Builder, x: Value, begin: Value, size: Value) -> Value:
    if x.rank == 0:
        return x
    starts, sizes = b.elements(begin), b.elements(size)
    ends = [b.where(b.less(n, 0), END, start + n) for start, n in zip(starts, sizes)]
    y = b.slice(x, starts, ends)
    stated = [n if isinstance(n, int) and n >= 0 else dim for n, dim in zip(sizes, y.shape)]
    if tuple(stated) == y.shape:
        return y
    return b.reshape(y, [n if isinstance(n, int) else b.dim(y, i) for i, n in enumerate(stated)])


def _stepped_positions(
    b: Builder, size: Size, begin: Size | None, end: Size | None, step: Value
) -> Value:
    """Python's `range(size)[begin:end:step]`, for a step that is chosen at run time."""
    is_back = b.less(step, 0)
    low = -b.cast(is_back, "int32")
    high = size + low

    def clamped(bound: Size | None, forward: Value, backward: Value) -> Value:
        if bound is None:
            return b.where(is_back, backward, forward)
        return b.minimum(b.maximum(b.wrap_indices(b.const(bound), size), low), high)

    start = clamped(begin, low, high)
    count = -b.floor_div(start - clamped(end, high, low), step)
    return start + counting(b, b.maximum(count, 0)) * step


@tf.op("StridedSlice")
def strided_slice(
    b: Builder,
    x: Value,
    begin: Value,
    end: Value,
    strides: Value,
    *,
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
    **_: Any,
) -> Value:
    entries = list(zip(_bounds(b, begin), _bounds(b, end), _bounds(b, strides), strict=True))
    require(ellipsis_mask.bit_count() <= 1, "it has more than one ellipsis")
    indexing = sum(not (ellipsis_mask | new_axis_mask) >> i & 1 for i in range(len(entries)))
    require(indexing <= x.rank, f"{x.type} has fewer axes than it indexes")
    whole: tuple[Size, Size, int] = (0, END, 1)
    bounds = [whole] * x.rank
    dropped: list[int] = []
    added: list[int] = []
    axis = 0
    for i, (start, stop, step) in enumerate(entries):
        if ellipsis_mask >> i & 1:
            axis += x.rank - indexing
            continue
        if new_axis_mask >> i & 1:
            added.append(axis - len(dropped) + len(added))
            continue
        first = None if begin_mask >> i & 1 else start
        last = None if end_mask >> i & 1 else stop
        if shrink_axis_mask >> i & 1:
            dropped.append(axis)
            if isinstance(start, int):
                bounds[axis] = start, start + 1 or END, 1
            else:
                x = b.gather(x, b.unsqueeze(b.wrap_indices(start, b.dim(x, axis)), [0]), axis)
        elif isinstance(step, int):
            from_edge, to_edge = (0, END) if step > 0 else (-1, -END)
            bounds[axis] = (
                from_edge if first is None else first,
                to_edge if last is None else last,
                step,
            )
        else:
            x = b.gather(x, _stepped_positions(b, b.dim(x, axis), first, last, step), axis)
        axis += 1
    if bounds != [whole] * x.rank:
        x = b.slice(x, *zip(*bounds))
    return b.unsqueeze(b.squeeze(x, dropped), added)


@tf.op("TensorStridedSliceUpdate")
def strided_slice_update(b: Builder, x: Value, *operands: Value, **masks: Any) -> Value:
    *bounds, update = operands
    positions = b.reshape(counting(b, b.product(b.dims(x))), b.shape(x))
    chosen = strided_slice(b, positions, *bounds, **masks)
    update = flat(b, b.broadcast_to(update, b.shape(chosen)))
    return b.reshape(b.scatter_nd(flat(b, x), b.reshape(chosen, [-1, 1]), update), b.shape(x))


@tf.op("StridedSliceGrad")
def strided_slice_grad(b: Builder, shape: Value, *operands: Value, **masks: Any) -> Value:
    return strided_slice_update(b, b.fill(shape, 0, operands[-1].dtype), *operands, **masks)


@tf.op("XlaDynamicSlice")
def dynamic_slice(b: Builder, x: Value, begin: Value, size: Value) -> Value:
    return slice_(b, x, _inside(b, x, begin, size), size)


@tf.op("XlaDynamicUpdateSlice")
def dynamic_update_slice(b: Builder, x: Value, update: Value, begin: Value) -> Value:
    return b.update_slice(x, update, _inside(b, x, begin, b.shape(update, begin.dtype)))


def _inside(b: Builder, x: Value, begin: Value, size: Value) -> Value:
    """XLA moves a block that would stick out."""
    return b.maximum(b.minimum(begin, b.shape(x, begin.dtype) - size), 0)
