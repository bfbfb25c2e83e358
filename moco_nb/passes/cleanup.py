"""Lowering to Canonical, and the classic passes that remove what need not run."""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import ops
from moco_nb.ir import Graph, Node, Value
from moco_nb.ir.dtypes import INTEGERS, numpy_dtype
from moco_nb.ir.graph import needed
from moco_nb.passes.matching import REDUCTIONS, RESHAPES, is_all, scalar, with_constant
from moco_nb.rewrite import Log, Match, Replacement, Rewrite, RulePass
from moco_nb.rewrite.duplicates import merging_duplicates
from moco_nb.rewrite.passes import graph_pass

merge_duplicates = merging_duplicates("merge_duplicates", lambda op: op.is_canonical)
remove_identities = RulePass("remove_identities", "Drops ops that pass their input on unchanged.")
_NEUTRAL = {ops.Add: 0, ops.Sub: 0, ops.Mul: 1, ops.Div: 1, ops.Pow: 1, ops.And: 1, ops.Or: 0}
_MOST_FOLLOWED = 256


@graph_pass("Lowers each source op to Canonical.")
def canonicalize(graph: Graph, log: Log) -> Graph:
    nodes = []
    for node in graph.nodes:
        if node.lowered is None or log.is_full:
            nodes.append(node)
        else:
            lowered = node.lowered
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
