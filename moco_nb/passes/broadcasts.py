"""Broadcasts that an elementwise op would do anyway, and dropout masks that keep everything."""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import CANONICAL, ops
from moco_nb.canonical.elementwise import EACH_ELEMENT
from moco_nb.ir import dims
from moco_nb.ir.dtypes import numpy_dtype
from moco_nb.passes.matching import scalar
from moco_nb.rewrite import Match, Replacement, RulePass

sink_broadcasts = RulePass(
    "sink_broadcasts", "Broadcasts after elementwise ops, or not at all; drops idle dropout."
)
_ELEMENTWISE = [op for op in CANONICAL.values() if op.axis_map is EACH_ELEMENT]
_MONOTONIC = ops.Add, ops.Sub, ops.Mul
_LONGEST_CHAIN = 8


@sink_broadcasts.rule(*_ELEMENTWISE)
def broadcast_operand(m: Match) -> Replacement:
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
    """A random draw cannot be computed, but its range may settle the result all the same."""
    chain = [m.node]
    while all(scalar(value) is not None for value in chain[-1].inputs[1:]):
        earlier = m.producer(chain[-1].inputs[0], ops.Clip, *_MONOTONIC)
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
        ends = m.b.const(np.array(limits, numpy_dtype(earlier.output.dtype)))
        for node in reversed(chain):
            ends = m.b.redo(node, ends)
        low, high = ends.array.ravel()
        return m.b.fill(m.output.static_shape, low) if low == high else None
    return None
