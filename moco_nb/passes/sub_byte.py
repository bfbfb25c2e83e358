"""Holds computed 2-bit and 4-bit integers in int8, which every target has kernels for."""

from __future__ import annotations

from moco_nb.canonical import Trait, ops, ops_with
from moco_nb.canonical.quantization import real_limits
from moco_nb.ir import Node, Value
from moco_nb.ir.dtypes import SUB_BYTE, value_range
from moco_nb.rewrite import Match, Replacement, RulePass

widen_sub_byte_integers = RulePass(
    "widen_sub_byte_integers", "Holds 2-bit and 4-bit tensors in int8, clamped to their own range."
)
_MOVES = ops_with(Trait.MOVES) - {ops.Split}


@widen_sub_byte_integers.rule(ops.Cast)
def widen_at_source(m: Match) -> Replacement:
    """Moves the cast to a wider type back to where the narrow integers are made."""
    if m.inputs[0].dtype not in SUB_BYTE:
        return None
    moves, source = [], m.producer(0)
    while source and source.op in _MOVES:
        moves.append(source)
        source = m.producer(source.inputs[0])
    if not source or not (wide := _as_int8(m, source)):
        return None
    for move in reversed(moves):
        wide = m.b.redo(move, wide)
    return m.b.cast(wide, m.output.dtype)


def _as_int8(m: Match, source: Node) -> Value | None:
    """The same integers in int8, if `source` keeps them within their range."""
    b, levels = m.b, value_range(source.output.dtype)
    if source.op is ops.Quantize:
        x, quantization = source.inputs[0], source.attrs["quantization"]
        low, high = real_limits(quantization, levels, x.rank)
        x = b.minimum(b.maximum(x, low), high) if low.ndim else b.clip(x, float(low), float(high))
        return b.quantize(x, "int8", quantization)
    clip = m.producer(source.inputs[0], ops.Clip) if source.op is ops.Cast else None
    is_saturated = clip and (clip.attrs["low"], clip.attrs["high"]) == levels
    return b.cast(source.inputs[0], "int8") if is_saturated else None
