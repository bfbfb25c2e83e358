"""Which tensors of a graph depend on which inputs."""

from __future__ import annotations

from collections.abc import Iterable

from moco_nb.canonical import ops
from moco_nb.ir import Graph, Value
from moco_nb.ir.emitter import flattened


def live_part(graph: Graph) -> Graph:
    """The graph lowered as far as is known, without such things as a batch norm's statistics."""
    nodes = [node for node in flattened(graph.nodes) if not all(v.const for v in node.outputs)]
    return graph.replace(nodes=nodes).pruned()


def reached_from_inputs(graph: Graph) -> set[Value]:
    """The tensors that have a path from any input."""
    reached = set(graph.inputs)
    for node in graph.nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    return reached


def varying_with(inputs: Iterable[Value], graph: Graph) -> set[Value]:
    """The tensors that may depend on the values of these inputs, and not only on their shapes."""
    varying = set(inputs)
    for node in flattened(graph.nodes):
        is_fed = node.op is not ops.ShapeOf and not varying.isdisjoint(node.inputs)
        if is_fed or not node.op.is_canonical:
            varying.update(value for value in node.outputs if not value.const)
    return varying


def inner_values(graph: Graph) -> list[Value]:
    """The named tensors of numbers on the way from the graph's inputs to its outputs, in order."""
    part = live_part(graph)
    live = reached_from_inputs(part) & part.use_counts.keys()
    return [
        value
        for value in graph.producers
        if value in live and value.name and not value.const and value.type.nbytes != 0
        if value.type.dtype not in (None, "string", "resource", "variant")
    ]
