"""Checks that a graph is well formed. Tests run this after every pass."""

from __future__ import annotations

from moco_nb.errors import InvalidCall, InvalidModel
from moco_nb.ir.graph import Graph, Node, Value
from moco_nb.ir.inference import output_types


def verify_graph(graph: Graph) -> None:
    """Raises InvalidModel unless the graph is well formed.

    Each value is defined once and before use, and each Canonical node fits its op's declaration.
    """
    defined: set[Value] = set()

    def define(value: Value, where: object) -> None:
        if value in defined:
            raise InvalidModel(f"{where} defines {value} a second time")
        defined.add(value)

    def use(value: Value | None, where: object) -> None:
        if value is not None and value not in defined and value.const is None:
            raise InvalidModel(f"{where} uses {value} before it is defined")

    for value in graph.inputs:
        define(value, "an input")
    for node in graph.nodes:
        for value in node.inputs:
            use(value, node)
        for value in node.outputs:
            define(value, node)
        for region in node.regions:
            verify_graph(region)
        if node.op.is_canonical:
            _check_canonical(node)
    for value in graph.outputs:
        use(value, "an output")
    if len(graph.outputs) != len(graph.output_names):
        raise InvalidModel("the outputs and their names differ in number")


def _check_canonical(node: Node) -> None:
    attrs = {**node.attrs, "regions": node.regions} if node.regions else node.attrs
    try:
        if node.op.declaration:
            node.op.declaration.check(node.inputs, node.attrs)
        types = output_types(node.op, node.inputs, attrs)
        if len(types) != len(node.outputs):
            raise InvalidModel(f"it has {len(node.outputs)} outputs, but gives {len(types)}")
        for value, type_ in zip(node.outputs, types):
            type_.merge(value.type)
    except (InvalidCall, InvalidModel) as error:
        raise InvalidModel(f"{node}: {error}") from error
