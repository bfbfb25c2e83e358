"""Takes back the constant folding that would make a file much larger than its source."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from moco_nb.canonical import Builder, Trait, ops, ops_with
from moco_nb.ir import Constant, Graph, Node, Value
from moco_nb.ir.constant import unbroadcast
from moco_nb.ir.inference import EAGER_BYTES, folded_op
from moco_nb.ir.sharing import ConstantPool
from moco_nb.passes.matching import ELEMENTWISE
from moco_nb.rewrite import Match, Replacement, RulePass

unfold_constants = RulePass(
    "unfold_constants", "Broadcasts and tiles constants at run time, if they would bloat the file."
)
_ALLOWED_SHARE, _ALLOWED_BYTES = 0.05, 2**15
"""Expanded constants may add this share of the file's other weights, and this many bytes more."""
_MOST_PASSES = 4
"""Computing a constant at run time may write this many times as many elements as it has."""
_CHEAP_OPS = {ops.BroadcastTo, ops.Tile, ops.Concat, ops.Pad, ops.Cast, ops.Where}
_CHEAP_OPS |= {ops.Add, ops.Sub, ops.Mul, *ops_with(Trait.COMPARISON)}
_CHEAP_DTYPES, _HIGHEST_RANK = {"float32", "int32", "int64", "bool"}, 4
"""Every target computes those ops exactly in these dtypes, up to this rank."""


@unfold_constants.rule()
def expanded_operand(m: Match) -> Replacement:
    """Replaces operands with the ops that expand them from their stored form."""
    if not (operands := _expandable_operands(m.node)):
        return None
    chosen = m.cached(_worth_unfolding, m.weights.pool, m.signatures)
    computed = {
        value: _computed(m.b, value.const)
        for value in operands
        if value.const and m.weights.pool.key(value.const) in chosen
    }
    inputs = [computed.get(value, value) for value in m.inputs]
    return m.become(m.node.op, *inputs, **m.attrs) if computed else None


def _expandable_operands(node: Node) -> list[Value]:
    """The large constants that the node reads whole, with the same kernel as if they varied."""
    if node.op in ELEMENTWISE or node.op in (ops.Concat, ops.While):
        operands = node.inputs
    elif node.op is ops.MatMul:
        operands = tuple([value for value in node.inputs if len(value.type.shape or ()) > 2])
    else:
        operands = node.inputs[: node.op in (ops.ScatterND, ops.UpdateSlice)]
    return [value for value in operands if value.const and value.const.nbytes > EAGER_BYTES]


def _worth_unfolding(pool: ConstantPool, graphs: Sequence[Graph]) -> set[object]:
    """The keys of the fewest constants that must go for the file to stay near its source's size."""
    nodes = [node for graph in graphs for node in graph.walk()]
    expandable = {pool.key(const): const for const in _constants(nodes, _expandable_operands)}
    savings = {key: _saving(const) for key, const in expandable.items()}
    if (growth := sum(savings.values())) <= _ALLOWED_BYTES:
        return set()
    stored = sum(const.nbytes for const in set(map(pool.data_key, _constants(nodes))))
    allowed, chosen = _ALLOWED_BYTES + _ALLOWED_SHARE * (stored - growth), set[object]()
    for key in sorted(savings, key=lambda key: -savings[key]):
        if growth > allowed:
            growth -= savings[key]
            chosen.add(key)
    return chosen


def _constants(
    nodes: Sequence[Node], operands: Callable[[Node], Sequence[Value]] = lambda node: node.inputs
) -> list[Constant]:
    return [value.const for node in nodes for value in operands(node) if value and value.const]


def _saving(const: Constant) -> int:
    """The bytes saved by computing the constant at run time, or 0 if that would be slow."""
    b = Builder()
    is_computed = not _computed(b, const).const
    nodes = [node for node in b.nodes if not node.output.const]
    if not is_computed or sum(n.output.type.size or 0 for n in nodes) > _MOST_PASSES * const.size:
        return 0
    return max(const.nbytes - sum(each.nbytes for each in set(_constants(nodes))), 0)


def _computed(b: Builder, const: Constant) -> Value:
    """Emits the ops that the constant was folded from, from the first one that made it grow."""
    if const.nbytes <= EAGER_BYTES or not _is_cheap(const):
        return Value.constant(const.without_growth())
    if not const.steps and (compact := unbroadcast(const.numpy())).size < const.size:
        return b.broadcast_to(_computed(b, Constant.of(compact)), const.shape)
    function, arguments = const.computation or (None, ())
    if function in (np.reshape, np.transpose):
        move = b.reshape if function is np.reshape else b.transpose
        return move(_computed(b, arguments[0]), arguments[1])
    if function is folded_op and arguments[0] in _CHEAP_OPS:
        op, attrs, _, *operands = arguments
        is_broadcast = all(n in (1, whole) for n, whole in zip(operands[0].shape, const.shape))
        if op is ops.Tile and is_broadcast:
            return b.broadcast_to(_computed(b, operands[0]), const.shape)
        if all(map(_is_cheap, filter(None, operands))):
            return b.apply(op, *[each and _computed(b, each) for each in operands], **dict(attrs))
    return Value.constant(const.without_growth())


def _is_cheap(const: Constant) -> bool:
    return const.dtype in _CHEAP_DTYPES and len(const.shape) <= _HIGHEST_RANK
