"""Pairs the operators of a file with the nodes of the graph that it was written or read as."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from moco_nb.ir import Graph, Node
from moco_nb.profiling.records import Recording, TimedOperator


class Entry(NamedTuple):
    """An operator with its place in the graph."""

    operator: TimedOperator
    node: Node | None
    """None if the graph has no such node, as for the reads and writes of a variable."""
    inside: str
    """The name of the If or While that holds it."""


def entries(recording: Recording, graph: Graph) -> list[Entry]:
    """Each operator once, followed by those of the subgraphs that it calls."""
    pending = dict(recording.subgraphs)

    def walk(key: int, region: Graph | None, inside: str) -> Iterator[Entry]:
        operators = pending.pop(key, [])
        for operator, node in zip(operators, _nodes(operators, region.nodes if region else ())):
            yield Entry(operator, node, inside)
            regions = dict(enumerate(node.regions if node else ()))
            for position, called in enumerate(operator.subgraphs):
                yield from walk(called, regions.get(position), operator.name or operator.op)

    return list(walk(next(iter(pending)), graph, ""))


def _nodes(operators: Sequence[TimedOperator], nodes: Sequence[Node]) -> list[Node | None]:
    """Nodes pair in order where both sides have the same ops, and otherwise by name.

    Tensors need have no names, but a reader and a writer may each add or drop some nodes.
    """
    if [operator.op for operator in operators] == [node.op.name for node in nodes]:
        return list(nodes)
    named = {(node.op.name, value.name): node for node in nodes for value in node.outputs}
    found = [named.pop((operator.op, operator.name), None) for operator in operators]
    left, open_places = defaultdict[str, list[Node]](list), defaultdict[str, list[int]](list)
    used = set(found)
    for node in nodes:
        left[node.op.name] += [node] * (node not in used)
    for position, operator in enumerate(operators):
        open_places[operator.op] += [position] * (found[position] is None)
    for op, positions in open_places.items():
        if len(positions) == len(left[op]):
            for position, node in zip(positions, left[op]):
                found[position] = node
    return found
