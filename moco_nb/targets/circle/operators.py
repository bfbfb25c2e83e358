"""Rewrites the TFL operators that onert runs only in other forms or dtypes."""

from __future__ import annotations

from moco_nb.canonical import ops
from moco_nb.canonical.quantization import parameters
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.ir import Quantization, TensorType, Value
from moco_nb.rewrite import Match, Replacement, RulePass
from moco_nb.targets.integer_signs import with_other_sign
from moco_nb.targets.legalizer import Rules, TargetMatch
from moco_nb.targets.tflite.quantized.tensors import (
    dequantized,
    is_alike,
    quantization_of,
    quantized,
)

rules = Rules()
widen_float16 = RulePass("widen_float16", "Makes float32 of float16 weights.")
_MAY_BORROW = """ARG_MAX ARG_MIN BATCH_TO_SPACE_ND GATHER LOGISTIC MAXIMUM MAX_POOL_2D MEAN MINIMUM
    SLICE SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT TANH TRANSPOSE"""


@widen_float16.rule(tfl["DEQUANTIZE"])
def widen(m: Match) -> Replacement:
    """Casts the stored weights as the file is written."""
    (x,) = m.inputs
    return m.b.cast(x, "float32") if x.const and x.dtype == "float16" else None


@rules.optional(tfl["DEQUANTIZE"])
def dequantize_channels(m: Match) -> Replacement:
    """Applies per-channel scales and zero points as float arithmetic."""
    b, (x,) = m.b, m.inputs
    if x.type.quantization is None or x.type.quantization.axis is None:
        return None
    scales, zero_points = parameters(x.type.quantization, x.rank)
    if x.const:
        steps = dequantized(m, Value.constant(x.const, x.name, Quantization(1.0, 0)))
    else:
        steps = b.cast(x, "float32")
    return (steps - zero_points if zero_points.any() else steps) * scales


@rules.optional(tfl["QUANTIZE"])
def quantize_through_other_sign(m: Match) -> Replacement:
    """Rounds to the other 8-bit dtype first, and then changes the sign."""
    (x,), type_ = m.inputs, m.output.type
    if m.node.blocker:
        return None
    if quantization_of(type_).axis is not None:
        assert ops.Quantize.decompose
        result: Value = ops.Quantize.decompose(
            m.b, x, dtype=type_.dtype, quantization=quantization_of(type_)
        )
        return result
    before = m.producer(0, m.node.op)
    if (
        before
        and is_alike(before.inputs[0].type, type_)
        and is_alike(with_other_sign(x.type), type_)
    ):
        return before.inputs[:1]
    if (x.dtype, type_.dtype) not in (("float32", "int8"), ("int8", "int8"), ("uint8", "uint8")):
        return None
    return m.become(m.node.op, quantized(m, x, with_other_sign(type_)))


@rules.optional(*map(tfl.__getitem__, _MAY_BORROW.split()))
def borrow_unsigned_kernel(m: Match) -> Replacement:
    """Runs on uint8. Adding 128 to the integers and to their zero point changes nothing."""
    b, (x, weights, *bias), type_ = m.b, m.inputs, m.output.type
    keeps_rank = m.attrs.get("keep_num_dims")
    if x.dtype == "int16" or not (keeps_rank or x.dtype == "int8"):
        return None
    units, inner = weights.static_shape
    op, attrs, ones = m.node.op, {**m.attrs, "keep_num_dims": False}, []
    if x.dtype == "int8":
        op, ones = tfl["CONV_2D"], [1, 1]
        activation = m.attrs.get("fused_activation_function", "NONE")
        attrs = {"padding": "VALID", "stride_h": 1, "stride_w": 1}
        attrs["fused_activation_function"] = activation
        kernel = b.reshape(weights, [units, *ones, inner])
        if not kernel.const:
            return None
        weights = Value.constant(kernel.const, weights.name, weights.type.quantization)
    rows = b.reshape(x, [-1, *ones, inner])
    rows_type = TensorType.of(type_.dtype, (rows.shape[0], *ones, units), type_.quantization)
    (y,) = b.emit_typed(op, [rows, weights, *bias], attrs, [rows_type])
    return b.reshape(y, [*b.dims(x)[:-1], units] if keeps_rank else [-1, units])


@rules.rule(tfl["RELU_N1_TO_1"])
def clip(m: TargetMatch) -> Replacement:
    """An activation that no layer has absorbed may lack a kernel of its own."""
    if m.output.dtype != "float32" or m.profile.has_kernel("RELU_N1_TO_1", "float32"):
        return None
    return m.b.minimum(m.b.maximum(*m.inputs, -1), 1)
