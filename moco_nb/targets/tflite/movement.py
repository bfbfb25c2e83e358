"""Ops that rearrange elements."""

from __future__ import annotations

from itertools import groupby

from moco_nb.canonical import ops
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.ir import TensorType, Value
from moco_nb.ir.dims import fixed_sizes
from moco_nb.rewrite import Match, Replacement
from moco_nb.targets.tflite.kernels import (
    ALL,
    MOVABLE,
    NUMBERS,
    NUMBERS_32,
    XNNPACK_RANK,
    int32,
    ints,
    kernel,
    legalize,
    merge_axes,
)

VIEWS = tfl["RESHAPE"], tfl["SQUEEZE"], tfl["EXPAND_DIMS"]
_ANY = MOVABLE | {"bool", "int16"}
_HIGHEST_TRANSPOSE = 5
_HIGHEST_RANK = 8


@legalize.rule(ops.Identity)
def identity(m: Match) -> Replacement:
    return m.inputs


@legalize.rule(ops.ShapeOf)
def shape(m: Match) -> Replacement:
    return m.become(tfl["SHAPE"], *m.inputs, out_type=m.attrs["dtype"])


def _before_views(m: Match, x: Value) -> Value:
    while view := m.producer(x, *VIEWS):
        x = view.inputs[0]
    return x


@legalize.rule(ops.Reshape, ops.Squeeze, ops.Unsqueeze)
def reshape(m: Match) -> Replacement:
    """A constant shape keeps the tensor static, and so in XNNPACK."""
    b, x, wanted = m.b, m.inputs[0], m.output.type
    source = _before_views(m, x)
    if wanted.shape is not None and source.type == wanted:
        return source
    if (target := fixed_sizes(wanted.shape)) is not None:
        return m.become(tfl["RESHAPE"], source, ints(b, target))
    if m.node.op is ops.Reshape:
        return m.become(tfl["RESHAPE"], source, int32(m, m.inputs[1]))
    if m.node.op is ops.Squeeze:
        has_kernel = x.rank <= _HIGHEST_RANK
        return m.become(tfl["SQUEEZE"], x, squeeze_dims=m.attrs["axes"]) if has_kernel else None
    *others, last = m.attrs["axes"]
    return m.become(tfl["EXPAND_DIMS"], b.unsqueeze(x, others), ints(b, last))


@kernel(ops.Transpose, dtypes=_ANY)
def transpose(m: Match) -> Replacement:
    b, (x,), perm = m.b, m.inputs, m.attrs["perm"]
    if len(perm) <= _HIGHEST_TRANSPOSE:
        return m.become(tfl["TRANSPOSE"], x, ints(b, perm))
    sizes = b.dims(x)
    moving = [axis for axis in perm if sizes[axis] != 1]
    place = {axis: index for index, axis in enumerate(sorted(moving))}
    runs = [
        [axis for _, axis in run]
        for _, run in groupby(enumerate(moving), lambda pair: place[pair[1]] - pair[0])
    ]
    order = sorted(runs)
    if len(runs) <= _HIGHEST_TRANSPOSE:
        y = b.transpose(merge_axes(b, x, order), map(order.index, runs))
    else:
        y = x
        for goal, run in enumerate(runs):  # each in turn jumps over those in its way
            if (at := order.index(run)) != goal:
                parts = order[:goal], order[goal:at], [run], order[at + 1 :]
                merged = [b.product(sizes[i] for axes in part for i in axes) for part in parts]
                y = b.transpose(b.reshape(y, merged), (0, 2, 1, 3))
                order.insert(goal, order.pop(at))
    return b.reshape(y, [sizes[axis] for axis in perm])


@kernel(ops.Concat, dtypes=_ANY, data=ALL)
def concatenate(m: Match) -> Replacement:
    axis, rank = m.attrs["axis"], m.output.rank
    if rank > XNNPACK_RANK:
        groups = range(axis), [axis], range(axis + 1, rank)
        rows = m.b.concat([merge_axes(m.b, part, groups) for part in m.inputs], 1)
        sizes = m.b.dims(m.inputs[0])
        return m.b.reshape(rows, [*sizes[:axis], m.b.dim(rows, 1), *sizes[axis + 1 :]])
    if m.output.dtype in NUMBERS and all(part.shape[axis] == 1 for part in m.inputs):
        shape = m.output.shape[:axis] + m.output.shape[axis + 1 :]
        items = [m.b.squeeze(x, [axis]) if x.const else _before_views(m, x) for x in m.inputs]
        if all(item.type.shape == shape for item in items):
            return m.become(tfl["PACK"], *items, values_count=len(items), axis=axis)
    return m.become(tfl["CONCATENATION"], *m.inputs, axis=axis)


@kernel(ops.Split, dtypes=MOVABLE | {"int16"})
def split(m: Match) -> Replacement:
    b, (x,), axis, sizes = m.b, m.inputs, m.attrs["axis"], m.attrs["sizes"]
    if len(sizes) == 1:
        return m.inputs
    if 0 in sizes or x.rank > XNNPACK_RANK:
        return None
    if set(sizes) == {1} and x.dtype in NUMBERS_32 and _are_squeezed(m):
        item = TensorType.of(x.dtype, x.shape[:axis] + x.shape[axis + 1 :])
        attrs = {"num": len(sizes), "axis": axis}
        items = b.emit_typed(tfl["UNPACK"], [x], attrs, [item] * len(sizes))
        return [b.unsqueeze(value, [axis]) for value in items]
    if len(set(sizes)) == 1:
        return m.become(tfl["SPLIT"], ints(b, axis), x, num_splits=len(sizes))
    return m.become(tfl["SPLIT_V"], x, ints(b, sizes), ints(b, axis), num_splits=len(sizes))


def _are_squeezed(m: Match) -> bool:
    users = [user for value in m.node.outputs for user in m.graph.consumers.get(value, ())]
    return bool(users) and all(
        user.op in (ops.Squeeze, ops.Reshape) and user.output.rank == m.output.rank - 1
        for user in users
    )


@kernel(ops.BroadcastTo, dtypes=_ANY)
def broadcast_to(m: Match) -> Replacement:
    b, (x, sizes), rank = m.b, m.inputs, len(m.output.type.shape or ())
    if m.output.is_static and x.type.size == m.output.type.size:
        return b.reshape(x, m.output.static_shape)
    if x.type.size == 1 and x.dtype in NUMBERS | {"bool"}:
        return m.become(tfl["FILL"], int32(m, sizes), b.scalar(x))
    if rank <= _HIGHEST_RANK:
        return m.become(tfl["BROADCAST_TO"], x, int32(m, sizes))
    x = b.at_rank(x, rank)
    for axis, size in enumerate(target := b.elements(sizes)):
        if x.shape[axis] != m.output.shape[axis]:
            rest = b.dims(x)[axis + 1 :]
            rows = merge_axes(b, x, [range(axis), [axis], range(axis + 1, rank)])
            rows = b.broadcast_to(rows, [b.dim(rows, 0), size, b.dim(rows, 2)])
            x = b.reshape(rows, [*target[: axis + 1], *rest])
    return x


@kernel(ops.Tile, dtypes=MOVABLE | {"bool", "string"})
def tile(m: Match) -> Replacement:
    x, repeats = m.inputs
    return m.become(tfl["TILE"], x, int32(m, repeats)) if x.type.shape != () else x


@kernel(ops.Reverse, dtypes=_ANY)
def reverse(m: Match) -> Replacement:
    """Older runtimes reverse one axis at a time. The kernel crashes if a size turns out zero."""
    (x,), (*others, last) = m.inputs, m.attrs["axes"]
    if x.rank > _HIGHEST_RANK or not x.is_static:
        return None
    return m.become(tfl["REVERSE_V2"], m.b.reverse(x, others), ints(m.b, [last]))


@kernel(ops.Range, dtypes=NUMBERS, data=ALL)
def count(m: Match) -> Replacement:
    """The kernel fails where the range would be empty, unless it ends where it starts."""
    b, (start, stop, step) = m.b, m.inputs
    if step.const:
        stop = (b.maximum if step.item > 0 else b.minimum)(stop, start)
    else:
        stop = b.where(b.greater(step, 0), b.maximum(stop, start), b.minimum(stop, start))
    return m.become(tfl["RANGE"], start, stop, step)


@kernel(ops.DepthToSpace, ops.SpaceToDepth, dtypes=MOVABLE)
def trade_depth(m: Match) -> Replacement:
    name = "DEPTH_TO_SPACE" if m.node.op is ops.DepthToSpace else "SPACE_TO_DEPTH"
    return m.become(tfl[name], *m.inputs, block_size=m.attrs["block"])


@kernel(ops.SpaceToBatch, ops.BatchToSpace, dtypes=MOVABLE)
def trade_batch(m: Match) -> Replacement:
    b, (x,), blocks = m.b, m.inputs, m.attrs["blocks"]
    if x.rank not in (3, 4) or len(blocks) > x.rank - 2:
        return None
    blocks += (1,) * (x.rank - 2 - len(blocks))
    name = "SPACE_TO_BATCH_ND" if m.node.op is ops.SpaceToBatch else "BATCH_TO_SPACE_ND"
    return m.become(tfl[name], x, ints(b, blocks), ints(b, [[0, 0]] * len(blocks)))
