"""Branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

from moco_nb.canonical.movement import Movement
from moco_nb.canonical.registry import common_dtype, define, require
from moco_nb.ir import Graph, Op, Shape, TensorType, Value, dims
from moco_nb.ir.declaration import Trait
from moco_nb.ir.emitter import StateAxis, flattened
from moco_nb.ir.lowering import Rule


def _if_types(then: Graph, otherwise: Graph) -> list[TensorType]:
    return [a.type.widen(b.type) for a, b in zip(then.outputs, otherwise.outputs, strict=True)]


def _while_types(condition: Graph, body: Graph) -> list[TensorType]:
    return [value.type for value in body.inputs[: len(body.outputs)]]


def _control(signature: str, description: str, types: Rule, *traits: Trait) -> Op:
    def outputs(regions: Sequence[Graph]) -> Any:
        require(len(regions) == 2, "it needs 2 regions, but has {}", len(regions))
        return types(*regions)

    return define(
        signature,
        description,
        "control",
        traits=traits,
        shape=lambda *inputs, regions=(): [type_.shape for type_ in outputs(regions)],
        dtype=lambda *inputs, regions=(): [type_.dtype for type_ in outputs(regions)],
        folds=False,
    )


If = _control(
    "If(condition: bool, *arguments?: any)",
    "Runs one of the regions then and else on the arguments. The condition is a scalar.",
    _if_types,
)
While = _control(
    "While(*operands: any)",
    "Runs the region body while the region condition gives true. Both take the operands: the "
    "state, then the invariants. The body gives the next state, whose shapes may change.",
    _while_types,
    Trait.DATA_DEPENDENT_SHAPE,
)


class Control(Movement):
    def cond(
        self,
        condition: Value,
        then: Callable[[Self], Sequence[Value]],
        otherwise: Callable[[Self], Sequence[Value]],
    ) -> Sequence[Value]:
        """Emits an If. Each branch is called with a builder, and may use any outer value."""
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
        """Emits a While. Both functions take `(builder, *state)`, and may use any outer value.

        A size of the state is kept only if the body provably gives it back. Any other is made
        dynamic, and the body traced again. An outer loop does the same to this one, so the sizes
        found to change are remembered under the source's `region`, or nesting would cost 2**depth.
        """
        changing = self.regions_seen.changing_axes.setdefault(region, set()) if region else set()
        while True:
            types = [_in_every_turn(value.type, i, changing) for i, value in enumerate(state)]
            step = self._trace(body, types)
            require(len(step.outputs) == len(state), "its body does not give its state back")
            pairs = list(zip(step.inputs, step.outputs))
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


def _in_every_turn(type_: TensorType, position: int, changing: set[StateAxis]) -> TensorType:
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
