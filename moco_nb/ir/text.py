"""A graph as text, a line for each node."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from moco_nb.errors import printable
from moco_nb.ir.graph import Graph, Value
from moco_nb.ir.names import UniqueNames


def attr_text(value: Any) -> str:
    """An attribute's value on one short line."""
    text = " ".join(repr(value).split())
    return text if len(text) <= 60 else text[:57] + "..."


def graph_text(graph: Graph) -> str:
    """What `str(graph)` gives."""
    return "\n".join(map(printable, _lines(graph, UniqueNames(), "")))


def _lines(graph: Graph, unique: UniqueNames, indent: str) -> Iterator[str]:
    names: dict[Value, str] = {}

    def define(values: Iterable[Value]) -> str:
        names.update({value: "%" + unique.claim(value.name or "t") for value in values})
        return ", ".join(f"{names[value]}: {value.type}" for value in values)

    def use(value: Value | None) -> str:
        if value is None:
            return "none"
        if value in names:
            return names[value]
        if value.const and value.const.size <= 8 and not value.const.steps:
            return attr_text(value.array.tolist())
        return f"const {value.type}"

    yield f"{indent}graph {graph.name}({define(graph.inputs)}):"
    for node in graph.nodes:
        attrs = [f"{name}={attr_text(value)}" for name, value in node.attrs.items()]
        arguments = [*map(use, node.inputs), *attrs]
        yield f"{indent}  {define(node.outputs)} = {node.op}({', '.join(arguments)})"
        for region in node.regions:
            yield from _lines(region, unique, indent + "    ")
    yield f"{indent}  return {', '.join(map(use, graph.outputs))}"
