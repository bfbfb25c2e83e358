"""Branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

from moco_nb.canonical.movement import Movement
from moco_nb.canonical.registry import common_dtype, define, require
from moco_nb.ir import Graph, Shape, TensorType, Value, dims
from moco_nb.ir.emitter import flattened

_Axis = tuple[int, int | None]
"""A position in a loop's state, and an axis of that tensor, or None for its rank."""


def _if_types(*_: Value, regions: tuple[Graph, ...]) -> list[TensorType]:
    then, otherwise = regions
    return [a.type.widen(b.type) for a, b in zip(then.outputs, otherwise.outputs, strict=True)]


def _while_types(*_: Value, regions: tuple[Graph, ...]) -> list[TensorType]:
    body = regions[1]
    return [value.type for value in body.inputs[: len(body.outputs)]]


If, While = (
    define(
        name,
        "control",
        shape=lambda *inputs, types=types, **attrs: [t.shape for t in types(*inputs, **attrs)],
        dtype=lambda *inputs, types=types, **attrs: [t.dtype for t in types(*inputs, **attrs)],
        folds=False,
    )
    for name, types in (("If", _if_types), ("While", _while_types))
)
"""If: (a bool scalar, *arguments), with the regions then and else, which take the arguments.

While: (*state, *invariants), with the regions condition and body, which take both. The condition
gives a bool scalar; the body gives the next state, whose shapes may change. The outputs are the
last state."""


class Control(Movement):
    def cond(
        self,
        condition: Value,
        then: Callable[[Self], Sequence[Value]],
        otherwise: Callable[[Self], Sequence[Value]],
    ) -> Sequence[Value]:
        """Each branch gets a builder of its own, and may use any value from outside."""
        if condition.const:
            return (then if condition.item else otherwise)(self)
        regions, captured = _close([self._trace(branch, []) for branch in (then, otherwise)])
        require(len({len(r.outputs) for r in regions}) == 1, "its branches differ in their outputs")
        return self.emit(If, [self.scalar(condition), *captured], regions=regions)

    def while_loop(
        self,
        condition: Callable[..., Value],
        body: Callable[..., Sequence[Value]],
        state: Sequence[Value],
        region: Graph | None = None,
    ) -> Sequence[Value]:
        """Both functions are called as `(builder, *state)`, and may use any value from outside.

        A size of the state is kept only if the body provably gives it back. Each other size is
        opened, and the body traced again. An outer loop does the same to this one, so the sizes
        found to change are remembered under the source's `region`, or nesting would cost 2**depth.
        """
        changing: set[_Axis] = self.findings.setdefault((While, region), set()) if region else set()
        while True:
            types = [_opened(value.type, i, changing) for i, value in enumerate(state)]
            step = self._trace(body, types)
            pairs = list(zip(step.inputs, step.outputs, strict=True))
            for pair in pairs:
                common_dtype(*pair)
            found = {
                (i, axis)
                for i, (before, after) in enumerate(pairs)
                for axis in _changed_axes(before.type.shape, after.type.shape)
            }
            if found <= changing:
                break
            changing |= found
        test = self._trace(lambda b, *values: [b.scalar(condition(b, *values))], types)
        regions, captured = _close([test, step])
        return self.emit(While, [*state, *captured], regions=regions)

    def _trace(self, function: Callable[..., Sequence[Value]], types: list[TensorType]) -> Graph:
        inner = self.child()
        inner._typed_regions = self._typed_regions
        inputs = [Value(type_, basis="inferred") for type_ in types]
        outputs = inner.build(function, *inputs)
        nodes = [n for n in flattened(inner.nodes) if not all(v.const for v in n.outputs)]
        return Graph(inputs, nodes, outputs).pruned()


def _changed_axes(before: Shape | None, after: Shape | None) -> list[int | None]:
    if before is None:
        return []
    if after is None or len(before) != len(after):
        return [None]
    return [axis for axis, (old, new) in enumerate(zip(before, after)) if old != new]


def _opened(type_: TensorType, position: int, changing: set[_Axis]) -> TensorType:
    """The type that a piece of state has in every turn, given the one that it starts with."""
    if type_.shape is None or (position, None) in changing:
        return TensorType.of(type_.dtype, None, type_.quantization)
    sizes = enumerate(type_.shape)
    shape = tuple(dims.unknown() if (position, axis) in changing else n for axis, n in sizes)
    return TensorType.of(type_.dtype, shape, type_.quantization)


def _close(regions: list[Graph]) -> tuple[tuple[Graph, ...], list[Value]]:
    """Makes the outer values that any region uses into extra inputs of them all."""
    captured: dict[Value, None] = {}
    for region in regions:
        own = {*region.inputs, *region.producers}
        captured |= {v: None for v in region.use_counts if v and not v.const and v not in own}
    closed = []
    for region in regions:
        inner: dict[Any, Value] = {v: Value(v.type, v.name, basis="inferred") for v in captured}
        for outer, value in inner.items():
            value.elements = outer.elements
        nodes = [n.replace(inputs=tuple(inner.get(v, v) for v in n.inputs)) for n in region.nodes]
        outputs = [inner.get(v, v) for v in region.outputs]
        closed.append(Graph([*region.inputs, *inner.values()], nodes, outputs))
    return tuple(closed), list(captured)
