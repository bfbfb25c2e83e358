"""Writes dynamic quantisation as onnxruntime's own tools do, since it fuses just that pattern."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from moco_nb.canonical import ops
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.ir import TensorType, Value
from moco_nb.ir.empty import EMPTY
from moco_nb.ir.integer_signs import constant_with_other_sign
from moco_nb.ir.op import Attrs
from moco_nb.passes.integer_products import byte_weights
from moco_nb.rewrite import Match, Replacement
from moco_nb.targets.fitting import window_of
from moco_nb.targets.integer_limits import MOST_BYTE_PRODUCTS
from moco_nb.targets.legalizer import Rules, TargetMatch
from moco_nb.targets.onnx.spatial import geometry_attributes
from moco_nb.targets.onnx.unsigned import may_saturate

rules = Rules()
write_integer_products = rules.as_pass(
    "write_integer_products", "Writes products of bytes as MatMulInteger or ConvInteger."
)


def _bytes_behind(m: Match, value: Value) -> Value | None:
    cast = m.producer(value, ops.Cast)
    return cast.inputs[0] if cast and cast.inputs[0].dtype == "uint8" else None


def _centred_bytes(m: Match, x: Value) -> tuple[Value, Value] | None:
    """The bytes and their one zero point, if `x` is their difference."""
    if not (centred := m.producer(x, ops.Sub)):
        return None
    levels, zero_point = (_bytes_behind(m, value) for value in centred.inputs)
    return (levels, zero_point) if levels and zero_point and zero_point.shape == () else None


@rules.rule(ops.Conv, only=["float32"])
def conv_integer(m: TargetMatch, x: Value, weights: Value, bias: Value | None) -> Replacement:
    """The kernel takes uint8 weights with one zero point."""
    data, stored, padding = _centred_bytes(m, x), byte_weights(m, weights), m.attrs["padding"]
    if not data or not stored or padding == "same" or m.attrs["channels_last"]:
        return None
    (integers,), offsets = stored.inputs, stored.attrs["quantization"].zero_points
    if np.ptp(offsets) or math.prod(weights.static_shape[1:]) > MOST_BYTE_PRODUCTS:
        return None
    if integers.dtype == "int8":
        integers, offsets = constant_with_other_sign(integers), offsets + 128
    inputs = data[0], integers, data[1], m.b.const(np.uint8(offsets.flat[0]))
    attrs = geometry_attributes(window_of(m), padding) | {"group": m.attrs["groups"]}
    y = _as_float(m, "ConvInteger", inputs, attrs)
    return y + m.b.along(bias, 1, y.rank) if bias else y


def _as_float(m: Match, operator: str, inputs: Sequence[Value], attrs: Attrs = EMPTY) -> Value:
    types = [TensorType.of("int32", m.output.shape)]
    return m.b.cast(m.b.emit_typed(onnx[operator], inputs, attrs, types)[0], "float32")


@rules.rule(ops.Dense, only=["float32"])
def matmul_integer(m: TargetMatch, x: Value, weights: Value, bias: Value | None) -> Replacement:
    """Weights whose products could saturate without VNNI are held as uint8, as in QDQ form."""
    data, stored = _centred_bytes(m, x), byte_weights(m, weights)
    if not data or not stored or weights.static_dim(1) > MOST_BYTE_PRODUCTS:
        return None
    (integers,), offsets = stored.inputs, stored.attrs["quantization"].zero_points
    is_checked = "unsigned_weights" not in m.options.skip_passes
    if integers.dtype == "int8" and is_checked and may_saturate(integers.array):
        integers, offsets = constant_with_other_sign(integers), offsets + 128
    matrix = m.b.transpose(integers, (1, 0))
    matrix.name = stored.inputs[0].name
    offsets = offsets if np.ptp(offsets) else offsets.flat[0]
    inputs = data[0], matrix, data[1], m.b.const(np.asarray(offsets, integers.dtype))
    y = _as_float(m, "MatMulInteger", inputs)
    return y + bias if bias else y
