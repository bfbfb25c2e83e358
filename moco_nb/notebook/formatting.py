"""Numbers, types and names as short text."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from moco_nb.errors import printable
from moco_nb.ir import Dim, TensorType

_WIDEST_PADDING = 72


def amount(number: float, units: Sequence[str] = ("", " K", " M", " G", " T")) -> str:
    """Three significant digits, as in "3.49 M"."""
    for power, unit in enumerate(units):
        if number < 999.5 * 1000**power:
            return f"{number / 1000**power:.3g}{unit}"
    return f"over 999{units[-1]}"


def file_size(nbytes: int) -> str:
    """Three significant digits, as in "53.6 kB"."""
    return amount(nbytes, (" bytes", " kB", " MB", " GB", " TB"))


def duration(seconds: float) -> str:
    """Three significant digits, as in "1.25 ms"."""
    return amount(seconds * 1e9, (" ns", " µs", " ms", " s")) if seconds else "0"


def percentage(share: float) -> str:
    """A whole number, or below 10% one decimal."""
    return f"{share:.0%}" if share >= 0.0995 else f"{share:.1%}"


def aligned(columns: Mapping[str, Sequence[str]], right: Container[str] = ()) -> str:
    """The cells under their titles, made printable. A column with nothing in it is left out."""
    padded = []
    for title, texts in columns.items():
        if any(cells := list(map(printable, texts))):
            width = min(max(map(len, [title, *cells])), _WIDEST_PADDING)
            align = str.rjust if title in right else str.ljust
            padded.append([align(text, width) for text in (title, *cells)])
    return "\n".join("  ".join(cells).rstrip() for cells in zip(*padded))


def dotted(*parts: object) -> str:
    """The parts that are not empty, on one line."""
    return " · ".join(str(part) for part in parts if part)


def limited(entries: Sequence[Any], most: int, entry: Callable[[str], Any] = str) -> list[Any]:
    """At most this many entries. If there are more, `entry` makes the last from "and 3 more"."""
    rest = len(entries) - most + 1
    return [*entries[: most - 1], entry(f"and {rest} more")] if rest > 1 else list(entries)


def quoted_keys(keys: Sequence[str]) -> str:
    """The first few keys of signatures, on one line."""
    return ", ".join(limited([f"'{shortened(key, 48)}'" for key in keys], 7))


def sizes(shape: Sequence[Dim] | None) -> str:
    """A shape, with a multiplication sign between its sizes."""
    return "unknown shape" if shape is None else "×".join(map(str, shape)) or "scalar"


def type_label(type_: TensorType) -> str:
    """A dtype followed by a shape."""
    if type_.dtype is None and type_.shape is None:
        return "unknown type"
    return f"{type_.dtype or 'unknown dtype'} {sizes(type_.shape)}"


def is_known(type_: TensorType) -> bool:
    """Whether both the dtype and the rank are known."""
    return type_.dtype is not None and type_.shape is not None


def shortened(text: str, length: int) -> str:
    """The text made printable, and cut at the end if it is too long."""
    text = printable(text[: length + 1])
    return text if len(text) <= length else text[: length - 1] + "…"


def shortened_name(name: str, length: int) -> str:
    """The name made printable, and cut at the start, since its end is what tells it apart."""
    name = printable(name[-length - 1 :])
    return name if len(name) <= length else "…" + name[1 - length :]
