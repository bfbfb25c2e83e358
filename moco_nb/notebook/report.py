"""A verification as a picture: the graph coloured by error, and error against depth."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from moco_nb.notebook import style
from moco_nb.notebook.cards import Mark
from moco_nb.notebook.outline import Outline
from moco_nb.notebook.overview import Overview
from moco_nb.notebook.picture import Drawing, Picture, page
from moco_nb.notebook.scene import scene
from moco_nb.notebook.style import HEADING, SMALL
from moco_nb.notebook.words import counted, shortened, shortened_name
from moco_nb.verify.report import ROUNDING, NodeRow, OutputRow, Report, error_text

if TYPE_CHECKING:
    from pandas import DataFrame

_GRAPH_WIDTH = 480
_LEFT, _TOP, _WIDTH, _HEIGHT = 52, 34, 320, 220
"""Of the plot's frame."""
_DECADES = range(round(math.log10(ROUNDING)), 2)
_MOST_DRAWN = 80
"""Past this many nodes, only what is near the fault is drawn."""
_MOST_POINTS = 400
_PER_NODE_HINT = "With per_node=True, this also draws the error at each node."
_ESTIMATES = "before", "after", "change"
_COLORS = {"match": style.GREEN, "inherited": style.AMBER, "differs": style.RED}
_LEGEND = [
    ("matches", style.GREEN),
    ("inherits an error", style.AMBER),
    ("errs by itself", style.RED),
]


def report_table(report: Report) -> DataFrame:
    from moco_nb.notebook.tables import frame

    if report.nodes:
        return frame(report.nodes.values(), NodeRow._fields)
    if not report.quality:
        return frame(report.outputs, OutputRow._fields)
    figures = [f"{when}{end}" for when in _ESTIMATES for end in ("", "_low", "_high")]
    records = []
    for row in report.outputs:
        measured: list[tuple[object, ...]] = [
            (quality.metric, *quality.before, *quality.after, *quality.change)
            for quality in report.quality
            if quality.output == row.output
        ]
        records += [(*row, *cells) for cells in measured or [("", *[math.nan] * len(figures))]]
    return frame(records, (*OutputRow._fields, "metric", *figures))


def report_html(report: Report) -> str:
    verdicts = [row.verdict for row in report.outputs]
    qualities = [
        (f"{q.before.value:{q.style}} → {q.after.value:{q.style}}", shortened(q.metric, 24))
        for q in report.quality[:2]
    ]
    overview = Overview(
        report.headline,
        shortened(report.graph.name or "model", 48),
        [(f"{verdicts.count('match')} of {len(verdicts)}", "outputs match"), *qualities],
        report.lines(),
        [shortened(note, 400) for note in report.notes],
    )
    drawing, hint = _by_node(report) if report.nodes else (Drawing(0, 0, ""), _PER_NODE_HINT)
    whole = page(drawing, overview, _LEGEND * bool(report.nodes), hint, None)
    return Picture(whole, repr(report))._repr_html_()


def _mark(report: Report, row: NodeRow) -> Mark:
    is_noisy = report.criterion.min_snr is not None and row.error >= ROUNDING
    caption = f"{row.snr:.0f} dB" if is_noisy else f"error {error_text(row.error)}"
    verdict: str = row.verdict
    if row.ruined_channels and verdict == "match":
        verdict, caption = "differs", f"{counted(len(row.ruined_channels), 'channel')} ruined"
    return Mark(
        _COLORS[verdict], caption, 10 * list(_COLORS).index(verdict) + _height_of(row.error)
    )


def _by_node(report: Report) -> tuple[Drawing, str]:
    marks = {node: _mark(report, row) for node, row in report.nodes.items()}
    outline, hint = Outline(report.graph), ""
    level = outline.root.children
    culprit = report.fault and report.fault.node
    if culprit and len(report.graph.nodes) > _MOST_DRAWN and outline.named(culprit):
        level = outline.near(outline.find(culprit), 5)
        hint = f"The graph near {shortened_name(culprit, 60)}; report.table() lists every node."
    graph, plot = Drawing.of(scene(outline, level, marks, _GRAPH_WIDTH)), _plot(report)
    svg = graph.at(0, 0) + plot.at(graph.width + 24, 0)
    return Drawing(graph.width + 24 + plot.width, max(graph.height, plot.height), svg), hint


def _height_of(error: float) -> float:
    """From 0 at the foot of the plot, where rounding lies, to 1 at its top."""
    decade = min(math.log10(max(error, ROUNDING)), _DECADES[-1])
    return (decade - _DECADES[0]) / (len(_DECADES) - 1)


def _y(error: float) -> int:
    return round(_TOP + _HEIGHT * (1 - _height_of(error)))


def _axes(report: Report, deepest: int) -> Iterator[str]:
    yield HEADING.text(0, 14, "Error against depth")
    for decade in _DECADES:
        y = _y(10.0**decade)
        label = f"{10**decade}" if decade >= 0 else f"{'≤ ' * (decade == _DECADES[0])}1e{decade}"
        yield f'<path class="rule" d="M{_LEFT} {y}.5h{_WIDTH}"/>'
        yield SMALL.text(_LEFT - 8, y + 4, label, "muted", "end")
    if report.criterion.min_snr is None:
        y = _y(report.criterion.tolerance)
        yield f'<path class="edge" stroke-dasharray="4 3" d="M{_LEFT} {y}.5h{_WIDTH}"/>'
        yield SMALL.text(_LEFT + _WIDTH, y - 4, "tolerance", "muted", "end")
    foot = _TOP + _HEIGHT + 18
    yield SMALL.text(_LEFT, foot, "0", "muted", "middle")
    yield SMALL.text(_LEFT + _WIDTH // 2, foot, "nodes from the input", "muted", "middle")
    yield SMALL.text(_LEFT + _WIDTH, foot, f"{deepest:,}", "muted", "middle")
    key = "Dots: each node's whole error. Bars: the part that is its own."
    yield SMALL.text(_LEFT, foot + 20, key, "muted")


def _worst_by_column(rows: Sequence[NodeRow], deepest: int) -> list[NodeRow]:
    """Every row, or where they would overlap, the worst of each column."""
    if len(rows) <= _MOST_POINTS:
        return list(rows)
    ranked = sorted(rows, key=lambda row: (row.verdict == "differs", _height_of(row.error)))
    return list({row.depth * _MOST_POINTS // deepest: row for row in ranked}.values())


def _plot(report: Report) -> Drawing:
    rows = list(report.nodes.values())
    deepest = max(row.depth for row in rows)
    parts, radius = list(_axes(report, deepest)), 3.5 if len(rows) < 60 else 2
    for row in _worst_by_column(rows, deepest):
        x, y = _LEFT + round(_WIDTH * row.depth / deepest), _y(row.error)
        color = _mark(report, row).color
        if row.own_error >= ROUNDING:
            bar = f"M{x} {_TOP + _HEIGHT}V{_y(row.own_error)}"
            parts.append(
                f'<path d="{bar}" stroke="{color}" stroke-width="{radius}" opacity=".45"/>'
            )
        parts.append(f'<circle cx="{x}" cy="{y}" r="{radius}" fill="{color}"/>')
        if report.fault and report.fault.node in row.covers:
            is_left = 5 * row.depth < 2 * deepest  # the errors that follow lie to the right
            name = shortened_name(row.node, 26)
            parts.append(
                SMALL.text(x + (7 if is_left else -7), y - 7, name, "ink", "" if is_left else "end")
            )
    return Drawing(_LEFT + _WIDTH + 12, _TOP + _HEIGHT + 46, "".join(parts))
