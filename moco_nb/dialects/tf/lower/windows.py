"""How TensorFlow's attributes describe a sliding window."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from moco_nb.canonical import END, Builder
from moco_nb.canonical.lowerings.operands import Ints
from moco_nb.canonical.registry import require
from moco_nb.canonical.windows import Pads, Window
from moco_nb.errors import Unsupported
from moco_nb.ir import Value

_Entry = TypeVar("_Entry")
_MOST_TAPS = 4096


def is_channels_last(data_format: str) -> bool:
    if "VECT" in data_format:
        raise Unsupported(f"the layout {data_format} is not supported")
    return not data_format.startswith(("NC", "CHANNELS_FIRST"))


def spatial(entries: Sequence[_Entry], channels_last: bool = True) -> tuple[_Entry, ...]:
    """Of an entry for each axis, those for the spatial axes."""
    return tuple(entries[1:-1] if channels_last else entries[2:])


def spatial_steps(entries: Sequence[int], channels_last: bool = True) -> Ints:
    if entries and (entries[0] != 1 or entries[-1 if channels_last else 1] != 1):
        raise Unsupported("its window spans or strides over the batch or the channels")
    return spatial(entries, channels_last)


class Geometry(NamedTuple):
    """The keywords of the builder's convolutions and pools."""

    strides: Ints
    dilations: Ints
    padding: str | Pads
    channels_last: bool

    @staticmethod
    def of(
        *,
        strides: Sequence[int],
        padding: str,
        dilations: Ints = (),
        explicit_paddings: Ints = (),
        data_format: str = "NHWC",
        **_: Any,
    ) -> Geometry:
        last = is_channels_last(data_format)
        require(padding in ("SAME", "VALID", "EXPLICIT"), f"{padding!r} is not a kind of padding")
        pairs = spatial(list(zip(explicit_paddings[::2], explicit_paddings[1::2])), last)
        pads = pairs if padding == "EXPLICIT" else padding.lower()
        return Geometry(spatial_steps(strides, last), spatial_steps(dilations, last), pads, last)

    def window(self, kernel: Sequence[int]) -> Window:
        return Window.of(kernel, self.strides, self.dilations)


def taps(
    b: Builder, x: Value, kernel: Sequence[int], geometry: Geometry, fill: float
) -> Iterator[tuple[Ints, Value]]:
    """For each kernel position, what it sees of `x` at every step."""
    window, last = geometry.window(kernel), geometry.channels_last
    if math.prod(kernel) > _MOST_TAPS:
        raise Unsupported(f"its window has more than {_MOST_TAPS} elements")

    def on_every_axis(entries: Iterable[Any], elsewhere: Any) -> list[Any]:
        return [elsewhere, *entries, elsewhere] if last else [elsewhere, elsewhere, *entries]

    pads = b.window_pads(x, window, window.padding(spatial(x.shape, last), geometry.padding), last)
    x = b.pad(x, on_every_axis(pads, (0, 0)), fill)
    spans = [n - (extent - 1) for n, extent in zip(spatial(b.dims(x), last), window.extents)]
    steps = on_every_axis(window.strides, 1)
    for position in np.ndindex(window.kernel):
        starts = [k * dilation for k, dilation in zip(position, window.dilations)]
        ends = on_every_axis(map(b.add, spans, starts), END)
        yield position, b.slice(x, on_every_axis(starts, 0), ends, steps)
