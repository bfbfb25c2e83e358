"""The rules that are tried first on every op: for dtypes without arithmetic, and empty tensors."""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import ops
from moco_nb.errors import Unsupported
from moco_nb.ir import Value
from moco_nb.ir.dtypes import FLOATS, INTEGERS, numpy_dtype
from moco_nb.rewrite import Match, Replacement
from moco_nb.targets.legalizer import Rules
from moco_nb.targets.tflite.operands import is_empty

rules = Rules()
_COMPUTABLE = FLOATS | INTEGERS | {"bool"}
_ANY_DTYPE_FAMILIES = "shape", "indexing", "quantization", "control"


@rules.rule()
def no_arithmetic(m: Match) -> Replacement:
    """On a dtype that no kernel computes in, decompositions would lead into each other for ever."""
    dtype = m.inputs[0].type.dtype
    if dtype is None or dtype in _COMPUTABLE or m.node.op.family in _ANY_DTYPE_FAMILIES:
        return None
    if m.node.op in (ops.Cast, ops.Bitcast, ops.Equal, ops.NotEqual):
        return None
    raise Unsupported(f"TFLite has no arithmetic in {dtype}")


@rules.rule()
def empty_tensors(m: Match) -> Replacement:
    """Many kernels fail on a tensor with no elements, but such a tensor is a constant."""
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
