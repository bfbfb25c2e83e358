"""A verification as a picture: the graph coloured by error, and error against depth."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from moco_nb.errors import counted
from moco_nb.notebook import style
from moco_nb.notebook.cards import Mark
from moco_nb.notebook.formatting import quoted_keys, shortened, shortened_name
from moco_nb.notebook.outline import Outline
from moco_nb.notebook.overview import Overview, as_section, figure
from moco_nb.notebook.picture import Picture, page
from moco_nb.notebook.scene import draw_level
from moco_nb.notebook.style import HEADING, SMALL, Drawing
from moco_nb.verify.report import ROUNDING, NodeRow, Report, error_text

_GRAPH_WIDTH = 480
_LEFT, _TOP, _WIDTH, _HEIGHT = 52, 34, 320, 220
"""The place and the size of the plot's frame."""
_DECADES = range(round(math.log10(ROUNDING)), 2)
_MOST_DRAWN = 80
"""Past this many nodes, only what is near the fault is drawn."""
_MOST_POINTS = 400
_PER_NODE_HINT = "With per_node=True, this also draws the error at each node."
_COLORS = {"match": style.GREEN, "inherited": style.AMBER, "differs": style.RED}
_LEGEND = dict(zip(("matches", "inherits an error", "errs by itself"), _COLORS.values()))


def report_html(report: Report) -> str:
    """The findings, with a section for each signature if there are several."""
    parts, overview = report.signatures, _overview(report)
    if len(parts) > 1:
        sections = {k: as_section(k, _overview(part), part.verdict) for k, part in parts.items()}
        figures = [figure(len(parts), "signature"), overview.figures[0]]
        overview = overview._replace(figures=figures, lines=[], sections=sections)
        failing = [key for key, part in parts.items() if not part.ok]
        overview = overview.with_line("no match", quoted_keys(failing))
    overview = overview._replace(warnings=[shortened(note, 400) for note in report.notes])
    drawn = {key: _by_node(part) for key, part in parts.items()}
    hint = max((hint for _, hint in drawn.values()), key=bool) if report.nodes else _PER_NODE_HINT
    drawings = {key: drawing for key, (drawing, _) in drawn.items()}
    whole = page(overview, drawings, _LEGEND if report.nodes else {}, hint, None)
    return Picture(whole, repr(report))._repr_html_()


def _overview(report: Report) -> Overview:
    verdicts = [row.verdict for row in report.outputs]
    figures = [(f"{verdicts.count('match')} of {len(verdicts)}", "outputs match")]
    figures += [
        (f"{q.before.value:{q.style}} → {q.after.value:{q.style}}", shortened(q.metric, 24))
        for q in report.quality[:2]
    ]
    kind = shortened(report.graph.name or "model", 48)
    return Overview(report.headline, kind, figures, report.lines())


def _mark(report: Report, row: NodeRow) -> Mark:
    is_noisy = report.criterion.min_snr is not None and row.error >= ROUNDING
    caption = f"{row.snr:.0f} dB" if is_noisy else f"error {error_text(row.error)}"
    verdict: str = row.verdict
    if row.ruined_channels and verdict == "match":
        verdict, caption = "differs", f"{counted(len(row.ruined_channels), 'channel')} ruined"
    weight = 10 * list(_COLORS).index(verdict) + _height_of(row.error)
    return Mark(_COLORS[verdict], caption, weight)


def _by_node(report: Report) -> tuple[Drawing, str]:
    """The graph coloured by error beside the plot, and a hint if only a part of it is drawn."""
    if not report.nodes:
        return Drawing(), ""
    marks = {node: _mark(report, row) for node, row in report.nodes.items()}
    outline, culprit = Outline(report.graph), report.fault and report.fault.node
    level, hint = outline.top, ""
    if culprit and len(report.graph.nodes) > _MOST_DRAWN and outline.named(culprit):
        level = outline.near(outline.find(culprit), 5)
        hint = f"The graph near {shortened_name(culprit, 60)}; report.table() lists every node."
    graph, plot = draw_level(level, marks, _GRAPH_WIDTH), _plot(report)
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
            paint = f'stroke="{color}" stroke-width="{radius}" opacity=".45"'
            parts.append(f'<path d="{bar}" {paint}/>')
        parts.append(f'<circle cx="{x}" cy="{y}" r="{radius}" fill="{color}"/>')
        if report.fault and report.fault.node in row.covers:
            # Near the left edge, the name goes on the right of its dot.
            shift, anchor = (7, "") if 5 * row.depth < 2 * deepest else (-7, "end")
            parts.append(SMALL.text(x + shift, y - 7, shortened_name(row.node, 26), "ink", anchor))
    return Drawing(_LEFT + _WIDTH + 12, _TOP + _HEIGHT + 46, "".join(parts))
