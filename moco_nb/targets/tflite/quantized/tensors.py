"""Finding and making the integer forms of float tensors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from moco_nb.canonical.quantization import parameters
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.ir import Array, Node, Quantization, TensorType, Value
from moco_nb.ir.dtypes import value_range
from moco_nb.rewrite import Match

QUANTIZE, DEQUANTIZE = tfl["QUANTIZE"], tfl["DEQUANTIZE"]


def stored(m: Match, value: Value | None) -> Value | None:
    """The quantised tensor that a float one is the DEQUANTIZE of."""
    node = value and m.producer(value, DEQUANTIZE)
    source: Value | None = node.inputs[0] if node else None
    return source if source and source.type.quantization else None


def grid(type_: TensorType) -> Quantization:
    assert type_.quantization
    return type_.quantization


def is_alike(a: TensorType, b: TensorType) -> bool:
    return (a.dtype, a.quantization) == (b.dtype, b.quantization)


def stored_like(value: Value, like: TensorType) -> TensorType:
    return TensorType.of(like.dtype, value.type.shape, like.quantization)


def with_other_sign(type_: TensorType) -> TensorType:
    """The same real numbers in uint8 instead of int8, or the reverse."""
    dtype, shift = ("uint8", 128) if type_.dtype == "int8" else ("int8", -128)
    zero_points = grid(type_).zero_points + shift
    return TensorType.of(dtype, type_.shape, grid(type_).replace(zero_points=zero_points))


def float_positions(node: Node) -> list[int]:
    return [i for i, value in enumerate(node.inputs) if value and value.type.dtype == "float32"]


def emit_like(
    m: Match,
    node: Node,
    inputs: Sequence[Value | None],
    types: Iterable[TensorType],
    attrs: Mapping[str, Any] | None = None,
) -> tuple[Value, ...]:
    """The op of `node` on other operands, under its name."""
    name, m.b.name = m.b.name, node.name
    outputs = m.b.emit_typed(node.op, inputs, {**node.attrs, **(attrs or {})}, types)
    m.b.name = name
    return outputs


def quantized(m: Match, value: Value, like: TensorType) -> Value:
    if value.const and value.dtype == "float32":
        assert like.dtype
        return m.b.quantize(value, like.dtype, grid(like))
    return m.b.emit_typed(QUANTIZE, [value], {}, [stored_like(value, like)])[0]


def dequantized(m: Match, value: Value) -> Value:
    return m.b.emit_typed(DEQUANTIZE, [value], {}, [TensorType.of("float32", value.type.shape)])[0]


def real_values(constant: Value) -> Array:
    if constant.type.quantization is None:
        return constant.array
    scales, zero_points = parameters(constant.type.quantization, constant.rank)
    reals: Array = (constant.array.astype(np.float64) - zero_points) * scales
    return reals


def real_range(type_: TensorType) -> tuple[float, float]:
    scale, zero_point = grid(type_).scale, grid(type_).zero_point
    low, high = value_range(type_.dtype or "")
    return (low - zero_point) * scale, (high - zero_point) * scale
