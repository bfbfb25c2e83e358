"""verify_result and compare: choosing the models, the inputs and the criterion."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from moco_nb.errors import UsageError, suggestion
from moco_nb.importers import open_source
from moco_nb.ir import Graph, Node, TensorType, Value
from moco_nb.loading import load
from moco_nb.options import Options
from moco_nb.pipeline import KEYWORDS
from moco_nb.result import Result
from moco_nb.verify import quality
from moco_nb.verify.advice import keep_float_advice
from moco_nb.verify.blame import Blame
from moco_nb.verify.converted import Converted
from moco_nb.verify.criteria import (
    TOLERANCE,
    Criterion,
    Precision,
    criterion_for,
    precision_of,
)
from moco_nb.verify.draws import Draws
from moco_nb.verify.ends import Ends
from moco_nb.verify.inputs import given_feeds
from moco_nb.verify.jobs import RunFailed
from moco_nb.verify.loaded import source_of
from moco_nb.verify.models import INTERPRETER, Feed, Model, inner_values
from moco_nb.verify.nodes import NodeComparison
from moco_nb.verify.outputs import Comparison
from moco_nb.verify.report import (
    Fault,
    JoinedReport,
    NodeRow,
    OutputRow,
    Quality,
    Report,
    listed,
    quoted,
)
from moco_nb.verify.streams import given_stream, state_positions

_MOST_NOISY_RUNS = 16
_DRAWS, _CALLS_IN_A_ROW = 4, 8
_NOISY_DRAWS = 24
"""Noise is judged better on more inputs, which a small model runs quickly."""
_SMALL_WEIGHTS, _SMALL_FEED = 2**24, 2**18


class Settings(NamedTuple):
    per_node: bool = False
    draws: int = 0
    """Zero leaves the number to the model's size and precision."""
    seed: int = 0
    tolerance: float | None = None
    min_snr: float | None = None
    timeout: float = 600
    labels: Any = None
    metric: Any = None
    max_drop: float = 0.01


def _settings(keywords: dict[str, Any], others: Any = ()) -> Settings:
    """Takes its own keywords out of `keywords`."""
    known = [*Settings._fields, *others]
    if unknown := keywords.keys() - known:
        raise UsageError(f"{min(unknown)}= is not a keyword.{suggestion(min(unknown), known)}")
    given = {key: keywords.pop(key) for key in Settings._fields if key in keywords}
    for key in ("draws", "seed", "tolerance", "min_snr", "timeout", "max_drop"):
        least = 1 if key == "draws" else 0
        kind, noun = (Integral, "whole number") if key in ("draws", "seed") else (Real, "number")
        if (number := given.get(key)) is not None and not (
            isinstance(number, kind) and float(number) >= least
        ):
            raise UsageError(f"{key}= takes a {noun} from {least} up, not {number!r}.")
    return Settings(**{key: value for key, value in given.items() if value is not None})


def verify_result(result: Result, inputs: Any = None, **keywords: Any) -> Report:
    """Runs a conversion's source and its result, each in its own runtime, and compares them.

    Args:
        inputs: Samples: an array, `{input name: array}`, an iterable of either, or an .npz file.
        per_node: Compares inner tensors too, to find the first node at fault.
        draws: How many seeded inputs to make, where none are given.
        seed: Of those inputs.
        tolerance: The error allowed, as a share of an output's largest magnitude.
        min_snr: The signal-to-noise ratio in dB at which an output passes instead.
        timeout: The seconds that one run may take.
        labels: The right answer for each sample, or `{output name: labels}`, or a file of them.
        metric: What to measure with the labels: a name such as "accuracy", "top5", "perplexity",
            "mse" or "mae", a function of `(labels, outputs)`, or a list of those.
        max_drop: The share of the source's figure that the result may lose.
    """
    settings = _settings(keywords)
    reports = []
    for part in result.signatures.values():
        reference = source_of(part.stages["imported"], settings.timeout)
        with closing(reference), closing(Converted(part, settings.timeout)) as candidate:
            reports.append(_Check(reference, candidate, settings, part).report(inputs))
        inputs, settings = None, settings._replace(labels=None, metric=None)
    return JoinedReport(reports) if reports[1:] else reports[0]


def compare(a: Any, b: Any, samples: Any = None, **keywords: Any) -> Report:
    """Compares `b` with `a`: any two files, results, graphs or live models, from any converter.

    It takes the keywords of `Result.verify`, and those of `load`, which apply to `a`, and to `b`
    if that is of the same format. `inputs=` may hold samples, as in `verify`, or shapes, as in
    `load`. A Graph is run as it stands, by the interpreter.
    """
    settings = _settings(keywords, set(KEYWORDS) - set(Options._fields))
    if samples is None and not _selects(keywords.get("inputs")):
        samples = keywords.pop("inputs")
    with closing(_model(a, keywords, settings)) as reference:
        shared = {"trusted": keywords.get("trusted", False)}
        if keywords.keys() - shared.keys() and _format(b) == _format(a):
            shared = keywords
        with closing(_model(b, shared, settings)) as candidate:
            return _Check(reference, candidate, settings).report(samples)


def _selects(inputs: Any) -> bool:
    """Whether `inputs=` is names or shapes, and not samples."""
    if isinstance(inputs, Mapping):
        return all(isinstance(part, list | tuple | TensorType | None) for part in inputs.values())
    if isinstance(inputs, str):
        return not inputs.endswith((".npz", ".npy"))
    return inputs is None or (
        isinstance(inputs, list | tuple) and all(isinstance(n, str) for n in inputs)
    )


def _format(model: Any) -> object:
    return model if isinstance(model, Result | Graph) else open_source(model).importer


def _model(given: Any, keywords: dict[str, Any], settings: Settings) -> Model:
    if isinstance(given, Result):
        return Converted(given, settings.timeout)
    if isinstance(given, Graph):
        return Model(load(given, **keywords) if any(keywords.values()) else given)
    return source_of(load(given, **keywords), settings.timeout)


def _with_quality(row: OutputRow, qualities: list[Quality]) -> OutputRow:
    """A significant loss of quality fails an output. Good quality excuses no other fault."""
    worse = [q.metric for q in qualities if q.is_worse and q.output == row.output]
    if worse and row.verdict != "differs":
        return row._replace(verdict="differs", detail=f"its {worse[0]} is significantly worse")
    return row


def _as_one_batch(feeds: list[Feed], reference: Model, ends: Ends) -> list[Feed]:
    """Some single samples joined in one feed, as a wrong axis may not show in a batch of one."""
    feeds, types = feeds[:_DRAWS], ends.input_types()
    is_open = all(type_.shape and not isinstance(type_.shape[0], int) for type_ in types)
    shapes = {tuple(array.shape for array in feed) for feed in feeds}
    if not is_open or len(feeds) < 2 or len(shapes) > 1 or any(len(x) != 1 for x in feeds[0]):
        return []
    batch = [np.concatenate(arrays) for arrays in zip(*feeds)]
    try:
        reference.outputs(batch)
    except RunFailed:
        return []
    return [batch]


class _Check:
    def __init__(
        self, reference: Model, candidate: Model, settings: Settings, result: Result | None = None
    ) -> None:
        self._reference, self._candidate, self._settings = reference, candidate, settings
        self._result, self._notes = result, list[str]()
        self._ends = Ends(reference.graph, candidate.graph, is_foreign=result is None)
        before, self._precision = precision_of(reference.graph), precision_of(candidate.graph)
        self._exact = self._criterion = criterion_for(before, before, [reference.graph])
        """What every stage must meet, unless it quantises."""
        graphs = [reference.graph, candidate.graph]
        if isinstance(candidate, Converted) and self._precision == Precision.QUANTIZED:
            graphs.append(candidate.canonical)
        if result is None:
            self._criterion = criterion_for(before, self._precision, graphs)
        elif "quantized" in result.stages:
            self._criterion = criterion_for(Precision.FULL, self._precision, graphs)
        if settings.tolerance is not None or settings.min_snr is not None:
            tolerance = TOLERANCE if settings.tolerance is None else settings.tolerance
            is_exact = self._exact == self._criterion
            self._criterion = Criterion(tolerance, settings.min_snr)
            self._exact = self._criterion if is_exact else self._exact
        self._outputs = Comparison(reference, candidate, self._ends, self._criterion)
        self._outputs.quantized = result.stages.get("quantized") if result else None
        self._tasks = quality.tasks(settings.labels, settings.metric, reference.graph)
        self._has_state = bool(state_positions(reference.graph))

    def report(self, samples: Any) -> Report:
        if self._tasks and samples is None:
            raise UsageError("labels= needs the samples that they belong to (--samples).")
        noun = self._run_drawn() if samples is None else self._run_given(samples)
        outputs, reference = self._outputs, self._reference
        qualities, count = self._qualities(), len(outputs.trials) - outputs.probes
        rows = [_with_quality(row, qualities) for row in outputs.rows()]
        values = dict(zip(reference.graph.output_names, reference.graph.outputs))
        failing = [values[row.output] for row in rows if row.verdict == "differs"]
        nodes, fault = self._per_node(failing) if self._settings.per_node else ({}, None)
        if cause := self._cause(rows):
            if not fault or cause.node:
                fault = cause
            elif fault.node:
                fault = cause.at(fault)
            if not failing:
                rows = [r._replace(verdict="differs", detail="before quantisation") for r in rows]
        if failing and not self._settings.per_node and not (fault and fault.node):
            self._notes.append("per_node=True (--per-node) finds the first node at fault.")
        if unstable := len(outputs.unstable):
            self._notes.append(
                f"Differences on {unstable} of the inputs are left out: rounding alone moves the "
                "source's own outputs as far."
            )
        if outputs.refused:
            self._notes.append(
                f"The source did not take {outputs.refused} of the inputs: {outputs.refusal}."
            )
        if samples is None and any(row.verdict == "inconclusive" for row in rows):
            self._notes.append("Real samples may show more: pass them as inputs= (--samples).")
        edge_cases = f" and {outputs.probes} edge case{'s' * (outputs.probes != 1)}"
        return Report(
            self._result.signature if self._result else "serving_default",
            reference.graph,
            reference=reference.runtime,
            runtime=self._candidate.runtime,
            criterion=self._criterion,
            runs=f"{count} {noun}{'s' * (count != 1)}" + edge_cases * bool(outputs.probes),
            outputs=rows,
            nodes=nodes,
            fault=fault,
            notes=[*reference.notes, *self._candidate.notes, *self._ends.notes, *self._notes],
            quality=qualities,
            is_import_checked=(reference.runtime != INTERPRETER and not reference.has_stand_in)
            or not reference.graph.provenance.source,
        )

    def _qualities(self) -> list[Quality]:
        """The quality of each labelled output that both models gave for every sample."""
        outputs, graph, max_drop = self._outputs, self._reference.graph, self._settings.max_drop
        if self._tasks and outputs.refused:
            raise UsageError(f"The source does not take every labelled sample: {outputs.refusal}.")
        return [
            quality.measure(task, outputs.trials, pairs, graph, max_drop)
            for task in self._tasks
            if len(pairs := outputs.pairs[task.position]) == len(outputs.trials)
            and not outputs.failure
        ]

    def _cause(self, rows: list[OutputRow]) -> Fault | None:
        trial = self._outputs.worst
        if self._result is None or trial is None or self._outputs.failure:
            return None
        errors = [row.error for row in rows if row.verdict == "differs"]
        is_slight = errors and all(error <= self._exact.tolerance for error in errors)
        fails = self._outputs.fails_at if is_slight else None
        blame = Blame(self._result.history, self._reference, trial, self._exact, fails)
        return blame.find(self._candidate) if errors else blame.before_quantizing()

    def _run_given(self, samples: Any) -> str:
        """They may be in the form that either model takes."""
        samples = list(samples) if hasattr(samples, "__next__") else samples
        if self._has_state:
            with suppress(UsageError):
                stream = self._in_either_form(given_stream, samples)
                self._outputs.run(stream, in_a_row=True)
                return "consecutive input"
        self._outputs.run(self._in_either_form(given_feeds, samples))
        return "given input"

    def _in_either_form(self, read: Callable[[Any, Graph], list[Feed]], samples: Any) -> list[Feed]:
        try:
            return read(samples, self._reference.graph)
        except UsageError as error:
            try:
                return list(map(self._ends.backward, read(samples, self._candidate.graph)))
            except (UsageError, KeyError):
                raise error from None

    def _run_drawn(self) -> str:
        """Runs inputs that the user did not give, and says what they were."""
        outputs = self._outputs
        if self._result and (kept := self._result.graph.calibration.samples):
            ends = Ends(self._reference.graph, self._result.stages["laid out"])
            feeds = list(map(ends.backward, kept))
            outputs.run(feeds, in_a_row=self._has_state)
            if not self._has_state:
                outputs.run(_as_one_batch(feeds, self._reference, self._ends))
            with suppress(UsageError):  # Only edge cases are lost if no sizes can be found.
                self._probe(self._draws())
            return "calibration sample"
        outputs.is_drawn, draws = True, self._draws()
        outputs.run(feeds := draws.ordinary(self._settings.draws or _DRAWS))
        if self._criterion.grids and not self._settings.draws and self._is_small(feeds[0]):
            outputs.run(draws.ordinary(_NOISY_DRAWS - _DRAWS))
        if self._has_state:
            outputs.run(draws.stream(max(self._settings.draws, _CALLS_IN_A_ROW)), in_a_row=True)
        if any(row.verdict == "inconclusive" for row in outputs.rows()):
            outputs.run(draws.spare())
        self._probe(draws)
        self._notes += draws.notes
        if (grids := self._criterion.grids) and grids.is_calibrated and self._exact.grids is None:
            self._notes.append("Only real samples can show that the calibrated ranges are right.")
        return "seeded input"

    def _draws(self) -> Draws:
        return Draws(self._reference, self._candidate, self._ends, self._settings.seed)

    def _is_small(self, feed: Feed) -> bool:
        weights = sum(value.type.nbytes or 0 for value in self._reference.graph.constants)
        return weights <= _SMALL_WEIGHTS and sum(array.nbytes for array in feed) <= _SMALL_FEED

    def _probe(self, draws: Draws) -> None:
        """A fault is hard to trace on an edge case, so these run only while none is known."""
        if not any(row.verdict in ("differs", "failed") for row in self._outputs.rows()):
            self._outputs.probe(draws.probes())

    def _per_node(self, failing: list[Value]) -> tuple[dict[Node, NodeRow], Fault | None]:
        outputs = self._outputs
        if not (outputs.worst and inner_values(self._reference.graph)):
            return {}, None
        is_foreign = self._result is None
        nodes = NodeComparison(
            self._reference, self._candidate, self._ends, self._criterion, is_foreign
        )
        others = [trial for trial in outputs.trials if trial is not outputs.worst]
        is_noisy = self._criterion.min_snr is not None
        try:
            nodes.compare([outputs.worst, *others][: _MOST_NOISY_RUNS if is_noisy else 1], failing)
        except RunFailed as error:
            self._notes.append(f"Inner tensors could not be compared: {error}.")
        rows = nodes.rows()
        self._notes += nodes.notes
        if self._result and (advice := keep_float_advice(self._result, rows.values()))[0]:
            self._notes.append(
                f"keep_float={list(advice[0])} gains {advice[1]:.0f} dB on the calibration samples."
            )
        if ruined := [
            quoted(row.node) for row in rows.values() if row.ruined_channels and is_noisy
        ]:
            self._notes.append(f"Some channels are ruined at {listed(ruined)}.")
        hidden = next((row.node for row in rows.values() if row.verdict == "differs"), None)
        if hidden and not failing and not is_noisy:
            self._notes.append(f"{hidden!r} differs, though no output shows it on these inputs.")
        return rows, nodes.first_fault(failing)
