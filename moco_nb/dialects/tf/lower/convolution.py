"""Convolutions, their transposes and matrix products."""

from __future__ import annotations

from typing import Any

from moco_nb.canonical import END, Builder, Size
from moco_nb.canonical.lowerings.operands import merge_leading
from moco_nb.canonical.registry import require
from moco_nb.canonical.reshaping import sizes_in
from moco_nb.canonical.windows import Window, split_shape
from moco_nb.dialects.tf.dialect import tf
from moco_nb.dialects.tf.lower.windows import Geometry, spatial
from moco_nb.ir import Dim, Shape, TensorType, Value


def _outputs_first(b: Builder, weights: Value, channels_last: bool) -> Value:
    """From TensorFlow's [*kernel, inputs, outputs]."""
    *kernel, inputs, outputs = range(weights.rank)
    perm = (outputs, *kernel, inputs) if channels_last else (outputs, inputs, *kernel)
    return b.transpose(weights, perm)


def _groups(channels: Dim, per_group: Dim) -> int:
    if isinstance(channels, int) and isinstance(per_group, int):
        return max(channels // per_group, 1)
    return 1


@tf.op("Conv2D", "Conv3D")
def conv(b: Builder, x: Value, weights: Value, **attrs: Any) -> Value:
    geometry = Geometry.of(**attrs)
    channels = split_shape(x.shape, geometry.channels_last)[2]
    groups = attrs.get("groups") or _groups(channels, weights.shape[-2])
    weights = _outputs_first(b, weights, geometry.channels_last)
    return b.conv(x, weights, groups=groups, **geometry._asdict())


@tf.op("Conv")
def batched_conv(b: Builder, x: Value, weights: Value, *, batch_dims: int, **attrs: Any) -> Value:
    y = conv(b, merge_leading(b, x, batch_dims), weights, **attrs)
    return y if batch_dims == 1 else b.reshape(y, [*b.dims(x)[:batch_dims], *b.dims(y)[1:]])


@tf.op("DepthwiseConv2dNative")
def depthwise_conv(b: Builder, x: Value, weights: Value, **attrs: Any) -> Value:
    height, width, channels, multiplier = weights.static_shape
    weights = b.reshape(weights, [height, width, 1, channels * multiplier])
    return conv(b, x, weights, **attrs, groups=channels)


def _crops(
    window: Window, geometry: Geometry, given: Shape, wanted: Shape
) -> list[tuple[int, int]] | None:
    """What to cut from each side of the whole transposed convolution, if it is fixed."""
    crops = []
    forward = [(0, 0)] * len(given) if isinstance(geometry.padding, str) else geometry.padding
    for size, target, stride, extent, pads in zip(
        given, wanted, window.strides, window.extents, forward, strict=True
    ):
        excess = (size - 1) * stride + extent - target
        if not isinstance(excess, int):
            return None
        before = max(excess, 0) // 2 if geometry.padding == "same" else pads[0]
        crops.append((before, excess - before))
    return crops


def transposed_conv(
    b: Builder, x: Value, weights: Value, sizes: Value, groups: int, geometry: Geometry
) -> Value:
    """`weights` is [*kernel, inputs / groups, outputs]; `sizes` has the spatial sizes or all."""
    last, count = geometry.channels_last, x.rank - 2
    window = geometry.window([weights.static_dim(axis) for axis in range(count)])
    weights = _outputs_first(b, weights, last)
    first = 0 if sizes.static_dim(0) == count else 2 - last
    given, wanted = spatial(x.shape, last), tuple(sizes_in(sizes)[first:][:count])
    for size, expected in zip(
        given, window.output_sizes(wanted, window.padding(wanted, geometry.padding))
    ):
        is_known = isinstance(size, int) and isinstance(expected, int)
        require(not is_known or size == expected, f"{x.type} cannot grow to {list(wanted)}")
    crops = _crops(window, geometry, given, wanted)
    padding = tuple(crops or [(0, 1 - stride) for stride in window.strides])
    keywords = geometry._replace(padding=padding)._asdict()
    y = b.conv(x, weights, groups=groups, transposed=True, **keywords)
    if crops:
        return y
    begin: list[Size] = [0] * x.rank
    end: list[Size] = [END] * x.rank
    shape = b.dims(y)
    for i, target in enumerate(b.elements(sizes)[first:][:count]):
        axis = i + 2 - last
        if geometry.padding == "same":
            excess = shape[axis] - (window.strides[i] - 1) - target
            begin[axis] = b.floor_div(b.maximum(excess, 0), 2)
        elif not isinstance(geometry.padding, str):
            begin[axis] = geometry.padding[i][0]
        end[axis], shape[axis] = begin[axis] + target, target
    return b.reshape(b.slice(y, begin, end), shape)


@tf.op("Conv2DBackpropInput", "Conv3DBackpropInputV2")
def conv_backprop_input(b: Builder, sizes: Value, weights: Value, x: Value, **attrs: Any) -> Value:
    geometry, wanted = Geometry.of(**attrs), sizes_in(sizes)
    *kernel, outputs, inputs = weights.static_shape
    channels = wanted[-1 if geometry.channels_last else 1] if len(wanted) == x.rank else outputs
    groups, count = _groups(channels, outputs), len(kernel)
    if groups == 1:
        weights = b.move_axis(weights, -1, -2)
    else:
        weights = b.reshape(weights, [*kernel, outputs, groups, inputs // groups])
        weights = b.transpose(weights, [*range(count), count + 2, count + 1, count])
        weights = b.reshape(weights, [*kernel, inputs // groups, groups * outputs])
    return transposed_conv(b, x, weights, sizes, groups, geometry)


@tf.op("Conv2DBackpropInputV2", "Conv3DBackpropInput")
def conv_backprop_like(b: Builder, like: Value, weights: Value, x: Value, **attrs: Any) -> Value:
    return conv_backprop_input(b, b.shape(like), weights, x, **attrs)


@tf.op("DepthwiseConv2dNativeBackpropInput")
def depthwise_backprop_input(
    b: Builder, sizes: Value, weights: Value, x: Value, **attrs: Any
) -> Value:
    swapped = b.move_axis(weights, -1, -2)
    return transposed_conv(b, x, swapped, sizes, weights.static_dim(2), Geometry.of(**attrs))


@tf.op("MatMul")
def matmul(b: Builder, x: Value, y: Value, *, transpose_a: bool, transpose_b: bool) -> Value:
    require(x.rank == y.rank == 2, "its operands must be matrices")
    return b.matmul(x, y, transpose_a, transpose_b)


@tf.op("SparseMatMul")
def sparse_matmul(b: Builder, x: Value, y: Value, *, transpose_a: bool, transpose_b: bool) -> Value:
    return b.matmul(b.cast(x, "float32"), b.cast(y, "float32"), transpose_a, transpose_b)


@tf.op("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batch_matmul(
    b: Builder,
    x: Value,
    y: Value,
    *,
    adj_x: bool,
    adj_y: bool,
    output_types: tuple[TensorType, ...],
) -> Value:
    dtype = output_types[0].dtype or x.dtype
    return b.matmul(b.cast(x, dtype), b.cast(y, dtype), adj_x, adj_y)


@tf.op("Einsum", "XlaEinsum")
def einsum(b: Builder, *operands: Value, equation: str) -> Value:
    return b.einsum(equation, operands)
