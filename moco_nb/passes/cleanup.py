"""Lowering to Canonical, and the passes that remove what need not run."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from moco_nb.canonical import Builder, Trait, ops
from moco_nb.ir import Graph, Node, Op, Value, dims
from moco_nb.ir.dtypes import FLOATS, INTEGERS, numpy_dtype
from moco_nb.ir.graph import needed, reachable
from moco_nb.passes.matching import ELEMENTWISE, REDUCTIONS, RESHAPES, is_all, scalar, with_constant
from moco_nb.rewrite import Log, Match, Replacement, Rewrite, RulePass
from moco_nb.rewrite.bounds import arithmetic_before
from moco_nb.rewrite.passes import graph_pass, merging_duplicates

merge_duplicates = merging_duplicates(
    "merge_duplicates", lambda op: op.is_canonical and Trait.RANDOM not in op.traits
)
remove_identities = RulePass("remove_identities", "Drops ops that pass their input on unchanged.")
sink_broadcasts = RulePass(
    "sink_broadcasts", "Broadcasts after elementwise ops, or not at all; drops idle dropout."
)
trim_regions = RulePass(
    "trim_regions", "Drops unused loop state and branch results, and moves constants inside."
)
_NEUTRAL: dict[Op, float] = {
    ops.Add: 0, ops.Sub: 0, ops.Mul: 1, ops.Div: 1, ops.Pow: 1, ops.And: 1, ops.Or: 0,
    ops.Maximum: -math.inf, ops.Minimum: math.inf,
}  # fmt: skip
_MONOTONIC = ops.Clip, ops.Add, ops.Sub, ops.Mul
_MOST_FOLLOWED, _LONGEST_CHAIN = 256, 9


@graph_pass("Lowers each source op to Canonical.")
def canonicalize(graph: Graph, log: Log) -> Graph:
    nodes = []
    for node in graph.nodes:
        if (lowered := node.lowered) is None or log.is_full:
            nodes.append(node)
        else:
            if len(lowered) > 1:  # Unused outputs, such as batch statistics, need no nodes.
                wanted = [value for value in node.outputs if value in graph.use_counts]
                lowered = tuple(needed(lowered, wanted or node.outputs))
            nodes += lowered
            log.rewrites.append(Rewrite(f"lower {node.op.name}", (node,), lowered))
    return graph.replace(nodes=nodes, dialect="canonical")


@graph_pass("Constant folding: computes what no input affects.")
def fold_constants(graph: Graph, log: Log) -> Graph:
    """Inference has found the values already, so their nodes can simply go."""
    nodes = []
    for node in graph.nodes:
        outputs = node.outputs
        if outputs and outputs[0].const and all(v.const for v in outputs) and not log.is_full:
            log.rewrites.append(Rewrite("fold", (node,), ()))
        else:
            nodes.append(node)
    return graph.replace(nodes=nodes) if log.rewrites else graph


@graph_pass("Dead code elimination: drops what no output needs.")
def remove_dead_nodes(graph: Graph, log: Log) -> Graph:
    return _pruned(graph)


def _pruned(graph: Graph) -> Graph:
    return graph.pruned().map_regions(_pruned)


@remove_identities.rule(*_NEUTRAL)
def neutral_operand(m: Match) -> Replacement:
    operands = with_constant(m.node)
    return operands[0] if operands and is_all(operands[1], _NEUTRAL[m.node.op]) else None


@remove_identities.rule(ops.LayerNorm)
def neutral_affine(m: Match) -> Replacement:
    """ONNX needs a scale, so a norm that has none is exported with ones."""
    x, scale, offset = m.inputs
    kept = [None if v and is_all(v, n) else v for v, n in ((scale, 1), (offset, 0))]
    return None if kept == [scale, offset] else m.redo(x, *kept)


@remove_identities.rule(ops.Add)
def idle_noise_floor(m: Match) -> Replacement:
    """Drops the Add that keeps a Fourier transform from exact zeros, where they do no harm.

    That is the usual case: an epsilon is added before any division or logarithm.
    """
    if m.node.role != "noise floor" or m.output not in m.graph.producers:
        return None
    pending, seen = [m.output], {m.output}
    for value in pending:
        for node in m.graph.consumers.get(value, ()):
            if _fails_on_zero(node, value) or len(seen) > _MOST_FOLLOWED:
                return None
            if not _moves_off_zero(node):
                pending += [output for output in node.outputs if output not in seen]
                seen.update(node.outputs)
    return m.inputs[:1]


@remove_identities.rule(ops.Where)
def idle_nan_check(m: Match) -> Replacement:
    """What a layer computes is taken to be a number, so only the inputs are checked for NaN."""
    if m.node.role != "keeps NaN" or not (test := m.producer(0, ops.IsNan)):
        return None
    if (
        not (total := m.producer(test.inputs[0], ops.ReduceSum))
        or m.inputs[2].type != m.output.type
    ):
        return None
    read = {x for node in arithmetic_before(m.producer, total.inputs) for x in node.inputs}
    is_from_input = any(x.type.dtype in FLOATS for x in read.intersection(m.graph.inputs))
    return None if is_from_input else m.inputs[2:]


def _fails_on_zero(node: Node, operand: Value) -> bool:
    if node.op is ops.Pow:
        return (scalar(node.inputs[1]) or -1) < 0
    is_divisor = node.op is ops.Div and node.inputs[1] is operand
    return is_divisor or node.op in (ops.Log, ops.Rsqrt) or bool(node.regions)


def _moves_off_zero(node: Node) -> bool:
    if node.op in (ops.Add, ops.Maximum):
        return any((scalar(value) or 0) > 0 for value in node.inputs)
    if node.op is ops.Clip:
        return bool(node.attrs["low"] > 0)
    return node.op in (ops.ShapeOf, ops.Log1p, ops.Atan2)


@remove_identities.rule(ops.Identity, ops.Split)
def identity(m: Match) -> Replacement:
    return m.inputs if len(m.node.outputs) == 1 else None


@remove_identities.rule(*RESHAPES, *REDUCTIONS, ops.BroadcastTo, ops.Pad, ops.Tile, ops.Resize)
@remove_identities.rule(ops.Slice, ops.MaxPool, ops.AvgPool)
def same_shape(m: Match) -> Replacement:
    """Unless they reverse an axis or slide a window, these change data only with its shape."""
    steps, window = m.attrs.get("steps", ()), m.attrs.get("kernel", ()) + m.attrs.get("strides", ())
    is_plain = min(steps, default=1) > 0 and max(window, default=1) == 1
    return m.inputs[0] if is_plain and m.inputs[0].shape == m.output.shape else None


@remove_identities.rule(ops.Where)
def decided_choice(m: Match) -> Replacement:
    condition, x, y = m.inputs
    chosen = x if is_all(condition, True) else y if is_all(condition, False) else None
    return chosen if chosen and chosen.shape == m.output.shape else None


@remove_identities.rule(ops.Neg, ops.Not, ops.Bitcast)
def there_and_back(m: Match) -> Replacement:
    inner = m.producer(0, m.node.op)
    return inner.inputs if inner and inner.inputs[0].dtype == m.output.dtype else None


@remove_identities.rule(ops.Cast)
def cast_through_wider_type(m: Match) -> Replacement:
    """Drops a cast to the same dtype, or an earlier cast that lost nothing."""
    if m.inputs[0].dtype == m.output.dtype:
        return m.inputs
    if not (inner := m.producer(0, ops.Cast)):
        return None
    narrow, wide = inner.inputs[0].dtype, inner.output.dtype
    is_same_kind = narrow == "bool" or (narrow in INTEGERS) == (wide in INTEGERS)
    if is_same_kind and np.can_cast(numpy_dtype(narrow), numpy_dtype(wide)):
        return m.b.cast(inner.inputs[0], m.output.dtype)
    return None


@remove_identities.rule(ops.If)
def decided_branch(m: Match) -> Replacement:
    """An If with a constant condition is one of its branches."""
    condition, *arguments = m.inputs
    return m.b.inline(m.node.regions[not condition.item], arguments) if condition.const else None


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
    """The draw of a dropout layer is refused, but its range decides a mask that keeps all."""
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


def inputs_behind(region: Graph, values: Iterable[Value], is_loop: bool = False) -> set[int]:
    """The positions of the inputs that these values depend on, in any iteration of a loop."""
    sources = {value: node.inputs for value, node in region.producers.items()}
    sources |= zip(region.inputs, zip(region.outputs)) if is_loop else ()
    found = reachable(values, lambda value: sources.get(value, ()))
    return {i for i, value in enumerate(region.inputs) if value in found}


def _part(
    region: Graph, outputs: Sequence[int], arguments: Sequence[Value], state: Sequence[int] = ()
) -> Callable[..., list[Value]]:
    """Some of a region's outputs, as a function of a builder and of the inputs at `state`."""
    part = Graph(region.inputs, region.nodes, [region.outputs[i] for i in outputs]).pruned()

    def build(b: Builder, *values: Value) -> list[Value]:
        given = dict(zip(state, values))
        return b.inline(part, [given.get(i, value) for i, value in enumerate(arguments)])

    return build


def _has_kept_nodes(node: Node) -> bool:
    """Whether a region has nodes that a target keeps as they are, which inlining would lower."""
    inside = (inner for region in node.regions for inner in region.walk())
    return any(not inner.op.is_canonical and not inner.blocker for inner in inside)


@trim_regions.rule(ops.If)
def unused_by_branches(m: Match) -> Replacement:
    """Rebuilds an If without its unused results and arguments, and with its constants inside."""
    condition, *arguments = m.inputs
    used = [i for i, value in enumerate(m.node.outputs) if m.uses(value)]
    first, second = (inputs_behind(r, [r.outputs[i] for i in used]) for r in m.node.regions)
    is_trim = len(used) == len(m.node.outputs) and len(first | second) == len(arguments)
    if (is_trim and not any(value.const for value in arguments)) or _has_kept_nodes(m.node):
        return None
    then, otherwise = (_part(branch, used, arguments) for branch in m.node.regions)
    results = dict(zip(used, m.b.cond(condition, then, otherwise)))
    return [results.get(i, value) for i, value in enumerate(m.node.outputs)]


@trim_regions.rule(ops.While)
def unused_by_loop(m: Match) -> Replacement:
    """Rebuilds a While with only the state that changes and is needed, and its constants inside."""
    (condition, body), outputs = m.node.regions, m.node.outputs
    changing = {i for i, value in enumerate(body.outputs) if value is not body.inputs[i]}
    wanted = inputs_behind(condition, condition.outputs)
    wanted |= {i for i in changing if m.uses(outputs[i])}
    read = inputs_behind(body, [body.inputs[i] for i in wanted], is_loop=True)
    state = sorted(read & changing)
    is_trim = len(state) == len(outputs) and len(read) == len(m.inputs)
    has_constants = any(value.const for value in m.inputs[len(outputs) :])
    if (is_trim and not has_constants) or _has_kept_nodes(m.node):
        return None
    test, step = _part(condition, [0], m.inputs, state), _part(body, state, m.inputs, state)
    last = m.b.while_loop(lambda *given: test(*given)[0], step, [m.inputs[i] for i in state])
    results = dict(zip(state, last))
    return [results.get(i, old) if i in changing else m.inputs[i] for i, old in enumerate(outputs)]
