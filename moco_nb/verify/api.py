"""`verify_result` and `compare`: they pair the signatures of two models, and check each pair."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from numbers import Integral, Real
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from moco_nb.errors import UsageError, suggestion
from moco_nb.importers import open_source
from moco_nb.ir import Graph, Model, TensorType
from moco_nb.ir.model import no_such_signature
from moco_nb.loading import load
from moco_nb.options import Options, names
from moco_nb.pipeline import KEYWORDS
from moco_nb.quantize.samples import by_signature
from moco_nb.result import Result
from moco_nb.verify.check import Check, Settings
from moco_nb.verify.report import JoinedReport, OutputRow, Report, listed
from moco_nb.verify.running.pair import ModelPair, normalized
from moco_nb.verify.running.result import ResultRunner
from moco_nb.verify.running.runner import Runner, Workspace
from moco_nb.verify.running.source import SourceRunner

_LOAD_KEYWORDS = set(KEYWORDS) - set(Options._fields)
_FOR_EVERY_SIGNATURE = {"trusted", "tags", "state"}
"""The other keywords of `load` name tensors, so by default they are about one signature."""


def verify_result(result: Result, inputs: Any = None, **keywords: Any) -> Report:
    """Runs each signature of a result and its source, each in its own runtime, and compares them.

    `inputs`, `labels` and `metric` may be dicts with an entry under each signature's key.
    Otherwise samples and labels are the first signature's. One without samples gets seeded inputs.

    Args:
        inputs: Samples: an array, `{input name: array}`, an iterable of either, or an .npz file.
        per_node: Compares inner tensors too, to find the first node at fault.
        draws: How many seeded inputs to make, where none are given.
        seed: The seed of those inputs.
        tolerance: The error allowed, as a share of an output's largest magnitude.
        min_snr: The signal-to-noise ratio in dB at which an output passes instead.
        timeout: The seconds that one run may take.
        labels: The right answer for each sample, or `{output name: labels}`, or a file of them.
        metric: What to measure with the labels: a name such as "accuracy", "top5", "perplexity",
            "mse" or "mae", a function of `(labels, outputs)`, or a list of those.
        max_drop: The share of the source's figure that the result may lose.
    """
    settings, parts, reports = _settings(keywords), result.signatures, []
    graphs = {key: part.stages["imported"] for key, part in parts.items()}
    with TemporaryDirectory(prefix="moco_nb-") as folder:
        workspace = Workspace(folder, settings.timeout)
        for key, samples, own in _for_each_signature(graphs, inputs, settings):
            with _naming(key, graphs):
                source, saved = _source(graphs[key], workspace), ResultRunner(parts[key], workspace)
                reports.append(
                    Check(key, ModelPair(source, saved), own, parts[key]).report(samples)
                )
    return JoinedReport(reports) if reports[1:] else reports[0]


def compare(a: Any, b: Any, samples: Any = None, **keywords: Any) -> Report:
    """Compares `b` with `a`: any two files, results, graphs or live models, from any converter.

    Each signature of `a` is compared with the one of its key in `b`, and differs if `b` lacks it.
    `signature=` picks one or several. The other keywords are those of `Result.verify`, and those
    of `load`, which apply to `a`, and to `b` if that is of the same format. `inputs=` may hold
    samples, as in `verify`, or shapes, as in `load`. A Graph or a Model is run as it stands, by
    the interpreter.
    """
    settings, asked = _settings(keywords, _LOAD_KEYWORDS), keywords.pop("signature", None)
    if samples is None and not _selects(keywords.get("inputs")):
        samples = keywords.pop("inputs")
    keywords = {name: given for name, given in keywords.items() if given is not None}
    shared = {"trusted": keywords.get("trusted", False)}
    if keywords.keys() - shared.keys() and _format(a) == _format(b):
        shared = keywords
    keys = () if asked in (None, "*") else names("signature", asked)
    with TemporaryDirectory(prefix="moco_nb-") as folder:
        workspace = Workspace(folder, settings.timeout)
        ours = _runners(a, keywords, asked, workspace)
        theirs = _runners(b, shared, asked, workspace)
        if missing := [key for key in keys if key not in {"*", *ours, *theirs}]:
            raise no_such_signature(missing[0], list(ours))
        partners = _partners(ours, theirs)
        if _is_one_part(a) or _is_one_part(b):
            ours = {key: ours[key] for key in partners or ours}
        graphs, reports = {key: runner.graph for key, runner in ours.items()}, []
        for key, given, own in _for_each_signature(graphs, samples, settings):
            with _naming(key, graphs):
                reports.append(_compared(key, ours[key], theirs, partners.get(key), given, own))
    report = JoinedReport(reports) if reports[1:] else reports[0]
    others = [*Model(graphs).left_out(), *(key for key in theirs if key not in partners.values())]
    if others and not (keys or _is_one_part(a) or _is_one_part(b)):
        report.notes.append(f"These signatures were not compared: {listed(map(repr, others))}.")
    return report


def _settings(keywords: dict[str, Any], others: Iterable[str] = ()) -> Settings:
    """Checks `keywords`, and takes those of `verify` out of it."""
    known = [*Settings._fields, *others]
    if unknown := keywords.keys() - known:
        raise UsageError(f"{min(unknown)}= is not a keyword.{suggestion(min(unknown), known)}")
    given = {key: keywords.pop(key) for key in Settings._fields if key in keywords}
    given = {key: value for key, value in given.items() if value is not None}
    for key in given.keys() - {"per_node", "labels", "metric"}:
        number, least = given[key], 1 if key == "draws" else 0
        kind, noun = (Integral, "whole number") if key in ("draws", "seed") else (Real, "number")
        if not (isinstance(number, kind) and float(number) >= least):
            raise UsageError(f"{key}= takes a {noun} from {least} up, not {number!r}.")
    return Settings(**given)


def _for_each_signature(
    graphs: Mapping[str, Graph], samples: Any, settings: Settings
) -> Iterator[tuple[str, Any, Settings]]:
    """Yields each key, with its own samples and with settings that have its own labels."""
    first = next(iter(graphs))
    inputs = {key: graph.input_names for key, graph in graphs.items()}
    outputs = {key: graph.output_names for key, graph in graphs.items()}
    samples = by_signature(samples, inputs) or {first: samples}
    labels = by_signature(settings.labels, outputs) or {first: settings.labels}
    metrics = by_signature(settings.metric, outputs) or dict.fromkeys(labels, settings.metric)
    for key in graphs:
        own = settings._replace(labels=labels.get(key), metric=metrics.get(key))
        yield key, samples.get(key), own


@contextmanager
def _naming(key: str, graphs: Mapping[str, Graph]) -> Iterator[None]:
    """With several signatures, an error says which one it is about."""
    try:
        yield
    except UsageError as error:
        if len(graphs) == 1:
            raise
        way_out = f"Samples and labels go under the keys {listed(map(repr, graphs))}"
        raise UsageError(f"In the signature {key!r}: {error} {way_out}.") from None


def _selects(inputs: Any) -> bool:
    """Whether `inputs=` is names or shapes, and not samples."""
    if isinstance(inputs, Mapping):
        return all(
            isinstance(part, TensorType | None) or _is_shape(part) for part in inputs.values()
        )
    if isinstance(inputs, list | tuple):
        return all(isinstance(name, str) for name in inputs)
    return inputs is None or (isinstance(inputs, str) and not inputs.endswith((".npz", ".npy")))


def _is_shape(given: Any) -> bool:
    is_listed = isinstance(given, list | tuple)
    return is_listed and not any(isinstance(size, np.ndarray | Mapping) for size in given)


def _format(model: Any) -> object:
    is_loaded = isinstance(model, Result | Graph | Model | Mapping)
    return id(model) if is_loaded else open_source(model).importer


def _is_one_part(model: Any) -> bool:
    """Whether the user has picked one signature, so that no others are expected of it."""
    is_view = isinstance(model, Result) and len(model.signatures) < len(model.model.signatures)
    return is_view or isinstance(model, Graph)


def _source(graph: Graph, workspace: Workspace) -> Runner:
    """Runs what a graph was imported from. One that was built by hand stands for itself."""
    return SourceRunner(graph, workspace) if graph.provenance.source else Runner(graph)


def _runners(
    model: Any, keywords: dict[str, Any], asked: Any, workspace: Workspace
) -> dict[str, Runner]:
    """A runner for each signature that is asked for. A model's only one answers to any key."""
    if isinstance(model, Result):
        parts = model.signatures
        keys = parts if asked in (None, "*") or len(parts) == 1 else names("signature", asked)
        if missing := [key for key in keys if key not in parts]:
            raise no_such_signature(missing[0], list(parts))
        return {key: ResultRunner(parts[key], workspace) for key in keys}
    if isinstance(model, Graph):
        graph = load(model, **keywords) if any(keywords.values()) else model
        return {next(iter(Model.of(graph).signatures)): Runner(graph)}
    default = "*" if keywords.keys() <= _FOR_EVERY_SIGNATURE else None
    try:
        loaded = load(model, signature=default if asked is None else asked, **keywords)
    except UsageError as error:
        if asked is None:
            raise
        loaded = load(model, signature=default, **keywords)
        if isinstance(loaded, Model) and len(loaded.signatures) > 1:
            raise error from None
    graphs = (Model.of(loaded) if isinstance(loaded, Graph) else loaded).signatures
    run = Runner if isinstance(model, Model) else lambda graph: _source(graph, workspace)
    return {key: run(graph) for key, graph in graphs.items()}


def _io_names(runner: Runner) -> set[str]:
    return set(map(normalized, (*runner.graph.input_names, *runner.graph.output_names)))


def _partners(ours: Mapping[str, Runner], theirs: Mapping[str, Runner]) -> dict[str, str]:
    """Pairs equal keys, or else a model's only signature with the one most alike in its names."""
    if (shared := {key: key for key in ours if key in theirs}) or min(len(ours), len(theirs)) > 1:
        return shared
    pairs = ((own, other) for own in ours for other in theirs)
    return dict([max(pairs, key=lambda p: len(_io_names(ours[p[0]]) & _io_names(theirs[p[1]])))])


def _compared(
    key: str,
    reference: Runner,
    theirs: Mapping[str, Runner],
    partner: str | None,
    samples: Any,
    settings: Settings,
) -> Report:
    """A signature without a partner differs, unless another key of `theirs` computes the same.

    That is so in what Keras exports, whose "serve" and "serving_default" are one function.
    """

    def check(other: str) -> Report:
        pair = ModelPair(reference, theirs[other], is_foreign=True)
        return Check(key, pair, settings, None).report(samples)

    if partner is not None:
        return check(partner)
    for other in (k for k, runner in theirs.items() if _io_names(runner) == _io_names(reference)):
        with suppress(UsageError):
            if (report := check(other)).ok:
                report.notes.append(f"The result has no {key!r}, but its {other!r} is the same.")
                return report
    rows = [
        OutputRow(name, "differs", detail="the result has no such signature")
        for name in reference.graph.output_names
    ]
    return Report(
        key, reference.graph, rows, notes=["signature= (--signature) picks what to compare."]
    )
