"""Nodes that still refer to each other by name, and the bodies that they form."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from moco_nb import limits
from moco_nb.errors import InvalidModel, LimitExceeded
from moco_nb.ir import TensorType

Tensor: TypeAlias = tuple[str, int]
"""A node's name, and which of its outputs."""


def parse_tensor(text: str) -> Tensor:
    name, colon, index = text.rpartition(":")
    is_indexed = colon and index.isascii() and index.isdigit() and len(index) < 10
    return (name, int(index)) if is_indexed else (text, 0)


def tensor_name(node: str, index: int) -> str:
    return f"{node}:{index}" if index else node


class Definition:
    """A validated NodeDef."""

    __slots__ = ("attrs", "bodies", "controls", "inputs", "name", "op", "types")

    def __init__(
        self,
        name: str,
        op: str,
        types: Iterable[TensorType],
        inputs: Iterable[Tensor] = (),
        controls: Iterable[str] = (),
        attrs: Mapping[str, Any] | None = None,
        bodies: Sequence[Body] = (),
    ) -> None:
        self.name, self.op, self.types = name, op, list(types)
        self.inputs, self.controls = list(inputs), list(controls)
        self.attrs, self.bodies = attrs or {}, bodies

    @property
    def predecessors(self) -> list[str]:
        return [name for name, _ in self.inputs] + self.controls


class Body:
    """A function, or a part of a graph. Its steps are in an order in which they can run."""

    def __init__(
        self,
        parameters: Sequence[Tensor],
        steps: Sequence[Definition],
        results: Sequence[Tensor],
        function: str = "",
    ) -> None:
        self.parameters, self.steps, self.results = parameters, steps, results
        self.function = function
        inner = [body for step in steps for body in step.bodies]
        self.size: int = len(steps) + len(results) + sum(body.size for body in inner)
        self.depth: int = max((body.depth + 1 for body in inner), default=0)
        check_nesting(self.depth)
        check_size(self.size)


def check_size(size: int) -> None:
    if size > limits.NODES:
        raise LimitExceeded(
            f"With its functions inlined the model has over {limits.NODES} nodes, the limit."
        )


def check_nesting(depth: int) -> None:
    if depth > limits.NESTING:
        raise LimitExceeded(
            f"Calls, branches and loops are nested over {limits.NESTING} deep, the limit."
        )


def ordered(
    definitions: Mapping[str, Definition], roots: Iterable[str], given: Collection[str] = ()
) -> list[Definition]:
    """The roots and what they depend on, short of the `given` nodes, each after its own inputs."""
    order, done = [], set(given)
    for root in roots:
        if root in done:
            continue
        path = {root: iter(definitions[root].predecessors)}
        while path:
            name = next(reversed(path))
            earlier = next((p for p in path[name] if p not in done), None)
            if earlier is None:
                path.popitem()
                done.add(name)
                order.append(definitions[name])
            elif earlier in path:
                raise _cycle(list(path), earlier)
            else:
                path[earlier] = iter(definitions[earlier].predecessors)
    return order


def _cycle(path: list[str], start: str) -> InvalidModel:
    names = [repr(name) for name in (start, *path[path.index(start) :][::-1])]
    shown = names if len(names) <= 12 else [*names[:10], "...", names[-1]]
    return InvalidModel(f"The graph has a cycle that is not a loop: {' -> '.join(shown)}.")
