"""Ops that make, describe, rearrange, slice and pad tensors."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from moco_nb.canonical import END, Builder, Size, normal_axis, require
from moco_nb.canonical.lowerings.elementwise import clamp
from moco_nb.canonical.lowerings.indexing import split_by_sizes, stepped_positions
from moco_nb.canonical.lowerings.operands import (
    Ints,
    Types,
    Values,
    axes_of,
    diagonal_offsets,
    known_elements,
    sizes_of,
    squeeze,
    unsqueeze,
    widened,
)
from moco_nb.canonical.registry import normal_axes
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.dialects.onnx.lower.operands import (
    dtype_of,
    flat_around,
    one_of,
    optional,
    unless_empty,
)
from moco_nb.ir import Array, Value, dims

onnx.op("Size")(lambda b, x: b.reduce_prod(b.shape(x, "int64"), [0]))
onnx.op("Tile")(lambda b, x, repeats: b.tile(x, repeats))


@onnx.op("Shape")
def shape_of(b: Builder, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    shape = b.shape(x, "int64")
    if start == 0 and end is None:
        return shape
    return b.slice_axis(shape, 0, start, x.rank if end is None else end)


@onnx.op("ConstantOfShape")
def constant_of_shape(b: Builder, shape: Value, *, value: Array | None = None) -> Value:
    fill = b.const(0.0 if value is None else value.reshape(()))
    return fill if shape.type.size == 0 else b.fill(shape, fill)


@onnx.op("Range")
def range_(b: Builder, start: Value, limit: Value, delta: Value) -> Value:
    return b.cast(b.range(*[widened(b, x) for x in (start, limit, delta)]), start.dtype)


@onnx.op("EyeLike")
def eye_like(b: Builder, x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    is_one = b.equal(diagonal_offsets(b, b.dim(x, -2), b.dim(x, -1)), b.size(k))
    return b.cast(is_one, x.dtype if dtype is None else dtype_of(dtype))


@onnx.op("Trilu", "com.microsoft.Trilu")
def trilu(b: Builder, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    compare = b.greater_equal if upper else b.less_equal
    return b.where(compare(diagonal_offsets(b, b.dim(x, -2), b.dim(x, -1)), b.size(k or 0)), x, 0)


@onnx.op("Reshape")
def reshape(b: Builder, x: Value, *rest: Any, shape: Ints = (), allowzero: int = 0) -> Value:
    (target,) = optional(b, rest, shape)
    known = known_elements(target)
    if allowzero or not (0 in known or None in known):
        return b.reshape(x, target if known else [])
    sizes = b.elements(target)
    for axis, size in enumerate(known):
        if size == 0:
            sizes[axis] = b.dim(x, axis)
        elif size is None and axis < x.rank:
            sizes[axis] = b.where(b.equal(sizes[axis], 0), b.dim(x, axis), sizes[axis])
    return b.reshape(x, sizes)


@onnx.op("Flatten")
def flatten(b: Builder, x: Value, *, axis: int = 1) -> Value:
    require(-x.rank <= axis <= x.rank, f"axis {axis} does not exist at rank {x.rank}")
    return flat_around(b, x, axis)


@onnx.op("Squeeze")
def squeeze_(b: Builder, x: Value, given: Value | None = None, *, axes: Ints = ()) -> Value:
    return squeeze(b, x, axes_of(b, given or b.const(axes, "int64"), x.rank))


@onnx.op("Unsqueeze", "com.microsoft.ExpandDims")
def unsqueeze_(b: Builder, x: Value, given: Value | None = None, *, axes: Ints = ()) -> Value:
    return unsqueeze(b, x, given or b.const(axes, "int64"))


@onnx.op("Transpose")
def transpose(b: Builder, x: Value, *, perm: Ints | None = None) -> Value:
    perm = perm or tuple(reversed(range(x.rank)))
    require(len(normal_axes(perm, x.rank)) == x.rank, f"{list(perm)} does not permute its axes")
    return b.transpose(x, perm)


@onnx.op("Concat")
def concat(b: Builder, *parts: Value, axis: int = 1) -> Value:
    return b.concat([part for part in parts if part.type.shape != (0,)] or parts[:1], axis)


@onnx.op("Expand")
def expand(b: Builder, x: Value, shape: Value) -> Value:
    """The tensor and the shape broadcast against each other."""
    known, asked = known_elements(shape), b.elements(shape)
    x = b.at_rank(x, len(asked))
    sizes: list[Size] = b.dims(x)
    for axis, (dim, size) in enumerate(zip(known, asked), x.rank - len(asked)):
        if dim == 1 or dim == x.shape[axis]:
            continue
        if x.shape[axis] == 1 or isinstance(dim, int):
            sizes[axis] = size
        elif isinstance(x.shape[axis], dims.Sym):
            either = sizes[axis] = b.where(b.equal(size, 1), sizes[axis], size)
            if dim is not None and dims.is_nonnegative(dim):
                either.elements = np.array(dims.broadcast((x.shape[axis],), (dim,))[0], object)
    return b.broadcast_to(x, sizes)


def _swap_channel_factors(b: Builder, x: Value, first: Size, second: Size) -> Value:
    """Reorders the channels by reading them as a `first` by `second` matrix and transposing it."""
    order = b.transpose(b.reshape(b.range(0, first * second), [first, second]), (1, 0))
    return b.gather(x, b.reshape(order, [-1]), 1)


@onnx.op("DepthToSpace")
def depth_to_space(b: Builder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    one_of("mode", mode, "DCR", "CRD")
    area = blocksize**2
    if mode == "CRD" and x.shape[1] != area:
        x = _swap_channel_factors(b, x, b.dim(x, 1) // area, area)
    return b.depth_to_space(x, blocksize, channels_last=False)


@onnx.op("SpaceToDepth")
def space_to_depth(b: Builder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    one_of("mode", mode, "DCR", "CRD")
    y = b.space_to_depth(x, blocksize, channels_last=False)
    return _swap_channel_factors(b, y, blocksize**2, b.dim(x, 1)) if mode == "CRD" else y


@onnx.op("Slice", "DynamicSlice")
def slice_(
    b: Builder, x: Value, *rest: Any, starts: Ints = (), ends: Ints = (), axes: Ints = ()
) -> Value:
    firsts, lasts, chosen, strides = optional(b, rest, starts, ends, axes, None)

    def spread(vector: Value | None, default: int) -> list[Size]:
        if vector is None:
            return [default] * x.rank
        return _per_axis(b, unless_empty(chosen), sizes_of(b, vector), x.rank, default)

    begin, end, steps = spread(firsts, 0), spread(lasts, END), list[int]()
    for axis, step in enumerate(spread(unless_empty(strides), 1)):
        if isinstance(step, Value) or step < 0:
            if begin[axis] != -1:  # Even backwards, a start before the first element is that one.
                begin[axis] = b.maximum(begin[axis], -b.dim(x, axis))
            # onnxruntime reads the largest integer as "all the way" in either direction.
            is_whole = b.logical_and(b.equal(end[axis], END), b.less(step, 0))
            end[axis] = b.where(is_whole, -END, end[axis])
        if isinstance(step, Value):
            positions = stepped_positions(b, b.dim(x, axis), begin[axis], end[axis], step)
            x, begin[axis], end[axis], step = b.gather(x, positions, axis), 0, END, 1
        steps.append(step)
    return b.slice(x, begin, end, steps)


@onnx.op("Split")
def split_(
    b: Builder,
    x: Value,
    given: Value | None = None,
    *,
    output_types: Types,
    axis: int = 0,
    split: Ints = (),
    num_outputs: int = 0,
) -> Values:
    if sizes := unless_empty(given or b.const(split, "int64")):
        return split_by_sizes(b, x, axis, sizes)
    if not num_outputs:
        return b.split(x, axis, len(output_types))
    require(num_outputs == len(output_types), "num_outputs is not its number of outputs")
    length = b.dim(x, axis)
    chunk = (length + (num_outputs - 1)) // num_outputs
    if isinstance(length, int) and isinstance(chunk, int):
        return b.split(x, axis, np.clip(length - chunk * np.arange(num_outputs), 0, chunk).tolist())
    bounds = [chunk * i for i in range(num_outputs + 1)]
    return [b.slice_axis(x, axis, *pair) for pair in pairwise(bounds)]


@onnx.op("Pad")
def pad(
    b: Builder,
    x: Value,
    *rest: Any,
    mode: str = "constant",
    pads: Ints = (),
    paddings: Ints = (),
    value: float | None = None,
) -> Value:
    one_of("mode", mode, "constant", "reflect", "edge", "wrap")
    given, fill, axes = optional(b, rest, pads or paddings, None, None)  # Opset 1 has `paddings`.
    amounts = b.elements(given)
    half = len(amounts) // 2
    require(axes or half == x.rank, f"it has {len(amounts)} pads for {x.rank} axes")
    before, after = (_per_axis(b, axes, n, x.rank, 0) for n in (amounts[:half], amounts[half:]))
    may_crop = any(n is None or not dims.is_nonnegative(n) for n in known_elements(given))
    if may_crop and mode != "constant":
        x = _cropped(b, x, before, after)
    grown = ([b.size(b.maximum(n, 0)) if may_crop else n for n in side] for side in (before, after))
    pairs: list[tuple[Size, Size]] = list(zip(*grown))
    if mode == "constant":
        x = b.pad(x, pairs, unless_empty(fill) or value)
        return _cropped(b, x, before, after) if may_crop else x
    if mode == "reflect" and not any(map(_outgrows, b.dims(x), pairs)):
        return b.pad(x, pairs, mode="reflect")
    if mode == "edge" and all(n in (0, 1) for pair in pairs for n in pair):
        return b.pad(x, pairs, mode="symmetric")
    for axis, pair in enumerate(pairs):
        if pair != (0, 0):
            require(x.shape[axis] != 0, "an empty axis has nothing to repeat")
            x = b.gather(x, _padded_positions(b, b.dim(x, axis), *pair, mode), axis)
    return x


def _outgrows(size: Size, pair: tuple[Size, Size]) -> bool:
    """Whether a pad is too long for Canonical's reflection, which mirrors only once."""
    return isinstance(size, int) and any(isinstance(n, int) and n and n >= size for n in pair)


def _cropped(b: Builder, x: Value, before: list[Size], after: list[Size]) -> Value:
    """Applies the negative pads, which cut."""
    begin = [b.maximum(-n, 0) for n in before]
    end = [b.where(b.less(n, 0), n, END) for n in after]
    return b.slice(x, begin, end)


def _padded_positions(b: Builder, length: Size, before: Size, after: Size, mode: str) -> Value:
    positions = b.range(0, length + before + after) - before
    last = length - 1
    if mode == "edge":
        return clamp(b, positions, 0, last)
    if mode == "wrap":
        return b.floor_mod(positions, length)
    return last - abs(b.floor_mod(positions, b.maximum(last * 2, 1)) - last)


def _per_axis(
    b: Builder, axes: Value | None, given: Sequence[Size], rank: int, default: int
) -> list[Size]:
    """An entry for every axis, from those for `axes`, which by default are the leading ones."""
    entries: list[Size] = [default] * rank
    listed = range(len(given)) if axes is None else b.elements(axes)
    require(len(listed) == len(given), "it has {} entries for {} axes", len(given), len(listed))
    for axis, size in zip(listed, given):
        if isinstance(axis, int):
            entries[normal_axis(axis, rank)] = size
        else:
            position = b.wrap_indices(axis, rank)
            entries = [b.where(b.equal(position, i), size, old) for i, old in enumerate(entries)]
    return entries
