"""QuantizeLinear and DequantizeLinear, the QLinear ops in QDQ form, and exact integer products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from moco_nb.canonical import Builder
from moco_nb.canonical.lowerings.linear import exact_product
from moco_nb.canonical.registry import normal_axis, require
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.dialects.onnx.lower.elementwise import converted
from moco_nb.dialects.onnx.lower.operands import dtype_of, unless_empty
from moco_nb.dialects.onnx.lower.windows import conv
from moco_nb.formats.onnx import DTYPE_CODES
from moco_nb.ir import Quantization, Value, dims
from moco_nb.ir.dtypes import FLOATS, SUB_BYTE, value_range
from moco_nb.ir.lowering import forwards

_STORAGE = SUB_BYTE | {"int8", "uint8", "int16", "uint16", "int32"}


def _quantization(
    x: Value, scale: Value, zero: Value | None, axis: int, block_size: int
) -> Quantization | None:
    """The parameters as a Quantization, if they are constants that one can hold."""
    if not scale.const or (zero and not zero.const):
        return None
    scales = scale.array.astype(np.float32, copy=False)
    zeros = zero.array.astype(np.float32 if zero.dtype in FLOATS else int) if zero else np.array(0)
    require(zeros.size in (1, scales.size), "it needs one zero point for each scale")
    zeros = zeros.reshape(scales.shape if zeros.size > 1 else ())
    if not np.isfinite(scales).all():
        return None
    if block_size and scales.size > 1:
        require(block_size > 0, f"its block_size is {block_size}")
        require(scale.rank == x.rank, "its scales differ from its input in rank")
        axis = normal_axis(axis, x.rank)
        return Quantization(scales, zeros, axis, block_size) if x.const else None
    # Unlike those for blocks, kernels for whole tensors and channels need positive scales.
    if (scale.rank > 1 and scales.size > 1) or (scales <= 0).any() or (zeros % 1).any():
        return None
    if scales.size == 1:
        return Quantization(scales.item(), zeros)
    axis = normal_axis(axis, x.rank)
    dims.unify(x.shape[axis], scales.size)
    return Quantization(scales, zeros, axis)


def _broadcast(b: Builder, parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or zero point, shaped to broadcast against `x`."""
    if parameter.type.size == 1:
        return b.scalar(parameter)
    if block_size:
        return b.gather(parameter, b.floor_div(b.range(0, b.dim(x, axis)), block_size), axis)
    return b.along(parameter, axis, x.rank) if parameter.rank == 1 else parameter


@onnx.op("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(
    b: Builder,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = zero.dtype if zero else dtype_of(output_dtype) if output_dtype else "uint8"
    real = dtype_of(precision) if precision else scale.dtype
    real = real if real in FLOATS else "float32"
    x = b.cast(x, real)
    is_plain = dtype in _STORAGE and real == "float32"
    if is_plain and (quantization := _quantization(x, scale, zero, axis, block_size)):
        return b.quantize(x, dtype, quantization)
    steps = b.cast(x / _broadcast(b, b.cast(scale, real), x, axis, block_size), "float32")
    is_integer = "int" in dtype
    steps = b.round(steps) if is_integer else steps
    if zero:
        steps = steps + _broadcast(b, b.cast(zero, "float32"), x, axis, block_size)
    if not is_integer:
        return converted(b, steps, dtype, saturate)
    return b.cast(b.clip(steps, *value_range(dtype)), dtype)


@onnx.op("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    b: Builder,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype, zero = dtype_of(output_dtype) if output_dtype else scale.dtype, unless_empty(zero)
    if x.dtype in SUB_BYTE and not x.const:
        x = b.cast(x, "int8")
    if x.dtype in _STORAGE and (quantization := _quantization(x, scale, zero, axis, block_size)):
        return b.cast(b.dequantize(x, quantization), dtype)
    real = b.cast_weights(x, "float32")
    if zero:
        real = real - _broadcast(b, b.cast(zero, "float32"), x, axis, block_size)
    return b.cast(real * _broadcast(b, b.cast(scale, "float32"), x, axis, block_size), dtype)


@onnx.op("DynamicQuantizeLinear")
def dynamic_quantize(b: Builder, x: Value) -> list[Value]:
    return list(b.dynamic_quantize(x))


def first_inputs(inputs: Sequence[Value | None], count: int) -> list[Any]:
    """This many inputs, with None for each that the node leaves out at its end."""
    return [*inputs, *[None] * count][:count]


def real_input(b: Builder, inputs: Sequence[Value | None], first: int, **attrs: int) -> Value:
    """Dequantises the input at this position, whose scale and zero point come next."""
    x, scale, zero = first_inputs(inputs[first:], 3)
    require(x and scale, f"it lacks its input {first + bool(x)}")
    return dequantize(b, x, scale, zero, **attrs)


def quantized_output(b: Builder, y: Value, inputs: Sequence[Any], at: int, **attrs: int) -> Value:
    """Quantises with the scale and zero point at this position, by default to the input's dtype."""
    scale, zero = first_inputs(inputs[at:], 2)
    require(scale, f"it lacks its input {at}")
    return quantize(b, y, scale, zero or b.const(0, inputs[0].dtype), **attrs)


@onnx.op("QLinearConv")
@forwards(conv)
def qlinear_conv(b: Builder, *inputs: Value, **attrs: Any) -> Value:
    x, weights = real_input(b, inputs, 0), real_input(b, inputs, 3, axis=0)
    bias = dequantize(b, inputs[8], inputs[1] * inputs[4], axis=0) if len(inputs) > 8 else None
    return quantized_output(b, conv(b, x, weights, bias, **attrs), inputs, 6)


@onnx.op("QLinearMatMul")
def qlinear_matmul(b: Builder, *inputs: Value) -> Value:
    float32 = DTYPE_CODES["float32"]
    x = real_input(b, inputs, 0, axis=-2, output_dtype=float32)
    y = real_input(b, inputs, 3, axis=-1, output_dtype=float32)
    return quantized_output(b, b.matmul(x, y), inputs, 6, axis=-2, precision=float32)


def _without_zero_point(b: Builder, x: Value, zero: Value | None, axis: int) -> Value:
    """`x - zero` in float32. Constant weights are dequantised, so that they stay 8-bit."""
    require(x.dtype in ("int8", "uint8"), f"it takes 8-bit integers, not {x.dtype}")
    if x.const and (zero is None or (zero.const and zero.rank < 2)):
        return dequantize(b, x, b.fill_like(b.cast(zero or 0, "float32"), 1), zero, axis=axis)
    x = b.cast(x, "float32")
    return x - _broadcast(b, b.cast(zero, "float32"), x, axis) if zero else x


@onnx.op("MatMulInteger")
def matmul_integer(
    b: Builder, x: Value, y: Value, x_zero: Value | None = None, y_zero: Value | None = None
) -> Value:
    x, y = _without_zero_point(b, x, x_zero, -2), _without_zero_point(b, y, y_zero, -1)
    terms = dims.unify(x.shape[-1], y.shape[-min(y.rank, 2)])
    if not isinstance(terms, int):
        return b.matmul(b.cast(x, "int32"), b.cast(y, "int32"))
    return exact_product(b, lambda x: b.matmul(x, y), x, terms)


@onnx.op("ConvInteger")
@forwards(conv)
def conv_integer(b: Builder, x: Value, weights: Value, *zeros: Value | None, **attrs: Any) -> Value:
    x_zero, weights_zero = zeros + (None,) * (2 - len(zeros))
    weights = _without_zero_point(b, weights, weights_zero, 0)
    x, terms = _without_zero_point(b, x, x_zero, 1), math.prod(weights.static_shape[1:])
    return exact_product(b, lambda x: conv(b, x, weights, **attrs), x, terms)
