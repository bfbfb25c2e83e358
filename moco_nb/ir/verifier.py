"""Checks that a graph is well formed. Tests run this after every pass."""

from __future__ import annotations

from collections.abc import Iterable

from moco_nb.errors import InvalidCall, InvalidModel
from moco_nb.ir.emitter import Emitter
from moco_nb.ir.graph import Graph, Node, Value


def verify_graph(graph: Graph) -> None:
    """Raises InvalidModel unless the graph is well formed.

    Each value is defined once and before use, and each Canonical node fits its op's declaration.
    """
    defined: set[Value] = set()

    def step(where: object, used: Iterable[Value | None], made: Iterable[Value]) -> None:
        for value in used:
            if value is not None and value not in defined and value.const is None:
                raise InvalidModel(f"{where} uses {value} before it is defined")
        for value in made:
            if value in defined:
                raise InvalidModel(f"{where} defines {value} a second time")
            defined.add(value)

    step("an input", (), graph.inputs)
    for node in graph.nodes:
        step(node, node.inputs, node.outputs)
        for region in node.regions:
            verify_graph(region)
        if node.op.is_canonical:
            _check_canonical(node)
    step("an output", graph.outputs, ())
    if len(graph.outputs) != len(graph.output_names):
        raise InvalidModel("the outputs and their names differ in number")


def _check_canonical(node: Node) -> None:
    """Emits the node again, so that it meets the same checks as in a builder."""
    try:
        outputs = Emitter().emit(node.op, node.inputs, node.attrs, node.regions)
        if len(outputs) != len(node.outputs):
            raise InvalidModel(f"it has {len(node.outputs)} outputs, but gives {len(outputs)}")
        for stated, inferred in zip(node.outputs, outputs):
            inferred.type.merge(stated.type)
    except (InvalidCall, InvalidModel) as error:
        raise InvalidModel(f"{node}: {error}") from error
