"""Ops that combine the elements along axes."""

from __future__ import annotations

from moco_nb.canonical import ops
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.rewrite import Match, Replacement
from moco_nb.targets.tflite.kernels import (
    FLOAT,
    NUMBERS,
    NUMBERS_32,
    XNNPACK_RANK,
    ints,
    kernel,
    on_middle_axis,
)

_REDUCERS = {
    ops.ReduceSum: "SUM",
    ops.ReduceProd: "REDUCE_PROD",
    ops.ReduceMax: "REDUCE_MAX",
    ops.ReduceMin: "REDUCE_MIN",
    ops.ReduceMean: "MEAN",
    ops.ReduceAny: "REDUCE_ANY",
    ops.ReduceAll: "REDUCE_ALL",
}


def reduce(m: Match) -> Replacement:
    b, (x,), axes, keeps = m.b, m.inputs, m.attrs["axes"], m.attrs["keepdims"]
    if x.rank <= XNNPACK_RANK:
        return m.become(tfl[_REDUCERS[m.node.op]], x, ints(b, axes), keep_dims=keeps)
    for axis in axes:
        x = on_middle_axis(b, x, axis, lambda rows: b.reduce(m.node.op, rows, [1], True))
    return x if keeps else b.squeeze(x, axes)


kernel(ops.ReduceSum, ops.ReduceProd, ops.ReduceMax, ops.ReduceMin, dtypes=NUMBERS)(reduce)
kernel(ops.ReduceMean, dtypes=FLOAT)(reduce)
kernel(ops.ReduceAny, ops.ReduceAll, dtypes={"bool"})(reduce)


@kernel(ops.ReduceMean, dtypes={"int64"})
def integer_mean(m: Match) -> Replacement:
    """Narrower integers come here as int64, where their sum cannot overflow."""
    return None


@kernel(ops.ArgMax, ops.ArgMin, dtypes=NUMBERS)
def arg_extreme(m: Match) -> Replacement:
    b, (x,), axis, dtype = m.b, m.inputs, m.attrs["axis"], m.attrs["dtype"]
    is_max = m.node.op is ops.ArgMax
    if x.dtype not in NUMBERS_32:
        extreme = (b.reduce_max if is_max else b.reduce_min)(x, [axis], True)
        return b.argmax(b.equal(x, extreme), axis, dtype)
    if dtype not in ("int32", "int64"):
        return b.cast(m.redo(x, dtype="int32"), dtype)
    return m.become(tfl["ARG_MAX" if is_max else "ARG_MIN"], x, ints(b, axis), output_type=dtype)


@kernel(ops.CumSum, dtypes=NUMBERS)
def cumulative_sum(m: Match) -> Replacement:
    flags = {key: m.attrs[key] for key in ("exclusive", "reverse")}
    return m.become(tfl["CUMSUM"], *m.inputs, ints(m.b, m.attrs["axis"]), **flags)


@kernel(ops.Softmax, ops.LogSoftmax, dtypes=FLOAT)
def softmax(m: Match) -> Replacement:
    """The kernels work on the last axis."""
    b, (x,), axis = m.b, m.inputs, m.attrs["axis"]
    last = x.rank - 1
    if x.rank > XNNPACK_RANK:
        return on_middle_axis(b, x, axis, lambda rows: m.redo(rows, axis=1))
    if axis == last and m.node.op is ops.Softmax:
        return m.become(tfl["SOFTMAX"], x, beta=1.0)
    if axis == last:
        return m.become(tfl["LOG_SOFTMAX"], x)
    if all(size == 1 for size in x.shape[axis + 1 :]):
        after = range(axis + 1, x.rank)
        return b.unsqueeze(m.redo(b.squeeze(x, after)), after)
    return b.move_axis(m.redo(b.move_axis(x, axis, last), axis=last), last, axis)
