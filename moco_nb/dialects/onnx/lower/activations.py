"""Activation functions."""

from __future__ import annotations

import math

from moco_nb.canonical import Builder
from moco_nb.canonical.lowerings.elementwise import softsign
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.dialects.onnx.lower.operands import one_of, operand, unless_empty
from moco_nb.ir import Rule, Value
from moco_nb.ir.dtypes import FLOATS, float_limits

onnx.op("Softsign")(softsign)


@onnx.op("Clip")
def clip(
    b: Builder,
    x: Value,
    low: Value | None = None,
    high: Value | None = None,
    *,
    min: float | None = None,
    max: float | None = None,
) -> Value:
    low = unless_empty(operand(b, low, min, x.dtype))
    high = unless_empty(operand(b, high, max, x.dtype))
    if x.dtype in FLOATS and all(bound.const for bound in (low, high) if bound):
        # An absent bound still makes an infinity finite. The passes drop it where none can come.
        largest = float_limits(x.dtype).largest if x.dtype == "float32" else math.inf
        least, most = float(low.item) if low else -largest, float(high.item) if high else largest
        if least <= most:
            return b.clip(x, least, most)
    x = b.maximum(x, b.scalar(low)) if low else x
    return b.minimum(x, b.scalar(high)) if high else x


@onnx.op("LeakyRelu")
def leaky_relu(b: Builder, x: Value, *, alpha: float = 0.01) -> Value:
    return b.leaky_relu(x, alpha)


@onnx.op("PRelu")
def prelu(b: Builder, x: Value, slope: Value, *, opset: int = 7) -> Value:
    if opset < 7 and slope.rank == 1 and x.rank > 1:
        slope = b.along(slope, 1, x.rank)
    return b.prelu(x, slope)


@onnx.op("Elu")
def elu(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return b.elu(x, alpha=alpha)


@onnx.op("Selu")
def selu(b: Builder, x: Value, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Value:
    return b.elu(x, alpha=alpha) * gamma


@onnx.op("Celu")
def celu(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    if alpha > 0:
        return b.elu(x / alpha) * alpha
    return b.relu(x) + b.minimum(b.expm1(x / alpha) * alpha, 0)


@onnx.op("ThresholdedRelu")
def thresholded_relu(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return b.where(b.greater(x, alpha), x, 0)


@onnx.op("HardSigmoid")
def hard_sigmoid(b: Builder, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return b.clip(affine(b, x, alpha=alpha, beta=beta), 0.0, 1.0)


@onnx.op("Affine")
def affine(b: Builder, x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return x * alpha + beta


@onnx.op("ScaledTanh")
def scaled_tanh(b: Builder, x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return b.tanh(x * beta) * alpha


@onnx.op("Mish")
def mish(b: Builder, x: Value) -> Value:
    return x * b.tanh(b.softplus(x))


@onnx.op("Swish")
def swish(b: Builder, x: Value, *, alpha: float = 1.0) -> Value:
    return x * b.sigmoid(x if alpha == 1 else x * alpha)


@onnx.op("Gelu", "com.microsoft.Gelu")
def gelu(b: Builder, x: Value, *, approximate: str = "none") -> Value:
    one_of("approximation", approximate, "none", "tanh")
    return b.gelu(x, approximate=approximate == "tanh")


@onnx.op("Shrink")
def shrink(b: Builder, x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    real = x if x.dtype in FLOATS else b.cast(x, "float64")
    above = b.where(b.greater(real, lambd), real - bias, 0)
    return b.cast(b.where(b.less(real, -lambd), real + bias, above), x.dtype)


_NAMED = """Affine Elu HardSigmoid HardSwish LeakyRelu Relu ScaledTanh Sigmoid Softplus Softsign
    Tanh ThresholdedRelu"""
_BY_NAME = {name.lower(): onnx[name] for name in _NAMED.split()}
"""The ops that a recurrent or fused op may name as its activation."""


def named_activation(name: str, alphas: list[float], betas: list[float]) -> Rule:
    """An activation as a function of `(builder, x)`. It pops the parameters that it needs."""
    one_of("activation", name.lower(), *_BY_NAME)
    op, supplies = _BY_NAME[name.lower()], {"alpha": alphas, "beta": betas}
    named = (op.lowering and op.lowering.keywords) or ()
    attrs = {key: supply.pop(0) for key, supply in supplies.items() if supply and key in named}
    return lambda b, x: op.lower(b, [x], attrs)
