"""Ops that rearrange, select or make up elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from moco_nb.canonical import Builder
from moco_nb.canonical.registry import require
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.dialects.tfl.lower.operands import is_quantized, moves, on_reals
from moco_nb.errors import Unsupported
from moco_nb.ir import TensorType, Value


@moves("RESHAPE")
def reshape(
    b: Builder, x: Value, shape: Value | None = None, *, new_shape: Sequence[int] = ()
) -> Value:
    if shape and shape.rank == 1:
        return b.reshape(x, shape)
    # Early files spell a scalar's shape [0].
    return b.reshape(x, [] if tuple(new_shape) == (0,) else new_shape)


@moves("SQUEEZE")
def squeeze(b: Builder, x: Value, *, squeeze_dims: Sequence[int] = ()) -> Value:
    return b.squeeze(x, squeeze_dims or [i for i, n in enumerate(x.static_shape) if n == 1])


@moves("EXPAND_DIMS")
def expand_dims(b: Builder, x: Value, axis: Value) -> Value:
    return b.unsqueeze(x, [axis.item])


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


@tfl.op("CONCATENATION")
def concatenation(b: Builder, *parts: Value, axis: int = 0, **attrs: Any) -> Any:
    type_ = attrs["output_types"][0]
    rescales = is_quantized(type_) and {p.type.quantization for p in parts} != {type_.quantization}
    if rescales or attrs.get("fused_activation_function", "NONE") != "NONE":
        return on_reals(lambda b, *reals: b.concat(reals, axis))(b, *parts, **attrs)
    return b.concat(parts, axis)


@moves("PACK")
def pack(b: Builder, *parts: Value, axis: int = 0) -> Value:
    return b.stack(parts, axis)


@moves("UNPACK")
def unpack(b: Builder, x: Value, *, axis: int = 0, output_types: Sequence[Any]) -> Sequence[Value]:
    return b.unstack(x, axis, len(output_types))


@moves("SPLIT")
def split(b: Builder, axis: Value, x: Value, *, output_types: Sequence[Any]) -> Sequence[Value]:
    return b.split(x, axis.item, len(output_types))


@moves("PAD", "PADV2")
def pad(b: Builder, x: Value, pads: Value, fill: Value | None = None) -> Value:
    if fill is None and (quantization := x.type.quantization) and is_quantized(x.type):
        return b.pad(x, pads, quantization.zero_point)
    return b.pad(x, pads, fill)


@moves("MIRROR_PAD")
def mirror_pad(b: Builder, x: Value, pads: Value, *, mode: str = "REFLECT") -> Value:
    return b.pad(x, pads, mode="reflect" if mode == "REFLECT" else "symmetric")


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


def _indices(b: Builder, indices: Value) -> Value:
    return indices if indices.dtype == "int64" else b.cast(indices, "int32")


@moves("GATHER")
def gather(b: Builder, x: Value, indices: Value, *, axis: int = 0, batch_dims: int = 0) -> Value:
    batch_dims += indices.rank if batch_dims < 0 else 0
    require(0 <= batch_dims <= axis % x.rank, f"it cannot have {batch_dims} batch axes")
    return b.gather(x, _indices(b, indices), axis, batch_dims)


@moves("GATHER_ND")
def gather_nd(b: Builder, x: Value, indices: Value) -> Value:
    return b.gather_nd(x, _indices(b, indices))


@moves("SCATTER_ND")
def scatter_nd(b: Builder, indices: Value, updates: Value, shape: Value) -> Value:
    dtype = "int32" if updates.dtype == "bool" else updates.dtype
    sums = b.scatter_nd(b.fill(shape, 0, dtype), indices, b.cast(updates, dtype), "add")
    return b.cast(sums, updates.dtype)


@moves("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(b: Builder, x: Value, update: Value, begin: Value) -> Value:
    """A block that would stick out is moved back inside."""
    last = b.cast(b.shape(x) - b.shape(update), begin.dtype)
    return b.update_slice(x, update, b.minimum(b.maximum(begin, 0), last))


@moves("SELECT", "SELECT_V2")
def select(b: Builder, condition: Value, x: Value, y: Value, *, op_name: str) -> Value:
    if op_name == "SELECT" and condition.rank == 1:
        condition = b.along(condition, 0, max(x.rank, 1))
    return b.where(condition, x, y)


@tfl.op("WHERE")
def where(b: Builder, x: Value) -> Value:
    return b.nonzero(x)


@moves("ONE_HOT")
def one_hot(
    b: Builder, indices: Value, depth: Value, on: Value, off: Value, *, axis: int = 0
) -> Value:
    return b.where(b.one_hot(indices, depth, axis), b.scalar(on), b.scalar(off))


@moves("TOPK_V2")
def top_k(b: Builder, x: Value, k: Value, *, output_types: Sequence[TensorType]) -> list[Value]:
    values, indices = b.top_k(x, k)
    return [values, b.cast(indices, output_types[1].dtype or "int32")]


@tfl.op("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def non_max_suppression(
    b: Builder,
    boxes: Value,
    scores: Value,
    most: Value,
    iou: Value,
    least_score: Value,
    sigma: Value | None = None,
) -> list[Value]:
    """The results are filled up with zeros."""
    if sigma and sigma.item:
        raise Unsupported("soft suppression is not supported")
    chosen = b.non_max_suppression(boxes, scores, most, iou, least_score)
    count, length = b.const(b.dim(chosen, 0)), b.size(most)
    results = [chosen, b.gather(scores, chosen)] if sigma else [chosen]
    padded = [b.pad(result, [(0, length - count)]) for result in results]
    return [*[b.reshape(result, [length]) for result in padded], count]


@tfl.op("SHAPE")
def shape(b: Builder, x: Value, *, out_type: str = "", output_types: Sequence[TensorType]) -> Value:
    return b.shape(x, output_types[0].dtype or out_type or "int32")


@tfl.op("RANK")
def rank(b: Builder, x: Value) -> Value:
    return b.const(x.rank)


@tfl.op("RANGE")
def range_(b: Builder, start: Value, stop: Value, step: Value) -> Value:
    return b.range(start, stop, step)
