"""Finds the keys and values of the lookup tables that a model fills once, as it is loaded."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from moco_nb.canonical.lowerings.tables import table_constant
from moco_nb.importers.tensorflow.scopes import Library, Scope
from moco_nb.importers.tensorflow.state import graph_of, origin_of
from moco_nb.ir import Array, Constant, Graph, Value

FILLS = re.compile(r"(InitializeTable|LookupTableImport)(V2)?")
_UPDATES = re.compile(r"LookupTable(Insert|Remove)(V2)?")
Tables = dict[str, Callable[[], Constant]]
"""Reads a table, by the name of its node."""


def are_fixed(library: Library) -> bool:
    """Whether nothing in the model changes a table's entries."""
    nodes: list[Iterable[Any]] = [library.graph_def.node]
    nodes += [function.node_def for function in library.protos.values()]
    return not any(_UPDATES.fullmatch(node.op) for each in nodes for node in each)


def has_fixed_tables(library: Library) -> bool:
    """Whether the graph has tables, and they never change."""
    return any("HashTable" in node.op for node in library.graph_def.node) and are_fixed(library)


def filled_by(graph: Graph, array_of: Callable[[str, Value, Graph], Array]) -> Tables:
    """The tables that the graph fills. `array_of` computes one of its values, for a table."""

    def read(name: str, *contents: Value) -> Constant:
        keys, values = (array_of(name, x, graph) for x in contents)
        return table_constant(keys, values)

    fills = (node.inputs for node in graph.nodes if FILLS.fullmatch(node.op.name))
    named = {origin_of(graph, table).name: contents for table, *contents in fills}
    return {name: partial(read, name, *contents) for name, contents in named.items()}


def filling_graph(scope: Scope) -> Graph:
    """What fills the tables of a graph whose loader would run every such node."""
    return graph_of(
        scope, [name for name, node in scope.protos.items() if FILLS.fullmatch(node.op)]
    )
