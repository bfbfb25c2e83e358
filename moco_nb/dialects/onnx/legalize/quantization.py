"""QuantizeLinear and DequantizeLinear, around which onnxruntime fuses integer kernels."""

from __future__ import annotations

from moco_nb.canonical import ops
from moco_nb.dialects.onnx.legalize.site import Site, writes
from moco_nb.formats.onnx import DTYPE_CODES
from moco_nb.ir import Quantization, Value
from moco_nb.rewrite import Replacement

_FIRST_OPSETS = {"int8": 13, "uint8": 13, "int16": 21, "uint16": 21, "int4": 21, "uint4": 21}
_LAST_OPSET = 27
_SEEN_THROUGH = "Relu", "Clip", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "MaxPool", "Slice"


def _linear(t: Site, x: Value, dtype: str, quantization: Quantization) -> Replacement:
    scales, zero_points, axis = quantization
    op_type = f"{t.op.name}Linear"
    if axis is None or len(scales) == 1:
        return t.become(
            op_type, x, t.b.const(scales[0], "float32"), t.b.const(zero_points[0], dtype)
        )
    return t.become(
        op_type, x, t.b.const(scales, "float32"), t.b.const(zero_points, dtype), axis=axis
    )


def _is_native(t: Site, dtype: str) -> bool:
    if t.opset > _LAST_OPSET:
        t.match.note(
            "Quantisation is written as float arithmetic: onnxruntime has its kernels only up to "
            f"opset={_LAST_OPSET}."
        )
        return False
    return dtype in _FIRST_OPSETS and t.opset >= _FIRST_OPSETS[dtype]


def _follows_float_layer(t: Site, x: Value) -> bool:
    """onnxruntime would quantise such a layer's weights itself, unless an op stands between."""
    while node := t.match.producer(x):
        if node.op.name in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
            return not t.producer(node.inputs[1], "DequantizeLinear")
        if biased := node.op.name == "Add" and t.split_constant(node):
            x = biased[0]
        elif node.op.name in _SEEN_THROUGH:
            x = node.inputs[0]
        else:
            break
    return False


@writes(ops.Quantize)
def quantize(t: Site, x: Value, *, dtype: str, quantization: Quantization) -> Replacement:
    if not _is_native(t, dtype):
        return None
    if _follows_float_layer(t, x):
        x = t.emit("Sum", x.dtype, x.type.shape, x)
    return _linear(t, x, dtype, quantization)


@writes(ops.Dequantize)
def dequantize(t: Site, x: Value, *, quantization: Quantization | None) -> Replacement:
    if quantization is None:
        return t.become("Cast", x, to=DTYPE_CODES["float32"])
    is_bias = x.dtype == "int32" and not any(quantization.zero_points)
    is_native = _is_native(t, "int8" if is_bias else x.dtype)
    return _linear(t, x, x.dtype, quantization) if is_native else None
