"""DEQUANTIZE sinks and QUANTIZE rises through ops that only select elements. Where the two meet
they cancel, and where they enclose an op it becomes an integer kernel."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.dialects.tfl.lower.operands import CLIPS
from moco_nb.ir import Node, Op, TensorType, Value
from moco_nb.rewrite import Match, Replacement, RulePass
from moco_nb.targets.tflite.quantized.accuracy import is_accurate
from moco_nb.targets.tflite.quantized.hybrid import hybrid_kernel
from moco_nb.targets.tflite.quantized.kernels import (
    BYTES,
    COMPUTING,
    SCALE_BLIND,
    SELECTING,
    WEIGHTED,
    Kernels,
    is_activation,
    takes_multipliers,
    takes_scales,
)
from moco_nb.targets.tflite.quantized.layers import integer_bias, move_weights, takes_weights
from moco_nb.targets.tflite.quantized.tensors import (
    DEQUANTIZE,
    QUANTIZE,
    dequantized,
    emit_like,
    float_positions,
    grid,
    is_alike,
    quantized,
    real_range,
    real_values,
    stored,
    stored_like,
    with_other_sign,
)

_REARRANGING = "RESHAPE", "REVERSE_V2", "SLICE", "SPLIT", "SPLIT_V", "STRIDED_SLICE", "TRANSPOSE"
_BOUNDS: dict[str, tuple[float, float]] = {"RELU": (0, math.inf), **CLIPS}


def fusion_rules(kernels: Kernels, hybrid: bool) -> RulePass:
    rules, fusion = RulePass("integer_kernels", ""), _Rules(kernels)
    rules.rule(*_ops(_REARRANGING))(move_weights)
    for name in kernels.hybrid if hybrid else ():
        rules.rule(tfl[name])(hybrid_kernel)
    rules.rule(*_ops(SELECTING))(fusion.sink_dequantize)
    rules.rule(*_ops(SCALE_BLIND))(fusion.read_integers)
    for rule in (
        fusion.requantize,
        fusion.integer_layer,
        fusion.integer_op,
        fusion.saturate,
        fusion.raise_quantize,
    ):
        rules.rule(QUANTIZE)(rule)
    return rules


def _ops(names: Iterable[str]) -> list[Op]:
    return [tfl[name] for name in names]


def _has_activation(node: Node) -> bool:
    return bool(node.attrs.get("fused_activation_function", "NONE") != "NONE")


class _Rules:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def _has_kernel(self, m: Match, node: Node, dtype: str) -> bool:
        if not self._kernels.has(node.op.name, dtype):
            return False
        if not is_accurate(node, dtype):
            m.note(f"{node.op.name} runs in float where its {dtype} kernel would be inexact.")
            return False
        return True

    def _rounded_op(self, m: Match, names: Iterable[str]) -> Node | None:
        """The float op of one of these names that only this QUANTIZE reads, if it has a kernel."""
        node, type_ = m.sole_producer(0), m.output.type
        if not node or node.op.name not in names or node.op.dialect != tfl.name:
            return None
        is_float = len(node.outputs) == 1 and node.output.type.dtype == "float32"
        has_tanh = node.attrs.get("fused_activation_function") == "TANH"
        if not is_float or has_tanh or not is_activation(type_):
            return None
        return node if self._has_kernel(m, node, m.output.dtype) else None

    def sink_dequantize(self, m: Match) -> Replacement:
        positions, inputs = float_positions(m.node), list(m.inputs)
        first = next(filter(None, (stored(m, inputs[i]) for i in positions)), None)
        if not first or not is_activation(first.type) or _has_activation(m.node):
            return None
        if not self._has_kernel(m, m.node, first.dtype):
            return None
        for i in positions:
            inputs[i] = stored(m, inputs[i]) or _exactly_quantized(m, inputs[i], first.type)
            if inputs[i] is None or not is_alike(inputs[i].type, first.type):
                return None
        types = [stored_like(value, first.type) for value in m.node.outputs]
        return [dequantized(m, value) for value in emit_like(m, m.node, inputs, types)]

    def read_integers(self, m: Match) -> Replacement:
        x = stored(m, m.inputs[0])
        if x and is_activation(x.type) and self._kernels.has(m.node.op.name, x.dtype):
            return m.become(m.node.op, x, *m.inputs[1:], **m.attrs)
        return None

    def requantize(self, m: Match) -> Replacement:
        """Skips a step that loses nothing: a DEQUANTIZE, or a change of sign."""
        before = m.producer(0, DEQUANTIZE, QUANTIZE)
        if not before or not m.output.type.quantization:
            return None
        x, middle, type_ = before.inputs[0], before.output.type, m.output.type
        if before.op is QUANTIZE:
            ends = (x.type, type_) if m.uses(before.output) == 1 else (x.type,)
            if (
                middle.dtype not in BYTES
                or not middle.quantization
                or not any(is_alike(with_other_sign(middle), t) for t in ends)
            ):
                return None
        if is_alike(x.type, type_):
            return before.inputs
        if x.const and x.type.quantization:
            return quantized(m, m.b.const(real_values(x).astype(np.float32)), type_)
        is_possible = x.dtype == "float32" or (
            is_activation(x.type)
            and grid(type_).axis is None
            and (x.dtype, type_.dtype) in self._kernels.requantizes
        )
        return m.become(QUANTIZE, x) if is_possible else None

    def integer_op(self, m: Match) -> Replacement:
        node, type_ = self._rounded_op(m, COMPUTING), m.output.type
        if not node or node.op.name in WEIGHTED:
            return None
        inputs, grids = list(node.inputs), []
        for i in float_positions(node):
            x = inputs[i] = stored(m, inputs[i])
            if not x or x.dtype != type_.dtype or not is_activation(x.type):
                return None
            grids.append(grid(x.type))
        if not grids or not takes_scales(node.op.name, m.output.dtype, grids, grid(type_)):
            return None
        any_scale = type_.dtype == "int16" and node.op.name in ("ADD", "SUB")
        return emit_like(m, node, inputs, [type_], {"pot_scale_int16": False} if any_scale else {})

    def integer_layer(self, m: Match) -> Replacement:
        if not (node := self._rounded_op(m, WEIGHTED)):
            return None
        layer, type_ = WEIGHTED[node.op.name], m.output.type
        inputs = [*node.inputs, None][: layer.bias + 1]
        x, weights = stored(m, inputs[layer.data]), stored(m, inputs[layer.weights])
        if not x or not weights or x.dtype != type_.dtype or not is_activation(x.type):
            return None
        if x.dtype == "uint8" and weights.dtype == "int8":
            x, type_ = quantized(m, x, with_other_sign(x.type)), with_other_sign(type_)
        bias = integer_bias(m, inputs[layer.bias], x, weights, layer)
        if not bias or not takes_weights(layer, weights, x.dtype):
            return None
        if not takes_multipliers(grid(bias.type).scales.tolist(), x.dtype, grid(type_)):
            return None
        inputs[layer.data], inputs[layer.weights], inputs[layer.bias] = x, weights, bias
        (y,) = emit_like(m, node, inputs, [type_])
        return y if type_ is m.output.type else quantized(m, y, m.output.type)

    def saturate(self, m: Match) -> Replacement:
        """Clips after rounding, or not at all where the type's own range does it."""
        node, type_ = m.sole_producer(0, *_ops(_BOUNDS)), m.output.type
        if not node or node.output.dtype != "float32" or not is_activation(type_):
            return None
        (low, high), (least, most) = _BOUNDS[node.op.name], real_range(type_)
        half_step = grid(type_).scale / 2
        y = quantized(m, node.inputs[0], type_)
        if low - half_step < least and most < high + half_step:
            return y
        return emit_like(m, node, [y], [type_]) if self._rounded_op(m, _BOUNDS) else None

    def raise_quantize(self, m: Match) -> Replacement:
        if not (node := self._rounded_op(m, SELECTING)):
            return None
        positions, inputs = float_positions(node), list(node.inputs)
        if node.op.name == "CONCATENATION" and _has_activation(node):
            return None
        if not any(m.sole_producer(inputs[i]) or stored(m, inputs[i]) for i in positions):
            return None
        for i in positions:
            inputs[i] = quantized(m, inputs[i], m.output.type)
        return emit_like(m, node, inputs, [m.output.type])


def _exactly_quantized(m: Match, value: Value, like: TensorType) -> Value | None:
    if not value.const:
        return None
    rounded = quantized(m, value, like)
    return rounded if np.array_equal(real_values(rounded).astype(np.float32), value.array) else None
