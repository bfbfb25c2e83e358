"""Operator fusion: runs of Canonical ops that ONNX has as one operator."""

from __future__ import annotations

import math

from moco_nb.canonical import ops
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.ir import Node, Value
from moco_nb.rewrite import Replacement
from moco_nb.targets.legalizer import Rules, TargetMatch
from moco_nb.targets.onnx.operands import int64, split_constant

rules = Rules()

_EPSILON = 2**-10
"""Some runtimes refuse zero. Both this and 1 minus it are exact in float16."""


def _per_channel(constant: Value, x: Value) -> bool:
    sizes = (1,) * (x.rank - constant.rank) + constant.shape
    return sizes == (1, x.shape[1], *[1] * (x.rank - 2))


@rules.optional(ops.Add)
def batch_normalization(m: TargetMatch) -> Replacement:
    """A per-channel scale and offset, written as a batch norm with neutral statistics."""
    if not m.has_kernel("BatchNormalization") or not (added := split_constant(m.node)):
        return None
    if not (scaled := split_constant(m.sole_producer(added[0], onnx["Mul"]))):
        return None
    (x, scale), offset = scaled, added[1]
    if len(x.type.shape or ()) < 3 or not (_per_channel(scale, x) and _per_channel(offset, x)):
        return None
    statistics = (m.b.fill([x.static_dim(1)], n, x.dtype) for n in (0, 1 - _EPSILON))
    vectors = (m.b.reshape(value, [-1]) for value in (scale, offset))
    return m.write("BatchNormalization", x, *vectors, *statistics, epsilon=_EPSILON)


def _with_number(m: TargetMatch, node: Node | None) -> tuple[Value, float] | None:
    """The operands of a node that adds or multiplies by one number."""
    if (pair := split_constant(node)) and pair[1].type.size == 1:
        x, number = pair
        if m.has_kernel("HardSigmoid") and number.rank <= len(x.type.shape or ()):
            return x, float(number.item)
    return None


@rules.optional(ops.Clip)
def hard_sigmoid(m: TargetMatch) -> Replacement:
    """Fuses clip(x * alpha + beta, 0, 1)."""
    (x,), low, high = m.inputs, m.attrs["low"], m.attrs["high"]
    if (low, high) == (0, 1) and (added := _with_number(m, m.sole_producer(x, onnx["Add"]))):
        x, alpha = _with_number(m, m.sole_producer(added[0], onnx["Mul"])) or (added[0], 1.0)
        return m.write("HardSigmoid", x, alpha=alpha, beta=added[1])
    return None


@rules.optional(ops.Mul)
def scaled_hard_sigmoid(m: TargetMatch) -> Replacement:
    """Fuses clip(x + 3, 0, 6) / 6, and the same with any numbers that span 0 to 1."""
    if not (scaled := _with_number(m, m.node)):
        return None
    clipped, alpha = scaled
    if not (clip := m.sole_producer(clipped, onnx["Clip"])):
        return None
    x, low, high = clip.inputs
    added = _with_number(m, m.sole_producer(x, onnx["Add"]))
    if added and low.item == 0 and math.isclose(high.item * alpha, 1, rel_tol=1e-7):
        return m.write("HardSigmoid", added[0], alpha=alpha, beta=added[1] * alpha)
    return None


@rules.optional(ops.Squeeze)
def pick_one(m: TargetMatch) -> Replacement:
    """A slice of one element, squeezed away, is a Gather."""
    (x,), axes = m.inputs, m.attrs["axes"]
    cut = m.sole_producer(x, onnx["Slice"])
    if cut and len(axes) == 1 and all(value.const for value in cut.inputs[1:]):
        source, starts, _, sliced_axes = cut.inputs[:4]
        size, (start, *_) = source.shape[axes[0]], starts.ints
        if tuple(sliced_axes.ints) == axes and (isinstance(size, int) or start in (0, -1)):
            return m.write("Gather", source, int64(m, start), axis=axes[0])
    return None
