"""The parts of attention for which Circle has an op."""

from __future__ import annotations

from moco_nb.canonical import Builder
from moco_nb.dialects.circle.dialect import circle
from moco_nb.dialects.tfl.lower.operands import on_reals
from moco_nb.errors import Unsupported
from moco_nb.ir import Value


@circle.op("ROPE")
@on_reals
def rope(b: Builder, x: Value, sines: Value, cosines: Value, *, mode: str = "GPT_NEOX") -> Value:
    """Rotary position embedding (Su et al. 2021), pairing the two halves of the last axis."""
    if mode != "GPT_NEOX":
        raise Unsupported(f"no runtime defines the mode {mode}")
    first, second = b.split(x, -1, 2)
    return x * cosines + b.concat([-second, first], -1) * sines
