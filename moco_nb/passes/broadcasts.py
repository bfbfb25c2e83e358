"""Broadcasts that an elementwise op would do anyway, and dropout masks that keep everything."""

from __future__ import annotations

from moco_nb.canonical import ops
from moco_nb.ir import Node, Value, dims
from moco_nb.passes.matching import ELEMENTWISE, scalar
from moco_nb.rewrite import Match, Replacement, RulePass

sink_broadcasts = RulePass(
    "sink_broadcasts", "Broadcasts after elementwise ops, or not at all; drops idle dropout."
)
_LONGEST_CHAIN, _MONOTONIC = 9, (ops.Clip, ops.Add, ops.Sub, ops.Mul)


@sink_broadcasts.rule(ops.MatMul)
def broadcast_matrices(m: Match) -> Replacement:
    """A matrix product broadcasts its leading axes itself."""
    for position, other in enumerate(m.inputs[::-1]):
        spread = m.producer(position, ops.BroadcastTo)
        if not spread or (small := spread.inputs[0]).shape[-2:] != spread.output.shape[-2:]:
            continue
        if dims.broadcast(small.shape[:-2], other.shape[:-2]) == m.output.shape[:-2]:
            if small.const and small.rank <= other.rank and set(small.shape[:-2]) == {1}:
                small = m.b.squeeze(small, range(small.rank - 2))
            return m.redo(other, small) if position else m.redo(small)
    return None


@sink_broadcasts.rule(*ELEMENTWISE)
def broadcast_operand(m: Match) -> Replacement:
    """An elementwise op broadcasts its operands itself, or can run before the broadcast."""
    for position in range(len(m.inputs)):
        if not (spread := m.producer(position, ops.BroadcastTo)):
            continue
        operands = list(m.inputs)
        small = operands[position] = spread.inputs[0]
        if dims.broadcast(*(value.shape for value in operands)) == m.output.shape:
            return m.redo(*operands)
        if all(value is small or value.shape == () for value in operands):
            return m.b.redo(spread, m.redo(*operands))
    return None


@sink_broadcasts.rule(ops.Floor, ops.GreaterEqual, ops.Greater, ops.Less, ops.LessEqual)
def decided_by_range(m: Match) -> Replacement:
    """A random draw cannot be converted, but its range may decide the result all the same.

    That is so for the mask of a dropout layer that keeps everything.
    """
    if not (extremes := _extremes_of_draw(m, m.node)):
        return None
    low, high = extremes.array.ravel()
    return m.b.fill(m.output.static_shape, low) if low == high else None


def _extremes_of_draw(m: Match, node: Node, depth: int = 0) -> Value | None:
    """The node's results on the two limits of a draw, if only scalars have been applied since."""
    x, *others = [value for value in node.inputs if scalar(value) is None] or node.inputs
    if others or depth > _LONGEST_CHAIN or not (earlier := m.producer(x)):
        return None
    if node.op is ops.Clip and earlier.blocker:
        return m.b.const([node.attrs["low"], node.attrs["high"]], x.dtype)
    inner = _extremes_of_draw(m, earlier, depth + 1) if earlier.op in _MONOTONIC else None
    return inner and m.b.redo(node.with_inputs({x: inner}))
