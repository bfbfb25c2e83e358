"""Runs the layers of onnxruntime's dynamic quantisation in XNNPACK's hybrid kernel, exactly."""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import ops
from moco_nb.canonical.quantization import UNIT
from moco_nb.ir import Value
from moco_nb.ir.integer_signs import constant_with_other_sign
from moco_nb.passes.integer_products import byte_weights, is_whole
from moco_nb.rewrite import Match, Replacement
from moco_nb.rewrite.bounds import bounds
from moco_nb.targets.legalizer import Rules

rules = Rules()
_FEWEST_INPUTS = 64
"""Two more columns would add over 3% to narrower weights."""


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
    offsets = stored.attrs["quantization"].zero_points
    if integers.dtype == "uint8":
        integers, offsets = constant_with_other_sign(integers), offsets - 128
    if offsets.any() or integers.array.min() < -127:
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
