"""Folds batch norms, biases and scales into convolutions and dense layers."""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import Builder, ops
from moco_nb.ir import Node, Op, Value, dims
from moco_nb.ir.dims import fixed_sizes
from moco_nb.passes.clusters import is_clustered
from moco_nb.passes.matching import (
    LAYERS,
    RESHAPES,
    at_hand,
    is_finite,
    is_float,
    is_weight,
    scalar,
    with_constant,
)
from moco_nb.passes.movement import reshape_to
from moco_nb.passes.scaling import weights_can_take
from moco_nb.rewrite import Match, Replacement, RulePass

fold_into_layers = RulePass(
    "fold_into_layers", "Folds batch norms, biases and scales into convolutions and dense layers."
)
_ARITHMETIC = ops.Add, ops.Sub, ops.Mul, ops.Div
_LONGEST_SCALED_CHAIN = 6


def channel_axis(layer: Node) -> int:
    return layer.output.rank - 1 if layer.attrs.get("channels_last", True) else 1


def per_channel(b: Builder, const: Value, like: Value, axis: int) -> Value | None:
    """A finite constant as a vector, if it varies along only this axis of `like`."""
    array, channels = at_hand(const), like.shape[axis]
    if array is None or not isinstance(channels, int) or not np.isfinite(array).all():
        return None
    position = axis - like.rank + array.ndim
    if array.size != 1 and (position < 0 or not array.size == array.shape[position] == channels):
        return None
    vector = b.const(
        array.reshape(-1) if array.size == channels else np.full(channels, array.flat[0])
    )
    vector.origin = const.origin
    return vector


def _has_constant_parameters(layer: Node) -> bool:
    _, weights, bias = layer.inputs
    return bool(weights.const and (bias is None or bias.const))


def _scaled_weights(m: Match, layer: Node, op: Op, factor: Value, axis: int) -> Value | None:
    """The weights multiplied or divided along an axis, if they can hold the result."""
    weights, numbers = layer.inputs[1], factor.array.astype(np.float64)
    if op is ops.Div and not numbers.all():
        return None
    input_axis = 1 if layer.op is ops.Dense else channel_axis(layer)
    factors = 1 / numbers if op is ops.Div else numbers
    if not weights_can_take(weights, factors, axis, input_axis, m.weights.stored_as):
        return None
    scaled = m.b.apply(op, weights, m.b.along(factor, axis, weights.rank))
    scaled.name = weights.name
    return scaled


def _with_scaled_outputs(m: Match, layer: Node, factor: Value) -> Value | None:
    """The layer, with parameters that stand for the matched Mul or Div after it."""
    x, _, bias = layer.inputs
    if not _has_constant_parameters(layer):
        return None
    scaled = _scaled_weights(m, layer, m.node.op, factor, 0)
    bias = bias and m.b.apply(m.node.op, bias, factor)
    return m.b.redo(layer, x, scaled, bias) if scaled and is_finite(bias) else None


@fold_into_layers.rule(ops.MatMul)
def constant_matrix(m: Match) -> Replacement:
    x, matrix = m.inputs
    if m.attrs["transpose_x"] or matrix.rank != 2 or not is_float(x) or not is_weight(m, matrix):
        return None
    weights = matrix if m.attrs["transpose_y"] else m.b.transpose(matrix, (1, 0))
    weights.name = matrix.name
    return m.b.dense(x, weights)


@fold_into_layers.rule(ops.Reshape)
def flattened_rows(m: Match) -> Replacement:
    """Dense takes any leading axes, so they need not be flattened and restored around it."""
    dense = m.sole_producer(0, ops.Dense)
    if not dense or not (flatten := m.producer(dense.inputs[0], ops.Reshape)):
        return None
    x = flatten.inputs[0]
    if x.shape[-1:] != flatten.output.shape[-1:] or m.output.rank < x.rank:
        return None
    return reshape_to(m.b, m.b.redo(dense, x), m.output.shape)


@fold_into_layers.rule(*_ARITHMETIC)
def bias_or_scale(m: Match) -> Replacement:
    if not is_float(m.output) or not (operands := with_constant(m.node)):
        return None
    if not (layer := m.sole_producer(operands[0], *LAYERS)):
        return None
    if not (vector := per_channel(m.b, operands[1], layer.output, channel_axis(layer))):
        return None
    x, weights, bias = layer.inputs
    if m.node.op in (ops.Mul, ops.Div):
        return _with_scaled_outputs(m, layer, vector)
    if bias and not bias.const:
        return None
    vector = -vector if m.node.op is ops.Sub else vector
    total = bias + vector if bias else vector
    return m.b.redo(layer, x, weights, total) if is_finite(total) else None


@fold_into_layers.rule(*_ARITHMETIC, ops.Relu, ops.Clip)
def across_reshape(m: Match) -> Replacement:
    """Moves an op to before a reshape, where it can join the layer."""
    operands = with_constant(m.node) if len(m.inputs) == 2 else (m.inputs[0], None)
    if not operands or not (reshape := m.sole_producer(operands[0], *RESHAPES)):
        return None
    if not (layer := m.sole_producer(reshape.inputs[0], *LAYERS)):
        return None
    y, const = layer.output, operands[1]
    if const is None:
        return m.b.redo(reshape, m.redo(y))
    axis, shape = channel_axis(layer), m.output.shape
    outer, through = dims.product(y.shape[:axis]), dims.product(y.shape[: axis + 1])
    products = [dims.product(shape[:i]) for i in range(len(shape) + 1)]
    if outer not in products or through not in products:
        return None
    channel_axes = range(products.index(outer), len(products) - 1 - products[::-1].index(through))
    spread = m.b.at_rank(const, len(shape))
    sizes = fixed_sizes([size if i in channel_axes else 1 for i, size in enumerate(shape)])
    if sizes is None or any(a not in (1, b) for a, b in zip(spread.shape, sizes)) or -1 in sizes:
        return None
    vector = m.b.along(m.b.reshape(m.b.broadcast_to(spread, sizes), [-1]), axis, y.rank)
    return m.b.redo(reshape, m.redo(y, vector))


@fold_into_layers.rule(*_ARITHMETIC)
def across_depth_to_space(m: Match) -> Replacement:
    operands = with_constant(m.node)
    shuffle = m.sole_producer(operands[0], ops.DepthToSpace) if operands else None
    if not operands or not shuffle or not m.sole_producer(shuffle.inputs[0], *LAYERS):
        return None
    axis = channel_axis(shuffle)
    if not (vector := per_channel(m.b, operands[1], shuffle.output, axis)):
        return None
    repeated = m.b.along(m.b.tile(vector, [shuffle.attrs["block"] ** 2]), axis, 4)
    return m.b.redo(shuffle, m.redo(shuffle.inputs[0], repeated))


@fold_into_layers.rule(ops.Mul, ops.Div)
def distant_scale(m: Match) -> Replacement:
    """A scalar passes through linear ops to the layer before them, as in scaled attention."""
    if not is_float(m.output) or not (operands := with_constant(m.node)):
        return None
    value, factor = operands
    if not (number := scalar(factor)) or not np.isfinite(number):
        return None
    chain: list[Node] = []
    while len(chain) < _LONGEST_SCALED_CHAIN:
        if layer := m.sole_producer(value, *LAYERS):
            if not (scaled := _with_scaled_outputs(m, layer, m.b.scalar(factor))):
                return None
            for node in reversed(chain):
                scaled = m.b.redo(node, scaled)
            return scaled
        if not (linear := m.sole_producer(value, ops.MatMul, ops.Transpose, *RESHAPES)):
            return None
        if linear.op is ops.MatMul and not _is_gentle(m, number):
            return None
        chain.append(linear)
        value = linear.inputs[0]
    return None


def _is_gentle(m: Match, number: float) -> bool:
    """Whether the matched scale leaves in range an operand that it was not meant for."""
    size = abs(1 / number if m.node.op is ops.Div else number)
    return 2**-4 <= size <= 1 if m.output.dtype == "float16" else 2**-24 <= size <= 2**24


def with_scaled_inputs(m: Match, x: Value, factor: Value, op: Op = ops.Mul) -> Value | None:
    """The matched layer on `x`, with weights that stand for scaling `x` by a constant first."""
    layer = m.node
    weights, axis = layer.inputs[1], channel_axis(layer)
    if not weights.const or layer.attrs.get("groups", 1) != 1:
        return None
    if not (vector := per_channel(m.b, factor, x, axis)):
        return None
    if np.ptp(vector.array) and is_clustered(weights.array):
        return None  # A factor for each input would scatter the values that the weights share.
    scaled = _scaled_weights(m, layer, op, vector, 1 if layer.op is ops.Dense else axis)
    return scaled and m.b.redo(layer, x, scaled)


@fold_into_layers.rule(*LAYERS)
def scaled_input(m: Match) -> Replacement:
    scaling = m.sole_producer(0, ops.Mul, ops.Div)
    if not scaling or not is_float(m.output) or not (operands := with_constant(scaling)):
        return None
    return with_scaled_inputs(m, *operands, scaling.op)


@fold_into_layers.rule(ops.Dense)
def permuted_features(m: Match) -> Replacement:
    """Transpose, flatten, dense: the weights take the permutation."""
    flatten = m.sole_producer(0, *RESHAPES)
    if not flatten or not (transpose := m.sole_producer(flatten.inputs[0], ops.Transpose)):
        return None
    x, weights, perm = transpose.inputs[0], m.inputs[1], transpose.attrs["perm"]
    shape, features = transpose.output.shape, m.inputs[0].shape[-1]
    first = next((i for i in range(len(shape)) if dims.product(shape[i:]) == features), None)
    if first is None or perm[:first] != tuple(range(first)) or not is_weight(m, weights):
        return None
    if not weights.const and (stored := m.producer(weights)):
        quantization = stored.attrs["quantization"]
        if quantization and quantization.axis:
            return None
    spread = m.b.reshape(
        weights,
        [weights.static_dim(0), *map(transpose.output.static_dim, range(first, len(shape)))],
    )
    moved = m.b.transpose(
        spread, [0, *(perm.index(i) - first + 1 for i in range(first, len(shape)))]
    )
    permuted = m.b.reshape(moved, weights.static_shape)
    permuted.name = weights.name
    rows = reshape_to(m.b, x, m.inputs[0].shape)
    return rows and m.redo(rows, permuted)
