"""Runs the layers of onnxruntime's dynamic quantisation in XNNPACK's hybrid kernel, exactly."""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import ops
from moco_nb.canonical.quantization import UNIT
from moco_nb.ir import Value
from moco_nb.ir.integer_signs import constant_with_other_sign, shifted
from moco_nb.passes.integer_products import byte_weights, is_whole
from moco_nb.rewrite import Match, Replacement
from moco_nb.rewrite.bounds import bounds
from moco_nb.targets.legalizer import Rules

rules = Rules()
_FEWEST_INPUTS = 64
"""Two more columns would add over 3% to narrower weights."""


@rules.rule(ops.Dense, ops.Conv)
def signed_weights(m: Match, x: Value, weights: Value) -> Replacement:
    """XNNPACK expands stored weights for a float layer itself, but only from int8."""
    stored = byte_weights(m, weights)
    if not stored or stored.inputs[0].dtype != "uint8" or m.producer(x, ops.Dequantize):
        return None
    if m.is_shared(stored.inputs[0]):
        return m.fail("its weights have other users, so they would be stored twice")
    quantization = shifted(stored.attrs["quantization"], "int8")
    return m.redo(x, m.b.dequantize(constant_with_other_sign(stored.inputs[0]), quantization))


@rules.optional(ops.Dense)
def exact_hybrid_product(m: Match, x: Value, weights: Value, bias: Value | None) -> Replacement:
    """The kernel rounds each row on its own range, which loses nothing if that spans 255 steps.

    So the rows of bytes get two more columns, which hold the lowest and the highest byte, and
    whose weights are zero.
    """
    b, centred, stored = m.b, m.producer(x, ops.Sub), byte_weights(m, weights)
    if not centred or not stored or weights.static_dim(1) < _FEWEST_INPUTS:
        return None
    (levels, zero_point), (integers,) = centred.inputs, stored.inputs
    if zero_point.shape != () or not is_whole(m, x) or m.is_shared(integers):
        return None
    (low, high), middle = bounds(m.producer, levels), bounds(m.producer, zero_point)
    if high - low != 255 or not low <= middle.low <= middle.high <= high:
        return None
    is_symmetric = integers.dtype == "int8" and not stored.attrs["quantization"].zero_points.any()
    if not is_symmetric or integers.array.min() < -127:
        return m.fail("the hybrid kernel takes only symmetric weights above -128")
    if x not in (rows := m.cached(dict[Value, Value])):
        ends = np.array([0] * x.static_dim(-1) + [low, high], np.float32)
        wider = b.pad(levels, [(0, 0)] * (x.rank - 1) + [(0, 2)])
        rows[x] = wider - (zero_point - ends)
    padded = b.pad(integers, [(0, 0), (0, 2)])
    padded.name = stored.inputs[0].name
    y = m.redo(rows[x], b.dequantize(padded, UNIT), bias)
    b.nodes[-1].role = "hybrid"
    return y
