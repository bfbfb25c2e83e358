"""The attributes that several families of ops share: data formats and sliding windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from moco_nb.canonical import Builder, Size, require
from moco_nb.canonical.lowerings.operands import Ints
from moco_nb.canonical.lowerings.windows import Geometry
from moco_nb.errors import Unsupported
from moco_nb.ir import Value

_Entry = TypeVar("_Entry")


def is_channels_last(data_format: str) -> bool:
    """Reads the attribute `data_format`."""
    if "VECT" in data_format:
        raise Unsupported(f"the layout {data_format} is not supported")
    return not data_format.startswith(("NC", "CHANNELS_FIRST"))


def spatial(entries: Sequence[_Entry], channels_last: bool = True) -> tuple[_Entry, ...]:
    """Keeps the entries for the spatial axes, from a list that has one for every axis."""
    return tuple(entries[1:-1] if channels_last else entries[2:])


def spatial_steps(entries: Sequence[int], channels_last: bool = True) -> Ints:
    """As `spatial`, for sizes and steps that must be 1 on the batch and channel axes."""
    if entries and (entries[0] != 1 or entries[-1 if channels_last else 1] != 1):
        raise Unsupported("its window spans or strides over the batch or the channels")
    return spatial(entries, channels_last)


def geometry_of(
    *,
    strides: Sequence[int],
    padding: str,
    dilations: Ints = (),
    explicit_paddings: Ints = (),
    data_format: str = "NHWC",
) -> Geometry:
    """Reads the attributes of a convolution or a pool."""
    last = is_channels_last(data_format)
    require(padding in ("SAME", "VALID", "EXPLICIT"), f"{padding!r} is not a kind of padding")
    pairs = spatial(list(zip(explicit_paddings[::2], explicit_paddings[1::2])), last)
    pads = pairs if padding == "EXPLICIT" else padding.lower()
    return Geometry(spatial_steps(strides, last), spatial_steps(dilations, last), pads, last)


def as_float(b: Builder, x: Size) -> Value:
    """Casts to float32, in which the image kernels compute."""
    return b.cast(x, "float32")
