"""Elementwise ops, reductions, casts and quantisation."""

from __future__ import annotations

from functools import reduce

from moco_nb.canonical import Builder, ops
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.dialects.tfl.lower.operands import CLIPS, activate, computes, selects
from moco_nb.errors import Unsupported
from moco_nb.ir import TensorType, Value
from moco_nb.ir.dtypes import INTEGERS, numpy_dtype

Types = tuple[TensorType, ...]

_UNARY = {
    "ABS": ops.Abs,
    "CEIL": ops.Ceil,
    "COS": ops.Cos,
    "EXP": ops.Exp,
    "FLOOR": ops.Floor,
    "HARD_SWISH": ops.HardSwish,
    "LOG": ops.Log,
    "LOGICAL_NOT": ops.Not,
    "LOGISTIC": ops.Sigmoid,
    "NEG": ops.Neg,
    "ROUND": ops.Round,
    "RSQRT": ops.Rsqrt,
    "SIGN": ops.Sign,
    "SIN": ops.Sin,
    "SQRT": ops.Sqrt,
    "SQUARE": ops.Square,
}
_BINARY = {
    "ADD": ops.Add,
    "ATAN2": ops.Atan2,
    "BITWISE_XOR": ops.BitwiseXor,
    "EQUAL": ops.Equal,
    "FLOOR_DIV": ops.FloorDiv,
    "FLOOR_MOD": ops.FloorMod,
    "GREATER": ops.Greater,
    "GREATER_EQUAL": ops.GreaterEqual,
    "LESS": ops.Less,
    "LESS_EQUAL": ops.LessEqual,
    "LOGICAL_AND": ops.And,
    "LOGICAL_OR": ops.Or,
    "MUL": ops.Mul,
    "NOT_EQUAL": ops.NotEqual,
    "POW": ops.Pow,
    "PRELU": ops.PRelu,
    "SQUARED_DIFFERENCE": ops.SquaredDifference,
    "STABLEHLO_ADD": ops.Add,
    "STABLEHLO_MAXIMUM": ops.Maximum,
    "STABLEHLO_MINIMUM": ops.Minimum,
    "STABLEHLO_MULTIPLY": ops.Mul,
    "STABLEHLO_SHIFT_LEFT": ops.ShiftLeft,
    "SUB": ops.Sub,
}
_REDUCTIONS = {
    "MEAN": ops.ReduceMean,
    "SUM": ops.ReduceSum,
    "REDUCE_PROD": ops.ReduceProd,
    "REDUCE_MAX": ops.ReduceMax,
    "REDUCE_MIN": ops.ReduceMin,
    "REDUCE_ANY": ops.ReduceAny,
    "REDUCE_ALL": ops.ReduceAll,
}


@computes(*_UNARY)
def unary(b: Builder, x: Value, *, op_name: str) -> Value:
    return b.apply(_UNARY[op_name], x)


@computes(*_BINARY)
def binary(b: Builder, x: Value, y: Value, *, op_name: str) -> Value:
    return b.apply(_BINARY[op_name], x, y)


@selects("MAXIMUM", "MINIMUM")
def extreme(b: Builder, x: Value, y: Value, *, op_name: str) -> Value:
    return b.maximum(x, y) if op_name == "MAXIMUM" else b.minimum(x, y)


@computes("ADD_N")
def add_n(b: Builder, *terms: Value) -> Value:
    return reduce(b.add, terms)


@computes("DIV")
def div(b: Builder, x: Value, y: Value) -> Value:
    return b.trunc_div(x, y) if x.type.dtype in INTEGERS else x / y


@tfl.op("RIGHT_SHIFT")
def right_shift(b: Builder, x: Value, bits: Value) -> Value:
    most = 8 * numpy_dtype(x.dtype).itemsize - 1
    return b.shift_right(x, b.minimum(b.maximum(bits, 0), most))


@computes("RELU", "TANH", *CLIPS)
def activation(b: Builder, x: Value, *, op_name: str) -> Value:
    return activate(b, x, op_name)


@computes("LEAKY_RELU")
def leaky_relu(b: Builder, x: Value, *, alpha: float = 0.0) -> Value:
    return b.leaky_relu(x, alpha)


@computes("ELU")
def elu(b: Builder, x: Value) -> Value:
    return b.elu(x)


@computes("GELU")
def gelu(b: Builder, x: Value, *, approximate: bool = False) -> Value:
    return b.gelu(x, approximate=approximate)


@computes(*_REDUCTIONS)
def reduction(b: Builder, x: Value, axes: Value, *, op_name: str, keep_dims: bool = False) -> Value:
    return b.reduce(_REDUCTIONS[op_name], x, axes.ints if x.rank else (), keep_dims)


@computes("ARG_MAX", "ARG_MIN")
def arg_extreme(
    b: Builder, x: Value, axis: Value, *, op_name: str, output_type: str = "", output_types: Types
) -> Value:
    find = b.argmax if op_name == "ARG_MAX" else b.argmin
    x = b.cast(x, "int32") if x.dtype == "bool" else x
    return find(x, axis.item, output_types[0].dtype or output_type or "int32")


@computes("CUMSUM")
def cumsum(
    b: Builder, x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False
) -> Value:
    return b.cumsum(x, axis.item, exclusive, reverse)


def _declared_dtype(output_types: Types, fallback: str = "") -> str:
    if not (dtype := output_types[0].dtype or fallback):
        raise Unsupported("its output's dtype is not declared")
    return dtype


@tfl.op("CAST")
def cast(b: Builder, x: Value, *, out_data_type: str = "", output_types: Types) -> Value:
    return b.cast(x, _declared_dtype(output_types, out_data_type))


@tfl.op("BITCAST")
def bitcast(b: Builder, x: Value, *, output_types: Types) -> Value:
    return b.bitcast(x, _declared_dtype(output_types))


@tfl.op("DEQUANTIZE")
def dequantize(b: Builder, x: Value) -> Value:
    if x.dtype in INTEGERS and x.type.quantization is None:
        raise Unsupported("its input has no scale")
    return b.dequantize(x) if x.dtype == "float16" or x.dtype in INTEGERS else b.cast(x, "float32")


@tfl.op("QUANTIZE")
def quantize(b: Builder, x: Value, *, output_types: Types) -> Value:
    dtype, quantization = _declared_dtype(output_types), output_types[0].quantization
    if quantization is None:
        raise Unsupported("its output has no scale")
    return b.quantize(x if x.dtype == "float32" else dequantize(b, x), dtype, quantization)


@tfl.op("EMBEDDING_LOOKUP")
def embedding_lookup(b: Builder, rows: Value, table: Value, *, output_types: Types) -> Value:
    quantization = table.type.quantization
    if quantization is None or output_types[0].dtype == table.dtype:
        return b.gather(table, rows)
    # The kernel reads a signed, symmetric table, whatever its type says.
    quantization = quantization.replace(zero_points=0)
    table = b.bitcast(table, "int8")
    if quantization.axis is None:
        return b.dequantize(b.gather(table, rows), quantization)
    return b.gather(b.dequantize(table, quantization), rows)
