"""Recognises activations and other functions that were written out as arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from moco_nb.canonical import ops
from moco_nb.canonical.activations import GELU_CUBIC, GELU_TANH_SCALE
from moco_nb.ir import Array, Node, Op, Value
from moco_nb.ir.dtypes import float_limits
from moco_nb.passes.matching import (
    at_hand,
    either_order,
    is_float,
    scalar,
    with_constant,
    with_scalar,
)
from moco_nb.rewrite import Match, Replacement, RulePass
from moco_nb.rewrite.bounds import bounds

recognise_functions = RulePass(
    "recognise_functions", "Finds Rsqrt, SquaredDifference, GELU and other activations."
)
_DEEPEST = 6
_GELU_FORMS = {
    ops.Erf: ([math.sqrt(0.5), 0], [0.5, 0.5]),
    ops.Erfc: ([-math.sqrt(0.5), 0], [0.5, 0]),
    ops.Tanh: ([GELU_TANH_SCALE * GELU_CUBIC, 0, GELU_TANH_SCALE, 0], [0.5, 0.5]),
}
"""For each op, the polynomials with which GELU is x * outer(op(inner(x))), inner first."""
_ON_POLYNOMIALS: dict[Op, Callable[..., Array | None]] = {
    ops.Add: np.polyadd,
    ops.Sub: np.polysub,
    ops.Mul: np.convolve,
    ops.Div: lambda a, b: a / b if len(b) == 1 and b[0] else None,
    ops.Neg: np.negative,
    ops.Square: lambda a: np.convolve(a, a),
    ops.Pow: lambda a, b: np.convolve(a, np.convolve(a, a)) if list(b) == [3] else None,
}
_THROUGH_ZERO: dict[Op, Callable[[Any], Any]] = {
    ops.Neg: np.negative,
    ops.Abs: np.abs,
    ops.Relu: lambda y: np.maximum(y, 0),
    ops.Minimum: lambda y: np.minimum(y, 0),
}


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


def _slopes(m: Match, value: Value, depth: int = 0) -> tuple[Value, Any, Any]:
    """The value as a function of some x that is linear on each side of zero: x, and both slopes.

    It looks through sums, constant factors, Relu, Abs and min(y, 0).
    """
    node = m.sole_producer(value) if depth else m.node
    if not node or depth > _DEEPEST:
        return value, 1.0, 1.0
    operands = with_constant(node) if node.op in (ops.Mul, ops.Minimum) else None
    is_at_zero = operands and scalar(operands[1]) == 0
    if node.op in (ops.Add, ops.Sub) and not any(each.const for each in node.inputs):
        (x, *a), (y, *b) = (_slopes(m, each, depth + 1) for each in node.inputs)
        if x is y:
            combine = np.add if node.op is ops.Add else np.subtract
            return x, combine(a[0], b[0]), combine(a[1], b[1])
    elif node.op is ops.Mul and operands and (factor := at_hand(operands[1])) is not None:
        x, below, above = _slopes(m, operands[0], depth + 1)
        return x, below * factor.astype(np.float64), above * factor.astype(np.float64)
    elif node.op in _THROUGH_ZERO and (node.op is not ops.Minimum or is_at_zero):
        x, below, above = _slopes(m, (operands or node.inputs)[0], depth + 1)
        return x, -_THROUGH_ZERO[node.op](-below), _THROUGH_ZERO[node.op](above)
    return value, 1.0, 1.0


@recognise_functions.rule(ops.Add, ops.Sub)
def parametric_relu(m: Match) -> Replacement:
    """Matches a PRelu in any spelling, such as relu(x) + alpha * (x - abs(x)) / 2."""
    if not is_float(m.output) or not any(m.sole_producer(v, ops.Relu) for v in m.inputs):
        return None
    x, below, above = _slopes(m, m.output)
    if x is m.output or x.shape != m.output.shape or np.any(above != 1):
        return None
    if not float_limits(m.output.dtype).hold(below):
        return m.fail(f"as a PRelu, its slopes would not fit in {m.output.dtype}")
    return m.b.leaky_relu(x, np.ravel(below).item()) if np.size(below) == 1 else m.b.prelu(x, below)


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


def _polynomial(m: Match, value: Value, x: Value, depth: int = 0) -> Array | None:
    """The coefficients, from the highest power down, if `value` is a polynomial in `x`."""
    if value is x:
        return np.array([1.0, 0.0])
    if (number := scalar(value)) is not None:
        return np.array([number], float)
    node = m.producer(value, *_ON_POLYNOMIALS)
    if not node or depth > _DEEPEST:
        return None
    parts = [_polynomial(m, operand, x, depth + 1) for operand in node.inputs]
    return None if any(part is None for part in parts) else _ON_POLYNOMIALS[node.op](*parts)


def _equals(found: Array | None, wanted: Sequence[float], factor: float = 1) -> bool:
    """Whether they agree in as many digits as frameworks write their constants with."""
    if found is None or len(found) != len(wanted):
        return False
    return all(abs(a * factor - b) <= 2e-6 * abs(b) for a, b in zip(found.tolist(), wanted))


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
        if not curve or (inside := _polynomial(m, curve.inputs[0], x)) is None:
            continue
        if m.output.dtype == "float64":
            return m.fail("an activation's constants are matched only to the digits of float32")
        top = curve.attrs["high"] if curve.attrs.get("low") == 0 else 0
        hard_swish = ([top / 6, top / 2], [1 / top, 0]) if 0 < top < math.inf else ([], [])
        inner, outer = _GELU_FORMS.get(curve.op, hard_swish)
        outside = _polynomial(m, gate, curve.output)
        if _equals(inside, inner) and _equals(outside, outer, coefficient):
            is_tanh = curve.op is ops.Tanh
            return m.b.hard_swish(x) if curve.op is ops.Clip else m.b.gelu(x, approximate=is_tanh)
        name = "hard swish" if curve.op is ops.Clip else "GELU"
        m.fail(f"the constants around {curve.op.name} {curve.name!r} are not those of {name}")
    return None
