"""Arithmetic, comparison, logic, casts and activation functions."""

from __future__ import annotations

from typing import Any

from moco_nb.canonical import Builder
from moco_nb.canonical.lowerings.elementwise import add_n, divide, select_rows, shift_amount
from moco_nb.canonical.lowerings.operands import Types
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.dialects.tfl.lower.operands import CLIPS, activate, computes, moves, selects
from moco_nb.errors import Unsupported
from moco_nb.ir import Value

_UNARY = """ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOG LOGICAL_NOT LOGISTIC NEG ROUND RSQRT SIGN SIN
    SQRT SQUARE"""
_BINARY = """ADD ATAN2 BITWISE_XOR EQUAL FLOOR_DIV FLOOR_MOD GREATER GREATER_EQUAL LESS LESS_EQUAL
    LOGICAL_AND LOGICAL_OR MUL NOT_EQUAL POW PRELU SQUARED_DIFFERENCE SUB"""
_RENAMED = {"logistic": "sigmoid"}


computes("DIV")(divide)
computes("ADD_N")(add_n)
moves("SELECT")(select_rows)
computes("LEAKY_RELU")(lambda b, x, *, alpha=0.0: b.leaky_relu(x, alpha))
computes("GELU")(lambda b, x, *, approximate=False: b.gelu(x, approximate=approximate))
moves("SELECT_V2")(lambda b, condition, x, y: b.where(condition, x, y))
selects("MAXIMUM", "MINIMUM")(lambda b, x, y, *, op_name: _method(b, op_name)(x, y))
tfl.op("RIGHT_SHIFT")(lambda b, x, bits: b.shift_right(x, shift_amount(b, bits)))
tfl.op("BITCAST")(lambda b, x, *, output_types: b.bitcast(x, declared_dtype(output_types)))


def _method(b: Builder, op_name: str) -> Any:
    """The builder's method of the same name as an op."""
    name = op_name.lower()
    return getattr(b, _RENAMED.get(name, name))


@computes(*_UNARY.split())
def unary(b: Builder, x: Value, *, op_name: str) -> Any:
    return _method(b, op_name)(x)


@computes(*_BINARY.split())
def binary(b: Builder, x: Value, y: Value, *, op_name: str) -> Any:
    return _method(b, op_name)(x, y)


def declared_dtype(output_types: Types, fallback: str = "") -> str:
    """The dtype of the op's output tensor, which the kernels trust above its options."""
    if not (dtype := output_types[0].dtype or fallback):
        raise Unsupported("its output's dtype is not declared")
    return dtype


@tfl.op("CAST")
def cast(b: Builder, x: Value, *, out_data_type: str = "", output_types: Types) -> Value:
    return b.cast_weights(x, declared_dtype(output_types, out_data_type))


@computes("RELU", "TANH", *CLIPS)
def activation(b: Builder, x: Value, *, op_name: str) -> Value:
    return activate(b, x, op_name)
