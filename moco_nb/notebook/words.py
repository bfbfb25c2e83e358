"""Numbers, types and names as short text."""

from __future__ import annotations

from collections.abc import Sequence

from moco_nb.errors import printable
from moco_nb.ir import Dim, TensorType

_DOT = " · "


def amount(number: float, units: Sequence[str] = ("", " K", " M", " G", " T")) -> str:
    """Three significant digits, as in "3.49 M"."""
    for power, unit in enumerate(units):
        if number < 999.5 * 1000**power:
            return f"{number / 1000**power:.3g}{unit}"
    return f"over 999{units[-1]}"


def file_size(nbytes: int) -> str:
    return amount(nbytes, (" bytes", " kB", " MB", " GB", " TB"))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def dotted(*parts: object) -> str:
    """The parts that are not empty, on one line."""
    return _DOT.join(str(part) for part in parts if part)


def sizes(shape: Sequence[Dim] | None) -> str:
    return "unknown shape" if shape is None else "×".join(map(str, shape)) or "scalar"


def type_label(type_: TensorType) -> str:
    if type_.dtype is None and type_.shape is None:
        return "unknown type"
    return f"{type_.dtype or 'unknown dtype'} {sizes(type_.shape)}"


def is_known(type_: TensorType) -> bool:
    return type_.dtype is not None and type_.shape is not None


def shortened(text: str, length: int) -> str:
    """Printable, and cut at the end."""
    text = printable(text[: length + 1])
    return text if len(text) <= length else text[: length - 1] + "…"


def shortened_name(name: str, length: int) -> str:
    """Printable, and cut at the start, since a name's end tells it from its neighbours."""
    name = printable(name[-length - 1 :])
    return name if len(name) <= length else "…" + name[1 - length :]
