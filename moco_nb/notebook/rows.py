"""The rows of `table()`, and their text for a terminal, which needs no pandas."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from moco_nb.errors import printable
from moco_nb.ir import Graph, Model, TensorType, Value
from moco_nb.ir.dims import plain_shape, shape_text
from moco_nb.ir.graph import source_names
from moco_nb.ir.names import UniqueNames
from moco_nb.ir.sharing import ConstantPool
from moco_nb.notebook.facts import (
    Facts,
    facts_in_turn,
    graphs_in,
    is_weight,
    stored_bytes,
    weight_identity,
)
from moco_nb.notebook.overview import other_signatures
from moco_nb.notebook.signatures import graphs_of

_WIDEST_PADDING = 72


class Row(NamedTuple):
    """One tensor. The manual's page on notebooks says what each column holds."""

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


class ValueNames(dict[Value | None, str]):
    """Each value's own name, or one made up for a value that has none."""

    def __init__(self, graph: Graph) -> None:
        self._unique = UniqueNames(graph.values)

    def __missing__(self, value: Value | None) -> str:
        if value is None or value.name:
            return value.name if value else ""
        return self.setdefault(value, self._unique.claim("const" if value.const else "tensor"))


def input_op(graph: Graph) -> str:
    """What the tables call the op of a graph's input."""
    return "Placeholder" if graph.dialect == "tf" else "Input"


def type_from(value: Value) -> str:
    """How the value's type came to be known."""
    return "unknown" if value.type.dtype is None and value.type.shape is None else value.basis


def rows(graphs: Mapping[str, Graph]) -> dict[str, list[Row]]:
    """The rows of each signature. A shared weight has its bytes only in its first row."""
    listed: dict[str, list[Row]] = {key: [] for key in graphs}
    pool, first_rows = ConstantPool(), dict[Hashable, str]()
    for key, facts in facts_in_turn(graphs):
        graph, framework_types = graphs[key], dict[Value, TensorType]()
        for dialect in {op.home for op in graph.ops if op.home}:
            framework_types |= dialect.framework_types(graph)
        for value, row in _rows(graph, facts):
            if type_ := framework_types.get(value):
                is_handle = type_.shape == (2,)  # A TensorArray's items are in its flow instead.
                note = row.note or ("" if is_handle else f"holds {value.type}")
                row = row._replace(shape=plain_shape(type_.shape), dtype=type_.dtype, note=note)
            if row.family == "constant" and is_weight(value):
                if first := first_rows.get(identity := weight_identity(pool, value)):
                    row = row._replace(bytes=0, note=f"shares the data of {first}")
                first_rows.setdefault(identity, repr(row.name) + (key and f" in {key!r}"))
            listed[key].append(row)
    return listed


def _rows(graph: Graph, facts: Facts) -> Iterator[tuple[Value, Row]]:
    """The inputs, then each node's outputs after the constants that it is the first to use."""
    names = ValueNames(graph)

    def plain(value: Value, op: str, family: str, sources: Sequence[str]) -> Row:
        type_ = value.type
        return Row(
            names[value], op, graph.dialect, (), plain_shape(type_.shape), type_.dtype,
            type_from(value), 0, stored_bytes(value), 0, tuple(sources), family,
            str(type_.quantization or ""), region, "",
        )  # fmt: skip

    def constants(values: Sequence[Value]) -> Iterator[tuple[Value, Row]]:
        for value in values:
            if value in unlisted:
                unlisted.remove(value)
                yield value, plain(value, "Const", "constant", source_names(value.origin))

    for region, inner in graphs_in(graph):  # noqa: B007 (`plain` reads it)
        unlisted = set(inner.constants)
        for value in inner.inputs:
            yield value, plain(value, input_op(graph), "input", [names[value]])
        for node in inner.nodes:
            yield from constants(node.inputs)
            known, sources = facts.of[node], node.sources
            inputs = tuple([names[value] for value in node.inputs])
            for index, value in enumerate(node.outputs):
                row = plain(value, node.op.name, known.family, sources)._replace(
                    dialect=node.op.dialect,
                    inputs=inputs,
                    parameters=0 if index else known.parameters,
                    multiply_adds=0 if index else known.multiply_adds,
                    note=facts.remark(node),
                )
                yield value, row
        yield from constants(inner.outputs)


def table_text(shown: Graph | Model) -> str:
    """The main columns, aligned. A column with nothing in it is left out."""
    lines = [
        {
            "signature": key,
            "name": row.name,
            "op": row.op,
            "shape": shape_text(TensorType(None, row.shape).shape),
            "dtype": row.dtype or "?",
            "parameters": f"{row.parameters:,}" if row.parameters else "",
            "multiply_adds": f"{row.multiply_adds:,}" if row.multiply_adds else "",
            "region": row.region,
            "note": row.note,
        }
        for key, listed in rows(graphs_of(shown)).items()
        for row in listed
    ]
    columns = []
    for title in lines[0] if lines else ():
        if any(cells := [printable(line[title]) for line in lines]):
            width = min(max(map(len, [title, *cells])), _WIDEST_PADDING)
            align = str.rjust if title in ("parameters", "multiply_adds") else str.ljust
            columns.append([align(text, width) for text in (title, *cells)])
    text = "\n".join("  ".join(cells).rstrip() for cells in zip(*columns))
    others = isinstance(shown, Graph) and other_signatures(shown)
    return f"{text}\n\nSignature: {others}." if others else text
