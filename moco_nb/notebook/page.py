"""A page: headers, drawings and a legend in one SVG, and the HTML that shows it in a notebook."""

from __future__ import annotations

import os
from base64 import b64encode
from collections.abc import Mapping
from html import escape
from pathlib import Path
from textwrap import wrap
from typing import Any

from moco_nb.errors import UsageError
from moco_nb.formats.files import checked_path, save_atomically
from moco_nb.notebook import style
from moco_nb.notebook.overview import Overview
from moco_nb.notebook.style import BODY, FIGURE, HEADING, SMALL, TAG, TITLE, Drawing

PAGE_WIDTH = 900
_NARROWEST_PAGE = 660
_MARGIN = 20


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


def page(
    overview: Overview | None,
    drawings: Mapping[str, Drawing],
    legend: Mapping[Any, str],
    hint: str,
    theme: str | None,
) -> Drawing:
    """A whole SVG document, with a background of its own so that it can be read on any other.

    `drawings` goes by signature. If the overview has sections, each drawing is put under its own.
    `legend` has the colour of each name.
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
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}"><style>{style.typography()}{colors}</style>'
        f'<rect class="page" x=".5" y=".5" width="{width - 1}" height="{height - 1}" rx="10"/>'
    )
    return Drawing(width, height, f"{svg}{content}</svg>")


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


def _footer(legend: Mapping[Any, str], hint: str, width: int) -> Drawing:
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
