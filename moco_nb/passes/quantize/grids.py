"""Scales and zero points for a range of real numbers."""

from __future__ import annotations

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
    return Quantization((float(np.float32(max(scale, SMALLEST_SCALE))),), (zero_point,))


def learned_grid(fake_quant: Node) -> Quantization:
    """The int8 grid whose lowest points are those that training rounded to."""
    (scale,), (zero_point,), _ = fake_quant.attrs["quantization"]
    return Quantization((scale,), (zero_point - fake_quant.attrs["levels"][0] - 128,))


def symmetric_grid(scales: Array, axis: int | None = 0) -> Quantization:
    return Quantization(tuple(scales.ravel().tolist()), (0,) * scales.size, axis)


def weight_scales(rows: Array) -> Array:
    """A column with the scale of each row. Weights that were trained on a grid keep that grid."""
    largest = np.abs(rows).max(axis=1, keepdims=True)
    largest[largest == 0] = largest.max() or 1
    levels = np.full_like(largest, WEIGHT_LIMIT)
    unsettled = np.arange(len(rows))
    if _lattice_levels(rows[:4, :64] / largest[:4]).any(axis=0).all():
        fits = _lattice_levels(rows[:, :64] / largest)
        for count in range(WEIGHT_LIMIT, 0, -1):
            tried = unsettled[fits[count - 1, unsettled]]
            exact = tried[_are_whole(rows[tried] / largest[tried] * count)]
            levels[exact], unsettled = count, np.setdiff1d(unsettled, exact)
    return np.asarray(np.maximum(largest / levels, SMALLEST_SCALE), np.float32)


def _lattice_levels(fractions: Array) -> Array:
    """For each count from 1, whether each row holds only multiples of 1 / count."""
    return np.array([_are_whole(fractions * n) for n in range(1, WEIGHT_LIMIT + 1)])


def _are_whole(rows: Array) -> Array:
    return np.asarray((np.abs(rows - np.rint(rows)) < 1e-3).all(axis=1))


def nearest(weights: Array, scales: Array) -> Array:
    return np.asarray(np.rint(weights / scales).clip(-WEIGHT_LIMIT, WEIGHT_LIMIT), np.int8)


def stored(like: Value, data: Array, grid: Quantization | None = None) -> Value:
    """A constant that takes the place of `like`."""
    constant = Value.constant(data, like.name, grid)
    constant.origin = like.origin
    return constant
