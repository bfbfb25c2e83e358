"""Arithmetic, functions, activations and reductions."""

from __future__ import annotations

import math

from moco_nb.canonical import CANONICAL, ops
from moco_nb.canonical.activations import GELU_CUBIC, GELU_TANH_SCALE
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.errors import Unsupported
from moco_nb.formats.onnx import DTYPE_CODES
from moco_nb.ir import Op
from moco_nb.ir.dtypes import FLOATS, value_range
from moco_nb.rewrite import Replacement
from moco_nb.targets.legalizer import Operator, Rules, TargetMatch
from moco_nb.targets.onnx.operands import int64
from moco_nb.targets.widening import computed_in

rules = Rules()

_SAME_NAME = """
    Add Sub Mul Div Pow Abs Neg Sign Less Greater And Or Not Xor Where Exp Log Sqrt Erf Sin Cos Tan
    Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Relu Tanh Sigmoid Softplus Softmax LogSoftmax Concat
    Floor Ceil Round
"""
_OP_TYPES: dict[Op, Operator] = {
    **{CANONICAL[name]: name for name in _SAME_NAME.split()},
    ops.IsNan: "IsNaN",
    ops.IsInf: "IsInf",
    ops.TruncDiv: lambda m: None if m.output.dtype in FLOATS else "Div",
    ops.HardSwish: lambda m: "HardSwish" if m.opset >= 14 else None,
    ops.PRelu: lambda m: "PRelu" if m.inputs[0].shape == m.output.shape else None,
    ops.Maximum: "Max",
    ops.Minimum: "Min",
    ops.LessEqual: "LessOrEqual",
    ops.GreaterEqual: "GreaterOrEqual",
}
_REDUCTIONS = "ReduceSum", "ReduceProd", "ReduceMean", "ReduceMax", "ReduceMin"
_CASTABLE = ("bool", "int", "uint", "float16", "bfloat16", "float32", "float64")
_FIRST_OPSET_TO_CAST = {"float8": 19, "int4": 21, "uint4": 21, "int2": 25, "uint2": 25}


@rules.optional(ops.Mul)
def scale_kept_from_weights(m: TargetMatch) -> Replacement:
    """Puts the constant first, where the runtime does not fold it into the convolution."""
    x, y = m.inputs
    return m.write("Mul", y, x) if y.const and m.sole_producer(x, onnx["Conv"]) else None


@rules.optional(ops.Softplus)
def softplus_of_float16(m: TargetMatch) -> Replacement:
    """Computes it in float32, where exp(x) does not overflow."""
    return computed_in(m, "float32") if m.output.dtype == "float16" else None


@rules.kernel(_OP_TYPES)
def same_op(m: TargetMatch) -> Replacement:
    """The ops that are one operator, with the same operands and attributes."""
    return m.write(m.operator, *m.inputs, **m.attrs)


@rules.kernel({ops.Equal: "Equal"})
def equal(m: TargetMatch) -> Replacement:
    """Strings came late to this operator."""
    x, y = m.inputs
    if x.dtype == "string" and m.opset < 19:
        raise Unsupported("comparing strings needs opset=19 or later")
    return m.write("Equal", x, y)


@rules.rule(ops.Cast)
def cast(m: TargetMatch) -> Replacement:
    """Each of the narrow dtypes came with a later opset."""
    (x,), dtype = m.inputs, m.attrs["dtype"]
    for side in (x.dtype, dtype):
        first = _FIRST_OPSET_TO_CAST.get(side.partition("_")[0])
        if not (first or side.startswith(_CASTABLE)):
            raise Unsupported(f"{m.profile.runtime} cannot cast {x.dtype} to {dtype} exactly")
        if first and first > m.opset:
            raise Unsupported(f"{side} needs opset={first} or later")
    return m.write("Cast", x, to=DTYPE_CODES[dtype])


@rules.rule(ops.FloorDiv)
def floor_division(m: TargetMatch) -> Replacement:
    """Corrects the truncated quotient, which cannot overflow as the decomposition can."""
    b, (x, y) = m.b, m.inputs
    if x.dtype in FLOATS or not m.profile.has_kernel("Div", "int32"):
        return None
    is_above = b.not_equal(b.floor_mod(x, y), b.trunc_mod(x, y))
    return b.trunc_div(x, y) - b.cast(is_above, x.dtype)


@rules.kernel({ops.FloorMod: "Mod"})
def floor_remainder(m: TargetMatch) -> Replacement:
    """Mod takes the divisor's sign only for integers."""
    return None if m.output.dtype in FLOATS else m.write("Mod", *m.inputs, fmod=0)


@rules.kernel({ops.TruncMod: "Mod"})
def truncated_remainder(m: TargetMatch) -> Replacement:
    """Mod with fmod=1 takes the dividend's sign."""
    x, y = m.inputs
    if x.dtype in FLOATS or not m.profile.wants("remainder_by_division"):
        return m.write("Mod", x, y, fmod=1)
    if not m.profile.has_kernel("Div", "int32"):
        raise Unsupported(f"{m.profile.runtime} has no kernel for Div in {x.dtype}")
    return m.b.sub(x, m.b.trunc_div(x, y) * y)


@rules.kernel({ops.Clip: "Clip"})
def clip(m: TargetMatch) -> Replacement:
    """The bounds are operands, of the data's dtype."""
    (x,), low, high = m.inputs, m.attrs["low"], m.attrs["high"]
    if (low, high) == (0, math.inf):
        return m.b.relu(x)
    if math.isinf(low) or math.isinf(high):
        return None  # An absent bound would make an infinity finite.
    least, most = value_range(x.dtype)
    bounds = (m.b.const(bound, x.dtype) for bound in (max(low, least), min(high, most)))
    return m.write("Clip", x, *bounds)


@rules.kernel({ops.LeakyRelu: "LeakyRelu", ops.Elu: "Elu"})
def leaky(m: TargetMatch) -> Replacement:
    """The slope must be a float attribute, even if it is whole."""
    return m.write(m.operator, *m.inputs, alpha=float(m.attrs["alpha"]))


@rules.kernel({ops.Gelu: "Gelu"})
def gelu(m: TargetMatch) -> Replacement:
    """Before opset 20, it is spelt in the very patterns that onnxruntime fuses."""
    b, (x,), approximate = m.b, m.inputs, m.attrs["approximate"]
    if m.opset >= 20:
        return m.write("Gelu", x, approximate="tanh" if approximate else "none")
    if approximate:
        gate = b.tanh((x + b.pow(x, 3) * GELU_CUBIC) * GELU_TANH_SCALE)
    else:
        gate = b.erf(x / math.sqrt(2))
    return b.mul(x * 0.5, gate + 1)


@rules.optional(ops.ReduceMean, ops.ReduceMax)
def global_pool(m: TargetMatch) -> Replacement:
    """A reduction over an image's height and width is a global pool."""
    (x,), axes, keepdims = m.inputs, m.attrs["axes"], m.attrs["keepdims"]
    op_type = "GlobalAveragePool" if m.node.op is ops.ReduceMean else "GlobalMaxPool"
    if axes != (2, 3) or len(x.type.shape or ()) != 4 or not m.has_kernel(op_type):
        return None
    pooled = m.emit(op_type, x.dtype, (*x.shape[:2], 1, 1), x)
    return pooled if keepdims else m.b.squeeze(pooled, axes)


@rules.kernel({CANONICAL[name]: name for name in _REDUCTIONS})
def reduction(m: TargetMatch) -> Replacement:
    """The axes became an operand in opset 18, and for ReduceSum in 13."""
    (x,), axes, keepdims = m.inputs, m.attrs["axes"], m.attrs["keepdims"]
    if m.opset >= 18 or m.node.op is ops.ReduceSum:
        return m.write(m.operator, x, int64(m, axes), keepdims=int(keepdims))
    return m.write(m.operator, x, axes=axes, keepdims=int(keepdims))


@rules.kernel({ops.ArgMax: "ArgMax", ops.ArgMin: "ArgMin"})
def arg_extreme(m: TargetMatch) -> Replacement:
    """The operators give only int64."""
    (x,), axis, dtype = m.inputs, m.attrs["axis"], m.attrs["dtype"]
    found = m.emit(m.operator, "int64", m.output.type.shape, x, axis=axis, keepdims=0)
    return m.b.cast(found, dtype)


@rules.kernel({ops.CumSum: "CumSum"})
def cumulative_sum(m: TargetMatch) -> Replacement:
    """The axis is an operand."""
    flags = {key: int(m.attrs[key]) for key in ("exclusive", "reverse")}
    return m.write("CumSum", *m.inputs, int64(m, m.attrs["axis"]), **flags)
