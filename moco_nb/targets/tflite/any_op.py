"""The rules that are tried first on every op: for dtypes without arithmetic, and empty tensors."""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import CANONICAL, ops
from moco_nb.errors import Unsupported
from moco_nb.ir import Value
from moco_nb.ir.dtypes import FLOATS, INTEGERS, numpy_dtype
from moco_nb.rewrite import Match, Replacement
from moco_nb.targets.legalizer import Rules
from moco_nb.targets.tflite.operands import is_empty

rules = Rules()
_COMPUTABLE = FLOATS | INTEGERS | {"bool"}
_ARITHMETIC = {
    op
    for op in CANONICAL.values()
    if op.family not in ("shape", "indexing", "quantization", "control")
} - {ops.Cast, ops.Bitcast, ops.Equal, ops.NotEqual}


@rules.rule(*CANONICAL.values())
def empty_tensors(m: Match) -> Replacement:
    """Many kernels fail on a tensor with no elements, but such a tensor is a constant.

    Arithmetic in a dtype that no kernel computes in is refused here, before it is taken apart.
    """
    dtype = m.inputs[0].type.dtype if m.node.op in _ARITHMETIC else None
    if dtype and dtype not in _COMPUTABLE:
        raise Unsupported(f"TFLite has no arithmetic in {dtype}")
    if 0 not in [n for x in (*m.inputs, *m.node.outputs) if x for n in x.type.shape or ()]:
        return None
    if all(map(is_empty, m.node.outputs)) and all(v.is_static for v in m.node.outputs):
        return list(map(_empty_constant, m.node.outputs))
    if not any(map(is_empty, m.inputs)) or m.node.regions:
        return None
    if m.node.op is ops.Concat:
        parts = [part for part in m.inputs if part.shape[m.attrs["axis"]] != 0] or m.inputs[:1]
        return m.b.concat(parts, m.attrs["axis"]) if len(parts) < len(m.inputs) else None
    if m.node.op in (ops.ScatterND, ops.UpdateSlice):
        return m.inputs[:1]
    inputs = [_empty_constant(v) if is_empty(v) and v.is_static else v for v in m.inputs]
    results = m.b.emit(m.node.op, inputs, m.attrs)
    return results if all(value.const for value in results) else None


def _empty_constant(value: Value) -> Value:
    array = np.empty(value.static_shape, numpy_dtype(value.dtype))
    return Value.constant(array, quantization=value.type.quantization)
