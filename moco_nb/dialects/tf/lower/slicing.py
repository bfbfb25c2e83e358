"""Ops that slice, split and pad."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from moco_nb.canonical import Builder
from moco_nb.canonical.lowerings.control import on_axis
from moco_nb.canonical.lowerings.indexing import (
    dynamic_update_slice,
    mirror_pad,
    moved_inside,
    slice_by_size,
    split_with_rest,
    strided_slice,
)
from moco_nb.canonical.lowerings.operands import arange, flat
from moco_nb.dialects.tf.dialect import tf
from moco_nb.ir import Value, forwards

tf.op("MirrorPad")(mirror_pad)
tf.op("Slice")(slice_by_size)
tf.op("StridedSlice")(strided_slice)
tf.op("SplitV")(split_with_rest)
tf.op("XlaDynamicUpdateSlice")(dynamic_update_slice)


@tf.op("TensorStridedSliceUpdate", "StridedSliceAssign", "ResourceStridedSliceAssign")
@forwards(strided_slice)
def strided_slice_update(b: Builder, x: Value, *operands: Value, **masks: Any) -> Value:
    *bounds, update = operands
    positions = b.reshape(arange(b, b.product(b.dims(x))), b.shape(x))
    chosen = strided_slice(b, positions, *bounds, **masks)
    update = flat(b, b.broadcast_to(update, b.shape(chosen)))
    return b.reshape(b.scatter_nd(flat(b, x), b.reshape(chosen, [-1, 1]), update), b.shape(x))


@tf.op("StridedSliceGrad")
@forwards(strided_slice)
def strided_slice_grad(b: Builder, shape: Value, *operands: Value, **masks: Any) -> Value:
    return strided_slice_update(b, b.fill(shape, 0, operands[-1].dtype), *operands, **masks)


@tf.op("XlaDynamicSlice")
def dynamic_slice(b: Builder, x: Value, begin: Value, size: Value) -> Value:
    return slice_by_size(b, x, moved_inside(b, x, begin, size), size)


@tf.op("Split")
def split(b: Builder, axis: Value, x: Value, *, num_split: int) -> Sequence[Value]:
    if axis.const:
        return b.split(x, axis.item, num_split)
    return [
        on_axis(b, axis, x.rank, lambda b, axis, i=i: b.split(x, axis, num_split)[i])  # type: ignore[misc]
        for i in range(num_split)
    ]


@tf.op("Pad", "PadV2")
def pad(b: Builder, x: Value, paddings: Value, fill: Value | None = None) -> Value:
    return x if x.type.shape == () else b.pad(x, paddings, fill)
