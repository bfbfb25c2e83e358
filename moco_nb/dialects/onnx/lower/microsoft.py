"""The fused and quantised ops that onnxruntime's optimisers and quantisers leave in a model."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar

from moco_nb.canonical import Builder
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.dialects.onnx.lower.activations import named_activation, swish
from moco_nb.dialects.onnx.lower.convolution import conv
from moco_nb.dialects.onnx.lower.library import expand
from moco_nb.dialects.onnx.lower.linear import gemm, scaled
from moco_nb.dialects.onnx.lower.normalization import (
    layer_normalization,
    rms_normalization,
    softmax,
)
from moco_nb.dialects.onnx.lower.pooling import average_pool, global_pool
from moco_nb.dialects.onnx.lower.quantization import (
    dequantize,
    dynamic_quantize,
    matmul_integer,
    quantize,
)
from moco_nb.errors import Unsupported
from moco_nb.ir import Value, dims

_DOMAIN = "com.microsoft."
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _op(*names: str) -> Callable[[_Function], _Function]:
    return onnx.op(*[_DOMAIN + name for name in names])


def _refuse(**features: object) -> None:
    for name, is_used in features.items():
        if is_used:
            raise Unsupported(f"its {name} is not supported")


def _plus(b: Builder, x: Value, bias: Value | None) -> Value:
    return x + bias if bias else x


@_op("BiasGelu", "FastGelu")
def bias_gelu(b: Builder, x: Value, bias: Value | None = None, *, op_name: str) -> Value:
    return b.gelu(_plus(b, x, bias), approximate=op_name.endswith("FastGelu"))


@_op("QuickGelu")
def quick_gelu(b: Builder, x: Value, *, alpha: float = 1.702) -> Value:
    return swish(b, x, alpha=alpha)


def _activated(b: Builder, x: Value, name: str, parameters: list[float]) -> Any:
    if name == "Clip":
        return b.clip(x, *parameters)
    return named_activation(name, parameters[:1], parameters[1:])(b, x) if name else x


@_op("FusedConv")
def fused_conv(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    **attrs: Any,
) -> Any:
    y = _plus(b, conv(b, x, weights, bias, **attrs), residual)
    return _activated(b, y, attrs.get("activation", ""), list(attrs.get("activation_params", ())))


def _gemm(b: Builder, *inputs: Any, **attrs: Any) -> Value:
    keys = "alpha", "beta", "transA", "transB"
    return gemm(b, *inputs, **{key: attrs[key] for key in keys if key in attrs})


@_op("FusedGemm")
def fused_gemm(b: Builder, *inputs: Value, **attrs: Any) -> Any:
    _refuse(activation_gamma="activation_gamma" in attrs)
    parameters = [attrs[key] for key in ("activation_alpha", "activation_beta") if key in attrs]
    return _activated(b, _gemm(b, *inputs, **attrs), attrs.get("activation", ""), parameters)


@_op("FusedMatMul", "TransposeMatMul")
def fused_matmul(b: Builder, x: Value, y: Value, **attrs: Any) -> Value:
    x = b.move_axis(x, 0, -2) if attrs.get("transBatchA") else x
    y = b.move_axis(y, 0, -2) if attrs.get("transBatchB") else y
    product = b.matmul(x, y, attrs.get("transA", False), attrs.get("transB", False))
    return scaled(b, product, attrs.get("alpha", 1.0))


@_op("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def skip_layer_normalization(
    b: Builder,
    x: Value,
    skip: Value,
    scale: Value,
    *rest: Any,
    op_name: str,
    epsilon: float = 1e-12,
) -> list[Value | None]:
    is_simplified = "Simplified" in op_name
    offset, bias = [*[None] * is_simplified, *rest, None, None][:2]
    total = _plus(b, x + skip, bias)
    if is_simplified:
        return [rms_normalization(b, total, scale, epsilon=epsilon)[0], None, None, total]
    return [layer_normalization(b, total, scale, offset, epsilon=epsilon)[0], None, None, total]


@_op("EmbedLayerNormalization")
def embed_layer_normalization(
    b: Builder,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    scale: Value,
    offset: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    places = position_ids or b.range(0, b.dim(ids, 1))
    total = b.gather(words, ids) + b.gather(positions, places)
    total = _plus(b, total, segments and segment_ids and b.gather(segments, segment_ids))
    lengths = b.fill([b.dim(ids, 0)], 0)
    if mask:
        lengths = b.reduce_sum(b.cast(b.equal(mask, 1), "int32"), [1])
    return [layer_normalization(b, total, scale, offset, epsilon=epsilon)[0], lengths, total]


def _attend(
    b: Builder, parts: list[Value], mask: Value | None, bias: Value | None, attrs: dict[str, Any]
) -> Value:
    """The query, key and value are [batch, length, hidden], or [batch, heads, length, size]."""
    _refuse(do_rotary=attrs.get("do_rotary"))
    heads = attrs["num_heads"]

    def split(x: Value) -> Value:
        x = b.reshape(x, [*b.dims(x)[:2], heads, x.static_dim(2) // heads])
        return b.move_axis(x, 2, 1)

    query, key, value = (split(x) if x.rank == 3 else x for x in parts)
    scale = attrs.get("scale") or 1 / math.sqrt(query.static_dim(3))
    scores = _plus(b, b.matmul(query, key, transpose_y=True) * scale, bias)
    places, hidden = b.range(0, b.dim(key, 2)), attrs.get("mask_filter_value", -10000.0)
    if mask:
        is_lengths = mask.rank == 1 and dims.look_alike(mask.shape[0], query.shape[0])
        _refuse(mask_shape=mask.rank not in (2, 3) and not is_lengths)
        if is_lengths:  # The reshape stops the run if the mask is of a longer kind after all.
            seen = b.less(places, b.reshape(mask, [b.dim(query, 0), 1]))
        else:
            seen = b.greater(mask, 0)
        penalty = b.cast(b.where(seen, 0.0, hidden), scores.dtype)
        scores = scores + b.unsqueeze(penalty, range(1, 5 - penalty.rank))
    if attrs.get("unidirectional"):
        _refuse(causal_cross_attention=not dims.look_alike(key.shape[2], query.shape[2]))
        rows = b.reshape(places, [b.dim(query, 2), 1])
        scores = b.where(b.greater(places, rows), -math.inf, scores)
    y = b.move_axis(b.matmul(b.softmax(scores), value), 1, 2)
    return b.reshape(y, [*b.dims(y)[:2], heads * y.static_dim(3)])


@_op("Attention")
def attention(b: Builder, x: Value, weights: Value, *rest: Any, **attrs: Any) -> Value:
    bias, mask, past, score_bias = [*rest, None, None, None, None][:4]
    _refuse(past=past or len(rest) > 4)
    projected = _plus(b, b.matmul(x, weights), bias)
    parts = b.split(projected, 2, attrs.get("qkv_hidden_sizes", 3))
    return _attend(b, list(parts), mask, score_bias, attrs)


@_op("MultiHeadAttention")
def multi_head_attention(b: Builder, *inputs: Any, **attrs: Any) -> Value:
    _refuse(past=len(inputs) > 6, packed_input=len(inputs) < 3 or not all(inputs[:3]))
    parts, (bias, mask, score_bias) = list(inputs[:3]), [*inputs, None, None, None][3:6]
    if bias:
        _refuse(bias_with_split_heads=parts[1].rank != 3)
        parts = list(map(b.add, parts, b.split(bias, 0, [x.static_dim(2) for x in parts])))
    return _attend(b, parts, mask, score_bias, attrs)


@_op("RotaryEmbedding")
def rotary_embedding(
    b: Builder, x: Value, positions: Value, cos: Value, sin: Value, **attrs: Any
) -> list[Value]:
    """The standard op, but one position may stand for a run, and the caches give the head size."""
    _refuse(scale=attrs.get("scale", 1) != 1, packed_batching=attrs.get("is_packed_batching"))
    length = b.dim(x, -2)
    if positions.rank < 2:
        positions = positions + b.cast(b.range(0, length), positions.dtype)
    positions = b.broadcast_to(positions, [b.dim(x, 0), length])
    if x.rank == 3 and not attrs.get("num_heads"):
        attrs["num_heads"] = x.static_dim(2) // (2 * cos.static_dim(1))
    return expand(b, x, cos, sin, positions, **attrs | {"op_name": "RotaryEmbedding", "opset": 23})


@_op("QLinearAdd", "QLinearMul")
def qlinear_binary(b: Builder, *inputs: Any, op_name: str) -> Value:
    combine = b.add if op_name.endswith("Add") else b.mul
    y = combine(dequantize(b, *inputs[:3]), dequantize(b, *inputs[3:6]))
    return _quantized_like(b, y, inputs[0], *inputs[6:])


def _quantized_like(
    b: Builder, x: Value, like: Value, scale: Value, zero: Value | None = None
) -> Value:
    return quantize(b, x, scale, zero or b.const(0, like.dtype))


_QLINEAR: dict[str, Callable[[Builder, Value, dict[str, Any]], Value]] = {
    "QLinearSigmoid": lambda b, x, _: b.sigmoid(x),
    "QLinearLeakyRelu": lambda b, x, attrs: b.leaky_relu(x, attrs.get("alpha", 0.01)),
    "QLinearAveragePool": lambda b, x, attrs: average_pool(b, x, **attrs),
    "QLinearGlobalAveragePool": lambda b, x, _: global_pool(b, x, op_name="GlobalAveragePool"),
}


@_op(*_QLINEAR)
def qlinear_unary(b: Builder, *inputs: Any, **attrs: Any) -> Value:
    x, is_last = dequantize(b, *inputs[:3]), attrs.get("channels_last")
    function = _QLINEAR[attrs["op_name"].removeprefix(_DOMAIN)]
    y = function(b, b.move_axis(x, -1, 1) if is_last else x, attrs)
    return _quantized_like(b, b.move_axis(y, 1, -1) if is_last else y, inputs[0], *inputs[3:])


@_op("QLinearSoftmax")
def qlinear_softmax(b: Builder, *inputs: Any, axis: int = -1, own_opset: int = 13) -> Value:
    y = softmax(b, dequantize(b, *inputs[:3]), op_name="Softmax", opset=own_opset, axis=axis)
    return _quantized_like(b, y, inputs[0], *inputs[3:])


@_op("QLinearConcat")
def qlinear_concat(b: Builder, scale: Value, zero: Value, *inputs: Value, axis: int) -> Value:
    parts = [dequantize(b, *inputs[i : i + 3]) for i in range(0, len(inputs), 3)]
    return quantize(b, b.concat(parts, axis), scale, zero)


@_op("QGemm")
def qgemm(b: Builder, *inputs: Any, **attrs: Any) -> Value:
    x = dequantize(b, *inputs[:3])
    weights = dequantize(b, *inputs[3:6], axis=0 if attrs.get("transB") else 1)
    bias, scale, zero = [*inputs[6:], None, None, None][:3]
    bias = bias and dequantize(b, bias, b.mul(inputs[1], inputs[4]), axis=-1)
    y = _gemm(b, x, weights, bias, **attrs, beta=attrs.get("alpha", 1.0))
    return _quantized_like(b, y, inputs[0], scale, zero) if scale else y


@_op("MatMulIntegerToFloat")
def matmul_integer_to_float(
    b: Builder, x: Value, y: Value, x_scale: Value, y_scale: Value, *rest: Any
) -> Value:
    x_zero, y_zero, bias = [*rest, None, None, None][:3]
    product = b.cast(matmul_integer(b, x, y, x_zero, y_zero), x_scale.dtype)
    return _plus(b, product * (x_scale * y_scale), bias)


@_op("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(b: Builder, x: Value, y: Value, y_scale: Value, *rest: Any) -> Any:
    x, scale, zero = dynamic_quantize(b, x)
    return matmul_integer_to_float(b, x, y, scale, y_scale, zero, *rest)


@_op("MatMulNBits")
def matmul_n_bits(
    b: Builder, x: Value, packed: Value, scales: Value, *rest: Any, **attrs: Any
) -> Value:
    zeros, groups, bias = [*rest, None, None, None][:3]
    units, bits, block = attrs["N"], attrs.get("bits", 4), attrs["block_size"]
    _refuse(g_idx=groups, bits=bits not in (2, 4, 8))

    def unpacked(data: Value) -> Value:
        data = b.unsqueeze(b.cast(data, "int32"), [-1])
        digits = b.floor_mod(b.floor_div(data, [2**n for n in range(0, 8, bits)]), 2**bits)
        return b.reshape(b.cast(digits, x.dtype), [units, -1])

    scales = b.reshape(scales, [units, -1, 1])
    centre = b.const(2 ** (bits - 1), x.dtype)
    if zeros:
        zeros = unpacked(zeros) if zeros.dtype == "uint8" else b.reshape(zeros, [units, -1])
        centre = b.unsqueeze(b.slice_axis(zeros, 1, 0, b.dim(scales, 1)), [2])
    weights = (b.reshape(unpacked(packed), [units, -1, block]) - centre) * scales
    return b.dense(x, b.slice_axis(b.reshape(weights, [units, -1]), 1, 0, attrs["K"]), bias)
