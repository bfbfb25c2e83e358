"""Turns TF1's dataflow control, its frames and its Switch and Merge pairs, into While and If."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from moco_nb.dialects.tf.lower.control import SWITCHES
from moco_nb.errors import InvalidModel, UsageError
from moco_nb.importers.tensorflow.definitions import (
    Body,
    Definition,
    Tensor,
    check_nesting,
    ordered,
)
from moco_nb.ir.names import UniqueNames

Definitions: TypeAlias = dict[str, Definition]
Guard: TypeAlias = frozenset[tuple[Tensor, int]]
"""The values that predicates must have for a tensor to be computed."""

_REFERENCE_FORMS = {f"Ref{op}": op for op in ("Enter", "Exit", "Merge", "NextIteration", "Switch")}
_ALWAYS: Guard = frozenset()


def structure(definitions: Definitions) -> None:
    """Adds a While for each frame and an If for each cond; Exit and Merge then read those."""
    for definition in definitions.values():
        definition.op = _REFERENCE_FORMS.get(definition.op, definition.op)
    if any(definition.op == "Merge" for definition in definitions.values()):
        names = UniqueNames(definitions)
        loops = [_close_frame(definitions, frame, names) for frame in _frames(definitions)]
        _close_branches(definitions, names)
        _fill_loops(definitions, loops)


class _Frame(NamedTuple):
    """The control nodes of one TF1 while loop, whose Enter nodes share a `frame_name`."""

    name: str
    enters: list[Definition]
    merges: list[Definition]
    switches: list[Definition]
    exits: list[tuple[Definition, Definition]]
    """Each Exit, with the Merge whose last value it gives."""


class _Loop(NamedTuple):
    """A While whose bodies are filled in once the conds inside them have become If nodes."""

    node: Definition
    parameters: list[Tensor]
    condition: Tensor
    results: list[Tensor]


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


def _close_frame(definitions: Definitions, frame: _Frame, names: UniqueNames) -> _Loop:
    """Cuts the frame's nodes off from the rest of the graph, with a While in their place."""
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
    node = Definition(
        names.claim(frame.name.removesuffix("/while_context").rstrip("/")),
        "While",
        [enter.types[0] for enter in enters],
        [enter.inputs[0] for enter in enters],
        [name for enter in enters for name in enter.controls],
    )
    definitions[node.name] = node
    position = {merge: index for index, merge in enumerate(frame.merges)}
    for exit_, merge in frame.exits:
        exit_.inputs, exit_.controls = [(node.name, position[merge])], []
    results = [merge.inputs[1] for merge in frame.merges]
    results += [(enter.name, 0) for enter in invariants]
    for switch in frame.switches:
        switch.op, switch.inputs = "IdentityN", [switch.inputs[0]] * 2
    for parameter in parameters:
        parameter.op, parameter.inputs, parameter.controls = "_Parameter", [], []
    return _Loop(node, [(p.name, 0) for p in parameters], conditions.pop(), results)


def _fill_loops(definitions: Definitions, loops: list[_Loop]) -> None:
    for loop in loops:
        given = [name for name, _ in loop.parameters]
        loop.node.bodies = [
            Body(loop.parameters, ordered(definitions, [n for n, _ in results], given), results)
            for results in ([loop.condition], loop.results)
        ]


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
        self.of_node: dict[str, Guard] = {}
        self.branches: list[_Branch] = []
        self.indices: set[Tensor] = set()
        """The predicates that are integers."""
        self._predicates: dict[str, Tensor] = {}
        self._unread: dict[tuple[Tensor, Guard, int], _Branch] = {}
        self._branch_of: dict[str, _Branch] = {}
        for node in ordered(definitions, definitions):
            self._close_branches_read_by(node)
            if node.op in SWITCHES:
                self._predicates[node.name] = _through_identities(definitions, node.inputs[1])
            if node.op == "_SwitchN":
                self.indices.add(self._predicates[node.name])
            guards = [*map(self.of_tensor, node.inputs), *[self.of_node[n] for n in node.controls]]
            if node.op == "Merge" and (count := len(node.inputs)) > 1:
                self.of_node[node.name] = self._merge(node, guards[:count]).union(*guards[count:])
            else:
                self.of_node[node.name] = _ALWAYS.union(*guards)
            check_nesting(len(self.of_node[node.name]))

    def of_tensor(self, tensor: Tensor) -> Guard:
        name, index = tensor
        if name in self._predicates:
            return self.of_node[name] | {(self._predicates[name], index)}
        return self.of_node[name]

    def _close_branches_read_by(self, node: Definition) -> None:
        """A later Merge may depend on `node`, so it cannot join an If that `node` reads."""
        for name in node.predecessors:
            branch = self._branch_of.get(name)
            if branch and self._unread.get(branch[:3]) is branch:
                del self._unread[branch[:3]]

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
        insides = [
            _inside(definitions, guards, results, (branch.predicate, side))
            for side, results in zip(order, sides)
        ]
        captured: dict[Tensor, None] = {}
        controls = [name for merge in merges for name in merge.controls]
        for results, inside in zip(sides, insides):
            read = [*results, *(tensor for step in inside.values() for tensor in step.inputs)]
            captured |= {tensor: None for tensor in read if tensor[0] not in inside}
            controls += [n for step in inside.values() for n in step.controls if n not in inside]
        bodies = []
        for results, inside in zip(sides, insides):
            given = [*controls, *(name for name, _ in captured if name not in inside)]
            steps = ordered(definitions, [name for name, _ in results], given)
            bodies.append(Body(list(captured), steps, results))
        scope = merges[0].name.rpartition("/")[0]
        types = [merge.types[0] for merge in merges]
        name, op = names.claim(scope or "cond"), "Case" if is_case else "If"
        node = Definition(name, op, types, [branch.predicate, *captured], controls, None, bodies)
        definitions[node.name], guards.of_node[node.name] = node, branch.guard
        for index, merge in enumerate(merges):
            merge.inputs, merge.controls = [(node.name, index)], []


def _inside(
    definitions: Definitions, guards: _Guards, results: list[Tensor], side: tuple[Tensor, int]
) -> Definitions:
    """The nodes that the results need and that run on this side only."""
    inside: Definitions = {}
    pending = [name for name, _ in results]
    while pending:
        name = pending.pop()
        if name not in inside and side in guards.of_node[name]:
            inside[name] = definitions[name]
            pending += inside[name].predecessors
    return inside
