"""Reads channels-last images at computed positions, with bilinear interpolation."""

from __future__ import annotations

from moco_nb.canonical import Builder
from moco_nb.canonical.lowerings.elementwise import add_n
from moco_nb.canonical.lowerings.operands import arange
from moco_nb.canonical.lowerings.resize import clamped
from moco_nb.canonical.lowerings.sampling import linear_taps, read_taps
from moco_nb.ir import Value


def bilinear(b: Builder, x: Value, rows: Value, columns: Value) -> Value:
    """The positions have the batch as their first axis. Whatever is outside an image is zero."""
    images = b.along(arange(b, b.dim(x, 0)), 0, rows.rank)
    taps = [linear_taps(b, positions) for positions in (rows, columns)]
    return add_n(b, *read_taps(b, b.move_axis(x, -1, 1), images, taps))


def dense_image_warp(b: Builder, x: Value, flow: Value) -> Value:
    """Each pixel comes from where the flow leads back to, or from the nearest edge."""
    positions = []
    for axis, offsets in enumerate(b.unstack(flow, 3, 2), 1):
        own = b.along(arange(b, b.dim(x, axis), flow.dtype), axis, 3)
        positions.append(clamped(b, own - offsets, b.dim(x, axis)))
    return bilinear(b, x, *positions)
