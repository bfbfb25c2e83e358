"""Branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self, TypeAlias

from moco_nb.canonical.movement import Movement
from moco_nb.canonical.registry import define, require
from moco_nb.ir import Graph, Op, Rule, TensorType, Value, dims
from moco_nb.ir.declaration import Trait
from moco_nb.ir.emitter import StateAxis, flattened

Values: TypeAlias = Sequence[Value]


def _control(signature: str, description: str, types: Rule, *traits: Trait) -> Op:
    """Defines an op whose outputs have the types that `types` finds in its two regions."""

    def rule(part: str, *inputs: Value, regions: Sequence[Graph] = ()) -> list[Any]:
        require(len(regions) == 2, "it needs 2 regions, but has {}", len(regions))
        return [getattr(type_, part) for type_ in types(*regions)]

    rules = {"shape": partial(rule, "shape"), "dtype": partial(rule, "dtype")}
    return define(signature, description, "control", "any", traits=traits, folds=False, **rules)


If = _control(
    "If(condition: bool, *arguments?: any)",
    "Runs one of the regions then and else on the arguments. The condition is a scalar.",
    lambda a, b: [x.type.widen(y.type) for x, y in zip(a.outputs, b.outputs, strict=True)],
)
While = _control(
    "While(*operands: any)",
    "Runs the region body while the region condition gives true. Both take the operands: the "
    "state, then the invariants. The body gives the next state, whose shapes may change.",
    lambda condition, body: [value.type for value in body.inputs[: len(body.outputs)]],
    Trait.DATA_DEPENDENT_SHAPE,
)


class Control(Movement):
    """The builder's methods for branches and loops."""

    def cond(
        self, condition: Value, then: Callable[[Self], Values], otherwise: Callable[[Self], Values]
    ) -> Values:
        """Emits an If. Each branch is called with a builder, and may use any outer value."""
        if condition.const:
            return (then if condition.item else otherwise)(self)
        regions, captured = _close([self._trace(branch, []) for branch in (then, otherwise)])
        require(len({len(r.outputs) for r in regions}) == 1, "its branches differ in their outputs")
        return self.emit(If, [self.scalar(condition), *captured], regions=regions)

    def while_loop(
        self,
        condition: Callable[..., Value],
        body: Callable[..., Values],
        state: Values,
        region: Graph | None = None,
    ) -> Values:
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
            if (found := set(_changed_axes(step))) <= changing:
                break
            changing |= found
        test = self._trace(lambda b, *values: [b.scalar(condition(b, *values))], types)
        regions, captured = _close([test, step])
        return self.emit(While, [*state, *captured], regions=regions)

    def _trace(self, function: Callable[..., Values], types: list[TensorType]) -> Graph:
        """What the function emits for inputs of these types. It may still use outer values."""
        inner = self.child()
        inner._typed_regions = self._typed_regions
        inputs = [Value(type_, basis="inferred") for type_ in types]
        outputs = inner.build(function, *inputs)
        nodes = [n for n in flattened(inner.nodes) if not all(v.const for v in n.outputs)]
        return Graph(inputs, nodes, outputs).pruned()


def _changed_axes(body: Graph) -> Iterator[StateAxis]:
    """The sizes and ranks of its state that a loop's body does not provably give back."""
    for i, (before, after) in enumerate(zip(body.inputs, body.outputs)):
        old, either = before.type.shape, before.type.widen(after.type).shape
        if old is not None and either is None:
            yield i, None
        yield from ((i, axis) for axis, n in enumerate(either or ()) if n != before.shape[axis])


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
        nodes = [node.with_inputs(inner) for node in region.nodes]
        outputs = [inner.get(v, v) for v in region.outputs]
        closed.append(Graph([*region.inputs, *inner.values()], nodes, outputs))
    return tuple(closed), list(captured)
