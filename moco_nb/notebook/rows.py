"""A graph's table as plain rows, and as text for a terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from moco_nb.errors import printable
from moco_nb.ir import Graph, Node, TensorType, Value
from moco_nb.ir.dims import plain_shape, shape_text
from moco_nb.ir.graph import source_names
from moco_nb.ir.names import UniqueNames
from moco_nb.notebook.facts import Facts, facts_of, graphs_in

_WIDEST_PADDING = 72


class Row(NamedTuple):
    name: str
    op: str
    dialect: str
    inputs: tuple[str, ...]
    shape: tuple[int | str | None, ...] | None
    dtype: str | None
    type_from: str
    parameters: int
    bytes: int | None
    multiply_adds: int | None
    sources: tuple[str, ...]
    family: str
    quantization: str
    region: str
    note: str


class ValueNames:
    """Each value's own name, or one made up for a value that has none."""

    def __init__(self, graph: Graph) -> None:
        self._unique = UniqueNames(graph.values)
        self._made: dict[Value, str] = {}

    def __getitem__(self, value: Value | None) -> str:
        if value is None or value.name:
            return value.name if value else ""
        if value not in self._made:
            self._made[value] = self._unique.claim("const" if value.const else "tensor")
        return self._made[value]


def input_op(graph: Graph) -> str:
    return "Placeholder" if graph.dialect == "tf" else "Input"


def type_from(value: Value) -> str:
    return "unknown" if value.type.dtype is None and value.type.shape is None else value.basis


def remark(node: Node, facts: Facts) -> str:
    """Why a node cannot be converted, or else why it is there."""
    known = facts.of[node]
    return "unsupported: " * known.is_unsupported + str(known.blocker or node.note)


def rows(graph: Graph) -> Iterator[tuple[Value, Row]]:
    """The inputs, then each node's outputs after the constants that it is the first to use."""
    facts, names = facts_of(graph), ValueNames(graph)
    own = _framework_types(graph)
    for region, inner in graphs_in(graph):
        for value, row in _rows(inner, graph, facts, names):
            if type_ := own.get(value):
                is_handle = type_.shape == (2,)  # of a TensorArray, whose items are in its flow
                note = row.note or ("" if is_handle else f"holds {value.type}")
                row = row._replace(shape=plain_shape(type_.shape), dtype=type_.dtype, note=note)
            yield value, row._replace(region=region) if region else row


def _framework_types(graph: Graph) -> dict[Value, TensorType]:
    if graph.dialect != "tf":
        return {}
    from moco_nb.dialects.tf.lower.containers import own_types

    return own_types(graph)


def _rows(graph: Graph, top: Graph, facts: Facts, names: ValueNames) -> Iterator[tuple[Value, Row]]:
    def plain(value: Value, op: str, family: str, sources: Sequence[str]) -> Row:
        type_ = value.type
        return Row(
            names[value], op, top.dialect, (), plain_shape(type_.shape), type_.dtype,
            type_from(value), 0, type_.nbytes, 0, tuple(sources), family,
            str(type_.quantization or ""), "", "",
        )  # fmt: skip

    def constants(values: Sequence[Value]) -> Iterator[tuple[Value, Row]]:
        for value in values:
            if value in unlisted:
                unlisted.remove(value)
                yield value, plain(value, "Const", "constant", source_names(value.origin))

    unlisted = set(graph.constants)
    for value in graph.inputs:
        yield value, plain(value, input_op(top), "input", [names[value]])
    for node in graph.nodes:
        yield from constants(node.inputs)
        known, sources = facts.of[node], node.sources
        inputs = tuple([names[value] for value in node.inputs])
        for index, value in enumerate(node.outputs):
            row = plain(value, node.op.name, known.family, sources)._replace(
                dialect=node.op.dialect,
                inputs=inputs,
                parameters=0 if index else known.parameters,
                multiply_adds=0 if index else known.multiply_adds,
                note=remark(node, facts),
            )
            yield value, row
    yield from constants(graph.outputs)


def table_text(graph: Graph) -> str:
    """The main columns, aligned. A column with nothing in it is left out."""
    lines = [
        (
            row.name,
            row.op,
            shape_text(TensorType(None, row.shape).shape),
            row.dtype or "?",
            f"{row.parameters:,}" if row.parameters else "",
            f"{row.multiply_adds:,}" if row.multiply_adds else "",
            row.region,
            row.note,
        )
        for _, row in rows(graph)
    ]
    titles = "name", "op", "shape", "dtype", "parameters", "multiply_adds", "region", "note"
    columns = []
    for title, *cells in zip(titles, *lines):
        if any(cells):
            texts = [title, *map(printable, cells)]
            width = min(max(map(len, texts)), _WIDEST_PADDING)
            align = str.rjust if title in ("parameters", "multiply_adds") else str.ljust
            columns.append([align(text, width) for text in texts])
    return "\n".join("  ".join(cells).rstrip() for cells in zip(*columns))
