"""Small questions that many rules ask."""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import Trait, ops, ops_with
from moco_nb.ir import Array, Node, Value
from moco_nb.ir.constant import unbroadcast
from moco_nb.ir.dtypes import FLOATS

ELEMENTWISE = ops_with(Trait.ELEMENTWISE)
LAYERS = ops_with(Trait.WEIGHTED)
REDUCTIONS = ops_with(Trait.REDUCTION)
RESHAPES = ops_with(Trait.RESHAPE) - {ops.Identity}
_LARGEST_MASK = 2**22


def at_hand(value: Value) -> Array | None:
    """A constant's data, if reading it computes nothing and it is not a large weight."""
    const = value.const
    return const.numpy() if const and not const.steps and const.size <= 2**16 else None


def is_all(value: Value, number: float) -> bool:
    """Whether the value is a constant whose elements all equal the number."""
    const = value.const
    is_cheap = const and const.size and (not const.steps or const.size <= _LARGEST_MASK)
    if not is_cheap or (array := value.array).flat[0] != number:
        return False
    return bool((unbroadcast(array) == number).all())


def scalar(value: Value) -> float | None:
    """The number in a constant that has one element."""
    return value.item if value.const and value.const.size == 1 and value.dtype != "string" else None


def is_finite(const: Value | None) -> bool:
    """Whether a constant that a fold computed has not overflowed. An absent one has not."""
    return const is None or bool(np.isfinite(const.array).all())


def is_float(value: Value) -> bool:
    """Whether the value is known to have a floating-point dtype."""
    return value.type.dtype in FLOATS


def either_order(node: Node) -> list[tuple[Value, ...]]:
    """The two operands: in both orders if the op is commutative, and else in their own."""
    is_commutative = Trait.COMMUTATIVE in node.op.traits
    return [node.inputs, node.inputs[::-1]] if is_commutative else [node.inputs]


def with_constant(node: Node) -> tuple[Value, Value] | None:
    """The run-time and the constant operand of `x op c`, where `c` does not widen `x`."""
    x, const = node.inputs
    if x.const and Trait.COMMUTATIVE in node.op.traits:
        x, const = const, x
    return (x, const) if const.const and not x.const and x.shape == node.output.shape else None
