"""Ops that make, describe, rearrange, slice and pad tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from moco_nb.canonical import Builder
from moco_nb.canonical.lowerings.indexing import (
    dynamic_update_slice,
    mirror_pad,
    slice_by_size,
    split_with_rest,
    strided_slice,
)
from moco_nb.canonical.lowerings.operands import Types, squeeze, unsqueeze
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.dialects.tfl.lower.operands import is_quantized, moves, on_reals
from moco_nb.ir import Value, forwards

moves("EXPAND_DIMS")(unsqueeze)


@moves("RESHAPE")
def reshape(
    b: Builder, x: Value, shape: Value | None = None, *, new_shape: Sequence[int] = ()
) -> Value:
    if shape and shape.rank == 1:
        return b.reshape(x, shape)
    # Early files spell a scalar's shape [0].
    return b.reshape(x, [] if tuple(new_shape) == (0,) else new_shape)


@moves("SQUEEZE")
def squeeze_(b: Builder, x: Value, *, squeeze_dims: Sequence[int] = ()) -> Value:
    return squeeze(b, x, tuple(squeeze_dims))


@moves("TRANSPOSE")
def transpose(b: Builder, x: Value, perm: Value) -> Value:
    return b.transpose(x, perm.ints)


@moves("DENSIFY")
def densify(b: Builder, x: Value) -> Value:
    """Sparse constants are made dense as they are read."""
    return x


@moves("BROADCAST_TO")
def broadcast_to(b: Builder, x: Value, shape: Value) -> Value:
    return b.broadcast_to(x, shape)


@moves("FILL")
def fill(b: Builder, shape: Value, value: Value) -> Value:
    return b.fill(shape, b.scalar(value))


@tfl.op("ZEROS_LIKE")
def zeros_like(b: Builder, x: Value) -> Value:
    return b.fill_like(x, 0)


@moves("TILE")
def tile(b: Builder, x: Value, repeats: Value) -> Value:
    return b.tile(x, repeats)


@moves("REVERSE_V2")
def reverse(b: Builder, x: Value, axes: Value) -> Value:
    return b.reverse(x, axes.ints)


@on_reals
def _rescaled_concatenation(b: Builder, *parts: Value, axis: int = 0) -> Value:
    return b.concat(parts, axis)


@tfl.op("CONCATENATION")
@forwards(_rescaled_concatenation)
def concatenation(b: Builder, *parts: Value, axis: int = 0, **attrs: Any) -> Any:
    type_ = attrs["output_types"][0]
    rescales = is_quantized(type_) and {p.type.quantization for p in parts} != {type_.quantization}
    if rescales or attrs.get("fused_activation_function", "NONE") != "NONE":
        return _rescaled_concatenation(b, *parts, axis=axis, **attrs)
    return b.concat(parts, axis)


@moves("PACK")
def pack(b: Builder, *parts: Value, axis: int = 0) -> Value:
    return b.stack(parts, axis)


@moves("UNPACK")
def unpack(b: Builder, x: Value, *, axis: int = 0, output_types: Types) -> Sequence[Value]:
    return b.unstack(x, axis, len(output_types))


@moves("DILATE")
def dilate(b: Builder, x: Value, dilations: Value, fill: Value) -> Value:
    for axis, step in enumerate(dilations.ints):
        if step > 1:
            sizes = b.dims(x)
            gaps = [(0, (step - 1) * (i == axis + 1)) for i in range(x.rank + 1)]
            sizes[axis] = sizes[axis] * step
            x = b.reshape(b.pad(b.unsqueeze(x, [axis + 1]), gaps, fill), sizes)
            x = b.slice_axis(x, axis, 0, sizes[axis] - (step - 1))
    return x


@moves("DEPTH_TO_SPACE")
def depth_to_space(b: Builder, x: Value, *, block_size: int) -> Value:
    return b.depth_to_space(x, block_size)


@moves("SPACE_TO_DEPTH")
def space_to_depth(b: Builder, x: Value, *, block_size: int) -> Value:
    return b.space_to_depth(x, block_size)


@moves("SPACE_TO_BATCH_ND")
def space_to_batch(b: Builder, x: Value, blocks: Value, pads: Value) -> Value:
    if is_quantized(x.type):
        x = pad(b, x, b.pad(pads, [(1, x.rank - 1 - len(blocks.ints)), (0, 0)]))
        pads = b.fill_like(pads, 0)
    return b.space_to_batch(x, blocks.ints, pads)


@moves("BATCH_TO_SPACE_ND")
def batch_to_space(b: Builder, x: Value, blocks: Value, crops: Value) -> Value:
    return b.batch_to_space(x, blocks.ints, crops)


@tfl.op("SHAPE")
def shape(b: Builder, x: Value, *, out_type: str = "", output_types: Types) -> Value:
    return b.shape(x, output_types[0].dtype or out_type or "int32")


@tfl.op("RANK")
def rank(b: Builder, x: Value) -> Value:
    return b.const(x.rank)


@tfl.op("RANGE")
def range_(b: Builder, start: Value, stop: Value, step: Value) -> Value:
    return b.range(start, stop, step)


moves("MIRROR_PAD")(mirror_pad)
moves("SLICE")(slice_by_size)
moves("STRIDED_SLICE")(strided_slice)
moves("SPLIT_V")(split_with_rest)
moves("DYNAMIC_UPDATE_SLICE")(dynamic_update_slice)


@moves("SPLIT")
def split(b: Builder, axis: Value, x: Value, *, output_types: Types) -> Sequence[Value]:
    return b.split(x, axis.item, len(output_types))


@moves("PAD", "PADV2")
def pad(b: Builder, x: Value, pads: Value, fill: Value | None = None) -> Value:
    if fill is None and (quantization := x.type.quantization) and is_quantized(x.type):
        return b.pad(x, pads, quantization.zero_point)
    return b.pad(x, pads, fill)
