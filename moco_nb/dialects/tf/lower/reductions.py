"""Reductions and running totals."""

from __future__ import annotations

from functools import partial

from moco_nb.canonical import Builder, ops
from moco_nb.canonical.lowerings.operands import flat, on_axis, widened
from moco_nb.canonical.lowerings.sequences import cumprod, scan
from moco_nb.dialects.tf.dialect import tf
from moco_nb.ir import Op, Value
from moco_nb.ir.dtypes import INTEGERS

_REDUCTIONS = {
    "Sum": ops.ReduceSum,
    "Prod": ops.ReduceProd,
    "Mean": ops.ReduceMean,
    "Max": ops.ReduceMax,
    "Min": ops.ReduceMin,
    "Any": ops.ReduceAny,
    "All": ops.ReduceAll,
}


def _reduce_at_run_time(b: Builder, op: Op, x: Value, axes: Value, keep_dims: bool) -> Value:
    axes = b.floor_mod(b.cast(flat(b, axes), "int32"), max(x.rank, 1))
    is_reduced, y = b.reduce_any(b.one_hot(axes, x.rank), [0]), x
    # Truncating after each axis would not give the integer mean of them all.
    divides_last = op is ops.ReduceMean and x.dtype in INTEGERS

    def reduced(b: Builder, y: Value, axes: list[int]) -> list[Value]:
        return [b.reduce(ops.ReduceSum if divides_last else op, y, axes, True)]

    for axis in range(x.rank):
        branches = (partial(reduced, y=y, axes=chosen) for chosen in ([axis], []))
        (y,) = b.cond(b.index(is_reduced, axis), *branches)
    if divides_last:
        y = b.trunc_div(y, b.cast(b.reduce_prod(b.where(is_reduced, b.shape(x), 1)), x.dtype))
    if keep_dims:
        return y
    kept = b.top_k(b.cast(b.logical_not(is_reduced), "int32"), x.rank - axes.static_dim(0))[1]
    return b.reshape(y, b.gather(b.shape(x), kept))


@tf.op(*_REDUCTIONS)
def reduction(b: Builder, x: Value, axes: Value, *, op_name: str, keep_dims: bool) -> Value:
    if axes.const:
        return b.reduce(_REDUCTIONS[op_name], x, axes.ints, keep_dims)
    return _reduce_at_run_time(b, _REDUCTIONS[op_name], x, axes, keep_dims)


@tf.op("EuclideanNorm")
def euclidean_norm(b: Builder, x: Value, axes: Value, *, keep_dims: bool) -> Value:
    total = reduction(b, b.square(widened(b, x)), axes, op_name="Sum", keep_dims=keep_dims)
    return b.cast(b.sqrt(b.cast(total, "float64") if x.dtype in INTEGERS else total), x.dtype)


@tf.op("L2Loss")
def l2_loss(b: Builder, x: Value) -> Value:
    return b.reduce_sum(b.square(x)) * 0.5


@tf.op("ArgMax", "ArgMin")
def arg_extreme(b: Builder, x: Value, axis: Value, *, op_name: str, output_type: str) -> Value:
    find = Builder.argmax if op_name == "ArgMax" else Builder.argmin
    x = b.cast(x, "int32") if x.dtype == "bool" else x
    found_as = "int64" if output_type == "int64" else "int32"
    return b.cast(on_axis(b, axis, x.rank, lambda b, at: find(b, x, at, found_as)), output_type)


@tf.op("Cumsum")
def cumsum(b: Builder, x: Value, axis: Value, *, exclusive: bool, reverse: bool) -> Value:
    return on_axis(b, axis, x.rank, lambda b, axis: b.cumsum(x, axis, exclusive, reverse))


def _log_add_exp(b: Builder, x: Value, y: Value) -> Value:
    low, high = b.minimum(x, y), b.maximum(x, y)
    return b.where(b.is_inf(low), high, high + b.log1p(b.exp(low - high)))


@tf.op("Cumprod", "CumulativeLogsumexp")
def cumulative(
    b: Builder, x: Value, axis: Value, *, op_name: str, exclusive: bool, reverse: bool
) -> Value:
    def along(b: Builder, axis: int) -> Value:
        if op_name == "Cumprod":
            return cumprod(b, x, axis, exclusive, reverse)
        return scan(b, x, axis, _log_add_exp, float("-inf"), exclusive, reverse)

    return on_axis(b, axis, x.rank, along)
