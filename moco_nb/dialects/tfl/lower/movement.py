"""Ops that make, describe, rearrange, slice and pad tensors."""

from __future__ import annotations

from typing import Any

from moco_nb.canonical import Builder
from moco_nb.canonical.lowerings.indexing import (
    dynamic_update_slice,
    mirror_pad,
    slice_by_size,
    split_with_rest,
    strided_slice,
)
from moco_nb.canonical.lowerings.operands import Ints, Types, dilated, squeeze, unsqueeze
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.dialects.tfl.lower.operands import is_quantized, moves, on_reals
from moco_nb.ir import Value, forwards

moves("DYNAMIC_UPDATE_SLICE")(dynamic_update_slice)
moves("SPLIT_V")(split_with_rest)
moves("STRIDED_SLICE")(strided_slice)
moves("SLICE")(slice_by_size)
moves("MIRROR_PAD")(mirror_pad)
moves("EXPAND_DIMS")(unsqueeze)
moves("DENSIFY")(lambda b, x: x)  # Sparse constants are made dense as they are read.
moves("SQUEEZE")(lambda b, x, *, squeeze_dims=(): squeeze(b, x, tuple(squeeze_dims)))
moves("TRANSPOSE")(lambda b, x, perm: b.transpose(x, perm.ints))
moves("BROADCAST_TO")(lambda b, x, shape: b.broadcast_to(x, shape))
moves("TILE")(lambda b, x, repeats: b.tile(x, repeats))
moves("REVERSE_V2")(lambda b, x, axes: b.reverse(x, axes.ints))
moves("PACK")(lambda b, *parts, axis=0: b.stack(parts, axis))
moves("UNPACK")(lambda b, x, *, axis=0, output_types: b.unstack(x, axis, len(output_types)))
moves("DEPTH_TO_SPACE")(lambda b, x, *, block_size: b.depth_to_space(x, block_size))
moves("SPACE_TO_DEPTH")(lambda b, x, *, block_size: b.space_to_depth(x, block_size))
moves("BATCH_TO_SPACE_ND")(lambda b, x, blocks, crops: b.batch_to_space(x, blocks.ints, crops))
moves("SPLIT")(lambda b, axis, x, *, output_types: b.split(x, axis.item, len(output_types)))
tfl.op("ZEROS_LIKE")(lambda b, x: b.fill_like(x, 0))
tfl.op("RANK")(lambda b, x: b.const(x.rank))
tfl.op("RANGE")(lambda b, start, stop, step: b.range(start, stop, step))


@moves("RESHAPE")
def reshape(b: Builder, x: Value, shape: Value | None = None, *, new_shape: Ints = ()) -> Value:
    if shape and shape.rank == 1:
        return b.reshape(x, shape)
    # Early files spell a scalar's shape [0].
    return b.reshape(x, [] if tuple(new_shape) == (0,) else new_shape)


@moves("FILL")
def fill(b: Builder, shape: Value, value: Value) -> Value:
    return b.fill(shape, b.scalar(value))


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


moves("DILATE")(lambda b, x, steps, fill: dilated(b, x, steps.ints, fill))


@moves("SPACE_TO_BATCH_ND")
def space_to_batch(b: Builder, x: Value, blocks: Value, pads: Value) -> Value:
    if is_quantized(x.type):
        x = pad(b, x, b.pad(pads, [(1, x.rank - 1 - len(blocks.ints)), (0, 0)]))
        pads = b.fill_like(pads, 0)
    return b.space_to_batch(x, blocks.ints, pads)


@tfl.op("SHAPE")
def shape(b: Builder, x: Value, *, out_type: str = "", output_types: Types) -> Value:
    return b.shape(x, output_types[0].dtype or out_type or "int32")


@moves("PAD", "PADV2")
def pad(b: Builder, x: Value, pads: Value, fill: Value | None = None) -> Value:
    if fill is None and (quantization := x.type.quantization) and is_quantized(x.type):
        return b.pad(x, pads, quantization.zero_point)
    return b.pad(x, pads, fill)
