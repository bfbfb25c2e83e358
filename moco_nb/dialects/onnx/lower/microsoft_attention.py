"""onnxruntime's attention ops, with their caches of earlier keys and values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from moco_nb.canonical import Builder, require
from moco_nb.canonical.attention import Causal
from moco_nb.canonical.registry import Ints
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.dialects.onnx.lower.library import expand
from moco_nb.dialects.onnx.lower.microsoft_quantized import matmul_integer_to_float
from moco_nb.dialects.onnx.lower.operands import plus, refuse
from moco_nb.dialects.onnx.lower.quantization import first_inputs
from moco_nb.ir import Value, dims
from moco_nb.ir.lowering import forwards
from moco_nb.ir.types import UNKNOWN


def _in_heads(b: Builder, x: Value, heads: int) -> Value:
    """From [batch, length, hidden] to [batch, heads, length, size]."""
    require(heads > 0, "it has no heads")
    return b.move_axis(b.reshape(x, [*b.dims(x)[:2], heads, x.static_dim(2) // heads]), 2, 1)


def _joined_heads(b: Builder, y: Value) -> Value:
    y = b.move_axis(y, 1, 2)
    return b.reshape(y, [*b.dims(y)[:2], y.static_dim(2) * y.static_dim(3)])


def _attend(
    b: Builder,
    parts: Sequence[Value],
    mask: Value | None,
    bias: Value | None,
    past: Sequence[Value],
    *,
    num_heads: int = 0,
    scale: float = 0,
    mask_filter_value: float = -10000.0,
    unidirectional: bool = False,
    do_rotary: bool = False,
) -> list[Value]:
    """Gives the result, and the keys and values with those of `past` before them.

    The query, key and value are [batch, length, hidden], or [batch, heads, length, size].
    """
    refuse(do_rotary=do_rotary)
    query, key, value = (_in_heads(b, x, num_heads) if x.rank == 3 else x for x in parts)
    is_self_attention = dims.look_alike(key.shape[2], query.shape[2])
    refuse(causal_cross_attention=unidirectional and not is_self_attention)
    if past:
        key, value = (b.concat(pair, 2) for pair in zip(past, (key, value)))
    if mask:
        is_lengths = mask.rank == 1 and dims.look_alike(mask.shape[0], query.shape[0])
        refuse(mask_shape=mask.rank not in (2, 3) and not is_lengths)
        if is_lengths:  # The reshape stops the run if the mask is of a longer kind after all.
            seen = b.less(b.range(0, b.dim(key, 2)), b.reshape(mask, [b.dim(query, 0), 1]))
        else:
            seen = b.greater(mask, 0)
        penalty = b.cast(b.where(seen, 0.0, mask_filter_value), query.dtype)
        bias = plus(b.unsqueeze(penalty, range(1, 5 - penalty.rank)), bias)
    causal: Causal = "no" if not unidirectional else "bottom_right" if past else "top_left"
    y = b.attention(query, key, value, bias, scale=scale or None, causal=causal)
    return [_joined_heads(b, y), key, value]


@forwards(_attend)
def _attend_packed(
    b: Builder,
    packed: Value,
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    *,
    qkv_hidden_sizes: Ints = (),
    past_present_share_buffer: bool = False,
    **attrs: Any,
) -> list[Value]:
    """The query, key and value are one tensor, and so is the cache of keys and values."""
    refuse(shared_buffer=past and past_present_share_buffer)
    parts = b.split(packed, 2, qkv_hidden_sizes or 3)
    earlier = b.unstack(past, 0, 2) if past else ()
    y, key, value = _attend(b, parts, mask, bias, earlier, **attrs)
    return [y, b.stack([key, value], 0)] if key.shape[3] == value.shape[3] else [y]


# The attribute counts only with rotary embeddings, which are refused.
@onnx.op("com.microsoft.Attention", harmless=["rotary_embedding_dim"])
@forwards(_attend_packed)
def attention(b: Builder, x: Value, weights: Value, *rest: Any, **attrs: Any) -> list[Value]:
    bias, mask, past, score_bias = first_inputs(rest, 4)
    return _attend_packed(b, plus(b.matmul(x, weights), bias), mask, past, score_bias, **attrs)


@onnx.op("com.microsoft.QAttention")
@forwards(_attend_packed)
def quantized_attention(b: Builder, x: Value, weights: Value, *rest: Any, **attrs: Any) -> Any:
    bias, x_scale, scale, mask, x_zero, zero, past = first_inputs(rest, 7)
    require(x_scale and scale, "it lacks its scales")
    packed = matmul_integer_to_float(b, x, weights, x_scale, scale, x_zero, zero, bias)
    return _attend_packed(b, packed, mask, past, None, **attrs)


@onnx.op("com.microsoft.MultiHeadAttention")
@forwards(_attend)
def multi_head_attention(b: Builder, *inputs: Any, **attrs: Any) -> list[Value]:
    refuse(shared_buffer=len(inputs) > 8, packed_input=len(inputs) < 3 or not all(inputs[:3]))
    parts, (bias, mask, score_bias, *past) = list(inputs[:3]), first_inputs(inputs[3:], 5)
    require(all(past) or not any(past), "it has only one of past_key and past_value")
    if bias:  # Keys and values that come in heads have had their bias already.
        ends = list(accumulate(x.static_dim(2) for x in parts if x.rank == 3))
        pieces = [b.slice_axis(bias, 0, *pair) for pair in pairwise([0, *ends])]
        parts[: len(ends)] = map(b.add, parts, pieces)
    return _attend(b, parts, mask, score_bias, past if all(past) else (), **attrs)


@onnx.op("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    b: Builder,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    interleaved: int = 0,
    scale: float = 1,
    is_packed_batching: bool = False,
) -> list[Value]:
    """Like the standard op, but positions may give only the first, and num_heads may be absent."""
    refuse(scale=scale != 1, packed_batching=is_packed_batching)
    length = b.dim(x, -2)
    if positions.rank < 2:
        positions = positions + b.cast(b.range(0, length), positions.dtype)
    positions = b.broadcast_to(positions, [b.dim(x, 0), length])
    if x.rank == 3 and not num_heads:
        num_heads = x.static_dim(2) // (2 * cos.static_dim(1))
    attrs = {"rotary_embedding_dim": rotary_embedding_dim, "interleaved": interleaved}
    context = {"op_name": "RotaryEmbedding", "opset": 23, "output_types": (UNKNOWN,)}
    return expand(b, x, cos, sin, positions, num_heads=num_heads, **attrs, **context)


def _cache_after(b: Builder, past: Value | None, new: Value, start: Value, room: Value) -> Value:
    """For each item of the batch, `start` rows of the past, then the new rows, then zeros."""
    count, earlier = b.dim(new, 2), b.dim(past, 2) if past else 0
    rows = b.pad(b.concat([past, new], 2) if past else new, [(0, 0), (0, 0), (0, 1), (0, 0)])
    places = b.range(0, b.size(room))
    later = b.minimum(places - start, count) + earlier
    return b.gather(rows, b.where(b.less(places, start), places, later), 2, 1)


_OF_REFUSED_PARTS = """qk_output qk_norm_epsilon q_norm_epsilon k_norm_epsilon kv_cache_bit_width
    k_quant_type v_quant_type"""
"""These attributes count only with inputs or outputs that are refused."""


@onnx.op("com.microsoft.GroupQueryAttention", harmless=_OF_REFUSED_PARTS.split())
def group_query_attention(
    b: Builder,
    query: Value,
    *rest: Any,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    sliding_window_cache: int = 0,
) -> list[Value]:
    """Each item of the batch has a length of its own. A first prompt is padded at its end."""
    refuse(quantized_cache_or_norms=len(rest) > 11, attention_that_is_not_causal=not causal)
    refuse(sliding_window_cache=sliding_window_cache)
    key, value, past_key, past_value, last, total = first_inputs(rest, 6)
    cos, sin, positions, bias, sinks = first_inputs(rest[6:], 5)
    require(last and total, "it lacks its sequence lengths")
    if key and value:
        query = _in_heads(b, query, num_heads)
        key, value = (_in_heads(b, x, kv_num_heads) for x in (key, value))
    else:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        query, key, value = b.split(_in_heads(b, query, sum(counts)), 1, counts)
    batch, _, count, _ = b.dims(query)
    last, total = b.reshape(b.cast(last, "int32"), [batch, 1]), b.scalar(b.cast(total, "int32"))
    start = b.where(b.equal(total, count), 0, last + 1 - count)
    places = start + b.range(0, count)
    if do_rotary:
        require(cos and sin, "it lacks its tables of cosines and sines")
        how = {"rotary_embedding_dim": 2 * cos.static_dim(1), "interleaved": rotary_interleaved}
        turns = positions or b.cast(places, "int64")
        query, key = (rotary_embedding(b, x, turns, cos, sin, **how)[0] for x in (query, key))
    room = b.maximum(total, b.dim(past_key, 2)) if past_key else total
    key, value = (_cache_after(b, *x, start, room) for x in ((past_key, key), (past_value, value)))

    behind = b.unsqueeze(b.minimum(places, last), [1, 3]) - b.range(0, b.dim(key, 2))
    is_seen = b.greater_equal(behind, 0)
    if local_window_size >= 0:
        is_seen = b.logical_and(is_seen, b.less(behind, local_window_size))
    if bias:
        bias = b.pad(bias, [(0, 0)] * 3 + [(0, b.dim(key, 2) - b.dim(bias, 3))])
    mask = b.where(is_seen, bias or b.const(0, query.dtype), -math.inf)
    operands = [key, value, mask]
    if sinks or smooth_softmax == 1:
        operands = _with_sinks(b, key, value, mask, sinks or b.const([0], query.dtype))
    y = b.attention(query, *operands, scale=scale or None, soft_cap=softcap)
    return [_joined_heads(b, y), key, value]


def _with_sinks(b: Builder, key: Value, value: Value, mask: Value, sinks: Value) -> list[Value]:
    """Adds a key and a value of zeros, whose score is each head's sink (Xiao et al. 2023)."""
    key, value = (b.pad(x, [(0, 0), (0, 0), (0, 1), (0, 0)]) for x in (key, value))
    is_sink = b.equal(b.range(0, b.dim(key, 2)), b.dim(mask, 3))
    mask = b.where(is_sink, b.along(sinks, 1, 4), b.pad(mask, [(0, 0)] * 3 + [(0, 1)]))
    return [key, value, mask]
