"""Ops that make tensors or change their shape."""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import Builder, Size, require
from moco_nb.canonical.lowerings.operands import (
    Ints,
    axes_of,
    diagonal_offsets,
    known_elements,
    squeeze,
    unsqueeze,
    widened,
)
from moco_nb.canonical.registry import normal_axes
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.dialects.onnx.lower.operands import dtype_of, flat_around, one_of
from moco_nb.ir import Array, Value, dims


@onnx.op("Shape")
def shape_of(b: Builder, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    shape = b.shape(x, "int64")
    if start == 0 and end is None:
        return shape
    return b.slice_axis(shape, 0, start, x.rank if end is None else end)


@onnx.op("Size")
def size_of(b: Builder, x: Value) -> Value:
    return b.reduce_prod(b.shape(x, "int64"), [0])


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
def reshape(
    b: Builder, x: Value, target: Value | None = None, *, shape: Ints = (), allowzero: int = 0
) -> Value:
    target = target or b.const(shape, "int64")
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


@onnx.op("Tile")
def tile(b: Builder, x: Value, repeats: Value) -> Value:
    return b.tile(x, repeats)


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
