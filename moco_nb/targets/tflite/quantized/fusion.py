"""Fuses QDQ patterns into integer kernels.

DEQUANTIZE sinks and QUANTIZE rises through the operators that only select elements. Where the two
meet they cancel, and where they enclose an operator it becomes an integer kernel.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from moco_nb.canonical import Builder
from moco_nb.canonical.quantization import parameters
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.dialects.tfl.lower.operands import CLIPS, bias_quantization
from moco_nb.ir import Array, Node, Quantization, TensorType, Value
from moco_nb.ir.dtypes import SUB_BYTE, value_range
from moco_nb.ir.integer_signs import constant_with_other_sign, with_other_sign
from moco_nb.ir.sharing import SMALL
from moco_nb.ir.types import UNKNOWN
from moco_nb.rewrite import Match, Replacement, RulePass
from moco_nb.schemes import LayerForm
from moco_nb.targets.integer_kernels import (
    BYTES,
    COMPUTES,
    IGNORES_SCALE,
    SELECTS,
    IntegerKernels,
    layer_forms,
)

QUANTIZE, DEQUANTIZE = tfl["QUANTIZE"], tfl["DEQUANTIZE"]
_REARRANGING = "RESHAPE", "REVERSE_V2", "SLICE", "SPLIT", "SPLIT_V", "STRIDED_SLICE", "TRANSPOSE"
_CLAMP_LIMITS = {tfl[name]: limits for name, limits in {"RELU": (0, math.inf), **CLIPS}.items()}
_UNFIT_SCALES = "the integer kernel of {} cannot bring its operands' scales to its result's"
_FEWEST_PER_SCALE = 32
"""With fewer weights than this for each, added scales would take too much of the file."""


class LayerOperands(NamedTuple):
    """The positions of a layer's operands, and its weights' axis of output channels."""

    data: int = 0
    weights: int = 1
    bias: int = 2
    axis: int = 0


LAYERS = {
    "CONV_2D": LayerOperands(),
    "DEPTHWISE_CONV_2D": LayerOperands(axis=3),
    "FULLY_CONNECTED": LayerOperands(),
    "TRANSPOSE_CONV": LayerOperands(data=2, bias=3),
}


def fusion_rules(kernels: IntegerKernels, hybrid: bool) -> RulePass:
    """The rules for one runtime's kernels, in the order in which they are tried."""
    rules, fusion = RulePass("integer_kernels", ""), _Fusion(kernels, hybrid)
    for rule, names in (
        (move_weights, _REARRANGING),
        (fusion.hybrid_kernel, kernels.hybrid),
        (fusion.sink_dequantize, kernels.with_role(SELECTS)),
        (fusion.read_integers, kernels.with_role(IGNORES_SCALE)),
    ):
        for name in names:
            rules.rule(tfl[name])(rule)
    for rule in (fusion.requantize, fusion.integer_op, fusion.saturate, fusion.raise_quantize):
        rules.rule(QUANTIZE)(rule)
    return rules


def unsigned_layers(kernels: IntegerKernels) -> RulePass:
    """For a runtime that holds uint8 as int8, but has uint8 layers for weights with zero points."""
    rules = RulePass("unsigned_layers", "Runs in uint8 the layers whose weights have a zero point.")
    fusion = _Fusion(kernels)
    for rule in (fusion.requantize, fusion.unsigned_layer):
        rules.rule(QUANTIZE)(rule)
    return rules


def _has_activation(node: Node) -> bool:
    return bool(node.attrs.get("fused_activation_function", "NONE") != "NONE")


def _float_positions(node: Node) -> list[int]:
    return [i for i, value in enumerate(node.inputs) if value and value.type.dtype == "float32"]


class _Fusion:
    def __init__(self, kernels: IntegerKernels, hybrid: bool = False) -> None:
        self._kernels, self._is_hybrid = kernels, hybrid

    def _has_kernel(self, m: Match, node: Node, dtype: str) -> bool | None:
        name, is_accurate = node.op.name, self._kernels.operators[node.op.name].is_accurate
        if not self._kernels.has(name, dtype):
            return m.fail(f"the runtime has no {dtype} kernel for {name}")
        if dtype in BYTES and self._kernels.is_slow_in_bytes(node):
            return m.fail(f"the float kernel of {name} is faster than the {dtype} one")
        if is_accurate and not is_accurate(node, dtype):
            return m.fail(f"the {dtype} kernel of {name} would be inexact at these sizes")
        return True

    def _rounded_op(self, m: Match, role: str) -> Node | None:
        """The float operator that only this QUANTIZE reads, if it has a kernel with this role."""
        node = m.sole_producer(0)
        kernel = node and node.op.dialect == tfl.name and self._kernels.operators.get(node.op.name)
        if not node or not kernel or kernel.role != role:
            return None
        is_float = len(node.outputs) == 1 and node.output.type.dtype == "float32"
        has_tanh = node.attrs.get("fused_activation_function") == "TANH"
        if not is_float or has_tanh or not is_activation(m.output.type):
            return None
        return node if self._has_kernel(m, node, m.output.dtype) else None

    def hybrid_kernel(self, m: Match) -> Replacement:
        """Gives int8 weights to a kernel that quantises its float data at run time."""
        if not self._is_hybrid and m.node.role != "hybrid":
            return None
        if self._kernels.hybrid_pays(m.node) or not _integers_behind(m, m.inputs[1]):
            return _as_hybrid(m)
        return m.fail("the float kernel is faster than the hybrid one")

    def sink_dequantize(self, m: Match) -> Replacement:
        """Selects among the integers, and dequantises the result."""
        positions, inputs = _float_positions(m.node), list(m.inputs)
        first = next(filter(None, (_integers_behind(m, inputs[i]) for i in positions)), None)
        is_plain = first and is_activation(first.type) and not _has_activation(m.node)
        if not first or not is_plain or not self._has_kernel(m, m.node, first.dtype):
            return None
        for i in positions:
            inputs[i] = _integers_behind(m, inputs[i]) or _without_loss(m, inputs[i], first.type)
            if inputs[i] is None or not is_alike(inputs[i].type, first.type):
                return None
        types = [_stored_like(value, first.type) for value in m.node.outputs]
        return [dequantized(m, value) for value in _on_integers(m, m.node, inputs, types)]

    def read_integers(self, m: Match) -> Replacement:
        """Skips the DEQUANTIZE before an operator whose result does not depend on the scale."""
        x = _integers_behind(m, m.inputs[0])
        has_kernel = x and is_activation(x.type) and self._kernels.has(m.node.op.name, x.dtype)
        return m.become(m.node.op, x, *m.inputs[1:], **m.attrs) if has_kernel else None

    def requantize(self, m: Match) -> Replacement:
        """Skips a step that loses nothing: a DEQUANTIZE, or a change of sign."""
        before = m.producer(0, DEQUANTIZE, QUANTIZE)
        if not before or not m.output.type.quantization:
            return None
        x, middle, type_ = before.inputs[0], before.output.type, m.output.type
        if before.op is QUANTIZE:
            if middle.dtype not in BYTES or not middle.quantization:
                return None
            neighbours = (x.type, type_) if m.uses(before.output) == 1 else (x.type,)
            if not any(is_alike(with_other_sign(middle), other) for other in neighbours):
                return None
        if is_alike(x.type, type_):
            return before.inputs
        if x.const and x.type.quantization:
            return quantized(m, m.b.const(_real_values(x).astype(np.float32)), type_)
        is_plain = is_activation(x.type) and quantization_of(type_).axis is None
        has_kernel = is_plain and (x.dtype, type_.dtype) in self._kernels.requantizes
        return m.become(QUANTIZE, x) if x.dtype == "float32" or has_kernel else None

    def _accepts(self, node: Node, operands: Iterable[Value], result: TensorType) -> bool:
        """Whether these scales and zero points meet all of the kernel's demands."""
        kernel, dtype = self._kernels.operators[node.op.name], result.dtype or ""
        inputs, output = [quantization_of(v.type) for v in operands], quantization_of(result)
        demanded = inputs[0] if kernel.keeps_scale else kernel.fixed_output.get(dtype, output)
        takes = kernel.takes_scales
        return output == demanded and (takes is None or takes(dtype, inputs, output))

    def integer_op(self, m: Match) -> Replacement:
        """Makes one kernel of an operator, the DEQUANTIZE of each operand, and this QUANTIZE."""
        node, type_ = self._rounded_op(m, COMPUTES), m.output.type
        if node and node.op.name in LAYERS:
            return self._integer_layer(m, node)
        if not node or not (positions := _float_positions(node)):
            return None
        inputs = list(node.inputs)
        for i in positions:
            x = inputs[i] = _integers_behind(m, inputs[i])
            if not x or x.dtype != type_.dtype or not is_activation(x.type):
                return None
        if not self._accepts(node, [inputs[i] for i in positions], type_):
            return m.fail(_UNFIT_SCALES.format(node.op.name))
        if type_.dtype == "int16" and node.op.name in ("ADD", "SUB"):
            return _on_integers(m, node, inputs, [type_], pot_scale_int16=False)
        return _on_integers(m, node, inputs, [type_])

    def unsigned_layer(self, m: Match) -> Replacement:
        """Makes a uint8 kernel of a layer that no int8 kernel has taken."""
        node = m.sole_producer(0, *[tfl[name] for name in LAYERS])
        if not node or m.output.dtype not in BYTES or not is_activation(m.output.type):
            return None
        return self._integer_layer(m, node, as_unsigned=True)

    def _integer_layer(self, m: Match, node: Node, as_unsigned: bool = False) -> Replacement:
        layer, type_ = LAYERS[node.op.name], m.output.type
        inputs = [*node.inputs, None][: layer.bias + 1]
        x, weights = (_integers_behind(m, inputs[i]) for i in (layer.data, layer.weights))
        if as_unsigned and x and weights and weights.const and x.dtype == weights.dtype == "int8":
            x, weights = quantized(m, x, with_other_sign(x.type)), constant_with_other_sign(weights)
            type_ = type_ if type_.dtype == "uint8" else with_other_sign(type_)
        if not x or not weights or x.dtype != type_.dtype or not is_activation(x.type):
            return None
        if x.dtype == "uint8" and weights.dtype != "uint8":
            x, type_ = quantized(m, x, with_other_sign(x.type)), with_other_sign(type_)
        if _layer_form(layer, weights, x.dtype) not in self._kernels.layers:
            return m.fail("the integer kernel does not take weights that are quantised like these")
        if not (bias := _integer_bias(m, inputs[layer.bias], x, weights, layer)):
            return m.fail("the bias is not a constant that fits the accumulator")
        if not self._accepts(node, (x, weights), type_):
            return m.fail(_UNFIT_SCALES.format(node.op.name))
        inputs[layer.data], inputs[layer.weights], inputs[layer.bias] = x, weights, bias
        (y,) = _on_integers(m, node, inputs, [type_])
        return y if type_ is m.output.type else quantized(m, y, m.output.type)

    def saturate(self, m: Match) -> Replacement:
        """Clips after rounding, or not at all where the type's own range does it."""
        node, type_ = m.sole_producer(0, *_CLAMP_LIMITS), m.output.type
        if not node or node.output.dtype != "float32" or not is_activation(type_):
            return None
        (low, high), own = _CLAMP_LIMITS[node.op], quantization_of(type_)
        least, most = ((n - own.zero_point) * own.scale for n in value_range(m.output.dtype))
        y = quantized(m, node.inputs[0], type_)
        if low - own.scale / 2 < least and most < high + own.scale / 2:
            return y
        return _on_integers(m, node, [y], [type_]) if self._rounded_op(m, COMPUTES) else None

    def raise_quantize(self, m: Match) -> Replacement:
        """Rounds the operands of a selecting operator instead of its result."""
        if not (node := self._rounded_op(m, SELECTS)):
            return None
        positions, inputs = _float_positions(node), list(node.inputs)
        stored = [x for i in positions if (x := _integers_behind(m, inputs[i]))]
        can_rise = stored or any(m.sole_producer(inputs[i]) for i in positions)
        if not can_rise or (node.op.name == "CONCATENATION" and _has_activation(node)):
            return None
        for x in stored:
            is_large = x.const and x.const.size > SMALL and not is_alike(x.type, m.output.type)
            if is_large and (x.dtype in SUB_BYTE or m.is_shared(x)):
                return m.fail("the weights would be stored again, with the result's scale")
        for i in positions:
            inputs[i] = quantized(m, inputs[i], m.output.type)
        return _on_integers(m, node, inputs, [m.output.type])


def _without_loss(m: Match, value: Value, like: TensorType) -> Value | None:
    """A constant quantised as `like` is, if that changes none of its values."""
    rounded = quantized(m, value, like) if value.const else None
    is_exact = rounded and np.array_equal(_real_values(rounded).astype(np.float32), value.array)
    return rounded if is_exact else None


def _layer_form(layer: LayerOperands, weights: Value, dtype: str) -> LayerForm | None:
    """None unless the scales go by output channel, and only uint8 weights have zero points."""
    quantization, stored = quantization_of(weights.type), weights.dtype
    has_offset = stored != "uint8" and quantization.zero_points.any()
    if has_offset or quantization.axis not in (None, layer.axis):
        return None
    granularity = "tensor" if quantization.axis is None else "channel"
    return LayerForm(dtype, "int8" if stored in ("int4", "int2") else stored, granularity)


def _as_hybrid(m: Match) -> Replacement:
    name, (x, given, *rest) = m.node.op.name, m.inputs
    layer, attrs = LAYERS.get(name, LayerOperands()), dict(m.attrs)
    if not (weights := _integers_behind(m, given)) or not weights.const:
        return None
    readers = m.graph.consumers.get(m.output, ())
    if _integers_behind(m, x) and [reader.op for reader in readers] == [QUANTIZE]:
        return None  # Its activations are quantised already, so it can have an integer kernel.
    quantization = quantization_of(weights.type)
    is_per_channel = quantization.axis is not None
    is_taken = _layer_form(layer, weights, "int8") in layer_forms("int8", "int8")
    if not is_taken or (name == "BATCH_MATMUL" and is_per_channel):
        return m.fail("the hybrid kernel does not take weights that are quantised like these")
    if name == "CONV_2D" and x.shape[-1] != weights.shape[-1]:
        return m.fail("the hybrid kernel has no groups")
    is_dense = name == "FULLY_CONNECTED"
    if is_dense and weights.dtype == "int8" and weights.array.min(initial=0) < -127:
        return m.fail("without XNNPACK, the hybrid kernel is wrong for a weight of -128")
    if is_dense or name == "BATCH_MATMUL":
        attrs["asymmetric_quantize_inputs"] = True
    elif not is_per_channel and (count := weights.static_dim(layer.axis)) > 1:
        per_channel = Quantization([quantization.scale] * count, 0, layer.axis)
        weights = Value.constant(weights.const, weights.name, per_channel)
    return m.become(m.node.op, x, weights, *rest, **attrs)


def _integer_bias(
    m: Match, bias: Value | None, x: Value, weights: Value, layer: LayerOperands
) -> Value | None:
    """The bias on the accumulator's scale, or None if it is not a constant or does not fit."""
    dtype = "int64" if x.dtype == "int16" else "int32"
    wanted = bias_quantization(quantization_of(x.type), quantization_of(weights.type))
    if bias is None:
        return Value.constant(np.zeros(weights.static_dim(layer.axis), dtype), "", wanted)
    bias = _integers_behind(m, bias) or bias
    limit = 2.0 ** (47 if dtype == "int64" else 31)
    if not bias.const or not (np.abs(steps := _in_steps(bias, wanted)) < limit).all():
        return None
    result = Value.constant(steps.astype(dtype), bias.name, wanted)
    result.origin = bias.origin
    return result


def _in_steps(bias: Value, wanted: Quantization) -> Array:
    """A bias whose scales differ only by rounding keeps its integers."""
    given = bias.type.quantization
    is_like = given and not given.zero_points.any() and given.scales.shape == wanted.scales.shape
    if given and is_like and np.allclose(given.scales, wanted.scales, rtol=1e-6, atol=0):
        return bias.array
    with np.errstate(all="ignore"):
        return np.asarray(np.rint(_real_values(bias) / wanted.scales.astype(np.float64)))


def move_weights(m: Match) -> Replacement:
    """Rearranges the stored integers instead, if each slice still has a scale of its own."""
    position = int(m.node.op.name == "SPLIT")
    weights = _integers_behind(m, m.inputs[position])
    if not weights or not weights.const:
        return None

    def moved(data: Value) -> tuple[Value, ...]:
        inputs = [data if i == position else value for i, value in enumerate(m.inputs)]
        return Builder().emit(m.node.op, inputs, m.attrs, (), (UNKNOWN,) * len(m.node.outputs))

    results, quantization = moved(Value.constant(weights.const)), quantization_of(weights.type)
    each: list[Quantization | None] = [quantization] * len(results)
    if quantization.axis is not None and all(result.const for result in results):
        numbers = np.indices(weights.static_shape, np.int32, sparse=True)[quantization.axis]
        channels = moved(Value.constant(np.broadcast_to(numbers, weights.static_shape)))
        each = [_of_channels(quantization, value.array) for value in channels]
    integers = [Value.constant(r.const, "", q) for r, q in zip(results, each) if r.const and q]
    return [dequantized(m, value) for value in integers] if len(integers) == len(results) else None


def _of_channels(given: Quantization, channels: Array) -> Quantization | None:
    """The parameters of a tensor whose elements came from these channels."""
    for axis in range(channels.ndim if channels.size else 0):
        slices = np.moveaxis(channels, axis, 0).reshape(channels.shape[axis], -1)
        kept = slices[:, 0]
        is_compact = len(kept) <= given.scales.size or slices.shape[1] >= _FEWEST_PER_SCALE
        if is_compact and (slices == kept[:, None]).all():
            own_axis = axis if len(kept) > 1 else None
            return Quantization(given.scales[kept], given.zero_points[kept], own_axis)
    return None


def _integers_behind(m: Match, value: Value | None) -> Value | None:
    """The quantised tensor that a float one is the DEQUANTIZE of."""
    node = value and m.producer(value, DEQUANTIZE)
    source: Value | None = node.inputs[0] if node else None
    return source if source and source.type.quantization else None


def quantization_of(type_: TensorType) -> Quantization:
    """The scales and zero points of a type that is known to have them."""
    assert type_.quantization
    return type_.quantization


def is_activation(type_: TensorType) -> bool:
    """Whether kernels take this type for anything but weights: per-tensor, symmetric in int16."""
    quantization = type_.quantization
    if quantization is None or quantization.axis is not None or quantization.scale <= 0:
        return False
    return type_.dtype in BYTES or (type_.dtype == "int16" and not quantization.zero_point)


def is_alike(a: TensorType, b: TensorType) -> bool:
    """Whether the two types have the same dtype, scales and zero points."""
    return (a.dtype, a.quantization) == (b.dtype, b.quantization)


def _stored_like(value: Value, like: TensorType) -> TensorType:
    """The shape of `value`, with the dtype and quantisation of `like`."""
    return TensorType.of(like.dtype, value.type.shape, like.quantization)


def _on_integers(
    m: Match, node: Node, inputs: Sequence[Value | None], types: Iterable[TensorType], **attrs: Any
) -> tuple[Value, ...]:
    """Emits the float `node` again, under its own name, with integer operands and results."""
    outputs = m.b.emit_typed(node.op, inputs, {**node.attrs, **attrs}, types)
    m.b.nodes[-1].name = node.name
    return outputs


def quantized(m: Match, value: Value, like: TensorType) -> Value:
    """The value with the dtype and quantisation of `like`. A float constant is folded."""
    if value.const and value.dtype == "float32":
        assert like.dtype
        return m.b.quantize(value, like.dtype, quantization_of(like))
    return m.b.emit_typed(QUANTIZE, [value], {}, [_stored_like(value, like)])[0]


def dequantized(m: Match, value: Value) -> Value:
    """The output of a new DEQUANTIZE of the value."""
    return m.b.emit_typed(DEQUANTIZE, [value], {}, [TensorType.of("float32", value.type.shape)])[0]


def _real_values(constant: Value) -> Array:
    """The real numbers that a constant stands for, in float64 if it is quantised."""
    if constant.type.quantization is None:
        return constant.array
    scales, zero_points = parameters(constant.type.quantization, constant.rank)
    return np.asarray((constant.array.astype(np.float64) - zero_points) * scales)
