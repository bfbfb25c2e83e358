"""float64 ops that need no arithmetic: they move, choose, compare or round their operands."""

from __future__ import annotations

from functools import reduce

import numpy as np

from moco_nb.canonical import Builder, Trait, ops, ops_with
from moco_nb.ir import Node, Value
from moco_nb.passes.narrowing import computed_in_float32, is_float64
from moco_nb.rewrite import Match, Replacement, RulePass
from moco_nb.rewrite.passes import decompose
from moco_nb.targets.tflite.elementwise import broadcast_atan2
from moco_nb.targets.tflite.float64 import bits
from moco_nb.targets.tflite.float64.bits import BINADE, INFINITY, NAN, ONE

selections = RulePass("selections", "Computes these ops in float32, or on the bits as int64.")

AS_THEY_ARE = ops_with(Trait.RESHAPE) | {ops.ShapeOf}
"""TFLite's operators for these take any dtype."""
COMPARISONS, _ROUNDINGS = ops_with(Trait.COMPARISON), ops_with(Trait.ROUNDING)
_MOVES = ops_with(Trait.MOVES) - AS_THEY_ARE | ops_with(Trait.MERGES) | {ops.ScatterND, ops.Resize}
_ORDERING = ops_with(Trait.ORDERING) - COMPARISONS
_SMALLEST = {ops.Minimum, ops.ReduceMin, ops.ArgMin}
_SAME_IN_FLOAT32 = {
    *(*AS_THEY_ARE, *COMPARISONS, *_ORDERING, *_ROUNDINGS),
    *(ops.Neg, ops.Abs, ops.Sign, ops.IsNan, ops.IsInf, ops.NonZero),
}
_CORRECTLY_ROUNDED = ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Sqrt, ops.Square
_FIT_FLOAT32 = {"bool", "int8", "uint8", "int16", "uint16", "float16", "bfloat16", "float32"}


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
    narrow = {}
    for value in filter(None, node.inputs):
        if not (same := _as_float32(m, value)):
            return None
        narrow[value] = same
    return narrow


@selections.rule(ops.Identity)
def identity(m: Match) -> Replacement:
    """Drops the links that rewriting in integers has left."""
    return m.inputs


@selections.rule(*_SAME_IN_FLOAT32, *_MOVES)
def holds_float32(m: Match) -> Replacement:
    """Computes in float32, where every operand provably fits it."""
    if not any(map(is_float64, m.inputs)) or (m.node.op in _MOVES and not only_moves(m.node)):
        return None
    narrow = _all_as_float32(m, m.node)
    return computed_in_float32(m, narrow.__getitem__, m.b.cast) if narrow else None


@selections.rule(ops.Cast)
def cast_of_float32(m: Match) -> Replacement:
    """One operation on float32 numbers rounds to the same float32 by way of float64.

    Figueroa (1995) shows this for any wider format of at least 2 * 24 + 2 bits.
    """
    if not is_float64(x := m.inputs[0]):
        return None
    if narrow := _as_float32(m, x):
        return m.b.cast(narrow, m.output.dtype)
    step = m.producer(x, *_CORRECTLY_ROUNDED)
    if step and m.output.dtype == "float32" and (operands := _all_as_float32(m, step)):
        return m.b.apply(step.op, *[operands[value] for value in step.inputs])
    return None


@selections.rule(ops.Cast)
def cast_with_uint64(m: Match) -> Replacement:
    """CAST lacks uint64, so a number past int64's range is cast at half its size."""
    b, (x,) = m.b, m.inputs
    if (x.dtype, m.output.dtype) == ("uint64", "float64"):
        whole, half = (b.bitcast(value, "int64") for value in (x, b.shift_right(x, 1)))
        odd_half = half + b.floor_mod(whole, 2) * (1 - b.floor_mod(half, 2))
        large = bits.rounded(b, odd_half) + BINADE
        return b.bitcast(b.where(b.less(whole, 0), large, bits.rounded(b, whole)), "float64")
    if (x.dtype, m.output.dtype) == ("float64", "uint64"):
        pattern = b.bitcast(x, "int64")
        large = bits.truncated(b, pattern - BINADE) * 2
        is_small = b.less(pattern, ONE + 63 * BINADE)
        return b.bitcast(b.where(is_small, b.cast(x, "int64"), large), "uint64")
    return None


@selections.rule(*_MOVES)
def move_bits(m: Match) -> Replacement:
    """Moving elements is the same on their bits."""
    if not is_float64(m.output) or not only_moves(m.node):
        return None
    inputs = [m.b.bitcast(value, "int64") if is_float64(value) else value for value in m.inputs]
    return [m.b.bitcast(moved, "float64") for moved in m.b.emit(m.node.op, inputs, m.attrs)]


def _ordered(b: Builder, x: Value) -> tuple[Value, Value]:
    """Integers that are ordered as the numbers are, with both zeros alike; and which are NaN."""
    is_negative, magnitude = bits.parts(b, x)
    return bits.signed(b, is_negative, magnitude), b.greater(magnitude, INFINITY)


@selections.rule(*COMPARISONS)
def compare_bits(m: Match) -> Replacement:
    """Compares ordered integers. With a NaN, only NotEqual is true."""
    if not is_float64(m.inputs[0]):
        return None
    b = m.b
    keys, nans = zip(*[_ordered(b, x) for x in m.inputs])
    answer, has_nan = b.apply(m.node.op, *keys), reduce(b.logical_or, nans)
    if m.node.op is ops.NotEqual:
        return b.logical_or(answer, has_nan)
    return b.logical_and(answer, b.logical_not(has_nan))


@selections.rule(*_ORDERING)
def choose_by_bits(m: Match) -> Replacement:
    """Chooses among ordered integers. A NaN wins, as it does in numpy."""
    if not is_float64(m.inputs[0]):
        return None
    b, direction = m.b, -1 if m.node.op in _SMALLEST else 1

    def key(x: Value) -> Value:
        ordered, is_nan = _ordered(b, x)
        return b.where(is_nan, direction * NAN, ordered)

    def number(key: Value) -> Value:
        # A reduction of no elements gives the end of int64's range, which stands for infinity.
        key = (b.maximum if direction > 0 else b.minimum)(key, -direction * INFINITY)
        return bits.assembled(b, b.less(key, 0), b.abs(key))

    results = b.emit(m.node.op, [key(x) if is_float64(x) else x for x in m.inputs], m.attrs)
    return [number(new) if is_float64(old) else new for new, old in zip(results, m.node.outputs)]


@selections.rule(ops.Relu, ops.Clip, ops.IsNan, ops.IsInf)
def in_parts(m: Match) -> Replacement:
    """These decompose into comparisons and choices."""
    return decompose(m) if is_float64(m.inputs[0]) else None


@selections.rule(ops.NonZero)
def nonzero(m: Match) -> Replacement:
    """Finds the elements that differ from zero."""
    return m.b.apply(ops.NonZero, m.b.not_equal(*m.inputs, 0)) if is_float64(m.inputs[0]) else None


@selections.rule(ops.Neg, ops.Abs, ops.Sign)
def change_sign(m: Match) -> Replacement:
    """Changes only the sign bit, or for Sign the magnitude."""
    if not is_float64(m.output):
        return None
    b = m.b
    is_negative, magnitude = bits.parts(b, *m.inputs)
    if m.node.op is ops.Abs:
        return b.bitcast(magnitude, "float64")
    if m.node.op is ops.Neg:
        return bits.assembled(b, b.logical_not(is_negative), magnitude)
    stays = b.logical_or(b.equal(magnitude, 0), b.greater(magnitude, INFINITY))
    return bits.assembled(b, is_negative, b.where(stays, magnitude, ONE))


@selections.rule(*_ROUNDINGS)
def round_bits(m: Match) -> Replacement:
    """Truncates through int64, and adds one where the rounding goes outwards."""
    if not is_float64(m.output):
        return None
    b = m.b
    is_negative, magnitude = bits.parts(b, *m.inputs)
    may_have_fraction = b.less(magnitude, ONE + 52 * BINADE)
    whole = bits.truncated(b, b.where(may_have_fraction, magnitude, 0))
    if m.node.op is ops.Round:
        halfway = bits.rounded(b, whole + whole + 1) - BINADE
        grows = b.greater(magnitude + b.floor_mod(whole, 2), halfway)  # Ties go to even.
    else:
        is_outward = is_negative if m.node.op is ops.Floor else b.logical_not(is_negative)
        grows = b.logical_and(is_outward, b.greater(magnitude, bits.rounded(b, whole)))
    result = bits.rounded(b, whole + b.cast(grows, "int64"))
    return bits.assembled(b, is_negative, b.where(may_have_fraction, result, magnitude))


@selections.rule(ops.Atan, ops.Atan2)
def arctangent(m: Match) -> Replacement:
    """ATAN2 has a float64 kernel."""
    if not is_float64(m.output):
        return None
    return broadcast_atan2(m, *[*m.inputs, m.b.const(1, "float64")][:2])
