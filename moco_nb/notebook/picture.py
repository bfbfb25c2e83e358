"""Still pictures: a page of headers, drawings and a legend, and the HTML that shows it."""

from __future__ import annotations

import os
from base64 import b64encode
from collections.abc import Iterator, Mapping
from html import escape
from pathlib import Path
from textwrap import wrap
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from moco_nb.errors import UsageError, counted
from moco_nb.formats.files import checked_path, save_atomically
from moco_nb.ir import Graph
from moco_nb.notebook import style
from moco_nb.notebook.cards import Marks
from moco_nb.notebook.formatting import dotted, quoted_keys, shortened, shortened_name
from moco_nb.notebook.outline import Level, Outline
from moco_nb.notebook.overview import Overview, overview_of
from moco_nb.notebook.scene import draw_level
from moco_nb.notebook.signatures import Shown, graphs_of, where_found
from moco_nb.notebook.style import BODY, FAMILY_COLORS, FIGURE, HEADING, SMALL, TAG, TITLE, Drawing

PAGE_WIDTH = 900
_NARROWEST_PAGE = 660
_MARGIN = 20
_MOST_LISTED_REGIONS = 4
_MOST_DRAWN_SIGNATURES = 8
_REGION_BYTES = 120_000
"""How much HTML the regions may add, so that a notebook's output stays small."""
_OPEN_GRAPH = "Open a group with the graph's .show(inside={!r}) or .explore()."
_OPEN_MODEL = _OPEN_GRAPH.replace("graph", "model")
_Drawings: TypeAlias = Mapping[str, Drawing]
"""A drawing for each signature's key."""
_Legend: TypeAlias = Mapping[Any, str]
"""The colour of each name."""

_pictures: WeakKeyDictionary[Shown, Picture] = WeakKeyDictionary()


class Picture:
    """Displays itself in a notebook, and can be saved as an SVG file."""

    def __init__(self, page: Drawing, text: str, html_below: str = "") -> None:
        self._page, self._text, self._html_below = page, text, html_below

    def __repr__(self) -> str:
        return self._text

    def _repr_svg_(self) -> str:
        return self._page.svg

    def _repr_html_(self) -> str:
        """An <img>, because an untrusted notebook strips inline SVG.

        A wide picture shrinks to fit while its text can be read, and then scrolls.
        """
        source = f"data:image/svg+xml;base64,{b64encode(self._page.svg.encode()).decode()}"
        size = f"max-width:100%;min-width:{self._page.width * 2 // 3}px;margin:0"
        image = f'<img src="{source}" alt="{escape(self._text)}" style="{size}">'
        return f'<div style="overflow:auto">{image}</div>{self._html_below}'

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes the picture to a file whose name ends in .svg, and returns its path."""
        path = checked_path(path)
        if path.suffix.lower() != ".svg":
            raise UsageError(f"A picture is saved as .svg, not as {path.name!r}.")
        save_atomically(path.parent, {path.name: [self._page.svg.encode()]})
        return path


class View(NamedTuple):
    """The keywords of `Drawable.show`."""

    around: str | None = None
    depth: int = 2
    inside: str | None = None
    groups: bool = True
    constants: bool = False
    theme: str | None = None

    def level_of(self, graph: Graph) -> tuple[Level, str]:
        """What to draw of one signature, and how the header describes it."""
        outline = Outline(graph, graph.walk() if self.constants else (), self.groups)
        if (name := self.around) is not None:
            if not outline.named(name):  # Constant subgraphs are drawn too if the name is in one.
                whole = Outline(graph, graph.walk(), self.groups)
                outline = whole if whole.named(name) or whole.users(name) else outline
            level = outline.near(outline.find(name), self.depth)
            return level, f"within {counted(self.depth, 'edge')} of {shortened_name(name, 80)}"
        if self.inside is not None:
            group = outline.group_named(self.inside)
            return Level(outline, group.children), f"inside {shortened_name(group.name, 80)}"
        return outline.top, ""


def default_picture(shown: Shown) -> Picture:
    """What a notebook displays. It asks for each format in turn, so the picture is cached."""
    if shown not in _pictures:
        _pictures[shown] = _draw(shown, View(), _MOST_DRAWN_SIGNATURES)
    return _pictures[shown]


def show(shown: Shown, around: str | None, depth: int, **given: Any) -> Picture:
    """See `Drawable.show`."""
    return _draw(shown, view_of(around, depth, given))


def view_of(around: str | None, depth: int, given: Mapping[str, Any]) -> View:
    """Checks the keywords of `Drawable.show`."""
    if unknown := given.keys() - (known := View._fields):
        raise UsageError(f"{min(unknown)}= is not a keyword. The keywords are {', '.join(known)}.")
    return View(around, depth, **given)


def _draw(shown: Shown, view: View, most_signatures: int | None = None) -> Picture:
    graphs = graphs_of(shown)
    found = where_found(dict([*graphs.items()][:most_signatures]), view.level_of)
    levels = {key: level for key, (level, _) in found.items()}
    overview = overview_of(shown).with_line("showing", next(iter(found.values()))[1])
    overview = overview.with_line("not drawn", quoted_keys([k for k in graphs if k not in found]))
    drawings = {key: draw_level(level, {}, PAGE_WIDTH) for key, level in levels.items()}
    families = {family for level in levels.values() for family in level.families()}
    legend = {family: color for family, color in FAMILY_COLORS.items() if family in families}
    hints = (group_hint(lv, _OPEN_MODEL if key else _OPEN_GRAPH) for key, lv in levels.items())
    whole = page(overview, drawings, legend, max(hints, key=bool), view.theme)
    return Picture(whole, str(overview), regions_html(levels, view.theme, {}))


def group_hint(level: Level, sentence: str) -> str:
    """The sentence with the name of the level's largest group in it, if it has any."""
    if not (closed := [item for item in level.items if item.kind == "group"]):
        return ""
    name = shortened_name(max(closed, key=lambda item: len(item.nodes())).heading, 40)
    return sentence.format(name)


def regions_html(levels: Mapping[str, Level], theme: str | None, marks: Marks) -> str:
    """What goes below a picture: its If and While regions, each of which opens on a click."""
    regions = list(_regions(levels, theme, marks))
    html = "".join(regions)
    return _collapsed("If and While regions", html) if len(regions) > _MOST_LISTED_REGIONS else html


def _regions(levels: Mapping[str, Level], theme: str | None, marks: Marks) -> Iterator[str]:
    """A closed <details> for each If and While region, while there is room."""
    regions = [(key, lv, region) for key, lv in levels.items() for region in lv.regions()]
    room = _REGION_BYTES
    for count, (key, outer, region) in enumerate(regions):
        level, name = Level(outer.outline, region.children), shortened_name(region.name, 80)
        drawing, hint = draw_level(level, marks, PAGE_WIDTH), group_hint(level, _OPEN_GRAPH)
        whole = page(None, {key: drawing}, {}, hint, theme)
        image = Picture(whole, name)._repr_html_()
        if (room := room - len(image)) < 0:
            left = counted(len(regions) - count, "more region")
            yield f"<p>{left}: <code>{escape(f'graph.show(inside={name!r})')}</code></p>"
            return
        title = f"{name}: {counted(len(region.nodes()), 'node')}"
        yield _collapsed(dotted(shortened(key, 48), title), image)


def _collapsed(title: str, html: str) -> str:
    summary = f'<summary style="cursor:pointer">{escape(title)}</summary>'
    return f'<details style="margin:4px 0 4px 12px">{summary}{html}</details>'


def page(
    overview: Overview | None, drawings: _Drawings, legend: _Legend, hint: str, theme: str | None
) -> Drawing:
    """A whole SVG document, with a background of its own so that it can be read on any other.

    If the overview has sections, each drawing is put under its own.
    """
    sections: list[tuple[Overview | None, Drawing | None]] = [(overview, None)]
    if overview and overview.sections:
        sections += [(overview.sections[k], d if d.svg else None) for k, d in drawings.items()]
    else:
        sections = [(overview, drawing) for drawing in drawings.values()]
    widths = [_headline(header).width for header, _ in sections if header]
    widths += [drawing.width for drawing in drawings.values()]
    width = max([_NARROWEST_PAGE if overview else SMALL.width(hint), *widths])
    parts, y = [], 0
    for header, drawing in sections:
        if y:
            y += _MARGIN
            parts.append(f'<path class="edge" d="M0 {y}.5h{width + 2 * _MARGIN}"/>')
        y += _MARGIN
        if header:
            top, details = _headline(header), _details(header, width)
            parts += [top.at(_MARGIN, y), details.at(_MARGIN, y + top.height)]
            y += top.height + details.height
        if header and drawing:
            parts.append(f'<path class="rule" d="M0 {y + 12}.5h{width + 2 * _MARGIN}"/>')
            y += 12 + _MARGIN
        if drawing:
            parts.append(drawing.at(_MARGIN + (width - drawing.width) // 2, y))
            y += drawing.height
    footer = _footer(legend, hint, width)
    parts.append(footer.at(_MARGIN, y))
    return _document(width + 2 * _MARGIN, y + footer.height + 14, "".join(parts), theme)


def _document(width: int, height: int, content: str, theme: str | None) -> Drawing:
    colors = style.colors(theme or "light")
    if theme is None:
        colors += f"@media(prefers-color-scheme:dark){{{style.colors('dark')}}}"
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    sheet = f'<rect class="page" x=".5" y=".5" width="{width - 1}" height="{height - 1}" rx="10"/>'
    content = f"<style>{style.typography()}{colors}</style>{sheet}{content}"
    return Drawing(width, height, f'<svg xmlns="http://www.w3.org/2000/svg" {size}>{content}</svg>')


def _headline(overview: Overview) -> Drawing:
    start, length = TITLE.width(overview.title) + 12, TAG.width(overview.kind) + 18
    svg, width = TITLE.text(0, 15, overview.title), 0
    svg += f'<rect class="panel" x="{start}" width="{length}" height="19" rx="9.5"/>'
    svg += TAG.text(start + length / 2, 13, overview.kind, "muted", "middle") + '<text y="42">'
    for number, noun in overview.figures:
        svg += FIGURE.span(number, "ink", 22 * bool(width)) + BODY.span(noun, "muted", 5)
        width += FIGURE.width(number) + BODY.width(noun) + 27
    return Drawing(max(start + length, width), 48, svg + "</text>")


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


def _footer(legend: _Legend, hint: str, width: int) -> Drawing:
    parts, x, y = [], 0, 20 * bool(legend)
    for name, color in legend.items():
        if x + SMALL.width(name) + 13 > width:
            x, y = 0, y + 17
        parts.append(f'<rect x="{x}" y="{y - 8}" width="9" height="9" rx="2" fill="{color}"/>')
        parts.append(SMALL.text(x + 13, y, name, "muted"))
        x += SMALL.width(name) + 27
    if hint:
        y += 18
        parts.append(SMALL.text(0, y, hint, "muted"))
    return Drawing(width, y, "".join(parts))
