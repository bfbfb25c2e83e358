"""Rewrites the TFL operators that onert runs only in other forms or dtypes."""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import ops
from moco_nb.canonical.quantization import parameters
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.ir import Quantization, TensorType, Value, dims
from moco_nb.rewrite import GraphPass, Match, Replacement, RulePass
from moco_nb.targets.circle.decompositions import CircleLegalizer
from moco_nb.targets.circle.kernels import data_dtype, is_only_unsigned
from moco_nb.targets.tflite.broadcasting import at_lower_rank
from moco_nb.targets.tflite.kernels import ints
from moco_nb.targets.tflite.outputs import with_copied_outputs
from moco_nb.targets.tflite.quantized.kernels import (
    COMPUTING,
    SCALE_BLIND,
    SELECTING,
    WEIGHTED,
    is_activation,
)
from moco_nb.targets.tflite.quantized.tensors import (
    dequantized,
    grid,
    is_alike,
    quantized,
    with_other_sign,
)

_BROADCAST_AT_RANK_4 = """MAXIMUM MINIMUM SQUARED_DIFFERENCE POW FLOOR_DIV FLOOR_MOD SELECT_V2 EQUAL
    NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL LOGICAL_AND LOGICAL_OR"""

widen_float16 = RulePass("widen_float16", "Makes float32 of float16 weights, for onert.")
fit_operators = CircleLegalizer("fit_operators", "Keeps to the forms that onert runs.", "circle")
copy_read_outputs = GraphPass(
    "copy_read_outputs",
    "Copies each output that an operator reads, since onert would then reuse its memory.",
    lambda graph, _: with_copied_outputs(graph, graph.consumers),
)


@widen_float16.rule(tfl["DEQUANTIZE"])
def widen(m: Match) -> Replacement:
    (x,) = m.inputs
    return m.b.cast(x, "float32") if x.const and x.dtype == "float16" else None


@fit_operators.rule(tfl["DEQUANTIZE"])
def dequantize_channels(m: Match) -> Replacement:
    """The kernel would use the first scale for every channel."""
    b, (x,) = m.b, m.inputs
    if x.type.quantization is None or x.type.quantization.axis is None:
        return None
    scales, zero_points = parameters(x.type.quantization, x.rank)
    if x.const:
        steps = dequantized(m, Value.constant(x.const, x.name, Quantization(1.0, 0)))
    else:
        steps = b.cast(x, "float32")
    return (steps - zero_points if zero_points.any() else steps) * scales


@fit_operators.rule(tfl["QUANTIZE"])
def quantize_through_other_sign(m: Match) -> Replacement:
    """The kernel makes uint8 of floats, whatever the output's type, or it changes the sign."""
    (x,), type_ = m.inputs, m.output.type
    if m.node.blocker:
        return None
    if grid(type_).axis is not None:
        assert ops.Quantize.decompose
        result: Value = ops.Quantize.decompose(m.b, x, dtype=type_.dtype, quantization=grid(type_))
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


@fit_operators.rule(
    *[
        tfl[name]
        for name in SELECTING | COMPUTING | SCALE_BLIND
        if is_only_unsigned(name) and name not in WEIGHTED
    ]
)
def borrow_unsigned_kernel(m: Match) -> Replacement:
    """Adding 128 to the integers and to their zero point changes nothing."""

    def is_signed(value: Value) -> bool:
        return value.dtype == "int8" and is_activation(value.type)

    def unsigned(x: Value) -> Value:
        if x.const:
            data = np.asarray(x.array.astype(np.int16) + 128).astype(np.uint8)
            return Value.constant(data, x.name, grid(with_other_sign(x.type)))
        return quantized(m, x, with_other_sign(x.type))

    if not any(map(is_signed, m.inputs)):
        return None
    inputs = [unsigned(x) if is_signed(x) else x for x in m.inputs]
    types = [with_other_sign(y.type) if is_signed(y) else y.type for y in m.node.outputs]
    results = zip(m.b.emit_typed(m.node.op, inputs, m.attrs, types), m.node.outputs)
    return [quantized(m, new, old.type) if is_signed(old) else new for new, old in results]


@fit_operators.rule(tfl["FULLY_CONNECTED"])
def dense(m: Match) -> Replacement:
    """The kernel always gives a matrix. It takes no int8, but a 1 x 1 convolution does."""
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


@fit_operators.rule(*[tfl[name] for name in _BROADCAST_AT_RANK_4.split()])
def broadcast_at_lower_rank(m: Match) -> Replacement:
    """After the fusions, which would remove the reshapes again."""
    b, type_ = m.b, m.output.type
    if m.output.rank <= 4:
        return None

    def same_op(*operands: Value) -> Value:
        shape = dims.broadcast(*[operand.shape for operand in operands])
        lowered = TensorType.of(type_.dtype, shape, type_.quantization)
        return b.emit_typed(m.node.op, operands, m.attrs, [lowered])[0]

    return at_lower_rank(b, same_op, m.inputs, m.output.shape, 4)


@fit_operators.rule(tfl["GATHER"])
def pick_sizes(m: Match) -> Replacement:
    """Neighbouring entries of an int64 shape are a slice, which has a kernel."""
    x, indices = m.inputs
    if x.dtype != "int64" or x.rank != 1 or not indices.const or indices.rank > 1:
        return None
    positions = indices.ints
    if not positions or positions != list(range(positions[0], positions[-1] + 1)):
        return None
    part = m.b.slice_axis(x, 0, positions[0], positions[-1] + 1)
    return m.b.reshape(part, m.output.static_shape)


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
    operands: tuple[Value, ...] = m.inputs
    b, (*condition, x, y) = m.b, operands
    if condition and x.dtype in ("int32", "int64"):
        return y + b.cast(condition[0], x.dtype) * (x - y)
    if x.dtype != "int32":
        return None
    if m.node.op.name == "MAXIMUM":
        return x + y - b.minimum(x, y)
    return x - b.floor_div(x, y) * y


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
