"""Runs of Canonical ops that ONNX has as one."""

from __future__ import annotations

import math
from typing import Any

from moco_nb.canonical import ops
from moco_nb.ir import Node, Value
from moco_nb.rewrite import Replacement
from moco_nb.targets.onnx.site import NATIVE_FLOATS, Site, writes

_EPSILON = 2**-10
"""Some runtimes refuse zero. This and one less it are exact in float16."""


def _per_channel(constant: Value, x: Value) -> bool:
    sizes = (1,) * (x.rank - constant.rank) + constant.shape
    return sizes == (1, x.shape[1], *[1] * (x.rank - 2))


@writes(ops.Add)
def batch_normalization(t: Site, *_: Value) -> Replacement:
    """onnxruntime keeps this in its blocked layout, where a Mul and an Add would leave it."""
    if t.output.dtype not in NATIVE_FLOATS or not (added := t.split_constant(t.match.node)):
        return None
    if not (scaled := t.split_constant(t.producer(added[0], "Mul", sole=True))):
        return None
    (x, scale), offset = scaled, added[1]
    if len(x.type.shape or ()) < 3 or not (_per_channel(scale, x) and _per_channel(offset, x)):
        return None
    statistics = (t.b.fill([x.static_dim(1)], n, x.dtype) for n in (0, 1 - _EPSILON))
    vectors = (t.b.reshape(value, [-1]) for value in (scale, offset))
    return t.become("BatchNormalization", x, *vectors, *statistics, epsilon=_EPSILON)


def _with_number(t: Site, node: Node | None) -> tuple[Value, float] | None:
    """The operands of a node that adds or multiplies by one number."""
    if (pair := t.split_constant(node)) and pair[1].type.size == 1:
        x, number = pair
        if x.dtype in NATIVE_FLOATS and number.rank <= len(x.type.shape or ()):
            return x, float(number.item)
    return None


@writes(ops.Clip)
def hard_sigmoid(t: Site, x: Value, *, low: float, high: float) -> Replacement:
    """clip(x * alpha + beta, 0, 1)."""
    if (low, high) == (0, 1) and (added := _with_number(t, t.producer(x, "Add", sole=True))):
        x, alpha = _with_number(t, t.producer(added[0], "Mul", sole=True)) or (added[0], 1.0)
        return t.become("HardSigmoid", x, alpha=alpha, beta=added[1])
    return None


@writes(ops.Mul)
def scaled_hard_sigmoid(t: Site, *_: Any) -> Replacement:
    """clip(x + 3, 0, 6) / 6, with any numbers that span 0 to 1."""
    if not (scaled := _with_number(t, t.match.node)):
        return None
    clipped, alpha = scaled
    if not (clip := t.producer(clipped, "Clip", sole=True)):
        return None
    x, low, high = clip.inputs
    added = _with_number(t, t.producer(x, "Add", sole=True))
    if added and low.item == 0 and math.isclose(high.item * alpha, 1, rel_tol=1e-7):
        return t.become("HardSigmoid", added[0], alpha=alpha, beta=added[1] * alpha)
    return None


@writes(ops.Squeeze)
def pick_one(t: Site, x: Value, *, axes: tuple[int, ...]) -> Replacement:
    """A slice of one element, squeezed away, is a Gather."""
    cut = t.producer(x, "Slice", sole=True)
    if cut and len(axes) == 1 and all(value.const for value in cut.inputs[1:]):
        source, starts, _, sliced_axes = cut.inputs[:4]
        size, (start, *_) = source.shape[axes[0]], starts.ints
        if tuple(sliced_axes.ints) == axes and (isinstance(size, int) or start in (0, -1)):
            return t.become("Gather", source, t.int64(start), axis=axes[0])
    return None
