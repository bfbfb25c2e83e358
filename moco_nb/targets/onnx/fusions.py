"""Operators that each do the work of several: Gemm, normalisations, recurrent layers and more."""

from __future__ import annotations

import math
from typing import Any

from moco_nb.canonical import Builder, ops
from moco_nb.canonical.recurrent import repacked
from moco_nb.canonical.registry import Ints
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.ir import Node, TensorType, Value
from moco_nb.rewrite import Replacement
from moco_nb.targets.integer_kernels import BYTES
from moco_nb.targets.legalizer import Rules, TargetMatch
from moco_nb.targets.onnx.operands import int64, split_constant, transposed
from moco_nb.targets.onnx.quantization import unfused, widened_once

rules = Rules()
_EPSILON = 2**-10
"""Some runtimes refuse zero. Both this and 1 minus it are exact in float16."""


def _per_channel(constant: Value, x: Value) -> bool:
    sizes = (1,) * (x.rank - constant.rank) + constant.shape
    return sizes == (1, x.shape[1], *[1] * (x.rank - 2))


@rules.optional(ops.Add)
def batch_normalization(m: TargetMatch) -> Replacement:
    """A per-channel scale and offset, written as a batch norm with neutral statistics."""
    added = split_constant(m.node) if m.has_kernel("BatchNormalization") else None
    if not added or not (scaled := split_constant(m.sole_producer(added[0], onnx["Mul"]))):
        return None
    (x, scale), offset = scaled, added[1]
    if len(x.type.shape or ()) < 3 or not (_per_channel(scale, x) and _per_channel(offset, x)):
        return None
    statistics = (m.b.fill([x.static_dim(1)], n, x.dtype) for n in (0, 1 - _EPSILON))
    vectors = (m.b.reshape(value, [-1]) for value in (scale, offset))
    return m.write("BatchNormalization", x, *vectors, *statistics, epsilon=_EPSILON)


def _with_number(m: TargetMatch, node: Node | None) -> tuple[Value, float] | None:
    """The operands of a node that adds or multiplies by one number."""
    if not (pair := split_constant(node)) or pair[1].type.size != 1:
        return None
    x, number = pair
    fits = m.has_kernel("HardSigmoid") and number.rank <= len(x.type.shape or ())
    return (x, float(number.item)) if fits else None


@rules.optional(ops.Clip)
def hard_sigmoid(m: TargetMatch, x: Value, *, low: float, high: float) -> Replacement:
    """Fuses clip(x * alpha + beta, 0, 1)."""
    if (low, high) == (0, 1) and (added := _with_number(m, m.sole_producer(x, onnx["Add"]))):
        x, alpha = _with_number(m, m.sole_producer(added[0], onnx["Mul"])) or (added[0], 1.0)
        return m.write("HardSigmoid", x, alpha=alpha, beta=added[1])
    return None


@rules.optional(ops.Mul)
def scaled_hard_sigmoid(m: TargetMatch) -> Replacement:
    """Fuses clip(x + 3, 0, 6) / 6, and the same with any numbers that span 0 to 1."""
    scaled = _with_number(m, m.node)
    if not scaled or not (clip := m.sole_producer(scaled[0], onnx["Clip"])):
        return None
    (x, low, high), alpha = clip.inputs, scaled[1]
    added = _with_number(m, m.sole_producer(x, onnx["Add"]))
    if added and low.item == 0 and math.isclose(high.item * alpha, 1, rel_tol=1e-7):
        return m.write("HardSigmoid", added[0], alpha=alpha, beta=added[1] * alpha)
    return None


@rules.optional(ops.Squeeze)
def pick_one(m: TargetMatch, x: Value, *, axes: Ints) -> Replacement:
    """A slice of one element, squeezed away, is a Gather."""
    cut = m.sole_producer(x, onnx["Slice"])
    if cut and len(axes) == 1 and all(value.const for value in cut.inputs[1:]):
        source, starts, _, sliced_axes = cut.inputs[:4]
        size, (start, *_) = source.shape[axes[0]], starts.ints
        if tuple(sliced_axes.ints) == axes and (isinstance(size, int) or start in (0, -1)):
            return m.write("Gather", source, int64(m, start), axis=axes[0])
    return None


def _varies_only_on(value: Value | None, axes: Ints, rank: int) -> bool:
    sizes = enumerate(value.shape, rank - value.rank) if value else ()
    return all(size == 1 or axis in axes for axis, size in sizes)


def _parameter(b: Builder, x: Value, given: Value | None, absent: int, axes: Ints) -> Value:
    """A scale or an offset in the shape that these axes of `x` have."""
    sizes = [b.dim(x, axis) for axis in axes]
    if given is None:
        return b.fill(sizes, absent, x.dtype)
    given = b.squeeze(b.at_rank(given, x.rank), set(range(x.rank)) - set(axes))
    is_whole = given.shape == tuple(x.shape[axis] for axis in axes)
    return given if is_whole else b.broadcast_to(given, sizes)


def _as_sum(m: TargetMatch, x: Value) -> Value:
    """A residual Add becomes a Sum, which the runtime does not fuse into the norm after it."""
    add = m.sole_producer(x, onnx["Add"]) if m.profile.wants("sum_before_norm") else None
    if not add or x.rank != 3 or any(value.const for value in add.inputs):
        return x
    total = m.emit("Sum", x.dtype, x.shape, *add.inputs)
    total.name = x.name
    return total


@rules.kernel({ops.LayerNorm: "LayerNormalization"})
def normalization(m: TargetMatch, *, axes: Ints, epsilon: float) -> Replacement:
    """The operators normalise the last axes, with a scale along those or along the channels."""
    b, (x, scale, offset), rank = m.b, m.inputs, m.output.rank
    if axes != tuple(range(axes[0], rank)):
        return None

    def fits(own_axes: Ints) -> bool:
        return all(_varies_only_on(value, own_axes, rank) for value in (scale, offset))

    is_image = axes[0] == 2 and fits((1,)) and m.has_kernel("InstanceNormalization")
    if m.opset >= 17 and fits(axes) and not (is_image and rank > 3):
        operands = [_parameter(b, x, each, 1, axes) for each in (scale, *filter(None, [offset]))]
        return m.write(
            "LayerNormalization", _as_sum(m, x), *operands, axis=axes[0] - rank, epsilon=epsilon
        )
    if is_image:
        operands = [_parameter(b, x, scale, 1, (1,)), _parameter(b, x, offset, 0, (1,))]
        return m.write("InstanceNormalization", x, *operands, epsilon=epsilon)
    if m.opset < 17 or not (scale or offset):
        return None
    y = b.layer_norm(x, None, None, axes, epsilon)
    y = y * scale if scale else y
    return y + offset if offset else y


@rules.kernel({ops.RMSNorm: "RMSNormalization"})
def rms_normalization(m: TargetMatch, *, axes: Ints, epsilon: float) -> Replacement:
    """Before opset 23, it is spelt in the very pattern that onnxruntime fuses."""
    b, (x, scale) = m.b, m.inputs
    if axes != (x.rank - 1,) or not _varies_only_on(scale, axes, x.rank):
        return None
    scale = _parameter(b, x, scale, 1, axes)
    if m.opset >= 23:
        return m.write("RMSNormalization", x, scale, axis=-1, epsilon=epsilon)
    if x.dtype != "float32":
        return None  # Unfused, the squares could overflow.
    return b.mul(scale, x / b.sqrt(b.reduce_mean(b.pow(x, 2), axes, True) + epsilon))


@rules.kernel({ops.MatMul: "MatMul"})
def matmul(m: TargetMatch, x: Value, y: Value) -> Replacement:
    """Only Gemm transposes its operands by itself, and it takes only matrices."""
    transpose_x, transpose_y = m.attrs["transpose_x"], m.attrs["transpose_y"]
    if (transpose_x or transpose_y) and x.rank == y.rank == 2 and m.has_kernel("Gemm"):
        y = _safe_to_fuse(m, y, int(not transpose_y))
        return m.write("Gemm", x, y, transA=int(transpose_x), transB=int(transpose_y))
    if transpose_x or transpose_y:
        return (_swapped(m, x) if transpose_x else x) @ (_swapped(m, y) if transpose_y else y)
    data = m.producer(x, onnx["DequantizeLinear"])
    # onnxruntime fails to load a loop in which it fuses a product with weights from outside.
    is_hybrid = m.options.scheme.is_hybrid and not m.in_region
    is_hybrid = is_hybrid and m.profile.integer.hybrid_pays(m.node)
    is_rounded = is_hybrid or (data and data.inputs[0].dtype in BYTES)
    would_round = not is_rounded and m.profile.wants("keep_data_exact")
    y = unfused(m, y) if would_round else _safe_to_fuse(m, y, len(y.type.shape or ()) - 1)
    return m.write("MatMul", x, y)


def _swapped(m: TargetMatch, x: Value) -> Value:
    return transposed(m, x, (*range(x.rank - 2), x.rank - 1, x.rank - 2))


def _safe_to_fuse(m: TargetMatch, weights: Value, columns: int) -> Value:
    """Unfuses per-channel scales along another axis than `columns`, which fusion would misread."""
    stored = m.producer(weights, onnx["DequantizeLinear"])
    if not stored or stored.inputs[1].type.size == 1 or stored.attrs.get("axis", 1) == columns:
        return weights
    return unfused(m, weights) if m.profile.wants("keep_scales_on_their_axis") else weights


@rules.kernel({ops.Dense: "MatMul"})
def dense(m: TargetMatch, x: Value, weights: Value, bias: Value | None) -> Replacement:
    """Gemm reads the weights as they are, but takes only a matrix of data."""
    if len(x.type.shape or ()) == 2 and m.has_kernel("Gemm"):
        weights = _safe_to_fuse(m, widened_once(m, weights), 0)
        return m.write("Gemm", x, weights, *filter(None, [bias]), transB=1)
    weights = _swapped(m, weights)
    y = m.write("MatMul", x, weights)[0] if x.type.shape is None else m.b.matmul(x, weights)
    return y + bias if bias else y


def _recurrent(
    m: TargetMatch, x: Value, states: list[Value], weights: list[Value], **attrs: Any
) -> Replacement:
    """ONNX has an axis for the direction in everything but `x`."""

    def initial(state: Value) -> Value | None:
        filled = m.producer(state, onnx["Expand"])
        content = filled.inputs[0] if filled else state
        return None if content.const and not content.array.any() else m.b.unsqueeze(state, [0])

    shapes = [value.shape for value in m.node.outputs]
    types = [TensorType.of(x.dtype, (*shape[:-2], 1, *shape[-2:])) for shape in shapes]
    operands = [x, *(m.b.unsqueeze(w, [0]) for w in weights), None, *map(initial, states)]
    while operands[-1] is None:
        operands.pop()
    attrs["direction"] = "reverse" if m.attrs["reverse"] else "forward"
    attrs = {"hidden_size": weights[1].static_dim(1), **attrs}
    return [m.b.squeeze(y, [-3]) for y in m.emit_all(m.operator, types, *operands, **attrs)]


@rules.kernel({ops.LSTM: "LSTM"})
def lstm(m: TargetMatch, b: Builder, x: Value, h: Value, c: Value) -> Replacement:
    """ONNX orders the gates differently, and has a second bias for the recurrent weights."""
    w, r, bias = (repacked(b, value, "ifgo", "iofg") for value in m.inputs[3:])
    return _recurrent(m, x, [h, c], [w, r, b.concat([bias, b.fill_like(bias, 0)], 0)])


@rules.kernel({ops.GRU: "GRU"})
def gru(m: TargetMatch, x: Value, h: Value, w: Value, r: Value) -> Replacement:
    """ONNX has the two biases as one vector."""
    operands = [w, r, m.b.concat(m.inputs[4:], 0)]
    return _recurrent(m, x, [h], operands, linear_before_reset=int(m.attrs["reset_after"]))
