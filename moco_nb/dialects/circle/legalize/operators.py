"""Rewrites the TFL operators that onert runs only in other forms or dtypes."""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import Size, ops
from moco_nb.dialects.circle.legalize.decompositions import CircleLegalizer
from moco_nb.dialects.circle.legalize.kernels import data_dtype, has_kernel
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.dialects.tfl.legalize.kernels import ints
from moco_nb.dialects.tfl.quantized.tensors import grid, quantized, with_other_sign
from moco_nb.ir import TensorType, Value, dims
from moco_nb.rewrite import Match, Replacement, RulePass

expand_weights = RulePass("expand_weights", "Makes float32 of weights that no kernel takes.")
fit_operators = CircleLegalizer("fit_operators", "Keeps to the forms that onert runs.", "circle")


@expand_weights.rule(tfl["DEQUANTIZE"])
def expand(m: Match) -> Replacement:
    (x,) = m.inputs
    if not x.const or (has_kernel(m.node) and grid(x.type).axis is None):
        return None
    assert ops.Dequantize.decompose
    result: Value = ops.Dequantize.decompose(m.b, x, quantization=x.type.quantization)
    return result


@fit_operators.rule(tfl["DEQUANTIZE"])
def dequantize_channels(m: Match) -> Replacement:
    """The kernel would use the first scale for every channel."""
    quantization = m.inputs[0].type.quantization
    if quantization is None or quantization.axis is None:
        return None
    assert ops.Dequantize.decompose
    result: Value = ops.Dequantize.decompose(m.b, *m.inputs, quantization=quantization)
    return result


@fit_operators.rule(tfl["QUANTIZE"])
def quantize_through_other_sign(m: Match) -> Replacement:
    """The kernel makes uint8 of floats, whatever the output's type, or it changes the sign."""
    (x,), type_ = m.inputs, m.output.type
    if grid(type_).axis is not None:
        assert ops.Quantize.decompose
        result: Value = ops.Quantize.decompose(m.b, x, dtype=type_.dtype, quantization=grid(type_))
        return result
    if (x.dtype, type_.dtype) not in (("float32", "int8"), ("int8", "int8"), ("uint8", "uint8")):
        return None
    return m.become(m.node.op, quantized(m, x, with_other_sign(type_)))


def _reshaped(m: Match, x: Value, sizes: list[int]) -> Value:
    shape = [size if size >= 0 else dims.product(x.shape) // -dims.product(sizes) for size in sizes]
    type_ = TensorType.of(x.dtype, tuple(shape), x.type.quantization)
    return m.b.emit_typed(tfl["RESHAPE"], [x, ints(m.b, sizes)], {}, [type_])[0]


@fit_operators.rule(tfl["FULLY_CONNECTED"])
def dense(m: Match) -> Replacement:
    """The kernel always gives a matrix, and takes int8 only as weights with a single scale."""
    b, (x, weights, bias) = m.b, [*m.inputs, None][:3]
    assert x and weights
    is_convolution = x.dtype == "int8" or (weights.dtype == "int8" and grid(weights.type).axis == 0)
    if not (is_convolution or m.attrs.get("keep_num_dims")) or x.dtype == "int16":
        return None
    (units, inner), type_ = weights.static_shape, m.output.type
    activation = {"fused_activation_function": m.attrs.get("fused_activation_function", "NONE")}
    op, attrs, ones = m.node.op, {**m.attrs, "keep_num_dims": False}, []
    if is_convolution and weights.const:
        ones = [1, 1]
        op, attrs = tfl["CONV_2D"], {"padding": "VALID", "stride_h": 1, "stride_w": 1, **activation}
        data = b.reshape(weights, [units, *ones, inner]).const
        assert data
        weights = Value.constant(data, weights.name, weights.type.quantization)
        bias = bias or b.const(np.zeros(units, np.float32))
    rows = _reshaped(m, x, [-1, *ones, inner])
    shape = (rows.shape[0], *ones, units)
    (y,) = b.emit_typed(
        op, [rows, weights, bias], attrs, [TensorType.of(type_.dtype, shape, type_.quantization)]
    )
    sizes: list[Size] = [*b.dims(x)[:-1], units] if m.attrs.get("keep_num_dims") else [-1, units]
    return b.reshape(y, sizes)


@fit_operators.rule(tfl["RELU_N1_TO_1"])
def clip(m: Match) -> Replacement:
    return m.b.minimum(m.b.maximum(*m.inputs, -1), 1) if m.output.dtype == "float32" else None


@fit_operators.rule(tfl["FILL"])
def fill(m: Match) -> Replacement:
    sizes, value = m.inputs
    return m.become(tfl["BROADCAST_TO"], m.b.reshape(value, [1]), sizes)


@fit_operators.rule(tfl["SLICE"])
def slice_integers(m: Match) -> Replacement:
    x, begin, size = m.inputs
    if x.dtype not in ("int32", "int64") or not size.const:
        return None
    mask = sum((length < 0) << axis for axis, length in enumerate(size.ints))
    bounds = begin, m.b.add(begin, size), ints(m.b, [1] * x.rank)
    return m.become(tfl["STRIDED_SLICE"], x, *bounds, end_mask=mask)


@fit_operators.rule(tfl["MAXIMUM"], tfl["FLOOR_MOD"], tfl["SELECT_V2"])
def integer_arithmetic(m: Match) -> Replacement:
    """Sums that overflow on the way wrap back."""
    b, (*condition, x, y) = m.b, m.inputs
    if condition and x.dtype in ("int32", "int64"):
        return b.add(y, b.mul(b.cast(condition[0], x.dtype), b.sub(x, y)))
    if x.dtype != "int32":
        return None
    if m.node.op.name == "MAXIMUM":
        return b.sub(b.add(x, y), b.minimum(x, y))
    return b.sub(x, b.mul(b.floor_div(x, y), y))


@fit_operators.rule(
    *map(tfl.__getitem__, ("BROADCAST_TO", "CONCATENATION", "GATHER", "REVERSE_V2", "SELECT_V2")),
    *map(tfl.__getitem__, ("SLICE", "STRIDED_SLICE", "TILE", "TRANSPOSE")),
)
def move_flags_as_floats(m: Match) -> Replacement:
    if data_dtype(m.node) != "bool":
        return None
    first = int(m.node.op.name == "SELECT_V2")
    data = [m.b.cast(x, "float32") if x.dtype == "bool" else x for x in m.inputs[first:]]
    type_ = TensorType.of("float32", m.output.type.shape)
    (y,) = m.b.emit_typed(m.node.op, [*m.inputs[:first], *data], m.attrs, [type_])
    return m.b.cast(y, "bool")
