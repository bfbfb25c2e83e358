"""Nodes that still refer to each other by name, put in order and given structured control flow.

TF1's frames become While nodes, and its Switch and Merge pairs become If or Case nodes.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from moco_nb.dialects.tf.lower.control import SWITCHES
from moco_nb.errors import InvalidModel, UsageError
from moco_nb.importers import check_nesting, check_size
from moco_nb.ir import TensorType
from moco_nb.ir.empty import EMPTY
from moco_nb.ir.graph import reachable
from moco_nb.ir.names import UniqueNames

Tensor: TypeAlias = tuple[str, int]
"""A node's name, and which of its outputs."""
Tensors: TypeAlias = list[Tensor]
Definitions: TypeAlias = "dict[str, Definition]"
Guard: TypeAlias = frozenset[tuple[Tensor, int]]
"""The values that predicates must have for a tensor to be computed."""

_REFERENCE_FORMS = {f"Ref{op}": op for op in ("Enter", "Exit", "Merge", "NextIteration", "Switch")}


def parse_tensor(text: str) -> Tensor:
    name, colon, index = text.rpartition(":")
    is_indexed = colon and index.isascii() and index.isdigit() and len(index) < 10
    return (name, int(index)) if is_indexed else (text, 0)


def tensor_name(node: str, index: int) -> str:
    return f"{node}:{index}" if index else node


class Definition:
    """A validated NodeDef. Its inputs and bodies are filled in once it is needed."""

    __slots__ = ("attrs", "bodies", "controls", "inputs", "name", "op", "types")

    def __init__(
        self, name: str, op: str, types: list[TensorType], attrs: Mapping[str, Any] = EMPTY
    ) -> None:
        self.name, self.op, self.types, self.attrs = name, op, types, attrs
        self.inputs: Tensors = []
        self.controls: list[str] = []
        self.bodies: list[Body] = []

    @property
    def predecessors(self) -> list[str]:
        """The names of the nodes that must run before this one."""
        return [name for name, _ in self.inputs] + self.controls


class Body:
    """A function, or a part of a graph. Its steps are in an order in which they can run."""

    def __init__(
        self, parameters: Tensors, steps: list[Definition], results: Tensors, function: str = ""
    ) -> None:
        self.parameters, self.steps, self.results = parameters, steps, results
        self.function = function
        inner = [body for step in steps for body in step.bodies]
        self.size: int = len(steps) + len(results) + sum(body.size for body in inner)
        self.depth: int = max((body.depth + 1 for body in inner), default=0)
        check_nesting(self.depth)
        check_size(self.size)


def ordered(
    definitions: Mapping[str, Definition], roots: Iterable[str], given: Collection[str] = ()
) -> list[Definition]:
    """The roots and what they depend on, short of the `given` nodes, each after its own inputs."""
    order, done = [], set(given)
    for root in roots:
        path = {} if root in done else {root: iter(definitions[root].predecessors)}
        while path:
            name = next(reversed(path))
            for earlier in path[name]:
                if earlier in path:
                    raise _cycle(list(path), earlier)
                if earlier not in done:
                    path[earlier] = iter(definitions[earlier].predecessors)
                    break
            else:
                path.popitem()
                done.add(name)
                order.append(definitions[name])
    return order


def _cycle(path: list[str], start: str) -> InvalidModel:
    names = [repr(name) for name in (start, *path[path.index(start) :][::-1])]
    shown = names if len(names) <= 12 else [*names[:10], "...", names[-1]]
    return InvalidModel(f"The graph has a cycle that is not a loop: {' -> '.join(shown)}.")


def structure(definitions: Definitions) -> None:
    """Adds a While for each frame and an If for each cond; Exit and Merge then read those."""
    for definition in definitions.values():
        definition.op = _REFERENCE_FORMS.get(definition.op, definition.op)
    if any(definition.op == "Merge" for definition in definitions.values()):
        names = UniqueNames(definitions)
        loops = [_close_frame(definitions, frame, names) for frame in _frames(definitions)]
        _close_branches(definitions, names)
        # Only now that the conds inside a loop are If nodes can its steps be put in order.
        for loop in loops:
            given = [name for name, _ in loop.bodies[0].parameters]
            for i, body in enumerate(loop.bodies):
                steps = ordered(definitions, [name for name, _ in body.results], given)
                loop.bodies[i] = Body(body.parameters, steps, body.results)


class _Frame(NamedTuple):
    """The control nodes of one TF1 while loop, whose Enter nodes share a `frame_name`."""

    name: str
    enters: list[Definition]
    merges: list[Definition]
    switches: list[Definition]
    exits: list[tuple[Definition, Definition]]
    """Each Exit, with the Merge whose last value it gives."""


def _frames(definitions: Definitions) -> list[_Frame]:
    frames: dict[str, _Frame] = {}
    frame_of: dict[str, _Frame] = {}

    def having(op: str) -> list[Definition]:
        return [definition for definition in definitions.values() if definition.op == op]

    for enter in having("Enter"):
        name = enter.attrs["frame_name"]
        frame_of[enter.name] = frames.setdefault(name, _Frame(name, [], [], [], []))
        frame_of[enter.name].enters.append(enter)
    for merge in having("Merge"):
        merge.inputs.sort(key=lambda tensor: definitions[tensor[0]].op == "NextIteration")
        if [definitions[name].op for name, _ in merge.inputs] == ["Enter", "NextIteration"]:
            frame_of[merge.name] = frame_of[merge.inputs[0][0]]
            frame_of[merge.name].merges.append(merge)
    for switch in having("Switch"):
        (data, _), (predicate, _) = switch.inputs
        if definitions[predicate].op == "LoopCond" and data in frame_of:
            frame_of[switch.name] = frame_of[data]
            frame_of[data].switches.append(switch)
    for exit_ in having("Exit"):
        switch = definitions[_through_identities(definitions, exit_.inputs[0])[0]]
        if switch.op == "Switch" and switch.name in frame_of:
            frame_of[switch.name].exits.append((exit_, definitions[switch.inputs[0][0]]))
    return [frame for frame in frames.values() if frame.merges]


def _close_frame(definitions: Definitions, frame: _Frame, names: UniqueNames) -> Definition:
    """Cuts the frame's nodes off from the rest of the graph, with an empty While in their place."""
    conditions = {switch.inputs[1] for switch in frame.switches}
    if not frame.exits:
        raise UsageError(
            f"A tensor inside the loop {frame.name!r} cannot be an output. Name one after the loop."
        )
    if len(conditions) != 1 or any(merge.op != "Merge" for _, merge in frame.exits):
        raise InvalidModel(
            f"The loop {frame.name!r} does not have one condition for all its state."
        )
    starts = [definitions[merge.inputs[0][0]] for merge in frame.merges]
    started = set(starts)
    invariants = [enter for enter in frame.enters if enter not in started]
    enters, parameters = [*starts, *invariants], [*frame.merges, *invariants]
    name = names.claim(frame.name.removesuffix("/while_context").rstrip("/"))
    node = definitions[name] = Definition(name, "While", [enter.types[0] for enter in enters])
    node.inputs = [enter.inputs[0] for enter in enters]
    node.controls = [control for enter in enters for control in enter.controls]
    position = {merge: index for index, merge in enumerate(frame.merges)}
    for exit_, merge in frame.exits:
        exit_.inputs, exit_.controls = [(node.name, position[merge])], []
    results = [merge.inputs[1] for merge in frame.merges]
    results += [(enter.name, 0) for enter in invariants]
    for switch in frame.switches:
        switch.op, switch.inputs = "IdentityN", [switch.inputs[0]] * 2
    for parameter in parameters:
        parameter.op, parameter.inputs, parameter.controls = "_Parameter", [], []
    state = [(parameter.name, 0) for parameter in parameters]
    node.bodies = [Body(state, [], list(conditions)), Body(state, [], results)]
    return node


def _through_identities(definitions: Definitions, tensor: Tensor) -> Tensor:
    seen = set()
    while definitions[tensor[0]].op == "Identity" and tensor not in seen:
        seen.add(tensor)
        tensor = definitions[tensor[0]].inputs[0]
    return tensor


class _Branch(NamedTuple):
    """Merges that can be the outputs of one If or Case, their inputs in the order of its sides."""

    predicate: Tensor
    guard: Guard
    sides: int
    merges: list[Definition]


class _Guards:
    """When each node runs, and which Merges belong together."""

    def __init__(self, definitions: Definitions) -> None:
        self._definitions = definitions
        self.of_node: dict[str, Guard] = {}
        self.branches: list[_Branch] = []
        self.indices: set[Tensor] = set()
        """The predicates that are integers."""
        self._predicates: dict[str, Tensor] = {}
        self._unread: dict[tuple[Tensor, Guard, int], _Branch] = {}
        self._branch_of: dict[str, _Branch] = {}
        for node in ordered(definitions, definitions):
            # A later Merge may depend on this node, so it cannot join an If that this node reads.
            for branch in filter(None, map(self._branch_of.get, node.predecessors)):
                if self._unread.get(branch[:3]) is branch:
                    del self._unread[branch[:3]]
            if node.op in SWITCHES:
                self._predicates[node.name] = _through_identities(definitions, node.inputs[1])
            if node.op == "_SwitchN":
                self.indices.add(self._predicates[node.name])
            guards = [*map(self.of_tensor, node.inputs), *[self.of_node[n] for n in node.controls]]
            if node.op == "Merge" and (count := len(node.inputs)) > 1:
                guards[:count] = [self._merge(node, guards[:count])]
            self.of_node[node.name] = frozenset().union(*guards)
            check_nesting(len(self.of_node[node.name]))

    def of_tensor(self, tensor: Tensor) -> Guard:
        guard, predicate = self.of_node[tensor[0]], self._predicates.get(tensor[0])
        return guard | {(predicate, tensor[1])} if predicate else guard

    def inside(self, results: Tensors, side: tuple[Tensor, int]) -> Definitions:
        """The nodes that the results need and that run on this side only."""

        def on_side(names: Iterable[str]) -> list[str]:
            return [name for name in names if side in self.of_node[name]]

        roots = on_side(name for name, _ in results)
        found = reachable(roots, lambda name: on_side(self._definitions[name].predecessors))
        return {name: self._definitions[name] for name in found}

    def _merge(self, merge: Definition, guards: list[Guard]) -> Guard:
        """Adds the Merge to the branch whose sides it joins, and gives the guard that remains."""
        shared, count = guards[0].intersection(*guards), len(guards)
        for predicate, _ in sorted(guards[0] - shared):
            sides = [dict(guard - shared).get(predicate, -1) for guard in guards]
            if sorted(sides) == list(range(count)):
                if (key := (predicate, shared, count)) not in self._unread:
                    self._unread[key] = _Branch(*key, [])
                    self.branches.append(self._unread[key])
                self._branch_of[merge.name] = self._unread[key]
                self._unread[key].merges.append(merge)
                merge.inputs = [tensor for _, tensor in sorted(zip(sides, merge.inputs))]
                break
        return shared


def _close_branches(definitions: Definitions, names: UniqueNames) -> None:
    """Puts an If or a Case before each group of Merges, the innermost first."""
    guards = _Guards(definitions)
    for branch in sorted(guards.branches, key=lambda branch: -len(branch.guard)):
        merges = branch.merges
        is_case = branch.predicate in guards.indices
        order = range(branch.sides) if is_case else (1, 0)
        sides = [[merge.inputs[side] for merge in merges] for side in order]
        name = names.claim(merges[0].name.rpartition("/")[0] or "cond")
        node = Definition(name, "Case" if is_case else "If", [merge.types[0] for merge in merges])
        node.controls = [control for merge in merges for control in merge.controls]
        insides, captured = [], dict[Tensor, None]()
        for side, results in zip(order, sides):
            inside = guards.inside(results, (branch.predicate, side))
            read = [*results, *(tensor for step in inside.values() for tensor in step.inputs)]
            captured |= {tensor: None for tensor in read if tensor[0] not in inside}
            node.controls += [n for s in inside.values() for n in s.controls if n not in inside]
            insides.append(inside)
        for results, inside in zip(sides, insides):
            given = [*node.controls, *(name for name, _ in captured if name not in inside)]
            steps = ordered(definitions, [name for name, _ in results], given)
            node.bodies.append(Body(list(captured), steps, results))
        node.inputs = [branch.predicate, *captured]
        definitions[node.name], guards.of_node[node.name] = node, branch.guard
        for index, merge in enumerate(merges):
            merge.inputs, merge.controls = [(node.name, index)], []
