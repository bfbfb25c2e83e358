"""Fuses QDQ patterns into integer kernels.

DEQUANTIZE sinks and QUANTIZE rises through the operators that only select elements. Where the two
meet they cancel, and where they enclose an operator it becomes an integer kernel.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.dialects.tfl.lower.operands import CLIPS
from moco_nb.ir import Node, Op, TensorType, Value
from moco_nb.ir.dtypes import SUB_BYTE, value_range
from moco_nb.ir.sharing import SMALL
from moco_nb.rewrite import Match, Replacement, RulePass
from moco_nb.targets.integer_kernels import BYTES, COMPUTES, IGNORES_SCALE, SELECTS, IntegerKernels
from moco_nb.targets.integer_signs import with_other_sign
from moco_nb.targets.tflite.quantized.tensors import (
    DEQUANTIZE,
    QUANTIZE,
    dequantized,
    integers_behind,
    is_activation,
    is_alike,
    on_integers,
    quantization_of,
    quantized,
    real_values,
    stored_like,
)
from moco_nb.targets.tflite.quantized.weights import (
    LAYERS,
    hybrid_kernel,
    integer_bias,
    move_weights,
    takes_weights,
)

_REARRANGING = "RESHAPE", "REVERSE_V2", "SLICE", "SPLIT", "SPLIT_V", "STRIDED_SLICE", "TRANSPOSE"
_CLAMP_LIMITS: dict[str, tuple[float, float]] = {"RELU": (0, math.inf), **CLIPS}
_UNFIT_SCALES = "the integer kernel of {} cannot bring its operands' scales to its result's"


def fusion_rules(kernels: IntegerKernels, hybrid: bool) -> RulePass:
    """The rules for one runtime's kernels, in the order in which they are tried."""
    rules, fusion = RulePass("integer_kernels", ""), _Fusion(kernels)
    rules.rule(*_ops(_REARRANGING))(move_weights)
    for op in _ops(kernels.hybrid if hybrid else ()):
        rules.rule(op)(hybrid_kernel)
    rules.rule(*_ops(kernels.with_role(SELECTS)))(fusion.sink_dequantize)
    rules.rule(*_ops(kernels.with_role(IGNORES_SCALE)))(fusion.read_integers)
    for rule in (fusion.requantize, fusion.integer_op, fusion.saturate, fusion.raise_quantize):
        rules.rule(QUANTIZE)(rule)
    return rules


def _ops(names: Iterable[str]) -> list[Op]:
    return [tfl[name] for name in names]


def _has_activation(node: Node) -> bool:
    return bool(node.attrs.get("fused_activation_function", "NONE") != "NONE")


def _float_positions(node: Node) -> list[int]:
    return [i for i, value in enumerate(node.inputs) if value and value.type.dtype == "float32"]


class _Fusion:
    def __init__(self, kernels: IntegerKernels) -> None:
        self._kernels = kernels

    def _has_kernel(self, m: Match, node: Node, dtype: str) -> bool:
        name = node.op.name
        is_accurate = self._kernels.operators[name].is_accurate
        if not self._kernels.has(name, dtype):
            m.fail(f"the runtime has no {dtype} kernel for {name}")
        elif is_accurate and not is_accurate(node, dtype):
            m.fail(f"the {dtype} kernel of {name} would be inexact at these sizes")
        else:
            return True
        return False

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

    def sink_dequantize(self, m: Match) -> Replacement:
        """Selects among the integers, and dequantises the result."""
        positions, inputs = _float_positions(m.node), list(m.inputs)
        first = next(filter(None, (integers_behind(m, inputs[i]) for i in positions)), None)
        if not first or not is_activation(first.type) or _has_activation(m.node):
            return None
        if not self._has_kernel(m, m.node, first.dtype):
            return None
        for i in positions:
            inputs[i] = integers_behind(m, inputs[i]) or _without_loss(m, inputs[i], first.type)
            if inputs[i] is None or not is_alike(inputs[i].type, first.type):
                return None
        types = [stored_like(value, first.type) for value in m.node.outputs]
        return [dequantized(m, value) for value in on_integers(m, m.node, inputs, types)]

    def read_integers(self, m: Match) -> Replacement:
        """Skips the DEQUANTIZE before an operator whose result does not depend on the scale."""
        x = integers_behind(m, m.inputs[0])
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
            if middle.dtype not in BYTES or not middle.quantization:
                return None
            neighbours = (x.type, type_) if m.uses(before.output) == 1 else (x.type,)
            if not any(is_alike(with_other_sign(middle), other) for other in neighbours):
                return None
        if is_alike(x.type, type_):
            return before.inputs
        if x.const and x.type.quantization:
            return quantized(m, m.b.const(real_values(x).astype(np.float32)), type_)
        is_possible = x.dtype == "float32" or (
            is_activation(x.type)
            and quantization_of(type_).axis is None
            and (x.dtype, type_.dtype) in self._kernels.requantizes
        )
        return m.become(QUANTIZE, x) if is_possible else None

    def _accepts(self, node: Node, operands: Iterable[Value], result: TensorType) -> bool:
        inputs = [quantization_of(value.type) for value in operands]
        kernel = self._kernels.operators[node.op.name]
        return kernel.accepts(result.dtype or "", inputs, quantization_of(result))

    def integer_op(self, m: Match) -> Replacement:
        """Makes one kernel of an operator, the DEQUANTIZE of each operand, and this QUANTIZE."""
        node, type_ = self._rounded_op(m, COMPUTES), m.output.type
        if node and node.op.name in LAYERS:
            return self._integer_layer(m, node)
        if not node or not (positions := _float_positions(node)):
            return None
        inputs = list(node.inputs)
        for i in positions:
            x = inputs[i] = integers_behind(m, inputs[i])
            if not x or x.dtype != type_.dtype or not is_activation(x.type):
                return None
        if not self._accepts(node, [inputs[i] for i in positions], type_):
            return m.fail(_UNFIT_SCALES.format(node.op.name))
        if type_.dtype == "int16" and node.op.name in ("ADD", "SUB"):
            return on_integers(m, node, inputs, [type_], pot_scale_int16=False)
        return on_integers(m, node, inputs, [type_])

    def _integer_layer(self, m: Match, node: Node) -> Replacement:
        layer, type_ = LAYERS[node.op.name], m.output.type
        inputs = [*node.inputs, None][: layer.bias + 1]
        x, weights = (integers_behind(m, inputs[i]) for i in (layer.data, layer.weights))
        if not x or not weights or x.dtype != type_.dtype or not is_activation(x.type):
            return None
        if x.dtype == "uint8" and weights.dtype != "uint8":
            x, type_ = quantized(m, x, with_other_sign(x.type)), with_other_sign(type_)
        if not takes_weights(layer, weights, x.dtype):
            return m.fail("the integer kernel does not take weights that are quantised like these")
        if not (bias := integer_bias(m, inputs[layer.bias], x, weights, layer)):
            return m.fail("the bias is not a constant that fits the accumulator")
        if not self._accepts(node, (x, weights), type_):
            return m.fail(_UNFIT_SCALES.format(node.op.name))
        inputs[layer.data], inputs[layer.weights], inputs[layer.bias] = x, weights, bias
        (y,) = on_integers(m, node, inputs, [type_])
        return y if type_ is m.output.type else quantized(m, y, m.output.type)

    def saturate(self, m: Match) -> Replacement:
        """Clips after rounding, or not at all where the type's own range does it."""
        node, type_ = m.sole_producer(0, *_ops(_CLAMP_LIMITS)), m.output.type
        if not node or node.output.dtype != "float32" or not is_activation(type_):
            return None
        (low, high), own = _CLAMP_LIMITS[node.op.name], quantization_of(type_)
        least, most = ((n - own.zero_point) * own.scale for n in value_range(m.output.dtype))
        y = quantized(m, node.inputs[0], type_)
        if low - own.scale / 2 < least and most < high + own.scale / 2:
            return y
        return on_integers(m, node, [y], [type_]) if self._rounded_op(m, COMPUTES) else None

    def raise_quantize(self, m: Match) -> Replacement:
        """Rounds the operands of a selecting operator instead of its result."""
        if not (node := self._rounded_op(m, SELECTS)):
            return None
        positions, inputs = _float_positions(node), list(node.inputs)
        if node.op.name == "CONCATENATION" and _has_activation(node):
            return None
        if not any(m.sole_producer(inputs[i]) or integers_behind(m, inputs[i]) for i in positions):
            return None
        for x in filter(None, (integers_behind(m, inputs[i]) for i in positions)):
            is_compact = x.dtype in SUB_BYTE or m.is_shared(x)
            if (
                x.const
                and x.const.size > SMALL
                and is_compact
                and not is_alike(x.type, m.output.type)
            ):
                return m.fail("the weights would be stored again, with the result's scale")
        for i in positions:
            inputs[i] = quantized(m, inputs[i], m.output.type)
        return on_integers(m, node, inputs, [m.output.type])


def _without_loss(m: Match, value: Value, like: TensorType) -> Value | None:
    """A constant quantised as `like` is, if that changes none of its values."""
    if not value.const:
        return None
    rounded = quantized(m, value, like)
    return rounded if np.array_equal(real_values(rounded).astype(np.float32), value.array) else None
