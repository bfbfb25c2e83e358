"""Matrix products."""

from __future__ import annotations

from moco_nb.canonical import ops
from moco_nb.rewrite import Match, Replacement
from moco_nb.targets.legalizer import Rules, TargetMatch
from moco_nb.targets.tflite.operands import is_empty

rules = Rules()


@rules.kernel({ops.Dense: lambda m: None if m.inputs[0].shape[-1] == 0 else "FULLY_CONNECTED"})
def dense(m: TargetMatch) -> Replacement:
    """The kernel gives a matrix unless it is told to keep the leading axes."""
    return m.write("FULLY_CONNECTED", *m.inputs, keep_num_dims=m.output.rank != 2)


@rules.optional(ops.MatMul)
def constant_on_the_right(m: Match) -> Replacement:
    """The product of the transposed operands, in the other order, is the transposed product."""
    b, (x, y) = m.b, m.inputs
    if not x.const or y.const:
        return None
    swapped = b.matmul(y, x, not m.attrs["transpose_y"], not m.attrs["transpose_x"])
    return b.move_axis(swapped, -1, -2)


@rules.kernel({ops.MatMul: lambda m: None if any(map(is_empty, m.inputs)) else "BATCH_MATMUL"})
def matmul(m: TargetMatch) -> Replacement:
    """The kernel transposes its operands by itself."""
    flags = {"adj_x": m.attrs["transpose_x"], "adj_y": m.attrs["transpose_y"]}
    return m.write("BATCH_MATMUL", *m.inputs, **flags)


@rules.emulation(ops.MatMul, dtypes={"float32", "int32", "int64"})
def sum_of_products(m: Match) -> Replacement:
    """For integers and for empty operands, which BATCH_MATMUL does not take."""
    b, (x, y) = m.b, m.inputs
    x = b.move_axis(x, -1, -2) if m.attrs["transpose_x"] else x
    y = y if m.attrs["transpose_y"] else b.move_axis(y, -1, -2)
    return b.reduce_sum(b.unsqueeze(x, [-2]) * b.unsqueeze(y, [-3]), [-1])
