"""Composite ops, from the onnx package's own definitions, and Attention, which Canonical has."""

from __future__ import annotations

import math
from typing import Any

from moco_nb.canonical import Builder, require
from moco_nb.canonical.lowerings.operands import diagonal_offsets
from moco_nb.dialects.onnx.dialect import onnx, schema_of
from moco_nb.dialects.onnx.lower.control import run_region
from moco_nb.dialects.onnx.lower.operands import optional
from moco_nb.dialects.onnx.reader import Reader
from moco_nb.errors import InvalidModel, Unsupported
from moco_nb.formats.onnx import DTYPE_CODES, NEWEST_OPSET
from moco_nb.formats.onnx.tensors import Tensors
from moco_nb.ir import Value, dims

_CONTEXT = {"op_name", "opset", "output_types", "regions"}
_PLAIN_ATTENTION = {"is_causal", "kv_num_heads", "q_num_heads", "scale", "softcap", *_CONTEXT}


@onnx.op(
    "AffineGrid", "BlackmanWindow", "CausalConvWithState", "CenterCropPad", "GeGLU",
    "GroupedMatMul", "HammingWindow", "HannWindow", "LinearAttention", "LogCumSumExp",
    "NegativeLogLikelihoodLoss", "Pack", "RotaryEmbedding", "SoftmaxCrossEntropyLoss", "SwiGLU",
    "Unpack",
)  # fmt: skip
def expand(b: Builder, *inputs: Value | None, **attrs: Any) -> list[Value]:
    """Inlines the op's function body, which is given every attribute that its schema has."""
    from onnx import FunctionProto, helper

    name, count = attrs["op_name"], len(attrs["output_types"])
    opset, reader = attrs.get("opset", NEWEST_OPSET), Reader(Tensors())
    require(schema := schema_of(name, attrs), f"opset {opset} has no {name}")
    given = {key: attrs[key] for key in schema.attributes if key in attrs}
    for key in attrs.keys() - given.keys() - _CONTEXT:
        if not onnx.is_harmless(name, key, attrs):
            raise Unsupported(f"opset {opset} gives it no attribute {key!r}")
    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    version = max((n for n in versions if n <= opset), default=min(versions))
    if schema.has_context_dependent_function:
        operands = [f"x{i}" if x else "" for i, x in enumerate(inputs)]
        node = helper.make_node(name, operands, [f"y{i}" for i in range(count)], **given)
        types = [_type_message(x) if x else b"" for x in inputs]
        try:
            body = schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), types
            )
        except Exception as error:  # the package has its own kinds
            raise InvalidModel(str(error)) from None
    else:
        body = schema.get_function_with_opset_version(version)
    function = FunctionProto.FromString(body)
    if not function.node:
        raise Unsupported("ONNX does not define it for these types and attributes")
    stated = {key: attr.default_value for key, attr in schema.attributes.items()}
    defaults = {key: reader.attribute(value) for key, value in stated.items() if value.type}
    graph = reader.body(function, list(map(bool, inputs)), count, defaults | given)
    return run_region(b, graph, list(filter(None, inputs)))


def _type_message(x: Value) -> bytes:
    from onnx import helper

    shape = dims.plain_shape(x.type.shape)
    return helper.make_tensor_type_proto(DTYPE_CODES[x.dtype], shape).SerializeToString()


@onnx.op("Attention")
def attention(b: Builder, query: Value, key: Value, value: Value, *rest: Any, **attrs: Any) -> Any:
    """Canonical's Attention. Sliding windows, padded caches and debug outputs are expanded."""
    mask, past_key, past_value, lengths = optional(b, rest, None, None, None, None)
    is_plain = attrs.keys() <= _PLAIN_ATTENTION and len(attrs["output_types"]) < 4 and not lengths
    if not (is_plain and isinstance(query.shape[-1], int) and query.dtype == value.dtype):
        return expand(b, query, key, value, *rest, **attrs)

    def with_heads(x: Value, attribute: str) -> Value:
        require((heads := attrs.get(attribute, 0)) > 0, "inputs of rank 3 need {}", attribute)
        return b.move_axis(b.reshape(x, [*b.dims(x)[:2], heads, b.dim(x, 2) // heads]), 2, 1)

    if is_packed := query.rank == 3:
        query = with_heads(query, "q_num_heads")
        key, value = (with_heads(x, "kv_num_heads") for x in (key, value))
    require(bool(past_key) == bool(past_value), "it has only one of past_key and past_value")
    if past_key and past_value:
        key, value = b.concat([past_key, key], 2), b.concat([past_value, value], 2)
    bias, zero = None, b.const(0, query.dtype)
    if mask:
        bias = b.where(mask, zero, -math.inf) if mask.dtype == "bool" else b.cast(mask, zero.dtype)
        if attrs.get("opset", 23) > 23 and bias.shape[-1] != key.shape[2]:
            missing = b.dim(key, 2) - b.dim(bias, -1)  # A short mask hides the keys after it.
            bias = b.pad(bias, [*[(0, 0)] * (bias.rank - 1), (0, missing)], -math.inf)
    is_causal = attrs.get("is_causal")
    if is_causal and (mask or past_key):
        offsets = diagonal_offsets(b, b.dim(query, 2), b.dim(key, 2))
        is_later = b.greater(offsets, b.dim(past_key, 2) if past_key else 0)
        bias, is_causal = b.where(is_later, -math.inf, bias or zero), False
    how = {"scale": attrs.get("scale"), "soft_cap": attrs.get("softcap", 0)}
    y = b.attention(query, key, value, bias, causal="top_left" if is_causal else "no", **how)
    if mask and bias:  # A query that sees no key gives zeros.
        y = b.where(b.equal(b.reduce_max(bias, [-1], True), -math.inf), 0, y)
    if is_packed:
        batch, heads, length, size = b.dims(y)
        y = b.reshape(b.move_axis(y, 1, 2), [batch, length, heads * size])
    return [y, key, value]
