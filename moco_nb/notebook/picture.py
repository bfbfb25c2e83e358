"""The still picture: an SVG with a header, in HTML that an untrusted notebook leaves alone."""

from __future__ import annotations

import os
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from textwrap import wrap
from typing import NamedTuple

from moco_nb.errors import UsageError
from moco_nb.formats.files import checked_path, save_atomically
from moco_nb.ir import Graph, Node
from moco_nb.notebook import style
from moco_nb.notebook.cards import Mark
from moco_nb.notebook.items import Item
from moco_nb.notebook.outline import Outline
from moco_nb.notebook.overview import Overview, graph_overview
from moco_nb.notebook.scene import Scene, scene
from moco_nb.notebook.style import BODY, FIGURE, HEADING, SMALL, TAG, TITLE
from moco_nb.notebook.words import counted, shortened_name

PAGE_WIDTH = 900
_NARROWEST_PAGE = 660
_MARGIN = 20
_MOST_LISTED_REGIONS = 4
_REGION_BYTES = 120_000
"""How much HTML the regions may add, so that a notebook's output stays small."""


class Drawing(NamedTuple):
    width: int
    height: int
    svg: str

    @staticmethod
    def of(level: Scene) -> Drawing:
        return Drawing(level.layout.width, level.layout.height, level.svg())

    def at(self, x: float, y: float) -> str:
        return f'<g transform="translate({x:.0f} {y:.0f})">{self.svg}</g>'


class Picture:
    """Displays itself in a notebook, and can be saved as an SVG file."""

    def __init__(self, page: Drawing, text: str, regions: str = "") -> None:
        self._page, self._text, self._regions = page, text, regions

    def __repr__(self) -> str:
        return self._text

    def _repr_svg_(self) -> str:
        return self._page.svg

    def _repr_html_(self) -> str:
        return _image(self._page, self._text) + self._regions

    def save(self, path: str | os.PathLike[str]) -> Path:
        path = checked_path(path)
        if path.suffix.lower() != ".svg":
            raise UsageError(f"A picture is saved as .svg, not as {path.name!r}.")
        save_atomically(path.parent, {path.name: [self._page.svg.encode()]})
        return path


def draw(
    graph: Graph,
    *,
    around: str | None = None,
    depth: int = 2,
    inside: str | None = None,
    groups: bool = True,
    constants: bool = False,
    theme: str | None = None,
    marks: Mapping[Node, Mark] | None = None,
    overview: Overview | None = None,
) -> Picture:
    """The picture of a graph, or of a part of it.

    Args:
        around: Draws what is within `depth` edges of this node or tensor.
        inside: Draws the content of this group, or of this If or While region.
        groups: False draws every node, however many there are.
        constants: True draws the nodes of constant subgraphs too.
        theme: "light" or "dark". By default it is the viewer's.
        marks: An outline and a caption for any of the nodes.
        overview: Another header.
    """
    outline = Outline(graph, groups=groups, unfolded=graph.walk() if constants else ())
    overview, level = overview or graph_overview(graph), outline.root.children
    if around is not None:
        outline, level = _around(outline, around, depth, groups)
        part = f"within {counted(depth, 'edge')} of {shortened_name(around, 80)}"
        overview = overview._replace(lines=[*overview.lines, ("showing", part)])
    elif inside is not None:
        group = outline.group_named(inside)
        level, part = group.children, f"inside {shortened_name(group.name, 80)}"
        overview = overview._replace(lines=[*overview.lines, ("showing", part)])
    marks = marks or {}
    drawing = Drawing.of(scene(outline, level, marks, PAGE_WIDTH))
    whole = page(drawing, overview, _legend(outline, level), _hint(level), theme)
    regions = list(_regions(outline, level, marks, theme))
    if len(regions) > _MOST_LISTED_REGIONS:
        regions = [_folded("If and While regions", "".join(regions))]
    return Picture(whole, str(overview), "".join(regions))


def _around(outline: Outline, name: str, depth: int, groups: bool) -> tuple[Outline, list[Item]]:
    if not outline.named(name):
        unfolded = Outline(outline.graph, groups=groups, unfolded=outline.graph.walk())
        outline = unfolded if unfolded.named(name) or unfolded.users(name) else outline
    return outline, outline.near(outline.find(name), depth)


def _legend(outline: Outline, level: Sequence[Item]) -> list[tuple[str, str]]:
    present = {outline.facts.of[node].family for item in level for node in item.nodes()}
    return [(family, color) for family, color in style.FAMILY_COLORS.items() if family in present]


def _hint(level: Sequence[Item]) -> str:
    closed = [item for item in level if item.kind == "group"]
    if not closed:
        return ""
    name = max(closed, key=lambda item: len(item.nodes())).heading
    return (
        f"Open a group with the graph's .show(inside={shortened_name(name, 40)!r}) or .explore()."
    )


def _regions(
    outline: Outline, level: Sequence[Item], marks: Mapping[Node, Mark], theme: str | None
) -> Iterator[str]:
    """A closed <details> for each If and While region, while there is room."""
    owners = [inner for item in level for inner in item.walk() if inner.node]
    regions, room = [region for owner in owners for region in owner.children], _REGION_BYTES
    for count, region in enumerate(regions):
        name = shortened_name(region.name, 80)
        drawing = Drawing.of(scene(outline, region.children, marks, PAGE_WIDTH))
        image = _image(page(drawing, None, [], _hint(region.children), theme), name)
        if (room := room - len(image)) < 0:
            left = counted(len(regions) - count, "more region")
            yield f"<p>{left}: <code>{escape(f'graph.show(inside={name!r})')}</code></p>"
            return
        yield _folded(f"{name}: {counted(len(region.nodes()), 'node')}", image)


def _folded(title: str, html: str) -> str:
    summary = f'<summary style="cursor:pointer">{escape(title)}</summary>'
    return f'<details style="margin:4px 0 4px 12px">{summary}{html}</details>'


def _image(page_: Drawing, text: str) -> str:
    """A wide picture shrinks to fit, but only while its text can be read; then it scrolls."""
    source = b64encode(page_.svg.encode()).decode()
    size = f"max-width:100%;min-width:{page_.width * 2 // 3}px;margin:0"
    image = f'<img src="data:image/svg+xml;base64,{source}" alt="{escape(text)}" style="{size}">'
    return f'<div style="overflow:auto">{image}</div>'


def page(
    drawing: Drawing,
    overview: Overview | None,
    legend: Sequence[tuple[str, str]],
    hint: str,
    theme: str | None,
) -> Drawing:
    """A whole SVG document. It has its own background, so it can be read on any other."""
    top = _headline(overview) if overview else Drawing(0, 0, "")
    narrowest = _NARROWEST_PAGE if overview else SMALL.width(hint)
    width = max(drawing.width, top.width, narrowest)
    parts, y = [], _MARGIN
    if overview:
        details = _details(overview, width)
        parts += [top.at(_MARGIN, y), details.at(_MARGIN, y + top.height)]
        y += top.height + details.height + 12
        parts.append(f'<path class="rule" d="M0 {y}.5h{width + 2 * _MARGIN}"/>')
        y += _MARGIN
    parts.append(drawing.at(_MARGIN + (width - drawing.width) // 2, y))
    footer = _footer(legend, hint, width)
    parts.append(footer.at(_MARGIN, y + drawing.height))
    width, height = width + 2 * _MARGIN, y + drawing.height + footer.height + 14
    colors = style.colors(theme or "light")
    colors += f"@media(prefers-color-scheme:dark){{{style.colors('dark')}}}" * (theme is None)
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}"><style>{style.typography()}{colors}</style>'
        f'<rect class="page" x=".5" y=".5" width="{width - 1}" height="{height - 1}" rx="10"/>'
    )
    return Drawing(width, height, "".join([svg, *parts, "</svg>"]))


def _headline(overview: Overview) -> Drawing:
    start, length = TITLE.width(overview.title) + 12, TAG.width(overview.kind) + 18
    parts = [
        TITLE.text(0, 15, overview.title),
        f'<rect class="panel" x="{start}" width="{length}" height="19" rx="9.5"/>',
        TAG.text(start + length / 2, 13, overview.kind, "muted", "middle"),
    ]
    figures = [
        FIGURE.span(number, "ink", 22 * bool(index)) + BODY.span(noun, "muted", 5)
        for index, (number, noun) in enumerate(overview.figures)
    ]
    width = sum(FIGURE.width(number) + BODY.width(noun) + 27 for number, noun in overview.figures)
    parts.append(f'<text y="42">{"".join(figures)}</text>')
    return Drawing(max(start + length, width), 48, "".join(parts))


def _details(overview: Overview, width: int) -> Drawing:
    entries = [(label, text, "ink") for label, text in overview.lines]
    entries += [("note", text, "warning") for text in overview.warnings]
    indent = max((HEADING.width(label) for label, *_ in entries), default=0) + 10
    parts, y = [], 0
    for label, text, ink in entries:
        parts.append(BODY.text(0, y + 17, label, "muted"))
        fitting = int(0.97 * len(text) * (width - indent) / max(BODY.width(text), 1))
        for line in wrap(text, max(fitting, 20), max_lines=5, placeholder=" …"):
            y += 17
            parts.append(BODY.text(indent, y, line, ink))
    return Drawing(width, y, "".join(parts))


def _footer(legend: Sequence[tuple[str, str]], hint: str, width: int) -> Drawing:
    parts, x, y = [], 0, 20 * bool(legend)
    for name, color in legend:
        if x + SMALL.width(name) + 13 > width:
            x, y = 0, y + 17
        parts.append(f'<rect x="{x}" y="{y - 8}" width="9" height="9" rx="2" fill="{color}"/>')
        parts.append(SMALL.text(x + 13, y, name, "muted"))
        x += SMALL.width(name) + 27
    if hint:
        y += 18
        parts.append(SMALL.text(0, y, hint, "muted"))
    return Drawing(width, y, "".join(parts))
