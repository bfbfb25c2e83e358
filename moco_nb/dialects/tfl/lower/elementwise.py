"""Arithmetic, comparison, logic, casts and activation functions."""

from __future__ import annotations

from moco_nb.canonical import Builder, ops
from moco_nb.canonical.lowerings.elementwise import add_n, divide, select_rows, shift_amount
from moco_nb.canonical.lowerings.operands import Types
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.dialects.tfl.lower.operands import CLIPS, activate, computes, moves, selects
from moco_nb.errors import Unsupported
from moco_nb.ir import Value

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


computes("ADD_N")(add_n)
computes("DIV")(divide)
moves("SELECT")(select_rows)


@computes(*_UNARY)
def unary(b: Builder, x: Value, *, op_name: str) -> Value:
    return b.apply(_UNARY[op_name], x)


@computes(*_BINARY)
def binary(b: Builder, x: Value, y: Value, *, op_name: str) -> Value:
    return b.apply(_BINARY[op_name], x, y)


@selects("MAXIMUM", "MINIMUM")
def extreme(b: Builder, x: Value, y: Value, *, op_name: str) -> Value:
    return b.maximum(x, y) if op_name == "MAXIMUM" else b.minimum(x, y)


@tfl.op("RIGHT_SHIFT")
def right_shift(b: Builder, x: Value, bits: Value) -> Value:
    return b.shift_right(x, shift_amount(b, bits))


def declared_dtype(output_types: Types, fallback: str = "") -> str:
    """The dtype of the op's output tensor, which the kernels trust above its options."""
    if not (dtype := output_types[0].dtype or fallback):
        raise Unsupported("its output's dtype is not declared")
    return dtype


@tfl.op("CAST")
def cast(b: Builder, x: Value, *, out_data_type: str = "", output_types: Types) -> Value:
    return b.cast_weights(x, declared_dtype(output_types, out_data_type))


@tfl.op("BITCAST")
def bitcast(b: Builder, x: Value, *, output_types: Types) -> Value:
    return b.bitcast(x, declared_dtype(output_types))


@moves("SELECT_V2")
def select(b: Builder, condition: Value, x: Value, y: Value) -> Value:
    return b.where(condition, x, y)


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
