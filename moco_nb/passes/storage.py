"""Keeps a file as small as its source, where folding would widen, copy or expand a constant."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from moco_nb.canonical import Builder, Trait, ops, ops_with
from moco_nb.ir import Constant, Graph, Node, Quantization, Value
from moco_nb.ir.constant import unbroadcast
from moco_nb.ir.dtypes import float_limits, value_range
from moco_nb.ir.graph import reachable
from moco_nb.ir.inference import EAGER_BYTES, folded_op
from moco_nb.ir.integer_signs import constant_with_other_sign, shifted
from moco_nb.ir.sharing import ConstantPool
from moco_nb.passes.layer_fusion import channel_axis
from moco_nb.passes.matching import ELEMENTWISE, LAYERS, RESHAPES, at_hand, with_constant
from moco_nb.rewrite import Match, Replacement, RulePass
from moco_nb.rewrite.weights import constant_operands

_FEWEST_WEIGHTS = 1024
_NORMAL = float_limits("float32")
"""Runtimes take only positive, normal numbers as scales."""
_EXPANDING = ops.Cast, ops.Mul, ops.Div
_ALLOWED_SHARE, _ALLOWED_BYTES = 0.05, 2**15
"""Expanded constants may add this share of the file's other weights, and this many bytes more."""
_MOST_PASSES = 4
"""Computing a constant at run time may write this many times as many elements as it has."""
_CHEAP_OPS = {ops.BroadcastTo, ops.Tile, ops.Concat, ops.Pad, ops.Cast, ops.Where}
_CHEAP_OPS |= {ops.Add, ops.Sub, ops.Mul, *ops_with(Trait.COMPARISON)}
_CHEAP_DTYPES, _HIGHEST_RANK = {"float32", "int32", "int64", "bool"}, 4
"""Every target computes those ops exactly in these dtypes, up to this rank."""


def _is_large_matrix(value: Value) -> bool:
    """A vector is left to constant folding, since a layer takes only a plain bias or scale."""
    size = value.const.size if value.const else 0
    return size >= _FEWEST_WEIGHTS and size not in value.shape


keep_stored_weights = RulePass(
    "keep_stored_weights",
    "Keeps folding from widening or copying weights.",
    lambda graph: any(_is_large_matrix(n.output) for n in graph.nodes if n.op in _EXPANDING),
)
"""It runs before `fold_constants`, while the nodes that compute the weights are still there."""
move_stored_weights = RulePass(
    "move_stored_weights", "Reshapes and transposes quantised weights where they are stored."
)
tie_weights = RulePass("tie_weights", "Stores a matrix once where its transpose is used too.")
unfold_constants = RulePass(
    "unfold_constants", "Broadcasts and tiles constants at run time, if they would bloat the file."
)


@keep_stored_weights.rule(ops.Cast)
def cast_weights(m: Match) -> Replacement:
    """Dequantize is never folded, and runtimes apply it to a constant only once."""
    (x,) = m.inputs
    if not _is_large_matrix(x) or m.output.dtype != "float32" or _must_take_a_scale(m):
        return None
    if x.dtype == "uint8":  # XNNPACK reads per-channel weights only as int8.
        signed = constant_with_other_sign(x)
        signed.type.quantization = None  # A cast reads the stored integers, whatever their scale.
        return m.b.dequantize(signed, shifted(Quantization(1), "int8"))
    if x.dtype == "int8":
        return m.b.dequantize(x, Quantization(1))
    return m.b.dequantize(x) if x.dtype == "float16" else None


def _must_take_a_scale(m: Match) -> bool:
    """Whether a batch norm follows a convolution with these weights. It folds only into float32."""

    def readers(node: Node) -> list[Node]:
        is_followed = node.outputs and (node.output.const or node.op.family == "convolution")
        return m.graph.consumers.get(node.output, []) if is_followed else []

    scalings = (node for node in reachable([m.node], readers) if node.op in (ops.Mul, ops.Div))
    scaled = (m.graph.producers.get(pair[0]) for pair in map(with_constant, scalings) if pair)
    return any(node and node.op.family == "convolution" for node in scaled)


@keep_stored_weights.rule(ops.Transpose, *RESHAPES)
@move_stored_weights.rule(ops.Transpose, *RESHAPES)
def move_before_widening(m: Match) -> Replacement:
    """Moves the stored weights instead of their dequantised form, which needs no op."""
    widening = m.producer(0, ops.Dequantize, ops.FakeQuant)
    if not widening or not widening.inputs[0].const:
        return None
    stored: Quantization | None = widening.attrs["quantization"]
    if stored:
        perm, shapes = m.attrs.get("perm"), (m.inputs[0].shape, m.output.shape)
        if not (stored := stored.transposed(perm) if perm else stored.reshaped(*shapes)):
            return m.fail("it would break up the channels or blocks that share a scale")
    moved = m.redo(widening.inputs[0])
    moved.name = widening.inputs[0].name
    if widening.inputs[0].type.quantization:
        moved.type.quantization = stored
    return m.b.redo(widening, moved, quantization=stored)


@keep_stored_weights.rule(ops.Sub, ops.Mul)
def scaled_weights(m: Match) -> Replacement:
    """After `cast_weights`, a subtraction is the zero point and a product is the scale."""
    if not m.output.const or not (operands := with_constant(m.node)):
        return None
    weights, numbers = operands[0], at_hand(operands[1])
    node = m.producer(weights, ops.Dequantize)
    if not node or not (old := node.attrs["quantization"]) or numbers is None:
        return None
    axes = {a for a, n in enumerate(numbers.shape, weights.rank - numbers.ndim) if n != 1}
    axes |= {old.axis} - {None}
    if len(axes) > 1 or (old.scales != 1).any():
        return None
    if m.node.op is ops.Mul:
        scales, points = np.broadcast_arrays(numbers.ravel(), old.zero_points)
        fits = scales == scales.clip(*_NORMAL)
    else:
        scales, points = np.broadcast_arrays(old.scales, numbers.ravel() + old.zero_points)
        fits = points == points.round().clip(*value_range(node.inputs[0].dtype))
    axis = min(axes, default=None)
    return m.b.redo(node, quantization=Quantization(scales, points, axis)) if fits.all() else None


@keep_stored_weights.rule(*LAYERS, ops.MatMul)
def scaled_shared_weights(m: Match) -> Replacement:
    """Scales the layer's output instead. `fold_into_layers` undoes that where it costs no room."""
    move = m.producer(1, ops.Transpose)
    scaling = m.producer(move.inputs[0] if move else 1, ops.Mul, ops.Div)
    if not scaling or not scaling.output.const or m.output.const or m.output.dtype != "float32":
        return None
    is_swapped = scaling.op is ops.Mul and scaling.inputs[0].shape != scaling.output.shape
    weights, factor = scaling.inputs[::-1] if is_swapped else scaling.inputs
    is_whole = _is_large_matrix(weights) and weights.shape == scaling.output.shape
    if not is_whole or not m.is_shared(weights):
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


@tie_weights.rule(ops.Dense)
def transposed_weights(m: Match) -> Replacement:
    """A matrix product can take the weights in the other order, where a dense layer cannot."""
    x, weights, bias = m.inputs
    if not m.weights.may_be_shared or not weights.const:
        return None
    pool, const = m.weights.pool, weights.const
    stored = m.in_file(_stored_orders).get(pool.weight_key(const))
    if stored in (None, pool.data_key(const)) or stored != pool.data_key(const.transposed((1, 0))):
        return None
    matrix = m.b.transpose(weights, (1, 0))
    matrix.name = weights.name
    return m.b.matmul(x, matrix) + bias if bias else m.b.matmul(x, matrix)


def _stored_orders(pool: ConstantPool, graphs: Sequence[Graph]) -> dict[Constant, Constant]:
    """For the `weight_key` of each weight that is read in two orders, the `data_key` to store.

    That is the order of a node that has no choice, or else the order of most dense layers.
    """
    votes = defaultdict[Constant, Counter[Constant]](Counter)
    for node, const in constant_operands(graphs):
        if const.size >= _FEWEST_WEIGHTS:
            count = 1 if node.op is ops.Dense else 2**32
            votes[pool.weight_key(const)][pool.data_key(const)] += count
    return {key: orders.most_common()[0][0] for key, orders in votes.items() if len(orders) > 1}


@unfold_constants.rule()
def expanded_operand(m: Match) -> Replacement:
    """Replaces operands with the ops that expand them from their stored form."""
    if not (operands := _expandable_operands(m.node)):
        return None
    chosen, key = m.in_file(_worth_unfolding), m.weights.pool.key
    computed = {const: _computed(m.b, const) for const in operands if key(const) in chosen}
    inputs = [computed.get(value.const, value) for value in m.inputs]
    return m.become(m.node.op, *inputs, **m.attrs) if computed else None


def _expandable_operands(node: Node) -> list[Constant]:
    """The large constants that the node reads whole, with the same kernel as if they varied."""
    if node.op in ELEMENTWISE or node.op in (ops.Concat, ops.While):
        operands = node.inputs
    elif node.op is ops.MatMul:
        operands = tuple([value for value in node.inputs if len(value.type.shape or ()) > 2])
    else:
        operands = node.inputs[: node.op in (ops.ScatterND, ops.UpdateSlice)]
    return [value.const for value in operands if value.const and value.const.nbytes > EAGER_BYTES]


def _worth_unfolding(pool: ConstantPool, graphs: Sequence[Graph]) -> set[object]:
    """The keys of the fewest constants that must go for the file to stay near its source's size."""
    nodes = (node for graph in graphs for node in graph.walk())
    expandable = {pool.key(const): const for node in nodes for const in _expandable_operands(node)}
    savings = {key: _saving(const) for key, const in expandable.items()}
    if (growth := sum(savings.values())) <= _ALLOWED_BYTES:
        return set()
    stored = sum(key.nbytes for key in {pool.data_key(c) for _, c in constant_operands(graphs)})
    allowed, chosen = _ALLOWED_BYTES + _ALLOWED_SHARE * (stored - growth), set[object]()
    for key in sorted(savings, key=lambda key: -savings[key]):
        if growth > allowed:
            growth -= savings[key]
            chosen.add(key)
    return chosen


def _saving(const: Constant) -> int:
    """The bytes saved by computing the constant at run time, or 0 if that would be slow."""
    b = Builder()
    is_computed = not _computed(b, const).const
    nodes = [node for node in b.nodes if not node.output.const]
    if not is_computed or sum(n.output.type.size or 0 for n in nodes) > _MOST_PASSES * const.size:
        return 0
    stored = {value.const for node in nodes for value in node.inputs if value and value.const}
    return max(const.nbytes - sum(each.nbytes for each in stored), 0)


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
