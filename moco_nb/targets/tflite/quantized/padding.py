"""Canonical pads integers with the integer zero, but TFLite pads them with the real zero."""

from __future__ import annotations

from moco_nb.canonical import ops
from moco_nb.rewrite import Match, Replacement, RulePass

pad_as_reals = RulePass("pad_as_reals", "Restates a quantised pad's fill as a real number.")


@pad_as_reals.rule(ops.Pad)
def real_fill(m: Match) -> Replacement:
    """Pads in float, between a QDQ pair that the integer fusion then removes again."""
    x, pads, fill = m.inputs
    quantization = x.type.quantization
    if m.attrs["mode"] != "constant" or quantization is None or quantization.axis is not None:
        return None
    scale, zero_point = quantization.scale, quantization.zero_point
    real = (m.b.cast(fill or 0, "float32") - zero_point) * scale
    return m.b.quantize(m.b.pad(m.b.dequantize(x), pads, real), x.dtype, quantization)
