"""Exact integer arithmetic for which TFLite has no kernel: 64-bit division, powers and bits."""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import Builder, ops
from moco_nb.ir import Value
from moco_nb.ir.dtypes import UNSIGNED, numpy_dtype
from moco_nb.rewrite import Match, Replacement
from moco_nb.targets.legalizer import Rules, TargetMatch
from moco_nb.targets.tflite.operands import holds_sizes
from moco_nb.targets.widening import computed_in

rules = Rules()
_SIGNED = "int32", "int64"


@rules.rule(ops.FloorDiv, ops.TruncDiv)
def divide_sizes(m: Match) -> Replacement:
    """Sizes fit in int32, whose division has kernels."""
    if m.output.dtype == "int64" and all(map(holds_sizes, m.inputs)):
        return computed_in(m, "int32")
    return None


@rules.emulation(ops.FloorDiv, ops.TruncDiv, dtypes=_SIGNED)
def divide_int64(m: Match) -> Replacement:
    """Long division of an exact multiple, where float32 finds 22 bits of the quotient a step."""
    b, (x, y) = m.b, m.inputs
    if x.dtype != "int64":
        return None
    left_over = b.trunc_mod(x, y)  # The multiple that FloorMod leaves could overflow.
    rest, divisor = x - left_over, b.cast(y, "float32")
    digits: list[Value] = []
    for _ in range(3):
        digits.append(b.cast(b.round(b.cast(rest, "float32") / divisor), "int64"))
        rest = rest - digits[-1] * y
    quotient = digits[0] + digits[1] + digits[2]
    if m.node.op is ops.TruncDiv:
        return quotient
    return quotient - b.cast(b.not_equal(left_over, b.floor_mod(x, y)), "int64")


@rules.rule(ops.FloorDiv, ops.FloorMod)
def divide_uint64(m: Match) -> Replacement:
    """Half of `x` is a signed number, and twice its quotient is at most one too small."""
    b, (x, y) = m.b, m.inputs
    if x.dtype != "uint64":
        return None
    half, divisor = b.bitcast(b.shift_right(x, 1), "int64"), b.bitcast(y, "int64")
    twice = b.where(b.less(divisor, 0), 0, b.floor_div(half, divisor) * 2)
    estimate = b.bitcast(twice, "uint64")
    is_short = b.greater_equal(x - estimate * y, y)
    quotient = estimate + b.cast(is_short, "uint64")
    return quotient if m.node.op is ops.FloorDiv else x - quotient * y


@rules.rule(ops.TruncDiv, ops.TruncMod, ops.Abs)
def without_sign(m: Match) -> Replacement:
    """For unsigned integers, truncating is flooring and the absolute value is the value."""
    if m.output.dtype not in UNSIGNED:
        return None
    if m.node.op is ops.Abs:
        return m.inputs
    return (m.b.floor_div if m.node.op is ops.TruncDiv else m.b.floor_mod)(*m.inputs)


@rules.emulation(ops.TruncMod, dtypes=_SIGNED)
def remainder(m: TargetMatch) -> Replacement:
    """Corrects FloorMod's result. Absolute values would overflow on the most negative integer."""
    b, (x, y) = m.b, m.inputs
    if not any(m.profile.writes("FLOOR_MOD", dtype) for dtype in (x.dtype, "int64")):
        return None
    rest = b.floor_mod(x, y)
    wrapped = b.logical_and(b.not_equal(rest, 0), b.not_equal(b.less(x, 0), b.less(y, 0)))
    return b.where(wrapped, rest - y, rest)


@rules.emulation(ops.Pow, dtypes=_SIGNED)
def power_by_squaring(m: Match) -> Replacement:
    """Past the 63rd power, one that does not overflow depends only on the exponent's parity."""
    b, (x, power) = m.b, m.inputs
    bits = b.cast(b.minimum(power, b.floor_mod(power, 2) + 62), "int32")
    result = b.const(1, x.dtype)
    for _ in range(6):
        result = result * b.where(b.equal(b.floor_mod(bits, 2), 1), x, 1)
        x, bits = b.mul(x, x), b.floor_div(bits, 2)
    return result


@rules.rule(ops.BitwiseAnd, ops.BitwiseOr, ops.BitwiseXor)
def bitwise(m: Match) -> Replacement:
    """Uses x + y = (x ^ y) + 2 * (x & y), on halved operands so that nothing overflows."""
    b, (x, y), dtype = m.b, m.inputs, m.output.dtype
    if numpy_dtype(dtype).itemsize < 4:
        return computed_in(m, "int32")
    if dtype != "int32":
        return b.bitcast(m.redo(b.bitcast(x, "int32"), b.bitcast(y, "int32")), dtype)
    if m.node.op is ops.BitwiseXor:
        return None
    differing = b.bitwise_xor(x, y)
    high = b.shift_right(x, 1) + b.shift_right(y, 1) - b.shift_right(differing, 1)
    both = high + b.floor_mod(x, 2) * b.floor_mod(y, 2)
    return both if m.node.op is ops.BitwiseAnd else b.bitwise_xor(both, differing)


def _power_of_two(b: Builder, exponent: Value) -> Value:
    """2 ** exponent, wrapped to the dtype of `exponent`, and so zero past its width."""
    table = np.array([1 << n for n in range(64)] + [0], np.uint64).astype(exponent.dtype)
    return b.gather(b.const(table), b.cast(b.clip(exponent, 0, 64), "int32"))


@rules.emulation(ops.ShiftLeft, dtypes=_SIGNED)
def shift_left(m: Match) -> Replacement:
    """Multiplies by a power of two."""
    return m.b.mul(m.inputs[0], _power_of_two(m.b, m.inputs[1]))


@rules.rule(ops.ShiftRight)
def shift_right_wide(m: Match) -> Replacement:
    """Divides by a power of two, in int64."""
    b, dtype = m.b, m.output.dtype
    if numpy_dtype(dtype).itemsize < 8:
        return computed_in(m, "int64")
    x, count = (b.bitcast(value, "int64") for value in m.inputs)
    is_negative = b.cast(b.less(x, 0), "int64")
    shifted = b.floor_div(x, _power_of_two(b, b.minimum(count, 62)))
    shifted = b.where(b.greater(count, 62), -is_negative, shifted)
    if dtype == "uint64":
        shifted = shifted + is_negative * _power_of_two(b, 64 - count)
    return b.bitcast(shifted, dtype)
