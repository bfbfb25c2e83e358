"""Ops that turn real numbers into integers with a scale, and back."""

from __future__ import annotations

from moco_nb.canonical import Builder
from moco_nb.canonical.lowerings.operands import Types
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.dialects.tfl.lower.elementwise import declared_dtype
from moco_nb.errors import Unsupported
from moco_nb.ir import Value
from moco_nb.ir.dtypes import INTEGERS, SUB_BYTE


@tfl.op("DEQUANTIZE")
def dequantize(b: Builder, x: Value) -> Value:
    if x.dtype in INTEGERS and x.type.quantization is None:
        raise Unsupported("its input has no scale")
    return b.dequantize(x) if x.dtype == "float16" or x.dtype in INTEGERS else b.cast(x, "float32")


@tfl.op("QUANTIZE")
def quantize(b: Builder, x: Value, *, output_types: Types) -> Value:
    dtype, quantization = declared_dtype(output_types), output_types[0].quantization
    if quantization is None:
        raise Unsupported("its output has no scale")
    return b.quantize(x if x.dtype == "float32" else dequantize(b, x), dtype, quantization)


@tfl.op("EMBEDDING_LOOKUP")
def embedding_lookup(b: Builder, rows: Value, table: Value, *, output_types: Types) -> Value:
    quantization = table.type.quantization
    if quantization is None or output_types[0].dtype == table.dtype:
        return b.gather(table, rows)
    if table.dtype in SUB_BYTE or quantization.block_size:
        return b.cast(b.gather(b.dequantize(table), rows), output_types[0].dtype or "float32")
    # The kernel reads a signed, symmetric table, whatever its type says.
    quantization = quantization.replace(zero_points=0)
    table = b.bitcast(table, "int8")
    if quantization.axis is None:
        return b.dequantize(b.gather(table, rows), quantization)
    return b.gather(b.dequantize(table, quantization), rows)
