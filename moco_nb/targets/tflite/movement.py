"""Ops that rearrange elements."""

from __future__ import annotations

from moco_nb.canonical import ops
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.ir import TensorType, Value
from moco_nb.ir.dims import fixed_sizes
from moco_nb.rewrite import Match, Replacement
from moco_nb.targets.legalizer import Rules, TargetMatch
from moco_nb.targets.tflite.operands import int32, ints

rules = Rules()
VIEWS = tfl["RESHAPE"], tfl["SQUEEZE"], tfl["EXPAND_DIMS"]
"""The operators that change only a tensor's shape."""


@rules.rule(ops.ShapeOf)
def shape(m: TargetMatch) -> Replacement:
    """SHAPE reads no elements, so it takes any dtype."""
    return m.write("SHAPE", *m.inputs, out_type=m.attrs["dtype"])


def _before_views(m: Match, x: Value) -> Value:
    while view := m.producer(x, *VIEWS):
        x = view.inputs[0]
    return x


@rules.rule(ops.Reshape, ops.Squeeze, ops.Unsqueeze)
def reshape(m: TargetMatch) -> Replacement:
    """A constant shape is preferred, since it keeps the tensor static, and so in XNNPACK."""
    b, x, wanted = m.b, m.inputs[0], m.output.type
    source = _before_views(m, x)
    if wanted.shape is not None and source.type == wanted:
        return source
    if (target := fixed_sizes(wanted.shape)) is not None:
        return m.write("RESHAPE", source, ints(b, target))
    if m.node.op is ops.Reshape:
        return m.write("RESHAPE", source, int32(m, m.inputs[1]))
    if not m.has_kernel("SQUEEZE" if m.node.op is ops.Squeeze else "EXPAND_DIMS"):
        return None
    if m.node.op is ops.Squeeze:
        return m.write("SQUEEZE", x, squeeze_dims=m.attrs["axes"])
    *others, last = m.attrs["axes"]
    return m.write("EXPAND_DIMS", b.unsqueeze(x, others), ints(b, last))


@rules.kernel({ops.Transpose: "TRANSPOSE"})
def transpose(m: TargetMatch) -> Replacement:
    """The permutation is an operand."""
    return m.write("TRANSPOSE", *m.inputs, ints(m.b, m.attrs["perm"]))


@rules.kernel({ops.Concat: "CONCATENATION"})
def concatenate(m: TargetMatch) -> Replacement:
    """Parts that were each given a new axis are packed, which saves those reshapes."""
    axis = m.attrs["axis"]
    if all(part.shape[axis] == 1 for part in m.inputs) and m.has_kernel("PACK"):
        shape = m.output.shape[:axis] + m.output.shape[axis + 1 :]
        items = [m.b.squeeze(x, [axis]) if x.const else _before_views(m, x) for x in m.inputs]
        if all(item.type.shape == shape for item in items):
            return m.write("PACK", *items, values_count=len(items), axis=axis)
    return m.write("CONCATENATION", *m.inputs, axis=axis)


@rules.kernel({ops.Split: lambda m: "SPLIT" if len(set(m.attrs["sizes"])) == 1 else "SPLIT_V"})
def split(m: TargetMatch) -> Replacement:
    """Parts that each lose the axis next are unpacked, which saves those reshapes."""
    b, (x,), axis, sizes = m.b, m.inputs, m.attrs["axis"], m.attrs["sizes"]
    if len(sizes) == 1:
        return m.inputs
    if 0 in sizes:
        return None
    if set(sizes) == {1} and m.has_kernel("UNPACK") and _are_squeezed(m):
        item = TensorType.of(x.dtype, x.shape[:axis] + x.shape[axis + 1 :])
        items = m.emit_all("UNPACK", [item] * len(sizes), x, num=len(sizes), axis=axis)
        return [b.unsqueeze(value, [axis]) for value in items]
    if m.operator == "SPLIT":
        return m.write("SPLIT", ints(b, axis), x, num_splits=len(sizes))
    return m.write("SPLIT_V", x, ints(b, sizes), ints(b, axis), num_splits=len(sizes))


def _are_squeezed(m: Match) -> bool:
    users = [user for value in m.node.outputs for user in m.graph.consumers.get(value, ())]
    return bool(users) and all(
        user.op in (ops.Squeeze, ops.Reshape) and user.output.rank == m.output.rank - 1
        for user in users
    )


@rules.rule(ops.BroadcastTo)
def fill(m: TargetMatch) -> Replacement:
    """A broadcast that repeats nothing is a reshape, and one of a single element is a FILL."""
    x, sizes = m.inputs
    if m.output.is_static and x.type.size == m.output.type.size:
        return m.b.reshape(x, m.output.static_shape)
    if x.type.size == 1 and m.has_kernel("FILL"):
        return m.write("FILL", int32(m, sizes), m.b.scalar(x))
    return None


@rules.kernel({ops.BroadcastTo: "BROADCAST_TO"})
def broadcast_to(m: TargetMatch) -> Replacement:
    """A scalar becomes a vector first, which every runtime takes."""
    x, sizes = m.inputs
    is_scalar = x.type.shape == () != m.output.type.shape
    return m.write("BROADCAST_TO", m.b.reshape(x, [1]) if is_scalar else x, int32(m, sizes))


@rules.kernel({ops.Tile: "TILE"})
def tile(m: TargetMatch) -> Replacement:
    """A scalar has no axis to repeat."""
    x, repeats = m.inputs
    return m.write("TILE", x, int32(m, repeats)) if x.type.shape != () else x


@rules.kernel({ops.Reverse: "REVERSE_V2"})
def reverse(m: TargetMatch) -> Replacement:
    """Each axis gets an operator of its own, since older runtimes reverse only one."""
    *others, last = m.attrs["axes"]
    return m.write("REVERSE_V2", m.b.reverse(m.inputs[0], others), ints(m.b, [last]))


@rules.kernel({ops.Range: "RANGE"})
def count(m: TargetMatch) -> Replacement:
    """A range that would be empty may have to end where it starts."""
    b, (start, stop, step) = m.b, m.inputs
    if not m.profile.wants("clamp_empty_range"):
        return m.write("RANGE", *m.inputs)
    if step.const:
        stop = (b.maximum if step.item > 0 else b.minimum)(stop, start)
    else:
        stop = b.where(b.greater(step, 0), b.maximum(stop, start), b.minimum(stop, start))
    return m.write("RANGE", start, stop, step)


@rules.kernel({ops.DepthToSpace: "DEPTH_TO_SPACE", ops.SpaceToDepth: "SPACE_TO_DEPTH"})
def trade_depth(m: TargetMatch) -> Replacement:
    """Moves blocks of pixels to or from the channels."""
    return m.write(m.operator, *m.inputs, block_size=m.attrs["block"])


@rules.kernel({ops.SpaceToBatch: "SPACE_TO_BATCH_ND", ops.BatchToSpace: "BATCH_TO_SPACE_ND"})
def trade_batch(m: TargetMatch) -> Replacement:
    """The kernels take one or two spatial axes, each with a block size."""
    b, (x,), blocks = m.b, m.inputs, m.attrs["blocks"]
    if x.rank not in (3, 4) or len(blocks) > x.rank - 2:
        return None
    blocks += (1,) * (x.rank - 2 - len(blocks))
    return m.write(m.operator, x, ints(b, blocks), ints(b, [[0, 0]] * len(blocks)))
