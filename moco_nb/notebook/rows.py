"""The rows of `table()`, and their text for a terminal, which needs no pandas."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from itertools import chain
from typing import Any

from moco_nb.ir import Graph, Model, TensorType, Value
from moco_nb.ir.dims import plain_shape, shape_text
from moco_nb.ir.graph import source_names
from moco_nb.ir.names import UniqueNames
from moco_nb.ir.sharing import ConstantPool
from moco_nb.notebook.facts import Facts, graphs_in, is_weight, stored_bytes, weight_identity
from moco_nb.notebook.formatting import aligned
from moco_nb.notebook.overview import other_signatures
from moco_nb.notebook.signatures import facts_in_turn

_TEXT_COLUMNS = "name", "op", "shape", "dtype", "parameters", "multiply_adds", "region", "note"


def type_from(value: Value) -> str:
    """How the value's type came to be known."""
    return "unknown" if value.type.dtype is None and value.type.shape is None else value.basis


class Row:
    """One tensor, described as a constant until it is told what makes it.

    Its attributes are the columns of `table()`, in order. The manual says what each holds.
    """

    def __init__(self, name: str, value: Value, dialect: str, region: str) -> None:
        self.name, self.op, self.dialect, self.inputs = name, "Const", dialect, tuple[str, ...]()
        self.shape, self.dtype = plain_shape(value.type.shape), value.type.dtype
        self.type_from, self.parameters, self.bytes = type_from(value), 0, stored_bytes(value)
        self.multiply_adds: int | None = 0
        self.sources, self.family = tuple(source_names(value.origin)), "constant"
        self.quantization, self.region, self.note = str(value.type.quantization or ""), region, ""


COLUMNS = tuple(vars(Row("", Value(), "", "")))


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


def rows(shown: Graph | Model) -> dict[str, list[Row]]:
    """The rows of each signature. A shared weight has its bytes only in its first row."""
    listed: dict[str, list[Row]] = {}
    pool, first_rows = ConstantPool(), dict[Hashable, str]()
    for key, graph, facts in facts_in_turn(shown):
        listed[key], framework_types = [], dict[Value, TensorType]()
        for dialect in {op.home for op in graph.ops if op.home}:
            framework_types |= dialect.framework_types(graph)
        for value, row in _rows(graph, facts):
            if type_ := framework_types.get(value):
                is_handle = type_.shape == (2,)  # A TensorArray's items are in its flow instead.
                row.note = row.note or ("" if is_handle else f"holds {value.type}")
                row.shape, row.dtype = plain_shape(type_.shape), type_.dtype
            if row.family == "constant" and is_weight(value):
                if first := first_rows.get(identity := weight_identity(pool, value)):
                    row.bytes, row.note = 0, f"shares the data of {first}"
                first_rows.setdefault(identity, repr(row.name) + (key and f" in {key!r}"))
            listed[key].append(row)
    return listed


def _rows(graph: Graph, facts: Facts) -> Iterator[tuple[Value, Row]]:
    """The inputs, then each node's outputs after the constants that it is the first to use."""
    names = ValueNames(graph)
    for region, inner in graphs_in(graph):
        inputs, used = set(inner.inputs), [(*node.inputs, *node.outputs) for node in inner.nodes]
        for value in filter(None, dict.fromkeys(chain(inner.inputs, *used, inner.outputs))):
            row = Row(names[value], value, graph.dialect, region)
            if node := inner.producers.get(value):
                known = facts.of[node]
                row.op, row.dialect, row.family = node.op.name, node.op.dialect, known.family
                row.inputs = tuple([names[operand] for operand in node.inputs])
                row.sources, row.note = tuple(node.sources), known.remark
                if value is node.output:
                    row.parameters, row.multiply_adds = known.parameters, known.multiply_adds
            elif value in inputs:
                row.op, row.family, row.sources = input_op(graph), "input", (row.name,)
            yield value, row


def table_text(shown: Graph | Model) -> str:
    """The main columns, aligned. A column with nothing in it is left out."""
    lines = [{"signature": key, **vars(row)} for key, own in rows(shown).items() for row in own]
    titles = "signature", *_TEXT_COLUMNS
    columns = {title: [_cell(title, line[title]) for line in lines] for title in titles}
    text = aligned(columns, right=("parameters", "multiply_adds"))
    others = isinstance(shown, Graph) and other_signatures(shown)
    return f"{text}\n\nSignature: {others}." if others else text


def _cell(column: str, content: Any) -> str:
    if column == "shape":
        return shape_text(TensorType(None, content).shape)
    if not content:
        return "?" if column == "dtype" else ""
    return f"{content:,}" if isinstance(content, int) else str(content)
