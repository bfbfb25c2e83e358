"""One level of an outline, laid out and drawn. A tall drawing is wrapped into columns."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

from moco_nb.notebook.cards import ARROW, Card, Cards, Marks
from moco_nb.notebook.outline import Level, predecessors
from moco_nb.notebook.style import Drawing
from moco_nb.notebook.sugiyama import Vertex, arrange

_SHORTEST_COLUMN = 460
_MOST_COLUMNS = 5
_MOST_UNEVEN = 2.5
_GUTTER = 18
_HEADROOM = 28
_RADIUS = 9


class Scene:
    """A level's items, with stubs for what lies outside it.

    Each item has a card, a box whose `x` and `y` are the card's place, and the SVG path of the
    edges that leave it.
    """

    def __init__(self, level: Level, marks: Marks, page_width: int = 0) -> None:
        """With a `page_width`, a tall scene is wrapped into as many columns as fit in it."""
        self.items = level.outline.with_stubs(level.items)
        self.cards = list(map(Cards(level, marks).card, self.items))
        self.boxes = [Vertex(i, card.width / 2, card.reach) for i, card in enumerate(self.cards)]
        rows = [_Row(row, self.cards) for row in arrange(self.boxes, predecessors(self.items))]
        self.width, self.height = _place(_wrap(rows, page_width)) if rows else (0, 0)
        self.paths = [""] * len(self.items)
        for row in rows:
            for vertex in row.exits:
                self.paths[vertex.source] += row.edges_from(vertex)


def draw_level(level: Level, marks: Marks, page_width: int) -> Drawing:
    """The level's scene as a still drawing."""
    scene = Scene(level, marks, page_width)
    svg = f'<path class="edge" d="{"".join(scene.paths)}"/>'
    for card, box in zip(scene.cards, scene.boxes):
        label = card.label and f'<g transform="translate(0 {card.height})">{card.label}</g>'
        svg += f'<g transform="translate({box.x} {box.y})">{card.svg}{card.arrow}{label}</g>'
    return Drawing(scene.width, scene.height, svg)


class _Row:
    """The vertices that lie side by side, with their measures."""

    def __init__(self, vertices: Sequence[Vertex], cards: Sequence[Card]) -> None:
        self.vertices, self.exits = vertices, [vertex for vertex in vertices if vertex.below]
        self.height = max((cards[v.source].depth for v in vertices if not v.is_lane), default=0)
        slant = max((abs(v.x - lower.x) for v in vertices for lower in v.below), default=0)
        self.gap = ARROW + (2 if slant < 1 else round(min(16 + slant / 9, 70)))
        """The room under it, in which edges curve."""
        self.gutter = 0
        """If it ends a column, the x at which its edges run up to the head of the next."""

    def edges_from(self, upper: Vertex) -> str:
        """The SVG path from one of its vertices to the next row. It starts behind the card."""
        x, y, side, r = upper.x, upper.y + self.height, self.gutter, _RADIUS
        path = f"M{x} {upper.y if upper.is_lane else upper.y + 1}L{x} {y}"
        for lower in upper.below:
            end_x, end_y = lower.x, lower.y if lower.is_lane else lower.y - ARROW + 1
            if side:
                path += f"M{x} {y}Q{x} {y + r} {x + r} {y + r}L{side - r} {y + r}"
                path += f"Q{side} {y + r} {side} {y}L{side} {r}Q{side} 0 {side + r} 0"
                path += f"L{end_x - r} 0Q{end_x} 0 {end_x} {r}L{end_x} {end_y}"
            elif x == end_x:
                path += f"M{x} {y}L{x} {end_y}"
            else:
                pull = (end_y - y) * 3 // 4
                path += f"M{x} {y}C{x} {y + pull} {end_x} {end_y - pull} {end_x} {end_y}"
        return path


def _extent(rows: Sequence[_Row]) -> tuple[float, float]:
    ends = [(row.vertices[0], row.vertices[-1]) for row in rows]
    return min(v.x - v.left for v, _ in ends), max(v.x + v.right for _, v in ends)


def _wrap(rows: list[_Row], page_width: int) -> list[list[_Row]]:
    """The rows of each column: as many as fit and help, cut where a single edge crosses."""
    tops = [0, *accumulate(row.height + row.gap for row in rows)]
    narrow = [index for index in range(2, len(rows) - 1) if len(rows[index - 1].exits) <= 1]
    most = min(tops[-1] // _SHORTEST_COLUMN, _MOST_COLUMNS) if narrow and page_width else 1
    for count in range(most, 1, -1):
        even_cuts = [tops[-1] * part / count for part in range(1, count)]
        cuts = {min(narrow, key=lambda index: abs(tops[index] - y)) for y in even_cuts}
        spans = list(pairwise([0, *sorted(cuts), len(rows)]))
        columns = [rows[start:stop] for start, stop in spans]
        width = sum(right - left for left, right in map(_extent, columns)) + 2 * _GUTTER * len(cuts)
        heights = [tops[stop] - tops[start] for start, stop in spans]
        if width <= page_width and max(heights) <= _MOST_UNEVEN * min(heights):
            return columns
    return [rows]


def _place(columns: Sequence[Sequence[_Row]]) -> tuple[int, int]:
    """Moves each vertex to its place in columns that stand side by side, and gives their size."""
    width, height = 0.0, 0
    for column in columns:
        left, right = _extent(column)
        y = 0 if column is columns[0] else _HEADROOM
        for row in column:
            for vertex in row.vertices:
                vertex.x, vertex.y = round(vertex.x - left + width), y
            y += row.height + row.gap
        width += right - left
        if column is not columns[-1]:
            column[-1].gutter = round(width + _GUTTER)
            width += 2 * _GUTTER
            y += _RADIUS - column[-1].gap
        height = max(height, y)
    return round(width), height
