"""Gradient ops: for training on a device, and for unpooling, saliency maps and forces."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from moco_nb.canonical import Builder, Size, require
from moco_nb.canonical.lowerings.indexing import scatter_add, true_positions
from moco_nb.canonical.lowerings.operands import Ints, flat
from moco_nb.canonical.lowerings.windows import taps
from moco_nb.dialects.tf.dialect import tf
from moco_nb.dialects.tf.lower.elementwise import SELU_ALPHA, SELU_SCALE
from moco_nb.dialects.tf.lower.movement import at_one_rank
from moco_nb.dialects.tf.lower.operands import geometry_of, is_channels_last, spatial_steps
from moco_nb.dialects.tf.lower.windows import conv, conv_gradient, max_pool, max_pool_with_argmax
from moco_nb.ir import Value, forwards

Slope = Callable[[Builder, Value], Value]

_SLOPE_FROM_OUTPUT: dict[str, Slope] = {
    "SigmoidGrad": lambda b, y: y * (1 - y),
    "TanhGrad": lambda b, y: 1 - b.square(y),
    "SqrtGrad": lambda b, y: 0.5 / y,
    "RsqrtGrad": lambda b, y: b.square(y) * y * -0.5,
    "ReciprocalGrad": lambda b, y: -b.square(y),
    "InvGrad": lambda b, y: -b.square(y),
}
_ACTIVATION_SLOPES: dict[str, Slope] = {
    "ReluGrad": lambda b, x: b.cast(b.greater(x, 0), x.dtype),
    "Relu6Grad": lambda b, x: b.cast(b.logical_and(b.greater(x, 0), b.less(x, 6)), x.dtype),
    "EluGrad": lambda b, y: b.minimum(y, 0) + 1,
    "SeluGrad": lambda b, y: b.where(b.less(y, 0), y + SELU_ALPHA * SELU_SCALE, SELU_SCALE),
    "SoftplusGrad": lambda b, x: b.sigmoid(x),
    "SoftsignGrad": lambda b, x: 1 / b.square(abs(x) + 1),
}


@tf.op(*_SLOPE_FROM_OUTPUT)
def function_grad(b: Builder, y: Value, gradient: Value, *, op_name: str) -> Value:
    return gradient * _SLOPE_FROM_OUTPUT[op_name](b, y)


@tf.op(*_ACTIVATION_SLOPES)
def activation_grad(b: Builder, gradient: Value, x: Value, *, op_name: str) -> Value:
    return gradient * _ACTIVATION_SLOPES[op_name](b, x)


@tf.op("LeakyReluGrad")
def leaky_relu_grad(b: Builder, gradient: Value, x: Value, *, alpha: float) -> Value:
    return b.where(b.greater(x, 0), gradient, gradient * alpha)


@tf.op("BiasAddGrad")
def bias_add_grad(b: Builder, gradient: Value, *, data_format: str) -> Value:
    kept = gradient.rank - 1 if is_channels_last(data_format) else 1
    return b.reduce_sum(gradient, [axis for axis in range(gradient.rank) if axis != kept])


@tf.op("BroadcastGradientArgs")
def broadcast_gradient_args(b: Builder, *shapes: Value) -> list[Value]:
    """For each shape, the axes on which it has size one; none at all if the shapes are equal."""
    padded = at_one_rank(b, shapes)
    differ = b.reduce_any(b.not_equal(*padded))
    masks = (b.logical_and(differ, b.equal(shape, 1)) for shape in padded)
    return [b.cast(true_positions(b, mask), shapes[0].dtype) for mask in masks]


@tf.op("MaxPoolGradWithArgmax", harmless=["ksize", "strides", "padding"])
def unpool(
    b: Builder, x: Value, gradient: Value, places: Value, *, include_batch_in_index: bool
) -> Value:
    """Adds each gradient at the flat index where its maximum was, whatever the window."""
    return unpooled(b, gradient, places, b.dims(x), include_batch_in_index)


def unpooled(b: Builder, x: Value, places: Value, sizes: list[Size], counts_batch: bool) -> Value:
    """Adds each element at its flat index, in zeros of these sizes."""
    places = b.cast(places, "int32")
    if not counts_batch:
        places = places + b.along(b.range(0, sizes[0]) * b.product(sizes[1:]), 0, 4)
    places, size = b.reshape(places, [-1, 1]), b.vector([b.product(sizes)])
    return b.reshape(scatter_add(b, places, flat(b, x), size), sizes)


@tf.op("MaxPoolGrad")
@forwards(max_pool)
def max_pool_grad(b: Builder, x: Value, _: Value, gradient: Value, **attrs: Any) -> Value:
    places = max_pool_with_argmax(b, x, Targmax="int32", include_batch_in_index=True, **attrs)[1]
    return unpool(b, x, gradient, places, include_batch_in_index=True)


@tf.op("MaxPoolGradV2")
@forwards(geometry_of)
def max_pool_grad_v2(b: Builder, *operands: Value, **attrs: Any) -> Value:
    *tensors, ksize, strides = operands
    return max_pool_grad(b, *tensors, ksize=tuple(ksize.ints), strides=strides.ints, **attrs)


@tf.op("AvgPoolGrad", "AvgPool3DGrad")
@forwards(geometry_of)
def avg_pool_grad(b: Builder, shape: Value, gradient: Value, *, ksize: Ints, **attrs: Any) -> Value:
    geometry, dtype = geometry_of(**attrs), gradient.dtype
    kernel, sizes = spatial_steps(ksize, geometry.channels_last), b.elements(shape)
    channel_axis = -1 if geometry.channels_last else 1
    sizes[0] = sizes[channel_axis] = 1
    counts = conv(b, b.fill(sizes, 1, dtype), b.fill([*kernel, 1, 1], 1, dtype), **attrs)
    channels = gradient.static_dim(channel_axis)
    ones = b.fill([*kernel, 1, channels], 1, dtype)
    return conv_gradient(b, gradient / counts, ones, shape, channels, geometry)


@tf.op("Conv2DBackpropFilter", "Conv3DBackpropFilterV2", "DepthwiseConv2dNativeBackpropFilter")
@forwards(geometry_of)
def weight_grad(
    b: Builder, x: Value, shape: Value, gradient: Value, *, op_name: str, **attrs: Any
) -> Value:
    """Each tap of the kernel is the product of what it saw with the gradient, group by group."""
    geometry, (*kernel, inputs, outputs) = geometry_of(**attrs), shape.ints
    if not geometry.channels_last:
        x, gradient = b.move_axis(x, 1, -1), b.move_axis(gradient, 1, -1)
    groups = inputs if "Depthwise" in op_name else x.static_dim(-1) // max(inputs, 1)
    require(groups > 0 and gradient.static_dim(-1) % groups == 0, "its channels do not fit")

    def grouped(y: Value) -> Value:
        rows = b.reshape(y, [b.product(b.dims(y)[:-1]), groups, y.static_dim(-1) // groups])
        return b.move_axis(rows, 1, 0)

    by_group, seen = grouped(gradient), taps(b, x, kernel, geometry._replace(channels_last=True), 0)
    products = [b.matmul(grouped(tap), by_group, transpose_x=True) for tap in seen]
    return b.reshape(b.transpose(b.stack(products, 0), (0, 2, 1, 3)), [*kernel, inputs, outputs])


@tf.op("FusedBatchNormGrad", "FusedBatchNormGradV2", "FusedBatchNormGradV3")
def batch_norm_grad(
    b: Builder,
    gradient: Value,
    x: Value,
    scale: Value,
    mean: Value,
    variance: Value,
    *_: Value,
    epsilon: float,
    data_format: str,
    is_training: bool,
) -> list[Value]:
    """Gives the gradients of the data, the scale and the offset (Ioffe and Szegedy 2015)."""
    axis = x.rank - 1 if is_channels_last(data_format) else 1
    others, along = set(range(x.rank)) - {axis}, partial(b.along, axis=axis, rank=x.rank)
    slope, spread = b.cast(gradient, scale.dtype), along(b.rsqrt(variance + epsilon))
    normal = (b.cast(x, scale.dtype) - along(mean)) * spread
    sums = [b.reduce_sum(slope * normal, others), b.reduce_sum(slope, others)]
    if is_training:
        count = b.cast(b.product(b.dim(x, i) for i in others), scale.dtype)
        slope = slope - (normal * along(sums[0]) + along(sums[1])) / count
    return [b.cast(slope * spread * along(scale), x.dtype), *sums]
