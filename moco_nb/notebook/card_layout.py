"""Where each card goes, and the paths of the edges. A tall drawing is wrapped into columns."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from moco_nb.notebook.cards import ARROW, Card
from moco_nb.notebook.sugiyama import Rows, Vertex, arrange

_SHORTEST_COLUMN = 460
_MOST_COLUMNS = 5
_MOST_UNEVEN = 2.5
_GUTTER = 18
_HEADROOM = 28
_RADIUS = 9


class Layout(NamedTuple):
    """The size of a drawing, and the places of its cards and edges."""

    width: int
    height: int
    places: list[tuple[int, int]]
    """The middle of each card's top edge."""
    paths: list[str]
    """For each card, the SVG path of the edges that leave it, in absolute points."""


class _Band(NamedTuple):
    """The measures of one row."""

    left: float
    right: float
    height: int
    gap: int
    """The room under it, in which edges curve."""
    exits: int
    """How many of its vertices have an edge to the next row."""


def lay_out(cards: Sequence[Card], before: Sequence[Sequence[int]], page_width: int = 0) -> Layout:
    """Lays out the cards. `before` lists the cards that each one reads from."""
    boxes = [Vertex(index, card.width / 2, card.reach) for index, card in enumerate(cards)]
    rows = arrange(boxes, before)
    if not rows:
        return Layout(0, 0, [], [])
    bands = [_band(row, cards) for row in rows]
    return _route(rows, bands, _wrap(bands, page_width), len(cards))


def _band(row: Sequence[Vertex], cards: Sequence[Card]) -> _Band:
    slant = max((abs(upper.x - lower.x) for upper in row for lower in upper.below), default=0)
    return _Band(
        row[0].x - row[0].left,
        row[-1].x + row[-1].right,
        max((cards[vertex.source].depth for vertex in row if not vertex.is_lane), default=0),
        ARROW + (2 if slant < 1 else round(min(16 + slant / 9, 70))),
        sum(bool(vertex.below) for vertex in row),
    )


def _extent(bands: Sequence[_Band]) -> tuple[float, float]:
    return min(band.left for band in bands), max(band.right for band in bands)


def _wrap(bands: Sequence[_Band], page_width: int) -> list[range]:
    """The rows of each column: as many as fit and help, cut where a single edge crosses."""
    tops = [0, *accumulate(band.height + band.gap for band in bands)]
    narrow = [row for row in range(2, len(bands) - 1) if bands[row - 1].exits <= 1]

    def cut_near(y: float) -> int:
        return min(narrow, key=lambda row: abs(tops[row] - y))

    most = min(tops[-1] // _SHORTEST_COLUMN, _MOST_COLUMNS) if narrow and page_width else 1
    for count in range(most, 1, -1):
        cuts = sorted({cut_near(tops[-1] * part / count) for part in range(1, count)})
        spans = list(pairwise([0, *cuts, len(bands)]))
        extents = [_extent(bands[start:stop]) for start, stop in spans]
        width = sum(right - left for left, right in extents) + 2 * _GUTTER * len(cuts)
        heights = [tops[stop] - tops[start] for start, stop in spans]
        if width <= page_width and max(heights) <= _MOST_UNEVEN * min(heights):
            return [range(*span) for span in spans]
    return [range(len(bands))]


def _route(rows: Rows, bands: Sequence[_Band], columns: Sequence[range], count: int) -> Layout:
    """Puts the columns side by side, and draws the edges of `count` cards from row to row."""
    at: dict[Vertex, tuple[int, int]] = {}
    gutters: dict[int, float] = {}
    width, height = 0.0, 0
    for column in columns:
        left, right = _extent(bands[column.start : column.stop])
        y = _HEADROOM if column.start else 0
        for row in column:
            at |= {vertex: (round(vertex.x - left + width), y) for vertex in rows[row]}
            y += bands[row].height + bands[row].gap
        width += right - left
        if column.stop < len(rows):
            gutters[column[-1]] = width + _GUTTER
            width += 2 * _GUTTER
            y += _RADIUS - bands[column[-1]].gap
        height = max(height, y)
    places, paths = [(0, 0)] * count, [""] * count
    for row, (vertices, band) in enumerate(zip(rows, bands)):
        for vertex in vertices:
            if not vertex.is_lane:
                places[vertex.source] = at[vertex]
        for upper in (vertex for vertex in vertices if vertex.below):
            x, top = at[upper]
            y = top + band.height
            # An edge starts behind its card, whose height is not known here.
            pieces = [f"M{x} {top if upper.is_lane else top + 1}L{x} {y}"]
            for lower in upper.below:
                end_x, end_y = at[lower]
                end = end_x, end_y if lower.is_lane else end_y - ARROW + 1
                if row in gutters:
                    pieces.append(_wrapped_edge((x, y), end, round(gutters[row])))
                else:
                    pieces.append(_curve((x, y), end))
            paths[upper.source] += "".join(pieces)
    return Layout(round(width), height, places, paths)


def _curve(start: tuple[int, int], end: tuple[int, int]) -> str:
    (x, y), (end_x, end_y) = start, end
    if x == end_x:
        return f"M{x} {y}L{x} {end_y}"
    pull = (end_y - y) * 3 // 4
    return f"M{x} {y}C{x} {y + pull} {end_x} {end_y - pull} {end_x} {end_y}"


def _wrapped_edge(start: tuple[int, int], end: tuple[int, int], side: int) -> str:
    """An edge from the foot of a column, up the gutter at `side`, to the head of the next."""
    (x, y), (end_x, end_y), r = start, end, _RADIUS
    return (
        f"M{x} {y}Q{x} {y + r} {x + r} {y + r}L{side - r} {y + r}Q{side} {y + r} {side} {y}"
        f"L{side} {r}Q{side} 0 {side + r} 0L{end_x - r} 0Q{end_x} 0 {end_x} {r}L{end_x} {end_y}"
    )
