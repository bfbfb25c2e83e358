"""Ops that resize images."""

from __future__ import annotations

from moco_nb.canonical import Builder
from moco_nb.canonical.lowerings.resize import coordinates_of
from moco_nb.dialects.tfl.lower.operands import selects
from moco_nb.ir import Value


@selects("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def resize(
    b: Builder,
    x: Value,
    size: Value,
    *,
    op_name: str,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Value:
    how = coordinates_of(align_corners, half_pixel_centers)
    return b.resize(x, size, "linear" if op_name == "RESIZE_BILINEAR" else "nearest", how)
