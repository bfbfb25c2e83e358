"""Runs two models on the same inputs, and gathers the evidence on each output."""

from __future__ import annotations

import math
from collections.abc import Iterable

from moco_nb.canonical import ops
from moco_nb.ir import Array, Graph
from moco_nb.ir.emitter import flattened
from moco_nb.measures import Error, is_float
from moco_nb.verify.classes import heads
from moco_nb.verify.criteria import Criterion, channel_axes
from moco_nb.verify.ends import Ends
from moco_nb.verify.evidence import Evidence, Tally, fixed_outputs
from moco_nb.verify.jobs import CannotRun, RunFailed
from moco_nb.verify.models import Feed, Model
from moco_nb.verify.replays import Pair, Replays
from moco_nb.verify.report import OutputRow
from moco_nb.verify.rounding import Rounding
from moco_nb.verify.streams import Trial, carried
from moco_nb.verify.verdicts import Judge

_FAINT = 1e-6
_MOST_REPLAYS = 16
_SIZED_BY_VALUES = ops.NonMaxSuppression, ops.NonZero, ops.While
"""After these, a little noise may rightly change a shape."""


class Comparison:
    def __init__(
        self, reference: Model, candidate: Model, ends: Ends, criterion: Criterion
    ) -> None:
        self.reference, self.candidate, self.ends = reference, candidate, ends
        self.criterion = criterion
        self.is_drawn = False
        """Whether the inputs are random, and so unlike those that the model was made for."""
        self.quantized: Graph | None = None
        """That stage of the candidate's conversion, if it is known."""
        self.trials: list[Trial] = []
        self.worst: Trial | None = None
        """The one with the largest error."""
        self.failure = self.refusal = ""
        """Why the candidate did not run, and why the reference last turned an input down."""
        self.refused = self.probes = 0
        """How many inputs the reference turned down, and how many trials were edge cases."""
        self.unstable: set[int] = set()
        """The trials in which rounding explains a difference."""
        graph = reference.graph
        self.pairs: list[list[Pair]] = [[] for _ in graph.outputs]
        """For each output, what both models gave in each trial in which the shapes agreed."""
        self._worst_error = -1.0
        self._rows: list[OutputRow] | None = None
        axes = channel_axes(graph)
        self._evidence = [
            Evidence(Tally(head, axes), is_fixed)
            for head, is_fixed in zip(heads(graph), fixed_outputs(graph))
        ]

    def run(self, feeds: Iterable[Feed], in_a_row: bool = False) -> None:
        """With `in_a_row`, each model takes its own state from each call to the next."""
        for trial, got in self._results(list(feeds), in_a_row):
            self._judge(trial, got)

    def probe(self, feeds: Iterable[Feed]) -> None:
        """Runs edge cases, such as zeros. They count against an output, but never for it."""
        for trial, got in self._results(list(feeds), in_a_row=False):
            self._judge(trial, got, is_probe=True)
            self.probes += 1

    def _results(self, feeds: list[Feed], in_a_row: bool) -> list[tuple[Trial, list[Array]]]:
        """The reference goes first through them all, as its process can hold one model open."""
        trials = self._reference_trials(feeds, in_a_row)
        if not trials and not self.trials and self.reference.fall_back(self.refusal):
            self.refused = 0
            trials = self._reference_trials(feeds, in_a_row)
        results: list[tuple[Trial, list[Array]]] = []
        for trial in trials:
            feed = self.ends.forward(trial.feed)
            if trial.continues:
                feed = carried(self.candidate.graph, feed, results[-1][1])
            if (got := self._candidate_outputs(feed, trial.continues)) is None:
                break
            results.append((trial, got))
        return results

    def _reference_trials(self, feeds: list[Feed], in_a_row: bool) -> list[Trial]:
        trials: list[Trial] = []
        continues = False
        for feed in feeds:
            fed = carried(self.reference.graph, feed, trials[-1].want) if continues else feed
            try:
                trials.append(Trial(fed, self.reference.outputs(fed, continues), continues))
                continues = in_a_row
            except RunFailed as error:
                self.refusal, self.refused, continues = str(error), self.refused + 1, False
                if isinstance(error, CannotRun):
                    break
        return trials

    def _candidate_outputs(self, feed: Feed, continues: bool) -> list[Array] | None:
        while not self.failure:
            try:
                return self.candidate.outputs(feed, continues)
            except RunFailed as error:
                # onert alone lacks kernels for ops that its format has.
                if not (self.candidate.runtime == "onert" and self.candidate.fall_back(str(error))):
                    self.failure = f"{self.candidate.runtime} cannot run it: {error}"
        return None

    def _judge(self, trial: Trial, got: list[Array], is_probe: bool = False) -> None:
        number = len(self.trials)
        self.trials.append(trial)
        # A model that has proved sensitive to its sums may be as sensitive to any other rounding.
        is_everywhere = bool(self.unstable)
        rounding = Rounding(
            self.reference, trial.feed, self.criterion, self.is_drawn, is_everywhere
        )
        if self.ends.guessed:
            self.ends.rematch(trial.want, got)
        for i, (want, array) in enumerate(self.ends.outputs(trial.want, got)):
            evidence, size = self._evidence[i], math.inf
            if i in self.ends.hidden or (is_probe and self._passes_probe(evidence, want, array)):
                continue
            self._rows = None
            if array is None:
                evidence.mismatch = "the result has no such output"
            elif array.shape != want.shape:
                evidence.mismatch = f"its shape is {list(array.shape)}, not {list(want.shape)}"
            else:
                self.pairs[i].append((want, array))
                error = Error().add(want, array)
                is_accepted = self.criterion.accepts(error, is_float(want))
                if not is_accepted and rounding.explains(i, error):
                    evidence.blanks["too sensitive to rounding"], size = None, -1
                    self.unstable.add(number)
                else:
                    evidence.add(number, want, array)
                    size = error.relative
            if size > self._worst_error:
                self._worst_error, self.worst = size, trial

    def _passes_probe(self, evidence: Evidence, want: Array, got: Array | None) -> bool:
        """Quantised ranges were not made for edge cases, so there any finite result passes."""
        is_noisy = self.criterion.min_snr is not None
        if got is None or got.shape != want.shape:
            nodes = flattened(self.reference.graph.walk())
            return is_noisy and any(node.op in _SIZED_BY_VALUES for node in nodes)
        error = Error().add(want, got)
        if is_noisy:
            return math.isfinite(error.absolute)
        # On zeros the whole output may be rounding, so it is measured against other runs too.
        is_faint = is_float(want) and error.absolute <= _FAINT * evidence.tally.error.largest
        return is_faint or self.criterion.accepts(error, is_float(want))

    def fails_at(self, stage: Graph) -> bool:
        """Whether a stage of the conversion, in the interpreter, fails the measured trials too."""
        model, ends = Model(stage), Ends(self.reference.graph, stage)
        other = Comparison(self.reference, model, ends, self.criterion)
        measured = {trial for evidence in self._evidence for trial in evidence.runs}
        for trial in (self.trials[number] for number in sorted(measured)[:_MOST_REPLAYS]):
            other._judge(trial, model.outputs(ends.forward(trial.feed)))
        return any(row.verdict == "differs" for row in other.rows())

    def rows(self) -> list[OutputRow]:
        graph = self.reference.graph
        shown = [i for i in range(len(graph.outputs)) if i not in self.ends.hidden]
        if self.failure:
            return [OutputRow(graph.output_names[i], "failed", detail=self.failure) for i in shown]
        if self._rows is None:
            models = self.reference, self.candidate
            has_one_feed = len(self.trials) - self.probes == 1
            replays = Replays(
                *models, self.ends, self.trials, self.criterion.grids, self.is_drawn, self.quantized
            )
            self._rows = [
                Judge(graph, i, self._evidence[i], self.criterion, replays).row(has_one_feed)
                for i in shown
            ]
        return self._rows
