"""Quantisation parameters: the scale and zero point for a range of real numbers."""

from __future__ import annotations

from moco_nb.ir import Array, Constant, Quantization, Value
from moco_nb.ir.dtypes import value_range

LARGEST = 1e15
"""Beyond this a number stands for infinity, as in an attention mask."""
SMALLEST_SCALE = 1e-12


def steps(dtype: str) -> float:
    """How many steps lie between the dtype's lowest and highest integer."""
    low, high = value_range(dtype)
    return high - low


def quantization_for(low: float, high: float, dtype: str) -> Quantization:
    """The finest per-tensor quantisation that spans the range and zero. int16 is symmetric."""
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


def constant_like(
    like: Value, data: Array | Constant, quantization: Quantization | None = None
) -> Value:
    """A constant that takes the place of `like`, under its name."""
    constant = Value.constant(data, like.name, quantization)
    constant.origin = like.origin
    return constant
