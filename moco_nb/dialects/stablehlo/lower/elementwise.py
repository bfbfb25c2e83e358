"""Ops that work on each element by itself."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from itertools import dropwhile
from typing import Any

from moco_nb.canonical import Builder, require
from moco_nb.canonical.lowerings import complex as numbers
from moco_nb.canonical.lowerings.elementwise import (
    bit_width,
    bitwise_not,
    clamp,
    divide,
    is_between,
    round_half_away,
)
from moco_nb.canonical.lowerings.fourier import multiply
from moco_nb.canonical.lowerings.operands import Types
from moco_nb.dialects.stablehlo.dialect import stablehlo
from moco_nb.dialects.stablehlo.lower.operands import result_dtype
from moco_nb.errors import Unsupported
from moco_nb.ir import Value, forwards
from moco_nb.ir.constant import unbroadcast
from moco_nb.ir.dtypes import FLOATS, SIGNED, UNSIGNED
from moco_nb.ir.lowering import Lowering, Rule

_METHODS = {
    **{name: name for name in "ceil floor log rsqrt sign sqrt tan tanh atan2".split()},  # noqa: SIM905
    "cosine": "cos", "sine": "sin", "exponential_minus_one": "expm1", "log_plus_one": "log1p",
    "logistic": "sigmoid", "round_nearest_even": "round", "power": "pow", "remainder": "trunc_mod",
}  # fmt: skip
_WITH_BOOLS = {
    "add": ("add", "logical_or"), "multiply": ("mul", "logical_and"),
    "maximum": ("maximum", "logical_or"), "minimum": ("minimum", "logical_and"),
    "and": ("bitwise_and", "logical_and"), "or": ("bitwise_or", "logical_or"),
    "xor": ("bitwise_xor", "logical_xor"), "subtract": ("sub", "logical_xor"),
}  # fmt: skip
"""The builder's method for numbers, and that for bools."""
_COMPARISONS = {
    "EQ": "equal", "NE": "not_equal", "GE": "greater_equal", "GT": "greater", "LE": "less_equal",
    "LT": "less",
}  # fmt: skip
_FUNCTIONS = "erf", "erfc", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"
_FLOAT_FORMATS = {(5, 10): "float16", (8, 7): "bfloat16", (8, 23): "float32", (11, 52): "float64"}
"""By the bits of the exponent and of the mantissa."""


def elementwise(*names: str) -> Callable[[Rule], Rule]:
    """Registers a lowering whose operands broadcast.

    StableHLO broadcasts every constant to the whole shape. Kernels and passes want it small again.
    """

    def register(function: Rule) -> Rule:
        inner = Lowering(function)

        @forwards(function)
        @wraps(function)
        def lower(b: Builder, *inputs: Value, **attrs: Any) -> Value:
            y: Value = function(b, *[_compact(b, x) for x in inputs], **inner.arguments(attrs))
            whole = max(inputs, key=lambda x: (x.rank, not x.const))
            is_smaller = whole.const and y.shape != whole.shape
            return b.broadcast_to(y, whole.static_shape) if is_smaller else y

        stablehlo.op(*names)(lower)
        return function

    return register


def _compact(b: Builder, x: Value) -> Value:
    if not x.const or x.const.steps or (array := unbroadcast(x.array)).shape == x.shape:
        return x
    return b.const(array.reshape([*dropwhile(lambda size: size == 1, array.shape)]))


elementwise("round_nearest_afz")(round_half_away)
elementwise("cbrt")(lambda b, x: b.sign(x) * abs(x) ** (1 / 3))
elementwise("is_finite")(lambda b, x: b.logical_not(b.logical_or(b.is_nan(x), b.is_inf(x))))
elementwise("not")(lambda b, x: b.logical_not(x) if x.dtype == "bool" else bitwise_not(b, x))
elementwise("clamp")(lambda b, low, x, high: clamp(b, x, low, high))
stablehlo.op("bitcast_convert")(
    lambda b, x, *, output_types: b.bitcast(x, result_dtype(output_types))
)
elementwise("real")(lambda b, z: numbers.parts(b, z)[0])
elementwise("imag")(lambda b, z: numbers.parts(b, z)[1])
elementwise("complex")(numbers.joined)


def _is_complex(x: Value) -> bool:
    return x.dtype in numbers.PART


elementwise("abs")(lambda b, x: numbers.magnitude(b, x) if _is_complex(x) else abs(x))
elementwise("exponential")(lambda b, x: numbers.exponential(b, x) if _is_complex(x) else b.exp(x))
elementwise("divide")(lambda b, x, y: (numbers.quotient if _is_complex(x) else divide)(b, x, y))
elementwise("negate")(lambda b, x: numbers.by_parts(b, b.neg, [x]))
elementwise("select")(lambda b, test, x, y: numbers.by_parts(b, b.where, [test, x, y]))


@elementwise(*_METHODS, *[f"chlo.{name}" for name in _FUNCTIONS])
def function(b: Builder, *operands: Value, op_name: str) -> Any:
    """CHLO's ops are the functions that StableHLO lacks, and would otherwise approximate."""
    require(len(operands) == 1 + (op_name in ("atan2", "power", "remainder")), "it lacks an input")
    return getattr(b, _METHODS.get(op_name, op_name.removeprefix("chlo.")))(*operands)


@elementwise(*_WITH_BOOLS)
def binary(b: Builder, x: Value, y: Value, *, op_name: str) -> Any:
    method = getattr(b, _WITH_BOOLS[op_name][x.dtype == "bool"])
    if _is_complex(x) and op_name == "multiply":
        return numbers.joined(b, *multiply(numbers.parts(b, x), numbers.parts(b, y)))
    return numbers.by_parts(b, method, [x, y]) if op_name in ("add", "subtract") else method(x, y)


@elementwise("compare")
def compare(b: Builder, x: Value, y: Value, *, comparison_direction: str) -> Any:
    """TFLite's schema spells a direction with a prefix."""
    direction = comparison_direction.rpartition("_")[2]
    require(direction in _COMPARISONS, "{} is not a comparison", comparison_direction)
    if x.dtype == "bool" and direction not in ("EQ", "NE"):
        x, y = b.cast(x, "int32"), b.cast(y, "int32")
    return getattr(b, _COMPARISONS[direction])(x, y)


@elementwise("convert")
def convert(b: Builder, x: Value, *, output_types: Types) -> Value:
    if (dtype := result_dtype(output_types)) in numbers.PART:
        return numbers.joined(b, *[b.cast(y, numbers.PART[dtype]) for y in numbers.parts(b, x)])
    return b.cast_weights(numbers.parts(b, x)[0] if _is_complex(x) else x, dtype)


@elementwise("shift_left", "shift_right_logical", "shift_right_arithmetic")
def shift(b: Builder, x: Value, bits: Value, *, op_name: str) -> Value:
    """A shift by the whole width or more leaves only the bits that are shifted in."""
    last, kind = bit_width(x) - 1, x.dtype.removeprefix("u")
    is_partial = is_between(b, bits, 0, last)
    amount = b.where(is_partial, bits, last)
    if op_name == "shift_left":
        return b.where(is_partial, b.shift_left(x, amount), 0)
    is_logical = op_name.endswith("logical")
    if x.dtype not in (UNSIGNED if is_logical else SIGNED):
        x, amount = (b.cast(each, "u" * is_logical + kind) for each in (x, amount))
    y = b.cast(b.shift_right(x, amount), bits.dtype)
    return b.where(is_partial, y, 0) if is_logical else y


@elementwise("reduce_precision")
def reduce_precision(b: Builder, x: Value, *, exponent_bits: int, mantissa_bits: int) -> Value:
    if (dtype := _FLOAT_FORMATS.get((exponent_bits, mantissa_bits))) not in FLOATS:
        raise Unsupported(f"no dtype has {exponent_bits} and {mantissa_bits} bits")
    return b.cast(b.cast(x, str(dtype)), x.dtype)
