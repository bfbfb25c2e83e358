"""Turns float ops between DEQUANTIZE and QUANTIZE into integer kernels.

This runs on TFL ops, after legalization, so the reshapes, pads and transposes that it adds are
ops like any other. Whatever has no exact integer kernel stays in float, which is still right.
"""

from __future__ import annotations

from moco_nb.dialects.tfl.quantized.fusion import integer_kernels
from moco_nb.dialects.tfl.quantized.hybrid import hybrid_kernels
from moco_nb.dialects.tfl.quantized.kernels import LITERT
from moco_nb.dialects.tfl.quantized.padding import pad_as_reals
from moco_nb.rewrite import Pass

__all__ = ["AFTER", "BEFORE", "HYBRID", "integer_kernels"]

BEFORE: list[Pass] = [pad_as_reals]
"""On Canonical."""
AFTER: list[Pass] = [integer_kernels(LITERT)]
HYBRID: list[Pass] = [hybrid_kernels]
"""These round their inputs at run time, so they are used only when that is asked for."""
