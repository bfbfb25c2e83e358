"""Timings as a picture: bars for the ops that take the most time, above the graph in colours."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

from moco_nb.ir import Node
from moco_nb.notebook import style
from moco_nb.notebook.cards import Mark
from moco_nb.notebook.formatting import dotted, duration, percentage, shortened, shortened_name
from moco_nb.notebook.overview import Overview
from moco_nb.notebook.picture import PAGE_WIDTH, Picture, View, group_hint, page, regions_html
from moco_nb.notebook.profile_rows import Row
from moco_nb.notebook.scene import draw_level
from moco_nb.notebook.signatures import where_found
from moco_nb.notebook.style import HEADING, SMALL, Drawing
from moco_nb.profiling.measuring import Measurement

_HEAT = {0.15: "#b3132b", 0.05: "#d9541e", 0.01: "#a8820f", 0.0: "#7d8899"}
"""The colour from each share of the time upwards."""
_LEFT_OUT = "#7b3fc4"
_LEGEND = dict(
    zip(("15% of the time or more", "5% to 15%", "1% to 5%", "under 1%"), _HEAT.values())
)
_MOST_BARS, _ROW, _BAR, _FIGURES, _GAP = 8, 17, 110, 96, 28
_Bar = tuple[str, Sequence[Row]]
"""A label, and the rows whose times it adds up."""


def draw_times(
    overview: Overview, shown: Mapping[str, tuple[Measurement, list[Row]]], view: View, text: str
) -> Picture:
    """The whole page, with the regions of loops and branches below it."""
    found = where_found({key: part.graph for key, (part, _) in shown.items()}, view.level_of)
    levels, parts = {key: level for key, (level, _) in found.items()}, next(iter(found.values()))[1]
    by_node = {e.node: row for part, rows in shown.values() for e, row in zip(part.entries, rows)}
    marks, drawings = partial(_marks, by_node), {}
    for key, level in levels.items():
        graph, rows = draw_level(level, marks, PAGE_WIDTH), shown[key][1]
        drawings[key] = graph if parts else _stacked(_charts(rows), graph)
    is_split = any(row.reason for _, rows in shown.values() for row in rows)
    legend = _LEGEND | ({"outside XNNPACK": _LEFT_OUT} if is_split else {})
    hints = (
        group_hint(level, "Open a group with .show(inside={!r}).") for level in levels.values()
    )
    hint = f"{max(hints, key=bool)} table() has a row for each op.".lstrip()
    whole = page(overview.with_line("showing", parts), drawings, legend, hint, view.theme)
    return Picture(whole, text, regions_html(levels, view.theme, marks))


def _heat(share: float) -> str:
    return next(color for least, color in _HEAT.items() if share >= least)


def _totals(rows: Sequence[Row]) -> tuple[float, float]:
    """The seconds and the share of these rows together."""
    return sum(row.seconds for row in rows), sum(row.share for row in rows)


def _marks(by_node: Mapping[Node | None, Row], nodes: Sequence[Node]) -> list[Mark]:
    """The time of a card's nodes together, and how many of them the delegate has left."""
    rows = [by_node[node] for node in nodes if node in by_node]
    (seconds, share), marks = _totals(rows), []
    if seconds:
        marks.append(Mark(_heat(share), dotted(duration(seconds), percentage(share))))
    if left := sum(bool(row.reason) for row in rows):
        marks.append(Mark(_LEFT_OUT, f"{left} " * (len(rows) > 1) + "outside XNNPACK"))
    return marks


def _stacked(top: Drawing, bottom: Drawing) -> Drawing:
    width, y = max(top.width, bottom.width), top.height + _GAP
    svg = top.at((width - top.width) / 2, 0) + bottom.at((width - bottom.width) / 2, y)
    return Drawing(width, y + bottom.height, svg)


def _charts(rows: Sequence[Row]) -> Drawing:
    counts = Counter(row.op for row in rows)
    by_op = [
        (f"{count} {shortened(op, 22)}", [row for row in rows if row.op == op])
        for op, count in counts.items()
    ]
    by_node = [(shortened_name(row.node or row.op, 34), [row]) for row in rows]
    left, right = _chart("Time by op", by_op), _chart("Slowest nodes", by_node)
    svg = left.svg + right.at(left.width + _GAP, 0)
    return Drawing(left.width + _GAP + right.width, max(left.height, right.height), svg)


def _chart(title: str, bars: Sequence[_Bar]) -> Drawing:
    """The longest bars. The part of each that ran outside the delegate has its own colour."""
    bars = sorted(bars, key=lambda bar: -_totals(bar[1])[0])[:_MOST_BARS]
    start = max((SMALL.width(label) for label, _ in bars), default=0) + 8
    longest = max((_totals(rows)[0] for _, rows in bars), default=0) or 1
    svg, y = HEADING.text(0, 11, title), 14
    for label, rows in bars:
        y += _ROW
        (seconds, share), left_out = _totals(rows), _totals([r for r in rows if r.reason])[0]
        svg += SMALL.text(0, y, label)
        for part, color in ((seconds, style.BLUE), (left_out, _LEFT_OUT)):
            if part:
                size = f'width="{max(_BAR * part / longest, 1):.1f}" height="11"'
                svg += f'<rect x="{start}" y="{y - 9}" {size} rx="2" fill="{color}"/>'
        figures = dotted(duration(seconds), percentage(share))
        svg += SMALL.text(round(start + _BAR * seconds / longest) + 6, y, figures, "muted")
    return Drawing(start + _BAR + _FIGURES, y + 4, svg)
