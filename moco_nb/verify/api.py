"""`verify_result` and `compare`, which check their keywords and then each signature."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

import numpy as np

from moco_nb.errors import UsageError, suggestion
from moco_nb.ir import Graph, TensorType
from moco_nb.options import Options
from moco_nb.pipeline import KEYWORDS
from moco_nb.quantize.samples import by_signature
from moco_nb.result import Result
from moco_nb.verify.check import Check, Settings
from moco_nb.verify.report import OutputRow, Report, listed
from moco_nb.verify.running.pair import ModelPair
from moco_nb.verify.running.result import ResultRunner
from moco_nb.verify.running.runner import Workspace
from moco_nb.verify.signatures import Signatures, source_runner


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
    settings, parts = _settings(keywords), result.signatures
    graphs = {key: part.stages["imported"] for key, part in parts.items()}

    def check(key: str, samples: Any, own: Settings) -> Report:
        pair = ModelPair(source_runner(graphs[key], workspace), ResultRunner(parts[key], workspace))
        return Check(key, pair, own, parts[key]).report(samples)

    with (workspace := Workspace(settings.timeout)):
        return _check_each(graphs, inputs, settings, check)


def compare(a: Any, b: Any, samples: Any = None, **keywords: Any) -> Report:
    """Compares `b` with `a`: any two files, results, graphs or live models, from any converter.

    Each signature of `a` is compared with the one of its key in `b`, and differs if `b` lacks it.
    `signature=` picks one or several. The other keywords are those of `Result.verify`, and those
    of `load`, which apply to `a`, and to `b` if that is of the same format. `inputs=` may hold
    samples, as in `verify`, or shapes, as in `load`. A Graph or a Model is run as it stands, by
    the interpreter.
    """
    settings = _settings(keywords, set(KEYWORDS) - set(Options._fields))
    if samples is None and not _selects(keywords.get("inputs")):
        samples = keywords.pop("inputs")

    def against(other: str, key: str, samples: Any, own: Settings) -> Report:
        pair = ModelPair(paired.ours[key], paired.theirs[other], is_foreign=True)
        return Check(key, pair, own, None).report(samples)

    def check(key: str, samples: Any, own: Settings) -> Report:
        if key in paired.partners:
            return against(paired.partners[key], key, samples, own)
        # One function may have two keys, as "serve" and "serving_default" in what Keras exports.
        for other in paired.lookalikes(key):
            with suppress(UsageError):
                if (report := against(other, key, samples, own)).ok:
                    report.notes.append(f"The result lacks {key!r}, but {other!r} is the same.")
                    return report
        detail, graph = "the result has no such signature", graphs[key]
        rows = [OutputRow(name, "differs", detail=detail) for name in graph.output_names or [key]]
        return Report(key, graph, rows, notes=["To leave it out, give signature= (--signature)."])

    with (workspace := Workspace(settings.timeout)):
        paired = Signatures(a, b, keywords, workspace)
        graphs = {key: runner.graph for key, runner in paired.ours.items()}
        report = _check_each(graphs, samples, settings, check)
    if others := listed(map(repr, paired.left_out)):
        report.notes.append(f"These signatures were not compared: {others}.")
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


def _selects(inputs: Any) -> bool:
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
    graphs: Mapping[str, Graph], samples: Any, settings: Settings, check: Callable[..., Report]
) -> Report:
    """Calls `check` with each key, its own samples, and settings that have its own labels."""
    first, reports = next(iter(graphs)), []
    inputs = {key: graph.input_names for key, graph in graphs.items()}
    outputs = {key: graph.output_names for key, graph in graphs.items()}
    samples = by_signature(samples, inputs) or {first: samples}
    labels = by_signature(settings.labels, outputs) or {first: settings.labels}
    metrics = by_signature(settings.metric, outputs) or dict.fromkeys(labels, settings.metric)
    for key in graphs:
        try:
            own = settings._replace(labels=labels.get(key), metric=metrics.get(key))
            reports.append(check(key, samples.get(key), own))
        except UsageError as error:
            if len(graphs) == 1:
                raise
            way_out = f"Samples and labels go under the keys {listed(map(repr, graphs))}"
            raise UsageError(f"In the signature {key!r}: {error} {way_out}.") from None
    return Report.joined(reports)
