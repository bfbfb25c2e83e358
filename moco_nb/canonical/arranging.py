"""Ops that reorder, join, cut and pad."""

from __future__ import annotations

from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from moco_nb.canonical.registry import require, require_shape, same_shape
from moco_nb.canonical.reshaping import data_movement, sizes_in
from moco_nb.ir import Array, AxisMap, Dim, Quantization, Shape, Value, dims
from moco_nb.ir.declaration import Trait
from moco_nb.ir.inference import elements_of

if TYPE_CHECKING:
    from moco_nb.canonical import Builder

END = 2**31 - 1
"""As the end of a slice: through the last element. `-END` is the same for a negative step."""


def _replace(shape: Shape, axis: int, dim: Dim) -> Shape:
    return (*shape[:axis], dim, *shape[axis + 1 :])


def _transposed_quantization(x: Value, *, perm: tuple[int, ...]) -> Quantization | None:
    q = x.type.quantization
    return q and q.transposed(perm)


def _transpose_shape(x: Value, *, perm: tuple[int, ...]) -> Shape:
    if x.type.shape is None:
        return tuple(dims.unknown() for _ in perm)
    require(sorted(perm) == list(range(x.rank)), "{} does not permute {}", list(perm), x.type)
    return tuple([x.shape[axis] for axis in perm])


def _concat_shape(*parts: Value, axis: int) -> Shape:
    shape = list(parts[0].shape)
    for part in parts[1:]:
        require(part.rank == len(shape), "its operands differ in rank")
        for i, dim in enumerate(part.shape):
            shape[i] = shape[i] + dim if i == axis else dims.unify(shape[i], dim)
    return tuple(shape)


def _split_shape(x: Value, *, axis: int, sizes: tuple[int, ...]) -> list[Shape]:
    require(sizes and min(sizes) >= 0, "it cannot split into parts of the sizes {}", list(sizes))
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
    bounds = elements_of(begin).ravel().tolist(), elements_of(end).ravel().tolist(), steps
    require({*map(len, bounds)} == {x.rank}, "{} needs bounds and a step for each axis", x.type)
    return tuple(map(_slice_length, x.shape, *bounds))


def _slice(x: Array, begin: Array, end: Array, *, steps: tuple[int, ...]) -> Any:
    bounds: Any = (*map(slice, begin.tolist(), end.tolist(), steps), ...)
    return x[bounds]


def _pad_shape(x: Value, pads: Value, fill: Value | None, *, mode: str) -> Shape:
    amounts = sizes_in(pads)
    require(len(amounts) == 2 * x.rank, "{} needs {} pairs of pads", x.type, x.rank)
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


def _tile_shape(x: Value, repeats: Value) -> Shape:
    require_shape(repeats, (x.rank,), "repeats")
    counts = sizes_in(repeats)
    require(all(map(dims.is_nonnegative, counts)), "a count is negative")
    return tuple(size * count for size, count in zip(x.shape, counts))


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


Transpose = data_movement(
    "Transpose(x, *, perm)",
    "Axis i of the result is axis perm[i] of x.",
    lambda x, perm: x.transpose(perm),
    shape=_transpose_shape,
    quantization=_transposed_quantization,
    is_view=True,
)
Concat = data_movement(
    "Concat(*parts, axis)",
    "Joins the parts along an axis.",
    lambda *parts, axis: np.concatenate(parts, axis),
    data=None,
    traits={Trait.MERGES},
    shape=_concat_shape,
    axis_map=AxisMap(data=None),
)
Split = data_movement(
    "Split(x, *, axis, sizes)",
    "Cuts an axis into parts of these sizes, with an output for each.",
    lambda x, axis, sizes: np.split(x, list(accumulate(sizes[:-1])), axis),
    shape=_split_shape,
    dtype=lambda x, axis, sizes: [x.type.dtype] * len(sizes),
    decompose=_decompose_split,
    axis_map=AxisMap(),
)
Slice = data_movement(
    "Slice(x, begin: integer, end: integer, *, steps)",
    "Python's slicing, with an entry for every axis.",
    _slice,
    shape=_slice_shape,
    axis_map=AxisMap(1, (1, 2)),
    is_view=True,
)
Pad = data_movement(
    "Pad(x, pads: integer, fill?, *, mode: constant|reflect|symmetric)",
    "Extends each axis at both ends. `pads` is [rank, 2] and not negative; no `fill` means zero.",
    _pad,
    traits={Trait.MERGES},
    shape=_pad_shape,
    decompose=_decompose_pad,
    axis_map=AxisMap(1, (1,)),
)
Tile = data_movement(
    "Tile(x, repeats: integer)",
    "Repeats the whole of x along each axis.",
    np.tile,
    shape=_tile_shape,
    decompose=_decompose_tile,
    axis_map=AxisMap(1, (1,)),
)
Reverse = data_movement(
    "Reverse(x, *, axes)",
    "Reverses the order along these axes.",
    lambda x, axes: np.flip(x, axes),
    shape=same_shape,
    decompose=_decompose_reverse,
    axis_map=AxisMap(),
    is_view=True,
)
