"""Every view. Those that need pandas or the widgets import them when they are called."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from moco_nb.errors import UsageError
from moco_nb.ir import Graph
from moco_nb.notebook.comparison import Diff
from moco_nb.notebook.overview import graph_overview, result_overview
from moco_nb.notebook.picture import Picture, draw
from moco_nb.notebook.rows import table_text

if TYPE_CHECKING:
    from pandas import DataFrame

    from moco_nb.notebook.explorer.widgets import GraphExplorer, ResultExplorer
    from moco_nb.result import Result
    from moco_nb.verify import Report

__all__ = ["table_text"]

_pictures: WeakKeyDictionary[Graph, Picture] = WeakKeyDictionary()


def plain_text(graph: Graph) -> str:
    return str(graph_overview(graph))


def _picture(graph: Graph) -> Picture:
    """A notebook asks for each format in turn, so the picture is kept while its graph lives."""
    if graph not in _pictures:
        _pictures[graph] = draw(graph)
    return _pictures[graph]


def html(graph: Graph) -> str:
    return _picture(graph)._repr_html_()


def svg(graph: Graph) -> str:
    return _picture(graph)._repr_svg_()


def show(graph: Graph, around: str | None = None, depth: int = 2, **options: Any) -> Picture:
    if unknown := options.keys() - (known := draw.__kwdefaults__ or {}):
        raise UsageError(f"{min(unknown)}= is not a keyword. The keywords are {', '.join(known)}.")
    return draw(graph, around=around, depth=depth, **options)


def diff(
    before: Graph,
    after: Graph,
    *,
    around: str | None = None,
    depth: int = 1,
    theme: str | None = None,
) -> Diff:
    """Draws two graphs side by side, marking the nodes that were removed, added and changed.

    Of large graphs that differ little, it draws what is within `depth` edges of the changes.
    `around` narrows it to one group or node, and what that became.
    """
    if not (isinstance(before, Graph) and isinstance(after, Graph)):
        raise UsageError("diff takes two graphs, such as moco_nb.load(path) and result.graph.")
    return Diff(before, after, around, depth, theme)


def result_html(result: Result) -> str:
    return draw(result.graph, overview=result_overview(result))._repr_html_()


def result_text(result: Result) -> str:
    return str(result_overview(result))


def explore(graph: Graph) -> GraphExplorer:
    from moco_nb.notebook.explorer import widgets

    return widgets.GraphExplorer(graph)


def explore_result(result: Result) -> ResultExplorer:
    from moco_nb.notebook.explorer import widgets

    return widgets.ResultExplorer(result)


def explorer_page(graph: Graph) -> str:
    from moco_nb.notebook.explorer import page

    return page.explorer_page(graph)


def table(graph: Graph) -> DataFrame:
    from moco_nb.notebook import tables

    return tables.table(graph)


def summary(graph: Graph) -> DataFrame:
    from moco_nb.notebook import tables

    return tables.summary(graph)


def by_signature(tables: Mapping[str, DataFrame]) -> DataFrame:
    """The tables of several signatures as one, with a first column that says whose each row is."""
    from pandas import concat

    if len(tables) == 1:
        return next(iter(tables.values()))
    return concat(tables, names=["signature"]).reset_index(level=0).reset_index(drop=True)


def passes(result: Result) -> DataFrame:
    from moco_nb.notebook import tables

    return tables.passes(result)


def trace(result: Result, name: str) -> DataFrame:
    from moco_nb.notebook import lineage, tables

    return tables.frame(lineage.trace(result.history, name), lineage.Trace._fields)


def report_html(report: Report) -> str:
    from moco_nb.notebook import report as report_views

    return report_views.report_html(report)


def report_table(report: Report) -> DataFrame:
    from moco_nb.notebook import report as report_views

    return report_views.report_table(report)


def check(source: Any, to: str = "tflite", **keywords: Any) -> DataFrame:
    """What would block a conversion: a row for each node, with the reason and the way out.

    It takes the arguments of `convert`, and has no rows if the model converts.
    """
    from moco_nb.notebook import tables
    from moco_nb.pipeline import run_stages

    return tables.blockers(run_stages(source, to, **keywords).blockers)
