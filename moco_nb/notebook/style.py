"""Colours, type and text measures. No font is loaded, so text is measured as Helvetica."""

from __future__ import annotations

from html import escape
from typing import NamedTuple

from moco_nb.errors import UsageError, printable
from moco_nb.ir.op import Family

FAMILY_COLORS: dict[Family, str] = {
    "convolution": "#3569cf",
    "linear": "#6152cc",
    "recurrent": "#9340bf",
    "normalization": "#0f8196",
    "activation": "#c65d17",
    "pooling": "#25855a",
    "reduction": "#6d7f1d",
    "math": "#566479",
    "shape": "#8c7358",
    "indexing": "#a34f8b",
    "quantization": "#9c7400",
    "control": "#bd3767",
    "other": "#70757d",
}
RED, AMBER, GREEN, BLUE, GREY = "#d1303a", "#b07500", "#1f8a45", "#2563eb", "#70757d"

_PALETTE = {
    "page": ("#fbfcfe", "#15181e"),
    "card": ("#ffffff", "#222731"),
    "panel": ("#eef2f8", "#2a3140"),
    "border": ("#ccd3de", "#424b5c"),
    "edge": ("#8793a5", "#76829a"),
    "ink": ("#1c2433", "#e6eaf2"),
    "muted": ("#5d6a7e", "#9eaabe"),
    "warning": ("#a63d10", "#ffa873"),
    "accent": ("#2563eb", "#74a7ff"),
}
_FONT = "Helvetica,Arial,'Liberation Sans',sans-serif"
# The widths of the printable ASCII characters, in hundredths of the font's size, from the space on.
_WIDTHS = bytes.fromhex(
    "1c1c2438385943132121273a1c211c1c383838383838383838381c1c3a3a3a38"
    "6643434848433d4e481c32433853484e434e48433d48435e43433d1c1c1c2f38"
    "2138383238381c383816163216533838383821321c383248323232211a213a"
)


class Drawing(NamedTuple):
    """A piece of SVG with its size. It is drawn from its top left corner."""

    width: int = 0
    height: int = 0
    svg: str = ""

    def at(self, x: float, y: float) -> str:
        """The SVG, moved to this place."""
        return f'<g transform="translate({x:.0f} {y:.0f})">{self.svg}</g>'


class Font(NamedTuple):
    """A text style. Its name is its CSS class."""

    name: str
    size: float
    is_bold: bool = False

    def width(self, text: str) -> int:
        """An estimate of the text's width in pixels."""
        return round(sum(map(_advance, text)) * self.size * (0.0109 if self.is_bold else 0.0101))

    def text(self, x: float, y: float, text: str, ink: str = "ink", anchor: str = "") -> str:
        """An SVG <text> element, escaped. `ink` and `anchor` are CSS classes."""
        classes = f"{self.name} {ink} {anchor}".rstrip()
        return f'<text x="{x:g}" y="{y:g}" class="{classes}">{escape(printable(text))}</text>'

    def span(self, text: str, ink: str, gap: int) -> str:
        """An SVG <tspan> element, escaped, that starts `gap` pixels after the last."""
        return f'<tspan dx="{gap}" class="{self.name} {ink}">{escape(printable(text))}</tspan>'


TITLE = Font("title", 18, True)
FIGURE = Font("figure", 14, True)
HEADING = Font("heading", 12, True)
BODY = Font("body", 12)
SMALL = Font("small", 10.5)
TAG = Font("tag", 10.5, True)
_FONTS = TITLE, FIGURE, HEADING, BODY, SMALL, TAG


def _advance(character: str) -> int:
    if " " <= character <= "~":
        return _WIDTHS[ord(character) - 32]
    return {"·": 30, "×": 59}.get(character, 72 if character < "\u1100" else 104)


def palette(theme: str) -> dict[str, str]:
    """The colour of each part of a picture in the "light" or the "dark" theme."""
    if theme not in ("light", "dark"):
        raise UsageError(f"theme= is 'light' or 'dark', not {theme!r}.")
    return {name: light if theme == "light" else dark for name, (light, dark) in _PALETTE.items()}


def colors(theme: str, scope: str = "") -> str:
    """The CSS that colours a picture for the "light" or the "dark" theme."""
    page, card, panel, border, edge, ink, muted, warning, _ = palette(theme).values()
    rules = {
        "page": f"fill:{page};stroke:{border}",
        "card": f"fill:{card};stroke:{border}",
        "panel": f"fill:{panel};stroke:{border}",
        "stub": f"fill:{page};stroke:{edge};stroke-dasharray:3 3",
        "rule": f"stroke:{border}",
        "edge": f"fill:none;stroke:{edge};stroke-width:1.25",
        "arrow": f"fill:{edge}",
        "ink": f"fill:{ink}",
        "muted": f"fill:{muted}",
        "warning": f"fill:{warning}",
        "reversed": f"fill:{page}",
    }
    return "".join(f"{scope}.{name}{{{rule}}}" for name, rule in rules.items())


def typography(scope: str = "") -> str:
    """The CSS for the fonts, with each selector prefixed by `scope`."""
    rules = [f".{f.name}{{font:{700 if f.is_bold else 400} {f.size}px {_FONT}}}" for f in _FONTS]
    rules += [".white{fill:#fff}", ".middle{text-anchor:middle}", ".end{text-anchor:end}"]
    return "".join(scope + rule for rule in rules)
