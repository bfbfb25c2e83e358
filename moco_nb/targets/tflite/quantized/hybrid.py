"""Kernels that take float data and int8 weights."""

from __future__ import annotations

from moco_nb.ir import Quantization, Value
from moco_nb.rewrite import Match, Replacement
from moco_nb.targets.tflite.quantized.kernels import WEIGHTED, Weighted
from moco_nb.targets.tflite.quantized.layers import takes_weights
from moco_nb.targets.tflite.quantized.tensors import grid, stored


def hybrid_kernel(m: Match) -> Replacement:
    name, (x, given, *rest) = m.node.op.name, m.inputs
    layer, weights, attrs = WEIGHTED.get(name, Weighted()), stored(m, given), dict(m.attrs)
    if not (weights and weights.const and takes_weights(layer, weights, "int8")):
        return None
    scale, axis = grid(weights.type).scale, grid(weights.type).axis
    if name == "BATCH_MATMUL" and axis is not None:
        return None
    if name == "CONV_2D" and x.shape[-1] != weights.shape[-1]:
        return None
    if name in ("FULLY_CONNECTED", "BATCH_MATMUL"):
        attrs["asymmetric_quantize_inputs"] = True
    elif axis is None and (count := weights.static_dim(layer.axis)) > 1:
        each = Quantization([scale] * count, 0, layer.axis)
        weights = Value.constant(weights.const, weights.name, each)
    return m.become(m.node.op, x, weights, *rest, **attrs)
