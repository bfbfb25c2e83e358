"""Keeps the arithmetic of onnxruntime's dynamic quantisation in float, where casts add nothing."""

from __future__ import annotations

import math

from moco_nb.canonical import Trait, ops, ops_with
from moco_nb.ir import Node, Value
from moco_nb.ir.dtypes import INTEGERS, value_range
from moco_nb.rewrite import Match, Replacement, RulePass
from moco_nb.rewrite.bounds import bounds

round_products_once = RulePass(
    "round_products_once",
    "Computes in float an exact integer product that is then cast to float.",
    lambda graph: ops.Dequantize in graph.ops or ops.Floor in graph.ops,
)
"""It runs before the simplifications, while `exact_product`'s nodes are as it wrote them."""
skip_whole_casts = RulePass("skip_whole_casts", "Drops casts of whole floats to integers and back.")
_ROUNDING, _DEEPEST = ops_with(Trait.ROUNDING), 6
_BYTES = "int8", "uint8"


@round_products_once.rule(ops.Cast)
def exact_product_as_float(m: Match) -> Replacement:
    """The cast rounds to 24 bits, so the product need not be taken a few bits at a time."""
    node = m.producer(0)
    if not node or node.role != "exact product" or m.output.dtype != "float32":
        return None
    is_in_parts = node.op is ops.Add
    while node and node.op in (ops.Add, ops.Mul, ops.Cast):
        node = m.producer(node.inputs[0])
    if not node or node.op not in (ops.MatMul, ops.Conv):
        return None
    lowest_bits = m.producer(node.inputs[0], ops.Sub)
    if is_in_parts and not lowest_bits:
        return None
    return m.b.redo(node, lowest_bits.inputs[0]) if is_in_parts and lowest_bits else [node.output]


@round_products_once.rule(ops.Cast)
def bias_after_cast(m: Match) -> Replacement:
    """onnxruntime's quantiser adds an integer bias to a convolution before it casts the sum."""
    total = m.producer(0, ops.Add)
    product = total and m.producer(total.inputs[0])
    if not total or not product or product.role != "exact product" or m.output.dtype != "float32":
        return None
    return None if total.role else m.b.add(*[m.b.cast(x, "float32") for x in total.inputs])


def byte_weights(m: Match, weights: Value) -> Node | None:
    """The Dequantize that makes these weights, if it only takes a zero point from stored bytes."""
    node = m.producer(weights, ops.Dequantize)
    if not node or not node.inputs[0].const or node.inputs[0].dtype not in _BYTES:
        return None
    given = node.attrs["quantization"]
    return node if not given.block_size and not given.axis and (given.scales == 1).all() else None


def is_whole(m: Match, x: Value, depth: int = 0) -> bool:
    """Whether the few nodes before a float tensor show that it holds only whole numbers."""
    if not (node := m.producer(x)):
        return bool(x.const and x.const.size == 1 and float(x.item).is_integer())
    if node.op in _ROUNDING or (node.op is ops.Cast and node.inputs[0].dtype in INTEGERS):
        return True
    limits = (node.attrs.get(end, 0.0) for end in ("low", "high"))
    keeps_whole = node.op in (ops.Add, ops.Sub, ops.Clip, ops.Relu) and depth < _DEEPEST
    if not keeps_whole or not all(math.isinf(n) or float(n).is_integer() for n in limits):
        return False
    return all(is_whole(m, operand, depth + 1) for operand in node.inputs)


@skip_whole_casts.rule(ops.Cast)
def through_bytes(m: Match) -> Replacement:
    """Whole numbers within the range of a byte come back from it unchanged."""
    inner = m.producer(0, ops.Cast)
    if not inner or inner.output.dtype not in _BYTES or m.output.dtype != "float32":
        return None
    (x,), (least, most) = inner.inputs, value_range(inner.output.dtype)
    if x.dtype != "float32" or not is_whole(m, x):
        return None
    low, high = bounds(m.producer, x)
    return [x] if least <= low and high <= most else None
