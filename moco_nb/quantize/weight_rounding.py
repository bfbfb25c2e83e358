"""Rounds the weights of integer layers to nearest, symmetrically and per-channel.

Rounded weights are handed on as a dict from each float constant to its integer constant.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from moco_nb.canonical import ops
from moco_nb.ir import Array, Constant, Quantization, Value
from moco_nb.passes.clusters import is_clustered
from moco_nb.quantize.calibration import Calibrated
from moco_nb.quantize.layer_matrices import Layer
from moco_nb.quantize.operators import IntegerTarget
from moco_nb.quantize.parameters import constant_like
from moco_nb.quantize.weight_scales import nearest, weight_scales
from moco_nb.rewrite import Decision, Log
from moco_nb.targets.integer_kernels import BYTES
from moco_nb.targets.saturation import is_depthwise


def per_channel(like: Value, integers: Array | Constant, scales: Array) -> Value:
    """A constant with a scale for each slice along its first axis, and zero points of 0."""
    return constant_like(like, integers, Quantization(scales.ravel(), 0, 0))


def scales_of(integers: Value, layer: Layer) -> Array:
    """The scales of rounded weights, shaped to broadcast against the layer's matrices."""
    assert integers.type.quantization
    return layer.by_row(integers.type.quantization.scales)


def limits_pairs(layer: Layer, target: IntegerTarget) -> bool:
    """Whether the layer's kernel adds the products of neighbouring weights in only 16 bits."""
    op = layer.node.op
    if not target.kernels.saturates_weight_pairs or target.dtype not in BYTES:
        return False
    is_mixing = not is_depthwise(layer.outputs, layer.inputs, layer.groups)
    return op is ops.Dense or (op is ops.Conv and is_mixing)


def layer_scales(layer: Layer, matrices: Array, target: IntegerTarget) -> Array:
    """The scales to round the layer's matrices with, shaped to broadcast against them."""
    is_summed, in_pairs = target.scheme.bias == "int32", limits_pairs(layer, target)
    scales = weight_scales(layer.rows(matrices), is_summed=is_summed, limits_pairs=in_pairs)
    return layer.by_row(scales)


def _to_nearest(layer: Layer, target: IntegerTarget) -> Value:
    scales = layer_scales(layer, matrices := layer.matrices(), target)
    return per_channel(layer.weights, layer.weights_from(nearest(matrices, scales)), scales)


def round_clusters(
    model: Calibrated, rounded: Mapping[Value, Value], log: Log
) -> dict[Value, Value]:
    """Adds the clustered weights to `rounded`, so that no later step scatters their values."""
    rounded = dict(rounded)
    for weights, layers in model.layers_by_weights().items():
        if weights not in rounded and is_clustered(weights.array):
            rounded[weights] = _to_nearest(layers[0], model.target)
            text = "Its weights share a few values, which rounding to nearest keeps so."
            log.decisions += [Decision("keep_clusters", layer.node, text) for layer in layers]
    return rounded


def round_the_rest(model: Calibrated, rounded: Mapping[Value, Value]) -> dict[Value, Value]:
    """Adds to `rounded` the finite weights that no earlier step has rounded."""
    return dict(rounded) | {
        weights: _to_nearest(layers[0], model.target)
        for weights, layers in model.layers_by_weights().items()
        if weights not in rounded and np.isfinite(weights.array).all()
    }


def with_scales_of_at_least(least: Array, integers: Value, layer: Layer) -> Value:
    """The rounded weights, with each output channel whose scale is too fine rounded afresh."""
    scales, least = scales_of(integers, layer), layer.by_row(least)
    if not (is_too_fine := least > scales).any():
        return integers
    scales, old = np.maximum(scales, least), layer.matrices(integers)
    matrices = np.where(is_too_fine, nearest(layer.matrices(), scales).astype(old.dtype), old)
    return per_channel(integers, layer.weights_from(matrices), scales)
