"""The parts of a float64, as int64 tensors: a sign bit, 11 of exponent and 52 of fraction."""

from __future__ import annotations

from typing import NamedTuple

from moco_nb.canonical import Builder
from moco_nb.ir import Value

SIGN = -(2**63)
BINADE = 2**52
"""Adding this to the bits of a normal number doubles it."""
ONE = 1023 * BINADE
INFINITY = 2047 * BINADE
NAN = INFINITY + BINADE // 2


class Parts(NamedTuple):
    """The sign and the magnitude of a float64."""

    is_negative: Value
    magnitude: Value
    """The bits of the absolute value, which are ordered as the values are. NaNs come last."""


def parts(b: Builder, x: Value) -> Parts:
    """Splits a float64 into its sign and its magnitude."""
    bits = b.bitcast(x, "int64")
    is_negative = b.less(bits, 0)
    return Parts(is_negative, bits - _sign_bit(b, is_negative))


def assembled(b: Builder, is_negative: Value, magnitude: Value) -> Value:
    """The float64 that has this sign and magnitude."""
    return b.bitcast(magnitude + _sign_bit(b, is_negative), "float64")


def _sign_bit(b: Builder, is_negative: Value) -> Value:
    return b.cast(is_negative, "int64") * SIGN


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
