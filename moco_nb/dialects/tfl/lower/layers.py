"""Convolutions, matrix products, pools, resizing and normalisation."""

from __future__ import annotations

from typing import Any

from moco_nb.canonical import Builder, Size
from moco_nb.canonical.resize import Coordinates
from moco_nb.canonical.windows import Window, kernel_of
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.dialects.tfl.lower.operands import computes, on_reals, selects, weighted_operands
from moco_nb.errors import Unsupported
from moco_nb.ir import Value

_SMALLEST_NORM = 1e-6


def _window(weights: Value, attrs: dict[str, Any]) -> Window:
    axes = "dhw"[5 - weights.rank :]
    strides = [attrs.get(f"stride_{axis}", 1) for axis in axes]
    dilations = [attrs.get(f"dilation_{axis}_factor", 1) for axis in axes]
    return Window.of(kernel_of(weights, True), strides, dilations)


def _convolve(
    b: Builder, x: Value, weights: Value, bias: Value | None, *, padding: str = "SAME", **attrs: Any
) -> Value:
    _, strides, dilations = _window(weights, attrs)
    channels, per_group = x.shape[-1], weights.static_dim(-1)
    if isinstance(channels, int):
        groups = max(channels // per_group, 1)
    elif attrs["op_name"] == "DEPTHWISE_CONV_2D":
        groups = weights.static_dim(0) // (attrs.get("depth_multiplier") or 1)
    else:
        groups = 1
    geometry: dict[str, Any] = {"strides": strides, "dilations": dilations, "groups": groups}
    return b.conv(x, weights, bias, padding=padding.lower(), **geometry)


_WEIGHT_ORDERS = {
    "CONV_2D": (0, 1, 2, 3),
    "DEPTHWISE_CONV_2D": (3, 1, 2, 0),
    "CONV_3D": (4, 0, 1, 2, 3),
    "TRANSPOSE_CONV": (0, 1, 2, 3),
    "CONV_3D_TRANSPOSE": (3, 0, 1, 2, 4),
}
"""The transposes that give Canonical's order."""


@tfl.op("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D")
def conv(b: Builder, x: Value, weights: Value, bias: Value | None = None, **attrs: Any) -> Any:
    weights = b.transpose(weights, _WEIGHT_ORDERS[attrs["op_name"]])
    return on_reals(_convolve, weighted_operands)(b, x, weights, bias, **attrs)


def _convolve_transposed(
    b: Builder, x: Value, weights: Value, bias: Value | None, *, shape: Value, **attrs: Any
) -> Value:
    """The crop before is the forward convolution's padding; the output's size does the rest."""
    window, sizes = _window(weights, attrs), b.elements(shape)[1:-1]
    crops: list[tuple[Any, Any]] = []
    for size, given, extent, stride in zip(sizes, b.dims(x)[1:], window.extents, window.strides):
        before: Size = 0
        if attrs.get("padding", "SAME") == "SAME":
            reach = b.floor_div(size + (stride - 1), stride) * stride + (extent - stride)
            before = b.size(b.floor_div(b.maximum(reach - size, 0), 2))
        whole = given * stride + (extent - stride)
        crops.append((before, b.size(whole - before - size)))
    geometry: dict[str, Any] = {"strides": window.strides, "dilations": window.dilations}
    if all(isinstance(n, int) for pair in crops for n in pair):
        return b.conv(x, weights, bias, padding=crops, transposed=True, **geometry)
    y = b.conv(x, weights, transposed=True, **geometry)
    y = b.pad(y, [(0, 0), *[(0, b.maximum(b.neg(after), 0)) for _, after in crops], (0, 0)])
    for axis, ((before, _), size) in enumerate(zip(crops, sizes), 1):
        y = b.slice_axis(y, axis, before, before + size)
    return y + bias if bias else y


@tfl.op("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")
def transposed_conv(
    b: Builder, shape: Value, weights: Value, x: Value, bias: Value | None = None, **attrs: Any
) -> Any:
    weights = b.transpose(weights, _WEIGHT_ORDERS[attrs["op_name"]])
    lower = on_reals(_convolve_transposed, weighted_operands)
    return lower(b, x, weights, bias, shape=shape, **attrs)


@tfl.op("FULLY_CONNECTED")
def fully_connected(
    b: Builder, x: Value, weights: Value, bias: Value | None = None, **attrs: Any
) -> Any:
    if attrs.get("weights_format", "DEFAULT") != "DEFAULT":
        raise Unsupported("its weights are shuffled")
    is_matrix = x.type.shape is not None and x.shape[1:] == weights.shape[1:]
    if not attrs.get("keep_num_dims") and not is_matrix:
        x = b.reshape(x, [-1, b.dim(weights, 1)])
    bias = b.reshape(bias, [-1]) if bias and bias.rank != 1 else bias
    return on_reals(Builder.dense, weighted_operands)(b, x, weights, bias, **attrs)


@computes("BATCH_MATMUL")
def batch_matmul(
    b: Builder, x: Value, y: Value, *, adj_x: bool = False, adj_y: bool = False, **attrs: Any
) -> Value:
    if attrs["output_types"][0].dtype == "int32" and x.dtype == "float32":
        raise Unsupported("it gives the unscaled sums of quantised operands")
    dtype = "int32" if x.dtype == "int8" else x.dtype
    return b.matmul(b.cast(x, dtype), b.cast(y, dtype), adj_x, adj_y)


@selects("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")
def pool(
    b: Builder,
    x: Value,
    *,
    op_name: str,
    filter_height: int,
    filter_width: int,
    stride_h: int = 1,
    stride_w: int = 1,
    padding: str = "SAME",
) -> Value:
    kernel = filter_height, filter_width
    geometry = {"strides": (stride_h, stride_w), "padding": padding.lower()}
    if op_name == "L2_POOL_2D":
        return b.sqrt(b.avg_pool(b.square(x), kernel, **geometry))
    return (b.max_pool if op_name == "MAX_POOL_2D" else b.avg_pool)(x, kernel, **geometry)


def _coordinates(align_corners: bool, half_pixel_centers: bool) -> Coordinates:
    if align_corners and half_pixel_centers:
        raise Unsupported("it has both align_corners and half_pixel_centers")
    return (
        "align_corners" if align_corners else "half_pixel" if half_pixel_centers else "asymmetric"
    )


@selects("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def resize(
    b: Builder,
    x: Value,
    size: Value,
    *,
    op_name: str,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Value:
    how = _coordinates(align_corners, half_pixel_centers)
    return b.resize(x, size, "linear" if op_name == "RESIZE_BILINEAR" else "nearest", how)


@computes("SOFTMAX")
def softmax(b: Builder, x: Value, *, beta: float = 1.0) -> Value:
    return b.softmax(x if beta == 1 else x * beta)


@computes("LOG_SOFTMAX")
def log_softmax(b: Builder, x: Value) -> Value:
    return b.log_softmax(x)


@computes("L2_NORMALIZATION")
def l2_normalization(b: Builder, x: Value) -> Value:
    return x / b.maximum(b.sqrt(b.reduce_sum(b.square(x), [-1], True)), _SMALLEST_NORM)


@computes("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(
    b: Builder, x: Value, *, radius: int = 0, bias: float = 0, alpha: float = 0, beta: float = 0
) -> Value:
    return b.local_response_norm(x, radius, bias, alpha, beta)
