"""float64 ops that need no arithmetic: they move, choose, compare or round their operands.

They are done in float32 where that holds the numbers, and otherwise on the bits, as int64. A
float64 has a sign bit, 11 bits of exponent and 52 of fraction.
"""

from __future__ import annotations

from functools import reduce

import numpy as np

from moco_nb.canonical import Builder, Trait, ops, ops_with
from moco_nb.ir import Node, Value
from moco_nb.passes.narrowing import computed_in_float32, is_float64
from moco_nb.rewrite import Match, Replacement
from moco_nb.rewrite.passes import decompose
from moco_nb.targets.legalizer import Rules, identity
from moco_nb.targets.tflite.arithmetic import atan2

rules = Rules()
on_bits = rules.as_pass("on_bits", "Computes these ops in float32, or on the bits as int64.")
_FLOAT64 = ("float64",)
SIGN = -(2**63)
BINADE = 2**52
"""Adding this to the bits of a normal number doubles it."""
ONE = 1023 * BINADE
INFINITY = 2047 * BINADE
NAN = INFINITY + BINADE // 2


AS_THEY_ARE = ops_with(Trait.RESHAPE) | {ops.ShapeOf}
"""TFLite's operators for these take any dtype."""
COMPARISONS, _ROUNDINGS = ops_with(Trait.COMPARISON), ops_with(Trait.ROUNDING)
_MOVES = ops_with(Trait.MOVES) - AS_THEY_ARE | ops_with(Trait.MERGES) | {ops.ScatterND, ops.Resize}
_ORDERING = ops_with(Trait.ORDERING) - COMPARISONS
_SMALLEST = {ops.Minimum, ops.ReduceMin, ops.ArgMin}
_SAME_IN_FLOAT32 = AS_THEY_ARE | COMPARISONS | _ORDERING | _ROUNDINGS
_SAME_IN_FLOAT32 |= {ops.Neg, ops.Abs, ops.Sign, ops.IsNan, ops.IsInf, ops.NonZero}
_CORRECTLY_ROUNDED = ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Sqrt, ops.Square
_FIT_FLOAT32 = {"bool", "int8", "uint8", "int16", "uint16", "float16", "bfloat16", "float32"}


def parts(b: Builder, x: Value) -> tuple[Value, Value]:
    """Splits a float64 into whether it is negative, and its magnitude.

    That is the bits of the absolute value, which are ordered as the values are. NaNs come last.
    """
    bits = b.bitcast(x, "int64")
    is_negative = b.less(bits, 0)
    return is_negative, bits - b.cast(is_negative, "int64") * SIGN


def assembled(b: Builder, is_negative: Value, magnitude: Value) -> Value:
    """The float64 that has this sign and magnitude."""
    return b.bitcast(magnitude + b.cast(is_negative, "int64") * SIGN, "float64")


def signed(b: Builder, is_negative: Value, integer: Value) -> Value:
    """The integer, negated where `is_negative` is true."""
    return b.where(is_negative, -integer, integer)


def truncated(b: Builder, magnitude: Value) -> Value:
    """The whole part of the number that has these bits, which must be below 2**63."""
    return b.cast(b.bitcast(magnitude, "float64"), "int64")


def rounded(b: Builder, integer: Value) -> Value:
    """The bits of the float64 nearest to an integer."""
    return b.bitcast(b.cast(integer, "float64"), "int64")


def scaled(b: Builder, magnitude: Value, binades: Value | int) -> Value:
    """Times the power of two whose exponent is `binades / BINADE`. It must stay a normal number."""
    return b.where(b.equal(magnitude, 0), magnitude, magnitude + binades)


def scaled_integer(b: Builder, integer: Value, binades: Value | int) -> Value:
    """The float64 nearest to an integer, scaled."""
    return assembled(b, b.less(integer, 0), scaled(b, rounded(b, b.abs(integer)), binades))


def only_moves(node: Node) -> bool:
    """Whether each element of the results is an element of an operand, or zero."""
    if node.op is ops.Resize:
        return bool(node.attrs["mode"] == "nearest")
    return node.op in _MOVES and node.attrs.get("combine", "replace") == "replace"


def keeps_magnitudes(node: Node) -> bool:
    """Whether an op's results are no larger than its operands, nor nearer to zero, or are whole."""
    return node.op in _SAME_IN_FLOAT32 or Trait.CLAMP in node.op.traits or only_moves(node)


def _as_float32(m: Match, value: Value) -> Value | None:
    """The same numbers as float32, if it provably holds them. Other dtypes stay as they are."""
    if not is_float64(value):
        return value
    if value.const:
        narrow = m.b.cast(value, "float32")
        return narrow if np.array_equal(narrow.array, value.array, equal_nan=True) else None
    cast = m.producer(value, ops.Cast)
    is_narrow = cast and cast.inputs[0].dtype in _FIT_FLOAT32
    return m.b.cast(cast.inputs[0], "float32") if cast and is_narrow else None


def _all_as_float32(m: Match, node: Node) -> dict[Value, Value] | None:
    narrow = {x: same for x in node.inputs if x and (same := _as_float32(m, x))}
    return narrow if narrow.keys() >= set(filter(None, node.inputs)) else None


rules.rule(ops.Identity)(identity)  # It drops the links that rewriting in integers has left.


@rules.rule(*_SAME_IN_FLOAT32, *_MOVES, only=_FLOAT64)
def holds_float32(m: Match) -> Replacement:
    """Computes in float32, where every operand provably fits it."""
    narrow = _all_as_float32(m, m.node) if keeps_magnitudes(m.node) else None
    return computed_in_float32(m, narrow.__getitem__, m.b.cast) if narrow else None


@rules.rule(ops.Cast, only=_FLOAT64)
def cast_of_float32(m: Match, x: Value) -> Replacement:
    """One operation on float32 numbers rounds to the same float32 by way of float64.

    Figueroa (1995) shows this for any wider format of at least 2 * 24 + 2 bits.
    """
    if narrow := _as_float32(m, x):
        return m.b.cast(narrow, m.output.dtype)
    step = m.producer(x, *_CORRECTLY_ROUNDED)
    if step and m.output.dtype == "float32" and (operands := _all_as_float32(m, step)):
        return m.b.apply(step.op, *[operands[value] for value in step.inputs])
    return None


@rules.rule(ops.Cast)
def cast_with_uint64(m: Match, b: Builder, x: Value) -> Replacement:
    """CAST lacks uint64, so a number past int64's range is cast at half its size."""
    if (x.dtype, m.output.dtype) == ("uint64", "float64"):
        whole, half = (b.bitcast(value, "int64") for value in (x, b.shift_right(x, 1)))
        odd_half = half + b.floor_mod(whole, 2) * (1 - b.floor_mod(half, 2))
        large = rounded(b, odd_half) + BINADE
        return b.bitcast(b.where(b.less(whole, 0), large, rounded(b, whole)), "float64")
    if (x.dtype, m.output.dtype) == ("float64", "uint64"):
        pattern = b.bitcast(x, "int64")
        large = truncated(b, pattern - BINADE) * 2
        is_small = b.less(pattern, ONE + 63 * BINADE)
        return b.bitcast(b.where(is_small, b.cast(x, "int64"), large), "uint64")
    return None


@rules.rule(*_MOVES, only=_FLOAT64)
def move_bits(m: Match) -> Replacement:
    """Moving elements is the same on their bits."""
    if not only_moves(m.node):
        return None
    inputs = [m.b.bitcast(value, "int64") if is_float64(value) else value for value in m.inputs]
    return [m.b.bitcast(moved, "float64") for moved in m.b.emit(m.node.op, inputs, m.attrs)]


def _ordered(b: Builder, x: Value) -> tuple[Value, Value]:
    """Integers that are ordered as the numbers are, with both zeros alike; and which are NaN."""
    is_negative, magnitude = parts(b, x)
    return signed(b, is_negative, magnitude), b.greater(magnitude, INFINITY)


@rules.rule(*COMPARISONS, only=_FLOAT64)
def compare_bits(m: Match, b: Builder) -> Replacement:
    """Compares ordered integers. With a NaN, only NotEqual is true."""
    keys, nans = zip(*[_ordered(b, x) for x in m.inputs])
    answer, has_nan = b.apply(m.node.op, *keys), reduce(b.logical_or, nans)
    if m.node.op is ops.NotEqual:
        return b.logical_or(answer, has_nan)
    return b.logical_and(answer, b.logical_not(has_nan))


@rules.rule(*_ORDERING, only=_FLOAT64)
def choose_by_bits(m: Match) -> Replacement:
    """Chooses among ordered integers. A NaN wins, as it does in numpy."""
    b, direction = m.b, -1 if m.node.op in _SMALLEST else 1

    def key(x: Value) -> Value:
        ordered, is_nan = _ordered(b, x)
        return b.where(is_nan, direction * NAN, ordered)

    def number(key: Value) -> Value:
        # A reduction of no elements gives the end of int64's range, which stands for infinity.
        key = (b.maximum if direction > 0 else b.minimum)(key, -direction * INFINITY)
        return assembled(b, b.less(key, 0), b.abs(key))

    results = b.emit(m.node.op, [key(x) if is_float64(x) else x for x in m.inputs], m.attrs)
    return [number(new) if is_float64(old) else new for new, old in zip(results, m.node.outputs)]


# These decompose into comparisons and choices.
rules.rule(ops.Relu, ops.Clip, ops.IsNan, ops.IsInf, only=_FLOAT64)(decompose)


@rules.rule(ops.NonZero, only=_FLOAT64)
def nonzero(m: Match) -> Replacement:
    """Finds the elements that differ from zero."""
    return m.b.apply(ops.NonZero, m.b.not_equal(*m.inputs, 0))


@rules.rule(ops.Neg, ops.Abs, ops.Sign, only=_FLOAT64)
def change_sign(m: Match, b: Builder, x: Value) -> Replacement:
    """Changes only the sign bit, or for Sign the magnitude."""
    is_negative, magnitude = parts(b, x)
    if m.node.op is ops.Abs:
        return b.bitcast(magnitude, "float64")
    if m.node.op is ops.Neg:
        return assembled(b, b.logical_not(is_negative), magnitude)
    stays = b.logical_or(b.equal(magnitude, 0), b.greater(magnitude, INFINITY))
    return assembled(b, is_negative, b.where(stays, magnitude, ONE))


@rules.rule(*_ROUNDINGS, only=_FLOAT64)
def round_bits(m: Match, b: Builder, x: Value) -> Replacement:
    """Truncates through int64, and adds one where the rounding goes outwards."""
    is_negative, magnitude = parts(b, x)
    may_have_fraction = b.less(magnitude, ONE + 52 * BINADE)
    whole = truncated(b, b.where(may_have_fraction, magnitude, 0))
    if m.node.op is ops.Round:
        halfway = rounded(b, whole + whole + 1) - BINADE
        grows = b.greater(magnitude + b.floor_mod(whole, 2), halfway)  # Ties go to even.
    else:
        is_outward = is_negative if m.node.op is ops.Floor else b.logical_not(is_negative)
        grows = b.logical_and(is_outward, b.greater(magnitude, rounded(b, whole)))
    result = rounded(b, whole + b.cast(grows, "int64"))
    return assembled(b, is_negative, b.where(may_have_fraction, result, magnitude))


@rules.rule(ops.Atan, ops.Atan2, only=_FLOAT64)
def arctangent(m: Match) -> Replacement:
    """ATAN2 has a float64 kernel."""
    return atan2(m, *[*m.inputs, m.b.const(1, "float64")][:2])
