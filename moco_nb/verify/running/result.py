"""Runs a result in its own runtime, from the file that it saves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from moco_nb.formats.files import save_atomically
from moco_nb.importers import import_graph, open_source
from moco_nb.ir import Array, Graph, Model, Value
from moco_nb.ir.names import UniqueNames, bare
from moco_nb.ir.provenance import Selection
from moco_nb.result import Result
from moco_nb.rewrite import Log
from moco_nb.targets import profile_for
from moco_nb.targets.profile import Profile
from moco_nb.targets.tflite.outputs import copy_read_outputs
from moco_nb.verify.running.jobs import CannotRun, Job
from moco_nb.verify.running.runner import INTERPRETER, Feed, NativeRunner, Runner, Workspace


class _FileRunner(NativeRunner):
    """Runs the signature `key` of a file that we wrote. If the interpreter stands in, it reads the
    file back, so that the writer is checked too."""

    profile: Profile

    def __init__(
        self, graph: Graph, key: str, path: Path, profile: Profile, workspace: Workspace
    ) -> None:
        super().__init__(graph, profile, workspace)
        selection = Selection(signature=key if profile.format.has_signatures else None)
        self._job = Job(profile.format.name, str(path), graph.output_names, selection)
        if profile.wants("run_first_signature"):  # Such a runtime reads no signature's names.
            self._job = self._job._replace(io_names=(graph.input_names, graph.output_names))
        self._inner_state: list[Array] = []
        """While the interpreter stands in, the state that the file keeps inside itself."""

    @cached_property
    def _read_back(self) -> Runner:
        return Runner(import_graph(open_source(self._job.path), self._job.selection))

    def outputs(self, feed: Feed, continues: bool = False) -> list[Array]:
        names = self.graph.output_names
        if self.runtime == INTERPRETER:
            if not continues:
                read = self._read_back.graph
                self._inner_state = [read.first_state[n] for n in read.input_names[len(feed) :]]
            outputs = self._read_back.outputs([*feed, *self._inner_state])
            self._inner_state = outputs[len(names) :]
            return outputs[: len(names)]
        results = self._in_child(self._job)(dict(zip(self.graph.input_names, feed)), continues)
        if missing := [name for name in names if name not in results]:
            raise CannotRun(f"the file has no output named {missing[0]!r}")
        return [results[name] for name in names]


class ResultRunner(_FileRunner):
    """Runs one signature of a result. Inner tensors come from a second file, as its outputs."""

    def __init__(self, result: Result, workspace: Workspace) -> None:
        path = workspace.path_for(result.model).with_suffix(f".{result.options.to}")
        if not path.exists():
            result.save(path)
        self._key, self.quantized_stage = result.signature, result.stages.get("quantized")
        super().__init__(result.graph, self._key, path, profile_for(result.options), workspace)
        self._note_order(self._key, list(result.model.signatures))

    def _expose(self, values: Sequence[Value]) -> Callable[[Feed], dict[Value, Array]]:
        graph, profile = self.graph, self.profile
        is_native = self.runtime != INTERPRETER
        is_dynamic = not all(value.is_static for value in graph.inputs)
        if is_native and is_dynamic and profile.wants("hide_dynamic_inner_tensors"):
            raise CannotRun("with dynamic shapes it frees them early")
        shown = set(graph.outputs)
        extra = [value for value in values if value not in shown]
        unique = UniqueNames(map(bare, (*graph.input_names, *graph.output_names)))
        names = [*graph.output_names, *(unique.claim("inner") for _ in extra)]
        graph = graph.replace(outputs=(outputs := [*graph.outputs, *extra]), output_names=names)
        if profile.wants("copy_read_outputs"):
            graph = copy_read_outputs.run(graph, Log())
        path = self._workspace.path_for(self).with_suffix(f".{profile.format.name}")
        save_atomically(path.parent, profile.format.write(Model({self._key: graph}), path.name))
        runner = _FileRunner(graph, self._key, path, profile, self._workspace)
        runner.runtime = self.runtime

        def tensors(feed: Feed) -> dict[Value, Array]:
            seen = dict(zip(outputs, runner.outputs(feed)))
            return {value: seen[value] for value in values}

        return tensors
