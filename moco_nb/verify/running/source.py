"""Runs the source of an imported graph in its own runtime, as it was when it was loaded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np

from moco_nb.importers import import_graph
from moco_nb.ir import Array, Graph, Value
from moco_nb.ir.names import bare
from moco_nb.ir.provenance import Selection
from moco_nb.ir.state import without_state
from moco_nb.options import TARGETS, Options
from moco_nb.targets import profile_for
from moco_nb.verify.running.jobs import Arrays, CannotRun, Job, Run, RunFailed, guarded
from moco_nb.verify.running.runner import INTERPRETER, Feed, NativeRunner, Tensors, Workspace
from moco_nb.verify.running.source_files import has_changed, write_model


class SourceRunner(NativeRunner):
    """Runs the file or the live object that `graph` was loaded from."""

    def __init__(self, graph: Graph, workspace: Workspace) -> None:
        self._origin = origin = graph.provenance
        assert origin.source
        self._source, self._traced = origin.source, origin.source.traces.get(origin.signature)
        self._stub = next((n.name for n in graph.walk() if "_tflite_op" in n.attrs), None)
        is_in_session = origin.format in ("saved_model", "meta_graph")
        self._variables = dict(origin.variable_nodes if is_in_session else origin.runtime_state)
        profile = profile_for(Options(origin.format)) if origin.format in TARGETS else None
        super().__init__(graph, profile, workspace)
        if origin.format == "keras" and self.runtime != INTERPRETER:
            self.runtime = "Keras"
        if self._source.data is None and not (self._source.files or self._traced):
            self.fall_back("it was left behind when the graph was pickled")
        self._note_order(origin.signature, origin.signatures)

    def fall_back(self, reason: str) -> bool:
        """A stub never falls back, as the interpreter would run the op that it stands for."""
        if self._stub:
            return False
        if self.runtime != INTERPRETER and has_changed(self._source):
            self.notes.append("The source's files have changed since it was loaded.")
        return super().fall_back(reason)

    @cached_property
    def _whole(self) -> Graph:
        """A flatbuffer's graph before any cut, since its runtime cannot cut it."""
        selection = self._origin.selection
        if self._source.importer != "tflite" or not (selection.cuts or selection.outputs):
            return self.graph
        return import_graph(self._source, Selection(signature=self._origin.signature))

    @cached_property
    def _job(self) -> Job:
        """The job that gives the outputs. Unless the source is live, it opens a copy of it."""
        origin, whole, asked = self._origin, self._whole, self._origin.selection
        selection = Selection(asked.inputs, signature=origin.signature, tags=origin.tags)
        own = without_state(whole, whole.provenance.runtime_state)
        job = Job(
            origin.format,
            "",
            self.graph.output_names,
            selection._replace(trusted=asked.trusted),
            io_names=(own.input_names, own.output_names),
            is_cut=bool(asked.cuts) or asked.outputs is not None,
            state=self.graph.state,
            variables=self._variables,
        )
        if self._traced:
            return job
        folder = self._workspace.path_for(self._source)
        path, checkpoint = write_model(origin, folder), origin.checkpoint and origin.checkpoint.name
        return job._replace(path=str(path), folder=str(folder), checkpoint=checkpoint or "")

    def _open(self, job: Job) -> Run:
        if not self._traced:
            return self._in_child(job)
        # A live object cannot be sent to another process.
        from moco_nb.verify.running.tensorflow import open_traced

        return partial(guarded, RunFailed, guarded(CannotRun, open_traced, self._traced, job))

    @cached_property
    def _run_outputs(self) -> Run:
        return self._open(self._job)

    @cached_property
    def _constants(self) -> Arrays:
        """What `constants=` replaced, which the source must be fed."""
        given = set(map(bare, self._origin.selection.constants))
        return {v.name: np.array(v.array) for v in self.graph.constants if bare(v.name) in given}

    def _call(self, run: Run, feed: Feed, continues: bool = False) -> Arrays:
        """A state inside the runtime is fed only if the runtime would not have that value."""
        feeds, inside = self._constants | dict(zip(self.graph.input_names, feed)), self._variables
        continues = continues and bool(inside) and inside.keys().isdisjoint(self._constants)
        for name in inside.keys() & feeds.keys():
            if continues or np.array_equal(feeds[name], self._whole.first_state.get(name, ())):
                del feeds[name]
        return run(feeds, continues)

    def outputs(self, feed: Feed, continues: bool = False) -> list[Array]:
        """The interpreter gives any output that the runtime does not show."""
        if self._stub:
            raise CannotRun(f"{self._stub!r} is a stub for a TFLite op, and computes nothing here")
        if self.runtime == INTERPRETER:
            return self.interpret(feed)
        results, names = self._call(self._run_outputs, feed, continues), self.graph.output_names
        if missing := [name for name in names if name not in results]:
            hidden = f"{self.runtime} does not show {missing[0]!r}"
            self.notes.append(f"{hidden}, so {INTERPRETER} gave it.")
            results = dict(zip(names, self.interpret(feed))) | results
            self.has_stand_in |= not set(missing) <= set(self.graph.state.values())
        return [np.asarray(results[name]) for name in names]

    def _expose(self, values: Sequence[Value]) -> Callable[[Feed], Tensors]:
        if self.runtime == INTERPRETER or not values:
            return super()._expose(values)
        run = self._open(self._job._replace(wanted=tuple(v.name for v in values), is_cut=True))

        def tensors(feed: Feed) -> Tensors:
            results = self._call(run, feed)
            seen = {value: results[value.name] for value in values if value.name in results}
            if 2 * len(seen) < len(values):
                raise CannotRun("it does not show them")
            return seen

        return tensors
