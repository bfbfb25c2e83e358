"""Arithmetic, comparison, logic, activations and casts."""

from __future__ import annotations

import math
from collections.abc import Collection

from moco_nb.canonical import ops
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.errors import Unsupported
from moco_nb.ir import Op
from moco_nb.ir.dtypes import FLOATS, INTEGERS
from moco_nb.rewrite import Match, Replacement
from moco_nb.targets.tflite import extremes
from moco_nb.targets.tflite.broadcasting import (
    at_lower_rank,
    broadcast_sizes,
    broadcasts_past,
)
from moco_nb.targets.tflite.kernels import (
    ALL,
    CASTABLE,
    FLOAT,
    NUMBERS,
    NUMBERS_32,
    kernel,
    legalize,
)

_BOOL, _INT32 = {"bool"}, {"int32"}
_KERNELS: dict[Op, tuple[str, Collection[str], int]] = {
    ops.Add: ("ADD", NUMBERS, 5),
    ops.Sub: ("SUB", NUMBERS, 5),
    ops.Mul: ("MUL", NUMBERS, 5),
    ops.Div: ("DIV", FLOAT, 5),
    ops.TruncDiv: ("DIV", _INT32, 5),
    ops.FloorDiv: ("FLOOR_DIV", _INT32, 4),  # for floats it stops the model at a zero divisor
    ops.FloorMod: ("FLOOR_MOD", NUMBERS, 4),
    ops.Pow: ("POW", NUMBERS_32, 4),
    ops.Maximum: ("MAXIMUM", NUMBERS, 5),
    ops.Minimum: ("MINIMUM", NUMBERS, 5),
    ops.SquaredDifference: ("SQUARED_DIFFERENCE", FLOAT, 4),
    ops.Equal: ("EQUAL", NUMBERS | {"bool", "string"}, 4),
    ops.NotEqual: ("NOT_EQUAL", NUMBERS | {"bool", "string"}, 4),
    ops.Less: ("LESS", NUMBERS, 4),
    ops.LessEqual: ("LESS_EQUAL", NUMBERS, 4),
    ops.Greater: ("GREATER", NUMBERS, 4),
    ops.GreaterEqual: ("GREATER_EQUAL", NUMBERS, 4),
    ops.And: ("LOGICAL_AND", _BOOL, 4),
    ops.Or: ("LOGICAL_OR", _BOOL, 4),
    ops.BitwiseXor: ("BITWISE_XOR", _INT32, 4),
    ops.ShiftRight: ("RIGHT_SHIFT", _INT32, 4),
    ops.Where: ("SELECT_V2", NUMBERS | _BOOL, 4),
    ops.Not: ("LOGICAL_NOT", _BOOL, 0),
    ops.Neg: ("NEG", NUMBERS, 0),
    ops.Abs: ("ABS", FLOAT, 0),
    ops.Sign: ("SIGN", NUMBERS_32, 0),
    ops.Square: ("SQUARE", FLOAT, 0),
    ops.Floor: ("FLOOR", FLOAT, 0),
    ops.Ceil: ("CEIL", FLOAT, 0),
    ops.Round: ("ROUND", FLOAT, 0),
    ops.Exp: ("EXP", FLOAT, 0),
    ops.Log: ("LOG", FLOAT, 0),
    ops.Sqrt: ("SQRT", FLOAT, 0),
    ops.Rsqrt: ("RSQRT", FLOAT, 0),
    ops.Sin: ("SIN", FLOAT, 0),
    ops.Cos: ("COS", FLOAT, 0),
    ops.Relu: ("RELU", FLOAT, 0),
    ops.Tanh: ("TANH", FLOAT, 0),
    ops.Sigmoid: ("LOGISTIC", FLOAT, 0),
    ops.LeakyRelu: ("LEAKY_RELU", FLOAT, 0),
    ops.HardSwish: ("HARD_SWISH", FLOAT, 0),
    ops.Gelu: ("GELU", FLOAT, 0),
}
"""The operator, the dtypes that it computes exactly, and the highest rank that it broadcasts at."""
_CLIPS = {(0, math.inf): "RELU", (0, 6): "RELU6", (-1, 1): "RELU_N1_TO_1"}


legalize.rule(*extremes.LIMIT_INFINITY)(extremes.infinity_for_test)
legalize.rule(*extremes.LOSE_NAN)(extremes.nan_for_test)
legalize.rule(ops.Sigmoid)(extremes.sigmoid_of_huge_number)
legalize.rule(ops.Softmax)(extremes.softmax_of_masked_row)


@legalize.rule(ops.Pow)
def small_power(m: Match) -> Replacement:
    """POW is slow, and XNNPACK does not take it."""
    x, power = m.inputs
    if not power.const or power.type.size != 1 or x.type.shape != m.output.type.shape:
        return None
    if power.item == 0.5:
        return m.b.sqrt(x)
    if power.item in (2, 3):
        return m.b.square(x) if power.item == 2 else m.b.square(x) * x
    return None


legalize.rule(ops.Rsqrt)(extremes.reciprocal_root_of_zero)


def built_in(m: Match) -> Replacement:
    name, _, rank = _KERNELS[m.node.op]
    if rank and broadcasts_past(m.inputs, m.output.type.shape, rank):
        return at_lower_rank(m.b, m.redo, m.inputs, m.output.shape, rank)
    return m.become(tfl[name], *m.inputs, **m.attrs)


for _op, _row in _KERNELS.items():
    kernel(_op, dtypes=_row[1], data=slice(1, None) if _op is ops.Where else ALL)(built_in)


@legalize.rule(ops.Floor, ops.Ceil, ops.Round)
def already_whole(m: Match) -> Replacement:
    return m.inputs if m.output.dtype in INTEGERS else None


@legalize.rule(ops.Atan2)
def atan2(m: Match) -> Replacement:
    """The kernel does not broadcast."""
    if m.output.dtype not in FLOAT:
        raise Unsupported("TFLite takes the arctangent only of floats")
    b, shape = m.b, m.output.shape
    sizes = broadcast_sizes(b, [b.at_rank(x, len(shape)) for x in m.inputs], shape)
    return m.become(
        tfl["ATAN2"], *[x if x.shape == shape else b.broadcast_to(x, sizes) for x in m.inputs]
    )


@kernel(ops.Clip, dtypes=FLOAT)
def clip(m: Match) -> Replacement:
    low, high = m.attrs["low"], m.attrs["high"]
    if name := _CLIPS.get((low, high)):
        return m.become(tfl[name], *m.inputs)
    return m.b.minimum(m.b.relu(*m.inputs), high) if low == 0 else None


@kernel(ops.Elu, dtypes=FLOAT)
def elu(m: Match) -> Replacement:
    (x,), alpha = m.inputs, m.attrs["alpha"]
    return m.become(tfl["ELU"], x) if alpha == 1 else m.b.leaky_relu(m.b.elu(x), alpha)


@kernel(ops.PRelu, dtypes=FLOAT)
def prelu(m: Match) -> Replacement:
    x, alpha = m.inputs
    if x.rank > 4 or x.shape != m.output.shape:
        return None
    if alpha.const and alpha.type.size == 1:
        return m.b.leaky_relu(x, alpha.item)
    return m.become(tfl["PRELU"], x, alpha)


@legalize.rule(ops.Cast)
def cast(m: Match) -> Replacement:
    b, (x,), dtype = m.b, m.inputs, m.attrs["dtype"]
    if x.dtype == "uint64":
        signed = b.bitcast(x, "int64")
        if dtype not in FLOATS:
            return b.cast(signed, dtype)
        wrapped = b.cast(signed, "float32")
        return b.cast(b.where(b.less(signed, 0), wrapped + 2.0**64, wrapped), dtype)
    if dtype == "uint64":
        if x.dtype in FLOATS:
            x = b.cast(x, "float32")
            x = b.where(b.less(x, 2.0**63), x, x - 2.0**64)
        return b.bitcast(b.cast(x, "int64"), dtype)
    if not CASTABLE.issuperset((x.dtype, dtype)):
        raise Unsupported(f"TFLite cannot cast {x.dtype} to {dtype}")
    return m.become(tfl["CAST"], x, in_data_type=x.dtype, out_data_type=dtype)


@legalize.rule(ops.Bitcast)
def bitcast(m: Match) -> Replacement:
    if (inner := m.producer(0, tfl["BITCAST"])) and inner.inputs[0].type == m.output.type:
        return inner.inputs
    return m.become(tfl["BITCAST"], *m.inputs)
