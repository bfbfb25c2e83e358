"""How far one tensor is from another, and how far is too far."""

from __future__ import annotations

import math
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from moco_nb.canonical import ops
from moco_nb.ir import Array, Graph
from moco_nb.ir.emitter import flattened

TOLERANCE = 1e-4
_FEWEST_PER_CHANNEL = 8
_RUINED_DECIBELS = 1


def decibels(signal: float, noise: float) -> float:
    if not noise:
        return math.inf
    return 10 * math.log10(signal / noise) if signal / noise > 0 else -math.inf


class Channel(NamedTuple):
    axis: int
    position: int
    snr: float


class Error:
    """Sums over any number of runs, where the reference is finite."""

    def __init__(self) -> None:
        self.relative = 0.0
        """The largest error, over the largest magnitude of the same run."""
        self.absolute = self.signal = self.noise = 0.0
        self.count = self.unequal = 0
        self._channels: dict[tuple[int, int], Array] = {}
        """By axis and length: each channel's signal, noise, count, and count of non-zeros."""

    def add(self, want: Array, got: Array, axes: Iterable[int] = ()) -> Error:
        self.count += want.size
        if want.dtype.kind in "OSU":
            unequal = int((_encoded(want) != _encoded(got)).sum())
            self.unequal, self.relative = self.unequal + unequal, max(self.relative, unequal > 0)
            return self
        with np.errstate(all="ignore"):
            is_finite = np.isfinite(want)
            self.unequal += int(((want != got) & is_finite).sum())
            sizes = np.where(is_finite, np.abs(want.astype(_wide(want))), 0)
            errors = np.abs(got.astype(_wide(got)) - want)
            errors = np.where(is_finite, np.where(np.isnan(errors), np.inf, errors), 0)
            if largest := float(errors.max(initial=0)):
                self.absolute = max(self.absolute, largest)
                self.relative = max(self.relative, float(largest / sizes.max()))
            signal, noise = sizes**2, errors**2
        self.signal, self.noise = self.signal + float(signal.sum()), self.noise + float(noise.sum())
        for axis in axes:
            others = tuple(i for i in range(want.ndim) if i != axis)
            sums = np.array([part.sum(others) for part in (signal, noise, is_finite, sizes > 0)])
            key = axis, want.shape[axis]
            self._channels[key] = self._channels.get(key, 0) + sums
        return self

    @property
    def snr(self) -> float:
        return decibels(self.signal, self.noise)

    def worst_channel(self) -> Channel | None:
        """The one with the lowest ratio, or where channels hold few numbers, the largest error."""
        found = []
        for (axis, _), (signal, noise, count, _) in self._channels.items():
            if noise.any():
                floor = signal.mean() * (1e-6 if count.min() >= _FEWEST_PER_CHANNEL else 1e6)
                i = int(np.argmax(noise / (signal + floor + 1e-300)))
                found.append(Channel(axis, i, decibels(float(signal[i]), float(noise[i]))))
        return min(found, key=lambda channel: channel.snr, default=None)

    def ruined_channels(self) -> list[Channel]:
        """Those in which the noise is about as large as the signal, however small that is."""
        found = []
        for (axis, _), (signal, noise, count, nonzero) in self._channels.items():
            is_alive = (2 * nonzero > count) & (count >= _FEWEST_PER_CHANNEL)
            is_alive &= signal > 1e-10 * signal.max(initial=0)  # above float32's own rounding
            for i in np.flatnonzero(is_alive & (noise * 10 ** (_RUINED_DECIBELS / 10) > signal)):
                found.append(Channel(axis, int(i), decibels(float(signal[i]), float(noise[i]))))
        return found


def is_float(array: Array) -> bool:
    return array.dtype.kind not in "biuOSU"


def _wide(array: Array) -> type:
    return complex if array.dtype.kind == "c" else float


def _encoded(strings: Array) -> Array:
    return np.array([s.encode() if isinstance(s, str) else s for s in strings.flat], object)


class Criterion(NamedTuple):
    """A float passes within `tolerance` of the largest magnitude, or at `min_snr` dB or more."""

    tolerance: float = TOLERANCE
    min_snr: float | None = None

    def accepts(self, error: Error, is_float: bool) -> bool:
        if not is_float:
            return error.unequal <= (0 if self.min_snr is None else error.count // 5)
        return error.relative <= self.tolerance or (
            self.min_snr is not None and error.snr >= self.min_snr
        )

    def __str__(self) -> str:
        if self.min_snr is None:
            return f"within {self.tolerance:.0e} of the largest magnitude".replace("e-0", "e-")
        return f"a signal-to-noise ratio of {self.min_snr:g} dB or more, and no ruined channel"


class Precision(IntEnum):
    FULL = 0
    HALF_WEIGHTS = 1
    HALF = 2
    QUANTIZED = 3


def precision_of(graph: Graph) -> Precision:
    """The coarsest numbers in a graph of any dialect."""
    found = Precision.FULL
    for node in graph.walk():
        for part in (node, *(node.lowered or ())):
            values = list(filter(None, (*part.inputs, *part.outputs)))
            is_rounding = part.op is ops.FakeQuant or part.op.name.lower().endswith(
                "quantizelinear"
            )
            if (
                is_rounding
                or part.attrs.get("quantization")
                or any(v.type.quantization for v in values)
            ):
                return Precision.QUANTIZED
            for value in values:
                if value.type.dtype in ("float16", "bfloat16"):
                    found = max(found, Precision.HALF_WEIGHTS if value.const else Precision.HALF)
    return found


def criterion_for(before: Precision, after: Precision) -> Criterion:
    """Two runtimes round quantised numbers differently, but by less than quantising does."""
    if Precision.QUANTIZED in (before, after):
        return Criterion(min_snr=15 if before == after else 10)
    return Criterion() if before == after != Precision.HALF else Criterion(min_snr=30)


def channel_axes(graph: Graph) -> dict[int, tuple[int, ...]]:
    """By rank, the axes that may hold channels; the last for any rank that is not listed."""
    layouts = {node.attrs.get("channels_last") for node in flattened(graph.nodes)} - {None}
    images = (1,) if layouts == {False} else ()
    return {0: (), 1: (0,), 2: (1,), 3: (1, 2), 4: images or (3,), 5: images or (4,)}
