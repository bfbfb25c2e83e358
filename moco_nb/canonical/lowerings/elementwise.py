"""Elementwise formulas that several frameworks have."""

from __future__ import annotations

from functools import reduce

from moco_nb.canonical import Builder, require
from moco_nb.ir import Value
from moco_nb.ir.dtypes import INTEGERS, numpy_dtype
from moco_nb.ir.emitter import Operand


def add_n(b: Builder, *terms: Value) -> Value:
    """The sum of any number of tensors."""
    require(terms, "it has no inputs")
    return reduce(b.add, terms)


def divide(b: Builder, x: Value, y: Value) -> Value:
    """Divides as C does: an integer quotient is truncated."""
    return b.trunc_div(x, y) if x.dtype in INTEGERS else x / y


def clamp(b: Builder, x: Operand, low: Operand, high: Operand) -> Value:
    """As Clip, but the bounds may be computed at run time."""
    return b.minimum(b.maximum(x, low), high)


def is_between(b: Builder, x: Value, low: Operand, high: Operand) -> Value:
    """Whether each element lies between the bounds, both of which are included."""
    return b.logical_and(b.greater_equal(x, low), b.less_equal(x, high))


def softsign(b: Builder, x: Value) -> Value:
    """The activation x / (1 + |x|)."""
    return x / (abs(x) + 1)


def round_half_up(b: Builder, x: Value) -> Value:
    """Rounds to the nearest whole number, with halves going towards positive infinity."""
    return b.floor(x + 0.5)


def round_half_away(b: Builder, x: Value) -> Value:
    """C's `round`. Adding a half first would be wrong just below a half and above 2 ** 23."""
    size = abs(x)
    whole = b.floor(size)
    return b.sign(x) * b.where(b.less(size - whole, 0.5), whole, whole + 1)


def bit_width(x: Value) -> int:
    """The number of bits in each element."""
    return 8 * numpy_dtype(x.dtype).itemsize


def shift_amount(b: Builder, amount: Value) -> Value:
    """Clamps a bit shift's amount to what the dtype allows, as TensorFlow's kernels do."""
    return clamp(b, amount, 0, bit_width(amount) - 1)


def select_rows(b: Builder, condition: Value, x: Value, y: Value) -> Value:
    """As Where, except that a vector of conditions chooses whole rows."""
    if condition.rank == 1:
        condition = b.along(condition, 0, max((y if x.type.shape is None else x).rank, 1))
    return b.where(condition, x, y)
