"""QuantizeLinear and DequantizeLinear, around which onnxruntime fuses integer kernels."""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import ops
from moco_nb.canonical.quantization import UNIT, compact_constant, parameters, scale_blocks
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.formats.onnx import DTYPE_CODES
from moco_nb.ir import Constant, Node, Quantization, Value
from moco_nb.ir.dtypes import SUB_BYTE, narrowed, value_range
from moco_nb.ir.sharing import SMALL
from moco_nb.rewrite import Replacement
from moco_nb.targets.integer_limits import MOST_BYTE_PRODUCTS
from moco_nb.targets.legalizer import Rules, TargetMatch
from moco_nb.targets.low_bit import labelled, widened
from moco_nb.targets.onnx.operands import split_constant

rules = Rules()

_FIRST_OPSETS = {
    **dict.fromkeys(["int8", "uint8", "int32"], 13),
    **dict.fromkeys(["int16", "uint16", "int4", "uint4"], 21),
    **dict.fromkeys(["int2", "uint2"], 25),
}
_FIRST_WITH_BLOCKS, _FIRST_WITH_OUTPUT_DTYPE, LAST_OPSET = 21, 23, 27
_SEEN_THROUGH = "Relu", "Clip", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "MaxPool", "Slice"


def opset_for_quantization(node: Node) -> int:
    """The first opset in which a node that quantises or dequantises keeps its form, or else 0."""
    if node.op not in (ops.Quantize, ops.Dequantize) and node.op.name != "DequantizeLinear":
        return 0
    integers, attrs = node.output if node.op is ops.Quantize else node.inputs[0], node.attrs
    block_size = attrs.get("block_size") or getattr(attrs.get("quantization"), "block_size", 0)
    return max(
        _FIRST_OPSETS.get(integers.type.dtype or "", 0),
        _FIRST_WITH_BLOCKS * (bool(block_size) or "block_size" in attrs),
        _FIRST_WITH_OUTPUT_DTYPE * ("output_dtype" in attrs),
    )


def has_plain_parameters(node: Node) -> bool:
    """Whether a DequantizeLinear has the per-tensor or per-channel form that `_linear` writes.

    Other rules may rewrite only that form. A node that was kept from the source may have any.
    """
    parameters, axis = node.inputs[1:], node.attrs.get("axis", -1)
    if len(parameters) != 2 or not all(value.const for value in parameters):
        return False
    is_per_channel = parameters[0].rank == 1 and axis >= 0 and not node.attrs.get("block_size")
    return parameters[0].dtype == node.output.dtype == "float32" and (
        is_per_channel or (parameters[0].rank == 0 and "axis" not in node.attrs)
    )


def unfused(m: TargetMatch, weights: Value) -> Value:
    """Dequantises stored weights by arithmetic, which the runtime cannot fuse into the product."""
    stored = m.producer(weights, onnx["DequantizeLinear"])
    if not (stored and stored.inputs[0].const and has_plain_parameters(stored)):
        return weights
    b, (steps, *vectors), axis = m.b, stored.inputs, stored.attrs.get("axis", 0)
    steps = m.emit("Cast", "float32", steps.shape, steps, to=DTYPE_CODES["float32"])
    scales, zero_points = (b.along(b.cast(v, "float32"), axis, steps.rank) for v in vectors)
    return (steps - zero_points if zero_points.array.any() else steps) * scales


def widened_once(m: TargetMatch, weights: Value) -> Value:
    """The weights of a layer that computes in float, in a form that is folded as the file loads."""
    is_wanted = m.options.scheme.is_hybrid and m.profile.wants("widen_weights_once")
    return unfused(m, weights) if is_wanted else weights


def _linear(m: TargetMatch, x: Value, dtype: str, quantization: Quantization) -> Replacement:
    b, scales, zero_points = m.b, quantization.scales, quantization.zero_points
    if quantization.block_size:
        zero = b.const(zero_points.astype(np.int64), dtype) if zero_points.any() else None
        operands = filter(None, (x, compact_constant(b, scales), zero))
        attrs = {"axis": quantization.axis, "block_size": quantization.block_size}
        return m.write("DequantizeLinear", *operands, **attrs)
    is_per_channel = len(scales) > 1
    shape, attrs = (scales.shape, {"axis": quantization.axis}) if is_per_channel else ((), {})
    scale, zero = b.const(scales.reshape(shape)), b.const(zero_points.reshape(shape), dtype)
    if x.const and dtype == "int8":
        x, zero = _unshared(x) if x.const.size <= SMALL else x, _unshared(zero)
    return m.write(f"{m.node.op.name}Linear", x, scale, zero, **attrs)


def _unshared(value: Value) -> Value:
    """A copy of a small constant, which the writer never merges with an equal one.

    With session.x64quantprecision=1, onnxruntime makes a uint8 copy of each layer's int8 weights
    and zero points, named after the original, and refuses the file if a name comes up twice. Large
    weights that are shared have become uint8 already.
    """
    const = value.const
    assert const
    own = Constant(const.dtype, const.shape, const.numpy, const.steps + 1)
    return labelled(Value.constant(own), value.type.quantization, value)


def _is_native(m: TargetMatch, integers: Value, quantization: Quantization) -> bool:
    """Whether the opset and onnxruntime have an op for this node."""
    if m.opset > LAST_OPSET:
        m.note(
            "Quantisation is written as float arithmetic: onnxruntime has its kernels only up to "
            f"opset={LAST_OPSET}."
        )
        return False
    zero_points = quantization.zero_points
    if integers.dtype not in _FIRST_OPSETS or m.opset < opset_for_quantization(m.node):
        return False
    if integers.dtype == "int32":
        return m.node.op is ops.Dequantize and not zero_points.any()
    return not quantization.block_size or narrowed(zero_points, integers.dtype) is not zero_points


def _follows_float_layer(m: TargetMatch, x: Value) -> bool:
    """Whether `x` comes from a layer whose float constants onnxruntime would spoil.

    Before a QuantizeLinear it rounds float weights to int8 and a float bias to int32, whether the
    bias fits or not, unless an op stands between.
    """
    biases: list[Value] = []
    while node := m.producer(x):
        if node.op.name in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
            data, weights = (_dequantizer_of(m, value) for value in node.inputs[:2])
            if not weights or not has_plain_parameters(weights):
                return True
            biases += filter(lambda bias: bias.const, node.inputs[2:])
            return data is not None and not all(_fits_int32(b, data, weights) for b in biases)
        if biased := node.op.name == "Add" and split_constant(node):
            x, biases = biased[0], [biased[1]]
        elif node.op.name in _SEEN_THROUGH:
            x = node.inputs[0]
        else:
            break
    return False


def _dequantizer_of(m: TargetMatch, x: Value) -> Node | None:
    """The DequantizeLinear whose elements `x` holds."""
    while (node := m.producer(x)) and node.op.name in _SEEN_THROUGH:
        x = node.inputs[0]
    return m.producer(x, onnx["DequantizeLinear"])


def _fits_int32(bias: Value, data: Node, weights: Node) -> bool:
    """Whether a bias takes at most half of the accumulator, which leaves room for the products."""
    steps = data.inputs[1].array.min() * weights.inputs[1].array.astype(float)
    sizes = np.abs(bias.array).ravel()
    steps = steps if steps.size == sizes.size else steps.min()
    return bool((sizes <= steps * (value_range("int32")[1] // 2)).all())


@rules.rule(ops.Quantize)
def quantize(m: TargetMatch, x: Value, *, dtype: str, quantization: Quantization) -> Replacement:
    """A Sum of one operand keeps onnxruntime from quantising a float layer before it."""
    if not _is_native(m, m.output, quantization):
        return None
    if _follows_float_layer(m, x):
        x = m.emit("Sum", x.dtype, x.type.shape, x)
    return _linear(m, x, dtype, quantization)


@rules.kernel({ops.DynamicQuantize: "DynamicQuantizeLinear"})
def dynamic_quantize(m: TargetMatch, x: Value) -> Replacement:
    """onnxruntime fuses it with the MatMulInteger that reads it."""
    return m.write(m.operator, x)


@rules.rule(ops.Dequantize)
def dequantize(m: TargetMatch, x: Value, *, quantization: Quantization | None) -> Replacement:
    """Where the op is not used, weights become arithmetic on integers that stay small."""
    if quantization is None:
        return m.write("Cast", x, to=DTYPE_CODES["float32"])
    is_weight = x.const and x.const.size > SMALL and x.rank > 1 and not quantization.block_size
    # onnxruntime folds arithmetic on weights as it loads, but runs DequantizeLinear on every call.
    is_in_float_model = ops.Quantize not in m.graph.ops and not m.options.scheme.is_hybrid
    is_long = x.dtype in ("int8", "uint8") and _is_in_long_product(m)
    # It fuses 2-bit weights between QDQ pairs into kernels that do not take them, and then fails.
    is_misfused = x.dtype in ("int2", "uint2") and x.const and ops.Quantize in m.graph.ops
    is_arithmetic = is_long or is_misfused or (is_weight and is_in_float_model)
    if _is_native(m, x, quantization) and not is_arithmetic:
        return _linear(m, x, x.dtype, quantization)
    if quantization.block_size:
        return scale_blocks(m.b, m.b.dequantize(x, UNIT), quantization, x.dtype)
    if not is_weight:
        return None
    if m.opset < (first := _FIRST_OPSETS.get(x.dtype, 0)) and x.dtype in SUB_BYTE:
        dtypes = [dtype for dtype, opset in _FIRST_OPSETS.items() if opset <= m.opset]
        return m.redo(widened(m, x, dtypes, f"they need opset={first}"))
    # Unlike Canonical's Cast, ONNX's is not folded here, so the weights stay small.
    steps = m.emit("Cast", "float32", x.shape, x, to=DTYPE_CODES["float32"])
    scales, zero_points = parameters(quantization, x.rank)
    return (steps - zero_points if zero_points.any() else steps) * scales


def _is_in_long_product(m: TargetMatch) -> bool:
    """Whether onnxruntime would fuse this into a MatMul whose int32 sums could overflow.

    Written as arithmetic instead, the operand is not fused.
    """
    for reader in m.graph.consumers.get(m.output, ()):
        if reader.op is ops.MatMul and (shape := reader.inputs[0].type.shape):
            terms = shape[-2 if reader.attrs["transpose_x"] else -1]
            if isinstance(terms, int) and terms > MOST_BYTE_PRODUCTS:
                return True
    return False
