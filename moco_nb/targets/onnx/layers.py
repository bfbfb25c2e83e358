"""Matrix products, normalisation and recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from moco_nb.canonical import ops
from moco_nb.formats.onnx import DTYPE_CODES
from moco_nb.ir import TensorType, Value
from moco_nb.rewrite import Replacement
from moco_nb.targets.onnx.site import NATIVE_FLOATS, Site, writes

_LSTM_GATES = 0, 3, 1, 2
"""ONNX's input, output, forget and cell gates, as positions in Canonical's order."""


@writes(ops.MatMul)
def matmul(t: Site, x: Value, y: Value, *, transpose_x: bool, transpose_y: bool) -> Replacement:
    if (transpose_x or transpose_y) and x.rank == y.rank == 2 and x.dtype in NATIVE_FLOATS:
        return t.become("Gemm", x, y, transA=int(transpose_x), transB=int(transpose_y))
    if transpose_x or transpose_y:
        x, y = (
            t.transpose(v, (*range(v.rank - 2), v.rank - 1, v.rank - 2)) if flip else v
            for v, flip in ((x, transpose_x), (y, transpose_y))
        )
        return t.b.matmul(x, y)
    return t.become("MatMul", x, _exact_weights(t, x, y))


def _exact_weights(t: Site, x: Value, weights: Value) -> Value:
    """onnxruntime rounds `x` to 8 bits wherever the weights come from a DequantizeLinear."""
    stored, activations = (t.producer(value, "DequantizeLinear") for value in (weights, x))
    is_rounded = activations and activations.inputs[0].dtype in ("int8", "uint8")
    if t.is_dynamic or is_rounded or not (stored and stored.inputs[0].const):
        return weights
    b, (steps, scales, zero_points) = t.b, stored.inputs
    steps = t.emit("Cast", "float32", steps.shape, steps, to=DTYPE_CODES["float32"])
    scales, zero_points = (
        b.along(b.cast(vector, "float32"), stored.attrs.get("axis", 0), steps.rank)
        for vector in (scales, zero_points)
    )
    return (steps - zero_points if zero_points.array.any() else steps) * scales


@writes(ops.Dense)
def dense(t: Site, x: Value, weights: Value, bias: Value | None) -> Replacement:
    if len(x.type.shape or ()) == 2 and x.dtype in NATIVE_FLOATS:
        return t.become("Gemm", *filter(None, (x, weights, bias)), transB=1)
    weights = t.transpose(weights, (1, 0))
    y = t.become("MatMul", x, weights)[0] if x.type.shape is None else t.b.matmul(x, weights)
    return y + bias if bias else y


def _varies_only_on(value: Value | None, axes: Sequence[int], rank: int) -> bool:
    sizes = enumerate(value.shape, rank - value.rank) if value else ()
    return all(size == 1 or axis in axes for axis, size in sizes)


@writes(ops.LayerNorm)
def normalization(
    t: Site,
    x: Value,
    scale: Value | None,
    offset: Value | None,
    *,
    axes: tuple[int, ...],
    epsilon: float,
) -> Replacement:
    b, rank = t.b, x.rank
    if axes != tuple(range(axes[0], rank)) or x.dtype not in NATIVE_FLOATS:
        return None

    def fits(own_axes: Sequence[int]) -> bool:
        return all(_varies_only_on(value, own_axes, rank) for value in (scale, offset))

    def spread(value: Value | None, absent: int, own_axes: Sequence[int]) -> Value:
        sizes = [b.dim(x, axis) for axis in own_axes]
        if value is None:
            return b.fill(sizes, absent, x.dtype)
        value = b.squeeze(b.at_rank(value, rank), set(range(rank)) - set(own_axes))
        is_whole = value.shape == tuple(x.shape[axis] for axis in own_axes)
        return value if is_whole else b.broadcast_to(value, sizes)

    is_image = axes[0] == 2 and fits([1])
    if t.opset >= 17 and fits(axes) and not (is_image and rank > 3):
        operands = [spread(scale, 1, axes), *([spread(offset, 0, axes)] if offset else [])]
        return t.become("LayerNormalization", x, *operands, axis=axes[0] - rank, epsilon=epsilon)
    if is_image:
        operands = [spread(scale, 1, [1]), spread(offset, 0, [1])]
        return t.become("InstanceNormalization", x, *operands, epsilon=epsilon)
    if t.opset < 17 or not (scale or offset):
        return None
    y = b.layer_norm(x, None, None, axes, epsilon)
    y = y * scale if scale else y
    return y + offset if offset else y


def _recurrent(
    t: Site, x: Value, states: list[Value], weights: list[Value], reverse: bool, **attrs: Any
) -> Replacement:
    """ONNX has an axis for the direction in everything but `x`."""

    def initial(state: Value) -> Value | None:
        filled = t.producer(state, "Expand")
        content = filled.inputs[0] if filled else state
        return None if content.const and not content.array.any() else t.b.unsqueeze(state, [0])

    shapes = [value.shape for value in t.match.node.outputs]
    types = [TensorType.of(x.dtype, (*shape[:-2], 1, *shape[-2:])) for shape in shapes]
    operands = [x, *(t.b.unsqueeze(w, [0]) for w in weights), None, *map(initial, states)]
    while operands[-1] is None:
        operands.pop()
    attrs["direction"] = "reverse" if reverse else "forward"
    results = t.emit_all(t.op.name, types, *operands, hidden_size=weights[1].static_dim(1), **attrs)
    return [t.b.squeeze(result, [-3]) for result in results]


@writes(ops.LSTM)
def lstm(t: Site, x: Value, h: Value, c: Value, *weights: Value, reverse: bool) -> Replacement:
    b, units = t.b, weights[1].static_dim(1)
    w, r, bias = (
        b.concat([b.slice_axis(value, 0, i * units, (i + 1) * units) for i in _LSTM_GATES], 0)
        for value in weights
    )
    return _recurrent(t, x, [h, c], [w, r, b.concat([bias, b.fill_like(bias, 0)], 0)], reverse)


@writes(ops.GRU)
def gru(
    t: Site, x: Value, h: Value, *weights: Value, reset_after: bool, reverse: bool
) -> Replacement:
    operands = [*weights[:2], t.b.concat(weights[2:], 0)]
    return _recurrent(t, x, [h], operands, reverse, linear_before_reset=int(reset_after))
