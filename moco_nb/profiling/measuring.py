"""Chooses the inputs for each signature of a model, and has its runtime time them."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any, NamedTuple

from moco_nb.errors import MocoError, Unsupported, UsageError, listed
from moco_nb.importers import open_source
from moco_nb.ir import Graph, Model, TensorType
from moco_nb.ir.model import no_such_signature
from moco_nb.ir.names import bare
from moco_nb.loading import load
from moco_nb.options import TARGETS, Options, count, input_types, names
from moco_nb.profiling.matching import Entry, entries
from moco_nb.profiling.records import Recording
from moco_nb.quantize.samples import by_signature
from moco_nb.result import Result
from moco_nb.targets import profile_for
from moco_nb.verify.api import checked_settings, selects
from moco_nb.verify.inputs.feeds import SeededInputs, given_feeds
from moco_nb.verify.running.pair import ModelPair
from moco_nb.verify.running.process import RunFailed, RuntimeProcess
from moco_nb.verify.running.results import ResultRunner
from moco_nb.verify.running.runners import Feed, NativeRunner, Runner, SourceRunner, Workspace

_PROFILERS = {"tflite": "in_litert", "circle": "in_onert", "onnx": "in_onnxruntime"}
_PACKAGES = {"ai_edge_litert": "ai-edge-litert"}
"""What pip calls a package, where that is not its module's name."""


class Measurement(NamedTuple):
    """One signature as it was timed."""

    graph: Graph
    is_file: bool
    """Whether the graph was read from the file, and so knows nothing of the file's source."""
    shapes: tuple[tuple[int, ...], ...]
    """Those that the graph's inputs were given."""
    has_guessed_sizes: bool
    """Whether any of those is a size that neither the file nor the user has chosen."""
    threads: int
    recording: Recording
    entries: list[Entry]


class _Sized(ModelPair):
    """A model paired with itself, whose seeded inputs have the sizes that the user asks for."""

    def __init__(self, runner: Runner, shapes: Any) -> None:
        super().__init__(runner, runner)
        self._asked = {bare(name): type_ for name, type_ in input_types(shapes or {}).items()}
        known = list(map(bare, runner.graph.input_names))
        if unknown := self._asked.keys() - known:
            inputs = listed(map(repr, known)) or "none"
            raise UsageError(f"There is no input {min(unknown)!r}. The inputs are {inputs}.")

    def input_types(self) -> list[TensorType]:
        graph, types = self.reference.graph, []
        for name, value in zip(graph.input_names, graph.inputs):
            asked = self._asked.get(bare(name), value.type)
            if not _fits(asked, value.type):
                raise UsageError(f"The input {name!r} is {value.type}, so it cannot be {asked}.")
            types.append(value.type.merge(asked))
        return types


def _fits(asked: TensorType, own: TensorType) -> bool:
    if asked.dtype not in (None, own.dtype):
        return False
    if asked.shape is None or own.shape is None:
        return True
    pairs = [(a, b) for a, b in zip(asked.shape, own.shape) if isinstance(a, int)]
    is_equal = all(a == b for a, b in pairs if isinstance(b, int))
    return is_equal and len(asked.shape) == len(own.shape)


def measure(
    model: Any,
    inputs: Any,
    signature: Any,
    runs: int | None,
    threads: int,
    **keywords: Any,
) -> dict[str, Measurement]:
    """By key, the times of each chosen signature of a result or a file. See `moco_nb.profile`."""
    settings = checked_settings(keywords)
    runs, threads = count("runs", runs, "runs"), count("threads", threads, "threads") or 1
    parts, measured = _parts(model, signature), {}
    graphs = {key: p.graph if isinstance(p, Result) else p for key, p in parts.items()}
    given = _inputs_by_key(inputs, graphs)
    with (workspace := Workspace(settings.timeout)):
        for key, part in parts.items():
            runner, source = _runners(part, workspace)
            feed, is_guess = _feed(runner, source, given.get(key), settings.seed)
            try:
                recording = _record(runner, feed, runs, threads, settings.timeout)
            except RunFailed as error:
                raise _failure(runner, key if len(parts) > 1 else None, error) from None
            shapes, graph = tuple(array.shape for array in feed), graphs[key]
            found = entries(recording, graph)
            measured[key] = Measurement(
                graph, graph is part, shapes, is_guess, threads, recording, found
            )
    return measured


def _parts(model: Any, signature: Any) -> dict[str, Result | Graph]:
    """The chosen signatures, or by default all."""
    if not isinstance(model, Result):
        is_loaded = isinstance(model, Graph | Model | Mapping)
        if is_loaded or open_source(model).importer not in TARGETS:
            raise UsageError(
                "profile takes a TFLite, Circle or ONNX file. Convert any other model first, as in "
                "moco_nb.convert(model).profile()."
            )
        whole = load(model, signature="*" if signature is None else signature)
        return dict(Model.of(whole).signatures)
    parts, keys = model.signatures, [key for key in names("signature", signature) if key != "*"]
    if missing := set(keys) - parts.keys():
        raise no_such_signature(min(missing), list(parts))
    return {key: parts[key] for key in keys or parts}


def _inputs_by_key(inputs: Any, graphs: Mapping[str, Graph]) -> dict[str, Any]:
    """Samples without a key are the first signature's. A shape is for all that have its input."""
    own = {key: set(map(bare, graph.input_names)) for key, graph in graphs.items()}
    if keyed := by_signature(inputs, own):
        return keyed
    if not (isinstance(inputs, Mapping) and selects(inputs)):
        return {next(iter(graphs)): inputs}
    known = set[str]().union(*own.values())
    return {
        key: {
            name: x
            for name, x in inputs.items()
            if bare(name) in own[key] or bare(name) not in known
        }
        for key in graphs
    }


def _runners(part: Result | Graph, workspace: Workspace) -> tuple[NativeRunner, Runner]:
    """The runner of the file, and one that describes the form that samples may also have."""
    if isinstance(part, Result):
        return ResultRunner(part, workspace), Runner(part.stages["imported"])
    runner = SourceRunner(part, workspace)
    return runner, Runner(part.replace(io_perms=None))


def _feed(runner: NativeRunner, source: Runner, given: Any, seed: int) -> tuple[Feed, bool]:
    """The inputs, and whether any of their sizes had to be guessed."""
    if given is None or (isinstance(given, Mapping) and selects(given)):
        sized = _Sized(runner, given)
        is_guess = any(type_.size is None for type_ in sized.input_types())
        return SeededInputs(sized, seed).ordinary(1)[0], is_guess
    pair = ModelPair(source, runner)
    return pair.to_candidate(given_feeds(given, pair)[0][0]), False


def _record(
    runner: NativeRunner, feed: Feed, runs: int | None, threads: int, timeout: float
) -> Recording:
    """A file for a device is timed in the runtime that runs its format on a CPU.

    It gets a process of its own, since onert's settings and its trace last as long as that.
    """
    job = runner.job()
    on_cpu = profile_for(Options(job.format))
    if not find_spec(on_cpu.package):
        package = _PACKAGES.get(on_cpu.package, on_cpu.package)
        raise Unsupported(f"{on_cpu.runtime} is needed to time this file: pip install {package}")
    if foreign := [array.dtype for array in feed if array.dtype.isbuiltin == 2]:
        raise Unsupported(f"Python cannot give {on_cpu.runtime} {foreign[0]} inputs, to time it.")
    job = job._replace(runner=f"{__package__}.{_PROFILERS[job.format]}", runs=runs, threads=threads)
    child = RuntimeProcess()
    try:
        recording: Recording = child.run(job, runner.named(feed), False, timeout)
    finally:
        child.stop()
    return recording


def _failure(runner: NativeRunner, key: str | None, error: RunFailed) -> MocoError:
    assert runner.profile
    runtime = profile_for(Options(runner.profile.format.name)).runtime
    subject = "the model" if key is None else f"the signature {key!r}"
    way_out = "If it needs other values or sizes, give inputs= (--samples or --input)."
    return Unsupported(f"{runtime} cannot time {subject}: {error}. {way_out}")
