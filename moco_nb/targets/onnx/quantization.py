"""QuantizeLinear and DequantizeLinear, around which onnxruntime fuses integer kernels."""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import ops
from moco_nb.formats.onnx import DTYPE_CODES
from moco_nb.ir import Constant, Node, Quantization, Value
from moco_nb.ir.dtypes import value_range
from moco_nb.rewrite import Replacement
from moco_nb.targets.onnx.site import Site, writes
from moco_nb.targets.saturation import MOST_BYTE_PRODUCTS

_FIRST_OPSETS = {"int8": 13, "uint8": 13, "int16": 21, "uint16": 21, "int4": 21, "uint4": 21}
_LAST_OPSET = 27
_SEEN_THROUGH = "Relu", "Clip", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "MaxPool", "Slice"


def _linear(t: Site, x: Value, dtype: str, quantization: Quantization) -> Replacement:
    scales, zero_points, axis = quantization.scales, quantization.zero_points, quantization.axis
    if axis is None or len(scales) == 1:
        scale, zero, attrs = t.b.const(scales[0], "float32"), t.b.const(zero_points[0], dtype), {}
    else:
        scale, zero = t.b.const(scales, "float32"), t.b.const(zero_points, dtype)
        attrs = {"axis": axis}
    if x.const and dtype == "int8":
        x, zero = _unshared(x), _unshared(zero)
    return t.become(f"{t.op.name}Linear", x, scale, zero, **attrs)


def _unshared(value: Value) -> Value:
    """The constant as a recipe, which the exporter never merges with an equal one.

    With session.x64quantprecision=1, onnxruntime makes a uint8 copy of each layer's weights and
    zero points, named after the original, and refuses the file if a name comes up twice.
    """
    const = value.const
    assert const
    own = Constant(const.dtype, const.shape, const.numpy, const.steps + 1)
    unshared = Value.constant(own, value.name, value.type.quantization)
    unshared.origin = value.origin
    return unshared


def _is_native(t: Site, dtype: str) -> bool:
    if t.opset > _LAST_OPSET:
        t.match.note(
            "Quantisation is written as float arithmetic: onnxruntime has its kernels only up to "
            f"opset={_LAST_OPSET}."
        )
        return False
    return dtype in _FIRST_OPSETS and t.opset >= _FIRST_OPSETS[dtype]


def _follows_float_layer(t: Site, x: Value) -> bool:
    """Whether `x` comes from a layer whose float constants onnxruntime would spoil.

    Before a QuantizeLinear it rounds float weights to int8 and a float bias to int32, whether the
    bias fits or not, unless an op stands between.
    """
    biases: list[Value] = []
    while node := t.match.producer(x):
        if node.op.name in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
            data, weights = (_grid_source(t, value) for value in node.inputs[:2])
            if not weights:
                return True
            biases += filter(lambda bias: bias.const, node.inputs[2:])
            return data is not None and not all(_fits_int32(b, data, weights) for b in biases)
        if biased := node.op.name == "Add" and t.split_constant(node):
            x, biases = biased[0], [biased[1]]
        elif node.op.name in _SEEN_THROUGH:
            x = node.inputs[0]
        else:
            break
    return False


def _grid_source(t: Site, x: Value) -> Node | None:
    """The DequantizeLinear whose elements `x` holds."""
    while (node := t.match.producer(x)) and node.op.name in _SEEN_THROUGH:
        x = node.inputs[0]
    return t.producer(x, "DequantizeLinear")


def _fits_int32(bias: Value, data: Node, weights: Node) -> bool:
    """Whether a bias takes at most half of the accumulator, which leaves room for the products."""
    steps = data.inputs[1].array.min() * weights.inputs[1].array.astype(float)
    sizes = np.abs(bias.array).ravel()
    steps = steps if steps.size == sizes.size else steps.min()
    return bool((sizes <= steps * (value_range("int32")[1] // 2)).all())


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
    is_bias = x.dtype == "int32" and not quantization.zero_points.any()
    is_native = _is_native(t, "int8" if is_bias else x.dtype)
    if not is_native or (x.dtype in ("int8", "uint8") and _is_in_long_product(t)):
        return None
    return _linear(t, x, x.dtype, quantization)


def _is_in_long_product(t: Site) -> bool:
    """Whether onnxruntime would fuse this into a MatMul whose int32 sums could overflow.

    Written as arithmetic instead, the operand is not fused.
    """
    for reader in t.match.graph.consumers.get(t.output, ()):
        if reader.op is ops.MatMul and (shape := reader.inputs[0].type.shape):
            terms = shape[-2 if reader.attrs["transpose_x"] else -1]
            if isinstance(terms, int) and terms > MOST_BYTE_PRODUCTS:
                return True
    return False
