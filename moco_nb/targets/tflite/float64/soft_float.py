"""IEEE 754 float64 arithmetic in int64 operators, bit for bit.

One operation takes about a hundred operators, so this is only for numbers computed from sizes.
Each finds its result to more than 54 bits, with the last bit set if any were lost ("rounding to
odd"). A cast of that integer to float64 then rounds as the operation itself would have.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from functools import partial

import numpy as np

from moco_nb.canonical import Builder, ops
from moco_nb.ir import Node, Op, Value
from moco_nb.ir.dtypes import FLOATS
from moco_nb.passes.narrowing import is_float64
from moco_nb.targets.tflite.float64 import bits
from moco_nb.targets.tflite.float64.bits import BINADE, INFINITY, NAN, ONE, keeps_magnitudes

_WIDEST_EXPONENT = 450
"""Within it nothing overflows or becomes subnormal, even when one addend is aligned to another."""
_DIGIT_BITS = 19
"""How many bits of a quotient one float32 division finds, with room for its errors."""


class SoftFloat:
    """Rewrites nodes in their order, and remembers how large and small each float64 can be."""

    def __init__(self, on_data: Container[Value], fixed_point: Container[Value]) -> None:
        self._on_data, self._fixed_point = on_data, fixed_point
        self._exponents: dict[Value, int] = {}
        """A bound on |log2(|x|)|, over the elements that are finite and not zero."""

    def rewrite(self, b: Builder, node: Node) -> Sequence[Value] | None:
        """The node's results computed bit for bit, or None if it is on data or could overflow."""
        if not is_float64(node.output) or node.output in self._on_data:
            return None
        known = [self._exponent(value) for value in node.inputs if is_float64(value)]
        operation = _OPERATIONS.get(node.op)
        if node.op in (ops.Mul, ops.Square, ops.Div, ops.FloorDiv):
            exponent = known[0] + known[-1] + 1
        elif node.op in (ops.Sqrt, ops.Rsqrt):
            exponent = known[0]
        elif operation:
            exponent = max(known) + (54 + 64 if node.op is ops.Range else 54)
        elif node.op is ops.Cast and not known:
            exponent = 150 if node.inputs[0].dtype in FLOATS else 64
        elif keeps_magnitudes(node):
            ends = [b.const(n, "float64") for k, n in node.attrs.items() if k in ("low", "high")]
            exponent = max([*known, *map(self._exponent, ends)])
        else:
            return None
        if exponent > _WIDEST_EXPONENT:
            return None
        self._exponents |= dict.fromkeys(node.outputs, exponent)
        return [operation(b, *node.inputs)] if operation else None

    def carry(self, sources: Sequence[Value], result: Value) -> None:
        """Notes that a value is always one of these, as where it enters or leaves a region."""
        if is_float64(result):
            self._exponents[result] = max(map(self._exponent, sources))

    def _exponent(self, x: Value) -> int:
        if x in self._fixed_point:
            return 54
        if not x.const:
            return self._exponents.get(x, _WIDEST_EXPONENT + 1)
        return int(np.abs(np.frexp(x.array[np.isfinite(x.array)])[1]).max(initial=0)) + 1


def _exponent_bits(b: Builder, magnitude: Value) -> Value:
    return magnitude - b.floor_mod(magnitude, BINADE)


def _significand(b: Builder, magnitude: Value) -> Value:
    """An integer from 2**52 up to 2**53, even for a zero, an infinity or a NaN."""
    return b.floor_mod(magnitude, BINADE) + BINADE


def _split(b: Builder, x: Value, count: int) -> tuple[Value, Value]:
    """The bits above the lowest `count`, of which there may be 53, and those lowest ones."""
    low = b.floor_mod(x, 2**count)
    high = bits.scaled(b, bits.rounded(b, x - low), -count * BINADE)
    return bits.truncated(b, high), low


def _finite(b: Builder, magnitude: Value) -> Value:
    """With zero for what is not finite, so that no cast of it is out of range."""
    return b.where(b.less(magnitude, INFINITY), magnitude, 0)


def _add(b: Builder, x: Value, y: Value) -> Value:
    (x_negative, x_size), (y_negative, y_size) = bits.parts(b, x), bits.parts(b, y)
    sizes = _finite(b, x_size), _finite(b, y_size)
    shift = ONE + 60 * BINADE - _exponent_bits(b, b.maximum(b.maximum(*sizes), 61 * BINADE))

    def aligned(is_negative: Value, size: Value) -> Value:
        scaled = bits.scaled(b, size, shift)
        whole = bits.truncated(b, scaled)
        is_inexact = b.not_equal(bits.rounded(b, whole), scaled)
        return bits.signed(b, is_negative, whole + whole + b.cast(is_inexact, "int64"))

    total = aligned(x_negative, sizes[0]) + aligned(y_negative, sizes[1])
    is_negative = b.logical_or(b.less(total, 0), b.logical_and(x_negative, y_negative))
    size = bits.scaled(b, bits.rounded(b, b.abs(total)), -BINADE - shift)
    larger = b.maximum(x_size, y_size)
    cancels = b.logical_and(b.equal(x_size, y_size), b.not_equal(x_negative, y_negative))
    is_finite = b.less(larger, INFINITY)
    sign_of_larger = b.where(b.greater(x_size, y_size), x_negative, y_negative)
    sign = b.where(is_finite, is_negative, sign_of_larger)
    return bits.assembled(b, sign, b.where(is_finite, size, b.where(cancels, NAN, larger)))


def _subtract(b: Builder, x: Value, y: Value) -> Value:
    return _add(b, x, -y)


def _to_odd(b: Builder, whole: Value, rest: Value) -> Value:
    """Twice a result that is less than 1 from `whole`, on the side that the sign of `rest` says."""
    return whole + whole + b.minimum(b.maximum(rest, -1), 1)


def _product_bits(b: Builder, x: Value, y: Value) -> Value:
    """Two significands' product over 2**47, rounded to odd."""
    (x_high, x_low), (y_high, y_low) = _split(b, x, 26), _split(b, y, 26)
    carry, lowest = _split(b, x_low * y_low, 26)
    middle, lower = _split(b, x_high * y_low + x_low * y_high + carry, 22)
    top = x_high * y_high * 2**4 + middle
    return _to_odd(b, top, lower + lowest)


def _quotient_bits(b: Builder, x: Value, y: Value) -> Value:
    """Two significands' quotient times 2**58, rounded to odd, by long division.

    The products wrap, but their difference is the remainder, which is smaller than the divisor.
    """
    divisor, quotient = b.cast(y, "float32") * 2.0**-_DIGIT_BITS, b.const(0, "int64")
    for _ in range(3):
        digit = b.cast(b.round(b.cast(x, "float32") / divisor), "int64")
        x = x * 2**_DIGIT_BITS - digit * y
        quotient = quotient * 2**_DIGIT_BITS + digit
    return _to_odd(b, quotient, x)


def _multiply(b: Builder, x: Value, y: Value, divides: bool = False) -> Value:
    (x_negative, x_size), (y_negative, y_size) = bits.parts(b, x), bits.parts(b, y)
    x_exponent, y_exponent = (_exponent_bits(b, size) - ONE for size in (x_size, y_size))
    significands = _significand(b, x_size), _significand(b, y_size)
    makes_zero, makes_infinite = b.equal(y_size, 0), b.equal(y_size, INFINITY)
    if divides:
        digits = _quotient_bits(b, *significands)
        shift = x_exponent - y_exponent - 58 * BINADE
        makes_zero, makes_infinite = makes_infinite, makes_zero
    else:
        digits = _product_bits(b, *significands)
        shift = x_exponent + y_exponent - 57 * BINADE
    is_zero = b.logical_or(b.equal(x_size, 0), makes_zero)
    is_infinite = b.logical_or(b.equal(x_size, INFINITY), makes_infinite)
    has_nan = b.greater(b.maximum(x_size, y_size), INFINITY)
    size = b.where(is_zero, 0, b.where(is_infinite, INFINITY, bits.rounded(b, digits) + shift))
    size = b.where(b.logical_or(has_nan, b.logical_and(is_zero, is_infinite)), NAN, size)
    return bits.assembled(b, b.not_equal(x_negative, y_negative), size)


_divide = partial(_multiply, divides=True)


def _root_bits(b: Builder, x: Value) -> Value:
    """The square root of an integer from 2**52 up to 2**54, times 2**30, rounded to odd."""
    root = b.cast(b.sqrt(b.cast(x, "float32")), "int64")
    rest = x - root * root
    for count in (15, 14):  # Each of Newton's steps adds that many bits.
        step = b.cast(rest, "float32") * 2.0 ** (count - 1) / b.cast(root, "float32")
        digit, before = b.cast(b.round(step), "int64"), root * 2**count
        root = before + digit
        rest = rest * 4**count - digit * (before + root)
    return _to_odd(b, root, rest)


def _square_root(b: Builder, x: Value) -> Value:
    is_negative, size = bits.parts(b, x)
    exponent, significand = _exponent_bits(b, size), _significand(b, size)
    odd_part = b.floor_mod(exponent - ONE, 2 * BINADE)
    digits = _root_bits(b, b.where(b.equal(odd_part, 0), significand, significand * 2))
    half_exponent, _ = _split(b, b.abs(exponent - odd_part), 1)
    root = bits.rounded(b, digits) + (half_exponent - (ONE // 2 + 56 * BINADE))
    root = b.where(is_negative, NAN, b.where(b.less(size, INFINITY), root, size))
    return bits.assembled(b, is_negative, b.where(b.equal(size, 0), size, root))


def _range(b: Builder, start: Value, stop: Value, step: Value) -> Value:
    count = b.cast(b.ceil(_divide(b, _subtract(b, stop, start), step)), "int64")
    return _add(b, start, _multiply(b, b.cast(b.range(0, count), "float64"), step))


_OPERATIONS: dict[Op, Callable[..., Value]] = {
    ops.Add: _add,
    ops.Sub: _subtract,
    ops.Mul: _multiply,
    ops.Square: lambda b, x: _multiply(b, x, x),
    ops.Div: _divide,
    ops.FloorDiv: lambda b, x, y: b.floor(_divide(b, x, y)),
    ops.Sqrt: _square_root,
    ops.Rsqrt: lambda b, x: _divide(b, b.const(1, "float64"), _square_root(b, x)),
    ops.Range: _range,
}
