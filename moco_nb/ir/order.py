"""A topological sort, which puts nodes in an order in which they can run."""

from __future__ import annotations

from collections.abc import Sequence

from moco_nb.errors import InvalidModel
from moco_nb.ir.graph import Node

_MOST_NAMED = 8


def in_order(nodes: Sequence[Node]) -> list[Node]:
    """Puts each node after those that it reads, and otherwise as given. A cycle is invalid."""
    waiting = {value: node for node in nodes for value in node.outputs}
    ordered = []
    for start in nodes:
        if start.outputs and start.output not in waiting:
            continue
        path = {start: iter(start.inputs)}
        while path:
            node, inputs = path.popitem()
            first = next((waiting[value] for value in inputs if value in waiting), None)
            if first is None:
                ordered.append(node)
                for value in node.outputs:
                    waiting.pop(value, None)
                continue
            path[node] = inputs
            if first in path:
                cycle = list(path)[list(path).index(first) :][:_MOST_NAMED]
                names = ", ".join(repr(member.name) for member in cycle)
                raise InvalidModel(f"it has a cycle through {names}")
            path[first] = iter(first.inputs)
    return ordered
