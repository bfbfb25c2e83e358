"""Keeps weights as the source stores them, where constant folding would widen or copy them.

These rules run before `fold_constants`, while the nodes that compute the weights are still there.
"""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import ops
from moco_nb.ir import Graph, Quantization
from moco_nb.ir.dtypes import float_limits, value_range
from moco_nb.passes.layer_fusion import channel_axis
from moco_nb.passes.matching import LAYERS, RESHAPES, at_hand, either_order
from moco_nb.passes.movement import move_before_widening
from moco_nb.rewrite import GraphPass, Log, Match, Replacement, RulePass

_FEWEST_WEIGHTS = 1024
_NORMAL = float_limits("float32")
"""Runtimes take only positive, normal numbers as scales."""
_rules = RulePass("keep_stored_weights", "Keeps folding from widening or copying weights.")


def _keep_stored_weights(graph: Graph, log: Log) -> Graph:
    """Most graphs cast and scale no large matrices, and are spared the sweep."""
    consts = [n.output.const for n in graph.nodes if n.op in (ops.Cast, ops.Mul, ops.Div)]
    has_any = any(c and c.size >= _FEWEST_WEIGHTS and c.size not in c.shape for c in consts)
    return _rules.run(graph, log) if has_any else graph


keep_stored_weights = GraphPass(_rules.name, _rules.description, _keep_stored_weights)


@_rules.rule(ops.Cast)
def cast_weights(m: Match) -> Replacement:
    """Dequantize is never folded, and runtimes apply it to a constant only once."""
    (x,) = m.inputs
    if not x.const or x.const.size < _FEWEST_WEIGHTS or m.output.dtype != "float32":
        return None
    if x.dtype == "uint8":  # XNNPACK reads per-channel weights only as int8.
        signed = m.b.bitcast(m.b.bitwise_xor(x, 128), "int8")
        signed.name = x.name
        return m.b.dequantize(signed, Quantization(1, -128))
    if x.dtype == "int8":
        return m.b.dequantize(x, Quantization(1))
    return m.b.dequantize(x) if x.dtype == "float16" else None


@_rules.rule(ops.Transpose, *RESHAPES)
def moved_weights(m: Match) -> Replacement:
    """Only a node after `cast_weights` has a constant output and a Dequantize for its input."""
    return move_before_widening(m) if m.output.const else None


@_rules.rule(ops.Sub, ops.Mul)
def scaled_weights(m: Match) -> Replacement:
    """After `cast_weights`, a subtraction is the zero point and a product is the scale."""
    if not m.output.const:
        return None
    is_scale = m.node.op is ops.Mul
    for weights, other in either_order(m.node) if is_scale else [m.inputs]:
        node, numbers = m.producer(weights, ops.Dequantize), at_hand(other)
        old = node and node.attrs["quantization"]
        if not node or not old or numbers is None or weights.shape != m.output.shape:
            continue
        axes = {a for a, n in enumerate(numbers.shape, weights.rank - numbers.ndim) if n != 1}
        axes |= {old.axis} - {None}
        numbers, low, high = numbers.ravel(), *value_range(node.inputs[0].dtype)
        if is_scale:
            fits, parameters = numbers == numbers.clip(*_NORMAL), (numbers, old.zero_points)
        else:
            points = numbers + old.zero_points
            fits, parameters = points == points.round().clip(low, high), (old.scales, points)
        if len(axes) < 2 and fits.all() and (old.scales == 1).all():
            scales, points = np.broadcast_arrays(*parameters)
            axis = min(axes, default=None)
            return m.b.redo(node, quantization=Quantization(scales, points, axis))
    return None


@_rules.rule(*LAYERS, ops.MatMul)
def scaled_shared_weights(m: Match) -> Replacement:
    """Scales the layer's output instead. `fold_into_layers` undoes that where it costs no room."""
    move = m.producer(1, ops.Transpose)
    scaling = m.producer(move.inputs[0] if move else 1, ops.Mul, ops.Div)
    if not scaling or not scaling.output.const or m.output.const or m.output.dtype != "float32":
        return None
    is_swapped = scaling.op is ops.Mul and scaling.inputs[0].shape != scaling.output.shape
    weights, factor = either_order(scaling)[is_swapped]
    is_large = weights.const and weights.const.size >= _FEWEST_WEIGHTS
    if not is_large or weights.shape != scaling.output.shape or not m.is_shared(weights):
        return None
    factor = m.b.at_rank(factor, weights.rank)
    if move:
        weights, factor = m.b.redo(move, weights), m.b.redo(move, factor)
    is_layer = m.node.op in LAYERS
    if factor.type.size != factor.shape[0 if is_layer else -1 - m.attrs["transpose_y"]]:
        return None
    y, axis = m.redo(m.inputs[0], weights, *[None] * is_layer), channel_axis(m.node)
    y = m.b.apply(scaling.op, y, m.b.along(m.b.reshape(factor, [-1]), axis, y.rank))
    return y + m.b.along(m.inputs[2], axis, y.rank) if is_layer and m.inputs[2] else y
