"""The integer weights and bias of a convolution or a dense layer."""

from __future__ import annotations

import numpy as np

from moco_nb.dialects.tfl.lower.operands import bias_quantization
from moco_nb.dialects.tfl.quantized.kernels import Weighted
from moco_nb.dialects.tfl.quantized.tensors import grid, real_values, stored
from moco_nb.ir import Quantization, Value
from moco_nb.rewrite import Match


def takes_weights(layer: Weighted, weights: Value, dtype: str) -> bool:
    """uint8 has one scale and any zero point. Every other type has symmetric int8 weights."""
    _, zero_points, axis = grid(weights.type)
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
            steps = np.rint(real_values(bias) / np.array(wanted.scales))
    if not (np.abs(steps) < 2.0 ** (47 if dtype == "int64" else 31)).all():
        return None
    result = Value.constant(steps.astype(dtype), bias.name, wanted)
    result.origin = bias.origin
    return result


def _is_on(given: Quantization | None, wanted: Quantization) -> bool:
    if given is None or any(given.zero_points) or len(given.scales) != len(wanted.scales):
        return False
    return np.allclose(given.scales, wanted.scales, rtol=1e-6, atol=0)
