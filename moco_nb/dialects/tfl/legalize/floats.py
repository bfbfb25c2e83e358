"""TFLite computes in float32. Other floats keep their dtype only where they enter and leave."""

from __future__ import annotations

from moco_nb.canonical import ops
from moco_nb.ir import Value
from moco_nb.ir.dtypes import FLOATS
from moco_nb.rewrite import Match, Replacement, RulePass

narrow_floats = RulePass("use_float32", "Computes float16, bfloat16 and float64 in float32.")

_BACK_TO = {dtype: {"dtype": dtype} for dtype in FLOATS - {"float32"}}
"""The attributes of this pass's own casts, which unlike the model's need not round."""
_TAKE_ANY_FLOAT = {ops.Bitcast, ops.Dequantize, ops.If, ops.While}


@narrow_floats.rule()
def compute_in_float32(m: Match) -> Replacement:
    others = [v for v in m.inputs if v and v.type.dtype in _BACK_TO]
    if not others or not m.node.op.is_canonical or m.node.op in _TAKE_ANY_FLOAT:
        return None
    if m.node.op is ops.Cast:
        source = _before_cast(m, others[0])
        return source and m.b.cast(source, m.output.dtype)
    m.note(
        f"TFLite has few {others[0].dtype} kernels, so {others[0].dtype} is computed in float32."
    )
    inputs = [_as_float32(m, v) if v and v.type.dtype in _BACK_TO else v for v in m.inputs]
    return [
        m.b.emit(ops.Cast, [new], _BACK_TO[old.dtype])[0] if old.type.dtype in _BACK_TO else new
        for new, old in zip(m.b.emit(m.node.op, inputs, m.attrs), m.node.outputs)
    ]


def _before_cast(m: Match, value: Value) -> Value | None:
    cast = m.producer(value, ops.Cast)
    return cast.inputs[0] if cast and cast.attrs is _BACK_TO[value.dtype] else None


def _as_float32(m: Match, value: Value) -> Value:
    is_weight = value.const and value.rank > 1 and m.node.op.family in ("convolution", "linear")
    if is_weight and value.dtype == "float16":
        return m.b.dequantize(value)  # so that it stays small in the file
    return _before_cast(m, value) or m.b.cast(value, "float32")
