"""Holds computed 2-bit and 4-bit integers in int8, which every target has kernels for."""

from __future__ import annotations

from moco_nb.canonical import ops
from moco_nb.canonical.quantization import SUB_BYTE_RANGES, real_limits
from moco_nb.passes.matching import RESHAPES
from moco_nb.rewrite import Match, Replacement, RulePass
from moco_nb.rewrite.forms import redo

widen_sub_byte_integers = RulePass(
    "widen_sub_byte_integers", "Holds 2-bit and 4-bit tensors in int8, clamped to their own range."
)
_MOVES = *RESHAPES, ops.Identity, ops.Transpose, ops.Slice, ops.Gather


@widen_sub_byte_integers.rule(ops.Cast)
def widen_at_source(m: Match) -> Replacement:
    """Moves the cast to a wider type back to where the narrow integers are made."""
    if not (levels := SUB_BYTE_RANGES.get(m.inputs[0].dtype)) or not (source := m.producer(0)):
        return None
    b, dtype = m.b, m.output.dtype
    if source.op in _MOVES:
        return redo(b, source, b.cast(source.inputs[0], dtype))
    if source.op is ops.Quantize:
        x, grid = source.inputs[0], source.attrs["quantization"]
        low, high = real_limits(grid, levels, x.rank)
        x = b.minimum(b.maximum(x, low), high) if low.ndim else b.clip(x, float(low), float(high))
        return b.cast(b.quantize(x, "int8", grid), dtype)
    clip = m.producer(source.inputs[0], ops.Clip) if source.op is ops.Cast else None
    if clip and (clip.attrs["low"], clip.attrs["high"]) == levels:
        return b.cast(b.cast(clip.output, "int32"), dtype)
    return None
