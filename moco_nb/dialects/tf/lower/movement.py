"""Ops that make, describe, rearrange, slice and pad tensors."""

from __future__ import annotations

from typing import Any

from moco_nb.canonical import END, Builder, require
from moco_nb.canonical.lowerings.control import on_axis
from moco_nb.canonical.lowerings.indexing import (
    dynamic_update_slice,
    mirror_pad,
    moved_inside,
    slice_by_size,
    split_with_rest,
    strided_slice,
)
from moco_nb.canonical.lowerings.operands import (
    Values,
    arange,
    axis_flags,
    flat,
    squeeze,
    unsqueeze,
)
from moco_nb.dialects.tf.dialect import tf
from moco_nb.dialects.tf.lower.operands import is_channels_last
from moco_nb.ir import TensorType, Value, forwards

_LOGGING = """message summarize first_n end output_stream tensor_name device_name debug_ops_spec
    debug_urls gated_grpc io_index io_of_node is_input op_name output_slot circular_buffer_size
    tensor_debug_mode tfdbg_context_id tfdbg_run_id""".split()  # noqa: SIM905
"""These attributes say what to log and where, so they do not affect any result."""


tf.op("XlaDynamicUpdateSlice")(dynamic_update_slice)
tf.op("SplitV")(split_with_rest)
tf.op("StridedSlice")(strided_slice)
tf.op("Slice")(slice_by_size)
tf.op("MirrorPad")(mirror_pad)
tf.op("IdentityN", "XlaOptimizationBarrier")(lambda b, *values: values)
tf.op("Size")(lambda b, x, *, out_type: b.reduce_prod(b.shape(x, out_type)))
tf.op("Rank")(lambda b, x: b.const(b.dim(b.shape(x), 0)))
tf.op("Empty", harmless=["init"])(lambda b, shape, *, dtype: b.fill(shape, 0, dtype))
tf.op("ZerosLike", "OnesLike")(lambda b, x, *, op_name: b.fill_like(x, op_name == "OnesLike"))
tf.op("Range")(lambda b, start, limit, delta: b.range(start, limit, delta))
tf.op("ExpandDims")(lambda b, x, axis: unsqueeze(b, x, axis if axis.const else b.scalar(axis)))
tf.op("Squeeze")(lambda b, x, *, squeeze_dims: squeeze(b, x, tuple(squeeze_dims)))
tf.op("BroadcastTo")(lambda b, x, shape: b.broadcast_to(x, shape))
tf.op("Tile")(lambda b, x, multiples: x if x.type.shape == () else b.tile(x, multiples))
tf.op("ParallelConcat", harmless=["shape"])(lambda b, *parts: b.concat(parts, 0))
tf.op("Pack")(lambda b, *parts, axis: b.stack(parts, axis))
tf.op("Unpack")(lambda b, x, *, num, axis: b.unstack(x, axis, num) if num else [])


@tf.op("Identity", "StopGradient", "Snapshot", "DeepCopy", "GuaranteeConst", "RefIdentity")
@tf.op("DebugGradientIdentity", "XlaClusterOutput", "ReadVariableOp")
@tf.op("DebugIdentity", "DebugIdentityV2", "DebugIdentityV3", "Copy", "CopyHost", harmless=_LOGGING)
@tf.op("CheckNumerics", "CheckNumericsV2", "Print", "PreventGradient", harmless=_LOGGING)
@tf.op("PlaceholderWithDefault", "XlaSharding", harmless=["shape", "sharding", "unspecified_dims"])
def identity(b: Builder, x: Value, *_: Value) -> Value:
    return x


tf.op("NoOp", "Assert", "PrintV2", "ControlTrigger", harmless=_LOGGING)(lambda b, *_: ())


@tf.op("EnsureShape")
def ensure_shape(b: Builder, x: Value, *, shape: tuple[int | None, ...] | None) -> Value:
    known = x.type.merge(TensorType(None, shape))
    if known.shape is None or known.knowledge == x.type.knowledge:
        return x
    sizes = b.shape(x)
    stated = [n if isinstance(n, int) else b.gather(sizes, i) for i, n in enumerate(known.shape)]
    return b.reshape(x, stated)


@tf.op("Shape", "ShapeN", "VariableShape")
def shape_of(b: Builder, *values: Value, out_type: str) -> list[Value]:
    return [b.shape(x, out_type) for x in values]


def at_one_rank(b: Builder, shapes: Values) -> list[Value]:
    """Pads shape vectors with the leading ones that broadcasting would add."""
    rank = max(shape.static_dim(0) for shape in shapes)
    return [b.pad(shape, [(rank - shape.static_dim(0), 0)], 1) for shape in shapes]


@tf.op("BroadcastArgs")
def broadcast_args(b: Builder, *shapes: Value) -> Value:
    first, second = at_one_rank(b, shapes)
    return b.where(b.equal(first, 1), second, first)


@tf.op("ConcatOffset")
def concat_offset(b: Builder, axis: Value, *shapes: Value) -> list[Value]:
    rank = shapes[0].static_dim(0)
    is_axis = b.one_hot(b.floor_mod(axis, rank), rank)
    offsets = b.cumsum(b.where(is_axis, b.stack(shapes, 0), 0), 0, exclusive=True)
    return b.unstack(offsets, 0)


@tf.op("DataFormatDimMap")
def data_format_dim_map(b: Builder, x: Value, *, src_format: str, dst_format: str) -> Value:
    table = b.const([dst_format.index(label) for label in src_format], x.dtype)
    return b.gather(table, b.floor_mod(x, len(src_format)))


@tf.op("DataFormatVecPermute")
def data_format_vec_permute(b: Builder, x: Value, *, src_format: str, dst_format: str) -> Value:
    labels = [c for c in src_format if c not in "NC" or x.static_dim(0) == len(src_format)]
    return b.gather(x, [labels.index(c) for c in dst_format if c in labels])


@tf.op("Fill")
def fill(b: Builder, shape: Value, value: Value) -> Value:
    return b.fill(flat(b, shape), b.scalar(value))


@tf.op("LinSpace")
def lin_space(b: Builder, start: Value, stop: Value, num: Value) -> Value:
    counts = arange(b, b.size(num), start.dtype)
    last = b.cast(b.maximum(b.size(num) - 1, 1), start.dtype)
    spaced = start + counts * ((stop - start) / last)
    return b.where(b.equal(counts, last), stop, spaced)


@tf.op("Reshape")
def reshape(b: Builder, x: Value, shape: Value) -> Value:
    return b.reshape(x, b.unsqueeze(shape, [0]) if shape.type.shape == () else shape)


@tf.op("Transpose")
def transpose(b: Builder, x: Value, perm: Value) -> Value:
    if perm.const:
        return b.transpose(x, perm.ints)
    sizes, perm = b.dims(x), b.floor_mod(b.cast(perm, "int32"), max(x.rank, 1))
    strides = b.gather(b.vector([b.product(sizes[i + 1 :]) for i in range(x.rank)]), perm)
    positions = b.const(0)
    for size, stride in zip(b.elements(b.gather(b.shape(x), perm)), b.elements(strides)):
        positions = b.unsqueeze(positions, [-1]) + arange(b, size) * stride
    return b.gather(flat(b, x), positions)


@tf.op("Concat")
def concat(b: Builder, axis: Value, *parts: Value) -> Value:
    parts = tuple(b.unsqueeze(part, [0]) if part.rank == 0 else part for part in parts)
    return on_axis(b, axis, parts[0].rank, lambda b, axis: b.concat(parts, axis))


tf.op("ConcatV2")(lambda b, *operands: concat(b, operands[-1], *operands[:-1]))


@tf.op("Reverse")
def reverse(b: Builder, x: Value, flags: Value) -> Value:
    for axis, flag in enumerate(b.unstack(flags, 0, x.rank) if x.rank else ()):
        flipped = b.reverse(x, [axis]) if not flag.const or flag.item else x
        x = flipped if flag.const else b.where(flag, flipped, x)
    return x


@tf.op("ReverseV2")
def reverse_v2(b: Builder, x: Value, axes: Value) -> Value:
    if axes.const:
        return b.reverse(x, axes.ints)
    return reverse(b, x, axis_flags(b, axes % x.rank, x.rank))


@tf.op("Roll")
def roll(b: Builder, x: Value, shifts: Value, axes: Value) -> Value:
    is_axis = b.one_hot(b.floor_mod(flat(b, axes), x.rank), x.rank)
    totals = b.reduce_sum(b.where(is_axis, b.unsqueeze(flat(b, shifts), [1]), 0), [0])
    for axis, total in enumerate(b.elements(totals)):
        if total == 0:
            continue
        size = b.dim(x, axis)
        cut = b.size(b.floor_mod(-total, b.maximum(size, 1)))
        if isinstance(cut, int) and isinstance(size, int):
            x = b.concat([b.slice_axis(x, axis, cut, END), b.slice_axis(x, axis, 0, cut)], axis)
        else:
            x = b.gather(x, b.floor_mod(arange(b, size) + cut, size), axis)
    return x


@tf.op("DepthToSpace", "SpaceToDepth")
def depth_blocks(b: Builder, x: Value, *, op_name: str, block_size: int, data_format: str) -> Value:
    move = b.depth_to_space if op_name == "DepthToSpace" else b.space_to_depth
    return move(x, block_size, is_channels_last(data_format))


@tf.op("SpaceToBatch", "BatchToSpace", "SpaceToBatchND", "BatchToSpaceND")
def batch_blocks(b: Builder, x: Value, *rest: Value, op_name: str, block_size: int = 0) -> Value:
    """The last input has the pads or the crops. The ND ops have the block sizes before it."""
    blocks = rest[0].ints if op_name.endswith("ND") else [block_size] * 2
    require(min(blocks, default=1) > 0, "a block size is not positive")
    move = b.space_to_batch if op_name.startswith("Space") else b.batch_to_space
    return move(x, blocks, rest[-1])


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
def split(b: Builder, axis: Value, x: Value, *, num_split: int) -> Values:
    if axis.const:
        return b.split(x, axis.item, num_split)

    def part(i: int) -> Value:
        return on_axis(b, axis, x.rank, lambda b, axis: b.split(x, axis, num_split)[i])

    return list(map(part, range(num_split)))


@tf.op("Pad", "PadV2")
def pad(b: Builder, x: Value, paddings: Value, fill: Value | None = None) -> Value:
    return x if x.type.shape == () else b.pad(x, paddings, fill)
