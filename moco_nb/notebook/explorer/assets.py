"""The explorers' script and style sheet."""

from __future__ import annotations

from pathlib import Path

from moco_nb.notebook import style

_DARK_HOSTS = ":is([data-jp-theme-light=false],.vscode-dark) "
_HOSTS_WITHOUT_A_THEME = "body:not([data-jp-theme-light],.vscode-light) "


def _read(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def script(*names: str) -> str:
    """One JavaScript module: the files that every explorer needs, followed by these."""
    return "\n".join(_read(f"{name}.js") for name in ("dom", "canvas", "inspector", *names))


def _theme(theme: str, host: str) -> str:
    return f"{host}.moco{{{style.variables(theme)}}}" + style.colors(theme, f"{host}.moco svg ")


def style_sheet() -> str:
    """The CSS, which follows the notebook's theme, or else the system's."""
    preferred = f"@media(prefers-color-scheme:dark){{{_theme('dark', _HOSTS_WITHOUT_A_THEME)}}}"
    themes = _theme("light", "") + _theme("dark", _DARK_HOSTS) + preferred
    return style.typography(".moco svg ") + themes + _read("explorer.css")
