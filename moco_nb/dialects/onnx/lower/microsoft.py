"""The fused float ops that onnxruntime's optimisers leave in a model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from moco_nb.canonical import Builder, require
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.dialects.onnx.lower import microsoft_attention, microsoft_quantized  # noqa: F401
from moco_nb.dialects.onnx.lower.elementwise import named_activation, swish
from moco_nb.dialects.onnx.lower.linear import gemm, scaled
from moco_nb.dialects.onnx.lower.operands import plus
from moco_nb.dialects.onnx.lower.quantization import dequantize, first_inputs
from moco_nb.dialects.onnx.lower.reductions import layer_normalization, rms_normalization
from moco_nb.dialects.onnx.lower.windows import conv
from moco_nb.ir import Value
from moco_nb.ir.lowering import forwards


@onnx.op("com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def bias_gelu(b: Builder, x: Value, bias: Value | None = None, *, op_name: str) -> Value:
    return b.gelu(plus(x, bias), approximate=op_name.endswith("FastGelu"))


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
    y = plus(conv(b, x, weights, bias, **attrs), residual)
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
    total = plus(x + skip, bias)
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
    total = plus(total, segments and segment_ids and b.gather(segments, segment_ids))
    lengths = b.fill([b.dim(ids, 0)], 0)
    if mask:
        lengths = b.reduce_sum(b.cast(b.equal(mask, 1), "int32"), [1])
    return [layer_normalization(b, total, scale, offset, epsilon=epsilon)[0], lengths, total]


@onnx.op("com.microsoft.QEmbedLayerNormalization", harmless=["mask_index_type"])
@forwards(embed_layer_normalization)
def quantized_embedding(b: Builder, ids: Value, *rest: Any, **attrs: Any) -> list[Value]:
    """The five tables and weights come first, then the mask, their scales and their zero points."""
    segment_ids, *given = first_inputs(rest, 17)
    require(all(given[i] for i in (0, 1, 3, 4, 6, 7, 9, 10)), "it lacks a table or a scale")
    stored = zip(given[:5], given[6:11], given[11:])
    words, positions, segments, scale, offset = (x and dequantize(b, x, *q) for x, *q in stored)
    operands = ids, segment_ids, words, positions, segments, scale, offset, given[5]
    return embed_layer_normalization(b, *operands, **attrs)
