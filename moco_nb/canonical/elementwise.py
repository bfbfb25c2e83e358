"""Arithmetic, comparison and logic, with numpy's broadcasting."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from functools import partial, wraps
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from moco_nb.canonical.registry import declare, define, require
from moco_nb.errors import InvalidCall, suggestion
from moco_nb.ir import Array, AxisMap, Dim, Op, Shape, Value, dims
from moco_nb.ir.declaration import Trait
from moco_nb.ir.dtypes import FLOATS, INTEGERS, UNSIGNED, numpy_dtype
from moco_nb.ir.emitter import Emitter, Operand
from moco_nb.ir.inference import elements_of
from moco_nb.ir.lowering import Rule

if TYPE_CHECKING:
    from moco_nb.canonical import Builder

Flags = Annotated[Array, "bool"]
_MONOTONIC, _COMMUTATIVE = {Trait.MONOTONIC}, {Trait.COMMUTATIVE}


def _broadcast_shape(*operands: Value, **_: Any) -> Shape:
    return dims.broadcast(*[operand.shape for operand in operands])


def elementwise(
    signature: str,
    description: str,
    evaluate: Rule | None = None,
    decompose: Rule | None = None,
    *,
    traits: Iterable[Trait] = (),
    on_dims: Callable[..., Dim | None] | None = None,
    **rules: Any,
) -> Op:
    """Defines an elementwise op. `on_dims` computes it on sizes that may be dynamic."""
    how: dict[str, Any] = {"family": "math", "dtypes": "number", "shape": _broadcast_shape}
    how |= {"traits": {Trait.ELEMENTWISE, *traits}, "axis_map": AxisMap(data=None)}
    how |= {"symbolic": on_dims and _on_dims(on_dims)} | rules
    return define(signature, description, evaluate=evaluate, decompose=decompose, **how)


def _on_dims(function: Callable[..., Dim | None]) -> Rule:
    """Makes a `symbolic` rule from a function of single dims."""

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


def _comparison(name: str, sign: str, evaluate: Rule, on_dims: Rule, **rules: Any) -> Op:
    traits = Trait.COMPARISON, Trait.COMMUTATIVE if sign in ("==", "!=") else Trait.ORDERING
    rules |= {"dtypes": "any", "dtype": "bool", "on_dims": on_dims}
    return elementwise(f"{name}(x, y)", f"x {sign} y.", evaluate, traits=traits, **rules)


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


def _decompose_unequal(b: Builder, x: Value, y: Value) -> Value:
    return b.logical_not(b.equal(x, y))


def _decompose_xor(b: Builder, x: Value, y: Value) -> Value:
    return b.logical_and(b.logical_or(x, y), b.logical_not(b.logical_and(x, y)))


def _decompose_abs(b: Builder, x: Value) -> Value:
    return x if x.dtype in UNSIGNED else b.maximum(x, -x)


@declare(elementwise, traits=_COMMUTATIVE, decompose=lambda b, x, y: b.square(x - y))
def SquaredDifference(x: Array, y: Array) -> Any:
    """(x - y) ** 2."""
    return np.square(x - y)


def _symbolic_where(condition: Value, x: Value, y: Value) -> Any:
    def choose(flag: Any, a: Any, b: Any) -> Any:
        return None if flag is None else a if flag else b

    return np.frompyfunc(choose, 3, 1)(*map(elements_of, (condition, x, y)))


@declare(elementwise, dtypes="any", traits={Trait.MERGES}, symbolic=_symbolic_where)
def Where(condition: Flags, x: Array, y: Array) -> Array:
    """x where the condition is true, and y elsewhere."""
    return np.where(condition, x, y)


def _symbolic_cast(x: Value, *, dtype: str) -> Array | None:
    return x.elements if dtype in INTEGERS else None


@declare(elementwise, dtypes="any", traits=_MONOTONIC, symbolic=_symbolic_cast)
def Cast(x: Array, *, dtype: str) -> Array:
    """The same numbers in another dtype. Floats go to integers by truncation."""
    return x.astype(numpy_dtype(dtype))


def _bitcast_shape(x: Value, *, dtype: str) -> Shape:
    before, after = numpy_dtype(x.dtype).itemsize, numpy_dtype(dtype).itemsize
    if before > after:
        return (*x.shape, before // after)
    if before < after:
        require(x.rank, "a scalar cannot become a wider dtype")
        dims.unify(x.shape[-1], after // before)
    return x.shape if before == after else x.shape[:-1]


@declare(family="math", shape=_bitcast_shape)
def Bitcast(x: Array, *, dtype: str) -> Array:
    """The same bytes as another dtype. A change of width adds or removes a last axis."""
    shape: Any = _bitcast_shape(Value.constant(x), dtype=dtype)
    return np.ascontiguousarray(x).view(numpy_dtype(dtype)).reshape(shape)


_monotonic = partial(elementwise, traits=_MONOTONIC)
_symmetric = partial(elementwise, dtypes="ordered", traits=_MONOTONIC | _COMMUTATIVE)
_division = partial(elementwise, dtypes="real", traits={Trait.WHOLE_DIVISION})
_rounding = partial(elementwise, dtypes="real", traits={Trait.MONOTONIC, Trait.ROUNDING})
_extreme = partial(_symmetric, traits={Trait.ORDERING, Trait.MONOTONIC, Trait.COMMUTATIVE})
_logic = partial(elementwise, dtypes="bool", traits=_COMMUTATIVE)
_bitwise = partial(elementwise, dtypes="bits", traits=_COMMUTATIVE)

Add = _symmetric("Add(x, y)", "x + y; it joins text.", np.add, dtypes="any", on_dims=operator.add)
Sub = _monotonic("Sub(x, y)", "x - y.", np.subtract, on_dims=operator.sub)
Mul = _symmetric("Mul(x, y)", "x * y.", np.multiply, on_dims=operator.mul)
Div = _monotonic("Div(x, y)", "x / y. For integers, see TruncDiv.", np.divide, dtypes="float")
# The floor and truncating forms decompose into each other: a target has one form of each.
FloorDiv = _division(
    "FloorDiv(x, y)", "x / y, rounded down.", _floor_div, _decompose_floor_div, on_dims=_quotient
)
TruncDiv = _division(
    "TruncDiv(x, y)", "x / y, rounded to zero.", _trunc_div, _decompose_trunc_div, on_dims=_quotient
)
FloorMod = _division("FloorMod(x, y)", "x mod y, with y's sign.", np.mod, _decompose_floor_mod)
TruncMod = _division("TruncMod(x, y)", "x mod y, with x's sign.", np.fmod, _decompose_trunc_mod)
Pow = _monotonic("Pow(x, y)", "x ** y.", np.power)
Maximum = _extreme("Maximum(x, y)", "The larger of the two.", np.maximum, on_dims=_larger)
Minimum = _extreme("Minimum(x, y)", "The smaller of the two.", np.minimum, on_dims=_smaller)
Square = _monotonic("Square(x)", "x * x.", np.square, lambda b, x: x * x)
Abs = _monotonic("Abs(x)", "The absolute value.", np.abs, _decompose_abs)
Neg = _monotonic("Neg(x)", "-x.", np.negative, lambda b, x: 0 - x, on_dims=operator.neg)
Sign = elementwise("Sign(x)", "-1, 0 or 1, as x is negative, zero or positive.", np.sign)
Floor = _rounding("Floor(x)", "Rounds down.", np.floor)
Ceil = _rounding("Ceil(x)", "Rounds up.", np.ceil, lambda b, x: -b.floor(-x))
Round = _rounding("Round(x)", "Rounds to the nearest, and ties to even.", np.rint, dtypes="number")

Equal = _comparison("Equal", "==", np.equal, _is_equal)
NotEqual = _comparison("NotEqual", "!=", np.not_equal, _is_unequal, decompose=_decompose_unequal)
Less = _comparison("Less", "<", np.less, _is_less)
LessEqual = _comparison("LessEqual", "<=", np.less_equal, _is_at_most)
Greater = _comparison("Greater", ">", np.greater, lambda a, b: _is_less(b, a))
GreaterEqual = _comparison("GreaterEqual", ">=", np.greater_equal, lambda a, b: _is_at_most(b, a))
And = _logic("And(x, y)", "True where both are.", np.logical_and)
Or = _logic("Or(x, y)", "True where either is.", np.logical_or)
Xor = _logic("Xor(x, y)", "True where just one is.", np.logical_xor, _decompose_xor)
Not = _logic("Not(x)", "True where x is false.", np.logical_not, traits=())
BitwiseAnd = _bitwise("BitwiseAnd(x, y)", "The bits that both have.", np.bitwise_and)
BitwiseOr = _bitwise("BitwiseOr(x, y)", "The bits that either has.", np.bitwise_or)
BitwiseXor = _bitwise("BitwiseXor(x, y)", "The bits that just one has.", np.bitwise_xor)
ShiftLeft = elementwise("ShiftLeft(x, y)", "x << y.", np.left_shift, dtypes="integer")
ShiftRight = elementwise("ShiftRight(x, y)", "x >> y.", np.right_shift, dtypes="integer")


def method(op: Op, **defaults: Any) -> Callable[..., Value]:
    """The builder method of an elementwise op. Numbers take the dtype of the values beside them."""

    def emit(b: Elementwise, *operands: Operand, **attrs: Any) -> Value:
        return b.emit(op, b.alike(*operands), defaults | attrs)[0]

    assert op.declaration
    names = [operand.name for operand in op.declaration.operands]
    keywords = [f"{k}={defaults[k]!r}" if k in defaults else k for k in op.declaration.attributes]
    listed = ", ".join(["self", *names, "/", *["*"] * bool(keywords), *keywords])
    # `help` and completion show this signature, while a wrong call gets the op's own message.
    vars(emit)["__text_signature__"], emit.__doc__ = f"({listed})", op.description
    return emit


def _explaining(method: Rule) -> Rule:
    """Wraps a method, so that it raises InvalidCall for arguments that do not fit its signature."""

    @wraps(method)
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return method(*arguments, **keywords)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:
                raise  # The method was entered, so its arguments did fit.
            known = [name for name in method.__annotations__ if name != "return"]
            nearest = "".join(suggestion(name, known) for name in keywords if name not in known)
            raise InvalidCall(f"{error}. It takes {', '.join(known)}.{nearest}") from None

    return call


class Methods(Emitter):
    """A group of the builder's methods. Each is given its name, and explains a wrong call."""

    def __init_subclass__(cls) -> None:
        for name in [name for name in vars(cls) if not name.startswith("_")]:
            member = vars(cls)[name]
            member.__name__, member.__qualname__ = name, f"Builder.{name}"
            if member.__code__.co_argcount > 1:  # Bare `*operands` are checked by their op.
                setattr(cls, name, _explaining(member))


class Elementwise(Methods):
    """The builder's methods for arithmetic, comparison and logic."""

    def alike(self, *operands: Operand) -> list[Value]:
        """The operands as values; data takes the dtype of the first that is a value already."""
        values = [x for x in operands if isinstance(x, Value)]
        if len(values) == len(operands):
            return values
        return [self.const(x, values[0].type.dtype if values else None) for x in operands]

    add = method(Add)
    sub = method(Sub)
    mul = method(Mul)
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

    def div(self, x: Operand, y: Operand, /) -> Value:
        """x / y, which for integers is rounded to zero."""
        x, y = self.alike(x, y)
        return self.emit(TruncDiv if x.type.dtype in INTEGERS else Div, (x, y))[0]

    def where(self, condition: Operand, x: Operand, y: Operand) -> Value:
        """`x` where the condition is true, and `y` elsewhere."""
        return self.apply(Where, self.const(condition, "bool"), *self.alike(x, y))

    def cast(self, x: Operand, dtype: str) -> Value:
        """The same numbers in another dtype. Floats go to integers by truncation."""
        x = self.const(x, dtype)
        return x if x.type.dtype == dtype else self.apply(Cast, x, dtype=dtype)

    def bitcast(self, x: Value, dtype: str) -> Value:
        """The same bytes as another dtype. A change of width adds or removes a last axis."""
        return x if x.dtype == dtype else self.apply(Bitcast, x, dtype=dtype)
