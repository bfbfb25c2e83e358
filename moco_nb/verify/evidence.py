"""Gathers what the runs show of one output, and gives the verdict on it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from moco_nb.ir import Array, Graph
from moco_nb.measures import Channel, Error, is_float
from moco_nb.verify.classes import Agreement, Head
from moco_nb.verify.measures import Criterion
from moco_nb.verify.report import OutputRow, Verdict, channels_text

Pair = tuple[Array, Array]
"""One run's output from the reference and from the candidate, as real numbers in one layout."""

_ROUNDING_STEPS = 2.5
_FINE_TOLERANCES = 30
"""In float, the noise in what varies may be this many tolerances of that variation."""
_FLOAT_FLOOR = 1e-6
"""Kernels for functions such as tanh and erf err by nearly this much, however small the result."""
_FLOAT_MARGIN = 8
_CLEAN_DB, _CLEAN_KL = 35, 1e-3
"""A quantised output that is this close needs no simulation to pass."""
_MARGIN_DB = 6
"""How much noisier than simulated rounding a quantised output may be."""
_MOST_KL, _LEAST_TOP1 = 0.25, 0.95
"""Class scores fail past both. Such a divergence raises a perplexity by more than a quarter."""
_BURIED_DB = 10
_SENSITIVE = 16
"""A channel is sensitive if simulated noise comes within this factor of its signal."""
_HARDLY_VARIES = "it varies too little on these inputs to be told from rounding"
_SATURATES = "these inputs take tensors past their calibrated ranges"


class Replays(NamedTuple):
    """Other runs of some trials, by their numbers, which take long and are made only on demand."""

    rounded: Callable[[], dict[int, Pair]]
    """The source without and with simulated rounding."""
    unsaturated: Callable[[], dict[int, Pair]]
    """The source, and the result as it would be if no tensor left its calibrated range."""


class Tally:
    """Every measure of one output, over some runs."""

    def __init__(self, head: Head, axes: dict[int, tuple[int, ...]]) -> None:
        self.error, self.classes = Error(by_sample=True), Agreement(head, axes)
        self._head, self._axes = head, axes

    def add(self, want: Array, got: Array) -> None:
        self.error.add(want, got, self._axes.get(want.ndim, [want.ndim - 1]))
        self.classes.add(want, got)

    def like(self, pairs: Sequence[Pair]) -> Tally:
        """A new tally of the same output, over these runs."""
        tally = Tally(self._head, self._axes)
        for want, got in pairs:
            tally.add(want, got)
        return tally


class Evidence:
    """What the runs so far have shown of the output at `position` of `graph`."""

    def __init__(self, graph: Graph, position: int, tally: Tally, criterion: Criterion) -> None:
        self._name, self._value = graph.output_names[position], graph.outputs[position]
        self._criterion, self.tally = criterion, tally
        self.mismatch = ""
        """A fault that needs no measuring, such as a wrong shape."""
        self.blanks: dict[str, None] = {}
        """Why runs told nothing."""
        self.pairs: dict[int, Pair] = {}
        """The runs that were measured, by the number of the trial."""
        self._is_float, self._is_telling = True, False
        self._first: Array | None = None
        self._runs = 0

    def add(self, trial: int, want: Array, got: Array) -> None:
        self.pairs[trial], self._is_float = (want, got), is_float(want)
        self.tally.add(want, got)
        if not want.size:
            self.blanks["empty"] = None
        elif self._is_float and not _is_finite_or_masked(want):
            self.blanks["not finite"] = None
        else:
            self._runs += 1
            self._first = want if self._first is None else self._first
            self._is_telling |= not np.array_equal(want, self._first)

    def row(self, replays: Replays, is_drawn: bool, runs: int) -> OutputRow:
        if self.mismatch:
            return OutputRow(self._name, "differs", detail=self.mismatch)
        verdict, detail = self._verdict(replays, is_drawn)
        if verdict == "match" and (doubt := self._doubt(runs == 1)):
            verdict, detail = "inconclusive", doubt
        error, classes = self.tally.error, self.tally.classes
        row = OutputRow(self._name, verdict, error.relative, error.absolute, error.snr)
        row = row._replace(top1_agreement=classes.top1, kl_divergence=classes.kl, detail=detail)
        worst = error.worst_channel()
        return row._replace(worst_channel=worst.position, channel_snr=worst.snr) if worst else row

    def _doubt(self, has_one_feed: bool) -> str:
        """Why a wrong model could have given this output as well, if one could."""
        if self._is_telling:
            return ""
        if (first := self._first) is None:
            return f"it is {' or '.join(self.blanks)}" if self.blanks else "the source did not run"
        is_flat = (first == first.flat[0]).all() and (first.size > 1 or not first.any())
        return "" if (has_one_feed or self._runs == 1) and not is_flat else "it is constant"

    def _verdict(self, replays: Replays, is_drawn: bool) -> tuple[Verdict, str]:
        error, criterion = self.tally.error, self._criterion
        # A source that is quantised itself may round to the next step in another runtime.
        grid = self._value.type.quantization
        if not error.absolute + error.unequal or (
            grid and error.absolute <= _ROUNDING_STEPS * max(grid.scales)
        ):
            return "match", ""
        if not self._is_float:
            is_wrong = not criterion.accepts(error, False) or (
                criterion.weight_bits and self._excess(self.pairs, replays.rounded())
            )
            detail = f"{error.unequal:,} of {error.count:,} are unequal"
            return ("differs", detail) if is_wrong else ("match", "")
        if error.relative <= criterion.tolerance and not criterion.weight_bits:
            return self._fine_verdict(replays)
        if criterion.min_snr is None or not np.isfinite(error.noise):
            return "differs", ""
        return self._noisy_verdict(replays, is_drawn, criterion.min_snr)

    def _fine_verdict(self, replays: Replays) -> tuple[Verdict, str]:
        """For an output whose error is small beside its largest element, which may hide much."""
        share = _FINE_TOLERANCES * self._criterion.tolerance
        if self._criterion.min_snr is not None:
            share = max(share, 10 ** (-self._criterion.min_snr / 20))
        error = self.tally.error
        floor = _FLOAT_FLOOR * min(error.largest, 1)
        if not _fine_fault(error, share, floor):
            return "match", ""
        if honest := replays.rounded():
            real = self.tally.like([self.pairs[trial] for trial in honest]).error
            fault = _fine_fault(real, share, floor, self.tally.like([*honest.values()]).error)
        else:
            fault = _fine_fault(error, share, _FLOAT_FLOOR * error.largest)
        if fault:
            return "differs", fault
        return ("match", "") if error.snr >= _BURIED_DB else ("inconclusive", _HARDLY_VARIES)

    def _noisy_verdict(
        self, replays: Replays, is_drawn: bool, min_snr: float
    ) -> tuple[Verdict, str]:
        """For an output in which some noise is to be expected."""
        error, classes = self.tally.error, self.tally.classes
        is_simulated = bool(self._criterion.weight_bits)
        way, ratio = min(error.ratios().items(), key=lambda entry: entry[1].snr)
        harm = ""
        is_far = error.ratios()["whole"].snr < min_snr
        if is_far:
            harm = "it is too noisy"
        elif not classes.holds_probabilities and (ruined := self._ruined_channels(replays)):
            harm = f"ruined: {channels_text(ruined)}"
        elif ratio.snr < min_snr:
            harm = f"noise buries how it varies {way}"
        elif is_simulated and classes.kl > _MOST_KL and classes.top1 < _LEAST_TOP1:
            harm = "it picks other classes"
        is_clean = not harm and ratio.snr >= _CLEAN_DB and not classes.kl > _CLEAN_KL
        if (
            is_simulated
            and not is_clean
            and (excess := self._excess(self.pairs, replays.rounded()))
        ):
            unsaturated = replays.unsaturated()
            if not unsaturated or self._excess(unsaturated, replays.rounded()):
                return "differs", harm or excess
            if not is_drawn:
                return "differs", f"{_SATURATES}, and {harm or excess}"
            return ("inconclusive", _SATURATES) if harm else ("match", "")
        if not harm:
            return "match", ""
        # Honest rounding did the harm, which may not matter on inputs that move the output more.
        is_steady = is_drawn or (classes.kl < _CLEAN_KL * 10 and classes.holds_probabilities)
        if is_simulated and is_steady and ratio.snr < min_snr and not is_far:
            return "inconclusive", _HARDLY_VARIES
        return "differs", harm

    def _ruined_channels(self, replays: Replays) -> list[Channel]:
        """A channel that honest rounding makes as noisy is sensitive, and not broken."""
        error = self.tally.error
        broken = error.broken_channels()
        if broken and self._criterion.weight_bits and (simulated := replays.rounded()):
            honest = self.tally.like([*simulated.values()]).error
            as_noisy = {
                (axis, int(i))
                for (axis, _), columns in honest.channels.items()
                for i in np.flatnonzero(columns.noise * _SENSITIVE > columns.signal)
            }
            broken = [c for c in broken if (c.axis, c.position) not in as_noisy]
        return sorted({*error.erased_channels(), *broken})

    def _excess(self, pairs: dict[int, Pair], simulated: dict[int, Pair]) -> str:
        """How the output is further from the source than honest rounding takes it, if it is."""
        if not (trials := sorted(pairs.keys() & simulated.keys())):
            return ""
        real, honest = (self.tally.like([runs[i] for i in trials]) for runs in (pairs, simulated))
        margin = 10 ** (_MARGIN_DB / 10)
        if not self._is_float:
            is_wrong = real.error.unequal > margin * (honest.error.unequal + 1)
            return "more are unequal than rounding explains" * is_wrong
        gap = honest.error.snr - real.error.snr
        if real.error.snr < _CLEAN_DB and gap > _MARGIN_DB:
            return f"rounding alone would leave {honest.error.snr:.0f} dB"
        if real.classes.kl > margin * honest.classes.kl + _CLEAN_KL:
            return f"rounding alone would give a divergence of {honest.classes.kl:.1g}"
        return ""


def _is_finite_or_masked(want: Array) -> bool:
    """Minus infinity beside finite elements is a mask, as on the logits of forbidden tokens."""
    is_finite = np.isfinite(want)
    return bool(is_finite.any() and (is_finite | (want == -np.inf)).all())


def _fine_fault(error: Error, share: float, floor: float, honest: Error | None = None) -> str:
    """Names a channel, or a way of varying, whose noise is more than `share` of its signal.

    Errors of the size of `floor` do not count, nor do those about as large as in `honest`.
    """
    for (axis, width), columns in error.channels.items():
        allowed = np.maximum(share**2 * columns.signal, columns.moments.count * floor**2)
        if honest:
            allowed = np.maximum(allowed, _FLOAT_MARGIN**2 * honest.channels[axis, width].noise)
        wrong = np.flatnonzero(columns.noise > allowed)
        if wrong.size and axis >= 0 and width > 1 and columns.moments.count >= 2:
            channels = [Channel(axis, int(i), 0) for i in wrong]
            return f"wrong for its own size: {channels_text(channels)}"
    for way, (signal, noise) in error.ratios().items():
        explained = _FLOAT_MARGIN**2 * honest.noise if honest else 0
        if noise > max(share**2 * signal, error.count * floor**2, explained):
            return f"how it varies {way} is wrong"
    return ""
