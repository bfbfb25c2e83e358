"""Conversions between real and quantised tensors.

A quantised model is float ops between Dequantize and Quantize. Targets with integer kernels fuse
the three.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from moco_nb.canonical.elementwise import Elementwise
from moco_nb.canonical.registry import define, same_shape
from moco_nb.ir import Array, AxisMap, Quantization, Value
from moco_nb.ir.dtypes import value_range

if TYPE_CHECKING:
    from moco_nb.canonical import Builder

SUB_BYTE_RANGES = {"int2": (-2, 1), "uint2": (0, 3), "int4": (-8, 7), "uint4": (0, 15)}


def integer_range(dtype: str) -> tuple[float, float]:
    return SUB_BYTE_RANGES.get(dtype) or value_range(dtype)


def parameters(quantization: Quantization, rank: int) -> tuple[Array, Array]:
    """The scales and zero points as float32, shaped to broadcast."""
    shape = () if quantization.axis is None else (-1, *[1] * (rank - quantization.axis - 1))
    return quantization.scales.reshape(shape), quantization.zero_points.astype(np.float32).reshape(
        shape
    )


def real_limits(quantization: Quantization, levels: tuple[int, int], rank: int) -> list[Array]:
    """The real numbers that the lowest and the highest level stand for, shaped to broadcast."""
    scales, zero_points = parameters(quantization, rank)
    return [(level - zero_points) * scales for level in levels]


def _quantize(x: Array, *, dtype: str, quantization: Quantization) -> Any:
    scales, zero_points = parameters(quantization, x.ndim)
    return np.clip((np.rint(x / scales) + zero_points).astype(np.float64), *integer_range(dtype))


def _dequantize(x: Array, *, quantization: Quantization | None) -> Any:
    if quantization is None:
        return x
    scales, zero_points = parameters(quantization, x.ndim)
    return (x.astype(np.float32) - zero_points) * scales


def _decompose_quantize(b: Builder, x: Value, *, dtype: str, quantization: Quantization) -> Value:
    scales, zero_points = parameters(quantization, x.rank)
    return b.cast(b.clip(b.round(x / scales) + zero_points, *integer_range(dtype)), dtype)


def _decompose_dequantize(b: Builder, x: Value, *, quantization: Quantization | None) -> Value:
    if quantization is None:
        return b.cast(x, "float32")
    scales, zero_points = parameters(quantization, x.rank)
    return (b.cast(x, "float32") - zero_points) * scales


def _decompose_fake_quant(
    b: Builder, x: Value, *, quantization: Quantization, levels: tuple[int, int]
) -> Value:
    scales, _ = parameters(quantization, x.rank)
    low, high = real_limits(quantization, levels, x.rank)
    steps = (b.minimum(b.maximum(x, low), high) - low) * (1 / scales)
    return b.floor(steps + 0.5) * scales + low


Quantize = define(
    "Quantize",
    "quantization",
    shape=same_shape,
    dtype=lambda x, dtype, quantization: dtype,
    quantization=lambda x, dtype, quantization: quantization,
    evaluate=_quantize,
    decompose=_decompose_quantize,
    axis_map=AxisMap(),
)
"""From float32; halves go to the even neighbour."""
Dequantize = define(
    "Dequantize",
    "quantization",
    shape=same_shape,
    dtype="float32",
    evaluate=_dequantize,
    decompose=_decompose_dequantize,
    axis_map=AxisMap(),
    folds=False,
)
"""To float32. Without a quantization it widens float16. It never folds, so weights stay small."""
FakeQuant = define(
    "FakeQuant",
    "quantization",
    shape=same_shape,
    decompose=_decompose_fake_quant,
    axis_map=AxisMap(),
)
"""Rounds to the grid of the integers from `levels[0]` to `levels[1]`, halves upwards, as
TensorFlow's FakeQuant ops do."""


class Quantizing(Elementwise):
    def quantize(self, x: Value, dtype: str, quantization: Quantization) -> Value:
        return self.apply(Quantize, x, dtype=dtype, quantization=quantization)

    def dequantize(self, x: Value, quantization: Quantization | None = None) -> Value:
        """By default with the quantization in the type of `x`."""
        return self.apply(Dequantize, x, quantization=quantization or x.type.quantization)

    def fake_quant(self, x: Value, quantization: Quantization, levels: tuple[int, int]) -> Value:
        return self.apply(FakeQuant, x, quantization=quantization, levels=levels)
