"""Fake quantisation, and TensorFlow 1's quantised ops.

The latter pass integer tensors together with their real minimum and maximum. These ranges are
often found at run time, so the ops become plain arithmetic, rounded as the kernels round.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from moco_nb.canonical import Builder, normal_axis, require
from moco_nb.canonical.lowerings.elementwise import clamp, round_half_away, round_half_up
from moco_nb.canonical.lowerings.linear import exact_product
from moco_nb.canonical.lowerings.operands import Types, Values
from moco_nb.dialects.tf.dialect import tf
from moco_nb.dialects.tf.lower.movement import reshape
from moco_nb.dialects.tf.lower.operands import geometry_of
from moco_nb.dialects.tf.lower.windows import avg_pool, conv, max_pool
from moco_nb.errors import Unsupported
from moco_nb.ir import Quantization, Rule, Value, forwards
from moco_nb.ir.dtypes import value_range

_HUGE = float(np.finfo(np.float32).max)
_ADDITION_HEADROOM = {"QuantizedBiasAdd": 2**17, "QuantizedAdd": 2**14}


@tf.op("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quant(
    b: Builder, x: Value, low: Value, high: Value, *, num_bits: int, narrow_range: bool
) -> Value:
    """The range is first nudged so that the zero point is whole. An empty range gives zeros."""
    require(2 <= num_bits <= 16, "num_bits must be from 2 to 16")
    first, last = int(narrow_range), 2**num_bits - 1
    is_empty = b.logical_and(b.equal(low, 0), b.equal(high, 0))
    span = b.where(is_empty, 1, high - low)
    scale = span / (last - first)
    zero = round_half_away(b, b.clip(first - low / scale, first, last))
    if scale.const and not is_empty.array.any():
        require((scale.array > 0).all(), "its minimum is not below its maximum")
        axis = x.rank - 1 if scale.rank else None
        return b.fake_quant(x, Quantization(scale.array.ravel(), zero.ints, axis), (first, last))
    low, high = ((level - zero) * scale for level in (first, last))
    # Ties follow each kernel's own arithmetic: only that for a single range divides.
    shifted = b.maximum(b.minimum(x, high), low) - low
    steps = shifted * ((last - first) / span) if scale.rank else shifted / scale
    from_zero = round_half_up(b, steps - (zero - first))
    return b.where(is_empty, 0, from_zero * scale)


@tf.op("FakeQuantWithMinMaxArgs")
@forwards(fake_quant)
def fake_quant_args(b: Builder, x: Value, *, min: float, max: float, **attrs: Any) -> Value:
    return fake_quant(b, x, b.const(min, "float32"), b.const(max, "float32"), **attrs)


def _symmetric_scale(b: Builder, low: Value, high: Value, first: Value, last: Value) -> Value:
    """The most levels per unit at which both ends of a range fit between `first` and `last`."""
    sides = (first, low), (last, high)
    return b.minimum(*(b.where(b.greater(n * end, 0), n / end, _HUGE) for n, end in sides))


@tf.op("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV3", "QuantizeAndDequantizeV4")
@tf.op("QuantizeAndDequantize")
def quantize_and_dequantize(
    b: Builder,
    x: Value,
    *limits: Value,
    signed_input: bool,
    range_given: bool,
    input_min: float = 0,
    input_max: float = 0,
    num_bits: int = 8,
    round_mode: str = "HALF_TO_EVEN",
    narrow_range: bool = False,
    axis: int = -1,
) -> Value:
    """The first version has its range as attributes, and the third has its bits as an input."""
    low, high, *bits = limits or (b.const(input_min, x.dtype), b.const(input_max, x.dtype))
    if not range_given:
        others = [i for i in range(x.rank) if axis == -1 or i != normal_axis(axis, x.rank)]
        low, high = b.reduce_min(x, others), b.reduce_max(x, others)
    if axis != -1:
        low, high = b.along(low, axis, x.rank), b.along(high, axis, x.rank)
    levels = b.round(b.pow(2, b.cast((bits[0] if bits else num_bits) - int(signed_input), x.dtype)))
    first = int(narrow_range) - levels if signed_input else b.const(0, x.dtype)
    last = levels - 1
    scale = _symmetric_scale(b, low, high, first, last)
    if range_given:
        x = b.maximum(b.minimum(x, last / scale), first / scale)
    steps = x * scale
    return (round_half_up(b, steps) if round_mode == "HALF_UP" else b.round(steps)) / scale


def _steps(dtype: str) -> float:
    """The number of steps between a dtype's least and greatest value."""
    first, last = value_range(dtype)
    return float(last - first)


def _stored(b: Builder, levels: Value, dtype: str) -> Value:
    """Clamps whole numbers to a dtype's range, and casts them to it."""
    first, last = value_range(dtype)
    return b.cast(b.clip(levels, first, min(last, 2**31 - 128)), dtype)  # a float32 that fits


def _levels(b: Builder, x: Value | float, low: Value, high: Value, dtype: str) -> Value:
    """Quantises real numbers as MIN_FIRST mode does, but does not clamp them."""
    scale = _steps(dtype) / (high - low)
    offset = round_half_away(b, low * scale) - value_range(dtype)[0]
    levels = round_half_away(b, x * scale) - offset
    return b.where(b.equal(low, high), value_range(dtype)[0], levels)


def _quantized(b: Builder, x: Value | float, low: Value, high: Value, dtype: str) -> Value:
    return _stored(b, _levels(b, x, low, high, dtype), dtype)


def _reals(b: Builder, x: Value, low: Value, high: Value) -> Value:
    """Dequantises integers as MIN_FIRST mode does."""
    scale = (high - low) / _steps(x.dtype)
    start = b.where(b.equal(low, high), low, round_half_away(b, low / scale) * scale)
    start = start - scale * value_range(x.dtype)[0]
    return start + b.cast(x, "float32") * scale


def _along_axis(b: Builder, x: Value, axis: int, *limits: Value) -> list[Value]:
    """Shapes range operands so that they broadcast. An axis of -1 means per-tensor."""
    return [b.scalar(limit) if axis == -1 else b.along(limit, axis, x.rank) for limit in limits]


@tf.op("QuantizeV2")
def quantize(
    b: Builder,
    x: Value,
    *limits: Value,
    mode: str,
    round_mode: str,
    narrow_range: bool,
    axis: int,
    ensure_minimum_range: float,
    output_types: Types,
) -> list[Value]:
    dtype, shape = str(output_types[0].dtype), [] if axis == -1 else [-1]
    first, last = value_range(dtype)
    low, high = _along_axis(b, x, axis, *limits)
    least_span = b.maximum(b.maximum(abs(low), abs(high)), 1) * ensure_minimum_range
    low = b.minimum(low, 0)
    high = b.relu(b.maximum(high, low + least_span))
    if mode == "MIN_FIRST":
        levels = _levels(b, x, low, high, dtype)
    elif mode == "SCALED":
        ends = b.const(first + narrow_range, "float32"), b.const(last, "float32")
        scale = _symmetric_scale(b, low, high, *ends)
        low, high = (end / scale for end in ends)
        exact = clamp(b, x, low, high) * scale
        levels = b.round(exact) if round_mode == "HALF_TO_EVEN" else round_half_away(b, exact)
    else:
        exact = (clamp(b, x, low, high) - low) * (_steps(dtype) / (high - low))
        levels = round_half_away(b, exact + first) if first else round_half_up(b, exact)
    return [_stored(b, levels, dtype), b.reshape(low, shape), b.reshape(high, shape)]


@tf.op("Dequantize")
def dequantize(
    b: Builder, x: Value, *limits: Value, mode: str, narrow_range: bool, axis: int, dtype: str
) -> Value:
    (low, high), (first, last) = _along_axis(b, x, axis, *limits), value_range(x.dtype)
    levels = b.cast(x, "float32")
    if mode == "MIN_FIRST":
        y = _reals(b, x, low, high)
    elif mode == "SCALED":
        scale = high / last
        y = levels * (b.maximum(low / (first + narrow_range), scale) if first else scale)
    else:
        y = (levels - first) * ((high - low) / _steps(x.dtype)) + low
    return b.cast(y, dtype)


@tf.op("RequantizationRange")
def requantization_range(b: Builder, x: Value, low: Value, high: Value) -> list[Value]:
    least, most = (_reals(b, end, low, high) for end in (b.reduce_min(x), b.reduce_max(x)))
    if x.dtype == "int32":  # Here the kernel's doubles tell 2 ** 32 - 1 steps from 2 ** 32.
        half_step = (high - low) * 2.0**-33
        least, most = least + half_step, most + half_step
    return [b.scalar(b.minimum(least, 0)), b.scalar(most)]


@tf.op("Requantize")
def requantize(b: Builder, x: Value, *limits: Value, output_types: Types) -> list[Value]:
    """Computes in fixed point with 16 fractional bits, as the kernel does."""
    if (x.dtype, output_types[0].dtype) != ("int32", "uint8"):
        raise Unsupported("only qint32 can be requantised, and only to quint8")
    low, high, new_low, new_high = map(b.scalar, limits)
    span = new_high - new_low

    def fixed(real: Value) -> Value:
        scaled = b.cast(real, "float64") * (255 * 2**16) / b.cast(span, "float64")
        return b.cast(b.where(b.equal(span, 0), 0, scaled), "int64")

    product = b.cast(x, "int64") * fixed(high - low) // 2**32
    offset = fixed((low + high) * 0.5) - fixed(new_low) + 2**15
    levels = (product + offset) // 2**16
    return [b.cast(clamp(b, levels, 0, 255), "uint8"), new_low, new_high]


@tf.op("QuantizeDownAndShrinkRange")
def shrink_range(b: Builder, x: Value, *limits: Value, output_types: Types) -> list[Value]:
    used = requantization_range(b, x, *limits)
    return requantize(b, x, *limits, *used, output_types=output_types)


def _product(b: Builder, multiply: Rule, terms: int, *operands: Value) -> Values:
    """Sums `terms` products of quantised values, exactly in int32, with float kernels."""
    x, y, *limits = operands
    ranges = [(b.scalar(limits[i]), b.scalar(limits[i + 1])) for i in (0, 2)]
    x_levels, y_levels = (
        b.cast(z, "float32") - _levels(b, 0, *ends, z.dtype) for z, ends in zip((x, y), ranges)
    )
    # Even single bits could round in a longer sum, but only in its last digits.
    total = exact_product(b, lambda y: b.round(multiply(x_levels, y)), y_levels, min(terms, 2**15))
    unit = b.mul(*((high - low) / _steps(x.dtype) for low, high in ranges))
    return [total, *(unit * end for end in value_range("int32"))]


@tf.op("QuantizedConv2D")
@forwards(geometry_of)
def quantized_conv(b: Builder, *operands: Value, **attrs: Any) -> Values:
    terms = math.prod(operands[1].static_shape[:-1])
    return _product(b, lambda x, y: conv(b, x, y, **attrs), terms, *operands)


@tf.op("QuantizedMatMul", harmless=["Tactivation"])  # The kernel does not read this.
def quantized_matmul(b: Builder, *operands: Value, transpose_a: bool, transpose_b: bool) -> Values:
    terms = operands[1].static_dim(int(transpose_b))
    return _product(b, lambda x, y: b.matmul(x, y, transpose_a, transpose_b), terms, *operands)


tf.op("QuantizedMul")(lambda b, *operands: _product(b, b.mul, 1, *operands))


@tf.op(*_ADDITION_HEADROOM)
def quantized_add(b: Builder, x: Value, y: Value, *limits: Value, op_name: str) -> list[Value]:
    limits = tuple(map(b.scalar, limits))
    high = b.reduce_max(abs(b.stack(limits, 0))) * _ADDITION_HEADROOM[op_name]
    low = -high

    def widened(z: Value, *ends: Value) -> Value:
        return _quantized(b, _reals(b, z, *ends), low, high, "int32")

    def extrapolated(z: Value, *ends: Value) -> Value:
        """QuantizedAdd converts the levels 0 and 1, and steps by their rounded difference."""
        first, second = (widened(b.const(level, z.dtype), *ends) for level in (0, 1))
        return first + b.cast(z, "int32") * (second - first)

    convert = extrapolated if op_name == "QuantizedAdd" and x.dtype == "uint8" else widened
    total = convert(x, *limits[:2]) + convert(y, *limits[2:])
    # Zero lies halfway between the levels 0 and -1; rounding in doubles picks one.
    reach = b.cast(high, "float64")
    is_below = b.less(reach * (2**32 / (reach * (2 * 2**32 / (2**32 - 1)))), 2**31 - 0.5)
    zeros = b.cast(is_below, "int32") * (2 if convert is extrapolated else 1)
    return [total - zeros, low, high]


@tf.op("QuantizedRelu", "QuantizedRelu6")
def quantized_relu(b: Builder, x: Value, low: Value, high: Value, *, op_name: str) -> list[Value]:
    low, high, wide = b.scalar(low), b.scalar(high), b.cast(x, "int32")
    zero, six = (b.cast(_quantized(b, n, low, high, x.dtype), "int32") for n in (0, 6))
    y = clamp(b, wide, zero, six) if op_name.endswith("6") else b.maximum(wide, zero)
    return [b.cast(y, x.dtype), low, high]


@tf.op("QuantizedMaxPool", "QuantizedAvgPool")
@forwards(max_pool)
def quantized_pool(b: Builder, x: Value, *limits: Value, op_name: str, **attrs: Any) -> list[Value]:
    y = (max_pool if "Max" in op_name else avg_pool)(b, b.cast(x, "float32"), **attrs)
    if "Avg" in op_name:  # The mean is truncated, so a whole one must not round down.
        y = y + b.sign(y) * (0.5 / math.prod(attrs["ksize"]))
    return [b.cast(y, x.dtype), *map(b.scalar, limits)]


@tf.op("QuantizedReshape")
def quantized_reshape(b: Builder, x: Value, shape: Value, *limits: Value) -> list[Value]:
    return [reshape(b, x, shape), *map(b.scalar, limits)]


@tf.op("QuantizedConcat")
def quantized_concat(b: Builder, axis: Value, *operands: Value, N: int) -> list[Value]:
    lows, highs = ([b.scalar(x) for x in operands[i * N :][:N]] for i in (1, 2))
    low, high = b.minimum(b.reduce_min(b.stack(lows, 0)), 0), b.reduce_max(b.stack(highs, 0))
    dtype = operands[0].dtype
    if value_range(dtype)[0]:
        high = b.maximum(abs(low), abs(high))
        low = -high
    pieces = [_quantized(b, _reals(b, *x), low, high, dtype) for x in zip(operands, lows, highs)]
    return [b.concat(pieces, axis.item), low, high]


@tf.op("UniformQuantize")
def uniform_quantize(
    b: Builder,
    x: Value,
    *parameters: Value,
    quantization_axis: int,
    quantization_min_val: int,
    quantization_max_val: int,
    output_types: Types,
) -> Value:
    scales, zeros = _along_axis(b, x, quantization_axis, *parameters)
    levels = round_half_up(b, x * (1 / scales)) + b.cast(zeros, "float32")
    levels = b.clip(levels, quantization_min_val, quantization_max_val)
    return _stored(b, levels, str(output_types[0].dtype))


@tf.op("UniformDequantize", harmless=["quantization_min_val", "quantization_max_val"])
def uniform_dequantize(b: Builder, x: Value, *parameters: Value, quantization_axis: int) -> Value:
    scales, zeros = _along_axis(b, x, quantization_axis, *parameters)
    return b.cast(b.cast(x, "int32") - zeros, "float32") * scales
