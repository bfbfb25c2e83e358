"""Operator fusion: folds batch norms, biases and scales into convolutions and dense layers."""

from __future__ import annotations

from functools import reduce

import numpy as np

from moco_nb.canonical import Builder, ops
from moco_nb.ir import Array, Node, Op, Shape, Value, dims
from moco_nb.ir.dims import fixed_sizes
from moco_nb.ir.dtypes import float_limits
from moco_nb.passes.clusters import is_clustered
from moco_nb.passes.matching import LAYERS, RESHAPES, at_hand, is_finite, is_float, with_constant
from moco_nb.passes.movement import reshape_to
from moco_nb.rewrite import Match, Replacement, RulePass

fold_into_layers = RulePass(
    "fold_into_layers", "Folds batch norms, biases and scales into convolutions and dense layers."
)
_ARITHMETIC = ops.Add, ops.Sub, ops.Mul, ops.Div
_LONGEST_SCALED_CHAIN = 6
_SAMPLES = 256
_FAR_FROM_LIMITS = 2.0**-50, 2.0**50
_FEW_STEPS, _MILD_FACTORS = 4, (2.0**-12, 2.0**12)
"""Weights far from the limits stay within them after this many factors in this range."""
_DEAD_SHARE = 2.0**-10
"""A channel whose weights are this much smaller than the largest may have died in training."""


def channel_axis(layer: Node) -> int:
    """The axis of a layer's output that has the channels, or the units."""
    return layer.output.rank - 1 if layer.attrs.get("channels_last", True) else 1


def per_channel(b: Builder, const: Value, like: Value, axis: int) -> Value | None:
    """A finite constant as a vector, if it varies along only this axis of `like`."""
    array, channels = at_hand(const), like.shape[axis]
    if array is None or not isinstance(channels, int) or not np.isfinite(array).all():
        return None
    position = axis - like.rank + array.ndim
    if array.size != 1 and (position < 0 or not array.size == array.shape[position] == channels):
        return None
    vector = b.const(array.ravel() if array.size == channels else np.full(channels, array.flat[0]))
    vector.origin = const.origin
    return vector


def _is_weight(m: Match, value: Value) -> bool:
    """Whether the value is a constant, or the dequantised form of one."""
    widening = m.producer(value, ops.Dequantize, ops.FakeQuant)
    return bool((widening.inputs[0] if widening else value).const)


def _scaled_weights(m: Match, layer: Node, op: Op, factor: Value, axis: int) -> Value | None:
    """The weights multiplied or divided along an axis, if they can hold the result."""
    weights, numbers = layer.inputs[1], factor.array.astype(np.float64)
    if not weights.const:
        how = "stored quantised" if _is_weight(m, weights) else "computed at run time"
        return m.fail(f"the weights of {layer.name!r} are {how}, so they cannot take a scale")
    if op is ops.Div and not numbers.all():
        return m.fail("a divisor is zero")
    input_axis = 1 if layer.op is ops.Dense else channel_axis(layer)
    factors = 1 / numbers if op is ops.Div else numbers
    if not _can_take(weights, factors, axis, input_axis, m.weights.stored_as):
        return m.fail(f"the scaled weights of {layer.name!r} would overflow or lose digits")
    scaled = m.b.apply(op, weights, m.b.along(factor, axis, weights.rank))
    scaled.name = weights.name
    return scaled if m.may_replace(weights, scaled) else None


def _absorbing(m: Match, layer: Node, operand: Value) -> Value | None:
    """The layer, with parameters that stand for the matched scale or shift after it."""
    (x, weights, bias), op = layer.inputs, m.node.op
    if bias and not bias.const:
        return m.fail(f"the bias of {layer.name!r} is not a plain constant")
    if op in (ops.Mul, ops.Div):
        weights = _scaled_weights(m, layer, op, operand, 0)
        bias = bias and m.b.apply(op, bias, operand)
    else:
        shift = -operand if op is ops.Sub else operand
        bias = bias + shift if bias else shift
    if weights and not is_finite(bias):
        return m.fail("the folded bias would overflow")
    return m.b.redo(layer, x, weights, bias) if weights else None


@fold_into_layers.rule(ops.MatMul)
def constant_matrix(m: Match) -> Replacement:
    """A product with a constant matrix is a dense layer."""
    x, matrix = m.inputs
    if m.attrs["transpose_x"] or matrix.rank != 2 or not is_float(x) or not _is_weight(m, matrix):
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
    """Batch norm folding: a layer's weights and bias take a per-channel scale or shift after it."""
    if not is_float(m.output) or not (operands := with_constant(m.node)):
        return None
    y, const = operands
    if (maker := m.producer(y)) and maker.op not in LAYERS:
        is_scale = m.node.op is ops.Mul and const.type.size != 1
        return m.fail(f"it follows {maker.op.name}, which has no weights") if is_scale else None
    if not (layer := m.fusable_producer(y)):
        return None
    if not (vector := per_channel(m.b, const, y, channel_axis(layer))):
        return m.fail(f"its constant is not one finite number for each channel of {layer.name!r}")
    return _absorbing(m, layer, vector)


@fold_into_layers.rule(*_ARITHMETIC, ops.Relu, ops.Clip)
def across_reshape(m: Match) -> Replacement:
    """Moves an op to before a reshape or a pixel shuffle, where it can join the layer."""
    operands = with_constant(m.node) if len(m.inputs) == 2 else (m.inputs[0], None)
    move = operands and m.sole_producer(operands[0], ops.DepthToSpace, *RESHAPES)
    if not operands or not move or not (layer := m.sole_producer(move.inputs[0], *LAYERS)):
        return None
    y, const = layer.output, operands[1]
    if const is None:
        return m.b.redo(move, m.redo(y)) if move.op in RESHAPES else None
    if move.op in RESHAPES:
        vector = _before_reshape(m, const, y.shape, axis := channel_axis(layer))
    elif vector := per_channel(m.b, const, move.output, axis := channel_axis(move)):
        vector = m.b.tile(vector, [move.attrs["block"] ** 2])
    return vector and m.b.redo(move, m.redo(y, m.b.along(vector, axis, y.rank)))


def _before_reshape(m: Match, const: Value, before: Shape, axis: int) -> Value | None:
    """The constant as a vector for `axis` of the shape `before`, if it varies only along that."""
    shape, outer, through = m.output.shape, *map(dims.product, (before[:axis], before[: axis + 1]))
    products = [dims.product(shape[:i]) for i in range(len(shape) + 1)]
    if outer not in products or through not in products:
        return None
    channel_axes = range(products.index(outer), len(products) - 1 - products[::-1].index(through))
    spread = m.b.at_rank(const, len(shape))
    sizes = fixed_sizes([size if i in channel_axes else 1 for i, size in enumerate(shape)])
    if sizes is None or any(a not in (1, b) for a, b in zip(spread.shape, sizes)) or -1 in sizes:
        return None
    return m.b.reshape(m.b.broadcast_to(spread, sizes), [-1])


@fold_into_layers.rule(ops.Mul, ops.Div)
def distant_scale(m: Match) -> Replacement:
    """A scalar passes through linear ops to the layer before them, as in scaled attention."""
    if not is_float(m.output) or not (operands := with_constant(m.node)):
        return None
    value, factor = operands
    if factor.type.size != 1 or not (number := factor.item) or not np.isfinite(number):
        return None
    chain: list[Node] = []
    while len(chain) < _LONGEST_SCALED_CHAIN:
        if chain and (layer := m.fusable_producer(value, *LAYERS)):
            scaled = _absorbing(m, layer, m.b.scalar(factor))
            return scaled and reduce(lambda x, node: m.b.redo(node, x), reversed(chain), scaled)
        linear = m.sole_producer(value, ops.MatMul, ops.Transpose, *RESHAPES)
        if not linear or (linear.op is ops.MatMul and not _is_gentle(m, number)):
            return None
        chain.append(linear)
        value = linear.inputs[0]
    return None


def _is_gentle(m: Match, number: float) -> bool:
    """Whether the scale is mild enough to be applied before a matrix product instead of after."""
    size = abs(1 / number if m.node.op is ops.Div else number)
    return 2**-4 <= size <= 1 if m.output.dtype == "float16" else 2**-24 <= size <= 2**24


def with_scaled_inputs(m: Match, x: Value, factor: Value, op: Op = ops.Mul) -> Value | None:
    """The matched layer on `x`, with weights that stand for scaling `x` by a constant first."""
    layer = m.node
    weights, axis = layer.inputs[1], channel_axis(layer)
    if layer.attrs.get("groups", 1) != 1:
        return m.fail("a grouped convolution does not take the scale before it")
    if not (vector := per_channel(m.b, factor, x, axis)):
        return m.fail("the scale before it is not one finite number for each channel")
    if weights.const and np.ptp(vector.array) and is_clustered(weights.array):
        return m.fail("the scale before it would scatter the few values of its clustered weights")
    scaled = _scaled_weights(m, layer, op, vector, 1 if layer.op is ops.Dense else axis)
    return scaled and m.b.redo(layer, x, scaled)


@fold_into_layers.rule(*LAYERS)
def scaled_input(m: Match) -> Replacement:
    """A layer's weights take a per-channel scale before it."""
    scaling = m.producer(0, *_ARITHMETIC)
    if not scaling or not is_float(m.output) or not (operands := with_constant(scaling)):
        return None
    if scaling.op in (ops.Add, ops.Sub):
        return m.fail("the shift before it stays, as folding it into the bias could cancel digits")
    return with_scaled_inputs(m, *operands, scaling.op) if m.fusable_producer(0) else None


@fold_into_layers.rule(ops.Dense)
def permuted_features(m: Match) -> Replacement:
    """Where an image is transposed and flattened, the weights are permuted instead."""
    flatten = m.sole_producer(0, *RESHAPES)
    if not flatten or not (transpose := m.sole_producer(flatten.inputs[0], ops.Transpose)):
        return None
    x, weights, perm = transpose.inputs[0], m.inputs[1], transpose.attrs["perm"]
    shape, features = transpose.output.shape, m.inputs[0].shape[-1]
    first = next((i for i in range(len(shape)) if dims.product(shape[i:]) == features), None)
    if first is None or perm[:first] != tuple(range(first)) or not _is_weight(m, weights):
        return None
    expansion = None if weights.const else m.producer(weights)
    quantization = expansion and expansion.attrs["quantization"]
    if quantization and (quantization.axis or quantization.block_size):
        return m.fail("its weights have scales along their inputs, so they cannot be permuted")
    stored = expansion.inputs[0] if expansion else weights
    axes = range(first, len(shape))
    spread = m.b.reshape(stored, [stored.static_dim(0), *map(transpose.output.static_dim, axes)])
    moved = m.b.transpose(spread, [0, *(perm.index(axis) - first + 1 for axis in axes)])
    permuted = m.b.reshape(moved, stored.static_shape)
    permuted.name, permuted.type = stored.name, stored.type
    if not (rows := reshape_to(m.b, x, m.inputs[0].shape)) or not m.may_replace(stored, permuted):
        return None
    return m.redo(rows, m.b.redo(expansion, permuted) if expansion else permuted)


def _can_take(
    weights: Value, factors: Array, axis: int, input_axis: int, stored_as: str | None
) -> bool:
    """Whether every input and output channel keeps its digits when the weights are scaled.

    Even a channel of small weights matters, since it may meet large inputs. `factors` run along
    `axis`, which is 0 for the outputs or `input_axis`. `stored_as` is the dtype that the file will
    narrow the weights to, if any.
    """
    dtype, sizes = stored_as or weights.dtype, np.abs(factors)
    if not weights.type.size or (dtype != "float16" and _is_far_from_limits(weights, sizes)):
        return True
    kernel_axes = tuple(set(range(weights.rank)) - {0, input_axis})
    before = np.abs(weights.array).max(kernel_axes).astype(np.float64)
    with np.errstate(all="ignore"):
        after = before * (sizes if axis else sizes.reshape(-1, 1))
    if not after.max() <= float_limits(dtype).largest:
        return False
    return not any(_underflows(before.max(i), after.max(i), dtype) for i in (0, 1))


def _is_far_from_limits(weights: Value, sizes: Array) -> bool:
    """Settles ordinary float32 layers from a sample, so that their weights need not be read."""
    assert weights.const
    if steps := weights.const.steps:  # Sampling a lazy constant would compute all of it.
        return steps <= _FEW_STEPS and np.array_equal(sizes, sizes.clip(*_MILD_FACTORS))
    sample = weights.array.flat[:: weights.const.size // _SAMPLES + 1]
    low, high = _FAR_FROM_LIMITS
    peak = float(np.abs(sample).max())
    return low < peak * float(sizes.min()) and peak * float(sizes.max()) < high


def _underflows(before: Array, after: Array, dtype: str) -> bool:
    """Whether a live channel loses digits, given its largest weight before and after scaling."""
    floor = float_limits(dtype).smallest_normal
    if dtype != "float16":
        floor *= 2**24  # Runtimes flush these types' subnormals, so all digits need to be above.
    is_dead = (before < floor) & (before < _DEAD_SHARE * before.max())
    return bool(((after > 0) & (after < np.minimum(before, floor)) & ~is_dead).any())
