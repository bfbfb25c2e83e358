"""Arithmetic, functions, activations and reductions."""

from __future__ import annotations

import math
from typing import Any

from moco_nb.canonical import CANONICAL, ops
from moco_nb.canonical.activations import GELU_CUBIC, GELU_TANH_SCALE
from moco_nb.errors import Unsupported
from moco_nb.formats.onnx import DTYPE_CODES
from moco_nb.ir import Value
from moco_nb.ir.dtypes import FLOATS, value_range
from moco_nb.rewrite import Replacement
from moco_nb.targets.onnx.site import NATIVE_FLOATS, Site, writes

_SAME_NAME = """
    Add Sub Mul Div Pow Abs Neg Sign Less Greater And Or Not Xor Where Exp Log Sqrt Erf Sin Cos Tan
    Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Relu Tanh Sigmoid Softplus Softmax LogSoftmax Concat
"""
_OP_TYPES = {CANONICAL[name]: name for name in _SAME_NAME.split()} | {
    ops.Maximum: "Max",
    ops.Minimum: "Min",
    ops.LessEqual: "LessOrEqual",
    ops.GreaterEqual: "GreaterOrEqual",
}
_CASTABLE = ("bool", "int", "uint", "float16", "bfloat16", "float32", "float64")
_FIRST_OPSET_TO_CAST = {"float8": 19, "int4": 21, "uint4": 21, "int2": 25, "uint2": 25}


@writes(ops.Mul)
def scale_kept_from_weights(t: Site, x: Value, y: Value) -> Replacement:
    """onnxruntime folds a second operand into a convolution even if the weights cannot hold it."""
    return t.become("Mul", y, x) if y.const and t.producer(x, "Conv", sole=True) else None


@writes(ops.Softplus)
def softplus_of_float16(t: Site, x: Value) -> Replacement:
    """onnxruntime may expand it to log(exp(x) + 1), which overflows."""
    return t.b.cast(t.b.softplus(t.b.cast(x, "float32")), x.dtype) if x.dtype == "float16" else None


@writes(*_OP_TYPES)
def same_op(t: Site, *inputs: Value, **attrs: Any) -> Replacement:
    return t.become(_OP_TYPES[t.op], *inputs, **attrs)


@writes(ops.Equal)
def equal(t: Site, x: Value, y: Value) -> Replacement:
    if x.dtype == "string" and t.opset < 19:
        raise Unsupported("comparing strings needs opset=19 or later")
    return t.become("Equal", x, y)


@writes(ops.Cast)
def cast(t: Site, x: Value, *, dtype: str) -> Replacement:
    for side in (x.dtype, dtype):
        first = _FIRST_OPSET_TO_CAST.get(side.partition("_")[0])
        if not (first or side.startswith(_CASTABLE)):
            raise Unsupported(f"onnxruntime cannot cast {x.dtype} to {dtype} exactly")
        if first and first > t.opset:
            raise Unsupported(f"{side} needs opset={first} or later")
    return t.become("Cast", x, to=DTYPE_CODES[dtype])


@writes(ops.Floor, ops.Ceil, ops.Round)
def rounding(t: Site, x: Value) -> Replacement:
    if x.dtype == "bfloat16":
        return t.b.cast(t.b.apply(t.op, t.b.cast(x, "float32")), x.dtype)
    return t.become(t.op.name, x) if x.dtype in FLOATS else x


@writes(ops.TruncDiv)
def integer_division(t: Site, x: Value, y: Value) -> Replacement:
    return None if x.dtype in FLOATS else t.become("Div", x, y)


@writes(ops.FloorDiv)
def floor_division(t: Site, x: Value, y: Value) -> Replacement:
    """Corrects the truncated quotient, which cannot overflow as the decomposition can."""
    if x.dtype in FLOATS:
        return None
    b = t.b
    is_above = b.not_equal(b.floor_mod(x, y), b.trunc_mod(x, y))
    return b.trunc_div(x, y) - b.cast(is_above, x.dtype)


@writes(ops.FloorMod)
def floor_remainder(t: Site, x: Value, y: Value) -> Replacement:
    return None if x.dtype in FLOATS else t.become("Mod", x, y, fmod=0)


@writes(ops.TruncMod)
def truncated_remainder(t: Site, x: Value, y: Value) -> Replacement:
    if x.dtype in FLOATS:
        return t.become("Mod", x, y, fmod=1)
    return x - t.b.trunc_div(x, y) * y  # fmod=1 rounds int64 through a double


@writes(ops.IsNan, ops.IsInf)
def not_finite(t: Site, x: Value) -> Replacement:
    x = x if x.dtype == "float64" else t.b.cast(x, "float32")
    return t.become("IsNaN" if t.op is ops.IsNan else "IsInf", x)


@writes(ops.Clip)
def clip(t: Site, x: Value, *, low: float, high: float) -> Replacement:
    if (low, high) == (0, math.inf):
        return t.b.relu(x)
    if math.isinf(low) or math.isinf(high):
        return None  # an absent bound would make an infinity finite
    least, most = value_range(x.dtype)
    bounds = (t.b.const(bound, x.dtype) for bound in (max(low, least), min(high, most)))
    return t.become("Clip", x, *bounds)


@writes(ops.LeakyRelu, ops.Elu)
def leaky(t: Site, x: Value, *, alpha: float) -> Replacement:
    return t.become(t.op.name, x, alpha=float(alpha))


@writes(ops.PRelu)
def prelu(t: Site, x: Value, alpha: Value) -> Replacement:
    return t.become("PRelu", x, alpha) if x.shape == t.output.shape else None


@writes(ops.HardSwish)
def hard_swish(t: Site, x: Value) -> Replacement:
    return t.become("HardSwish", x) if t.opset >= 14 else None


@writes(ops.Gelu)
def gelu(t: Site, x: Value, *, approximate: bool) -> Replacement:
    """Before opset 20, the very patterns that onnxruntime fuses."""
    b = t.b
    if x.dtype not in NATIVE_FLOATS:
        return None
    if t.opset >= 20:
        return t.become("Gelu", x, approximate="tanh" if approximate else "none")
    if approximate:
        gate = b.tanh((x + b.pow(x, 3) * GELU_CUBIC) * GELU_TANH_SCALE)
    else:
        gate = b.erf(x / math.sqrt(2))
    return x * 0.5 * (gate + 1)


@writes(ops.ReduceMean, ops.ReduceMax)
def global_pool(t: Site, x: Value, *, axes: tuple[int, ...], keepdims: bool) -> Replacement:
    """This stays in onnxruntime's blocked layout, as the convolutions around it do."""
    if axes != (2, 3) or len(x.type.shape or ()) != 4 or x.dtype not in NATIVE_FLOATS:
        return None
    op_type = "GlobalAveragePool" if t.op is ops.ReduceMean else "GlobalMaxPool"
    pooled = t.emit(op_type, x.dtype, (*x.shape[:2], 1, 1), x)
    return pooled if keepdims else t.b.squeeze(pooled, axes)


@writes(ops.ReduceSum, ops.ReduceProd, ops.ReduceMean, ops.ReduceMax, ops.ReduceMin)
def reduction(t: Site, x: Value, *, axes: tuple[int, ...], keepdims: bool) -> Replacement:
    if t.opset >= 18 or t.op is ops.ReduceSum:
        return t.become(t.op.name, x, t.int64(axes), keepdims=int(keepdims))
    return t.become(t.op.name, x, axes=axes, keepdims=int(keepdims))


@writes(ops.ArgMax, ops.ArgMin)
def arg_extreme(t: Site, x: Value, *, axis: int, dtype: str) -> Replacement:
    found = t.emit(t.op.name, "int64", t.output.type.shape, x, axis=axis, keepdims=0)
    return t.b.cast(found, dtype)


@writes(ops.CumSum)
def cumulative_sum(t: Site, x: Value, *, axis: int, exclusive: bool, reverse: bool) -> Replacement:
    if x.dtype == "float16" and t.opset < 14:
        return t.b.cast(t.b.cumsum(t.b.cast(x, "float32"), axis, exclusive, reverse), x.dtype)
    return t.become("CumSum", x, t.int64(axis), exclusive=int(exclusive), reverse=int(reverse))
