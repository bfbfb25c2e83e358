"""Interval analysis: the least and the greatest number that a Canonical tensor can hold."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

import numpy as np

from moco_nb.canonical import Trait, ops, ops_with
from moco_nb.ir import Node, Value
from moco_nb.ir.dtypes import FLOATS, float_limits, numpy_dtype, value_range
from moco_nb.ir.inference import evaluate

Producer: TypeAlias = Callable[[Value], Node | None]
"""Finds the node that makes a value: `Match.canonical_producer`, or `Graph.producers.get`."""

_DEEPEST = 7
_MOST_FOLLOWED = 32
_LARGEST_CONSTANT = 2**22
_MOVES = ops_with(Trait.MOVES)
_WITHIN_FIRST_OPERAND = {*_MOVES, ops.ReduceMean, ops.ReduceMax, ops.ReduceMin, ops.MaxPool}
_ONE_AT_A_TIME = {*_MOVES, *ops_with(Trait.ELEMENTWISE), ops.Concat, ops.Pad}
_TURNING_POINTS = -1.0, -0.0, 0.0
"""A monotonic op takes its extremes where its operands are at their own bounds, or at these."""


class Bounds(NamedTuple):
    """The range of a tensor's elements.

    NaN is ignored. Sums and products of finite numbers are assumed not to overflow.
    """

    low: float
    high: float

    @property
    def is_finite(self) -> bool:
        """Whether no element can be infinite."""
        return -math.inf < self.low and self.high < math.inf


def bounds(producer: Producer, value: Value) -> Bounds:
    """The range of a value, as far as the few nodes before it show.

    A graph's inputs may be infinite. What a layer computes is assumed to be finite.
    """
    known: dict[Value, Bounds] = {}

    def of(value: Value, depth: int) -> Bounds:
        if value in known:
            return known[value]
        if value.const:
            return known.setdefault(value, _of_constant(value))
        if value.type.dtype not in FLOATS or not (node := producer(value)):
            return Bounds(*value_range(value.type.dtype or "float32"))
        found = depth < _DEEPEST and _of_node(node, lambda operand: of(operand, depth + 1))
        return known.setdefault(value, found or _any_finite(value))

    return of(value, 0)


def arithmetic_before(producer: Producer, values: Iterable[Value]) -> list[Node]:
    """The nearest nodes that compute or move these floats one element at a time."""
    pending, found = list(values), dict[Node, None]()
    for value in pending:
        node = producer(value) if value.type.dtype in FLOATS else None
        if node and node.op in _ONE_AT_A_TIME and node not in found and len(found) < _MOST_FOLLOWED:
            found[node] = None
            pending += filter(None, node.inputs)
    return list(found)


def largest_constant(nodes: Iterable[Node]) -> float:
    """The greatest magnitude among the float constants that these nodes read, such as a mask's."""
    operands = (v for node in nodes for v in node.inputs if v and v.type.dtype in FLOATS)
    known = (_of_constant(v) for v in operands if v.const and 0 < v.const.size <= _LARGEST_CONSTANT)
    return max((max(-low, high) for low, high in known), default=0.0)


def _any_finite(value: Value) -> Bounds:
    if value.dtype not in FLOATS:
        return Bounds(*value_range(value.dtype))
    largest = float_limits(value.dtype).largest
    return Bounds(-largest, largest)


def _of_constant(value: Value) -> Bounds:
    if value.dtype not in FLOATS or not 0 < (value.type.size or 0) <= _LARGEST_CONSTANT:
        return _any_finite(value)
    extremes = (float(extreme.reduce(value.array, None)) for extreme in (np.fmin, np.fmax))
    return Bounds(*extremes)


def _of_node(node: Node, of: Callable[[Value], Bounds]) -> Bounds | None:
    if node.op in _WITHIN_FIRST_OPERAND:
        return of(node.inputs[0])
    if node.op in (ops.Where, ops.Concat):
        lows, highs = zip(*map(of, node.inputs[node.op is ops.Where :]))
        return Bounds(min(lows), max(highs))
    if node.op in (ops.ReduceSum, ops.AvgPool):
        # These may combine no elements at all, which gives zero.
        terms, finite = of(node.inputs[0]), _any_finite(node.output)
        low = 0 if terms.low >= 0 else min(terms.low, finite.low)
        return Bounds(low, 0 if terms.high <= 0 else max(terms.high, finite.high))
    if node.op is ops.SquaredDifference:
        is_finite = all(of(operand).is_finite for operand in node.inputs)
        return Bounds(0, _any_finite(node.output).high if is_finite else math.inf)
    if Trait.MONOTONIC in node.op.traits:
        return _at_corners(node, [of(operand) for operand in node.inputs])
    return None


def _at_corners(node: Node, operands: list[Bounds]) -> Bounds | None:
    """Evaluates the op in its own dtype, so that the bounds round and underflow as it does."""
    if node.op is ops.Pow and operands[0].low < 0 and operands[1].low != operands[1].high:
        return None
    points = [
        [*each, *(p for p in _TURNING_POINTS if each.low <= p <= each.high)] for each in operands
    ]
    dtypes = [v.dtype if v.dtype in FLOATS else "float64" for v in node.inputs]
    corners = zip(*itertools.product(*points))
    arrays = [np.array(row, numpy_dtype(dtype)) for row, dtype in zip(corners, dtypes)]
    (results,) = evaluate(node.op, arrays, node.attrs, [node.output.dtype])
    numbers = [number for number in map(float, results) if not math.isnan(number)]
    if not numbers:
        return None
    if all(operand.is_finite for operand in operands) and _can_only_overflow(node, operands[-1]):
        finite = _any_finite(node.output)
        return Bounds(max(min(numbers), finite.low), min(max(numbers), finite.high))
    return Bounds(min(numbers), max(numbers))


def _can_only_overflow(node: Node, last_operand: Bounds) -> bool:
    """Whether the op is infinite only for operands that are huge already."""
    if node.op is ops.Div:
        return not last_operand.low <= 0 <= last_operand.high
    if node.op is ops.Pow:
        return last_operand.low >= 0
    return node.op not in (ops.Rsqrt, ops.Exp, ops.Log, ops.Log1p, ops.Cast)
