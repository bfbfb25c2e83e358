"""Reductions and running totals, and the layers that normalise by them, such as softmax."""

from __future__ import annotations

from moco_nb.canonical import Builder, ops
from moco_nb.canonical.lowerings.control import on_axis
from moco_nb.canonical.lowerings.operands import axes_of, widened
from moco_nb.canonical.lowerings.reductions import arg_extreme, cumprod, cumsum, reduce_over, scan
from moco_nb.dialects.tf.dialect import tf
from moco_nb.dialects.tf.lower.operands import is_channels_last
from moco_nb.ir import Value
from moco_nb.ir.dtypes import FLOATS, INTEGERS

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


_FARTHEST_MEAN = 2**9
"""How many standard deviations from zero a mean may be and still be folded into the offset."""


@tf.op("Softmax")
def softmax(b: Builder, x: Value) -> Value:
    return b.softmax(x)


@tf.op("LogSoftmax")
def log_softmax(b: Builder, x: Value) -> Value:
    return b.log_softmax(x)


@tf.op("SoftmaxCrossEntropyWithLogits")
def softmax_cross_entropy(b: Builder, logits: Value, labels: Value) -> list[Value]:
    """Gives the loss and its gradient."""
    if logits.shape != labels.shape:
        logits = logits + b.fill_like(labels, 0)
    loss = -b.reduce_sum(labels * b.log_softmax(logits), [-1])
    return [loss, b.softmax(logits) - labels]


@tf.op("SparseSoftmaxCrossEntropyWithLogits")
def sparse_softmax_cross_entropy(b: Builder, logits: Value, labels: Value) -> list[Value]:
    is_label = b.one_hot(labels, b.dim(logits, -1))
    loss = -b.reduce_sum(b.where(is_label, b.log_softmax(logits), 0), [-1])
    return [loss, b.softmax(logits) - b.cast(is_label, logits.dtype)]


def _is_far_from_zero(mean: Value, variance: Value, epsilon: float) -> bool:
    """Whether scaling before the mean is subtracted would cancel digits that TensorFlow keeps."""
    if not (mean.const and variance.const and {mean.dtype, variance.dtype} <= FLOATS):
        return False
    return bool((mean.array**2 > _FARTHEST_MEAN**2 * (variance.array + epsilon)).any())


@tf.op("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def fused_batch_norm(
    b: Builder,
    x: Value,
    scale: Value,
    offset: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float,
    data_format: str,
    is_training: bool,
    exponential_avg_factor: float = 1.0,
) -> list[Value]:
    """Gives y, the running mean and variance, and the mean and variance that were used."""
    axis = x.rank - 1 if is_channels_last(data_format) else 1
    wide = b.cast(x, scale.dtype)
    running = used = [mean, variance]
    if is_training:
        others = [i for i in range(x.rank) if i != axis]
        centre = b.reduce_mean(wide, others)
        wide = wide - b.along(centre, axis, x.rank)
        used = [centre, b.reduce_mean(b.square(wide), others)]
        count = b.cast(b.product(b.dim(x, i) for i in others), scale.dtype)
        unbiased = [centre, used[1] * (count / b.maximum(count - 1, 1))]
        share = exponential_avg_factor
        running = [
            new if share == 1 else old * (1 - share) + new * share
            for old, new in zip(running, unbiased)
        ]
        mean, variance = b.const(0, scale.dtype), used[1]
    elif _is_far_from_zero(mean, variance, epsilon):
        wide, mean = wide - b.along(mean, axis, x.rank), b.const(0, scale.dtype)
    y = b.batch_norm(wide, scale, offset, mean, variance, epsilon, axis)
    return [b.cast(y, x.dtype), *running, *used]


@tf.op("BatchNormWithGlobalNormalization")
def global_batch_norm(
    b: Builder,
    x: Value,
    mean: Value,
    variance: Value,
    offset: Value,
    scale: Value,
    *,
    variance_epsilon: float,
    scale_after_normalization: bool,
) -> Value:
    scale = scale if scale_after_normalization else b.const(1, x.dtype)
    return b.batch_norm(x, scale, offset, mean, variance, variance_epsilon)


@tf.op("LRN")
def local_response_norm(
    b: Builder, x: Value, *, depth_radius: int, bias: float, alpha: float, beta: float
) -> Value:
    return b.cast(b.local_response_norm(widened(b, x), depth_radius, bias, alpha, beta), x.dtype)
