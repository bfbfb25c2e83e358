"""Runs two models on the same inputs and judges each output."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from moco_nb.ir import Array
from moco_nb.verify.ends import Ends
from moco_nb.verify.jobs import CannotRun, RunFailed
from moco_nb.verify.measures import Criterion, Error, channel_axes, is_float
from moco_nb.verify.models import Feed, Model
from moco_nb.verify.report import OutputRow, Verdict, channels_text
from moco_nb.verify.rounding import Rounding

_ROUNDING_STEPS = 2.5


class Trial(NamedTuple):
    feed: Feed
    want: list[Array]


class _Evidence:
    """What the runs so far have shown of one output."""

    def __init__(self) -> None:
        self.error, self.mismatch = Error(), ""
        self.is_float = self.is_distribution = True
        self.is_telling = False
        self.blanks: dict[str, None] = {}
        """Why runs told nothing."""
        self.first: Array | None = None
        self.runs = 0

    def see(self, want: Array) -> None:
        """Notes whether the reference's output is one that a wrong model could not give as well."""
        self.is_float = is_float(want)
        if not want.size:
            self.blanks["empty"] = None
        elif self.is_float and not np.isfinite(want).all():
            self.blanks["not finite"] = None
        else:
            self.runs += 1
            self.first = want if self.first is None else self.first
            self.is_telling |= not np.array_equal(want, self.first)
            self.is_distribution &= self.is_float and _sums_to_one(want)

    def doubt(self, has_one_feed: bool) -> str:
        if self.is_telling:
            return ""
        if self.first is None:
            return f"it is {' or '.join(self.blanks)}" if self.blanks else "the source did not run"
        is_flat = (self.first == self.first.flat[0]).all() and (
            self.first.size > 1 or not self.first.any()
        )
        return "" if (has_one_feed or self.runs == 1) and not is_flat else "it is constant"


def _sums_to_one(want: Array) -> bool:
    """As a softmax does, whose smallest entries no 8-bit grid holds."""
    axes = {min(1, want.ndim - 1), want.ndim - 1}
    return (
        want.ndim > 0
        and want.min() >= 0
        and any(np.allclose(want.sum(a), 1, atol=0.05) for a in axes)
    )


class Comparison:
    def __init__(
        self, reference: Model, candidate: Model, ends: Ends, criterion: Criterion
    ) -> None:
        self.reference, self.candidate, self.ends = reference, candidate, ends
        self.criterion = criterion
        self.trials: list[Trial] = []
        self.worst: Trial | None = None
        """The one with the largest error."""
        self.failure = self.refusal = ""
        """Why the candidate did not run, and why the reference last turned an input down."""
        self.refused = 0
        self.unstable: set[int] = set()
        """The trials in which rounding explains a difference."""
        self._worst_error = -1.0
        self._evidence = [_Evidence() for _ in reference.graph.outputs]
        self._axes = channel_axes(reference.graph)

    def run(self, feeds: Iterable[Feed]) -> None:
        """The reference goes first through them all, as its process can hold one model open."""
        feeds = list(feeds)
        trials = self._reference_trials(feeds)
        if not trials and not self.trials and self.reference.fall_back(self.refusal):
            self.refused = 0
            trials = self._reference_trials(feeds)
        results = [(trial, self._candidate_outputs(trial.feed)) for trial in trials]
        for trial, got in results:
            if got is not None:
                self._judge(trial, got)

    def _reference_trials(self, feeds: list[Feed]) -> list[Trial]:
        trials = []
        for feed in feeds:
            try:
                trials.append(Trial(feed, self.reference.outputs(feed)))
            except RunFailed as error:
                self.refusal, self.refused = str(error), self.refused + 1
                if isinstance(error, CannotRun):
                    break
        return trials

    def _candidate_outputs(self, feed: Feed) -> list[Array] | None:
        while not self.failure:
            try:
                return self.candidate.outputs(self.ends.forward(feed))
            except RunFailed as error:
                # onert alone lacks kernels for ops that its format has.
                if not (self.candidate.runtime == "onert" and self.candidate.fall_back(str(error))):
                    self.failure = f"{self.candidate.runtime} cannot run it: {error}"
        return None

    def _judge(self, trial: Trial, got: list[Array]) -> None:
        self.trials.append(trial)
        rounding = Rounding(self.reference, trial.feed, self.criterion)
        if self.ends.guessed:
            self.ends.rematch(trial.want, got)
        for i, (want, array) in enumerate(self.ends.outputs(trial.want, got)):
            evidence, size = self._evidence[i], math.inf
            if array is None:
                evidence.mismatch = "the result has no such output"
            elif array.shape != want.shape:
                evidence.mismatch = f"its shape is {list(array.shape)}, not {list(want.shape)}"
            else:
                error = Error().add(want, array)
                if not self.criterion.accepts(error, is_float(want)) and rounding.explains(
                    i, error
                ):
                    evidence.blanks["too sensitive to rounding"], size = None, -1
                    self.unstable.add(len(self.trials))
                else:
                    evidence.see(want)
                    evidence.error.add(want, array, self._axes.get(want.ndim, [want.ndim - 1]))
                    size = error.relative
            if size > self._worst_error:
                self._worst_error, self.worst = size, trial

    def rows(self) -> list[OutputRow]:
        return list(map(self._row, range(len(self._evidence))))

    def _row(self, i: int) -> OutputRow:
        name, evidence = self.reference.graph.output_names[i], self._evidence[i]
        error, worst = evidence.error, evidence.error.worst_channel()
        if detail := self.failure or evidence.mismatch:
            verdict: Verdict = "failed" if self.failure else "differs"
            return OutputRow(name, verdict, detail=detail)
        # A source that is quantised itself may round to the next step in another runtime.
        grid = self.reference.graph.outputs[i].type.quantization
        is_rounding = grid is not None and error.absolute <= _ROUNDING_STEPS * max(grid.scales)
        ruined = [] if evidence.is_distribution or is_rounding else error.ruined_channels()
        if ruined and evidence.is_float and self.criterion.accepts(error, True):
            verdict, detail = "differs", f"ruined: {channels_text(ruined)}"
        elif not (is_rounding or self.criterion.accepts(error, evidence.is_float)):
            verdict = "differs"
            detail = (
                "" if evidence.is_float else f"{error.unequal:,} of {error.count:,} are unequal"
            )
        else:
            detail = evidence.doubt(len(self.trials) == 1)
            verdict = "inconclusive" if detail else "match"
        row = OutputRow(name, verdict, error.relative, error.absolute, error.snr, detail=detail)
        return row._replace(worst_channel=worst.position, channel_snr=worst.snr) if worst else row
