"""What running a part of a graph, such as a restore op or another signature, does to variables."""

from __future__ import annotations

from collections.abc import Iterable

from moco_nb.importers.tensorflow.build import GraphBuilder
from moco_nb.importers.tensorflow.definitions import parse_tensor
from moco_nb.importers.tensorflow.scopes import Scope
from moco_nb.importers.tensorflow.state import update_targets
from moco_nb.ir import Graph, Value


def graph_of(scope: Scope, ops: Iterable[str]) -> Graph:
    """The nodes that running these ops or tensors runs. Variables are left without values."""
    builder = GraphBuilder(scope.protos, {})
    builder.run(scope.body([], [], [parse_tensor(op)[0] for op in ops]), [])
    return Graph(builder.placeholders, builder.nodes, ())


def computed_from(graph: Graph, op_prefixes: tuple[str, ...]) -> set[Value]:
    """The values that depend on an op whose name starts with one of these."""
    found: set[Value] = set()
    for node in graph.nodes:
        if node.op.name.startswith(op_prefixes) or not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def assigned_variables(scope: Scope, ops: Iterable[str]) -> set[str]:
    """The nodes of the variables that these ops update, other than from a checkpoint."""
    graph = graph_of(scope, ops)
    restored = computed_from(graph, ("Restore",))
    others = [node for node in graph.nodes if node.regions or restored.isdisjoint(node.inputs[1:])]
    return {value.name for value in update_targets(graph.replace(nodes=others))}
