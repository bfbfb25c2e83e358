"""Attention in forms that XNNPACK takes, and whose scores stay in the cache."""

from __future__ import annotations

from moco_nb.canonical import Builder, ops
from moco_nb.ir import Node, Value
from moco_nb.passes.matching import ELEMENTWISE
from moco_nb.rewrite import Match, Replacement
from moco_nb.targets.legalizer import Rules

rules = Rules()
_CACHE_BYTES, _BLOCK_BYTES = 2**23, 2**20
"""Scores that fit in the last level of the cache gain nothing from being cut."""
_MOST_BLOCKS, _LONGEST_CHAIN = 16, 8


@rules.optional(ops.MatMul, only=["float32"])
def attend_in_blocks(m: Match, b: Builder, weights: Value, values: Value) -> Replacement:
    """Takes a few heads at a time from their scores to their results, which also saves memory."""
    size = weights.type.size
    if not size or size * 4 <= _CACHE_BYTES or weights.shape[:-2] != m.output.shape[:-2]:
        return None
    if not (chain := _from_scores(m, weights)):
        return None
    axis = next((axis for axis in range(weights.rank - 2) if weights.static_dim(axis) > 1), None)
    if axis is None:
        return None
    heads, wanted = weights.static_dim(axis), min(size * 4 // _BLOCK_BYTES, _MOST_BLOCKS)
    count = max(n for n in range(1, wanted + 1) if not heads % n)
    if count == 1:
        return None
    parts: dict[Value, list[Value]] = {}

    def part(value: Value, block: int) -> Value:
        own = axis - weights.rank + value.rank
        if value not in parts:
            is_whole = own < 0 or value.shape[own] == 1
            parts[value] = [value] * count if is_whole else list(b.split(value, own, count))
        return parts[value][block]

    results = []
    for block in range(count):
        made: dict[Value, Value] = {}
        for node in (*chain, m.node):
            operands = [made.get(value) or part(value, block) for value in node.inputs]
            made[node.output] = b.redo(node, *operands)
        results.append(made[m.output])
    return b.concat(results, axis)


def _from_scores(m: Match, weights: Value) -> list[Node] | None:
    """The product, the masks and the softmax that make the weights, if nothing else reads them."""
    chain, value = list[Node](), weights
    while len(chain) < _LONGEST_CHAIN and (node := m.sole_producer(value)):
        if not all(_can_split(m, operand) for operand in node.inputs):
            return None
        chain.insert(0, node)
        if node.op is ops.MatMul:
            return chain if any(each.op is ops.Softmax for each in chain) else None
        is_by_row = node.op is ops.Softmax and node.attrs["axis"] == value.rank - 1
        earlier = [x for x in node.inputs if x.shape == value.shape and m.producer(x)]
        if not earlier or not (is_by_row or node.op in ELEMENTWISE):
            return None
        value = earlier[0]
    return None


def _can_split(m: Match, x: Value) -> bool:
    """The parts of a constant that others read whole would be stored twice."""
    if not x.is_static:
        return False
    return not x.const or max(x.static_shape[:-2], default=1) == 1 or not m.is_shared(x)
