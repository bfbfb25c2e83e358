"""Finds the If nodes that can take only one branch, because the model fails after the other.

PyTorch writes `squeeze` on an open size as an If whose branches differ in rank. Nothing after
it has a known type until one branch is ruled out.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from moco_nb.canonical import infer
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.errors import InvalidModel
from moco_nb.importers.selection import select
from moco_nb.ir import Graph, Node
from moco_nb.ir.provenance import Selection

_MOST_TRIED = 32


def settle_branches(graph: Graph, selection: Selection) -> list[str]:
    """Sets `only_branch` in a graph that is still being read. Gives a note for each such node."""
    if not any(node.op is onnx["If"] for node in graph.nodes):
        return []
    selected, notes, tried = select(graph, selection), [], set[str]()
    typed = infer(selected)
    while len(tried) < _MOST_TRIED and any(node.blocker for node in typed.nodes):
        node = next((n for n, _ in _ifs(typed) if n.name not in tried and _is_stuck(n)), None)
        if node is None:
            break
        tried.add(node.name)
        attrs: Any = node.attrs  # Inference shares it with the node that was read.
        trials = {}
        for branch in (0, 1):
            attrs["only_branch"] = branch
            if not _fails_around(trial := infer(selected), node.name):
                trials[branch] = trial
        del attrs["only_branch"]
        if len(trials) == 1:
            attrs["only_branch"], typed = trials.popitem()
            kept = ("then", "else")[attrs["only_branch"]]
            notes.append(f"{node.name!r} keeps its {kept} branch: the model fails after the other.")
    return notes


def _ifs(graph: Graph) -> Iterator[tuple[Node, Graph]]:
    """Each If outside loops, with the graph that it is in, inner ones first."""
    for node in graph.nodes:
        if node.op is onnx["If"] and (node.blocker or node.lowered is not None):
            for region in node.regions:
                yield from _ifs(region)
            yield node, graph


def _is_stuck(node: Node) -> bool:
    """Whether the condition is computed at run time, and the branches disagree on a rank."""
    is_open = node.inputs and node.inputs[0] and not node.inputs[0].const
    return bool(is_open) and any(value.type.shape is None for value in node.outputs)


def _fails_around(typed: Graph, name: str) -> bool:
    """Whether a node in the same graph as this If breaks a rule of its op."""
    return any(
        isinstance(other.blocker, InvalidModel) and other.blocker.__cause__ is None
        for node, graph in _ifs(typed)
        if node.name == name
        for other in graph.nodes
    )
