"""The gradient ops that inference graphs hold too: for unpooling, saliency maps and forces."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from moco_nb.canonical import Builder, Size
from moco_nb.canonical.lowerings.indexing import scatter_add, true_positions
from moco_nb.canonical.lowerings.operands import Ints, flat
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
