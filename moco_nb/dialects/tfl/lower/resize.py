"""Ops that resize images."""

from __future__ import annotations

from moco_nb.canonical.lowerings.resize import resize_image
from moco_nb.dialects.tfl.lower.operands import selects

selects("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")(resize_image)
