"""Removes the work that exporters add to attention: the NaN guard, and copies of shared heads."""

from __future__ import annotations

import math

from moco_nb.canonical import ops
from moco_nb.canonical.attention import grouped_product
from moco_nb.ir import Node, Shape, Value, dims
from moco_nb.ir.dtypes import float_limits
from moco_nb.passes.matching import RESHAPES, either_order, is_float, scalar, with_constant
from moco_nb.passes.shapes import fold_shapes
from moco_nb.rewrite import Match, Replacement, RulePass
from moco_nb.rewrite.bounds import arithmetic_before, bounds, largest_constant
from moco_nb.rewrite.passes import in_turn

_rules = RulePass(
    "simplify_attention",
    "Drops attention's NaN guard, and its copies of keys and values.",
    lambda graph: ops.MatMul in graph.ops,
)
simplify_attention = in_turn(_rules, fold_shapes)
_LONGEST_CHAIN, _LEAST_ROOT = 6, 2**-8


@_rules.rule(ops.Where)
def nan_guard(m: Match) -> Replacement:
    """PyTorch writes where(isnan(p), 0, p), since the softmax of a fully masked row is NaN.

    The mask alone tells which rows those are, and all layers share it.
    """
    test, fill, weights = m.inputs
    softmax, is_nan = m.producer(weights, ops.Softmax), m.producer(test, ops.IsNan)
    if not softmax or not is_nan or is_nan.inputs[0] is not weights or scalar(fill) != 0:
        return None
    if weights.shape != m.output.shape or softmax.attrs["axis"] != weights.rank - 1:
        return None
    if are_plain_scores(m, softmax.inputs[0]):
        return [weights]
    if not (found := _scores_and_mask(m, softmax.inputs[0])):
        return m.fail("its softmax may be NaN for other reasons than one mask")
    b, (scores, mask) = m.b, found
    if mask.dtype == "float16":
        return m.fail("in float16, adding the mask may overflow")
    choice = m.producer(mask, ops.Where)
    numbers = [scalar(value) for value in choice.inputs[1:]] if choice else [None]
    if all(number is not None and math.isfinite(number) for number in numbers):
        return [weights]
    if choice and numbers in ([0, -math.inf], [-math.inf, 0]):
        is_seen = b.logical_not(choice.inputs[0]) if numbers[0] else choice.inputs[0]
        is_usable = b.reduce_any(b.at_rank(is_seen, scores.rank), [-1], True)
    else:
        rows = b.at_rank(mask, scores.rank)
        sees_some = b.reduce_any(b.greater(rows, -math.inf), [-1], True)
        is_usable = b.logical_and(sees_some, b.reduce_all(b.less(rows, math.inf), [-1], True))
    safe = b.redo(softmax, scores + b.where(is_usable, mask, 0))
    return safe * b.cast(is_usable, weights.dtype)


def are_plain_scores(m: Match, x: Value) -> bool:
    """Whether it is a matrix product, with at most finite arithmetic of modest size after it."""
    before = arithmetic_before(m.producer, [x])
    is_modest = largest_constant(before) < math.sqrt(float_limits(x.dtype).largest)
    operands = [value for node in before for value in node.inputs if value and is_float(value)]
    sources = {x, *(value for value in operands if not value.const)}
    made = {node.output for node in before}
    is_product = all(m.producer(value, ops.MatMul, ops.Dense) for value in sources - made)
    return is_product and is_modest and bounds(m.producer, x).is_finite


def _scores_and_mask(m: Match, x: Value) -> tuple[Value, Value] | None:
    if add := m.producer(x, ops.Add):
        for scores, mask in either_order(add):
            if scores.shape[-1:] and scores.rank == x.rank and are_plain_scores(m, scores):
                return scores, mask
    return None


@_rules.rule(ops.MatMul)
def zero_rows_afterwards(m: Match) -> Replacement:
    """Rows of weights that a mask multiplies by zero are as well zeroed in the smaller product."""
    if m.attrs["transpose_x"] or not (zeroing := m.sole_producer(0, ops.Mul)):
        return None
    weights, factor = zeroing.inputs
    cast = m.producer(factor, ops.Cast)
    is_row_mask = cast and cast.inputs[0].dtype == "bool" and factor.shape[-1:] == (1,)
    return m.redo(weights) * factor if is_row_mask and m.producer(weights, ops.Softmax) else None


@_rules.rule(ops.MatMul)
def scale_queries_alone(m: Match) -> Replacement:
    """PyTorch scales queries and keys by a root each, but a cache of keys is far the larger."""
    found = [_with_factor(m.sole_producer(value, ops.Mul)) for value in m.inputs]
    if not found[0] or not found[1] or m.output.dtype != "float32":
        return None
    (queries, first), (keys, second) = found[0], found[1]
    return m.redo(queries * (first * second), keys)


def _with_factor(node: Node | None) -> tuple[Value, float] | None:
    operands = with_constant(node) if node else None
    factor = scalar(operands[1]) if operands else None
    return (operands[0], factor) if operands and factor and _LEAST_ROOT <= factor <= 1 else None


@_rules.rule(ops.MatMul)
def repeated_heads(m: Match) -> Replacement:
    """Grouped-query attention (Ainslie et al. 2023) needs no copy of a key for each query head."""
    x, y = m.inputs
    if m.attrs["transpose_x"] or not 3 <= x.rank == y.rank or not isinstance(x.shape[-3], int):
        return None
    is_transposed, scalings = m.attrs["transpose_y"], list[Node]()
    for _ in range(_LONGEST_CHAIN):
        if not (node := m.producer(y)):
            return None
        if groups := _before_repeat(m, node):
            if groups.rank != x.rank or x.shape[-3] != m.inputs[1].shape[-3]:
                return None
            for scaling in scalings:
                groups = m.b.redo(scaling, groups, _scalar_operand(scaling))
            return grouped_product(m.b, x, groups, is_transposed)
        if _scalar_operand(node):
            scalings.insert(0, node)
            y = next(value for value in node.inputs if not value.const)
            continue
        swaps = node.attrs.get("perm") == (*range(y.rank - 2), y.rank - 1, y.rank - 2)
        if not swaps and not (node.op in RESHAPES and _keeps_matrices(node)):
            return None
        y, is_transposed = node.inputs[0], is_transposed != swaps
    return None


def _scalar_operand(node: Node) -> Value | None:
    operands = with_constant(node) if node.op in (ops.Mul, ops.Div) else None
    return operands[1] if operands and operands[1].shape == () else None


def _keeps_matrices(reshape: Node) -> bool:
    before, after = reshape.inputs[0].shape, reshape.output.shape
    return min(len(before), len(after)) > 2 and _look_alike(before[-2:], after[-2:])


def _look_alike(a: Shape, b: Shape) -> bool:
    """The caches of a model's layers have lengths of one label, but each has its own symbol."""
    return len(a) == len(b) and all(map(dims.look_alike, a, b))


def _before_repeat(m: Match, node: Node) -> Value | None:
    """The groups, if the node gives each of them several times in a row, as the operand's heads.

    PyTorch repeats them once they are in that order, and Keras before it transposes them.
    """
    heads = m.inputs[1].shape[:-2]
    if (axis := _repeated_axis(node)) is not None:
        *outer, groups, copies = node.output.shape[: axis + 1]
        is_heads = axis == node.output.rank - 3 and _same_sizes((*outer, groups * copies), heads)
        return m.b.squeeze(node.inputs[0], [axis]) if is_heads else None
    merge = node.op is ops.Transpose and m.producer(node.inputs[0], *RESHAPES)
    spread = merge and m.producer(merge.inputs[0])
    if not merge or not spread or (axis := _repeated_axis(spread)) is None:
        return None
    sizes = spread.output.shape
    merged = (*sizes[: axis - 1], sizes[axis - 1] * sizes[axis], *sizes[axis + 1 :])
    if not _look_alike(merge.output.shape, merged) or not _same_sizes(
        node.output.shape[:-2], heads
    ):
        return None
    is_heads = node.attrs["perm"][-3] == axis - 1
    return m.b.redo(node, m.b.squeeze(spread.inputs[0], [axis])) if is_heads else None


def _same_sizes(a: Shape, b: Shape) -> bool:
    """Whether the leading axes of one tensor, before and after reshapes, are surely the same.

    Their products are equal, so one size that is not known to be equal follows from the others.
    """
    return len(a) == len(b) and a[-1] == b[-1] and sum(map(dims.look_alike, a, b)) >= len(a) - 1


def _repeated_axis(node: Node) -> int | None:
    """The one axis of size 1 that the node repeats, if that follows an axis of known size."""
    if node.op not in (ops.BroadcastTo, ops.Tile) or node.inputs[0].rank != node.output.rank:
        return None
    before, after = node.inputs[0].shape, node.output.shape
    axes = [axis for axis, size in enumerate(before) if not dims.look_alike(size, after[axis])]
    if len(axes) != 1 or not (axis := axes[0]) or before[axis] != 1:
        return None
    return axis if dims.is_static(after[axis - 1 : axis + 1]) else None
