"""Stores one matrix where some nodes read it and others read its transpose."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from moco_nb.canonical import ops
from moco_nb.ir import Constant, Graph
from moco_nb.ir.sharing import ConstantPool
from moco_nb.rewrite import Match, Replacement, RulePass

tie_weights = RulePass("tie_weights", "Stores a matrix once where its transpose is used too.")
_FEWEST_WEIGHTS = 1024


@tie_weights.rule(ops.Dense)
def transposed_weights(m: Match) -> Replacement:
    """A matrix product can take the weights in the other order, where a dense layer cannot."""
    x, weights, bias = m.inputs
    if not m.weights.may_be_shared or not weights.const or weights.const.size < _FEWEST_WEIGHTS:
        return None
    pool = m.weights.pool
    stored = m.cached(_stored_orders, pool, m.signatures).get(pool.weight_key(weights.const))
    if stored in (None, pool.data_key(weights.const)):
        return None
    matrix = m.b.transpose(weights, (1, 0))
    if not matrix.const or pool.data_key(matrix.const) is not stored:
        return None
    matrix.name = weights.name
    return m.b.matmul(x, matrix) + bias if bias else m.b.matmul(x, matrix)


def _stored_orders(pool: ConstantPool, graphs: Sequence[Graph]) -> dict[Constant, Constant]:
    """For the `weight_key` of each weight that is read in two orders, the `data_key` to store.

    That is the order of a node that has no choice, or else the order of most dense layers.
    """
    votes = defaultdict[Constant, Counter[Constant]](Counter)
    for node in (node for graph in graphs for node in graph.walk()):
        for value in node.inputs:
            if value and (const := value.const) and const.size >= _FEWEST_WEIGHTS:
                count = 1 if node.op is ops.Dense else 2**32
                votes[pool.weight_key(const)][pool.data_key(const)] += count
    return {key: orders.most_common()[0][0] for key, orders in votes.items() if len(orders) > 1}
