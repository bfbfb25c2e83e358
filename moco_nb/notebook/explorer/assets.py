"""What a browser loads: the explorers' script and style sheet, or a whole page with both."""

from __future__ import annotations

import json
from html import escape
from pathlib import Path

from moco_nb.errors import printable
from moco_nb.ir import Graph, Model
from moco_nb.notebook import style
from moco_nb.notebook.explorer.pane import Json, Pane, heading
from moco_nb.notebook.outline import Outline
from moco_nb.notebook.overview import overview_of
from moco_nb.notebook.signatures import graphs_of
from moco_nb.progress import progress

_DARK_HOSTS = ":is([data-jp-theme-light=false],.vscode-dark) "
_HOSTS_WITHOUT_A_THEME = "body:not([data-jp-theme-light],.vscode-light) "


def _read(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def script(*names: str) -> str:
    """One JavaScript module: the files that every explorer needs, followed by these."""
    return "\n".join(_read(f"{name}.js") for name in ("dom", "canvas", "inspector", *names))


def _theme(theme: str, host: str) -> str:
    variables = "".join(f"--{name}:{color};" for name, color in style.palette(theme).items())
    panels = f"{host}.moco{{{variables}color-scheme:{theme}}}"
    return panels + style.colors(theme, f"{host}.moco svg ")


def style_sheet() -> str:
    """The CSS, which follows the notebook's theme, or else the system's."""
    preferred = f"@media(prefers-color-scheme:dark){{{_theme('dark', _HOSTS_WITHOUT_A_THEME)}}}"
    themes = _theme("light", "") + _theme("dark", _DARK_HOSTS) + preferred
    return style.typography(".moco svg ") + themes + _read("explorer.css")


def explorer_page(shown: Graph | Model) -> str:
    """The graph explorer as one file, with every answer that it could ask a kernel for."""
    overview, signatures = overview_of(shown), []
    for key, graph in graphs_of(shown).items():
        pane = Pane(Outline(graph).top)
        answers: Json = {"index": heading(overview, key) | pane.index(), "scene": {}, "details": {}}
        for id_, item in enumerate(progress(pane.items[1:], "Drawing"), 1):
            if item.children:
                answers["scene"][id_] = pane.scene(id_)
            if item.kind != "group":
                answers["details"][id_] = pane.details(id_)
        signatures.append({"key": printable(key), **answers})
    data = json.dumps(signatures, separators=(",", ":")).replace("<", "\\u003c")
    code, page = script("graph", "standalone"), _read("page.html")
    return page.format(title=escape(overview.title), style=style_sheet(), data=data, script=code)
