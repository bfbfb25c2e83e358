"""ONNX's messages and element types, without the `onnx` package, which is slow to import."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from moco_nb.formats.protos import Schema

SCHEMA = Schema(Path(__file__).with_name("messages.binpb"))
NEWEST_OPSET = 29
ATTRIBUTE_TYPES: dict[str, list[int]] = json.loads(
    Path(__file__).with_name("attributes.json").read_bytes()
)
"""For each name that standard ops give an attribute, the AttributeProto types that it may have."""

_DTYPE_NAMES = (
    "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool", "float16",
    "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16", "float8_e4m3fn",
    "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "uint4", "int4", "float4_e2m1fn",
    "float8_e8m0fnu", "uint2", "int2", "float6_e2m3fn", "float6_e3m2fn",
)  # fmt: skip
DTYPES = dict(enumerate(_DTYPE_NAMES, 1))
DTYPE_CODES = {name: code for code, name in DTYPES.items()}

_TENSOR = {9: None}  # raw_data
_GRAPH: dict[int, Any] = {5: _TENSOR}  # initializer
_NODE = _GRAPH[1] = {5: {5: _TENSOR, 6: _GRAPH}}  # node.attribute.t and .g
WEIGHTS_ROUTE: dict[int, Any] = {7: _GRAPH, 25: {7: _NODE}}  # graph, functions.node
"""The field numbers that lead from a ModelProto to the bytes of its tensors."""
