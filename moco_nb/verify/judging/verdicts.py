"""Gives the verdict on one output, from its record and from what simulated rounding does."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np

from moco_nb.measures import FEWEST_ROWS, Channel, is_float
from moco_nb.verify.judging.records import Measures, OutputRecord, Runs
from moco_nb.verify.judging.simulation import Simulations
from moco_nb.verify.report import OutputRow, Verdict, channels_text

Finding = tuple[Verdict, str]
"""A verdict with its reason."""

_MATCH: Finding = "match", ""
_HARDLY_VARIES: Finding = "inconclusive", "it varies too little here to be told from rounding"
_CLIPS = "these inputs take tensors past their calibrated ranges"
_UNSUITED: Finding = "inconclusive", "it was calibrated for inputs unlike these random ones"
_AMPLIFIED: Finding = "inconclusive", "on random inputs it amplifies a hybrid kernel's rounding"
_REORDERED: Finding = (
    "inconclusive",
    "one step of rounding changes which boxes are kept; verify their scores with outputs=",
)
_STEPS = 2.5
"""A quantised output may be this many steps of its scale away."""

_FINE_TOLERANCES = 30
"""In float, the noise in what varies may be this many tolerances of that variation."""
_FLOAT_FLOOR = 1e-6
"""Kernels for functions such as tanh and erf err by nearly this much, however small the result."""
_SMALL_OUTPUT = 0.1
"""For an output whose largest magnitude is under this, the floor falls in proportion."""
_FLOAT_MARGIN = 64
"""The factor by which float noise may have more power than simulated rounding."""
_BURIED_DB = 10
"""Under this ratio a close float output is all rounding, and shows nothing."""

_CLEAN_DB, _CLEAN_KL = 35, 1e-3
"""A quantised output that is this close needs no simulation to pass."""
_MARGIN_DB = 6
"""How much noisier than simulated rounding a quantised output may be."""
_CALIBRATED_WEIGHTS_DB = 12
"""A wider margin for weights that were rounded to suit real samples, as GPTQ rounds them."""
_FAIR_DB = 25
"""Noise under this level is no fault where calibration may be its cause."""
_MOST_KL, _LEAST_TOP1 = 0.25, 0.95
"""Class scores fail past both. Such a divergence raises a perplexity by more than a quarter."""
_STEADY_KL = 0.01
"""Probabilities that diverge by less are as good as equal, however little they vary."""
_SENSITIVE = 16
"""A channel is sensitive if simulated noise comes within this factor of its signal."""


class Judge:
    """Judges one output."""

    def __init__(self, record: OutputRecord, simulations: Simulations) -> None:
        self._criterion, self._simulations = simulations.criterion, simulations
        self._record, self._runs, self._measures = record, record.runs, record.measures
        self._over = partial(Measures, record.measures.head)
        """Gives new measures of this output, over some pairs."""
        self._error, self._classes = record.measures.error, record.measures.classes

    def row(self, has_one_feed: bool) -> OutputRow:
        """The verdict, with the measures behind it."""
        if self._record.mismatch:
            return OutputRow(self._record.name, "differs", detail=self._record.mismatch)
        verdict, detail = self._finding()
        if verdict == "differs" and self._simulations.reorders_boxes(self._record.value):
            verdict, detail = _REORDERED
        if verdict == "match" and (doubt := self._record.doubt(has_one_feed)):
            verdict, detail = "inconclusive", doubt
        error, classes = self._error, self._classes
        row = OutputRow(self._record.name, verdict, error.relative, error.absolute, error.snr)
        if worst := error.worst_channel():
            row = row._replace(worst_channel=worst.position, channel_snr=worst.snr)
        return row._replace(detail=detail, top1_agreement=classes.top1, kl_divergence=classes.kl)

    @cached_property
    def _rounded(self) -> Runs:
        simulated = self._simulations.rounded[self._record.position]
        return {trial: pair for trial, pair in simulated.items() if trial in self._runs}

    def _finding(self) -> Finding:
        error, criterion = self._error, self._criterion
        # A source that is quantised itself may round to the next step in another runtime.
        quantization = self._record.value.type.quantization
        is_rounding = quantization and error.absolute <= _STEPS * quantization.scales.max()
        if is_rounding or not (error.absolute or error.unequal):
            return _MATCH
        if not all(is_float(want) for want, _ in self._runs.values()):
            return self._of_integers()
        if error.relative <= criterion.tolerance and not criterion.widths:
            return self._of_close_floats()
        if criterion.min_snr is None or not math.isfinite(error.noise):
            return "differs", ""
        return self._of_noisy_floats(criterion.min_snr)

    def _of_integers(self) -> Finding:
        is_right = self._criterion.accepts(self._error, is_float=False)
        if is_right and self._criterion.widths and self._rounded:
            real, expected = self._side_by_side(self._runs, self._rounded)
            is_right = real.error.unequal <= 10 ** (_MARGIN_DB / 10) * (expected.error.unequal + 1)
        detail = f"{self._error.unequal:,} of {self._error.count:,} are unequal"
        return _MATCH if is_right else ("differs", detail)

    def _of_close_floats(self) -> Finding:
        """The error is small beside the largest element, but that element may hide much."""
        share = _FINE_TOLERANCES * self._criterion.tolerance
        if self._criterion.min_snr is not None:
            share = max(share, 10 ** (-self._criterion.min_snr / 20))
        floor = _FLOAT_FLOOR * min(self._error.largest / _SMALL_OUTPUT, 1)
        if not _fine_fault(self._measures, nothing := self._over([]), share, floor):
            return _MATCH
        if self._rounded:
            fault = _fine_fault(*self._side_by_side(self._runs, self._rounded), share, floor)
        else:
            fault = _fine_fault(self._measures, nothing, share, _FLOAT_FLOOR * self._error.largest)
        if fault:
            return "differs", fault
        return _MATCH if self._error.snr >= _BURIED_DB else _HARDLY_VARIES

    def _of_noisy_floats(self, min_snr: float) -> Finding:
        """Asks two things: whether the noise does harm, and whether it exceeds rounding's."""
        harm, runs, is_random = self._harm(min_snr), self._runs, self._simulations.is_random
        if not self._criterion.widths:
            return ("differs", harm) if harm else _MATCH
        quiet = [self._over(half.values()) for half in self._quiet_half(runs)]
        if not harm and all(map(_is_clean, (self._measures, *quiet))):
            return _MATCH
        excess = self._excess(runs, self._rounded)
        if (excess or is_random) and (finding := self._of_calibrated(harm, excess)):
            return finding
        if excess:
            return "differs", harm or excess
        if not harm:
            return _MATCH
        # Rounding alone did the harm, which may not matter on inputs that move the output more.
        is_hybrid = is_random and self._criterion.has_same_weights
        if is_hybrid and not _is_clean(self._over(self._rounded.values())):
            return _AMPLIFIED
        is_steady = self._classes.holds_probabilities and self._classes.kl < _STEADY_KL
        is_buried = self._error.snr < min_snr <= self._error.ratios()["whole"].snr
        return _HARDLY_VARIES if is_buried and (is_random or is_steady) else ("differs", harm)

    def _of_calibrated(self, harm: str, excess: str) -> Finding | None:
        """Separates the error of a calibrated result's weights from that of its ranges."""
        simulated, i = self._simulations, self._record.position
        if not (exact := simulated.exact_activations[i]):
            return None
        weights_alone = simulated.rounded_weights[i]
        if fault := self._excess(exact, weights_alone, _CALIBRATED_WEIGHTS_DB):
            if simulated.is_random and self._over(exact.values()).error.snr >= _FAIR_DB:
                return _UNSUITED
            return "differs", harm or excess or f"with exact activations, {fault}"
        # An excess that the interpreter does not show is the runtime's doing.
        if not excess or self._excess(self._runs, simulated.interpreted[i]):
            return None
        if simulated.is_random:
            is_coarse = self._excess(simulated.unclipped[i], self._rounded, _CALIBRATED_WEIGHTS_DB)
            return _UNSUITED if harm or is_coarse or self._excess(exact, weights_alone) else _MATCH
        # Ranges that were calibrated on many samples are rightly wider than a few samples need.
        if not harm and self._error.snr >= _FAIR_DB:
            return _MATCH
        if self._excess(self._runs, simulated.unclipped[i]):
            return "differs", f"{_CLIPS}, and {harm or excess}"
        intended = simulated.as_quantized[i]
        return _MATCH if intended and not (harm or self._excess(self._runs, intended)) else None

    def _harm(self, min_snr: float) -> str:
        """What makes the output unfit for use, whether or not rounding is the cause."""
        ratios, classes = self._error.ratios(), self._classes
        if ratios["whole"].snr < min_snr:
            return "it is too noisy"
        if not classes.holds_probabilities and (ruined := self._ruined_channels()):
            return f"ruined: {channels_text(ruined)}"
        if self._error.snr < min_snr:
            return f"noise buries how it varies {min(ratios, key=lambda way: ratios[way].snr)}"
        picks_others = classes.kl > _MOST_KL and classes.top1 < _LEAST_TOP1
        return "it picks other classes" if picks_others and self._criterion.widths else ""

    def _ruined_channels(self) -> list[Channel]:
        """A channel that simulated rounding makes as noisy is sensitive, and not broken."""
        broken = self._error.broken_channels()
        if broken and self._criterion.widths:
            expected = self._over(self._rounded.values()).error
            sensitive = {
                (axis, int(i))
                for (axis, _), columns in expected.channels.items()
                for i in np.flatnonzero(columns.noise * _SENSITIVE > columns.signal)
            }
            broken = [c for c in broken if (c.axis, c.position) not in sensitive]
        return sorted({*self._error.erased_channels(), *broken})

    def _quiet_half(self, runs: Runs) -> Iterator[Runs]:
        """Yields the trials with the smaller random inputs, where the others may drown a fault."""

        def largest_input(trial: int) -> float:
            floats = (x for x in self._simulations.trials[trial].feed if x.dtype.kind == "f")
            return max((float(np.abs(x).max(initial=0)) for x in floats), default=0)

        if self._simulations.is_random and len(runs) >= 2 * FEWEST_ROWS:
            yield {i: runs[i] for i in sorted(runs, key=largest_input)[: len(runs) // 2]}

    def _side_by_side(self, runs: Runs, others: Runs) -> tuple[Measures, Measures]:
        """The measures of each, over the trials that both have."""
        trials = sorted(runs.keys() & others.keys())
        return self._over(runs[i] for i in trials), self._over(others[i] for i in trials)

    def _excess(self, runs: Runs, simulated: Runs, margin_db: float = _MARGIN_DB) -> str:
        """How the runs are further from the source than the simulated ones, if they are."""
        shared = {trial: pair for trial, pair in runs.items() if trial in simulated}
        for part in (shared, *self._quiet_half(shared)):
            real, expected = self._side_by_side(part, simulated)
            snr, expected_snr = real.error.snr, expected.error.snr
            if snr < min(_CLEAN_DB, expected_snr - margin_db):
                return f"it is {min(expected_snr, 99) - snr:.0f} dB noisier than rounding explains"
            if real.classes.kl > 10 ** (margin_db / 10) * expected.classes.kl + _CLEAN_KL:
                return "it diverges more than rounding explains"
        return ""


def _is_clean(measures: Measures) -> bool:
    return measures.error.snr >= _CLEAN_DB and not measures.classes.kl > _CLEAN_KL


def _fine_fault(real: Measures, expected: Measures, share: float, floor: float) -> str:
    """Names a channel, or a way of varying, whose noise is more than `share` of its signal.

    Errors of the size of `floor` do not count, nor do those about as large as in `expected`.
    """
    for error, rounded in (real.error, expected.error), (real.with_masks, expected.with_masks):
        for key, columns in error.channels.items():
            (axis, width), count = key, columns.count
            allowed = np.maximum(share**2 * columns.signal, count * floor**2)
            if key in rounded.channels:
                allowed = np.maximum(allowed, _FLOAT_MARGIN * rounded.channels[key].noise)
            wrong = np.flatnonzero(columns.noise > allowed)
            if wrong.size and axis >= 0 and width > 1 and count > 1:
                channels = [Channel(axis, int(i), 0) for i in wrong]
                return f"wrong for its own size: {channels_text(channels)}"
    least = max(real.error.count * floor**2, _FLOAT_MARGIN * expected.error.noise)
    for way, (signal, noise) in real.error.ratios().items():
        if noise > max(share**2 * signal, least):
            return "it is wrong on average" if way == "whole" else f"how it varies {way} is wrong"
    return ""
