"""Arithmetic, comparison and logic, with numpy's broadcasting."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from moco_nb.canonical.registry import common_dtype, define, same_shape
from moco_nb.ir import Array, AxisMap, Dim, Op, Shape, Value, dims
from moco_nb.ir.dtypes import FLOATS, INTEGERS, UNSIGNED, numpy_dtype
from moco_nb.ir.emitter import Emitter, Operand
from moco_nb.ir.inference import elements_of
from moco_nb.ir.op import Family, Rule

if TYPE_CHECKING:
    from moco_nb.canonical import Builder

EACH_ELEMENT = AxisMap(data=None)


def _broadcast_shape(*operands: Value, **_: Any) -> Shape:
    return dims.broadcast(*[operand.shape for operand in operands])


def elementwise(
    name: str,
    evaluate: Rule | None,
    decompose: Rule | None = None,
    family: Family = "math",
    **rules: Any,
) -> Op:
    rules = {"shape": _broadcast_shape, "dtype": common_dtype, "axis_map": EACH_ELEMENT} | rules
    return define(name, family, evaluate=evaluate, decompose=decompose, **rules)


def _on_dims(function: Callable[..., Dim | None]) -> Rule:
    """A symbolic rule from a function of single dims."""

    def apply(*operands: Dim | None) -> Dim | None:
        return None if None in operands else function(*operands)

    def symbolic(*values: Value) -> Any:
        if all(value.const or value.elements is not None for value in values):
            return np.frompyfunc(apply, len(values), 1)(*map(elements_of, values))
        return None

    return symbolic


def _is_less(a: Dim, b: Dim) -> bool | None:
    return True if dims.is_nonnegative(b - a - 1) else False if dims.is_nonnegative(a - b) else None


def _is_at_most(a: Dim, b: Dim) -> bool | None:
    return _is_less(a, b + 1)


def _is_equal(a: Dim, b: Dim) -> bool | None:
    return True if a == b else False if _is_less(a, b) or _is_less(b, a) else None


def _is_unequal(a: Dim, b: Dim) -> bool | None:
    return None if (equal := _is_equal(a, b)) is None else not equal


def _quotient(a: Dim, b: Dim) -> Dim | None:
    return a // b if dims.is_nonnegative(a) and isinstance(b, int) and b > 0 else None


def _larger(a: Dim, b: Dim) -> Dim | None:
    return a if _is_at_most(b, a) else b if _is_at_most(a, b) else None


def _smaller(a: Dim, b: Dim) -> Dim | None:
    return a if _is_at_most(a, b) else b if _is_at_most(b, a) else None


def _comparison(name: str, evaluate: Rule, on_dims: Rule, decompose: Rule | None = None) -> Op:
    def dtype(x: Value, y: Value) -> str:
        common_dtype(x, y)
        return "bool"

    return elementwise(name, evaluate, decompose, dtype=dtype, symbolic=_on_dims(on_dims))


def _floor_div(x: Array, y: Array) -> Any:
    return x // y if x.dtype.kind in "iu" else np.floor(x / y)


def _trunc_div(x: Array, y: Array) -> Any:
    return (x - np.fmod(x, y)) // y if x.dtype.kind in "iu" else np.trunc(x / y)


def _decompose_trunc_div(b: Builder, x: Value, y: Value) -> Value:
    if x.dtype in FLOATS:
        quotient = x / y
        return b.where(b.less(quotient, 0), b.ceil(quotient), b.floor(quotient))
    return b.floor_div(x - b.trunc_mod(x, y), y)


def _decompose_trunc_mod(b: Builder, x: Value, y: Value) -> Value:
    magnitude = b.floor_mod(b.abs(x), b.abs(y))
    return b.where(b.less(x, 0), -magnitude, magnitude)


def _decompose_floor_div(b: Builder, x: Value, y: Value) -> Value:
    if x.dtype in FLOATS:
        return b.floor(x / y)
    return b.trunc_div(x - b.floor_mod(x, y), y)


def _decompose_floor_mod(b: Builder, x: Value, y: Value) -> Value:
    rest = b.trunc_mod(x, y)
    wraps = b.logical_and(b.not_equal(rest, 0), b.logical_xor(b.less(rest, 0), b.less(y, 0)))
    return b.where(wraps, rest + y, rest)


def _symbolic_where(condition: Value, x: Value, y: Value) -> Any:
    def choose(flag: Any, a: Any, b: Any) -> Any:
        return None if flag is None else a if flag else b

    return np.frompyfunc(choose, 3, 1)(*map(elements_of, (condition, x, y)))


def _symbolic_cast(x: Value, *, dtype: str) -> Array | None:
    return x.elements if dtype in INTEGERS else None


def _bitcast_shape(x: Value, *, dtype: str) -> Shape:
    before, after = numpy_dtype(x.dtype).itemsize, numpy_dtype(dtype).itemsize
    if before > after:
        return (*x.shape, before // after)
    return x.shape if before == after else x.shape[:-1]


def _bitcast(x: Array, *, dtype: str) -> Array:
    shape = _bitcast_shape(Value.constant(x), dtype=dtype)
    return np.ascontiguousarray(x).view(numpy_dtype(dtype)).reshape(shape)  # type: ignore[arg-type]


Add = elementwise("Add", np.add, symbolic=_on_dims(operator.add))
Sub = elementwise("Sub", np.subtract, symbolic=_on_dims(operator.sub))
Mul = elementwise("Mul", np.multiply, symbolic=_on_dims(operator.mul))
Div = elementwise("Div", np.true_divide)
"""For floats. Integers use FloorDiv or TruncDiv."""
# The floor and truncating forms decompose into each other: a target has one form of each.
FloorDiv = elementwise("FloorDiv", _floor_div, _decompose_floor_div, symbolic=_on_dims(_quotient))
TruncDiv = elementwise("TruncDiv", _trunc_div, _decompose_trunc_div, symbolic=_on_dims(_quotient))
FloorMod = elementwise("FloorMod", np.mod, _decompose_floor_mod)
TruncMod = elementwise("TruncMod", np.fmod, _decompose_trunc_mod)
Pow = elementwise("Pow", np.power)
Maximum = elementwise("Maximum", np.maximum, symbolic=_on_dims(_larger))
Minimum = elementwise("Minimum", np.minimum, symbolic=_on_dims(_smaller))
SquaredDifference = elementwise(
    "SquaredDifference", lambda x, y: np.square(x - y), lambda b, x, y: b.square(b.sub(x, y))
)
Square = elementwise("Square", np.square, lambda b, x: b.mul(x, x))
Abs = elementwise("Abs", np.abs, lambda b, x: x if x.dtype in UNSIGNED else b.maximum(x, b.neg(x)))
Neg = elementwise("Neg", np.negative, lambda b, x: b.sub(0, x), symbolic=_on_dims(operator.neg))
Sign = elementwise("Sign", np.sign)
Floor = elementwise("Floor", np.floor)
Ceil = elementwise("Ceil", np.ceil, lambda b, x: b.neg(b.floor(b.neg(x))))
Round = elementwise("Round", np.rint)
"""Halves go to the even neighbour."""

Equal = _comparison("Equal", np.equal, _is_equal)
NotEqual = _comparison(
    "NotEqual", np.not_equal, _is_unequal, lambda b, x, y: b.logical_not(b.equal(x, y))
)
Less = _comparison("Less", np.less, _is_less)
LessEqual = _comparison("LessEqual", np.less_equal, _is_at_most)
Greater = _comparison("Greater", np.greater, lambda a, b: _is_less(b, a))
GreaterEqual = _comparison("GreaterEqual", np.greater_equal, lambda a, b: _is_at_most(b, a))
And = elementwise("And", np.logical_and)
Or = elementwise("Or", np.logical_or)
Not = elementwise("Not", np.logical_not)
Xor = elementwise(
    "Xor",
    np.logical_xor,
    lambda b, x, y: b.logical_and(b.logical_or(x, y), b.logical_not(b.logical_and(x, y))),
)
BitwiseAnd = elementwise("BitwiseAnd", np.bitwise_and)
BitwiseOr = elementwise("BitwiseOr", np.bitwise_or)
BitwiseXor = elementwise("BitwiseXor", np.bitwise_xor)
ShiftLeft = elementwise("ShiftLeft", np.left_shift)
ShiftRight = elementwise("ShiftRight", np.right_shift)
Where = elementwise(
    "Where", np.where, dtype=lambda _, x, y: common_dtype(x, y), symbolic=_symbolic_where
)
Cast = elementwise(
    "Cast",
    lambda x, dtype: x.astype(numpy_dtype(dtype)),
    shape=same_shape,
    dtype=lambda x, dtype: dtype,
    symbolic=_symbolic_cast,
)
"""Floats go to integers by truncation."""
Bitcast = define(
    "Bitcast", "math", shape=_bitcast_shape, dtype=lambda x, dtype: dtype, evaluate=_bitcast
)
"""A change of width adds or removes a last axis."""


class _Method(Protocol):
    def __get__(self, builder: Any, owner: Any = None) -> Callable[..., Value]: ...


def method(op: Op, **defaults: Any) -> _Method:
    """The builder method of an elementwise op. Numbers take the dtype of the values beside them."""

    def emit(b: Elementwise, *operands: Operand, **attrs: Any) -> Value:
        return b.emit(op, b.alike(*operands), defaults | attrs)[0]

    return emit  # type: ignore[return-value,unused-ignore]


class Elementwise(Emitter):
    def alike(self, *operands: Operand) -> list[Value]:
        """The operands as values; data takes the dtype of the first that is a value already."""
        dtype = next((x.type.dtype for x in operands if isinstance(x, Value)), None)
        return [self.const(x, dtype) for x in operands]

    add = method(Add)
    sub = method(Sub)
    mul = method(Mul)
    div = method(Div)
    floor_div = method(FloorDiv)
    trunc_div = method(TruncDiv)
    floor_mod = method(FloorMod)
    trunc_mod = method(TruncMod)
    pow = method(Pow)
    maximum = method(Maximum)
    minimum = method(Minimum)
    squared_difference = method(SquaredDifference)
    square = method(Square)
    abs = method(Abs)
    neg = method(Neg)
    sign = method(Sign)
    floor = method(Floor)
    ceil = method(Ceil)
    round = method(Round)
    equal = method(Equal)
    not_equal = method(NotEqual)
    less = method(Less)
    less_equal = method(LessEqual)
    greater = method(Greater)
    greater_equal = method(GreaterEqual)
    logical_and = method(And)
    logical_or = method(Or)
    logical_not = method(Not)
    logical_xor = method(Xor)
    bitwise_and = method(BitwiseAnd)
    bitwise_or = method(BitwiseOr)
    bitwise_xor = method(BitwiseXor)
    shift_left = method(ShiftLeft)
    shift_right = method(ShiftRight)

    def where(self, condition: Operand, x: Operand, y: Operand) -> Value:
        return self.apply(Where, self.const(condition, "bool"), *self.alike(x, y))

    def cast(self, x: Operand, dtype: str) -> Value:
        x = self.const(x, dtype)
        return x if x.type.dtype == dtype else self.apply(Cast, x, dtype=dtype)

    def bitcast(self, x: Value, dtype: str) -> Value:
        return x if x.dtype == dtype else self.apply(Bitcast, x, dtype=dtype)
