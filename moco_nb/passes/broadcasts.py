"""Broadcasts that an elementwise op would do anyway, and dropout masks that keep everything."""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import ops
from moco_nb.ir import dims
from moco_nb.ir.dtypes import numpy_dtype
from moco_nb.passes.matching import ELEMENTWISE, scalar
from moco_nb.rewrite import Match, Replacement, RulePass

sink_broadcasts = RulePass(
    "sink_broadcasts", "Broadcasts after elementwise ops, or not at all; drops idle dropout."
)
_LONGEST_CHAIN = 8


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
    chain = [m.node]
    while all(scalar(value) is not None for value in chain[-1].inputs[1:]):
        earlier = m.producer(chain[-1].inputs[0], ops.Clip, ops.Add, ops.Sub, ops.Mul)
        if not earlier or len(chain) > _LONGEST_CHAIN:
            return None
        if earlier.op is not ops.Clip:
            is_swapped = earlier.op is not ops.Sub and earlier.inputs[0].const
            chain.append(earlier.replace(inputs=earlier.inputs[::-1]) if is_swapped else earlier)
            continue
        draw = m.producer(earlier.inputs[0])
        if not draw or not draw.blocker:
            return None
        limits = earlier.attrs["low"], earlier.attrs["high"]
        extremes = m.b.const(np.array(limits, numpy_dtype(earlier.output.dtype)))
        for node in reversed(chain):
            extremes = m.b.redo(node, extremes)
        low, high = extremes.array.ravel()
        return m.b.fill(m.output.static_shape, low) if low == high else None
    return None
