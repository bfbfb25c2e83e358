"""Kernels that take float data and int8 weights."""

from __future__ import annotations

from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.dialects.tfl.quantized.kernels import WEIGHTED, Weighted
from moco_nb.dialects.tfl.quantized.layers import takes_weights
from moco_nb.dialects.tfl.quantized.tensors import grid, stored
from moco_nb.ir import Quantization, Value
from moco_nb.rewrite import Match, Replacement, RulePass

hybrid_kernels = RulePass("hybrid_kernels", "Gives float layers their int8 weights directly.")


def _int8_weights(m: Match, layer: Weighted) -> Value | None:
    weights = stored(m, m.inputs[layer.weights])
    is_usable = weights and weights.const and takes_weights(layer, weights, "int8")
    return weights if is_usable and m.output.dtype == "float32" else None


@hybrid_kernels.rule(tfl["FULLY_CONNECTED"], tfl["BATCH_MATMUL"])
def hybrid_product(m: Match) -> Replacement:
    if not (weights := _int8_weights(m, Weighted())):
        return None
    if m.node.op.name == "BATCH_MATMUL" and grid(weights.type).axis is not None:
        return None
    attrs = {**m.attrs, "asymmetric_quantize_inputs": True}
    return m.become(m.node.op, m.inputs[0], weights, *m.inputs[2:], **attrs)


@hybrid_kernels.rule(tfl["CONV_2D"], tfl["DEPTHWISE_CONV_2D"])
def hybrid_convolution(m: Match) -> Replacement:
    layer, x = WEIGHTED[m.node.op.name], m.inputs[0]
    if not (weights := _int8_weights(m, layer)) or not weights.const:
        return None
    if m.node.op.name == "CONV_2D" and x.shape[-1] != weights.shape[-1]:
        return None
    if grid(weights.type).axis is None and (count := weights.static_dim(layer.axis)) > 1:
        each = Quantization(grid(weights.type).scales * count, (0,) * count, layer.axis)
        weights = Value.constant(weights.const, weights.name, each)
    return m.become(m.node.op, x, weights, *m.inputs[2:], **m.attrs)
