"""Recognises activations, norms and other functions that were written out as arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from moco_nb.canonical import ops
from moco_nb.canonical.functions import GELU_CUBIC, GELU_TANH_SCALE
from moco_nb.ir import Array, Node, Op, Value, dims
from moco_nb.ir.dtypes import float_limits
from moco_nb.ir.inference import evaluate
from moco_nb.passes.matching import (
    ELEMENTWISE,
    REDUCTIONS,
    at_hand,
    either_order,
    is_float,
    scalar,
    with_constant,
)
from moco_nb.rewrite import Match, Replacement, RulePass
from moco_nb.rewrite.bounds import bounds

recognise_functions = RulePass(
    "recognise_functions", "Finds Rsqrt, SquaredDifference, GELU and other activations."
)
recognise_norms = RulePass("recognise_norms", "Finds LayerNorm, instance norm and Softmax.")
recognise_rms_norm = RulePass("recognise_rms_norm", "Finds RMSNorm, for a target that has it.")
_DEEPEST = 6
_GELU_FORMS = {
    ops.Erf: ([math.sqrt(0.5), 0], [0.5, 0.5]),
    ops.Erfc: ([-math.sqrt(0.5), 0], [0.5, 0]),
    ops.Tanh: ([GELU_TANH_SCALE * GELU_CUBIC, 0, GELU_TANH_SCALE, 0], [0.5, 0.5]),
}
"""For each op, the polynomials with which GELU is x * outer(op(inner(x))), inner first."""
_CONSTANT_ERRORS = {"float16": 2**-10, "bfloat16": 2**-7}
"""A coefficient may be the product of two constants, each rounded to the dtype."""
_ON_POLYNOMIALS: dict[Op, Callable[..., Array | None]] = {
    ops.Add: np.polyadd,
    ops.Sub: np.polysub,
    ops.Mul: np.convolve,
    ops.Div: lambda a, b: a / b if len(b) == 1 and b[0] else None,
    ops.Neg: np.negative,
    ops.Square: lambda a: np.convolve(a, a),
    ops.Pow: lambda a, b: np.convolve(a, np.convolve(a, a)) if list(b) == [3] else None,
}
_THROUGH_ZERO = ops.Add, ops.Sub, ops.Neg, ops.Abs, ops.Relu


def _with_scalar(node: Node | None) -> tuple[Value, float] | None:
    """The run-time operand and the number of a float `x op number`."""
    operands = with_constant(node) if node and is_float(node.output) else None
    number = scalar(operands[1]) if operands else None
    return None if not operands or number is None else (operands[0], number)


@recognise_functions.rule(ops.Pow)
def known_power(m: Match) -> Replacement:
    if not (found := _with_scalar(m.node)):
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
    """The operand and the range of a node that clamps floats."""
    if node and node.op in (ops.Relu, ops.Clip) and is_float(node.output):
        return node.inputs[0], node.attrs.get("low", 0.0), node.attrs.get("high", math.inf)
    if not node or node.op not in (ops.Maximum, ops.Minimum) or not (found := _with_scalar(node)):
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
        scaled = _with_scalar(m.sole_producer(other, ops.Mul))
        if scaled and scaled[0] is x and 0 < scaled[1] < 1:
            return m.b.leaky_relu(x, scaled[1])
    return None


def _at_units(m: Match, value: Value, depth: int = 0) -> tuple[Value, Any, Any]:
    """The value as f(x), where f is linear on each side of zero. Gives x, f(-1) and f(1)."""
    node = m.sole_producer(value) if depth else m.node
    if node and depth <= _DEEPEST and _keeps_linear(node):
        numbers = [each.array.astype(np.float64) for each in node.inputs if each.const]
        xs, *ends = zip(*[_at_units(m, each, depth + 1) for each in node.inputs if not each.const])
        if len(set(xs)) == 1:
            low, high = (evaluate(node.op, [*end, *numbers], {}, ["float64"])[0] for end in ends)
            return xs[0], low, high
    return value, np.array(-1.0), np.array(1.0)


def _keeps_linear(node: Node) -> bool:
    """Whether it is a sum, a constant factor, Neg, Abs, Relu or min(y, 0)."""
    if node.op in (ops.Mul, ops.Minimum) and (pair := with_constant(node)):
        return at_hand(pair[1]) is not None if node.op is ops.Mul else scalar(pair[1]) == 0
    return node.op in _THROUGH_ZERO and not any(each.const for each in node.inputs)


@recognise_functions.rule(ops.Add, ops.Sub)
def parametric_relu(m: Match) -> Replacement:
    """Matches a PRelu in any spelling, such as relu(x) + alpha * (x - abs(x)) / 2."""
    if not is_float(m.output) or not any(m.sole_producer(v, ops.Relu) for v in m.inputs):
        return None
    x, low, high = _at_units(m, m.output)
    if x is m.output or x.shape != m.output.shape or np.any(high != 1):
        return None
    if not float_limits(m.output.dtype).hold(low):
        return m.fail(f"as a PRelu, its slopes would not fit in {m.output.dtype}")
    return m.b.leaky_relu(x, 0 - low.item()) if low.size == 1 else m.b.prelu(x, 0 - low)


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
        return np.array([number], float) if math.isfinite(number) else None
    node = m.producer(value, *_ON_POLYNOMIALS)
    if not node or depth > _DEEPEST:
        return None
    parts = [_polynomial(m, operand, x, depth + 1) for operand in node.inputs]
    return None if any(part is None for part in parts) else _ON_POLYNOMIALS[node.op](*parts)


def _equals(found: Array | None, wanted: Sequence[float], dtype: str, factor: float = 1) -> bool:
    """Whether they agree in as many digits as frameworks write their constants with."""
    if found is None or len(found) != len(wanted):
        return False
    share = _CONSTANT_ERRORS.get(dtype, 2e-6)
    return all(abs(a * factor - b) <= share * abs(b) for a, b in zip(found.tolist(), wanted))


def _curve_in(m: Match, gate: Value, depth: int = 0) -> Node | None:
    """The Erf, Erfc, Tanh or Clip of which the gate is a shifted and scaled form."""
    if depth < 2 and (found := _with_scalar(m.producer(gate, ops.Add, ops.Mul))):
        return _curve_in(m, found[0], depth + 1)
    return m.producer(gate, *_GELU_FORMS, ops.Clip)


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
        if _equals(inside, inner, x.dtype) and _equals(outside, outer, x.dtype, coefficient):
            is_tanh = curve.op is ops.Tanh
            return m.b.hard_swish(x) if curve.op is ops.Clip else m.b.gelu(x, approximate=is_tanh)
        name = "hard swish" if curve.op is ops.Clip else "GELU"
        m.fail(f"the constants around {curve.op.name} {curve.name!r} are not those of {name}")
    return None


@recognise_norms.rule(ops.Div)
def mean_from_sum(m: Match) -> Replacement:
    total, found = m.sole_producer(0, ops.ReduceSum), _with_scalar(m.node)
    if not total or not found:
        return None
    x, axes = total.inputs[0], total.attrs["axes"]
    is_mean = found[1] == dims.product([x.shape[axis] for axis in axes]) != 0
    return m.b.reduce_mean(x, axes, total.attrs["keepdims"]) if is_mean else None


@recognise_norms.rule(ops.Unsqueeze)
def statistics_keep_their_axes(m: Match) -> Replacement:
    """JAX puts the reduced axes back only after its arithmetic on a mean or a variance."""

    def kept(value: Value, depth: int) -> Value | None:
        node = m.producer(value)
        if not node or depth > _DEEPEST:
            return value if value.const and not value.rank else None
        if node.op in REDUCTIONS:
            is_undone = node.attrs["axes"] == m.attrs["axes"] and not node.attrs["keepdims"]
            return m.b.redo(node, keepdims=True) if is_undone else None
        operands = [kept(x, depth + 1) for x in node.inputs] if node.op in ELEMENTWISE else [None]
        return m.b.redo(node, *operands) if all(operands) else None

    return kept(m.inputs[0], 0) if is_float(m.output) else None


class _Statistic(NamedTuple):
    """The tensor that a mean or a variance is taken of, and the axes that it is taken over."""

    x: Value
    axes: tuple[int, ...]


class _Spread(NamedTuple):
    """The factor scale / sqrt(variance + epsilon)."""

    of: _Statistic
    epsilon: float
    scale: Value | None = None


def _reduced(m: Match, value: Value, op: Op = ops.ReduceMean) -> _Statistic | None:
    node = m.producer(value, op)
    keeps_rank = node and node.attrs["keepdims"]
    return _Statistic(node.inputs[0], node.attrs["axes"]) if node and keeps_rank else None


def _centred(m: Match, y: Value, op: Op = ops.Sub, by: Op = ops.ReduceMean) -> _Statistic | None:
    """Matches y = x - mean(x), or the same with another op or reduction."""
    node = m.producer(y, op)
    mean = _reduced(m, node.inputs[1], by) if node else None
    return mean if node and mean and mean.x is node.inputs[0] else None


def _mean_square(m: Match, value: Value) -> _Statistic | None:
    mean = _reduced(m, value)
    square = mean and m.producer(mean.x, ops.Square)
    return _Statistic(square.inputs[0], mean.axes) if mean and square else None


def _under_root(m: Match, value: Value, op: Op) -> tuple[Value, float] | None:
    """Matches sqrt(y + epsilon) as the operand of a Div, or its reciprocal as that of a Mul."""
    root = m.producer(value, ops.Sqrt if op is ops.Div else ops.Rsqrt)
    return _with_scalar(m.producer(root.inputs[0], ops.Add)) if root else None


def _variance(m: Match, value: Value) -> _Statistic | None:
    """Matches mean((x - mean(x)) ** 2), or mean(y * y) - mean(y) ** 2 with y = x or x - mean(x)."""
    if floor := m.producer(value, ops.Relu):
        value = floor.inputs[0]
    if moments := m.producer(value, ops.Sub):
        y, outer = _mean_square(m, moments.inputs[0]), m.producer(moments.inputs[1], ops.Square)
        if not y or not outer or _reduced(m, outer.inputs[0]) != y:
            return None
        return shifted if (shifted := _centred(m, y.x)) and shifted.axes == y.axes else y
    if not (mean := _reduced(m, value)):
        return None
    square = m.producer(mean.x, ops.Square)
    found = _centred(m, square.inputs[0]) if square else _centred(m, mean.x, ops.SquaredDifference)
    return found if found and found.axes == mean.axes else None


def _spread(m: Match, value: Value, op: Op = ops.Mul) -> _Spread | None:
    scale = None
    if op is ops.Mul and (scaling := m.producer(value, ops.Mul)):
        value, scale = next(((a, b) for a, b in either_order(scaling) if b.const), (value, None))
    shifted = _under_root(m, value, op)
    variance = shifted and _variance(m, shifted[0])
    return _Spread(variance, shifted[1], scale) if shifted and variance else None


def _layer_norm(m: Match, spread: _Spread, offset: Value | None = None) -> Value | None:
    x, axes = spread.of
    shapes = [value.shape for value in (x, spread.scale, offset) if value]
    if not is_float(x) or dims.broadcast(*shapes) != x.shape:
        return m.fail("a LayerNorm needs floats, and a scale and an offset no larger than its data")
    return m.b.layer_norm(x, spread.scale, offset, axes, spread.epsilon)


@recognise_norms.rule(ops.Mul, ops.Div)
def centred_and_scaled(m: Match) -> Replacement:
    """Matches (x - mean) * rsqrt(variance + epsilon), or the same with a division."""
    for centred, other in either_order(m.node):
        if statistic := _centred(m, centred):
            spread = _spread(m, other, m.node.op)
            if spread and spread.of == statistic:
                return _layer_norm(m, spread)
            if m.producer(other, ops.Rsqrt, ops.Sqrt, ops.Add):
                m.fail("unlike a LayerNorm, it does not divide by sqrt(its variance + a constant)")
    return None


@recognise_norms.rule(ops.Add)
def batch_normalization_form(m: Match) -> Replacement:
    """Matches x * spread + (offset - mean * spread), as tf.nn.batch_normalization writes it."""
    for left, right in either_order(m.node):
        scaled, shift = m.producer(left, ops.Mul), m.producer(right, ops.Sub)
        correction = shift and shift.inputs[0].const and m.producer(shift.inputs[1], ops.Mul)
        if not scaled or not shift or not correction:
            continue
        for x, factor in either_order(scaled):
            spread = _spread(m, factor)
            means = (_reduced(m, a) for a, b in either_order(correction) if b is factor)
            if spread and spread.of.x is x and spread.of in means:
                return _layer_norm(m, spread, shift.inputs[0])
    return None


@recognise_norms.rule(ops.Mul, ops.Add)
def scale_or_offset(m: Match) -> Replacement:
    """A LayerNorm takes a constant scale after it, and then a constant offset."""
    operands = with_constant(m.node)
    if not operands or not (norm := m.fusable_producer(operands[0], ops.LayerNorm)):
        return None
    (x, scale, offset), const = norm.inputs, operands[1]
    if offset or (scale and m.node.op is ops.Mul):
        return m.fail(f"LayerNorm {norm.name!r} has {'an offset' if offset else 'a scale'} already")
    return m.b.redo(norm, x, scale, const) if m.node.op is ops.Add else m.b.redo(norm, x, const)


@recognise_rms_norm.rule(ops.Mul, ops.Div)
def rms_norm(m: Match) -> Replacement:
    """Matches x * rsqrt(mean(x * x) + epsilon) (Zhang and Sennrich 2019), and then its scale."""
    for x, other in either_order(m.node):
        norm = m.node.op is ops.Mul and other.const and m.fusable_producer(x, ops.RMSNorm)
        if norm and not norm.inputs[1] and x.shape == m.output.shape:
            return m.b.redo(norm, norm.inputs[0], other)
        shifted = _under_root(m, other, m.node.op)
        power = shifted and _mean_square(m, shifted[0])
        # With a centred x, this is a LayerNorm.
        if shifted and power and power.x is x and not _centred(m, x):
            return m.b.rms_norm(x, None, power.axes, shifted[1])
    return None


@recognise_norms.rule(ops.Div)
def softmax(m: Match) -> Replacement:
    """Matches exp(x - max(x)) divided by its sum."""
    powers, total = m.producer(0, ops.Exp), _reduced(m, m.inputs[1], ops.ReduceSum)
    if not powers or not total or total.x is not powers.output:
        return None
    shifted = _centred(m, powers.inputs[0], by=ops.ReduceMax)
    if not shifted or shifted.axes != total.axes or len(total.axes) != 1:
        return m.fail("a Softmax subtracts the maximum, and takes it and the sum over one axis")
    return m.b.softmax(shifted.x, total.axes[0])


@recognise_norms.rule(ops.Sub)
def log_softmax(m: Match) -> Replacement:
    """Matches y - log(sum(exp(y))), where y = x - max(x)."""
    logarithm, shifted = m.producer(1, ops.Log), _centred(m, m.inputs[0], by=ops.ReduceMax)
    total = logarithm and _reduced(m, logarithm.inputs[0], ops.ReduceSum)
    powers = total and m.producer(total.x, ops.Exp)
    if not shifted or not total or not powers or powers.inputs[0] is not m.inputs[0]:
        return None
    is_one_axis = shifted.axes == total.axes and len(total.axes) == 1
    return m.b.log_softmax(shifted.x, total.axes[0]) if is_one_axis else None
