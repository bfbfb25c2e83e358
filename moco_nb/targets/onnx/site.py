"""What the rules that write ONNX ops share."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from moco_nb.canonical import Builder
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.ir import Constant, Node, Op, Shape, TensorType, Value
from moco_nb.rewrite import Match, Replacement

Writer = Callable[..., Replacement]
"""Called as `(site, *inputs, **attrs)`. After the last None, a composite is decomposed."""
WRITERS: list[tuple[tuple[Op, ...], Writer]] = []
_Writer = TypeVar("_Writer", bound=Writer)

NATIVE_FLOATS = "float16", "float32"
"""For ops with only a float32 kernel: onnxruntime widens float16 by itself."""


def writes(*ops: Op) -> Callable[[_Writer], _Writer]:
    def register(writer: _Writer) -> _Writer:
        WRITERS.append((ops, writer))
        return writer

    return register


class Target(NamedTuple):
    """What all the nodes of one run share."""

    opset: int
    is_dynamic: bool
    """Whether the user asked for activations to be quantised as they come."""
    transposed: dict[tuple[Constant, tuple[int, ...]], Value]


class Site:
    """One Canonical node on its way to an opset. The nodes before it are ONNX's already."""

    def __init__(self, match: Match, target: Target) -> None:
        self.match, self.op, self.output = match, match.node.op, match.output
        self.opset, self.is_dynamic, self._transposed = target

    @property
    def b(self) -> Builder:
        return self.match.b

    def become(self, op_type: str, *inputs: Value | None, **attrs: Any) -> tuple[Value, ...]:
        """A node with the output types of the one being replaced."""
        return self.match.become(onnx[op_type], *inputs, **attrs, opset=self.opset)

    def emit_all(
        self, op_type: str, types: Iterable[TensorType], *inputs: Value | None, **attrs: Any
    ) -> tuple[Value, ...]:
        return self.b.emit_typed(onnx[op_type], inputs, {**attrs, "opset": self.opset}, types)

    def emit(
        self, op_type: str, dtype: str, shape: Shape | None, *inputs: Value | None, **attrs: Any
    ) -> Value:
        return self.emit_all(op_type, [TensorType.of(dtype, shape)], *inputs, **attrs)[0]

    def producer(self, value: Value, op_type: str, sole: bool = False) -> Node | None:
        find = self.match.sole_producer if sole else self.match.producer
        return find(value, onnx[op_type])

    def int64(self, operand: Value | Iterable[int] | int) -> Value:
        """A shape or index operand, which ONNX takes only as int64."""
        if not isinstance(operand, Value):
            return self.b.const(np.array(operand, np.int64))
        cast = self.producer(operand, "Cast")
        if cast and cast.inputs[0].dtype == "int64" and _holds_sizes(operand):
            operand = cast.inputs[0]
        return self.b.cast(operand, "int64")

    def transpose(self, x: Value, perm: Iterable[int]) -> Value:
        """Weights that several nodes share stay one constant in the file."""
        perm = tuple(perm)
        moved = self.b.transpose(x, perm)
        if not (x.const and moved.const):
            return moved
        moved.name = x.name
        return self._transposed.setdefault((x.const, perm), moved)

    def split_constant(self, node: Node | None) -> tuple[Value, Value] | None:
        """The computed and the constant operand of a commutative node."""
        if node is None or sum(bool(value.const) for value in node.inputs) != 1:
            return None
        computed, constant = node.inputs[:: 1 if node.inputs[1].const else -1]
        return computed, constant


def _holds_sizes(value: Value) -> bool:
    return value.elements is not None and None not in value.elements.flat
