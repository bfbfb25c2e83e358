"""Recognises activations and other functions that were written out as arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from moco_nb.canonical import ops
from moco_nb.canonical.activations import GELU_CUBIC, GELU_TANH_SCALE
from moco_nb.ir import Node, Op, Value
from moco_nb.ir.dtypes import float_limits
from moco_nb.passes.matching import at_hand, either_order, is_float, scalar, with_constant
from moco_nb.rewrite import Match, Replacement, RulePass
from moco_nb.rewrite.bounds import bounds

recognise_functions = RulePass(
    "recognise_functions", "Finds Rsqrt, SquaredDifference, GELU and other activations."
)
Polynomial = dict[int, float]
"""The coefficient of each power."""
_DEEPEST = 6
_GELU_FORMS: dict[Op, tuple[Polynomial, Polynomial]] = {
    ops.Erf: ({1: math.sqrt(0.5)}, {0: 0.5, 1: 0.5}),
    ops.Erfc: ({1: -math.sqrt(0.5)}, {1: 0.5}),
    ops.Tanh: ({1: GELU_TANH_SCALE, 3: GELU_TANH_SCALE * GELU_CUBIC}, {0: 0.5, 1: 0.5}),
}
"""For each op, `inner` and `outer` such that GELU is x * outer(op(inner(x)))."""
_THROUGH_ZERO: dict[Op, Callable[[Any], Any]] = {
    ops.Neg: np.negative,
    ops.Abs: np.abs,
    ops.Relu: lambda y: np.maximum(y, 0),
}


def with_scalar(node: Node | None) -> tuple[Value, float] | None:
    """The run-time operand and the number of a float `x op number`."""
    operands = with_constant(node) if node and is_float(node.output) else None
    number = scalar(operands[1]) if operands else None
    return None if not operands or number is None else (operands[0], number)


@recognise_functions.rule(ops.Pow)
def known_power(m: Match) -> Replacement:
    if not (found := with_scalar(m.node)):
        return None
    x, power = found
    if power == -0.5 and not m.producer(x, ops.Add) and not bounds(m.producer, x).low > 0:
        return None  # Rsqrt would give -inf for a negative zero, which a sum hardly ever is.
    op = {2: ops.Square, 0.5: ops.Sqrt, -0.5: ops.Rsqrt}.get(power)
    return m.b.apply(op, x) if op else None


@recognise_functions.rule(ops.Mul)
def square(m: Match) -> Replacement:
    return m.b.square(m.inputs[0]) if m.inputs[0] is m.inputs[1] and is_float(m.output) else None


@recognise_functions.rule(ops.Square)
def squared_difference(m: Match) -> Replacement:
    difference = m.sole_producer(0, ops.Sub)
    return m.b.squared_difference(*difference.inputs) if difference and is_float(m.output) else None


@recognise_functions.rule(ops.Div)
def reciprocal_root(m: Match) -> Replacement:
    root = m.sole_producer(1, ops.Sqrt)
    if root and scalar(m.inputs[0]) == 1 and root.output.shape == m.output.shape:
        return m.b.rsqrt(root.inputs[0])
    return None


@recognise_functions.rule(ops.Clip)
def idle_limit(m: Match) -> Replacement:
    """A limit at the largest float32 changes only infinities."""
    (x,), low, high = m.inputs, m.attrs["low"], m.attrs["high"]
    largest = float_limits("float32").largest
    if x.dtype != "float32" or largest not in (-low, high):
        return None
    reach = bounds(m.producer, x)
    least = -math.inf if low == -largest and reach.low >= low else low
    most = math.inf if high == largest and reach.high <= high else high
    return None if (least, most) == (low, high) else m.b.clip(x, least, most)


def _limits(node: Node | None) -> tuple[Value, float, float] | None:
    """The operand and the range of a node that clamps."""
    if node is None or not is_float(node.output):
        return None
    if node.op in (ops.Relu, ops.Clip):
        return node.inputs[0], node.attrs.get("low", 0.0), node.attrs.get("high", math.inf)
    if node.op not in (ops.Maximum, ops.Minimum) or not (found := with_scalar(node)):
        return None
    x, limit = found
    return (x, limit, math.inf) if node.op is ops.Maximum else (x, -math.inf, limit)


@recognise_functions.rule(ops.Maximum, ops.Minimum, ops.Relu, ops.Clip)
def clamp(m: Match) -> Replacement:
    """Makes one Clip or Relu of two clamps in a row, and a Relu of max(x, 0)."""
    if not (outer := _limits(m.node)):
        return None
    x, low, high = outer
    if inner := _limits(m.sole_producer(x)):
        x, low, high = inner[0], max(low, inner[1]), min(high, inner[2])
    if not low <= high or math.isnan(sum(map(abs, (*outer[1:], *(inner or outer)[1:])))):
        return None
    if (low, high) == (0, math.inf):
        return m.b.relu(x) if inner or m.node.op is not ops.Relu else None
    return m.b.clip(x, low, high) if inner else None


@recognise_functions.rule(ops.Maximum)
def leaky_relu(m: Match) -> Replacement:
    """Matches max(x, alpha * x)."""
    for x, other in either_order(m.node):
        scaled = with_scalar(m.sole_producer(other, ops.Mul))
        if scaled and scaled[0] is x and 0 < scaled[1] < 1:
            return m.b.leaky_relu(x, scaled[1])
    return None


class _Slopes(NamedTuple):
    """A function of x that is linear on each side of zero."""

    x: Value
    below: Any
    above: Any


def _slopes(m: Match, node: Node | None, depth: int = 0) -> _Slopes | None:
    """The slopes of a node's output, if it is built from sums, constant factors, Relu and Abs."""

    def of(value: Value) -> _Slopes:
        inner = _slopes(m, m.sole_producer(value), depth + 1) if depth < _DEEPEST else None
        return inner or _Slopes(value, 1.0, 1.0)

    if node is None:
        return None
    if node.op in (ops.Add, ops.Sub) and not any(value.const for value in node.inputs):
        (a, b), sign = map(of, node.inputs), 1 if node.op is ops.Add else -1
        return (
            _Slopes(a.x, a.below + sign * b.below, a.above + sign * b.above) if a.x is b.x else None
        )
    if node.op is ops.Mul and (operands := with_constant(node)):
        if (factor := at_hand(operands[1])) is None:
            return None
        x, below, above = of(operands[0])
        factor = factor.astype(np.float64)
        return _Slopes(x, below * factor, above * factor)
    is_negative_part = node.op is ops.Minimum and (found := with_scalar(node)) and found[1] == 0
    if node.op not in _THROUGH_ZERO and not is_negative_part:
        return None
    function = _THROUGH_ZERO.get(node.op, lambda y: np.minimum(y, 0))
    x, below, above = of(next(value for value in node.inputs if not value.const))
    return _Slopes(x, -function(-below), function(above))


@recognise_functions.rule(ops.Add, ops.Sub)
def parametric_relu(m: Match) -> Replacement:
    """Matches a PRelu in any spelling, such as relu(x) + alpha * (x - abs(x)) / 2."""
    if not is_float(m.output) or not any(m.sole_producer(v, ops.Relu) for v in m.inputs):
        return None
    slopes = _slopes(m, m.node)
    if not slopes or slopes.x.shape != m.output.shape or np.any(slopes.above != 1):
        return None
    if not float_limits(m.output.dtype).hold(slopes.below):
        return m.fail(f"as a PRelu, its slopes would not fit in {m.output.dtype}")
    if np.size(slopes.below) == 1:
        return m.b.leaky_relu(slopes.x, np.asarray(slopes.below).item())
    return m.b.prelu(slopes.x, slopes.below)


def _factors(m: Match, node: Node, depth: int = 0) -> tuple[float, list[Value]]:
    """A product, as a number times other values."""
    coefficient, values = 1.0, list[Value]()
    for position, value in enumerate(node.inputs):
        number, is_divisor = scalar(value), node.op is ops.Div and position == 1
        if is_divisor and not number:
            return 1.0, [node.output]
        if number is not None:
            coefficient *= 1 / number if is_divisor else number
        elif depth < 3 and (inner := m.sole_producer(value, ops.Mul, ops.Div)):
            number, more = _factors(m, inner, depth + 1)
            coefficient, values = coefficient * number, values + more
        else:
            values.append(value)
    return coefficient, values


def _polynomial(m: Match, value: Value, x: Value, depth: int = 0) -> Polynomial | None:
    """The coefficient of each power of `x`, if `value` is a polynomial in it."""
    if value is x:
        return {1: 1.0}
    if (number := scalar(value)) is not None:
        return {0: number}
    node = m.producer(value, ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Neg, ops.Square, ops.Pow)
    if not node or depth > _DEEPEST:
        return None
    parts = [_polynomial(m, operand, x, depth + 1) for operand in node.inputs]
    a, b = parts[0], parts[-1]
    if a is None or b is None:
        return None
    if node.op in (ops.Add, ops.Sub):
        sign = 1 if node.op is ops.Add else -1
        return {power: a.get(power, 0) + sign * b.get(power, 0) for power in a.keys() | b.keys()}
    if node.op is ops.Pow:
        return _times(a, _times(a, a)) if b == {0: 3} else None
    if node.op is ops.Div:
        return _times(a, {0: 1 / b[0]}) if b.keys() == {0} and b[0] else None
    return _times(a, {0: -1} if node.op is ops.Neg else b)


def _times(a: Polynomial, b: Polynomial) -> Polynomial:
    product: Polynomial = {}
    for i, p in a.items():
        for j, q in b.items():
            product[i + j] = product.get(i + j, 0) + p * q
    return product


def _equals(found: Polynomial, wanted: Polynomial) -> bool:
    """Whether they agree in as many digits as frameworks write their constants with."""
    return found.keys() == wanted.keys() and all(
        abs(found[power] - number) <= 2e-6 * abs(number) for power, number in wanted.items()
    )


def _curve_in(m: Match, gate: Value) -> Node | None:
    """The Erf, Erfc, Tanh or Clip of which the gate is a shifted and scaled form."""
    for _ in range(3):
        node = m.producer(gate)
        if node is None or node.op in (*_GELU_FORMS, ops.Clip):
            return node
        if node.op not in (ops.Add, ops.Mul) or not (found := with_scalar(node)):
            return None
        gate = found[0]
    return None


@recognise_functions.rule(ops.Mul, ops.Div)
def gated_activation(m: Match) -> Replacement:
    """Matches x * gate(x): GELU (Hendrycks and Gimpel 2016) in three spellings, or hard swish."""
    coefficient, values = _factors(m, m.node) if is_float(m.output) else (1, [])
    for x, gate in (values, values[::-1]) if len(values) == 2 else ():
        curve = _curve_in(m, gate) if x.shape == m.output.shape else None
        if not curve or not (inside := _polynomial(m, curve.inputs[0], x)):
            continue
        if m.output.dtype == "float64":
            return m.fail("an activation's constants are matched only to the digits of float32")
        outside = _times(_polynomial(m, gate, curve.output) or {}, {0: coefficient})
        if curve.op is ops.Clip:
            top = curve.attrs["high"] if curve.attrs["low"] == 0 else 0
            wanted = ({0: top / 2, 1: top / 6}, {1: 1 / top}) if top > 0 else ({}, {})
        else:
            wanted = _GELU_FORMS[curve.op]
        if _equals(inside, wanted[0]) and _equals(outside, wanted[1]):
            is_tanh = curve.op is ops.Tanh
            return m.b.hard_swish(x) if curve.op is ops.Clip else m.b.gelu(x, approximate=is_tanh)
        name = "hard swish" if curve.op is ops.Clip else "GELU"
        m.fail(f"the constants around {curve.op.name} {curve.name!r} are not those of {name}")
    return None
