"""Ops that reorder, join, cut and pad."""

from __future__ import annotations

from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from moco_nb.canonical.registry import (
    common_dtype,
    require,
    same_shape,
)
from moco_nb.canonical.reshaping import mover, sizes_in
from moco_nb.ir import Array, AxisMap, Dim, Quantization, Shape, Value, dims
from moco_nb.ir.inference import elements_of

if TYPE_CHECKING:
    from moco_nb.canonical import Builder

END = 2**31 - 1
"""As the end of a slice: through the last element. `-END` is the same for a negative step."""


def _replace(shape: Shape, axis: int, dim: Dim) -> Shape:
    return (*shape[:axis], dim, *shape[axis + 1 :])


def _transposed_quantization(x: Value, *, perm: tuple[int, ...]) -> Quantization | None:
    q = x.type.quantization
    return q if q is None or q.axis is None else q.replace(axis=perm.index(q.axis))


def _transpose_shape(x: Value, *, perm: tuple[int, ...]) -> Shape:
    if x.type.shape is None:
        return tuple(dims.unknown() for _ in perm)
    require(sorted(perm) == list(range(x.rank)), f"{list(perm)} does not permute {x.type}")
    return tuple([x.shape[axis] for axis in perm])


def _concat_shape(*parts: Value, axis: int) -> Shape:
    shape = list(parts[0].shape)
    for part in parts[1:]:
        require(part.rank == len(shape), "its operands differ in rank")
        for i, dim in enumerate(part.shape):
            shape[i] = shape[i] + dim if i == axis else dims.unify(shape[i], dim)
    return tuple(shape)


def _split_shape(x: Value, *, axis: int, sizes: tuple[int, ...]) -> list[Shape]:
    require(min(sizes) >= 0, "a size is negative")
    dims.unify(x.shape[axis], sum(sizes))
    return [_replace(x.shape, axis, size) for size in sizes]


def _decompose_split(b: Builder, x: Value, *, axis: int, sizes: tuple[int, ...]) -> list[Value]:
    return [b.slice_axis(x, axis, end - size, end) for size, end in zip(sizes, accumulate(sizes))]


def _slice_length(dim: Dim, begin: Dim | None, end: Dim | None, step: int) -> Dim:
    if begin is None or end is None:
        return dims.unknown()
    if isinstance(dim, int) and isinstance(begin, int) and isinstance(end, int):
        return len(range(dim)[begin:end:step])
    if step < 0:
        starts_last = isinstance(begin, int) and (begin == -1 or begin >= END)
        is_whole = starts_last and isinstance(end, int) and end <= -END
        return (dim - step - 1) // -step if is_whole else dims.unknown()
    if not dims.is_nonnegative(begin) or not dims.is_nonnegative(end):
        return dims.unknown()
    stop = dim if isinstance(end, int) and end >= END else dims.minimum(end, dim)
    length = stop - dims.minimum(begin, stop)
    return (length + step - 1) // step if dims.is_nonnegative(length) else dims.unknown()


def _slice_shape(x: Value, begin: Value, end: Value, *, steps: tuple[int, ...]) -> Shape:
    bounds = zip(
        x.shape, elements_of(begin).tolist(), elements_of(end).tolist(), steps, strict=True
    )
    return tuple(_slice_length(*axis) for axis in bounds)


def _slice(x: Array, begin: Array, end: Array, *, steps: tuple[int, ...]) -> Any:
    bounds: Any = (*map(slice, begin.tolist(), end.tolist(), steps), ...)
    return x[bounds]


def _pad_shape(x: Value, pads: Value, fill: Value | None, *, mode: str) -> Shape:
    amounts = sizes_in(pads)
    require(len(amounts) == 2 * x.rank, f"{x.type} needs {x.rank} pairs of pads")
    require(all(map(dims.is_nonnegative, amounts)), "a pad is negative")
    return tuple(d + amounts[2 * i] + amounts[2 * i + 1] for i, d in enumerate(x.shape))


def _pad(x: Array, pads: Array, fill: Array | None, *, mode: Any) -> Any:
    extra: Any = {} if fill is None else {"constant_values": fill}
    return np.pad(x, pads, mode, **extra) if x.ndim else x


def _decompose_pad(b: Builder, x: Value, pads: Value, fill: Value | None, *, mode: str) -> Value:
    for axis in range(x.rank):
        before, after = b.elements(b.index(pads, axis))
        if before == after == 0:
            continue
        sizes = b.dims(x)
        if mode == "constant":
            value = fill or b.const(0, x.dtype)
            head, tail = (
                b.fill([*sizes[:axis], n, *sizes[axis + 1 :]], value) for n in (before, after)
            )
        else:
            edge = int(mode == "reflect")
            head = b.reverse(b.slice_axis(x, axis, edge, before + edge), [axis])
            tail = b.slice_axis(b.reverse(x, [axis]), axis, edge, after + edge)
        x = b.concat([*[head] * (before != 0), x, *[tail] * (after != 0)], axis)
    return x


def _decompose_tile(b: Builder, x: Value, repeats: Value) -> Value:
    for axis, count in enumerate(b.elements(repeats)):
        if count != 1:
            sizes = b.dims(x)
            before, size, after = sizes[:axis], sizes[axis], sizes[axis + 1 :]
            spread = b.broadcast_to(b.unsqueeze(x, [axis]), [*before, count, size, *after])
            x = b.reshape(spread, [*before, count * size, *after])
    return x


def _decompose_reverse(b: Builder, x: Value, *, axes: tuple[int, ...]) -> Value:
    bounds = [(-1, -END, -1) if axis in axes else (0, END, 1) for axis in range(x.rank)]
    return b.slice(x, *zip(*bounds))


Transpose = mover(
    "Transpose",
    lambda x, perm: x.transpose(perm),
    shape=_transpose_shape,
    quantization=_transposed_quantization,
    is_view=True,
)
Concat = mover(
    "Concat",
    lambda *parts, axis: np.concatenate(parts, axis),
    data=None,
    shape=_concat_shape,
    dtype=common_dtype,
    axis_map=AxisMap(data=None),
)
Split = mover(
    "Split",
    lambda x, axis, sizes: np.split(x, list(accumulate(sizes[:-1])), axis),
    shape=_split_shape,
    dtype=lambda x, axis, sizes: [x.type.dtype] * len(sizes),
    decompose=_decompose_split,
    axis_map=AxisMap(),
)
Slice = mover("Slice", _slice, shape=_slice_shape, axis_map=AxisMap(1, (1, 2)), is_view=True)
"""(x, begin, end): Python's slicing, with an entry for every axis."""
Pad = mover("Pad", _pad, shape=_pad_shape, decompose=_decompose_pad, axis_map=AxisMap(1, (1,)))
"""(x, pads, fill): `pads` is [rank, 2] and not negative; an absent fill is zero."""
Tile = mover(
    "Tile",
    np.tile,
    shape=lambda x, repeats: tuple(d * n for d, n in zip(x.shape, sizes_in(repeats), strict=True)),
    decompose=_decompose_tile,
    axis_map=AxisMap(1, (1,)),
)
Reverse = mover(
    "Reverse",
    lambda x, axes: np.flip(x, axes),
    shape=same_shape,
    decompose=_decompose_reverse,
    axis_map=AxisMap(),
    is_view=True,
)
