"""A runner is a graph that describes a model, and a way to run that model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from moco_nb import extensions
from moco_nb.canonical import infer, interpreter
from moco_nb.errors import MALFORMED, MocoError
from moco_nb.ir import Array, Graph, Value
from moco_nb.ir.dtypes import numpy_dtype
from moco_nb.targets.profile import Profile
from moco_nb.verify.dataflow import live_part
from moco_nb.verify.running.jobs import CannotRun, Job, Run, RunFailed, complaint
from moco_nb.verify.running.process import process_for

Feed = list[Array]
"""An array for each input of a graph."""
Tensors = dict[Value, Array]

INTERPRETER = "moco_nb's interpreter"


class Workspace(TemporaryDirectory[str]):
    """What the runners of one verification share: a temporary folder, and a limit on each run."""

    def __init__(self, timeout: float) -> None:
        super().__init__(prefix="moco_nb-")
        self.timeout, self._numbers = timeout, dict[object, int]()

    def path_for(self, owner: object) -> Path:
        """A path that is the same each time, so that all signatures of a model run one file."""
        return Path(self.name, str(self._numbers.setdefault(owner, len(self._numbers))))


class Runner:
    """Runs a graph of any dialect in the interpreter."""

    profile: Profile | None = None
    quantized_stage: Graph | None = None
    """For a result that we quantised, its graph in Canonical as the quantiser left it."""
    has_stand_in = False
    """Whether the interpreter gave an output, other than state, that the runtime hides."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.runtime = graph, INTERPRETER
        self.notes: list[str] = []

    @cached_property
    def _lowered(self) -> tuple[Graph, dict[Value, Value]]:
        """The graph in Canonical, and for each of its values the one that it stands for."""
        graph = self.graph
        pending = {n.op.dialect for n in graph.walk() if n.lowered is None and not n.blocker}
        if dialects := pending & set(extensions.DIALECTS):
            for name in dialects:
                extensions.dialect(name)
            graph = infer(graph)
        return live_part(graph), dict(zip(graph.producers, self.graph.producers))

    @property
    def canonical(self) -> Graph:
        """The part of the graph that its outputs need, in Canonical."""
        return self._lowered[0]

    def interpret(self, feed: Feed, observe: interpreter.Observer | None = None) -> list[Array]:
        """Runs the graph in the interpreter. `observe` sees its values, among others."""
        try:
            graph, own = self._lowered
            observer = observe and (lambda value, array: observe(own.get(value, value), array))
            return interpreter.run(graph, feed, observer)
        except MocoError as error:
            raise CannotRun(complaint(error)) from None
        except (*MALFORMED, MemoryError) as error:
            raise RunFailed(complaint(error)) from None

    def outputs(self, feed: Feed, continues: bool = False) -> list[Array]:
        """Runs the model. If the call `continues` the last, state inside the runtime is kept."""
        return self.interpret(feed)

    def inner(self, feed: Feed, values: Sequence[Value]) -> Tensors:
        """Runs the model, and gives as many of these inner tensors as can be seen."""
        wanted, seen = set(values), Tensors()
        self.interpret(feed, lambda value, x: seen.update({value: x} if value in wanted else {}))
        return seen

    def fall_back(self, reason: str) -> bool:
        """Changes to the interpreter, and says whether that is a change."""
        runtime, self.runtime = self.runtime, INTERPRETER
        if runtime != INTERPRETER:
            self.notes.append(f"{runtime} cannot run the model ({reason}), so {INTERPRETER} did.")
        return runtime != INTERPRETER

    def interpreted(self) -> Self:
        """A runner of the same model that uses the interpreter."""
        other = copy(self)
        other.runtime, other.notes = INTERPRETER, []
        return other


class NativeRunner(Runner):
    """Runs a model in the runtime of its profile, or in TensorFlow if it has none."""

    def __init__(self, graph: Graph, profile: Profile | None, workspace: Workspace) -> None:
        super().__init__(graph)
        self.profile, self._workspace = profile, workspace
        self.runtime = profile.runtime if profile else "TensorFlow"
        self._package = profile.package if profile else "tensorflow"
        self._exposed: tuple[object, Callable[[Feed], Tensors]] | None = None
        if not find_spec(self._package):
            self.notes.append(f"{self._package} is not installed, so {INTERPRETER} ran instead.")
            self.runtime = INTERPRETER
        for value in (*graph.inputs, *graph.outputs) if profile else ():
            if numpy_dtype(value.type.dtype or "bool").isbuiltin != 1:
                self.fall_back(f"it takes no {value.dtype} arrays")

    def _note_order(self, key: str | None, keys: Sequence[str]) -> None:
        """Says what runs in place of the file, if `key` is not the first of its signatures."""
        is_limited = self.profile and self.profile.wants("run_first_signature")
        if is_limited and key in keys[1:] and self.runtime != INTERPRETER:
            limit = f"{self.runtime} runs only the first signature of a file"
            self.notes.append(f"{limit}, so it was given a copy in which this one is first.")

    def inner(self, feed: Feed, values: Sequence[Value]) -> Tensors:
        """The runtime keeps the model open until other tensors are asked for."""
        try:
            if not self._exposed or self._exposed[0] != (self.runtime, values):
                self._exposed = (self.runtime, values), self._expose(values)
            return self._exposed[1](feed)
        except RunFailed as error:
            self.notes.append(f"Inner tensors are from {INTERPRETER}, not {self.runtime}: {error}.")
            return super().inner(feed, values)

    def _expose(self, values: Sequence[Value]) -> Callable[[Feed], Tensors]:
        """Makes a function that runs the model and gives these inner tensors."""
        return partial(super().inner, values=values)

    def _in_child(self, job: Job) -> Run:
        return partial(process_for(self._package).run, job, timeout=self._workspace.timeout)
