"""The version that each operator declares, by which an older runtime knows to refuse it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TypeAlias

from moco_nb.ir import Node, Value

_INT8_INT16 = {"int8": 2, "int16": 3}
_BY_DTYPES: dict[str, dict[str, int]] = {
    "ABS": {"int8": 2, "uint8": 2, "int16": 3, "int32": 5},
    "ADD": {"int8": 2, "int64": 4, "float16": 6},
    "ARG_MAX ARG_MIN": {"int8": 2, "bool": 3},
    "AVERAGE_POOL_2D MAX_POOL_2D BATCH_MATMUL LOGISTIC TANH SOFTMAX MEAN MIRROR_PAD REDUCE_MAX "
    "REDUCE_MIN RELU6 RSQRT LESS GREATER_EQUAL TOPK_V2": _INT8_INT16,
    "BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND MAXIMUM MINIMUM RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR": {
        "int8": 2,
        "int16": 4,
    },
    "BROADCAST_TO": {"*": 2, "int8": 3, "int16": 3},
    "CONCATENATION PACK": {**_INT8_INT16, "uint32": 4},
    "CONV_2D": {"float32 int8": 2, "int8 int8": 3, "int16": 4, "* int4": 7},
    "DEPTH_TO_SPACE SPACE_TO_DEPTH SPLIT_V SUM LOG_SOFTMAX GREATER LESS_EQUAL "
    "SQUARED_DIFFERENCE L2_NORMALIZATION": {"int8": 2},
    "DEPTHWISE_CONV_2D": {"int8 int8": 3, "float32 int8": 4, "int16": 5, "* int4": 7},
    "DEQUANTIZE": {"int8": 2, "int16": 3, "float16": 3, "int4": 6, "int2": 7, "uint4": 8},
    "DYNAMIC_UPDATE_SLICE": {"float16": 3, "int16": 4},
    "EMBEDDING_LOOKUP": {"* int4": 4, "* int2": 5},
    "EQUAL": {"int8": 2, "string": 3, "int16": 5},
    "EXP LOG REDUCE_PROD SQRT FLOOR_MOD": {"int8": 2, "int16": 2},
    "FILL": {"* bool": 2, "* string": 2, "* int8": 3, "* int16": 3},
    "FLOOR_DIV": {"float32": 2, "int8": 3, "int16": 3},
    "FULLY_CONNECTED": {"float32 int8": 3, "int8 int8": 4, "int16": 7}
    | {"* int4": 10, "int16 int4": 13, "* int2": 14},
    "GATHER": {"int8": 2, "bool": 3, "int16": 4, "int4": 7},
    "GATHER_ND": {"string": 2, "int16": 3, "bool": 5},
    "GELU": {"int8": 2, "uint8": 2},
    "LEAKY_RELU": {"int16": 2},
    "MUL": {"int8": 2, "int16": 4, "int64": 5, "complex64": 6, "uint32": 7, "float16": 8},
    "NOT_EQUAL": {"int8": 2, "string": 3, "int16": 4},
    "PAD PADV2": {**_INT8_INT16, "bool": 5},
    "RANGE": {"int64": 2},
    "RELU": {**_INT8_INT16, "uint8": 2},
    "REVERSE_V2": {"bool": 2, "int8": 3},
    "SIGN": {"int32": 2},
    "SLICE": {"int8": 2, "string": 3, "int16": 4, "uint32": 6},
    "SPLIT": {"* int8": 2, "* int32": 3, "* int16": 4},
    "SQUEEZE": {"string": 2},
    "STRIDED_SLICE": {"int8": 2, "bool": 3, "string": 5},
    "SUB": {"int8": 2, "int64": 4},
    "TILE": {"string": 2, "int8": 3},
    "TRANSPOSE": {"int8": 2, "bool": 3, "int16": 5},
    "TRANSPOSE_CONV": {"* int8": 2},
    "UNPACK": {"int8": 2, "uint8": 2, "bool": 3, "int16": 4},
}
"""The versions that the dtypes of an operator's first one or two inputs need. "*" is any dtype."""
_CAST = {"uint32": 2, "int8": 3, "uint16": 4, "float16": 5, "float64": 5, "int4": 6, "bfloat16": 7}
"""The versions that the dtype of a CAST's input or output needs."""

Feature: TypeAlias = "Callable[[Node], object]"


def operator_version(node: Node) -> int:
    """The newest version that any feature of the node needs."""
    if node.op.name == "CAST":
        return max(_CAST.get(value.dtype, 1) for value in (node.inputs[0], node.output))
    version, features = _versions_for(node.op.name, *_dtypes(node))
    return max([version, *[needed for is_used, needed in features if is_used(node)]])


@cache
def _versions_for(operator: str, first: str, second: str) -> tuple[int, list[tuple[Feature, int]]]:
    """The version that these dtypes need, and the features that would need a later one."""
    row = next((row for names, row in _BY_DTYPES.items() if operator in names.split()), {})
    version = max(row.get(key, 1) for key in ("*", first, f"* {second}", f"{first} {second}"))
    features = ((is_used, since.get(operator, 1)) for is_used, since in _BY_FEATURE.items())
    return version, [(is_used, needed) for is_used, needed in features if needed > version]


def _dtypes(node: Node) -> tuple[str, str]:
    first, second = (*node.inputs, None, None)[:2]
    return str(first and first.type.dtype), str(second and second.type.dtype)


def _rank(node: Node) -> int:
    return len(node.inputs[0].type.shape or ())


def _sets(option: str, default: object = 0) -> Feature:
    return lambda node: node.attrs.get(option, default) != default


def _is_per_channel(value: Value) -> bool:
    return value.type.quantization is not None and value.type.quantization.axis is not None


def _is_hybrid(node: Node) -> bool:
    return _dtypes(node) == ("float32", "int8")


def _is_hybrid_per_channel(node: Node) -> bool:
    return _is_hybrid(node) and _is_per_channel(node.inputs[1])


def _is_grouped(node: Node) -> bool:
    channels, per_group = (value.shape[-1] for value in node.inputs[:2])
    return isinstance(channels, int) and channels != per_group


def _has_int16_bias_type(node: Node) -> bool:
    bias_type = node.attrs.get("quantized_bias_type", "float32")
    return bias_type != "float32" and any(x and x.dtype == "int16" for x in node.inputs)


def _broadcasts_5d(node: Node) -> bool:
    x, y = (value.type.shape or () for value in node.inputs)
    return x != y and max(len(x), len(y)) > 4


def _has_any_int16_scale(node: Node) -> bool:
    return _dtypes(node)[0] == "int16" and not node.attrs.get("pot_scale_int16", True)


def _scales_up(node: Node) -> bool:
    x, y, out = (value.type.quantization for value in (*node.inputs, node.output))
    return bool(x and y and out and x.scale * y.scale >= out.scale)


_BY_FEATURE: dict[Feature, dict[str, int]] = {
    _sets("align_corners"): {"RESIZE_NEAREST_NEIGHBOR": 3},
    _sets("half_pixel_centers"): {"RESIZE_BILINEAR": 3, "RESIZE_NEAREST_NEIGHBOR": 3},
    _sets("asymmetric_quantize_inputs"): {"BATCH_MATMUL": 4},
    _sets("batch_dims"): {"GATHER": 5},
    _sets("dilation_h_factor", 1): {"DEPTHWISE_CONV_2D": 2},
    _sets("dilation_w_factor", 1): {"DEPTHWISE_CONV_2D": 2},
    _sets("fused_activation_function", "NONE"): {"TRANSPOSE_CONV": 4},
    _sets("keep_num_dims"): {"FULLY_CONNECTED": 5},
    _broadcasts_5d: {"DIV": 2, "MAXIMUM": 3, "MINIMUM": 3, "SUB": 3},
    _has_any_int16_scale: {"ADD": 3, "SUB": 5},
    _has_int16_bias_type: {"CONV_2D": 8, "FULLY_CONNECTED": 11, "TRANSPOSE_CONV": 5},
    _is_grouped: {"CONV_2D": 6},
    _scales_up: {"MUL": 3},
    lambda n: _rank(n) != 4: {"BATCH_TO_SPACE_ND": 3, "SPACE_TO_BATCH_ND": 3},
    lambda n: _rank(n) > 4: {"PAD": 4, "PADV2": 4, "SLICE": 5, "STRIDED_SLICE": 4, "TRANSPOSE": 4},
    lambda n: _rank(n) > 5: {"TRANSPOSE": 6},
    lambda n: len(n.inputs) == 2: {"FULLY_CONNECTED": 6},
    lambda n: any(n.inputs[3:]): {"TRANSPOSE_CONV": 3},
    lambda n: _dtypes(n)[0] != "bool": {"WHERE": 2},
    lambda n: n.output.dtype == "int16": {"QUANTIZE": 2},
    lambda n: _is_per_channel(n.output): {"QUANTIZE": 3},
    lambda n: _is_per_channel(n.inputs[-1]): {"DEQUANTIZE": 5, "EMBEDDING_LOOKUP": 4},
    lambda n: _is_hybrid(n) and n.attrs.get("asymmetric_quantize_inputs"): {"FULLY_CONNECTED": 9},
    _is_hybrid_per_channel: {"CONV_2D": 5, "DEPTHWISE_CONV_2D": 6, "FULLY_CONNECTED": 12},
}
"""For each thing that a node may use, the version in which each operator gained it."""
