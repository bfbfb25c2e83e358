"""Ops that combine the elements along axes."""

from __future__ import annotations

from moco_nb.canonical import ops
from moco_nb.rewrite import Match, Replacement
from moco_nb.targets.legalizer import Rules, TargetMatch
from moco_nb.targets.tflite.operands import ints

rules = Rules()
_REDUCTIONS = {
    ops.ReduceSum: "SUM",
    ops.ReduceProd: "REDUCE_PROD",
    ops.ReduceMax: "REDUCE_MAX",
    ops.ReduceMin: "REDUCE_MIN",
    ops.ReduceMean: "MEAN",
    ops.ReduceAny: "REDUCE_ANY",
    ops.ReduceAll: "REDUCE_ALL",
}


@rules.rule(ops.ReduceMin)
def least_by_greatest(m: TargetMatch) -> Replacement:
    """For floats, where REDUCE_MIN has no kernel."""
    b, (x,) = m.b, m.inputs
    if x.dtype != "float32" or m.profile.has_kernel("REDUCE_MIN", x.dtype):
        return None
    return -b.apply(ops.ReduceMax, -x, **m.attrs)


@rules.kernel(_REDUCTIONS)
def reduce(m: TargetMatch) -> Replacement:
    """Some runtimes drop the reduced axes of an image only if those are its height and width."""
    b, (x,), axes, keeps = m.b, m.inputs, m.attrs["axes"], m.attrs["keepdims"]
    if x.rank == 4 and not keeps and axes != (1, 2) and m.profile.wants("keep_reduced_axes"):
        return b.squeeze(m.redo(keepdims=True), axes)
    return m.write(m.operator, x, ints(b, axes), keep_dims=keeps)


@rules.emulation(ops.ReduceMean, dtypes={"int64"})
def integer_mean(m: Match) -> Replacement:
    """Narrower integers are widened on the way here, so that their sum cannot overflow."""
    return None


@rules.kernel({ops.ArgMax: "ARG_MAX", ops.ArgMin: "ARG_MIN"})
def arg_extreme(m: TargetMatch) -> Replacement:
    """The kernels give only int32 and int64."""
    b, (x,), dtype = m.b, m.inputs, m.attrs["dtype"]
    if dtype not in ("int32", "int64"):
        return b.cast(m.redo(x, dtype="int32"), dtype)
    return m.write(m.operator, x, ints(b, m.attrs["axis"]), output_type=dtype)


@rules.emulation(ops.ArgMax, ops.ArgMin, dtypes={"int32", "int64"})
def arg_extreme_int64(m: Match) -> Replacement:
    """Finds the first element that equals the extreme."""
    b, (x,), axis = m.b, m.inputs, m.attrs["axis"]
    if x.dtype != "int64":
        return None
    extreme = (b.reduce_max if m.node.op is ops.ArgMax else b.reduce_min)(x, [axis], True)
    return b.argmax(b.equal(x, extreme), axis, m.attrs["dtype"])


@rules.kernel({ops.CumSum: "CUMSUM"})
def cumulative_sum(m: TargetMatch) -> Replacement:
    """The axis is an operand."""
    flags = {key: m.attrs[key] for key in ("exclusive", "reverse")}
    return m.write("CUMSUM", *m.inputs, ints(m.b, m.attrs["axis"]), **flags)


@rules.kernel({ops.Softmax: "SOFTMAX", ops.LogSoftmax: "LOG_SOFTMAX"})
def softmax(m: TargetMatch) -> Replacement:
    """The kernels work on the last axis, so another axis is made the last."""
    b, (x,), axis = m.b, m.inputs, m.attrs["axis"]
    last = x.rank - 1
    if axis == last:
        return m.write(m.operator, x, **({"beta": 1.0} if m.node.op is ops.Softmax else {}))
    if all(size == 1 for size in x.shape[axis + 1 :]):
        after = range(axis + 1, x.rank)
        return b.unsqueeze(m.redo(b.squeeze(x, after)), after)
    return b.move_axis(m.redo(b.move_axis(x, axis, last), axis=last), last, axis)
