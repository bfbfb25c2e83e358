"""The 8-bit ops that onnxruntime's quantisers leave in a model, in QDQ form."""

from __future__ import annotations

from typing import Any

from moco_nb.canonical import Builder
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.dialects.onnx.lower.linear import gemm
from moco_nb.dialects.onnx.lower.quantization import (
    dequantize,
    dynamic_quantize,
    matmul_integer,
    quantize,
    quantized_output,
    real_input,
)
from moco_nb.dialects.onnx.lower.reductions import softmax
from moco_nb.dialects.onnx.lower.windows import average_pool, global_pool
from moco_nb.ir import Value
from moco_nb.ir.lowering import Rule, forwards


@onnx.op("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def qlinear_binary(b: Builder, *inputs: Value | None, op_name: str) -> Value:
    combine = b.add if op_name.endswith("Add") else b.mul
    return quantized_output(
        b, combine(real_input(b, inputs, 0), real_input(b, inputs, 3)), inputs, 6
    )


def _qlinear_unary(name: str, function: Rule) -> None:
    """Registers the op that is `function` between a DequantizeLinear and a QuantizeLinear."""

    @onnx.op(f"com.microsoft.QLinear{name}")
    @forwards(function)
    def lower(
        b: Builder, *inputs: Value | None, channels_last: bool = False, **attrs: Any
    ) -> Value:
        x = real_input(b, inputs, 0)
        y = function(b, b.move_axis(x, -1, 1) if channels_last else x, **attrs)
        return quantized_output(b, b.move_axis(y, 1, -1) if channels_last else y, inputs, 3)


def _softmax(b: Builder, x: Value, *, axis: int = -1, own_opset: int = 13) -> Value:
    return softmax(b, x, op_name="Softmax", opset=own_opset, axis=axis)


_qlinear_unary("Sigmoid", lambda b, x: b.sigmoid(x))
_qlinear_unary("LeakyRelu", lambda b, x, *, alpha=0.01: b.leaky_relu(x, alpha))
_qlinear_unary("Softmax", _softmax)
_qlinear_unary("AveragePool", average_pool)
_qlinear_unary("GlobalAveragePool", global_pool)


@onnx.op("com.microsoft.QLinearConcat")
def qlinear_concat(b: Builder, scale: Value, zero: Value, *inputs: Value, axis: int) -> Value:
    parts = [real_input(b, inputs, first) for first in range(0, len(inputs) or 1, 3)]
    return quantize(b, b.concat(parts, axis), scale, zero)


@onnx.op("com.microsoft.QGemm")
def qgemm(b: Builder, *inputs: Any, alpha: float = 1.0, transA: int = 0, transB: int = 0) -> Value:
    """The bias is on the accumulator's scale. Without a scale, the output stays float."""
    x, weights = real_input(b, inputs, 0), real_input(b, inputs, 3, axis=0 if transB else 1)
    bias = next(iter(inputs[6:]), None)
    bias = bias and dequantize(b, bias, inputs[1] * inputs[4], axis=-1)
    y = gemm(b, x, weights, bias, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return quantized_output(b, y, inputs, 7) if any(inputs[7:8]) else y


@onnx.op("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    b: Builder, x: Value, y: Value, x_scale: Value, y_scale: Value, *rest: Value | None
) -> Value:
    x_zero, y_zero, bias = [*rest, None, None, None][:3]
    product = b.cast(matmul_integer(b, x, y, x_zero, y_zero), x_scale.dtype) * (x_scale * y_scale)
    return product + bias if bias else product


@onnx.op("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    b: Builder, x: Value, y: Value, y_scale: Value, *rest: Value | None
) -> Value:
    x, scale, zero = dynamic_quantize(b, x)
    return matmul_integer_to_float(b, x, y, scale, y_scale, zero, *rest)
