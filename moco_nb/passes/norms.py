"""Recognises LayerNorm, RMSNorm and softmax that were written out as arithmetic."""

from __future__ import annotations

from typing import NamedTuple

from moco_nb.canonical import ops
from moco_nb.ir import Op, Value, dims
from moco_nb.passes.matching import either_order, is_float, with_constant, with_scalar
from moco_nb.rewrite import Match, Replacement, RulePass

recognise_norms = RulePass("recognise_norms", "Finds LayerNorm, instance norm and Softmax.")
recognise_rms_norm = RulePass("recognise_rms_norm", "Finds RMSNorm, for a target that has it.")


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
    return with_scalar(m.producer(root.inputs[0], ops.Add)) if root else None


def _variance(m: Match, value: Value) -> _Statistic | None:
    if floor := m.producer(value, ops.Relu):
        value = floor.inputs[0]
    if difference := m.producer(value, ops.Sub):
        return _difference_of_moments(m, *difference.inputs)
    if not (mean := _reduced(m, value)):
        return None
    square = m.producer(mean.x, ops.Square)
    found = _centred(m, square.inputs[0]) if square else _centred(m, mean.x, ops.SquaredDifference)
    return found if found and found.axes == mean.axes else None


def _difference_of_moments(m: Match, second: Value, first_squared: Value) -> _Statistic | None:
    """Matches mean(y * y) - mean(y) ** 2, where y is x or is x less its mean."""
    y, outer = _mean_square(m, second), m.producer(first_squared, ops.Square)
    if not y or not outer or _reduced(m, outer.inputs[0]) != y:
        return None
    shifted = _centred(m, y.x)
    return shifted if shifted and shifted.axes == y.axes else y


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
