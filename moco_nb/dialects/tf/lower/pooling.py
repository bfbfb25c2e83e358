"""Pooling, and the other ops that look through a sliding window."""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np

from moco_nb.canonical import Builder, require
from moco_nb.canonical.lowerings.operands import Ints, arange
from moco_nb.canonical.lowerings.windows import argmax_pool, taps
from moco_nb.dialects.tf.dialect import tf
from moco_nb.dialects.tf.lower.operands import geometry_of, is_channels_last, spatial_steps
from moco_nb.ir import Value, forwards
from moco_nb.ir.dtypes import FLOATS, value_range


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
