"""The DataFrames."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from moco_nb.blockers import Blocker
from moco_nb.errors import printable
from moco_nb.ir import Graph, Node
from moco_nb.notebook.facts import facts_of
from moco_nb.notebook.rows import Row, rows

if TYPE_CHECKING:
    from moco_nb.result import Result

_FORMULA_STARTS = ("=", "+", "-", "@")
_COUNTS = ("parameters", "bytes", "multiply_adds")


def frame(records: Iterable[Sequence[Any]], columns: Sequence[str]) -> pd.DataFrame:
    """A DataFrame in which text from a model stays text, in a terminal and in a spreadsheet."""
    cells = [[_inert(cell) for cell in record] for record in records]
    series = {
        name: pd.Series(
            [_fitting(n) for n in column] if name in _COUNTS else column,
            dtype="Int64" if name in _COUNTS else None,
        )
        for name, *column in zip(columns, *cells)
    }
    return pd.DataFrame(series)


def _inert(cell: Any) -> Any:
    if isinstance(cell, tuple):
        return tuple([printable(part) if isinstance(part, str) else part for part in cell])
    if not isinstance(cell, str):
        return cell
    return "'" * cell.lstrip().startswith(_FORMULA_STARTS) + printable(cell)


def _fitting(count: int | None) -> int | None:
    return count if count is not None and count < 2**63 else None


def table(graph: Graph) -> pd.DataFrame:
    return frame((row for _, row in rows(graph)), Row._fields)


def summary(graph: Graph) -> pd.DataFrame:
    facts = facts_of(graph).of
    by_op: dict[tuple[str, str], list[Node]] = defaultdict(list)
    for node in facts:
        by_op[node.op.name, node.op.dialect].append(node)
    records = [
        (
            op,
            dialect,
            facts[nodes[0]].family,
            len(nodes),
            sum(facts[node].parameters for node in nodes),
            sum(facts[node].multiply_adds or 0 for node in nodes),
            sum(facts[node].is_unsupported for node in nodes),
        )
        for (op, dialect), nodes in sorted(by_op.items(), key=lambda op: (-len(op[1]), op[0]))
    ]
    columns = "op", "dialect", "family", "nodes", "parameters", "multiply_adds", "unsupported"
    return frame(records, columns)


class Timed(pd.DataFrame):
    """Is displayed without its `seconds`, so that a notebook gives the same output on every run.

    Whatever is derived from it is a plain DataFrame, which shows them.
    """

    def _steady(self) -> Any:
        return self.drop(columns="seconds", errors="ignore")

    def __repr__(self) -> str:
        return repr(self._steady())

    def _repr_html_(self) -> Any:
        return self._steady()._repr_html_()


def passes(result: Result) -> pd.DataFrame:
    records = [
        (
            record.stage,
            record.name,
            len(record.rewrites),
            sum(len(rewrite.removed) for rewrite in record.rewrites),
            sum(len(rewrite.added) for rewrite in record.rewrites),
            node_count(record.before),
            node_count(record.after),
            record.pass_.description,
            record.seconds,
        )
        for record in result.history.records
    ]
    counts = "rewrites", "removed", "added", "nodes_before", "nodes_after"
    return Timed(frame(records, ("stage", "name", *counts, "description", "seconds")))


def node_count(graph: Graph) -> int:
    return sum(1 for _ in graph.walk())


def blockers(found: Iterable[Blocker]) -> pd.DataFrame:
    return frame(found, Blocker._fields)
