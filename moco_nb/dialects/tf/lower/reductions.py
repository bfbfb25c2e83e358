"""Reductions and running totals."""

from __future__ import annotations

from moco_nb.canonical import Builder, ops
from moco_nb.canonical.lowerings.control import on_axis
from moco_nb.canonical.lowerings.operands import axes_of, widened
from moco_nb.canonical.lowerings.reductions import arg_extreme, cumprod, cumsum, reduce_over, scan
from moco_nb.dialects.tf.dialect import tf
from moco_nb.ir import Value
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


tf.op("Cumsum")(cumsum)
tf.op("Cumprod")(cumprod)


@tf.op(*_REDUCTIONS)
def reduction(b: Builder, x: Value, axes: Value, *, op_name: str, keep_dims: bool) -> Value:
    return reduce_over(b, _REDUCTIONS[op_name], x, axes_of(b, axes, x.rank), keep_dims)


@tf.op("EuclideanNorm")
def euclidean_norm(b: Builder, x: Value, axes: Value, *, keep_dims: bool) -> Value:
    total = reduction(b, b.square(widened(b, x)), axes, op_name="Sum", keep_dims=keep_dims)
    return b.cast(b.sqrt(b.cast(total, "float64") if x.dtype in INTEGERS else total), x.dtype)


@tf.op("L2Loss")
def l2_loss(b: Builder, x: Value) -> Value:
    return b.reduce_sum(b.square(x)) * 0.5


@tf.op("ArgMax", "ArgMin")
def arg_extreme_(b: Builder, x: Value, axis: Value, *, op_name: str, output_type: str) -> Value:
    return arg_extreme(b, x, axis, op_name == "ArgMax", output_type)


def _log_add_exp(b: Builder, x: Value, y: Value) -> Value:
    low, high = b.minimum(x, y), b.maximum(x, y)
    return b.where(b.is_inf(low), high, high + b.log1p(b.exp(low - high)))


@tf.op("CumulativeLogsumexp")
def cumulative_log_sum_exp(
    b: Builder, x: Value, axis: Value, *, exclusive: bool, reverse: bool
) -> Value:
    def along(b: Builder, axis: int) -> Value:
        return scan(b, x, axis, _log_add_exp, float("-inf"), exclusive, reverse)

    return on_axis(b, axis, x.rank, along)
