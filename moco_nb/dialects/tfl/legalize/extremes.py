"""Keeps zeros, infinities and huge numbers from the LiteRT kernels that get them wrong."""

from __future__ import annotations

from moco_nb.canonical import Builder, ops
from moco_nb.ir import Value
from moco_nb.ir.dtypes import float_limits
from moco_nb.rewrite import Match, Replacement
from moco_nb.rewrite.bounds import bounds

_FLOAT32 = float_limits("float32")


def _with_negative_infinity(b: Builder, x: Value) -> Value:
    """Turns the least float32, to which arithmetic outside XNNPACK limits -inf, back into -inf.

    LEAKY_RELU has no such limit, and is fast. Other negative numbers change in their last bit.
    """
    return b.leaky_relu(x, 1 + 2**-23)


def _becomes_int8_kernel(m: Match) -> bool:
    source, readers = m.canonical_producer(m.inputs[0]), m.graph.consumers.get(m.output, ())
    if not source or source.op is not ops.Dequantize or source.inputs[0].dtype != "int8":
        return False
    results = [node.output.dtype for node in readers if node.op is ops.Quantize]
    return m.uses(m.output) == 1 and results == ["int8"]


def reciprocal_root_of_zero(m: Match) -> Replacement:
    """XNNPACK's RSQRT is NaN at zero, so it is only for operands that are known to be positive."""
    b, (x,) = m.b, m.inputs
    if x.dtype != "float32" or _becomes_int8_kernel(m):
        return None
    if bounds(m.canonical_producer, x).low >= _FLOAT32.smallest_normal:
        return None
    return b.neg(_with_negative_infinity(b, b.div(-1, b.sqrt(x))))
