"""Tells each loop which of the lists that it fills are concatenated afterwards."""

from __future__ import annotations

from moco_nb.dialects.tf.lower.control import LOOPS, forwarded
from moco_nb.ir import Graph, Node, Value
from moco_nb.ir.graph import reachable

_CONCATS = "TensorListConcat", "TensorArrayConcat"


def with_concatenations_noted(graph: Graph) -> Graph:
    """Sets `concatenated` on loops: for each such list's position, whether that is its only use."""
    if not any(op.name.startswith(_CONCATS) for op in graph.ops):
        return graph

    def noted(node: Node) -> Node:
        uses = {i: _uses(graph, y) for i, y in enumerate(node.outputs) if node.op.name in LOOPS}
        found = {i: all(each) for i, each in uses.items() if True in each or None in each}
        return node.replace(attrs={**node.attrs, "concatenated": found}) if found else node

    return graph.replace(nodes=map(noted, graph.nodes)).map_regions(with_concatenations_noted)


def _uses(graph: Graph, items: Value) -> set[bool | None]:
    """True for a concatenation, None for one whose lengths are used, and False for the rest."""

    def aliases(value: Value) -> list[Value]:
        readers = graph.consumers.get(value, ())
        return [alias for node in readers for alias, source in forwarded(node) if source is value]

    uses: set[bool | None] = set()
    for value in reachable([items], aliases):
        uses.update([False] * (value in graph.outputs))
        for node in graph.consumers.get(value, ()):
            if node.op.name.startswith(_CONCATS):
                uses.add(None if graph.use_counts[node.outputs[1]] else True)
            elif not forwarded(node):
                uses.add(False)
    return uses
