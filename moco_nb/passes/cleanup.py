"""Lowering to Canonical, and the classic passes that remove what need not run."""

from __future__ import annotations

from moco_nb.ir import Graph
from moco_nb.ir.graph import needed
from moco_nb.rewrite import GraphPass, Log, Rewrite
from moco_nb.rewrite.duplicates import merging_duplicates


def _canonicalize(graph: Graph, log: Log) -> Graph:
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


def _fold_constants(graph: Graph, log: Log) -> Graph:
    """Inference has found the values already, so their nodes can simply go."""
    nodes = []
    for node in graph.nodes:
        outputs = node.outputs
        if outputs and outputs[0].const and all(v.const for v in outputs) and not log.is_full:
            log.rewrites.append(Rewrite("fold", (node,), ()))
        else:
            nodes.append(node)
    return graph.replace(nodes=nodes) if log.rewrites else graph


def _without_dead_nodes(graph: Graph) -> Graph:
    return graph.pruned().map_regions(_without_dead_nodes)


canonicalize = GraphPass("canonicalize", "Lowers each source op to Canonical.", _canonicalize)
fold_constants = GraphPass(
    "fold_constants", "Constant folding: computes what no input affects.", _fold_constants
)
remove_dead_nodes = GraphPass(
    "remove_dead_nodes",
    "Dead code elimination: drops what no output needs.",
    lambda graph, _: _without_dead_nodes(graph),
)
merge_duplicates = merging_duplicates("merge_duplicates", lambda op: op.is_canonical)
