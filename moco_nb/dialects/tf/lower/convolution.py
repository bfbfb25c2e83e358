"""Convolutions and their transposes."""

from __future__ import annotations

from typing import Any

from moco_nb.canonical import Builder, require
from moco_nb.canonical.lowerings.operands import merge_leading
from moco_nb.canonical.lowerings.windows import Geometry, transposed_conv
from moco_nb.canonical.reshaping import sizes_in
from moco_nb.canonical.windows import Window, kernel_of, split_shape
from moco_nb.dialects.tf.dialect import tf
from moco_nb.dialects.tf.lower.operands import geometry_of, spatial
from moco_nb.ir import Dim, Value, dims, forwards


def _outputs_first(b: Builder, weights: Value, channels_last: bool) -> Value:
    """Transposes weights from TensorFlow's [*kernel, inputs, outputs] to Canonical's order."""
    *kernel, inputs, outputs = range(weights.rank)
    perm = (outputs, *kernel, inputs) if channels_last else (outputs, inputs, *kernel)
    return b.transpose(weights, perm)


def _groups(channels: Dim, per_group: Dim) -> int:
    if isinstance(channels, int) and isinstance(per_group, int):
        return max(channels // per_group, 1)
    return 1


@tf.op("Conv2D", "Conv3D", "Conv")
@forwards(geometry_of)
def conv(
    b: Builder, x: Value, weights: Value, *, groups: int = 0, batch_dims: int = 1, **attrs: Any
) -> Value:
    """Where `groups` is not stated, the weights' depth implies it."""
    geometry, images = geometry_of(**attrs), merge_leading(b, x, batch_dims)
    channels = split_shape(images.shape, geometry.channels_last)[2]
    groups = groups or _groups(channels, weights.shape[-2])
    weights = _outputs_first(b, weights, geometry.channels_last)
    y = b.conv(images, weights, groups=groups, **geometry._asdict())
    return y if batch_dims == 1 else b.reshape(y, [*b.dims(x)[:batch_dims], *b.dims(y)[1:]])


@tf.op("DepthwiseConv2dNative")
@forwards(geometry_of)
def depthwise_conv(b: Builder, x: Value, weights: Value, **attrs: Any) -> Value:
    height, width, channels, multiplier = weights.static_shape
    weights = b.reshape(weights, [height, width, 1, channels * multiplier])
    return conv(b, x, weights, **attrs, groups=channels)


def conv_gradient(
    b: Builder, x: Value, weights: Value, sizes: Value, groups: int, geometry: Geometry
) -> Value:
    """A convolution's gradient with respect to its input, which is a transposed convolution.

    `weights` is [*kernel, inputs / groups, outputs]. `sizes` is the result's shape, or only the
    spatial part of it.
    """
    last, count = geometry.channels_last, x.rank - 2
    weights = _outputs_first(b, weights, last)
    window = Window.of(kernel_of(weights, last), geometry.strides, geometry.dilations)
    axes = slice(count) if sizes.static_dim(0) == count else slice(2 - last, 2 - last + count)
    wanted = tuple(sizes_in(sizes)[axes])
    forward = window.output_sizes(wanted, window.padding(wanted, geometry.padding))
    for pair in zip(spatial(x.shape, last), forward):
        fits = pair[0] == pair[1] or not dims.is_static(pair)
        require(fits, f"{x.type} cannot grow to {list(wanted)}")
    return transposed_conv(b, x, weights, None, b.elements(sizes)[axes], geometry, groups)


@tf.op("Conv2DBackpropInput", "Conv3DBackpropInputV2")
@forwards(geometry_of)
def conv_backprop_input(b: Builder, sizes: Value, weights: Value, x: Value, **attrs: Any) -> Value:
    geometry, wanted = geometry_of(**attrs), sizes_in(sizes)
    *kernel, outputs, inputs = weights.static_shape
    channels = wanted[-1 if geometry.channels_last else 1] if len(wanted) == x.rank else outputs
    groups, count = _groups(channels, outputs), len(kernel)
    if groups == 1:
        weights = b.move_axis(weights, -1, -2)
    else:
        weights = b.reshape(weights, [*kernel, outputs, groups, inputs // groups])
        weights = b.transpose(weights, [*range(count), count + 2, count + 1, count])
        weights = b.reshape(weights, [*kernel, inputs // groups, groups * outputs])
    return conv_gradient(b, x, weights, sizes, groups, geometry)


@tf.op("Conv2DBackpropInputV2", "Conv3DBackpropInput")
@forwards(geometry_of)
def conv_backprop_like(b: Builder, like: Value, weights: Value, x: Value, **attrs: Any) -> Value:
    return conv_backprop_input(b, b.shape(like), weights, x, **attrs)


@tf.op("DepthwiseConv2dNativeBackpropInput")
@forwards(geometry_of)
def depthwise_backprop_input(
    b: Builder, sizes: Value, weights: Value, x: Value, **attrs: Any
) -> Value:
    swapped = b.move_axis(weights, -1, -2)
    return conv_gradient(b, x, swapped, sizes, weights.static_dim(2), geometry_of(**attrs))
