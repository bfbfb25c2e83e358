"""Pooling, and the other ops that look through a sliding window."""

from __future__ import annotations

from functools import reduce
from typing import Any

from moco_nb.canonical import Builder
from moco_nb.canonical.lowerings.operands import Ints, counting, widened
from moco_nb.canonical.registry import require
from moco_nb.dialects.tf.dialect import tf
from moco_nb.dialects.tf.lower.windows import Geometry, is_channels_last, spatial_steps, taps
from moco_nb.ir import Value
from moco_nb.ir.dtypes import value_range


@tf.op("AvgPool", "AvgPool3D")
def avg_pool(b: Builder, x: Value, *, ksize: Ints, **attrs: Any) -> Value:
    geometry = Geometry.of(**attrs)
    return b.avg_pool(x, spatial_steps(ksize, geometry.channels_last), **geometry._asdict())


@tf.op("MaxPool", "MaxPool3D")
def max_pool(b: Builder, x: Value, *, ksize: Ints, **attrs: Any) -> Value:
    if is_channels_last(attrs.get("data_format", "NHWC")) and (depth := ksize[-1]) > 1:
        is_plain = tuple(ksize) == tuple(attrs["strides"]) == (1, 1, 1, depth)
        require(is_plain, "a pool over channels must stride by its size, and pool nothing else")
        *sizes, channels = b.dims(x)
        return b.reduce_max(b.reshape(x, [*sizes, b.floor_div(channels, depth), depth]), [-1])
    geometry = Geometry.of(**attrs)
    return b.max_pool(x, spatial_steps(ksize, geometry.channels_last), **geometry._asdict())


@tf.op("MaxPoolV2")
def max_pool_v2(b: Builder, x: Value, ksize: Value, strides: Value, **attrs: Any) -> Value:
    return max_pool(b, x, ksize=tuple(ksize.ints), strides=strides.ints, **attrs)


@tf.op("MaxPoolWithArgmax")
def max_pool_with_argmax(
    b: Builder, x: Value, *, ksize: Ints, Targmax: str, include_batch_in_index: bool, **attrs: Any
) -> list[Value]:
    geometry = Geometry.of(**attrs)
    kernel = spatial_steps(ksize, geometry.channels_last)
    best = b.max_pool(x, kernel, **geometry._asdict())
    sizes = b.dims(x) if include_batch_in_index else [1, *b.dims(x)[1:]]
    positions = b.reshape(counting(b, b.product(sizes)), sizes)
    nowhere = value_range("int32")[1]
    seen = zip(taps(b, x, kernel, geometry, 0), taps(b, positions, kernel, geometry, nowhere))
    candidates = [b.where(b.equal(value, best), at, nowhere) for (_, value), (_, at) in seen]
    return [best, b.cast(reduce(b.minimum, candidates), Targmax)]


@tf.op("Dilation2D")
def dilation_2d(b: Builder, x: Value, heights: Value, *, rates: Ints, **attrs: Any) -> Value:
    geometry, kernel = Geometry.of(dilations=rates, **attrs), heights.static_shape[:2]
    wide = b.cast(x, "int32") if x.dtype in ("int8", "uint8", "int16", "uint16") else x
    lowest = value_range(wide.dtype)[0]
    sums = []
    for (row, column), seen in taps(b, wide, kernel, geometry, lowest):
        total = seen + b.cast(b.index(b.index(heights, row), column), wide.dtype)
        sums.append(
            b.where(b.equal(seen, lowest), seen, total) if isinstance(lowest, int) else total
        )
    return b.cast(reduce(b.maximum, sums), x.dtype)


@tf.op("ExtractImagePatches", "ExtractVolumePatches")
def extract_patches(b: Builder, x: Value, *, ksizes: Ints, rates: Ints = (), **attrs: Any) -> Value:
    geometry, block = Geometry.of(dilations=rates, **attrs), ksizes[1]
    is_tiling = tuple(ksizes) == tuple(attrs["strides"]) == (1, block, block, 1) and max(rates) == 1
    if is_tiling and all(isinstance(n, int) and n % block == 0 for n in x.shape[1:3]):
        return b.space_to_depth(x, block)
    return b.concat([seen for _, seen in taps(b, x, spatial_steps(ksizes), geometry, 0)], -1)


@tf.op("LRN")
def local_response_norm(
    b: Builder, x: Value, *, depth_radius: int, bias: float, alpha: float, beta: float
) -> Value:
    return b.cast(b.local_response_norm(widened(b, x), depth_radius, bias, alpha, beta), x.dtype)
