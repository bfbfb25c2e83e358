"""Runs the source of an imported graph in its own runtime, as it was when it was loaded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from moco_nb.importers import import_graph
from moco_nb.ir import Array, Graph, Value
from moco_nb.ir.names import bare
from moco_nb.ir.provenance import Selection
from moco_nb.verify.copies import has_changed, write_checkpoint, write_model
from moco_nb.verify.jobs import Arrays, CannotRun, Job, Run, RunFailed, complaint
from moco_nb.verify.models import INTERPRETER, Feed, Model, Native, Tensors

if TYPE_CHECKING:
    from moco_nb.importers.tensorflow.live import Traced


class Loaded(Native):
    """The file or live object that `graph` was loaded from."""

    def __init__(self, graph: Graph, timeout: float) -> None:
        provenance = graph.provenance
        assert provenance.source
        self._source, self._selection = provenance.source, provenance.selection
        self._traced: Traced | None = self._source.traces.get(provenance.signature)
        self._stub = next((n.name for n in graph.walk() if "_tflite_op" in n.attrs), None)
        super().__init__(graph, graph.provenance.format, timeout)
        source = self._source
        self._variables: dict[str, Any] = dict(provenance.runtime_state)
        """The states that live inside the runtime, each with its place there."""
        if self.format in ("saved_model", "meta_graph"):
            self._variables = dict(provenance.variable_nodes)
        self._inner: tuple[Sequence[Value], Run] | None = None
        if source.data is None and not (source.files or self._traced):
            self.fall_back("it was left behind when the graph was pickled")

    def fall_back(self, reason: str) -> bool:
        if self._stub:
            return False
        if self.runtime != INTERPRETER and has_changed(self._source):
            self.note("The source's files have changed since it was loaded.")
        return super().fall_back(reason)

    @cached_property
    def _copy(self) -> tuple[str, dict[str, str]]:
        """The path of a copy of what was loaded, and where the copy's other files are."""
        folder = Path(self._folder.name, "source")
        path, places = write_model(self._source, self.format, folder), {"folder": str(folder)}
        if prefix := self.graph.provenance.checkpoint:
            places["checkpoint"] = str(write_checkpoint(self._source, prefix, folder))
        return str(path), places

    @cached_property
    def _whole(self) -> Graph:
        """A flatbuffer's graph before any cut, as its runtime runs it. Others need no more."""
        selection = self._selection
        if self.format not in ("tflite", "circle") or not (selection.cuts or selection.outputs):
            return self.graph
        return import_graph(self._source, Selection(signature=self.graph.provenance.signature))

    def _open(self, wanted: Sequence[str], is_inner: bool) -> Run:
        selection, provenance = self._selection, self.graph.provenance
        is_whole = not selection.cuts and selection.outputs is None
        state = self.graph.state
        details: dict[str, Any] = {
            "signature": provenance.signature,
            "tags": provenance.tags,
            "is_cut": is_inner or not is_whole,
            "is_stateful": bool(state),
            "variables": self._variables,
            "state": [pair for pair in state.items() if pair[0] in self._variables],
            "selection": {"inputs": selection.inputs, "trusted": selection.trusted},
        }
        if self._traced:
            return _in_process(self._traced, Job(self.format, "", tuple(wanted), details))
        if self.format in ("tflite", "circle"):
            details["ends"] = _file_ends(self._whole)
        path, places = self._copy
        return self._in_child(Job(self.format, path, tuple(wanted), details | places))

    @cached_property
    def _run_outputs(self) -> Run:
        return self._open(self.graph.output_names, False)

    @cached_property
    def _constants(self) -> Arrays:
        """What `constants=` replaced, which the source must be fed."""
        given = {bare(name) for name in self._selection.constants}
        return {v.name: np.array(v.array) for v in self.graph.constants if bare(v.name) in given}

    def _call(self, run: Run, feed: Feed, continues: bool = False) -> Arrays:
        """A state inside the runtime is fed only if the runtime would not have that value."""
        feeds = self._constants | dict(zip(self.graph.input_names, feed))
        first_state = self._whole.first_state
        inside = self._variables.keys()
        continues = continues and bool(inside) and inside.isdisjoint(self._constants)
        for name in inside & feeds.keys():
            if continues or np.array_equal(feeds[name], first_state.get(name, ())):
                del feeds[name]
        return run(feeds, continues)

    def outputs(self, feed: Feed, continues: bool = False) -> list[Array]:
        if self._stub:
            raise CannotRun(f"{self._stub!r} is a stub for a TFLite op, and computes nothing here")
        if self.runtime == INTERPRETER:
            return self.interpret(feed)
        results, names = self._call(self._run_outputs, feed, continues), self.graph.output_names
        if missing := [name for name in names if name not in results]:
            self.note(f"{self.runtime} does not show {missing[0]!r}, so {INTERPRETER} gave it.")
            results = dict(zip(names, self.interpret(feed))) | results
            following = self.graph.state.values()
            self.has_stand_in |= not set(missing) <= set(following)
        return [np.asarray(results[name]) for name in names]

    def inner(self, feed: Feed, values: Sequence[Value]) -> Tensors:
        if self.runtime != INTERPRETER and values:
            try:
                if self._inner is None or self._inner[0] != values:
                    self._inner = values, self._open([value.name for value in values], True)
                results = self._call(self._inner[1], feed)
                seen = {value: results[value.name] for value in values if value.name in results}
                if 2 * len(seen) >= len(values):
                    return seen
                reason = "it does not show them"
            except RunFailed as error:
                reason = str(error)
            self.note(f"Inner tensors are from {INTERPRETER}, not {self.runtime}: {reason}.")
        return super().inner(feed, values)


def _file_ends(graph: Graph) -> tuple[list[str], list[str]]:
    """The names of a file's own inputs and outputs, without the state that importing exposes."""
    inside = graph.provenance.runtime_state
    following = {graph.state[name] for name in inside}
    return (
        [name for name in graph.input_names if name not in inside],
        [name for name in graph.output_names if name not in following],
    )


def _in_process(traced: Traced, job: Job) -> Run:
    """A live object cannot be sent to another process."""
    from moco_nb.verify.tensorflow import open_traced

    def guarded(failure: type[RunFailed], action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except CannotRun:
            raise
        except Exception as error:  # the model's own code may raise anything
            raise failure(complaint(error)) from None

    run = guarded(CannotRun, open_traced, traced, job)
    return partial(guarded, RunFailed, run)


def source_of(graph: Graph, timeout: float) -> Model:
    """What an imported graph came from. One built by hand stands for itself."""
    return Loaded(graph, timeout) if graph.provenance.source else Model(graph)
