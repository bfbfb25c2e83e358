"""What the whole model does with its resource variables, in branches and loops too."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from moco_nb import limits
from moco_nb.formats.flatbuffer_reader import damaged
from moco_nb.importers.tflite.model_file import ModelFile, Operator

Handles = Mapping[int, str]
Arguments = tuple[tuple[int, str], ...]
"""The position of each argument that is a handle, with its variable."""


class Call(NamedTuple):
    """How variables pass through a branch or a loop: as values, in place of their handles."""

    handles: Arguments = ()
    variables: tuple[str, ...] = ()
    """The variables whose values are extra arguments."""
    returns_variables: bool = False
    """Whether their values are extra results too, as they are of all but a loop's condition."""


class Accesses:
    """What a subgraph does with variables, with all that it calls."""

    def __init__(self) -> None:
        self.handles: dict[int, str] = {}
        """The variable that each resource tensor stands for, by the tensor's index."""
        self.used: dict[str, None] = {}
        """The variables that it reads or assigns, in order."""
        self.assigned: set[str] = set()
        self.restored: set[str] = set()
        """The variables into which it loads a checkpoint, which `assigned` does not count."""

    def include(self, inner: Accesses) -> None:
        self.used |= inner.used
        self.assigned |= inner.assigned
        self.restored |= inner.restored


class _ChosenAtRunTime(Exception):
    """A handle goes somewhere that it cannot be followed."""


def _handle_arguments(operator: Operator, handles: Handles) -> Arguments:
    """The variables whose handles an op passes to its subgraphs, by their parameters' positions."""
    arguments = operator.inputs[operator.op.name == "IF" :]
    return tuple((position, handles[i]) for position, i in enumerate(arguments) if i in handles)


class Variables:
    """Finds which variable each resource handle stands for, and which variables ever change."""

    def __init__(self, model: ModelFile) -> None:
        self._model = model
        self._found: dict[tuple[int, Arguments], Accesses] = {}
        self._depth = 0
        self.typical_tensors: dict[str, tuple[int, int]] = {}
        """For each variable, the subgraph and index of a tensor that has its type."""
        operators = [operator for listed in model.operators for operator in listed]
        once = [operator for operator in operators if operator.op.name == "CALL_ONCE"]
        self.initialisers = sorted({index for operator in once for index in operator.subgraphs})
        """The subgraphs that run once, before the first call."""
        self.are_followed = any(operator.op.name == "VAR_HANDLE" for operator in operators)
        """Whether there are variables, and it is known which one each handle stands for."""
        called = {index for operator in operators for index in operator.subgraphs}
        signed = {0, *(table["subgraph_index"] for table in model.root["signature_defs"])}
        self.changing: set[str] = set()
        """The variables that some signature assigns, other than from a checkpoint."""
        try:
            for index in sorted(signed | (set(range(len(model.operators))) - called)):
                self.changing |= self.accesses(index, ()).assigned
            for index in self.initialisers:
                self.accesses(index, ())
        except _ChosenAtRunTime:
            self.are_followed = False

    def restores_constants(self, subgraph: int) -> bool:
        """Whether the subgraph loads a checkpoint into variables that are otherwise constants."""
        return not self.accesses(subgraph, ()).restored <= self.changing

    def accesses(self, subgraph: int, arguments: Arguments) -> Accesses:
        """`arguments` says which of the subgraph's parameters are handles."""
        if not self.are_followed:
            return Accesses()
        if (key := (subgraph, arguments)) not in self._found:
            if self._depth > limits.NESTING or len(self._found) > limits.NODES:
                raise _ChosenAtRunTime
            self._depth += 1
            self._found[key] = self._follow(subgraph, arguments)
            self._depth -= 1
        return self._found[key]

    def call(self, operator: Operator, handles: Handles) -> tuple[Call, set[str]]:
        """How an op passes variables to its subgraphs, and which of them it may assign."""
        arguments, inner = _handle_arguments(operator, handles), Accesses()
        for subgraph in operator.subgraphs:
            inner.include(self.accesses(subgraph, arguments))
        return Call(arguments, tuple(inner.used), True), inner.assigned | inner.restored

    def _follow(self, subgraph: int, arguments: Arguments) -> Accesses:
        parameters = enumerate(self._model.subgraph(subgraph)["inputs"])
        found, given = Accesses(), dict(arguments)
        found.handles = {i: given[at] for at, i in parameters if at in given}
        from_checkpoint: set[int] = set()
        for operator in self._model.operators[subgraph]:
            name, inputs = operator.op.name, operator.inputs
            is_restore = operator.attrs.get("custom_code", "").startswith("FlexRestore")
            if is_restore or not from_checkpoint.isdisjoint(inputs):
                from_checkpoint.update(operator.outputs)
            if name == "VAR_HANDLE":
                found.handles |= dict.fromkeys(operator.outputs, _name(operator))
            elif name in ("READ_VARIABLE", "ASSIGN_VARIABLE"):
                tensors, is_assignment = (*inputs, *operator.outputs), name == "ASSIGN_VARIABLE"
                if (len(inputs), len(tensors)) != (1 + is_assignment, 2):
                    raise damaged(f"a {name} has the wrong number of tensors")
                if inputs[0] not in found.handles:
                    raise _ChosenAtRunTime
                variable = found.handles[inputs[0]]
                found.used[variable] = None
                self.typical_tensors.setdefault(variable, (subgraph, tensors[1]))
                if is_assignment:
                    is_restored = inputs[1] in from_checkpoint
                    (found.restored if is_restored else found.assigned).add(variable)
            elif operator.subgraphs and name != "CALL_ONCE":
                self._follow_call(operator, found)
            elif not found.handles.keys().isdisjoint(inputs):
                raise _ChosenAtRunTime
        return found

    def _follow_call(self, operator: Operator, found: Accesses) -> None:
        """Every branch must give back the same handles, and a loop those that it was given."""
        arguments, is_loop = _handle_arguments(operator, found.handles), operator.op.name == "WHILE"
        returned = [dict(arguments)] if is_loop else []
        for position, subgraph in enumerate(operator.subgraphs):
            inner = self.accesses(subgraph, arguments)
            found.include(inner)
            if position or not is_loop:
                results = enumerate(self._model.subgraph(subgraph)["outputs"])
                returned.append({at: inner.handles[i] for at, i in results if i in inner.handles})
            elif inner.assigned or inner.restored:  # A loop's condition cannot give them back.
                raise _ChosenAtRunTime
        if any(handles != returned[0] for handles in returned):
            raise _ChosenAtRunTime
        outputs = enumerate(operator.outputs)
        found.handles |= {i: returned[0][at] for at, i in outputs if at in returned[0]}


def _name(handle: Operator) -> str:
    parts = handle.attrs.get("container"), handle.attrs.get("shared_name") or "variable"
    return "/".join(filter(None, parts))
