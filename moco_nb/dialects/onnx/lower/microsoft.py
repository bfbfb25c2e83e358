"""The fused float ops that onnxruntime's optimisers leave in a model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from moco_nb.canonical import Builder
from moco_nb.canonical.attention import Causal
from moco_nb.canonical.lowerings.operands import Types
from moco_nb.canonical.registry import Ints
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.dialects.onnx.lower import microsoft_quantized  # noqa: F401
from moco_nb.dialects.onnx.lower.elementwise import named_activation, swish
from moco_nb.dialects.onnx.lower.library import expand
from moco_nb.dialects.onnx.lower.linear import gemm, scaled
from moco_nb.dialects.onnx.lower.reductions import layer_normalization, rms_normalization
from moco_nb.dialects.onnx.lower.windows import conv
from moco_nb.errors import Unsupported
from moco_nb.ir import Value, dims
from moco_nb.ir.lowering import forwards


def _refuse(**features: object) -> None:
    for name, is_used in features.items():
        if is_used:
            raise Unsupported(f"its {name} is not supported")


def _plus(x: Value, bias: Value | None) -> Value:
    return x + bias if bias else x


@onnx.op("com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def bias_gelu(b: Builder, x: Value, bias: Value | None = None, *, op_name: str) -> Value:
    return b.gelu(_plus(x, bias), approximate=op_name.endswith("FastGelu"))


@onnx.op("com.microsoft.QuickGelu")
def quick_gelu(b: Builder, x: Value, *, alpha: float = 1.702) -> Value:
    return swish(b, x, alpha=alpha)


def _activated(b: Builder, x: Value, name: str, parameters: list[float]) -> Any:
    if name == "Clip":
        low, high = parameters
        return b.clip(x, low, high)
    return named_activation(name, parameters[:1], parameters[1:])(b, x) if name else x


@onnx.op("com.microsoft.FusedConv")
@forwards(conv)
def fused_conv(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attrs: Any,
) -> Any:
    y = _plus(conv(b, x, weights, bias, **attrs), residual)
    return _activated(b, y, activation, list(activation_params))


@onnx.op("com.microsoft.FusedGemm")
@forwards(gemm)
def fused_gemm(
    b: Builder,
    x: Value,
    y: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    **attrs: Any,
) -> Any:
    parameters = [each for each in (activation_alpha, activation_beta) if each is not None]
    return _activated(b, gemm(b, x, y, c, **attrs), activation, parameters)


@onnx.op("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(
    b: Builder,
    x: Value,
    y: Value,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    transBatchA: bool = False,
    transBatchB: bool = False,
) -> Value:
    x = b.move_axis(x, 0, -2) if transBatchA else x
    y = b.move_axis(y, 0, -2) if transBatchB else y
    return scaled(b, b.matmul(x, y, transA, transB), alpha)


@onnx.op("com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization")
def skip_layer_normalization(
    b: Builder,
    x: Value,
    skip: Value,
    scale: Value,
    *rest: Value | None,
    op_name: str,
    epsilon: float = 1e-12,
) -> list[Value | None]:
    """The simplified form is RMSNorm, which has no offset before its bias."""
    is_simplified = "Simplified" in op_name
    offset, bias = [*[None] * is_simplified, *rest, None, None][:2]
    total = _plus(x + skip, bias)
    if is_simplified:
        return [rms_normalization(b, total, scale, epsilon=epsilon)[0], None, None, total]
    return [layer_normalization(b, total, scale, offset, epsilon=epsilon)[0], None, None, total]


@onnx.op("com.microsoft.EmbedLayerNormalization", harmless=["mask_index_type"])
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
    total = _plus(total, segments and segment_ids and b.gather(segments, segment_ids))
    lengths = b.fill([b.dim(ids, 0)], 0)
    if mask:
        lengths = b.reduce_sum(b.cast(b.equal(mask, 1), "int32"), [1])
    return [layer_normalization(b, total, scale, offset, epsilon=epsilon)[0], lengths, total]


def _attend(
    b: Builder,
    parts: Sequence[Value],
    mask: Value | None,
    bias: Value | None,
    *,
    num_heads: int = 0,
    scale: float = 0,
    mask_filter_value: float = -10000.0,
    unidirectional: bool = False,
    do_rotary: bool = False,
) -> Value:
    """The query, key and value are [batch, length, hidden], or [batch, heads, length, size]."""
    _refuse(do_rotary=do_rotary)

    def split(x: Value) -> Value:
        x = b.reshape(x, [*b.dims(x)[:2], num_heads, x.static_dim(2) // num_heads])
        return b.move_axis(x, 2, 1)

    query, key, value = (split(x) if x.rank == 3 else x for x in parts)
    if mask:
        is_lengths = mask.rank == 1 and dims.look_alike(mask.shape[0], query.shape[0])
        _refuse(mask_shape=mask.rank not in (2, 3) and not is_lengths)
        if is_lengths:  # The reshape stops the run if the mask is of a longer kind after all.
            seen = b.less(b.range(0, b.dim(key, 2)), b.reshape(mask, [b.dim(query, 0), 1]))
        else:
            seen = b.greater(mask, 0)
        penalty = b.cast(b.where(seen, 0.0, mask_filter_value), query.dtype)
        bias = _plus(b.unsqueeze(penalty, range(1, 5 - penalty.rank)), bias)
    is_self_attention = dims.look_alike(key.shape[2], query.shape[2])
    _refuse(causal_cross_attention=unidirectional and not is_self_attention)
    causal: Causal = "top_left" if unidirectional else "no"
    y = b.move_axis(b.attention(query, key, value, bias, scale=scale or None, causal=causal), 1, 2)
    return b.reshape(y, [*b.dims(y)[:2], num_heads * y.static_dim(3)])


# These two attributes count only with a past state or rotary embeddings, which are refused.
@onnx.op("com.microsoft.Attention", harmless=["past_present_share_buffer", "rotary_embedding_dim"])
@forwards(_attend)
def attention(
    b: Builder, x: Value, weights: Value, *rest: Any, qkv_hidden_sizes: Ints = (), **attrs: Any
) -> Value:
    bias, mask, past, score_bias = [*rest, None, None, None, None][:4]
    _refuse(past=past or len(rest) > 4)
    parts = b.split(_plus(b.matmul(x, weights), bias), 2, qkv_hidden_sizes or 3)
    return _attend(b, parts, mask, score_bias, **attrs)


@onnx.op("com.microsoft.MultiHeadAttention")
@forwards(_attend)
def multi_head_attention(b: Builder, *inputs: Any, **attrs: Any) -> Value:
    _refuse(past=len(inputs) > 6, packed_input=len(inputs) < 3 or not all(inputs[:3]))
    parts, (bias, mask, score_bias) = list(inputs[:3]), [*inputs, None, None, None][3:6]
    if bias:
        _refuse(bias_with_split_heads=parts[1].rank != 3)
        parts = list(map(b.add, parts, b.split(bias, 0, [x.static_dim(2) for x in parts])))
    return _attend(b, parts, mask, score_bias, **attrs)


@onnx.op("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    b: Builder,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    output_types: Types,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    interleaved: int = 0,
    scale: float = 1,
    is_packed_batching: bool = False,
) -> list[Value]:
    """Like the standard op, but positions may give only the first, and num_heads may be absent."""
    _refuse(scale=scale != 1, packed_batching=is_packed_batching)
    length = b.dim(x, -2)
    if positions.rank < 2:
        positions = positions + b.cast(b.range(0, length), positions.dtype)
    positions = b.broadcast_to(positions, [b.dim(x, 0), length])
    if x.rank == 3 and not num_heads:
        num_heads = x.static_dim(2) // (2 * cos.static_dim(1))
    attrs = {"rotary_embedding_dim": rotary_embedding_dim, "interleaved": interleaved}
    context = {"op_name": "RotaryEmbedding", "opset": 23, "output_types": output_types}
    return expand(b, x, cos, sin, positions, num_heads=num_heads, **attrs, **context)
