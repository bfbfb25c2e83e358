"""Arithmetic, comparison, logic and casts."""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np

from moco_nb.canonical import CANONICAL, Builder, ops
from moco_nb.canonical.lowerings.operands import widened
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.dialects.onnx.lower.operands import dtype_of, one_of
from moco_nb.errors import Unsupported
from moco_nb.ir import Value
from moco_nb.ir.dtypes import FLOATS, INTEGERS, SIGNED, numpy_dtype, value_range

_UNARY = {
    name: CANONICAL[name]
    for name in (
        "Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Exp",
        "Expm1", "Floor", "Log", "Log1p", "Neg", "Not", "Relu", "Round", "Sigmoid", "Sign", "Sin",
        "Sinh", "Softplus", "Sqrt", "Tan", "Tanh", "HardSwish",
    )
} | {"IsNaN": ops.IsNan}  # fmt: skip
_BINARY = {
    name: CANONICAL[name]
    for name in (
        "Add", "And", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Equal", "Greater", "Less", "Mul",
        "Or", "Sub", "Xor",
    )
} | {"GreaterOrEqual": ops.GreaterEqual, "LessOrEqual": ops.LessEqual}  # fmt: skip
_LARGEST = {
    "float8_e4m3fn": 448, "float8_e4m3fnuz": 240, "float8_e5m2": 57344, "float8_e5m2fnuz": 57344,
    "float6_e2m3fn": 7.5, "float6_e3m2fn": 28, "float4_e2m1fn": 6,
}  # fmt: skip


@onnx.op(*_UNARY)
def unary(b: Builder, x: Value, *, op_name: str) -> Value:
    return b.apply(_UNARY[op_name], x)


def _aligned(b: Builder, x: Value, y: Value, axis: int | None) -> Value:
    """Before opset 7, `axis` said where the second operand's axes start."""
    if axis is None:
        return y
    return b.unsqueeze(y, range(y.rank, x.rank - axis % x.rank))


@onnx.op(*_BINARY)
def binary(b: Builder, x: Value, y: Value, *, op_name: str, axis: int | None = None) -> Value:
    return b.apply(_BINARY[op_name], x, _aligned(b, x, y, axis))


@onnx.op("Div")
def div(b: Builder, x: Value, y: Value, *, axis: int | None = None) -> Value:
    return (b.trunc_div if x.dtype in INTEGERS else b.div)(x, _aligned(b, x, y, axis))


@onnx.op("Mod")
def mod(b: Builder, x: Value, y: Value, *, fmod: int = 0) -> Value:
    return b.trunc_mod(x, y) if fmod else b.floor_mod(x, y)


@onnx.op("Pow")
def power(b: Builder, x: Value, y: Value, *, axis: int | None = None) -> Value:
    y = _aligned(b, x, y, axis)
    if x.dtype in FLOATS:
        # A 16-bit float would round most exponents of another dtype.
        is_exact = y.dtype == x.dtype or (y.const and (b.cast(y, x.dtype).array == y.array).all())
        base = x if is_exact else widened(b, x)
        return b.cast(b.pow(base, b.cast(y, base.dtype)), x.dtype)
    if y.dtype in FLOATS and not (y.const and (y.array % 1 == 0).all()):
        return b.cast(b.pow(b.cast(x, "float64"), b.cast(y, "float64")), x.dtype)
    y = b.cast(y, x.dtype)
    if y.const and (y.array >= 0).all():
        return b.pow(x, y)
    vanishes = b.logical_and(b.less(y, 0), b.not_equal(b.abs(x), 1))
    return b.where(vanishes, 0, b.pow(x, b.abs(y)))


@onnx.op("Erf")
def erf(b: Builder, x: Value) -> Value:
    return b.erf(x) if x.dtype in FLOATS else b.cast(b.erf(b.cast(x, "float32")), x.dtype)


@onnx.op("Reciprocal")
def reciprocal(b: Builder, x: Value) -> Value:
    return 1 / x


@onnx.op("Sum", "Max", "Min")
def variadic(b: Builder, *operands: Value, op_name: str) -> Value:
    return reduce({"Sum": b.add, "Max": b.maximum, "Min": b.minimum}[op_name], operands)


@onnx.op("Mean")
def mean(b: Builder, *operands: Value) -> Value:
    return reduce(b.add, operands) / len(operands)


@onnx.op("Where")
def where(b: Builder, condition: Value, x: Value, y: Value) -> Value:
    return b.where(condition, x, y)


@onnx.op("IsInf")
def is_inf(b: Builder, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    if detect_negative and detect_positive:
        return b.is_inf(x)
    if detect_negative or detect_positive:
        return b.equal(x, np.inf if detect_positive else -np.inf)
    return b.fill(b.shape(x), False, "bool")


def inverted(b: Builder, x: Value) -> Value:
    """Every bit flipped, which reverses the order of integers without overflow."""
    return (-1 if x.dtype in SIGNED else value_range(x.dtype)[1]) - x


onnx.op("BitwiseNot")(inverted)


@onnx.op("BitShift")
def bit_shift(b: Builder, x: Value, y: Value, *, direction: str) -> Value:
    one_of("direction", direction, "LEFT", "RIGHT")
    shift = b.shift_left if direction == "LEFT" else b.shift_right
    last = 8 * numpy_dtype(x.dtype).itemsize - 1
    fits = b.equal(y, b.maximum(b.minimum(y, last), 0))
    if fits.const and fits.array.all():
        return shift(x, y)
    shifted = shift(x, b.where(fits, y, last))
    return shifted if direction == "RIGHT" and x.dtype in SIGNED else b.where(fits, shifted, 0)


def converted(b: Builder, x: Value, dtype: str, saturate: int = 1) -> Value:
    if x.type.dtype == dtype:
        return x
    if "string" in (x.dtype, dtype):
        raise Unsupported("strings cannot be cast")
    if dtype.startswith("float") and dtype not in FLOATS:
        if not saturate or dtype not in _LARGEST:
            raise Unsupported(f"this rounding to {dtype} has no equivalent")
        largest = _LARGEST[dtype]
        x = b.clip(b.cast(x, "float32"), -largest, largest)
    return b.cast(x, dtype)


@onnx.op("Cast")
def cast(b: Builder, x: Value, *, to: int, saturate: int = 1) -> Value:
    return converted(b, x, dtype_of(to), saturate)


@onnx.op("CastLike")
def cast_like(b: Builder, x: Value, like: Value, *, saturate: int = 1) -> Value:
    return converted(b, x, like.dtype, saturate)


@onnx.op("BitCast")
def bit_cast(b: Builder, x: Value, *, to: int) -> Value:
    return b.bitcast(x, dtype_of(to))


@onnx.op("Dropout")
def dropout(
    b: Builder, x: Value, ratio: Value | None = None, training_mode: Value | None = None
) -> Any:
    drops_none = ratio and ratio.const and not ratio.item
    if training_mode and not drops_none and training_mode.item:
        raise Unsupported("in training mode it drops elements at random")
    return x, b.fill(b.shape(x), True, "bool")
