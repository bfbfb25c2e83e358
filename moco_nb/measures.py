"""How far one tensor is from another. Quantisation and verification both measure with these.

The signal of a tensor is the part of it that varies. An offset that every sample or every class
shares, or a mask of -1e9, would otherwise make any noise look small.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from moco_nb.ir import Array

FEWEST_ROWS = 8
"""Fewer values than this say too little about how one channel varies."""
_RESOLUTION = 1e-12
"""Variation under this share of a tensor's power is only the rounding of float32."""
_LEAST_MASK, _MASK_GAP = 2**13, 6
"""Masks are at least this large, and so many empty octaves part them from the other elements."""
_MOST_COLORS = 4
_RUINED_SHARE = 10**-0.1
"""A channel is ruined when its noise has this share of its signal's power: a ratio of 1 dB."""
_APART = 0.01
"""A channel stands apart from the others when their powers differ by this factor."""
_WIDE, _IDLE_SHARE, _FAINT_NOISE = 16, 0.25, 0.02
"""Among this many channels some are rightly idle, such as the corner pixels of an image. Small
channels count there only if they are more than that share, and their noise is more than faint."""


def decibels(signal: float, noise: float) -> float:
    """The signal-to-noise ratio of two sums of squares, in dB."""
    if not noise:
        return math.inf
    return 10 * math.log10(signal / noise) if signal / noise > 0 else -math.inf


class Ratio(NamedTuple):
    """The sums of squares of a signal and of the noise in it."""

    signal: float = 0.0
    noise: float = 0.0

    @property
    def snr(self) -> float:
        """The ratio in dB."""
        return decibels(self.signal, self.noise)


class Channel(NamedTuple):
    """One channel of a tensor, with its signal-to-noise ratio in dB."""

    axis: int
    position: int
    snr: float


def _squares(rows: Array) -> Array:
    """The sum of squares of each column, in float64 only where float32 cannot hold it."""
    sums = np.einsum("ij,ij->j", rows, rows).astype(float)
    fits = 1e-25 < sums.max() < math.inf
    return np.asarray(sums if fits else np.einsum("ij,ij->j", rows, rows, dtype=float))


class Columns:
    """The signal and the noise in each column of a matrix whose rows arrive run by run."""

    def __init__(self) -> None:
        self.count = 0
        self.noise = self._mean = self._squares = np.zeros(1)

    def add(self, rows: Array, errors: Array) -> None:
        """Takes in some rows of the reference, and their errors, as Chan et al. (1979) do."""
        mean, total = rows[0].astype(float), self.count + len(rows)
        if len(rows) > 1:
            # Sums about the first row keep their digits, whatever offset the rows share.
            offsets = rows - rows[0]
            sums = np.einsum("ij->j", offsets).astype(float)
            self._squares = self._squares + np.maximum(_squares(offsets) - sums**2 / len(rows), 0)
            mean += sums / len(rows)
        shift = mean - self._mean
        self._squares = self._squares + shift**2 * (self.count * len(rows) / total)
        self._mean = self._mean + shift * (len(rows) / total)
        self.count, self.noise = total, self.noise + _squares(errors)

    @property
    def power(self) -> Array:
        """The sum of squares about zero."""
        return self._squares + self.count * self._mean**2

    @property
    def variation(self) -> Array:
        """The sum of squares about the mean, with Bessel's correction for when rows are few."""
        return self._squares * (self.count / max(self.count - 1, 1))

    @property
    def varies(self) -> Array:
        """Whether each column varies by more than the rounding of float32."""
        return np.asarray(self.variation > _RESOLUTION * self.power)

    @property
    def signal(self) -> Array:
        """Each column's variation, or its power where it is constant or has too few rows."""
        return np.where(self.varies & (self.count >= FEWEST_ROWS), self.variation, self.power)


def masked(want: Array) -> Array | None:
    """Where a tensor holds a mask such as -1e9, far beyond its other elements, if anywhere."""
    if max(want.max(), -want.min()) < _LEAST_MASK:
        return None
    exponents = np.frexp(want)[1]
    octaves = np.unique(exponents[want != 0])
    after_gap = octaves[1:][(np.diff(octaves) > _MASK_GAP) & (octaves[1:] > math.log2(_LEAST_MASK))]
    return exponents >= after_gap[0] if after_gap.size else None


def _signal_and_error(want: Array, got: Array, finds_masks: bool) -> tuple[Array, Array]:
    """Real arrays in which masks, and elements of `want` that are not finite, are no signal."""
    want, got = np.atleast_1d(want, got)
    if "c" in (want.dtype.kind, got.dtype.kind):
        want, got = (np.concatenate([x.real, x.imag], axis=-1) for x in (want, got))
    is_narrow = all(x.dtype.kind not in "iu" and x.itemsize <= 4 for x in (want, got))
    want, got = (np.asarray(x, np.float32 if is_narrow else float) for x in (want, got))
    error = np.asarray(got - want)
    if max(want.max(), -want.min()) < _LEAST_MASK:
        return want, _without_nan(error)
    is_live = np.isfinite(want)
    if not is_live.all():
        # A mask of minus infinity is lost if the element comes back among the others.
        lowest = want.min(where=is_live, initial=np.inf)
        is_lost = (want == -np.inf) & np.isfinite(got) & (got > lowest)
        error = np.where(is_live, error, np.where(is_lost, np.inf, 0)).astype(want.dtype)
        want = np.where(is_live, want, 0)
    if finds_masks and (is_mask := masked(want)) is not None:
        # A mask's error counts as the same share of the largest other element.
        is_live &= ~is_mask
        error = np.where(is_mask, error / want * np.abs(want[is_live]).max(), error)
    if not is_live.all() and is_live.any():
        want = np.where(is_live, want, want[is_live].mean(dtype=float).astype(want.dtype))
    return want, _without_nan(error)


def _without_nan(error: Array) -> Array:
    return np.where(np.isnan(error), np.inf, error) if np.isnan(error.max()) else error


def squared_error(want: Array, got: Array) -> float:
    """The sum of squares that `Noise` would count as noise, without the cost of the rest."""
    if not want.size:
        return 0.0
    with np.errstate(all="ignore"):
        error = _signal_and_error(want, got, finds_masks=True)[1]
        return float(_squares(error.reshape(-1, error.shape[-1])).sum())


def as_rows(array: Array, axis: int | None) -> Array:
    """A matrix with a column for each position along `axis`, or one column if that is None."""
    if axis is None:
        return array.reshape(-1, 1)
    return np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])


def _centred(rows: Array) -> Array:
    return np.asarray(rows - np.einsum("ij->i", rows)[:, None] / rows.shape[1])


class Noise:
    """Signal-to-noise ratios of one tensor, over any number of runs.

    `by_sample` also measures how each single element varies from sample to sample. That takes
    memory, so it is meant for outputs. Without `finds_masks`, huge elements are signal too.
    """

    def __init__(self, by_sample: bool = False, finds_masks: bool = True) -> None:
        self.channels: dict[tuple[int, int], Columns] = defaultdict(Columns)
        """By axis and length. Where no axis was given it is -1, and the tensor is one channel."""
        self.noise = 0.0
        self._by_sample, self._finds_masks = by_sample, finds_masks
        self._across: dict[Any, Columns] = {}
        """Those of `channels` that lie along the last axis given, which count each element once."""
        self._within: dict[Any, Columns] = defaultdict(Columns)
        """By their length, the rows less their own means."""
        self._samples: dict[Any, Columns] = defaultdict(Columns)
        """By shape, the batch items, with a column for each element."""

    def add(self, want: Array, got: Array, axes: Sequence[int] = ()) -> Noise:
        """Takes in one run. Any of `axes` may hold channels; the last runs along each row."""
        if want.size:
            with np.errstate(all="ignore"):
                self._add(*_signal_and_error(want, got, self._finds_masks), axes)
        return self

    def _add(self, want: Array, error: Array, axes: Sequence[int]) -> None:
        for axis in [*axes] or (None,):
            rows, errors = as_rows(want, axis), as_rows(error, axis)
            key = -1 if axis is None else axis % want.ndim, rows.shape[1]
            self.channels[key].add(rows, errors)
        self._across[key] = self.channels[key]
        self.noise = sum(float(c.noise.sum()) for c in self._across.values())
        # The colours of an image may rightly be equal, and inner feature maps hold no scores.
        is_row = want.ndim <= 3 or (self._by_sample and rows.shape[1] > _MOST_COLORS)
        if is_row and rows.shape[1] > 1:
            self._within[rows.shape[1]].add(_centred(rows), _centred(errors))
        if self._by_sample and want.ndim > 2:
            items = len(want), -1
            self._samples[want.shape[1:]].add(want.reshape(items), error.reshape(items))

    def ratios(self) -> dict[str, Ratio]:
        """A ratio for the whole tensor, and one for each way in which it has been seen to vary."""
        power = sum(float(columns.power.sum()) for columns in self._across.values())
        found = {"whole": Ratio(power, self.noise)}
        ways = "from row to row", "from sample to sample", "within a row"
        for way, groups in zip(ways, (self._across, self._samples, self._within)):
            signal = noise = 0.0
            for columns in groups.values():
                is_constant = groups is self._within and not columns.varies.any()
                variation = float((columns.power if is_constant else columns.variation).sum())
                if variation > _RESOLUTION * power:
                    signal += variation
                    noise += float(np.nan_to_num(columns.noise.sum(), nan=np.inf, posinf=np.inf))
            if signal:
                found[way] = Ratio(signal, noise)
        return found

    @property
    def snr(self) -> float:
        """The lowest of the ratios, in dB."""
        return min(ratio.snr for ratio in self.ratios().values())

    def snr_of(self, noise: float) -> float:
        """The ratio in dB if the noise had this sum of squares, such as one layer's part of it."""
        return decibels(min(ratio.signal for ratio in self.ratios().values()), noise)

    def channel_snr(self) -> tuple[float, ...]:
        """Each channel's ratio in dB, along the last axis given. It is NaN if all is zero."""
        if not self._across:
            return ()
        columns = max(self._across.values(), key=lambda columns: columns.count)
        with np.errstate(all="ignore"):
            ratios = 10 * np.log10(columns.signal / columns.noise)
        return tuple(np.where(columns.signal > 0, ratios, np.nan).tolist())

    def worst_channel(self) -> Channel | None:
        """The channel with the lowest ratio or, if they hold few numbers, the largest error."""
        return min(self._chosen(_worst), key=lambda channel: channel.snr, default=None)

    def ruined_channels(self) -> list[Channel]:
        """The channels whose noise is about as large as their signal, and not by chance."""
        return sorted({*self.erased_channels(), *self.broken_channels()})

    def erased_channels(self) -> list[Channel]:
        """The ruined channels that are far smaller than the rest, as scores beside pixels are."""
        return self._chosen(_erased)

    def broken_channels(self) -> list[Channel]:
        """The ruined channels that are far noisier than the rest, as a dead channel is."""
        return self._chosen(_broken)

    def _chosen(self, choose: Callable[[Array, Array, int], Iterable[int]]) -> list[Channel]:
        """The channels that `choose` picks on each axis, given signal, noise and count of rows."""
        found = []
        for (axis, _), columns in self.channels.items():
            if axis >= 0 and columns.noise.any():
                signal, noise = columns.signal, columns.noise
                for i in choose(signal, noise, columns.count):
                    found.append(Channel(axis, int(i), decibels(float(signal[i]), float(noise[i]))))
        return found


def _worst(signal: Array, noise: Array, count: int) -> list[int]:
    floor = signal.mean() * (1e-6 if count >= FEWEST_ROWS else 1e6)
    with np.errstate(all="ignore"):
        return [int(np.argmax(noise / (signal + floor + 1e-300)))]


def _erased(signal: Array, noise: Array, count: int) -> Array:
    is_small = (signal < _APART * signal.mean()) & (signal > _RESOLUTION * signal.max())
    if len(signal) >= _WIDE:
        is_small &= noise > count * _FAINT_NOISE**2
        is_small &= is_small.mean() >= _IDLE_SHARE
    return np.flatnonzero(is_small & (noise > _RUINED_SHARE * signal) & (count >= FEWEST_ROWS))


def _broken(signal: Array, noise: Array, count: int) -> Array:
    is_noisy = (_APART * noise > np.median(noise)) & (noise > _APART * signal.mean())
    return np.flatnonzero(is_noisy & (noise > _RUINED_SHARE * signal) & (count >= FEWEST_ROWS))


class Error(Noise):
    """The ratios of `Noise`, with the largest error and the count of unequal elements."""

    def __init__(self, by_sample: bool = False, finds_masks: bool = True) -> None:
        super().__init__(by_sample, finds_masks)
        self.relative = 0.0
        """The largest error, over the largest magnitude of the same run, masks apart."""
        self.absolute = self.largest = 0.0
        """The largest error and the largest magnitude of any run."""
        self.count = self.unequal = 0

    def add(self, want: Array, got: Array, axes: Sequence[int] = ()) -> Error:
        """Takes in one run. Strings are only counted as equal or not."""
        self.count += want.size
        if want.dtype.kind in "OSU":
            unequal = int((_encoded(want) != _encoded(got)).sum())
            self.unequal, self.relative = self.unequal + unequal, max(self.relative, unequal > 0)
        else:
            self.unequal += int(((want != got) & np.isfinite(want)).sum())
            super().add(want, got, axes)
        return self

    def _add(self, want: Array, error: Array, axes: Sequence[int]) -> None:
        super()._add(want, error, axes)
        size, gap = float(np.abs(want).max()), float(np.abs(error).max())
        self.largest, self.absolute = max(self.largest, size), max(self.absolute, gap)
        if gap:
            self.relative = max(self.relative, gap / size if size else math.inf)


def is_float(array: Array) -> bool:
    """Whether the array holds real or complex floating-point numbers, of any width."""
    return array.dtype.kind not in "biuOSU"


def _encoded(strings: Array) -> Array:
    return np.array([s.encode() if isinstance(s, str) else s for s in strings.flat], object)
