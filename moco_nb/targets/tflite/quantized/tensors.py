"""Finds and makes the integer forms of float tensors, for the rules of this package."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from moco_nb.canonical.quantization import parameters
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.ir import Array, Node, Quantization, TensorType, Value
from moco_nb.rewrite import Match
from moco_nb.targets.integer_kernels import BYTES

QUANTIZE, DEQUANTIZE = tfl["QUANTIZE"], tfl["DEQUANTIZE"]


def integers_behind(m: Match, value: Value | None) -> Value | None:
    """The quantised tensor that a float one is the DEQUANTIZE of."""
    node = value and m.producer(value, DEQUANTIZE)
    source: Value | None = node.inputs[0] if node else None
    return source if source and source.type.quantization else None


def quantization_of(type_: TensorType) -> Quantization:
    """The scales and zero points of a type that is known to have them."""
    assert type_.quantization
    return type_.quantization


def is_activation(type_: TensorType) -> bool:
    """Whether kernels take this type for anything but weights: per-tensor, symmetric in int16."""
    quantization = type_.quantization
    if quantization is None or quantization.axis is not None or quantization.scale <= 0:
        return False
    return type_.dtype in BYTES or (type_.dtype == "int16" and not quantization.zero_point)


def is_alike(a: TensorType, b: TensorType) -> bool:
    """Whether the two types have the same dtype, scales and zero points."""
    return (a.dtype, a.quantization) == (b.dtype, b.quantization)


def stored_like(value: Value, like: TensorType) -> TensorType:
    """The shape of `value`, with the dtype and quantisation of `like`."""
    return TensorType.of(like.dtype, value.type.shape, like.quantization)


def on_integers(
    m: Match, node: Node, inputs: Sequence[Value | None], types: Iterable[TensorType], **attrs: Any
) -> tuple[Value, ...]:
    """Emits the float `node` again, under its own name, with integer operands and results."""
    name, m.b.name = m.b.name, node.name
    outputs = m.b.emit_typed(node.op, inputs, {**node.attrs, **attrs}, types)
    m.b.name = name
    return outputs


def quantized(m: Match, value: Value, like: TensorType) -> Value:
    """The value with the dtype and quantisation of `like`. A float constant is folded."""
    if value.const and value.dtype == "float32":
        assert like.dtype
        return m.b.quantize(value, like.dtype, quantization_of(like))
    return m.b.emit_typed(QUANTIZE, [value], {}, [stored_like(value, like)])[0]


def dequantized(m: Match, value: Value) -> Value:
    """The output of a new DEQUANTIZE of the value."""
    return m.b.emit_typed(DEQUANTIZE, [value], {}, [TensorType.of("float32", value.type.shape)])[0]


def real_values(constant: Value) -> Array:
    """The real numbers that a constant stands for, in float64 if it is quantised."""
    if constant.type.quantization is None:
        return constant.array
    scales, zero_points = parameters(constant.type.quantization, constant.rank)
    return np.asarray((constant.array.astype(np.float64) - zero_points) * scales)
