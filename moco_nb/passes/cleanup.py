"""Lowering to Canonical, and removing what need not run."""

from __future__ import annotations

from moco_nb.canonical import ops
from moco_nb.ir import Graph, Value
from moco_nb.ir.graph import needed
from moco_nb.rewrite import GraphPass, Log, Match, Rewrite, RulePass


def _canonicalize(graph: Graph, log: Log) -> Graph:
    nodes = []
    for node in graph.nodes:
        if node.lowered is None or log.is_full:
            nodes.append(node)
        else:
            lowered = tuple(needed(node.lowered, node.outputs))
            nodes += lowered
            log.rewrites.append(Rewrite(f"lower {node.op.name}", (node,), lowered))
    return graph.replace(nodes=nodes, dialect="canonical")


def _fold_constants(graph: Graph, log: Log) -> Graph:
    """Inference has found the values already, so their nodes can simply go."""
    nodes = []
    for node in graph.nodes:
        if node.outputs[0].const and all(v.const for v in node.outputs) and not log.is_full:
            log.rewrites.append(Rewrite("fold", (node,), ()))
        else:
            nodes.append(node)
    return graph.replace(nodes=nodes) if log.rewrites else graph


canonicalize = GraphPass("canonicalize", "Lowers each source op to Canonical.", _canonicalize)
fold_constants = GraphPass("fold_constants", "Computes what no input affects.", _fold_constants)
remove_dead_nodes = GraphPass(
    "remove_dead_nodes", "Drops what no output needs.", lambda graph, _: graph.pruned()
)
remove_identities = RulePass("remove_identities", "Drops ops that pass their input on unchanged.")


@remove_identities.rule(ops.Identity)
def identity(m: Match) -> Value:
    return m.inputs[0]  # type: ignore[no-any-return]
