"""Common subexpression elimination, in any dialect."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from moco_nb.ir import Graph, Node, Op, Value
from moco_nb.rewrite.driver import Log, Match, Replacement, Sweep
from moco_nb.rewrite.passes import GraphPass


def merging_duplicates(name: str, is_pure: Callable[[Op], bool]) -> GraphPass:
    """A pass that merges equal nodes, of the ops whose outputs depend only on their inputs."""

    def run(graph: Graph, log: Log) -> Graph:
        readers: dict[Hashable, Node] = {}
        seen: dict[Hashable, tuple[Value, ...]] = {}

        def operand_key(value: Value | None) -> Hashable:
            if value and value.const:
                return log.weights.pool.key(value.const), value.type.quantization
            return value

        def first_outputs(region: Graph, node: Node) -> tuple[Value, ...]:
            stored = [(value.type.dtype, value.type.quantization) for value in node.outputs]
            key = region, node.op, *map(operand_key, node.inputs), *node.attrs.items(), *stored
            return seen.setdefault(key, node.outputs)

        def duplicate(m: Match) -> Replacement:
            # Most nodes are the only ones of their op on their data, and need no closer look.
            node, data = m.node, [value for value in m.inputs if value and not value.const]
            reader = readers.setdefault((m.graph, node.op, *data), node)
            if node.regions or reader is node:
                return None
            first_outputs(m.graph, reader)
            first = first_outputs(m.graph, node)
            return None if first is node.outputs or not any(map(m.uses, first)) else first

        return Sweep(graph, lambda op: [duplicate] if is_pure(op) else (), log).run()

    return GraphPass(name, "Common subexpression elimination: merges equal nodes.", run)
