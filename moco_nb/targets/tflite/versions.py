"""The version that each operator declares, by which an older runtime knows to refuse it."""

from __future__ import annotations

from collections.abc import Callable

from moco_nb.ir import Node, Value

_INT8 = {"int8": 2}
_INT8_INT16 = {"int8": 2, "int16": 3}
_BY_DTYPE: dict[str, dict[str, int]] = {
    name: versions
    for names, versions in {
        "ABS": {"int8": 2, "uint8": 2, "int16": 3, "int32": 5},
        "ADD": {"int8": 2, "int64": 4, "float16": 6},
        "ARG_MAX ARG_MIN GATHER STRIDED_SLICE TRANSPOSE": {"int8": 2, "bool": 3},
        "AVERAGE_POOL_2D MAX_POOL_2D BATCH_MATMUL LOGISTIC TANH SOFTMAX MEAN MIRROR_PAD REDUCE_MAX "
        "REDUCE_MIN RELU6 RSQRT LESS GREATER_EQUAL TOPK_V2": _INT8_INT16,
        "BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND MAXIMUM MINIMUM RESIZE_BILINEAR "
        "RESIZE_NEAREST_NEIGHBOR": {"int8": 2, "int16": 4},
        "BROADCAST_TO": {"int8": 3, "int16": 3},
        "CONCATENATION PACK": {**_INT8_INT16, "uint32": 4},
        "DEPTH_TO_SPACE SPACE_TO_DEPTH SPLIT_V SUM LOG_SOFTMAX GREATER LESS_EQUAL "
        "SQUARED_DIFFERENCE L2_NORMALIZATION": _INT8,
        "DEQUANTIZE": {"int8": 2, "int16": 3, "float16": 3, "int4": 6, "int2": 7, "uint4": 8},
        "DYNAMIC_UPDATE_SLICE": {"float16": 3, "int16": 4},
        "EQUAL": {"int8": 2, "string": 3, "int16": 5},
        "EXP LOG REDUCE_PROD SQRT FLOOR_MOD": {"int8": 2, "int16": 2},
        "FLOOR_DIV": {"float32": 2, "int8": 3, "int16": 3},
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
        "SQUEEZE": {"string": 2},
        "SUB": {"int8": 2, "int64": 4},
        "TILE": {"string": 2, "int8": 3},
        "UNPACK": {"int8": 2, "uint8": 2, "bool": 3, "int16": 4},
    }.items()
    for name in names.split()
}
"""For each operator, the version that the dtype of its first input needs."""
_CAST = {"uint32": 2, "int8": 3, "uint16": 4, "float16": 5, "float64": 5, "int4": 6, "bfloat16": 7}


def operator_version(node: Node) -> int:
    """The newest version that any feature of the node needs."""
    name, version = node.op.name, 1
    if name in _BY_DTYPE:
        version = _BY_DTYPE[name].get(_dtype(node, 0), 1)
    if name in _BY_FEATURE:
        needed = [version for version, is_used in _BY_FEATURE[name](node).items() if is_used]
        version = max([version, *needed])
    return version


def _dtype(node: Node, index: int) -> str:
    return node.inputs[index].type.dtype or ""


def _dtypes(node: Node) -> tuple[str, str]:
    return _dtype(node, 0), _dtype(node, 1)


def _rank(node: Node) -> int:
    return len(node.inputs[0].type.shape or ())


def _is_per_channel(value: Value) -> bool:
    return value.type.quantization is not None and value.type.quantization.axis is not None


def _has_bias_type(node: Node) -> bool:
    return bool(node.attrs.get("quantized_bias_type", "float32") != "float32")


def _broadcasts_5d(node: Node) -> bool:
    x, y = (value.type.shape or () for value in node.inputs)
    return x != y and max(len(x), len(y)) > 4


def _has_any_int16_scale(node: Node) -> bool:
    return _dtype(node, 0) == "int16" and not node.attrs.get("pot_scale_int16", True)


def _scales_up(node: Node) -> bool:
    x, y, out = (value.type.quantization for value in (*node.inputs, node.output))
    return bool(x and y and out and x.scale * y.scale >= out.scale)


def _conv(node: Node) -> dict[int, bool]:
    (x, weights), dtypes = node.inputs[:2], _dtypes(node)
    return {
        2: dtypes == ("float32", "int8"),
        3: dtypes == ("int8", "int8"),
        4: dtypes[0] == "int16",
        5: dtypes == ("float32", "int8") and _is_per_channel(weights),
        6: isinstance(x.shape[-1], int) and x.shape[-1] != weights.shape[-1],
        7: dtypes[1] == "int4",
        8: dtypes[0] == "int16" and _has_bias_type(node),
    }


def _depthwise(node: Node) -> dict[int, bool]:
    dtypes = _dtypes(node)
    return {
        2: any(node.attrs.get(f"dilation_{axis}_factor", 1) != 1 for axis in "hw"),
        3: dtypes == ("int8", "int8"),
        4: dtypes == ("float32", "int8"),
        5: dtypes[0] == "int16",
        6: dtypes == ("float32", "int8") and _is_per_channel(node.inputs[1]),
        7: dtypes[1] == "int4",
    }


def _fully_connected(node: Node) -> dict[int, bool]:
    dtypes = _dtypes(node)
    is_hybrid = dtypes == ("float32", "int8")
    return {
        3: is_hybrid,
        4: dtypes == ("int8", "int8"),
        5: node.attrs.get("keep_num_dims", False),
        6: len(node.inputs) == 2,
        7: dtypes[0] == "int16",
        9: is_hybrid and node.attrs.get("asymmetric_quantize_inputs", False),
        10: dtypes[1] == "int4",
        11: dtypes[0] == "int16" and _has_bias_type(node),
        12: is_hybrid and _is_per_channel(node.inputs[1]),
        13: dtypes == ("int16", "int4"),
        14: dtypes[1] == "int2",
    }


def _transpose_conv(node: Node) -> dict[int, bool]:
    return {
        2: _dtype(node, 1) == "int8",
        3: any(node.inputs[3:]),
        4: node.attrs.get("fused_activation_function", "NONE") != "NONE",
        5: _dtype(node, 2) == "int16" and _has_bias_type(node),
    }


def _resize(node: Node) -> dict[int, bool]:
    is_newer = node.op.name == "RESIZE_NEAREST_NEIGHBOR" and node.attrs.get("align_corners", False)
    return {3: is_newer or node.attrs.get("half_pixel_centers", False)}


_BY_FEATURE: dict[str, Callable[[Node], dict[int, bool]]] = {
    "ADD": lambda n: {3: _has_any_int16_scale(n)},
    "BATCH_MATMUL": lambda n: {4: n.attrs.get("asymmetric_quantize_inputs", False)},
    "BATCH_TO_SPACE_ND": lambda n: {3: _rank(n) != 4},
    "BROADCAST_TO": lambda n: {2: True},
    "CAST": lambda n: {_CAST.get(v.dtype, 1): True for v in (n.inputs[0], n.output)},
    "CONV_2D": _conv,
    "DEPTHWISE_CONV_2D": _depthwise,
    "DEQUANTIZE": lambda n: {5: _is_per_channel(n.inputs[0])},
    "DIV": lambda n: {2: _broadcasts_5d(n)},
    "EMBEDDING_LOOKUP": lambda n: {
        4: _dtype(n, 1) == "int4" or _is_per_channel(n.inputs[1]),
        5: _dtype(n, 1) == "int2",
    },
    "FILL": lambda n: {2: _dtype(n, 1) in ("bool", "string"), 3: _dtype(n, 1) in _INT8_INT16},
    "FULLY_CONNECTED": _fully_connected,
    "GATHER": lambda n: {
        4: _dtype(n, 0) == "int16",
        5: n.attrs.get("batch_dims", 0) != 0,
        7: _dtype(n, 0) == "int4",
    },
    "MAXIMUM": lambda n: {3: _broadcasts_5d(n)},
    "MINIMUM": lambda n: {3: _broadcasts_5d(n)},
    "MUL": lambda n: {3: _scales_up(n)},
    "PAD": lambda n: {4: _rank(n) > 4},
    "PADV2": lambda n: {4: _rank(n) > 4},
    "QUANTIZE": lambda n: {2: n.output.dtype == "int16", 3: _is_per_channel(n.output)},
    "RESIZE_BILINEAR": _resize,
    "RESIZE_NEAREST_NEIGHBOR": _resize,
    "SLICE": lambda n: {5: _rank(n) > 4},
    "SPACE_TO_BATCH_ND": lambda n: {3: _rank(n) != 4},
    "SPLIT": lambda n: {{"int8": 2, "int32": 3, "int16": 4}.get(_dtype(n, 1), 1): True},
    "STRIDED_SLICE": lambda n: {4: _rank(n) > 4, 5: _dtype(n, 0) == "string"},
    "SUB": lambda n: {3: _broadcasts_5d(n), 5: _has_any_int16_scale(n)},
    "TRANSPOSE": lambda n: {4: _rank(n) > 4, 5: _dtype(n, 0) == "int16", 6: _rank(n) > 5},
    "TRANSPOSE_CONV": _transpose_conv,
    "WHERE": lambda n: {2: _dtype(n, 0) != "bool"},
}
"""For each operator and each of its versions, whether a node uses what that version added."""
