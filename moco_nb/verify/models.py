"""The things that are compared: each a graph that describes it, and a way to run it."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from moco_nb import extensions
from moco_nb.canonical import infer, interpreter
from moco_nb.errors import MocoError
from moco_nb.exporters import exporter
from moco_nb.formats.files import save_atomically
from moco_nb.importers import Source, import_graph, open_source
from moco_nb.ir import Array, Graph, Value
from moco_nb.ir.dtypes import numpy_dtype
from moco_nb.ir.emitter import MALFORMED, flattened
from moco_nb.ir.text import UniqueNames
from moco_nb.options import Selection
from moco_nb.result import Result
from moco_nb.verify.child import child_for
from moco_nb.verify.copies import has_changed, write_checkpoint, write_model
from moco_nb.verify.jobs import Arrays, CannotRun, Job, Run, RunFailed, complaint

if TYPE_CHECKING:
    from moco_nb.importers.tensorflow.live import Traced

Feed = list[Array]
"""An array for each input of a graph."""
Tensors = dict[Value, Array]

INTERPRETER = "moco_nb's interpreter"
_RUNTIMES = {"tflite": "LiteRT", "onnx": "onnxruntime", "circle": "onert", "keras": "Keras"}
_PACKAGES = {"tflite": "ai_edge_litert", "onnx": "onnxruntime", "circle": "onert"}


def _live_part(graph: Graph) -> Graph:
    """Lowered as far as is known, without such things as a batch norm's unused statistics."""
    nodes = [node for node in flattened(graph.nodes) if not all(v.const for v in node.outputs)]
    return graph.replace(nodes=nodes).pruned()


def inner_values(graph: Graph) -> list[Value]:
    """The named tensors of numbers on the way from the graph's inputs to its outputs, in order."""
    part, reached = _live_part(graph), set(graph.inputs)
    for node in part.nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    live = reached & part.use_counts.keys()
    return [
        value
        for node in graph.nodes
        for value in node.outputs
        if value in live and value.name and not value.const and value.type.nbytes != 0
        if value.type.dtype not in (None, "string", "resource", "variant")
    ]


class Model:
    """A graph of any dialect, run by the interpreter."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.runtime = graph, INTERPRETER
        self.notes: list[str] = []
        self.calibrated_stage: Graph | None = None
        """For a result that we calibrated, its quantised graph in Canonical."""
        self.has_stand_in = False
        """Whether the interpreter gave an output, other than state, that the runtime hides."""

    @cached_property
    def _lowered(self) -> tuple[Graph, dict[Value, Value]]:
        """The graph in Canonical, and for each of its values the one that it stands for."""
        graph = self.graph
        pending = {n.op.dialect for n in graph.walk() if n.lowered is None and not n.blocker}
        if dialects := pending & set(extensions.DIALECTS):
            for name in dialects:
                extensions.dialect(name)
            graph = infer(graph)
        return _live_part(graph), dict(zip(graph.producers, self.graph.producers))

    @property
    def canonical(self) -> Graph:
        """The part of the graph that its outputs need, in Canonical."""
        return self._lowered[0]

    def interpret(self, feed: Feed, observe: interpreter.Observer | None = None) -> list[Array]:
        """`observe` is given the values of `self.graph`, among others."""
        try:
            graph, own = self._lowered
            return interpreter.run(
                graph, feed, observe and (lambda v, x: observe(own.get(v, v), x))
            )
        except MocoError as error:
            raise CannotRun(complaint(error)) from None
        except (*MALFORMED, MemoryError) as error:
            raise RunFailed(complaint(error)) from None

    def outputs(self, feed: Feed, continues: bool = False) -> list[Array]:
        """If the call `continues` the last one, state that lives inside the runtime is kept."""
        return self.interpret(feed)

    def inner(self, feed: Feed, values: Sequence[Value]) -> Tensors:
        """As many of these inner tensors as can be seen."""
        wanted, seen = set(values), {}

        def keep(value: Value, array: Array) -> None:
            if value in wanted:
                seen[value] = array

        self.interpret(feed, keep)
        return seen

    def fall_back(self, reason: str) -> bool:
        """Changes to the interpreter, and says whether that is a change."""
        return False

    def close(self) -> None:
        """Deletes any files made for the runtime."""


class _Native(Model):
    """A model in its format's own runtime."""

    def __init__(self, graph: Graph, format_name: str, timeout: float) -> None:
        super().__init__(graph)
        self.format, self._timeout = format_name, timeout
        self.runtime = _RUNTIMES.get(format_name, "TensorFlow")
        self._folder = tempfile.TemporaryDirectory(prefix="moco_nb-")
        self._package = _PACKAGES.get(format_name, "tensorflow")
        if not find_spec(self._package):
            self.notes.append(f"{self._package} is not installed, so {INTERPRETER} ran instead.")
            self.runtime = INTERPRETER
        for value in (*graph.inputs, *graph.outputs) if self._package != "tensorflow" else ():
            if numpy_dtype(value.type.dtype or "bool").isbuiltin != 1:
                self.fall_back(f"it takes no {value.dtype} arrays")

    def close(self) -> None:
        self._folder.cleanup()

    def fall_back(self, reason: str) -> bool:
        if self.runtime == INTERPRETER:
            return False
        self.notes.append(f"{self.runtime} cannot run the model ({reason}), so {INTERPRETER} did.")
        self.runtime = INTERPRETER
        return True

    def note(self, text: str) -> None:
        self.notes += [text] * (text not in self.notes)

    def _in_child(self, job: Job) -> Run:
        return partial(child_for(self._package).run, job, timeout=self._timeout)


class Loaded(_Native):
    """The file or live object that `graph` was loaded from."""

    def __init__(self, graph: Graph, timeout: float) -> None:
        self._source: Source = graph.metadata["source"]
        self._selection: Selection = graph.metadata["selection"]
        super().__init__(graph, graph.metadata["format"], timeout)
        source, metadata = self._source, graph.metadata
        self._variables: dict[str, Any] = dict(metadata.get("runtime_state", {}))
        """The states that live inside the runtime, each with its place there."""
        if self.format in ("saved_model", "meta_graph"):
            self._variables = dict(metadata.get("variable_nodes", {}))
        self._inner: tuple[Sequence[Value], Run] | None = None
        self._stub = next((n.name for n in graph.walk() if "_tflite_op" in n.attrs), None)
        if source.data is None and not (source.files or source.traced):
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
        if prefix := self.graph.metadata.get("checkpoint"):
            places["checkpoint"] = str(write_checkpoint(self._source, prefix, folder))
        return str(path), places

    def _open(self, wanted: Sequence[str], is_inner: bool) -> Run:
        selection, metadata, source = self._selection, self.graph.metadata, self._source
        is_whole = not selection.cuts and selection.outputs is None
        state = metadata.get("state", {})
        details: dict[str, Any] = {
            "signature": metadata.get("signature"),
            "tags": metadata.get("tags"),
            "is_cut": is_inner or not is_whole,
            "is_stateful": bool(state),
            "variables": self._variables,
            "state": [pair for pair in state.items() if pair[0] in self._variables],
            "selection": {"inputs": selection.inputs, "trusted": selection.trusted},
        }
        if source.traced:
            return _in_process(source.traced, Job(self.format, "", tuple(wanted), details))
        if self.format in ("tflite", "circle"):
            everything = Selection(signature=selection.signature)
            details["ends"] = _file_ends(
                self.graph if is_whole else import_graph(source, everything)
            )
        path, places = self._copy
        return self._in_child(Job(self.format, path, tuple(wanted), details | places))

    @cached_property
    def _run_outputs(self) -> Run:
        return self._open(self.graph.output_names, False)

    @cached_property
    def _constants(self) -> Arrays:
        """What `constants=` replaced, which the source must be fed."""
        given = {name.removesuffix(":0") for name in self._selection.constants}
        return {
            v.name: np.array(v.array)
            for v in self.graph.constants
            if v.name.removesuffix(":0") in given
        }

    def _call(self, run: Run, feed: Feed, continues: bool = False) -> Arrays:
        """A state inside the runtime is fed only if the runtime would not have that value."""
        feeds = self._constants | dict(zip(self.graph.input_names, feed))
        first_state = self.graph.metadata.get("first_state", {})
        inside = self._variables.keys()
        continues = continues and bool(inside) and inside.isdisjoint(self._constants)
        for name in inside & feeds.keys():
            if continues or np.array_equal(feeds[name], first_state.get(name)):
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
            following = self.graph.metadata.get("state", {}).values()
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
    inside = graph.metadata.get("runtime_state", {})
    following = {graph.metadata["state"][name] for name in inside}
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


class Converted(_Native):
    """A result, as the file that it saves. A second file has the inner tensors as outputs."""

    def __init__(self, result: Result, timeout: float) -> None:
        super().__init__(result.graph, result.options.to, timeout)
        self._result = result
        if "damage" in result.graph.metadata:
            self.calibrated_stage = result.stages["quantized"]
        self._files: dict[Graph, tuple[Job, Callable[[], Model]]] = {}
        self._exposed: tuple[Sequence[Value], Graph] | None = None
        self._inner_state: list[Array] = []
        """While the interpreter stands in: the state that the file keeps inside itself."""

    def _exposing(self, values: Sequence[Value]) -> Graph:
        """The graph with these tensors as outputs too. Only the last such file is kept."""
        if self._exposed and self._exposed[0] == values:
            return self._exposed[1]
        if self._exposed:
            self._files.pop(self._exposed[1], None)
        graph = self.graph
        shown = set(graph.outputs)
        extra = [value for value in values if value not in shown]
        unique = UniqueNames(
            name.removesuffix(":0") for name in (*graph.input_names, *graph.output_names)
        )
        names = [*graph.output_names, *(unique.claim("inner") for _ in extra)]
        self._exposed = values, graph.replace(outputs=[*graph.outputs, *extra], output_names=names)
        return self._exposed[1]

    def _write(self, graph: Graph) -> tuple[Job, Callable[[], Model]]:
        path = Path(
            self._folder.name, f"{'result' if graph is self.graph else 'inner'}.{self.format}"
        )
        if graph is self.graph:
            self._result.save(path)
        else:
            save_atomically(path.parent, exporter(self.format).export(graph, path.name))
        details: dict[str, Any] = {"signature": graph.metadata.get("signature")}
        if self.format == "circle":
            details["ends"] = graph.input_names, graph.output_names
        read_back = cache(lambda: Model(import_graph(open_source(path), Selection())))
        return Job(self.format, str(path), graph.output_names, details), read_back

    def _run(self, graph: Graph, feed: Feed, continues: bool = False) -> list[Array]:
        if graph not in self._files:
            self._files[graph] = self._write(graph)
        job, read_back = self._files[graph]
        if self.runtime == INTERPRETER:
            model, count = read_back(), len(graph.outputs)
            if not continues:
                inside = model.graph.input_names[len(feed) :]
                self._inner_state = [model.graph.metadata["first_state"][name] for name in inside]
            outputs = model.outputs([*feed, *self._inner_state])
            self._inner_state = outputs[count:]
            return outputs[:count]
        results = self._in_child(job)(dict(zip(graph.input_names, feed)), continues)
        if missing := [name for name in graph.output_names if name not in results]:
            raise CannotRun(f"the file has no output named {missing[0]!r}")
        return [results[name] for name in graph.output_names]

    def outputs(self, feed: Feed, continues: bool = False) -> list[Array]:
        return self._run(self.graph, feed, continues)

    def inner(self, feed: Feed, values: Sequence[Value]) -> Tensors:
        try:
            if self.runtime == "onert" and not all(value.is_static for value in self.graph.inputs):
                raise CannotRun("with open sizes it frees them early")
            graph = self._exposing(values)
            seen = dict(zip(graph.outputs, self._run(graph, feed)))
        except RunFailed as error:
            self.note(f"Inner tensors are from {INTERPRETER}, not {self.runtime}: {error}.")
            return super().inner(feed, values)
        return {value: seen[value] for value in values}


def source_of(graph: Graph, timeout: float) -> Model:
    """What an imported graph came from. One built by hand stands for itself."""
    return Loaded(graph, timeout) if graph.metadata.get("source") else Model(graph)
