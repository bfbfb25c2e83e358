"""Moves each op to a dtype for which onnxruntime has a CPU kernel."""

from __future__ import annotations

import math
from typing import Any

from moco_nb.canonical import CANONICAL, ops
from moco_nb.errors import NeedsFloat64, Unsupported
from moco_nb.ir import Op, Value
from moco_nb.ir.dtypes import FLOATS
from moco_nb.rewrite import Replacement
from moco_nb.rewrite.passes import decompose
from moco_nb.targets.onnx.site import NATIVE_FLOATS, Site, writes

_SINGLE = frozenset(NATIVE_FLOATS)
_REAL = _SINGLE | {"float64"}
_COMMON = _REAL | {"int32", "int64"}
_BYTES = frozenset({"int8", "uint8"})
_WIDE = _COMMON | {"uint32", "uint64"}
_NUMBERS = _WIDE | _BYTES | {"int16", "uint16"}
_ANY = _NUMBERS | {"bool", "string", "bfloat16"}


def _each(names: str, dtypes: frozenset[str]) -> dict[Op, frozenset[str]]:
    return {CANONICAL[name]: dtypes for name in names.split()}


_KERNELS = {
    **_each("Conv TransposedConv Erf Atan Asin Acos NonMaxSuppression", _SINGLE),
    **_each("Tan Sinh Cosh Asinh Acosh Atanh LeakyRelu PRelu Elu Softplus HardSwish", _SINGLE),
    **_each("AvgPool LocalResponseNorm LSTM GRU", _SINGLE),
    **_each("Exp Log Sqrt Sin Cos Tanh Sigmoid Softmax LogSoftmax Relu LayerNorm", _REAL),
    **_each("Pow ReduceSum ReduceProd ReduceMean CumSum", _COMMON),
    **_each("ReduceMax ReduceMin ArgMax ArgMin TopK", _COMMON | _BYTES),
    **_each("MatMul Dense", _WIDE),
    **_each("Maximum Minimum Clip", _WIDE | _BYTES),
    **_each("Add Sub Mul Div TruncDiv FloorMod TruncMod Abs Sign", _NUMBERS),
    **_each("Less LessEqual Greater GreaterEqual", _NUMBERS),
    **_each("Reshape Squeeze Unsqueeze Transpose Concat Split Slice BroadcastTo Shape", _ANY),
    **_each("Gather GatherND GatherElements", _ANY),
    ops.Neg: _COMMON | {"int8", "int16"},
    ops.Equal: _NUMBERS | {"bool", "string"},
    ops.Where: _COMMON | {"uint8", "string"},
    ops.MaxPool: _REAL | _BYTES,
    ops.Pad: _WIDE | _BYTES | {"bool"},
    ops.Tile: _ANY - {"bfloat16"},
    ops.ScatterND: _ANY - {"bfloat16", "float16"},
    ops.Range: _COMMON - {"float16"},
}
_OPSET_13_KERNELS = _KERNELS | _each("Add Sub Mul TruncDiv", _WIDE)
_WIDER = {
    **dict.fromkeys(["bool", "int4", "uint4", "int8", "uint8", "int16", "uint16"], "int32"),
    **dict.fromkeys(["uint32", "uint64"], "int64"),
    **dict.fromkeys(["float16", "bfloat16"], "float32"),
}
_NEED_ORDER = ops.ReduceMax, ops.ReduceMin, ops.ReduceMean, ops.ArgMax, ops.ArgMin, ops.TopK
"""For the others, uint64 and int64 give the same bits."""
_ONLY_FLOAT32 = {
    *(ops.Conv, ops.TransposedConv, ops.NonMaxSuppression),
    *(ops.Erf, ops.Erfc, ops.Atan, ops.Asin, ops.Acos),
}
"""No decomposition of these leads to float64 kernels and keeps float64's digits."""


@writes(*_ONLY_FLOAT32)
def refuse_float64(t: Site, x: Value, *_: Value | None, **__: Any) -> Replacement:
    if x.dtype == "float64":
        raise NeedsFloat64(f"onnxruntime cannot compute {t.op.name} in float64")
    return None


@writes(ops.Log1p)
def log1p_in_float64(t: Site, x: Value) -> Replacement:
    """The decomposition's series has float32's digits. This is Goldberg's (1991) Theorem 4."""
    if x.dtype != "float64":
        return None
    b = t.b
    rounded = x + 1
    corrected = b.log(rounded) * (x / (rounded - 1))
    return b.where(b.logical_or(b.equal(rounded, 1), b.equal(x, math.inf)), x, corrected)


@writes(*_KERNELS)
def widen(t: Site, *inputs: Value | None, **attrs: Any) -> Replacement:
    first = int(t.op is ops.Where)
    dtype = t.match.inputs[first].dtype
    kernels = (_OPSET_13_KERNELS if t.opset == 13 else _KERNELS)[t.op]
    if dtype in kernels:
        return None
    other = "float32" if dtype.startswith("float8") else _WIDER.get(dtype)
    if other not in kernels or (dtype == "uint64" and t.op in _NEED_ORDER):
        if t.op.decompose and (dtype in FLOATS or t.op in (ops.Relu, ops.MaxPool, ops.Pad)):
            return decompose(t.match)
        raise Unsupported(f"onnxruntime has no kernel for it in {dtype}")
    assert other
    widened = [t.b.cast(x, other) if x and x.dtype == dtype else x for x in inputs[first:]]
    results = t.b.emit(t.op, [*inputs[:first], *widened], attrs)
    return [t.b.cast(new, old.dtype) for new, old in zip(results, t.match.node.outputs)]
