"""Scales and zero points for a range of real numbers."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from moco_nb.ir import Array, Node, Quantization, Value
from moco_nb.ir.dtypes import value_range

WEIGHT_LIMIT = 127
LARGEST = 1e15
"""Beyond this a number stands for infinity, as in an attention mask."""
SMALLEST_SCALE = 1e-12


def steps(dtype: str) -> float:
    low, high = value_range(dtype)
    return high - low


def grid_for(low: float, high: float, dtype: str) -> Quantization:
    """The finest grid that spans the range and holds zero. An int16 one is symmetric."""
    low, high = min(low, 0), max(high, 0)
    if low == high:
        high = 1
    first, last = value_range(dtype)
    if dtype == "int16":
        scale, zero_point = max(-low, high) / last, 0
    else:
        scale = (high - low) / (last - first)
        zero_point = round(first - low / scale)
    return Quantization(max(scale, SMALLEST_SCALE), zero_point)


def spans(grid: Quantization, values: Iterable[float], dtype: str) -> bool:
    """Whether no value is more than a step beyond the grid's ends."""
    first, last = value_range(dtype)
    return all(first - 1 <= v / grid.scale + grid.zero_point <= last + 1 for v in values)


def learned_grid(fake_quant: Node) -> Quantization:
    """The int8 grid whose lowest points are those that training rounded to."""
    learned = fake_quant.attrs["quantization"]
    return Quantization(learned.scale, learned.zero_point - fake_quant.attrs["levels"][0] - 128)


def symmetric_grid(scales: Array, axis: int | None = 0) -> Quantization:
    return Quantization(scales.ravel(), 0, axis)


def nearest(weights: Array, scales: Array) -> Array:
    whole = weights / scales
    np.rint(whole, out=whole).clip(-WEIGHT_LIMIT, WEIGHT_LIMIT, out=whole)
    return np.asarray(whole, np.int8)


def stored(like: Value, data: Array, grid: Quantization | None = None) -> Value:
    """A constant that takes the place of `like`."""
    constant = Value.constant(data, like.name, grid)
    constant.origin = like.origin
    return constant
