"""TFLite computes in float32. 16-bit floats keep their dtype only where they enter and leave."""

from __future__ import annotations

from functools import partial

from moco_nb.canonical import Builder, ops
from moco_nb.ir import Graph, Value
from moco_nb.passes.narrowing import TAKE_ANY_FLOAT, computed_in_float32
from moco_nb.rewrite import Match, Replacement, RulePass
from moco_nb.targets.low_bit import low_bit_matrix

_BACK_TO = {dtype: {"dtype": dtype} for dtype in ("float16", "bfloat16")}
"""The attributes of this pass's own casts, which unlike the model's need not round."""
_LOOKUPS = ops.Gather, ops.GatherND


def _has_16_bit_floats(graph: Graph) -> bool:
    return any(x and x.type.dtype in _BACK_TO for node in graph.walk() for x in node.inputs)


widen_floats = RulePass("use_float32", "Computes 16-bit floats in float32.", _has_16_bit_floats)


@widen_floats.rule()
def compute_in_float32(m: Match) -> Replacement:
    """Casts around the op. Between two such ops, the casts cancel."""
    others = [v for v in m.inputs if v and v.type.dtype in _BACK_TO]
    if not others or not m.node.op.is_canonical or m.node.op in TAKE_ANY_FLOAT:
        return None
    if m.node.op is ops.Cast:
        source = _before_cast(m, others[0])
        return source and m.b.cast(source, m.output.dtype)
    m.note("TFLite has few {0} kernels, so {0} is computed in float32.".format(others[0].dtype))
    return computed_in_float32(m, partial(_as_float32, m), partial(cast_back, m.b))


def cast_back(b: Builder, value: Value, dtype: str) -> Value:
    """A cast from float32 to 16 bits that `widen_floats` may drop again."""
    return b.emit(ops.Cast, [value], _BACK_TO[dtype])[0]


def _before_cast(m: Match, value: Value) -> Value | None:
    cast = m.producer(value, ops.Cast)
    return cast.inputs[0] if cast and cast.attrs is _BACK_TO[value.dtype] else None


def _as_float32(m: Match, value: Value) -> Value:
    if value.type.dtype not in _BACK_TO:
        return value
    reads_weights = m.node.op.family in ("convolution", "linear") or m.node.op in _LOOKUPS
    is_weight = value.const and value.rank > 1 and reads_weights
    if is_weight and value.dtype == "float16":
        return m.b.dequantize(value)  # So it stays small in the file, and is widened only once.
    if (cast := m.producer(value, ops.Cast)) and low_bit_matrix(m, value):
        return m.b.const(cast.inputs[0])  # A cast would keep low-bit weights from their kernels.
    return _before_cast(m, value) or m.b.cast(value, "float32")
