"""Ops that combine the elements along axes: matrix products, reductions and softmax."""

from __future__ import annotations

from moco_nb.canonical import Builder, ops
from moco_nb.canonical.registry import Ints
from moco_nb.ir import Value
from moco_nb.rewrite import Match, Replacement
from moco_nb.targets.legalizer import Rules, TargetMatch
from moco_nb.targets.tflite.operands import ints, is_empty

rules = Rules()

_SAME_NAME = ops.ReduceProd, ops.ReduceMax, ops.ReduceMin, ops.ReduceAny, ops.ReduceAll
_REDUCTIONS = {op: op.name.upper().replace("REDUCE", "REDUCE_") for op in _SAME_NAME}
_REDUCTIONS |= {ops.ReduceSum: "SUM", ops.ReduceMean: "MEAN"}


@rules.kernel({ops.Dense: lambda m: None if m.inputs[0].shape[-1] == 0 else "FULLY_CONNECTED"})
def dense(m: TargetMatch) -> Replacement:
    """The kernel gives a matrix unless it is told to keep the leading axes."""
    return m.write("FULLY_CONNECTED", *m.inputs, keep_num_dims=m.output.rank != 2)


@rules.optional(ops.MatMul)
def constant_on_the_right(m: Match, b: Builder, x: Value, y: Value) -> Replacement:
    """The product of the transposed operands, in the other order, is the transposed product."""
    if not x.const or y.const:
        return None
    swapped = b.matmul(y, x, not m.attrs["transpose_y"], not m.attrs["transpose_x"])
    return b.move_axis(swapped, -1, -2)


@rules.kernel({ops.MatMul: lambda m: None if any(map(is_empty, m.inputs)) else "BATCH_MATMUL"})
def matmul(m: TargetMatch, *, transpose_x: bool, transpose_y: bool) -> Replacement:
    """The kernel transposes its operands by itself."""
    return m.write("BATCH_MATMUL", *m.inputs, adj_x=transpose_x, adj_y=transpose_y)


@rules.emulation(ops.MatMul, dtypes={"float32", "int32", "int64"})
def sum_of_products(m: Match, b: Builder, x: Value, y: Value) -> Replacement:
    """For integers and for empty operands, which BATCH_MATMUL does not take."""
    x = b.move_axis(x, -1, -2) if m.attrs["transpose_x"] else x
    y = y if m.attrs["transpose_y"] else b.move_axis(y, -1, -2)
    return b.reduce_sum(b.unsqueeze(x, [-2]) * b.unsqueeze(y, [-3]), [-1])


@rules.rule(ops.ReduceMin, only=["float32"])
def least_by_greatest(m: TargetMatch, b: Builder, x: Value) -> Replacement:
    """For floats, where REDUCE_MIN has no kernel."""
    has_kernel = m.profile.has_kernel("REDUCE_MIN", x.dtype)
    return None if has_kernel else -b.apply(ops.ReduceMax, -x, **m.attrs)


@rules.kernel(_REDUCTIONS)
def reduce(m: TargetMatch, b: Builder, x: Value, *, axes: Ints, keepdims: bool) -> Replacement:
    """Some runtimes drop the reduced axes of an image only if those are its height and width."""
    if x.rank == 4 and not keepdims and axes != (1, 2) and m.profile.wants("keep_reduced_axes"):
        return b.squeeze(m.redo(keepdims=True), axes)
    return m.write(m.operator, x, ints(b, axes), keep_dims=keepdims)


@rules.emulation(ops.ReduceMean, dtypes={"int64"})
def integer_mean(m: Match) -> Replacement:
    """Narrower integers are widened on the way here, so that their sum cannot overflow."""
    return None


@rules.kernel({ops.ArgMax: "ARG_MAX", ops.ArgMin: "ARG_MIN"})
def arg_extreme(m: TargetMatch, b: Builder, x: Value, *, dtype: str) -> Replacement:
    """The kernels give only int32 and int64."""
    if dtype not in ("int32", "int64"):
        return b.cast(m.redo(x, dtype="int32"), dtype)
    return m.write(m.operator, x, ints(b, m.attrs["axis"]), output_type=dtype)


@rules.emulation(ops.ArgMax, ops.ArgMin, dtypes={"int32", "int64"})
def arg_extreme_int64(m: Match, b: Builder, x: Value, *, axis: int) -> Replacement:
    """Finds the first element that equals the extreme."""
    if x.dtype != "int64":
        return None
    extreme = (b.reduce_max if m.node.op is ops.ArgMax else b.reduce_min)(x, [axis], True)
    return b.argmax(b.equal(x, extreme), axis, m.attrs["dtype"])


rules.direct({ops.CumSum: "CUMSUM"}, "axis")


@rules.kernel({ops.Softmax: "SOFTMAX", ops.LogSoftmax: "LOG_SOFTMAX"})
def softmax(m: TargetMatch, b: Builder, x: Value, *, axis: int) -> Replacement:
    """The kernels work on the last axis, so another axis is made the last."""
    last = x.rank - 1
    if axis == last:
        return m.write(m.operator, x, **({"beta": 1.0} if m.node.op is ops.Softmax else {}))
    if all(size == 1 for size in x.shape[axis + 1 :]):
        after = range(axis + 1, x.rank)
        return b.unsqueeze(m.redo(b.squeeze(x, after)), after)
    return b.move_axis(m.redo(b.move_axis(x, axis, last), axis=last), last, axis)
