"""The integer weights and biases of convolutions and dense layers, and hybrid kernels."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from moco_nb.canonical import Builder
from moco_nb.dialects.tfl.lower.operands import bias_quantization
from moco_nb.ir import Array, Quantization, Value
from moco_nb.ir.types import UNKNOWN
from moco_nb.rewrite import Match, Replacement
from moco_nb.targets.tflite.quantized.tensors import (
    QUANTIZE,
    dequantized,
    integers_behind,
    quantization_of,
    real_values,
)


class LayerOperands(NamedTuple):
    """The positions of a layer's operands, and its weights' axis of output channels."""

    data: int = 0
    weights: int = 1
    bias: int = 2
    axis: int = 0


LAYERS = {
    "CONV_2D": LayerOperands(),
    "DEPTHWISE_CONV_2D": LayerOperands(axis=3),
    "FULLY_CONNECTED": LayerOperands(),
    "TRANSPOSE_CONV": LayerOperands(data=2, bias=3),
}


def takes_weights(layer: LayerOperands, weights: Value, dtype: str) -> bool:
    """uint8 kernels take per-tensor uint8 weights. All others take symmetric signed ones."""
    quantization = quantization_of(weights.type)
    if dtype == "uint8":
        return weights.dtype == "uint8" and quantization.axis is None
    is_symmetric = weights.dtype in ("int8", "int4", "int2") and not quantization.zero_points.any()
    return is_symmetric and quantization.axis in (None, layer.axis)


def hybrid_kernel(m: Match) -> Replacement:
    """Gives int8 weights to a kernel that quantises its float data at run time."""
    name, (x, given, *rest) = m.node.op.name, m.inputs
    layer, attrs = LAYERS.get(name, LayerOperands()), dict(m.attrs)
    if not (weights := integers_behind(m, given)) or not weights.const:
        return None
    readers = m.graph.consumers.get(m.output, ())
    if integers_behind(m, x) and [reader.op for reader in readers] == [QUANTIZE]:
        return None  # Its activations are quantised already, so it can have an integer kernel.
    quantization = quantization_of(weights.type)
    is_per_channel = quantization.axis is not None
    if not takes_weights(layer, weights, "int8") or (name == "BATCH_MATMUL" and is_per_channel):
        return m.fail("the hybrid kernel does not take weights that are quantised like these")
    if name == "CONV_2D" and x.shape[-1] != weights.shape[-1]:
        return m.fail("the hybrid kernel has no groups")
    if (
        name == "FULLY_CONNECTED"
        and weights.dtype == "int8"
        and weights.array.min(initial=0) < -127
    ):
        return m.fail("without XNNPACK, the hybrid kernel is wrong for a weight of -128")
    if name in ("FULLY_CONNECTED", "BATCH_MATMUL"):
        attrs["asymmetric_quantize_inputs"] = True
    elif not is_per_channel and (count := weights.static_dim(layer.axis)) > 1:
        per_channel = Quantization([quantization.scale] * count, 0, layer.axis)
        weights = Value.constant(weights.const, weights.name, per_channel)
    return m.become(m.node.op, x, weights, *rest, **attrs)


def integer_bias(
    m: Match, bias: Value | None, x: Value, weights: Value, layer: LayerOperands
) -> Value | None:
    """The bias on the accumulator's scale, or None if it is not a constant or does not fit."""
    dtype = "int64" if x.dtype == "int16" else "int32"
    wanted = bias_quantization(quantization_of(x.type), quantization_of(weights.type))
    if bias is None:
        return Value.constant(np.zeros(weights.static_dim(layer.axis), dtype), "", wanted)
    bias = integers_behind(m, bias) or bias
    if not bias.const:
        return None
    if _has_scales(bias.type.quantization, wanted):
        steps = bias.array
    else:
        with np.errstate(all="ignore"):
            steps = np.rint(real_values(bias) / wanted.scales.astype(np.float64))
    if not (np.abs(steps) < 2.0 ** (47 if dtype == "int64" else 31)).all():
        return None
    result = Value.constant(steps.astype(dtype), bias.name, wanted)
    result.origin = bias.origin
    return result


def _has_scales(given: Quantization | None, wanted: Quantization) -> bool:
    if given is None or given.zero_points.any() or len(given.scales) != len(wanted.scales):
        return False
    return np.allclose(given.scales, wanted.scales, rtol=1e-6, atol=0)


def move_weights(m: Match) -> Replacement:
    """Rearranges the stored integers instead, if each slice still has a scale of its own."""
    position = int(m.node.op.name == "SPLIT")
    weights = integers_behind(m, m.inputs[position])
    if not weights or not weights.const:
        return None

    def moved(data: Value) -> tuple[Value, ...]:
        inputs = [data if i == position else value for i, value in enumerate(m.inputs)]
        return Builder().emit(m.node.op, inputs, m.attrs, (), (UNKNOWN,) * len(m.node.outputs))

    results, quantization = moved(Value.constant(weights.const)), quantization_of(weights.type)
    each: list[Quantization | None] = [quantization] * len(results)
    if quantization.axis is not None and all(result.const for result in results):
        count = len(quantization.scales)
        numbers = m.b.along(m.b.range(0, count), quantization.axis, weights.rank).array
        channels = moved(Value.constant(np.broadcast_to(numbers, weights.static_shape)))
        each = [_of_channels(quantization, value.array) for value in channels]
    integers = [Value.constant(r.const, "", q) for r, q in zip(results, each) if r.const and q]
    return [dequantized(m, value) for value in integers] if len(integers) == len(results) else None


def _of_channels(quantization: Quantization, channels: Array) -> Quantization | None:
    """The parameters of a tensor whose elements came from these channels."""
    for axis in range(channels.ndim if channels.size else 0):
        slices = np.moveaxis(channels, axis, 0).reshape(channels.shape[axis], -1)
        if (slices == slices[:, :1]).all():
            kept = slices[:, 0]
            scales, zero_points = quantization.scales[kept], quantization.zero_points[kept]
            return Quantization(scales, zero_points, axis if len(kept) > 1 else None)
    return None
