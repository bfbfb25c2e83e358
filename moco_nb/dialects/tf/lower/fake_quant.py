"""Ops that round floats to a grid and stay float."""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import Builder, Size
from moco_nb.canonical.registry import normal_axis, require
from moco_nb.dialects.tf.dialect import tf
from moco_nb.ir import Quantization, Value

_HUGE = float(np.finfo(np.float32).max)


def round_half_up(b: Builder, x: Value) -> Value:
    return b.floor(x + 0.5)


def round_half_away(b: Builder, x: Value) -> Value:
    """C's `round`. Adding a half first would be wrong just below a half and above 2 ** 23."""
    size = b.abs(x)
    whole = b.floor(size)
    return b.sign(x) * b.where(b.less(size - whole, 0.5), whole, whole + 1)


def clamp(b: Builder, x: Value, low: Value, high: Value) -> Value:
    return b.maximum(b.minimum(x, high), low)


@tf.op("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quant(
    b: Builder, x: Value, low: Value, high: Value, *, num_bits: int, narrow_range: bool
) -> Value:
    """The range is first nudged so that zero is on the grid. An empty range gives zeros."""
    require(2 <= num_bits <= 16, "num_bits must be from 2 to 16")
    first, last = int(narrow_range), 2**num_bits - 1
    is_empty = b.logical_and(b.equal(low, 0), b.equal(high, 0))
    span = b.where(is_empty, 1, high - low)
    scale = span / (last - first)
    zero = round_half_away(b, b.clip(first - low / scale, first, last))
    if scale.const and not is_empty.array.any():
        require((scale.array > 0).all(), "its minimum is not below its maximum")
        scales = tuple(scale.array.ravel().tolist())
        grid = Quantization(scales, tuple(zero.ints), x.rank - 1 if scale.rank else None)
        return b.fake_quant(x, grid, (first, last))
    low, high = ((level - zero) * scale for level in (first, last))
    # Ties follow each kernel's own arithmetic: only that for a single range divides.
    shifted = clamp(b, x, low, high) - low
    steps = shifted * ((last - first) / span) if scale.rank else shifted / scale
    from_zero = round_half_up(b, steps - (zero - first))
    return b.where(is_empty, 0, from_zero * scale)


@tf.op("FakeQuantWithMinMaxArgs")
def fake_quant_args(
    b: Builder, x: Value, *, min: float, max: float, num_bits: int, narrow_range: bool
) -> Value:
    low, high = b.const(min, "float32"), b.const(max, "float32")
    return fake_quant(b, x, low, high, num_bits=num_bits, narrow_range=narrow_range)


def symmetric_scale(b: Builder, low: Value, high: Value, first: Value, last: Value) -> Value:
    """The most levels per unit at which both ends of a range fit between `first` and `last`."""
    sides = (
        b.where(b.greater(level * end, 0), level / end, _HUGE)
        for level, end in ((first, low), (last, high))
    )
    return b.minimum(*sides)


@tf.op("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV3", "QuantizeAndDequantizeV4")
def quantize_and_dequantize(
    b: Builder,
    x: Value,
    low: Value,
    high: Value,
    bits: Size | None = None,
    *,
    signed_input: bool,
    range_given: bool,
    num_bits: int = 8,
    round_mode: str = "HALF_TO_EVEN",
    narrow_range: bool = False,
    axis: int = -1,
) -> Value:
    if not range_given:
        others = [i for i in range(x.rank) if axis == -1 or i != normal_axis(axis, x.rank)]
        low, high = b.reduce_min(x, others), b.reduce_max(x, others)
    if axis != -1:
        low, high = b.along(low, axis, x.rank), b.along(high, axis, x.rank)
    levels = b.round(b.pow(2, b.cast((bits or num_bits) - int(signed_input), x.dtype)))
    first = int(narrow_range) - levels if signed_input else b.const(0, x.dtype)
    last = levels - 1
    scale = symmetric_scale(b, low, high, first, last)
    if range_given:
        x = clamp(b, x, first / scale, last / scale)
    steps = x * scale
    return (round_half_up(b, steps) if round_mode == "HALF_UP" else b.round(steps)) / scale


@tf.op("QuantizeAndDequantize")
def quantize_and_dequantize_v1(
    b: Builder,
    x: Value,
    *,
    signed_input: bool,
    num_bits: int,
    range_given: bool,
    input_min: float,
    input_max: float,
) -> Value:
    low, high = b.const(input_min, x.dtype), b.const(input_max, x.dtype)
    return quantize_and_dequantize(
        b, x, low, high, num_bits, signed_input=signed_input, range_given=range_given
    )
