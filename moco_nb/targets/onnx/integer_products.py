"""Writes dynamic quantisation as onnxruntime's own tools do, since it fuses just that pattern."""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import ops
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.ir import TensorType, Value
from moco_nb.ir.integer_signs import constant_with_other_sign
from moco_nb.passes.integer_products import byte_weights
from moco_nb.rewrite import Match, Replacement
from moco_nb.targets.integer_limits import MOST_BYTE_PRODUCTS
from moco_nb.targets.legalizer import Rules, TargetMatch
from moco_nb.targets.onnx.unsigned import may_saturate

rules = Rules()
write_integer_products = rules.as_pass(
    "write_integer_products", "Writes products of bytes as MatMulInteger."
)


def _bytes_behind(m: Match, value: Value) -> Value | None:
    cast = m.producer(value, ops.Cast)
    return cast.inputs[0] if cast and cast.inputs[0].dtype == "uint8" else None


@rules.rule(ops.Dense, only=["float32"])
def matmul_integer(m: TargetMatch, x: Value, weights: Value, bias: Value | None) -> Replacement:
    """Weights whose products could saturate without VNNI are held as uint8, as in QDQ form."""
    centred, stored = m.producer(x, ops.Sub), byte_weights(m, weights)
    if not centred or not stored or weights.static_dim(1) > MOST_BYTE_PRODUCTS:
        return None
    levels, zero_point = (_bytes_behind(m, value) for value in centred.inputs)
    if not levels or not zero_point or zero_point.shape != ():
        return None
    (integers,), offsets = stored.inputs, stored.attrs["quantization"].zero_points
    is_checked = "unsigned_weights" not in m.options.skip_passes
    if integers.dtype == "int8" and is_checked and may_saturate(integers.array):
        integers, offsets = constant_with_other_sign(integers), offsets + 128
    matrix = m.b.transpose(integers, (1, 0))
    matrix.name = stored.inputs[0].name
    offsets = offsets if np.ptp(offsets) else offsets.flat[0]
    inputs = levels, matrix, zero_point, m.b.const(np.asarray(offsets, integers.dtype))
    types = [TensorType.of("int32", m.output.shape)]
    y = m.b.cast(m.b.emit_typed(onnx["MatMulInteger"], inputs, {}, types)[0], "float32")
    return y + bias if bias else y
