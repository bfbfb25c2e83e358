"""What the rules that write ONNX ops share about their operands."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.ir import Node, Value
from moco_nb.rewrite import Match


def int64(m: Match, operand: Value | Iterable[int] | int) -> Value:
    """A shape or index operand, which ONNX takes only as int64. A narrowing cast is undone."""
    if not isinstance(operand, Value):
        return m.b.const(np.array(operand, np.int64))
    cast = m.producer(operand, onnx["Cast"])
    holds_sizes = operand.elements is not None and None not in operand.elements.flat
    if cast and cast.inputs[0].dtype == "int64" and holds_sizes:
        operand = cast.inputs[0]
    return m.b.cast(operand, "int64")


def transposed(m: Match, x: Value, perm: Iterable[int]) -> Value:
    """The operand with its axes permuted. Weights keep their name."""
    moved = m.b.transpose(x, perm)
    if moved.const:
        moved.name = x.name
    return moved


def split_constant(node: Node | None) -> tuple[Value, Value] | None:
    """The computed and the constant operand of a commutative node, if it has one of each."""
    if node is None or sum(bool(value.const) for value in node.inputs) != 1:
        return None
    computed, constant = node.inputs[:: 1 if node.inputs[1].const else -1]
    return computed, constant
