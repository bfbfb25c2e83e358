"""The integer weights and bias of a convolution or a dense layer."""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import Builder
from moco_nb.dialects.tfl.lower.operands import bias_quantization
from moco_nb.ir import Array, Quantization, Value
from moco_nb.ir.types import UNKNOWN
from moco_nb.rewrite import Match, Replacement
from moco_nb.targets.tflite.quantized.kernels import Weighted
from moco_nb.targets.tflite.quantized.tensors import dequantized, grid, real_values, stored


def takes_weights(layer: Weighted, weights: Value, dtype: str) -> bool:
    """uint8 has one scale and any zero point. Every other type has symmetric int8 weights."""
    zero_points, axis = grid(weights.type).zero_points, grid(weights.type).axis
    if dtype == "uint8":
        return weights.dtype == "uint8" and axis is None
    return weights.dtype == "int8" and not any(zero_points) and axis in (None, layer.axis)


def integer_bias(
    m: Match, bias: Value | None, x: Value, weights: Value, layer: Weighted
) -> Value | None:
    """On the accumulator's scale. None if it is not a constant, or does not fit."""
    dtype = "int64" if x.dtype == "int16" else "int32"
    wanted = bias_quantization(grid(x.type), grid(weights.type))
    if bias is None:
        return Value.constant(np.zeros(weights.static_dim(layer.axis), dtype), "", wanted)
    bias = stored(m, bias) or bias
    if not bias.const:
        return None
    if _is_on(bias.type.quantization, wanted):
        steps = bias.array
    else:
        with np.errstate(all="ignore"):
            steps = np.rint(real_values(bias) / wanted.scales.astype(np.float64))
    if not (np.abs(steps) < 2.0 ** (47 if dtype == "int64" else 31)).all():
        return None
    result = Value.constant(steps.astype(dtype), bias.name, wanted)
    result.origin = bias.origin
    return result


def _is_on(given: Quantization | None, wanted: Quantization) -> bool:
    if given is None or given.zero_points.any() or len(given.scales) != len(wanted.scales):
        return False
    return np.allclose(given.scales, wanted.scales, rtol=1e-6, atol=0)


def move_weights(m: Match) -> Replacement:
    """Rearranges the stored integers instead, if each slice still has a scale of its own."""
    position = int(m.node.op.name == "SPLIT")
    weights = stored(m, m.inputs[position])
    if not weights or not weights.const:
        return None

    def moved(data: Value) -> tuple[Value, ...]:
        inputs = [data if i == position else value for i, value in enumerate(m.inputs)]
        return Builder().emit(m.node.op, inputs, m.attrs, (), (UNKNOWN,) * len(m.node.outputs))

    results, quantization = moved(Value.constant(weights.const)), grid(weights.type)
    grids: list[Quantization | None] = [quantization] * len(results)
    if quantization.axis is not None and all(result.const for result in results):
        count = len(quantization.scales)
        numbers = m.b.along(m.b.range(0, count), quantization.axis, weights.rank).array
        channels = moved(Value.constant(np.broadcast_to(numbers, weights.static_shape)))
        grids = [_of_channels(quantization, value.array) for value in channels]
    integers = [Value.constant(r.const, "", q) for r, q in zip(results, grids) if r.const and q]
    return [dequantized(m, value) for value in integers] if len(integers) == len(results) else None


def _of_channels(quantization: Quantization, channels: Array) -> Quantization | None:
    """The parameters of a tensor whose elements came from these channels."""
    for axis in range(channels.ndim if channels.size else 0):
        slices = np.moveaxis(channels, axis, 0).reshape(channels.shape[axis], -1)
        if (slices == slices[:, :1]).all():
            scales, zero_points = (
                quantization.scales[slices[:, 0]],
                quantization.zero_points[slices[:, 0]],
            )
            return Quantization(scales, zero_points, axis if len(scales) > 1 else None)
    return None
