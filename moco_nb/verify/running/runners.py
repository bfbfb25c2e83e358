"""A runner is a graph that describes a model, and a way to run that model.

A source runs in its own runtime as it was when it was loaded, and a result from the file that it
saves. The interpreter runs any other graph, and stands in for a runtime that cannot be used.
"""

from __future__ import annotations

import glob
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from functools import cached_property, partial
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, Self

import numpy as np

from moco_nb import extensions
from moco_nb.canonical import infer, interpreter
from moco_nb.errors import MALFORMED, MocoError, UsageError
from moco_nb.formats.files import snapshot
from moco_nb.importers import import_graph
from moco_nb.ir import Array, Graph, Value
from moco_nb.ir.dtypes import numpy_dtype
from moco_nb.ir.names import bare
from moco_nb.ir.provenance import Provenance, Selection, Source
from moco_nb.ir.state import without_state
from moco_nb.options import TARGETS, Options
from moco_nb.targets import profile_for
from moco_nb.targets.profile import Profile
from moco_nb.verify.dataflow import live_part, without_stale_detections
from moco_nb.verify.running import draws, process
from moco_nb.verify.running.process import Arrays, CannotRun, Job, Run, RunFailed, guarded

Feed = list[Array]
"""An array for each input of a graph."""
Tensors = dict[Value, Array]

INTERPRETER = "moco_nb's interpreter"
_STUB_MARKS = {"_tflite_op", "_implements"}
_BINARY_SAVED_MODEL = 8
"""Its first byte, the tag of its version."""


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
            raise CannotRun(process.complaint(error)) from None
        except (*MALFORMED, MemoryError) as error:
            raise RunFailed(process.complaint(error)) from None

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


class Runtime(NamedTuple):
    """Software that runs a model in a child process."""

    name: str
    package: str
    module: str = ""
    """For a device's runtime, the module of this package that opens a file in it."""


_DEVICE_RUNTIMES = {
    "micro": Runtime("TFLite Micro", "tflite_micro", "micro"),
    "gpu": Runtime("LiteRT's GPU delegate", "ai_edge_litert", "gpu"),
}
"""By a profile's `device_runner`."""
_FRAMEWORKS = {
    "pt2": [Runtime("PyTorch", "torch")],
    "jax": [Runtime("JAX", "jax")],
    "stablehlo": [],
}
"""By a source's format, where that is not one of TensorFlow's."""


def _runtimes_for(profile: Profile | None, written_as: str) -> list[Runtime]:
    """A device's runtime is followed by the one that runs its format on a CPU."""
    if profile is None:
        return [*_FRAMEWORKS.get(written_as, [Runtime("TensorFlow", "tensorflow")])]
    if not profile.package:
        return []
    on_cpu = profile_for(Options(profile.format.name))
    own = [_DEVICE_RUNTIMES[profile.device_runner]] if profile.device_runner else []
    return [*own, Runtime(on_cpu.runtime, on_cpu.package)]


class NativeRunner(Runner, ABC):
    """Runs a model in the runtime of its profile, or in its framework if it has none."""

    def __init__(
        self, graph: Graph, profile: Profile | None, is_first: bool, workspace: Workspace
    ) -> None:
        """`is_first` says whether the graph is the first signature of its file."""
        super().__init__(graph)
        self.profile, self._workspace = profile, workspace
        self._last_opened: tuple[object, Run] | None = None
        self._runtimes = _runtimes_for(profile, graph.provenance.format)
        """The one in use, and then those that can stand in for it."""
        absent = [*takewhile(lambda each: not find_spec(each.package), self._runtimes)]
        del self._runtimes[: len(absent)]
        self.runtime = self._runtimes[0].name if self._runtimes else INTERPRETER
        for package in dict.fromkeys(each.package for each in absent):
            self.notes.append(f"{package} is not installed, so {self.runtime} ran instead.")
        for value in (*graph.inputs, *graph.outputs) if profile else ():
            if numpy_dtype(value.type.dtype or "bool").isbuiltin != 1:
                self.fall_back(f"it takes no {value.dtype} arrays")
        if not is_first and self._needs("run_first_signature"):
            limit = f"{self.runtime} runs only the first signature of a file"
            self.notes.append(f"{limit}, so it was given a copy in which this one is first.")

    def _needs(self, workaround: str) -> bool:
        return bool(self.runtime != INTERPRETER and self.profile and self.profile.wants(workaround))

    def inner(self, feed: Feed, values: Sequence[Value]) -> Tensors:
        """The interpreter gives the tensors if the runtime cannot."""
        try:
            return self._inner(feed, values)
        except RunFailed as error:
            self.notes.append(f"Inner tensors are from {INTERPRETER}, not {self.runtime}: {error}.")
            return super().inner(feed, values)

    @abstractmethod
    def _inner(self, feed: Feed, values: Sequence[Value]) -> Tensors:
        """Runs the model in its runtime, and gives these inner tensors."""

    @abstractmethod
    def job(self, values: Sequence[Value] = ()) -> Job:
        """Writes the model's file, and says how a runtime opens it to show these inner tensors."""

    def named(self, feed: Feed, continues: bool = False) -> Arrays:
        """A feed as the runtime takes it."""
        return dict(zip(self.graph.input_names, feed))

    @abstractmethod
    def _open(self, values: Sequence[Value]) -> Run:
        """Opens the model so that it shows these inner tensors or, without any, its outputs."""

    def _opened(self, values: Sequence[Value]) -> Run:
        """The model stays open until other tensors are asked for."""
        if not self._last_opened or self._last_opened[0] != (self.runtime, values):
            self._last_opened = (self.runtime, values), self._open(values)
        return self._last_opened[1]

    def _in_child(self, job: Job) -> Run:
        child = process.process_for(self._runtimes[0].package)
        return partial(child.run, job, timeout=self._workspace.timeout)


class SourceRunner(NativeRunner):
    """Runs the file or the live object that `graph` was loaded from."""

    def __init__(self, graph: Graph, workspace: Workspace) -> None:
        self._origin = origin = graph.provenance
        assert origin.source
        self._source, self._traced = origin.source, origin.source.traces.get(origin.signature)
        stubs = [node for node in graph.walk() if node.attrs.keys() & _STUB_MARKS]
        self._stub = next((n.name for n in stubs if any(p.blocker for p in n.lowered or ())), None)
        is_in_session = origin.format in ("saved_model", "meta_graph")
        self._variables = dict(origin.variable_nodes if is_in_session else origin.runtime_state)
        profile = profile_for(Options(origin.format)) if origin.format in TARGETS else None
        super().__init__(graph, profile, origin.signature not in origin.signatures[1:], workspace)
        if stubs:
            self.fall_back(f"{stubs[0].name!r} is a stub for an op, and computes nothing there")
        drawing = draws.drawing_nodes(graph)
        self._draws = [value for node in drawing for value in node.outputs]
        self.notes += [draws.NOTE] * bool(drawing)
        if any(node.regions for node in drawing):
            self.fall_back("the draws inside a branch or a loop cannot be fed")
        if origin.format == "keras" and self.runtime != INTERPRETER:
            self.runtime = "Keras"
        if self._source.data is None and not (self._source.files or self._traced):
            self.fall_back("it was left behind when the graph was pickled")

    def fall_back(self, reason: str) -> bool:
        """The interpreter cannot stand in for a stub whose op has no lowering."""
        if self._stub:
            return False
        if self.runtime != INTERPRETER and _has_changed(self._source):
            self.notes.append("The source's files have changed since it was loaded.")
        return super().fall_back(reason)

    @cached_property
    def _whole(self) -> Graph:
        """The graph before any cut, for the runtimes that cannot cut one."""
        selection = self._origin.selection
        if self._source.importer not in ("tflite", "jax") or not (
            selection.cuts or selection.outputs
        ):
            return self.graph
        return import_graph(self._source, Selection(signature=self._origin.signature))

    def job(self, values: Sequence[Value] = ()) -> Job:
        """Unless the source is live, its runtime opens a copy of it."""
        origin, whole, asked = self._origin, self._whole, self._origin.selection
        selection = Selection(asked.inputs, signature=origin.signature, tags=origin.tags)
        own = without_state(whole, whole.provenance.runtime_state)
        cuts = {*asked.cuts} - {*getattr(self._traced, "variables", ())}
        return Job(
            origin.format,
            "" if self._traced else str(_write_model(origin, self._workspace)),
            tuple(value.name for value in values) or self.graph.output_names,
            selection._replace(trusted=asked.trusted),
            io_names=(own.input_names, own.output_names),
            is_cut=bool(values or cuts or self._draws) or asked.outputs is not None,
            state=self.graph.state,
            variables=self._variables,
            draws=tuple(value.name for value in self._draws),
            checkpoint=origin.checkpoint.name if origin.checkpoint else "",
        )

    def _open(self, values: Sequence[Value]) -> Run:
        job = self.job(values)
        if job.format == "pt2" and self._source.live is not None:
            # Only this process has the ops and the lowerings that the user has registered.
            from moco_nb.verify.running.pytorch import open_pt2

            return partial(guarded, RunFailed, guarded(CannotRun, open_pt2, job))
        if not self._traced:
            return self._in_child(job)
        # A live object cannot be sent to another process.
        if job.format == "jax":
            from moco_nb.verify.running.jax import open_exported

            return partial(guarded, RunFailed, open_exported(self._traced, job))
        from moco_nb.verify.running.tensorflow import open_traced

        return partial(guarded, RunFailed, guarded(CannotRun, open_traced, self._traced, job))

    @cached_property
    def _constants(self) -> Arrays:
        """What `constants=` replaced, which the source must be fed."""
        given = set(map(bare, self._origin.selection.constants))
        return {v.name: np.array(v.array) for v in self.graph.constants if bare(v.name) in given}

    def named(self, feed: Feed, continues: bool = False) -> Arrays:
        """A state inside the runtime is fed only if the runtime would not have that value."""
        drawn = Runner(self.graph.replace(outputs=self._draws)).outputs(feed) if self._draws else []
        feeds = self._constants | super().named(feed)
        feeds |= {value.name: array for value, array in zip(self._draws, drawn)}
        for name in self._variables.keys() & feeds.keys():
            if continues or np.array_equal(feeds[name], self._whole.first_state.get(name, ())):
                del feeds[name]
        return feeds

    def _call(self, feed: Feed, continues: bool, values: Sequence[Value] = ()) -> Arrays:
        inside = self._variables
        continues = continues and bool(inside) and inside.keys().isdisjoint(self._constants)
        feeds = self.named(feed, continues)
        return self._opened(values)(feeds, continues)

    def outputs(self, feed: Feed, continues: bool = False) -> list[Array]:
        """The interpreter gives any output that the runtime does not show."""
        if self._stub:
            raise CannotRun(f"{self._stub!r} is a stub for a TFLite op, and computes nothing here")
        if self.runtime == INTERPRETER:
            return self.interpret(feed)
        results, names = self._call(feed, continues), self.graph.output_names
        if missing := [name for name in names if name not in results]:
            hidden = f"{self.runtime} does not show {missing[0]!r}"
            self.notes.append(f"{hidden}, so {INTERPRETER} gave it.")
            results = dict(zip(names, self.interpret(feed))) | results
            self.has_stand_in |= not set(missing) <= set(self.graph.state.values())
        return without_stale_detections(self.graph, [np.asarray(results[name]) for name in names])

    def _inner(self, feed: Feed, values: Sequence[Value]) -> Tensors:
        if self.runtime == INTERPRETER or not values:
            return Runner.inner(self, feed, values)
        results = self._call(feed, False, values)
        seen = {value: results[value.name] for value in values if value.name in results}
        if 2 * len(seen) < len(values):
            raise CannotRun("it does not show them")
        return seen


def _write_model(origin: Provenance, workspace: Workspace) -> Path:
    """Writes the source as it was when it was loaded, and gives the path of its main file."""
    source, folder = origin.source, workspace.path_for(origin.source)
    assert source
    path = folder / f"{folder.parent.name}.{origin.format}"  # No other file has this random name.
    root, others = source.path.parent if source.path else Path(), list[Path]()
    if origin.checkpoint:
        root = origin.checkpoint.parent
        others += root.glob(f"{glob.escape(origin.checkpoint.name)}.*")
    if origin.format == "saved_model":
        is_text = source.data is not None and source.data[0] != _BINARY_SAVED_MODEL
        path = folder / f"saved_model.{'pbtxt' if is_text else 'pb'}"
        root = source.path if source.path and source.data is None else root
        others += [*root.glob("variables/*"), *root.glob("assets/*")] if source.path else []
    folder.mkdir(exist_ok=True)
    if source.data is not None and not path.exists():
        path.write_bytes(source.data)
    # The files that were read are written, and any others that a runtime may want are linked.
    for file in [*source.files, *others]:
        copy = Path(os.path.normpath(folder / os.path.relpath(file, root)))
        if not copy.is_relative_to(folder) or copy.is_symlink() or copy.exists():
            continue  # A model names its own files, so it must not choose where we write.
        copy.parent.mkdir(parents=True, exist_ok=True)
        if file in source.files:
            copy.write_bytes(source.files[file])
        else:
            copy.symlink_to(file)
    return path


def _has_changed(source: Source) -> bool:
    """Whether any of the files beside the model is no longer as it was read."""
    with suppress(UsageError):
        return any(snapshot(path) != content for path, content in source.files.items())
    return True
