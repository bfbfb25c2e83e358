"""Ops that slide a window: convolutions, their transposes, and pools."""

from __future__ import annotations

from functools import partial
from typing import Any

from moco_nb.canonical import Builder, require
from moco_nb.canonical.lowerings.windows import Geometry, transposed_conv
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.dialects.tfl.lower.operands import on_reals, selects, weighted_operands
from moco_nb.ir import Value, forwards

_WEIGHT_ORDERS = {
    "CONV_2D": (0, 1, 2, 3),
    "DEPTHWISE_CONV_2D": (3, 1, 2, 0),
    "CONV_3D": (4, 0, 1, 2, 3),
    "TRANSPOSE_CONV": (0, 1, 2, 3),
    "CONV_3D_TRANSPOSE": (3, 0, 1, 2, 4),
}
"""The transposes that take each op's weights to Canonical's order."""


def _geometry(
    rank: int,
    *,
    padding: str = "SAME",
    stride_d: int = 1,
    stride_h: int = 1,
    stride_w: int = 1,
    dilation_d_factor: int = 1,
    dilation_h_factor: int = 1,
    dilation_w_factor: int = 1,
) -> Geometry:
    require(padding in ("SAME", "VALID"), "{} is not a kind of padding", padding)
    dilations, first = (dilation_d_factor, dilation_h_factor, dilation_w_factor), 5 - rank
    return Geometry((stride_d, stride_h, stride_w)[first:], dilations[first:], padding.lower())


@partial(on_reals, operands=weighted_operands)
@forwards(_geometry)
def _convolve(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None,
    *,
    op_name: str,
    depth_multiplier: int = 1,
    output_shape: Value | None = None,
    **attrs: Any,
) -> Value:
    """Takes weights in Canonical's order. With `output_shape`, the convolution is transposed."""
    geometry, channels, groups = _geometry(weights.rank, **attrs), x.shape[-1], 1
    if output_shape:
        return transposed_conv(b, x, weights, bias, b.elements(output_shape)[1:-1], geometry)
    if isinstance(channels, int):
        groups = max(channels // weights.static_dim(-1), 1)
    elif op_name == "DEPTHWISE_CONV_2D":
        groups = weights.static_dim(0) // (depth_multiplier or 1)
    return b.conv(x, weights, bias, groups=groups, **geometry._asdict())


@tfl.op("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D")
@forwards(_convolve)
def conv(b: Builder, x: Value, weights: Value, bias: Value | None = None, **attrs: Any) -> Any:
    return _convolve(b, x, b.transpose(weights, _WEIGHT_ORDERS[attrs["op_name"]]), bias, **attrs)


@tfl.op("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")
@forwards(_convolve)
def transpose_conv(
    b: Builder, shape: Value, weights: Value, x: Value, bias: Value | None = None, **attrs: Any
) -> Any:
    return conv(b, x, weights, bias, output_shape=shape, **attrs)


@selects("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")
@forwards(_geometry)
def pool(
    b: Builder, x: Value, *, op_name: str, filter_height: int, filter_width: int, **attrs: Any
) -> Value:
    kernel, geometry = (filter_height, filter_width), _geometry(4, **attrs)._asdict()
    if op_name == "L2_POOL_2D":
        return b.sqrt(b.avg_pool(b.square(x), kernel, **geometry))
    return (b.max_pool if op_name == "MAX_POOL_2D" else b.avg_pool)(x, kernel, **geometry)
