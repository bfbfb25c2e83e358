"""float64 arithmetic on integers and short constants, done in int64.

Integers, and constants such as 0.75, are multiples of a power of two. Sums and products of them
are exact in float64 up to 2**53 such steps. Where the operands' bounds do not prove that, the
result is rounded as float64 would round it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from moco_nb.canonical import Builder, ops
from moco_nb.ir import Node, Value, dims
from moco_nb.ir.dtypes import INTEGERS, value_range
from moco_nb.passes.narrowing import is_float64
from moco_nb.targets.tflite.float64 import bits
from moco_nb.targets.tflite.float64.bits import AS_THEY_ARE, COMPARISONS, only_moves

_MOST_STEPS = 2**60
"""It leaves room in int64 for a sum of two, and for rounding."""
_MOST_EXACT_STEPS = 2**53
_MOST_FLOAT32_STEPS = 2**24
_FINEST_STEP = 2**53
_LARGEST_CONSTANT = 4096
_SELECTIONS = {*AS_THEY_ARE, ops.Maximum, ops.Minimum, ops.ReduceMax, ops.ReduceMin, ops.Relu}


class Ratio(NamedTuple):
    """The number `steps / unit`, where `steps` is an int64 tensor between `low` and `high`."""

    steps: Value
    unit: int
    low: int
    high: int

    @property
    def most(self) -> int:
        """The largest magnitude that `steps` can have."""
        return max(-self.low, self.high)

    def times(self, b: Builder, factor: int, unit: int) -> Ratio:
        """The ratio with its steps multiplied by `factor`, over this new unit."""
        low, high = sorted((self.low * factor, self.high * factor))
        return Ratio(self.steps if factor == 1 else self.steps * factor, unit, low, high)


class FixedPoint:
    """Rewrites nodes in their order, and remembers which float64 values are known as ratios."""

    def __init__(self) -> None:
        self.exact: dict[Value, Ratio] = {}
        """The values that equal a ratio, whose unit is a power of two."""
        self._quotients: dict[Value, Ratio] = {}
        """The values that are a ratio rounded to float64, too little to reach a whole number."""

    def rewrite(self, b: Builder, node: Node) -> Sequence[Value] | None:
        """The node's results computed in int64, or None if they are not provably the same."""
        wide = [value for value in node.inputs if is_float64(value)]
        if not wide:
            if node.op is ops.Cast and is_float64(node.output):
                self._remember(node.output, _of_integers(b, node.inputs[0]))
            return None
        if node.op in (ops.Cast, ops.Floor, ops.Ceil):
            ratio = self.exact.get(wide[0]) or self._quotients.get(wide[0])
            if ratio and node.op is ops.Cast:
                return _cast(b, ratio, node.output.dtype)
            return ratio and self._result(b, node, _whole(b, ratio, node.op is ops.Ceil))
        if len(node.outputs) > 1 or not all(v.const or v in self.exact for v in wide):
            return None
        operands = [ratio for v in wide if (ratio := self.exact.get(v) or _of_constant(b, v))]
        return self._compute(b, node, operands) if len(operands) == len(wide) else None

    def _compute(self, b: Builder, node: Node, operands: list[Ratio]) -> Sequence[Value] | None:
        op, x, y = node.op, operands[0], operands[-1]
        if op in (ops.Mul, ops.Square):
            ends = [m * n for m in (x.low, x.high) for n in (y.low, y.high)]
            product = Ratio(x.steps * y.steps, x.unit * y.unit, min(ends), max(ends))
            return self._result(b, node, _rounded(b, product))
        if op in (ops.Div, ops.FloorDiv):
            if not (quotient := _divided(b, x, y)):
                return None
            if op is ops.FloorDiv:
                return self._result(b, node, _whole(b, quotient))
            if quotient.unit.bit_count() == 1:
                return self._result(b, node, quotient)
            self._quotients[node.output] = quotient
            return None
        unit = max(ratio.unit for ratio in operands)
        operands = [ratio.times(b, unit // ratio.unit, unit) for ratio in operands]
        if any(ratio.most > _MOST_STEPS for ratio in operands):
            return None
        if not (bounds := _bounds(node, operands)):
            return None
        steps = iter([ratio.steps for ratio in operands])
        inputs = [next(steps) if is_float64(value) else value for value in node.inputs]
        (result,) = b.emit(op, inputs, node.attrs)
        if not is_float64(node.output):
            return [result]
        ratio = Ratio(result, unit, *bounds)
        return self._result(b, node, _rounded(b, ratio) if op in (ops.Add, ops.Sub) else ratio)

    def _remember(self, value: Value, ratio: Ratio | None) -> bool:
        if ratio and ratio.most <= _MOST_STEPS and ratio.unit <= _FINEST_STEP:
            self.exact[value] = ratio
        return value in self.exact

    def _result(self, b: Builder, node: Node, ratio: Ratio) -> list[Value] | None:
        """The ratio as float64, for any reader that needs it so."""
        if not self._remember(node.output, ratio):
            return None
        if ratio.most <= _MOST_FLOAT32_STEPS:
            return [b.cast(_as_float32(b, ratio), "float64")]
        if ratio.unit == 1:
            return [b.cast(ratio.steps, "float64")]
        return [bits.scaled_integer(b, ratio.steps, (1 - ratio.unit.bit_length()) * bits.BINADE)]


def _of_integers(b: Builder, x: Value) -> Ratio | None:
    if x.dtype not in INTEGERS and x.dtype != "bool":
        return None
    low, high = map(int, value_range(x.dtype))
    sizes: Any = [None] if x.elements is None or x.dtype == "bool" else list(x.elements.flat)
    if None not in sizes and (most := max(map(dims.largest_magnitude, sizes))) <= high:
        low, high = (0 if all(map(dims.is_nonnegative, sizes)) else max(low, -most)), most
    return Ratio(b.cast(x, "int64"), 1, low, high)


def _of_constant(b: Builder, x: Value) -> Ratio | None:
    if not x.const or not 0 < x.const.size <= _LARGEST_CONSTANT or not np.isfinite(x.array).all():
        return None
    fractions = [number.as_integer_ratio() for number in x.array.ravel().tolist()]
    unit = max(below for _, below in fractions)
    steps = [above * (unit // below) for above, below in fractions]
    if unit > _FINEST_STEP or max(map(abs, steps)) > _MOST_STEPS:
        return None
    return Ratio(b.const(np.reshape(steps, x.array.shape), "int64"), unit, min(steps), max(steps))


def _bounds(node: Node, operands: list[Ratio]) -> tuple[int, int] | None:
    """The range of an op's steps, if it gives the same when it is applied to steps of one unit."""
    op, x, y = node.op, operands[0], operands[-1]
    if op is ops.Add:
        return x.low + y.low, x.high + y.high
    if op is ops.Sub:
        return x.low - y.high, x.high - y.low
    if op in (ops.Neg, ops.Abs):
        return -x.most, x.most
    if op is ops.FloorMod and 0 < y.low <= y.high <= _MOST_EXACT_STEPS:
        return 0, y.high
    if op in (ops.ReduceSum, ops.CumSum) and (shape := node.inputs[0].type.shape) is not None:
        count = dims.largest_magnitude(dims.product(shape))
        return (-x.most * count, x.most * count) if x.most * count <= _MOST_EXACT_STEPS else None
    if op in (ops.ReduceMax, ops.ReduceMin) and not node.inputs[0].type.size:
        return None  # Of no elements, they give an infinity.
    low, high = min(0, *[r.low for r in operands]), max(0, *[r.high for r in operands])
    if op is ops.Range:
        return (low, high) if high - low < _MOST_EXACT_STEPS else None
    return (low, high) if op in _SELECTIONS or op in COMPARISONS or only_moves(node) else None


def _divided(b: Builder, x: Ratio, divisor: Ratio) -> Ratio | None:
    """Divides by a constant.

    A quotient of integers below 2**53 is further from the next whole number than it can round.
    """
    if divisor.low != divisor.high or not divisor.low or not divisor.steps.const:
        return None
    if divisor.steps.rank > len(x.steps.type.shape or ()) or divisor.steps.type.size != 1:
        return None
    above, below = divisor.unit, abs(divisor.low) * x.unit
    common = math.gcd(above, below)
    factor, unit = above // common, below // common
    limit = _MOST_STEPS if abs(divisor.low).bit_count() == 1 else _MOST_EXACT_STEPS
    if max(x.most, 1) * factor >= limit or unit > _FINEST_STEP:
        return None
    return x.times(b, factor if divisor.low > 0 else -factor, unit)


def _rounded(b: Builder, x: Ratio) -> Ratio:
    """To 53 significant bits, with ties to even, in operators that onert has too."""
    if not _MOST_EXACT_STEPS < x.most <= _MOST_STEPS:
        return x

    def one_if(condition: Value) -> Value:
        return b.cast(condition, "int64")

    size = x.steps * (1 - one_if(b.less(x.steps, 0)) * 2)
    spacing = b.const(1, "int64")
    for extra in range(x.most.bit_length() - 53):
        spacing = spacing + one_if(b.greater_equal(size, 2 ** (53 + extra))) * spacing
    rest = b.floor_mod(x.steps, spacing)
    below = x.steps - rest
    is_odd = b.not_equal(b.floor_mod(below, spacing + spacing), 0)
    rises = b.greater(rest + rest + one_if(is_odd), spacing)
    steps = below + one_if(rises) * spacing
    return Ratio(steps, x.unit, int(float(x.low)), int(float(x.high)))


def _whole(b: Builder, x: Ratio, rounds_up: bool = False) -> Ratio:
    if x.unit == 1:
        return x
    steps = x.steps + (x.unit - 1) if rounds_up else x.steps
    return Ratio(b.floor_div(steps, x.unit), 1, x.low // x.unit, -(-x.high // x.unit))


def _as_float32(b: Builder, x: Ratio) -> Value:
    steps = b.cast(x.steps, "float32")
    return steps if x.unit == 1 else steps / x.unit


def _cast(b: Builder, x: Ratio, dtype: str) -> list[Value] | None:
    if dtype in INTEGERS:
        if x.low < 0 and x.unit > 1:  # A negative number rounds up. onert has no truncating DIV.
            lift = b.cast(b.less(x.steps, 0), "int64") * (x.unit - 1)
            x = x._replace(steps=x.steps + lift)
        return [b.cast(_whole(b, x).steps, dtype)]
    rounds_once = x.unit.bit_count() == 1 or max(x.most, x.unit) <= _MOST_FLOAT32_STEPS
    return [_as_float32(b, x)] if dtype == "float32" and rounds_once else None
