"""`verify_result` and `compare`, which pair the signatures of two models and check each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

import numpy as np

from moco_nb.errors import MocoError, UsageError, listed
from moco_nb.importers import open_source
from moco_nb.ir import Graph, Model, TensorType
from moco_nb.ir.model import no_such_signature
from moco_nb.loading import load
from moco_nb.options import Options, check_keywords, names
from moco_nb.pipeline import KEYWORDS
from moco_nb.quantize.samples import by_signature
from moco_nb.result import Result
from moco_nb.verify.check import Check, Settings
from moco_nb.verify.report import OutputRow, Report
from moco_nb.verify.running.pair import ModelPair, normalized
from moco_nb.verify.running.results import ResultRunner
from moco_nb.verify.running.runners import Runner, SourceRunner, Workspace

Runners = dict[str, Runner]
"""A runner for each signature of a model, by key."""


def verify_result(result: Result, inputs: Any = None, **keywords: Any) -> Report:
    """Runs each signature of a result and its source, each in its own runtime, and compares them.

    `Result.verify` describes the arguments.
    """
    settings, parts = checked_settings(keywords), result.signatures

    def check(key: str, samples: Any, own: Settings) -> Report:
        pair = ModelPair(sources[key], ResultRunner(parts[key], workspace))
        return Check(key, pair, own, parts[key]).report(samples)

    with (workspace := Workspace(settings.timeout)):
        sources = {key: _source(part.stages["imported"], workspace) for key, part in parts.items()}
        return _check_each(sources, inputs, settings, check)


def compare(a: Any, b: Any, samples: Any = None, **keywords: Any) -> Report:
    """Compares `b` with `a`: any two files, results, graphs or live models, from any converter.

    Signatures with the same key are compared, and `signature=` picks one or several. One that `b`
    lacks differs if it was picked, or if converting `a` to the format of `b` would have kept it.
    The other keywords are those of `Result.verify`, and those of `load`, which apply to `a`, and to
    `b` if that is of the same format. `inputs=` may hold samples, as in `verify`, or shapes, as in
    `load`. A Graph or a Model is run as it stands, by the interpreter.
    """
    settings = checked_settings(keywords, set(KEYWORDS) - set(Options._fields))
    if samples is None and not selects(keywords.get("inputs")):
        samples = keywords.pop("inputs")
    asked = keywords.pop("signature", None)
    keywords = {name: given for name, given in keywords.items() if given is not None}
    is_shared = keywords.keys() - {"trusted"} and _format(a) == _format(b)
    trusted = {"trusted": keywords.get("trusted", False)}

    def check(key: str, samples: Any, own: Settings, other: str = "") -> Report:
        if other := other or partners.get(key, ""):
            pair = ModelPair(ours[key], theirs[other], is_foreign=True)
            return Check(key, pair, own, None).report(samples)
        # One function may have two keys, as "serve" and "serving_default" in what Keras exports.
        for other in (k for k in theirs if _io_names(theirs[k]) == _io_names(ours[key])):
            with suppress(UsageError):
                if (report := check(key, samples, own, other)).ok:
                    report.notes.append(f"The result lacks {key!r}, but {other!r} is the same.")
                    return report
        detail, graph = "the result has no such signature", ours[key].graph
        rows = [OutputRow(name, "differs", detail=detail) for name in graph.output_names or [key]]
        way_out = f"To leave it out, give signature={[*partners] or '...'} (--signature)."
        return Report(key, graph, rows, notes=[way_out])

    with (workspace := Workspace(settings.timeout)):
        ours = _runners(a, asked, keywords, workspace)
        theirs = _runners(b, asked, keywords if is_shared else trusted, workspace)
        if missing := {*names("signature", asked)} - {"*", *ours, *theirs}:
            raise no_such_signature(min(missing), list(ours))
        partners = _partners(ours, theirs)
        is_one = _is_one_signature(a) or _is_one_signature(b)
        expected = [] if is_one else ours if asked else _kept_by_default(a, b, ours, theirs)
        checked = {key: ours[key] for key in ours if key in partners or key in expected}
        report = _check_each(checked, samples, settings, check)
    left_out = Model({key: runner.graph for key, runner in checked.items()}).left_out()
    left_out += [*ours.keys() - checked, *theirs.keys() - partners.values()]
    if left_out and not is_one and asked in (None, "*"):
        others = listed(map(repr, sorted(set(left_out))))
        report.notes.append(f"These signatures were not compared: {others}.")
    return report


def _source(graph: Graph, workspace: Workspace) -> Runner:
    """Runs what a graph was imported from. One that was built by hand stands for itself."""
    return SourceRunner(graph, workspace) if graph.provenance.source else Runner(graph)


def _runners(model: Any, asked: Any, keywords: dict[str, Any], workspace: Workspace) -> Runners:
    """The signatures that were asked for. A model with only one gives it, whatever its key."""
    keys = {*names("signature", asked)} - {"*"}
    if isinstance(model, Graph):
        graph = load(model, **keywords) if any(keywords.values()) else model
        return {next(iter(Model.of(graph).signatures)): Runner(graph)}
    parts = (model if isinstance(model, Result) else _loaded(model, asked, keywords)).signatures
    if len(parts) > 1 and (missing := keys - parts.keys()):
        raise no_such_signature(min(missing), list(parts))
    chosen: dict[str, Any] = {key: parts[key] for key in parts if key in keys} or parts
    if isinstance(model, Model):
        return {key: Runner(graph) for key, graph in chosen.items()}
    runner = ResultRunner if isinstance(model, Result) else _source
    return {key: runner(part, workspace) for key, part in chosen.items()}


def _loaded(model: Any, asked: Any, keywords: dict[str, Any]) -> Model:
    """The keywords of `load` that name tensors are about the default signature alone."""
    every = "*" if keywords.keys() <= {"trusted", "tags", "state"} else None
    try:
        loaded: Graph | Model = load(model, signature=asked or every, **keywords)
    except MocoError:  # It may lack the key, or have a further signature that cannot be read.
        loaded = load(model, signature=every if asked else None, **keywords)
        if isinstance(loaded, Graph) and asked in loaded.provenance.signatures:
            raise
    else:  # A module's method would otherwise have the default key.
        loaded = Model({asked: loaded}) if asked and isinstance(loaded, Graph) else loaded
    return Model.of(loaded)


def _partners(ours: Runners, theirs: Runners) -> dict[str, str]:
    """Pairs equal keys. Failing that, an only signature goes with the one that is most like it."""
    if ours.keys() & theirs.keys() or 1 not in (len(ours), len(theirs)):
        return {key: key for key in ours if key in theirs}
    alike = {(a, b): len(_io_names(ours[a]) & _io_names(theirs[b])) for a in ours for b in theirs}
    return dict([max(alike, key=alike.__getitem__)])


def _kept_by_default(a: Any, b: Any, ours: Runners, theirs: Runners) -> list[str]:
    """The keys that a conversion of `a` would keep. An ONNX file may hold any one of them."""
    source, target = (next(iter(each.values())).profile for each in (ours, theirs))
    if target and not target.format.has_signatures and not isinstance(b, Mapping):
        return []
    # TensorFlow has no profile, and only the default signature of its models is converted.
    return list(ours) if source or isinstance(a, Model | Mapping) else list(ours)[:1]


def _io_names(runner: Runner) -> set[str]:
    return set(map(normalized, (*runner.graph.input_names, *runner.graph.output_names)))


def _format(model: Any) -> object:
    is_loaded = isinstance(model, Result | Graph | Model | Mapping)
    return id(model) if is_loaded else open_source(model).importer


def _is_one_signature(model: Any) -> bool:
    """Whether the user has picked one signature, so that no others are expected of it."""
    is_view = isinstance(model, Result) and len(model.signatures) < len(model.model.signatures)
    return is_view or isinstance(model, Graph)


def checked_settings(keywords: dict[str, Any], others: Iterable[str] = ()) -> Settings:
    """Checks `keywords`, and takes those of `verify` out of it."""
    check_keywords(keywords, [*Settings._fields, *others])
    given = {key: keywords.pop(key) for key in Settings._fields if key in keywords}
    given = {key: value for key, value in given.items() if value is not None}
    for key in given.keys() - {"per_node", "labels", "metric"}:
        number, least = given[key], 1 if key == "draws" else 0
        kind, noun = (Integral, "whole number") if key in ("draws", "seed") else (Real, "number")
        if not (isinstance(number, kind) and float(number) >= least):
            raise UsageError(f"{key}= takes a {noun} from {least} up, not {number!r}.")
    return Settings(**given)


def selects(inputs: Any) -> bool:
    """Whether `inputs=` is names or shapes, and not samples."""
    if isinstance(inputs, Mapping):
        return all(isinstance(x, TensorType | None) or _is_shape(x) for x in inputs.values())
    if isinstance(inputs, list | tuple):
        return all(isinstance(name, str) for name in inputs)
    return inputs is None or (isinstance(inputs, str) and not inputs.endswith((".npz", ".npy")))


def _is_shape(given: Any) -> bool:
    """Whether it is a list of sizes, and not of samples."""
    is_listed = isinstance(given, list | tuple)
    return is_listed and not any(isinstance(size, np.ndarray | Mapping) for size in given)


def _check_each(
    runners: Runners, samples: Any, settings: Settings, check: Callable[..., Report]
) -> Report:
    """Calls `check` with each key, its own samples, and settings that have its own labels."""
    first, reports = next(iter(runners)), []
    inputs = {key: runner.graph.input_names for key, runner in runners.items()}
    outputs = {key: runner.graph.output_names for key, runner in runners.items()}
    samples = by_signature(samples, inputs) or {first: samples}
    labels = by_signature(settings.labels, outputs) or {first: settings.labels}
    metrics = by_signature(settings.metric, outputs) or dict.fromkeys(labels, settings.metric)
    for key in runners:
        try:
            own = settings._replace(labels=labels.get(key), metric=metrics.get(key))
            reports.append(check(key, samples.get(key), own))
        except UsageError as error:
            if len(runners) == 1:
                raise
            keys = f"Samples and labels go under the keys {listed(map(repr, runners))}"
            way_out = f"{keys}, and signature= (--signature) leaves signatures out"
            raise UsageError(f"In the signature {key!r}: {error} {way_out}.") from None
    return Report.joined(reports)
