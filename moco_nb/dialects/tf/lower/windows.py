"""Ops that slide a window: convolutions, their transposes, and pools."""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np

from moco_nb.canonical import Builder, require
from moco_nb.canonical.lowerings.operands import Ints, arange, merge_leading
from moco_nb.canonical.lowerings.windows import Geometry, argmax_pool, taps, transposed_conv
from moco_nb.canonical.reshaping import sizes_in
from moco_nb.canonical.windows import Window, kernel_of, split_shape
from moco_nb.dialects.tf.dialect import tf
from moco_nb.dialects.tf.lower.operands import geometry_of, is_channels_last, spatial, spatial_steps
from moco_nb.ir import Dim, Value, dims, forwards
from moco_nb.ir.dtypes import FLOATS, value_range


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
def depthwise_backprop(b: Builder, sizes: Value, weights: Value, x: Value, **attrs: Any) -> Value:
    swapped = b.move_axis(weights, -1, -2)
    return conv_gradient(b, x, swapped, sizes, weights.static_dim(2), geometry_of(**attrs))


@tf.op("AvgPool", "AvgPool3D")
@forwards(geometry_of)
def avg_pool(b: Builder, x: Value, *, ksize: Ints, **attrs: Any) -> Value:
    geometry = geometry_of(**attrs)
    return b.avg_pool(x, spatial_steps(ksize, geometry.channels_last), **geometry._asdict())


@tf.op("MaxPool", "MaxPool3D")
@forwards(geometry_of)
def max_pool(b: Builder, x: Value, *, ksize: Ints, **attrs: Any) -> Value:
    if is_channels_last(attrs.get("data_format", "NHWC")) and (depth := ksize[-1]) > 1:
        is_plain = tuple(ksize) == tuple(attrs["strides"]) == (1, 1, 1, depth)
        require(is_plain, "a pool over channels must stride by its size, and pool nothing else")
        *sizes, channels = b.dims(x)
        return b.reduce_max(b.reshape(x, [*sizes, channels // depth, depth]), [-1])
    geometry = geometry_of(**attrs)
    return b.max_pool(x, spatial_steps(ksize, geometry.channels_last), **geometry._asdict())


@tf.op("MaxPoolV2")
@forwards(geometry_of)
def max_pool_v2(b: Builder, x: Value, ksize: Value, strides: Value, **attrs: Any) -> Value:
    return max_pool(b, x, ksize=tuple(ksize.ints), strides=strides.ints, **attrs)


@tf.op("MaxPoolWithArgmax")
@forwards(geometry_of)
def max_pool_with_argmax(
    b: Builder, x: Value, *, ksize: Ints, Targmax: str, include_batch_in_index: bool, **attrs: Any
) -> list[Value]:
    geometry = geometry_of(**attrs)
    kernel = spatial_steps(ksize, geometry.channels_last)
    best = b.max_pool(x, kernel, **geometry._asdict())
    sizes = b.dims(x) if include_batch_in_index else [1, *b.dims(x)[1:]]
    positions = b.reshape(arange(b, b.product(sizes)), sizes)
    return [best, b.cast(argmax_pool(b, x, positions, best, kernel, geometry), Targmax)]


@tf.op("Dilation2D")
@forwards(geometry_of)
def dilation_2d(b: Builder, x: Value, heights: Value, *, rates: Ints, **attrs: Any) -> Value:
    geometry, kernel = geometry_of(dilations=rates, **attrs), heights.static_shape[:2]
    wide = b.cast(x, "int32") if x.dtype in ("int8", "uint8", "int16", "uint16") else x
    lowest = value_range(wide.dtype)[0]
    sums = []
    for (row, column), seen in zip(np.ndindex(kernel), taps(b, wide, kernel, geometry, lowest)):
        total = seen + b.cast(b.index(b.index(heights, row), column), wide.dtype)
        # Integer padding must stay the lowest value, as minus infinity does by itself.
        is_float = wide.dtype in FLOATS
        sums.append(total if is_float else b.where(b.equal(seen, lowest), seen, total))
    return b.cast(reduce(b.maximum, sums), x.dtype)


@tf.op("ExtractImagePatches", "ExtractVolumePatches")
@forwards(geometry_of)
def extract_patches(b: Builder, x: Value, *, ksizes: Ints, rates: Ints = (), **attrs: Any) -> Value:
    geometry, block = geometry_of(dilations=rates, **attrs), ksizes[1]
    is_tiling = tuple(ksizes) == tuple(attrs["strides"]) == (1, block, block, 1) and max(rates) == 1
    if is_tiling and all(isinstance(n, int) and n % block == 0 for n in x.shape[1:3]):
        return b.space_to_depth(x, block)
    return b.concat(list(taps(b, x, spatial_steps(ksizes), geometry, 0)), -1)
