"""Runs a result from the file that it saves, in its device's runtime where that can be used."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.util import find_spec

from moco_nb.formats.files import save_atomically
from moco_nb.importers import import_graph, open_source
from moco_nb.ir import Array, Model, Value
from moco_nb.ir.names import UniqueNames, bare
from moco_nb.ir.provenance import Extras, Selection
from moco_nb.result import Result
from moco_nb.rewrite import Log
from moco_nb.targets import profile_for
from moco_nb.targets.memory.arena import arena_of
from moco_nb.targets.memory.kernels import uncounted
from moco_nb.targets.profile import Profile
from moco_nb.targets.tflite.aliasing import copy_read_outputs
from moco_nb.verify.dataflow import without_stale_detections
from moco_nb.verify.running import draws
from moco_nb.verify.running.process import NOTE, Arrays, CannotRun, Job, Run, RunFailed, Unavailable
from moco_nb.verify.running.runners import (
    INTERPRETER,
    Feed,
    NativeRunner,
    Runner,
    Tensors,
    Workspace,
)


class ResultRunner(NativeRunner):
    """Runs one signature of a result. Inner tensors come from a second file, as its outputs."""

    profile: Profile

    def __init__(self, result: Result, workspace: Workspace) -> None:
        self._path = workspace.path_for(result.model).with_suffix(f".{result.options.to}")
        if not self._path.exists():
            result.save(self._path)
        self._key, self.quantized_stage = result.signature, result.stages.get("quantized")
        is_first = self._key == next(iter(result.model.signatures))
        super().__init__(result.graph, profile_for(result.options), is_first, workspace)
        self._model, self._device = result.model, result.options.device
        self._fixed = draws.with_stand_ins(self.graph, self.profile, result.options)
        self._has_untried_draws = self._fixed is not self.graph
        if self._device == "npu":
            self.notes.append(
                "No NPU ran the file: it was run on a CPU, as it is before compiling."
            )
        if not self.profile.package:
            lack = f"Python cannot call {self.profile.runtime}"
            self.notes.append(f"{lack}, so {INTERPRETER} read the file back and ran it.")

    def outputs(self, feed: Feed, continues: bool = False) -> list[Array]:
        """A file that draws is run once as it was saved, to see that its own operators run."""
        if self._has_untried_draws and self.runtime != INTERPRETER:
            self._has_untried_draws = False
            saved = self.job()._replace(path=str(self._path))
            self._in_child(saved)(self.named(feed), False)
        return without_stale_detections(self.graph, self._call(feed, continues, []))

    def _inner(self, feed: Feed, values: Sequence[Value]) -> Tensors:
        is_dynamic = not all(value.is_static for value in self.graph.inputs)
        if is_dynamic and self._needs("hide_dynamic_inner_tensors"):
            raise CannotRun("with dynamic shapes it frees them early")
        extra = [value for value in values if value not in self.graph.outputs]
        seen = dict(zip([*self.graph.outputs, *extra], self._call(feed, False, extra)))
        return {value: seen[value] for value in values}

    def _call(self, feed: Feed, continues: bool, extra: list[Value]) -> list[Array]:
        """The outputs, followed by the extra tensors."""
        feeds = self.named(feed)
        try:
            results = self._opened(extra)(feeds, continues)
        except RunFailed as error:
            if not self._leave_device(error, is_inner=bool(extra)):
                raise
            results = self._opened(extra)(feeds, continues)
        if not extra and NOTE in results and (note := str(results[NOTE])) not in self.notes:
            self.notes.append(note)
        try:
            return [results[name] for name in self._output_names(extra)]
        except KeyError as missing:
            raise CannotRun(f"the file has no output named {missing}") from None

    def _leave_device(self, error: RunFailed, is_inner: bool) -> bool:
        """Changes from a device's runtime to the next, unless its failure is the file's fault.

        A file for an NPU may hold operators that only the NPU's compiler takes.
        """
        is_excused = isinstance(error, Unavailable) or self._device == "npu"
        if (
            is_inner
            or not is_excused
            or self.runtime == INTERPRETER
            or not self._runtimes[0].module
        ):
            return False
        failed, successor = self._runtimes
        if not find_spec(successor.package):
            return self.fall_back(str(error))
        self._runtimes, self.runtime = [successor], successor.name
        self.notes.append(f"{failed.name} cannot run the model ({error}), so {self.runtime} did.")
        return True

    def _output_names(self, extra: Sequence[Value]) -> tuple[str, ...]:
        unique = UniqueNames(map(bare, (*self.graph.input_names, *self.graph.output_names)))
        return *self.graph.output_names, *(unique.claim("inner") for _ in extra)

    def job(self, values: Sequence[Value] = ()) -> Job:
        path, form, names = self._path, self.profile.format, self._output_names(values)
        model = self._model
        if values or self._fixed is not self.graph:
            graph = self._fixed.replace(outputs=[*self._fixed.outputs, *values], output_names=names)
            if self.profile.wants("copy_read_outputs"):
                graph = copy_read_outputs.run(graph, Log())
            path = self._workspace.path_for(self).with_suffix(path.suffix)
            model = Model({self._key: graph}, Extras())  # Metadata may number the old tensors.
            save_atomically(path.parent, form.write(model, path.name))
        selection = Selection(signature=self._key if form.has_signatures else None)
        job = Job(form.name, str(path), names, selection)
        if self.profile.device_runner or self._needs("run_first_signature"):
            # Such a runtime may read no signature's names.
            job = job._replace(io_names=(self.graph.input_names, names))
        # It must start in the arena that the header states, unless that leaves kernels out.
        if self._device == "micro" and not values and not uncounted(self.graph):
            job = job._replace(arena=arena_of(model).size)
        return job

    def _open(self, values: Sequence[Value]) -> Run:
        job = self.job(values)
        if self.runtime == INTERPRETER:
            return _read_back(job)
        return self._in_child(job._replace(runner=self._runtimes[0].module))


def _read_back(job: Job) -> Run:
    """Opens a file in the interpreter, so that the writer is checked too when that stands in."""
    model, state = Runner(import_graph(open_source(job.path), job.selection)), list[Array]()

    def run(feeds: Arrays, continues: bool) -> Arrays:
        if not continues:  # The state that the file keeps inside comes after its own inputs.
            state[:] = [model.graph.first_state[n] for n in model.graph.input_names[len(feeds) :]]
        outputs = model.outputs([*feeds.values(), *state])
        state[:] = outputs[len(job.wanted) :]
        return dict(zip(job.wanted, outputs))

    return run
