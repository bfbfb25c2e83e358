"""Finds the inner tensors of two models that stand for the same thing, a window at a time."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import accumulate, groupby, islice, permutations
from typing import NamedTuple

import numpy as np

from moco_nb.ir import Array, Value
from moco_nb.measures import Error
from moco_nb.verify.dataflow import inner_values
from moco_nb.verify.running.pair import ModelPair, dequantized, normalized
from moco_nb.verify.running.process import RunFailed
from moco_nb.verify.running.runners import Feed, Runner, Tensors

WINDOW_ELEMENTS = 2**26
_MOST_LAYOUTS = 24
_QUANTILES, _NEAREST_TRIED = 33, 4
_NAME_DECIBELS = 3
"""How much nearer than its namesake another tensor must be."""
_ALIKE_DECIBELS = 6
"""Unrelated tensors of one size and spread stay well under this."""


class Window(NamedTuple):
    """Consecutive tensors of the reference that fit in memory, and their possible twins."""

    ours: list[Value]
    theirs: list[Value]


class TensorPair(NamedTuple):
    """One tensor in both models, as real numbers in the reference's layout and scale."""

    twin: Value
    want: Array
    got: Array
    gain: Array | float = 1
    """What cross-layer equalization multiplied each channel by."""
    clipped_range: tuple[float, float] | None = None
    """What the quantiser clips the tensor to on purpose, as its reader hardly sees the rest."""

    def as_held(self, array: Array) -> Array:
        """The array in the scale and range in which it is rounded, as `damage()` measures it."""
        array = array * self.gain if np.ndim(self.gain) else array
        return array.clip(*self.clipped_range) if self.clipped_range else array


def _float_name(value: Value) -> str:
    """The name of the float tensor that this one is the quantised form of."""
    return re.sub(r"/u?int(8|16)$", "", value.name)


def windows(pair: ModelPair, feed: Feed) -> list[Window]:
    """Splits the inner tensors of both models into windows, at the sizes that this feed gives."""
    ours, theirs = inner_values(pair.reference.graph), inner_values(pair.candidate.graph)
    if pair.is_foreign:
        their_depths = _depths(pair.candidate, theirs, pair.to_candidate(feed))
        return _windows_by_depth(_depths(pair.reference, ours, feed), their_depths)
    named = {value.name: value for value in ours}
    twins = {(named.get(name), v) for v in theirs for name in (v.name, _float_name(v))}
    twins.update(pair.output_values())
    paired, found = {own for own, _ in twins}, []
    for part in _parts(_depths(pair.reference, [v for v in ours if v in paired], feed)):
        others = {other for own, other in twins if own in part}
        found.append(Window(list(part), [value for value in theirs if value in others]))
    return found


def _depths(model: Runner, values: list[Value], feed: Feed) -> dict[Value, int]:
    """For each value, how many elements it and those before it have on this feed."""
    sizes = {value: value.type.size or 0 for value in values}
    if not all(value.is_static for value in values):
        with suppress(RunFailed):
            model.interpret(feed, lambda value, array: sizes.update({value: array.size}))
    return dict(zip(values, accumulate(sizes[value] for value in values)))


def _parts(depths: dict[Value, int]) -> list[dict[Value, int]]:
    return [dict(part) for _, part in groupby(depths.items(), lambda x: x[1] // WINDOW_ELEMENTS)]


def _windows_by_depth(ours: dict[Value, int], theirs: dict[Value, int]) -> list[Window]:
    """Names say nothing here, so each window takes what lies about as deep in the other model."""
    if len(parts := _parts(ours)) == 1:
        return [Window(list(ours), list(theirs))]
    scale, found = max(ours.values(), default=0) / max([*theirs.values(), 1]), []
    for part in parts:
        low, high = min(part.values()) - WINDOW_ELEMENTS, max(part.values()) + WINDOW_ELEMENTS
        found.append(Window(list(part), [v for v in theirs if low <= theirs[v] * scale <= high]))
    return found


def paired_tensors(
    pair: ModelPair, feed: Feed, window: Window, twins: dict[Value, Value], min_snr: float | None
) -> dict[Value, TensorPair]:
    """Runs both models. If `twins` is empty it is filled, so that later feeds pair alike."""
    ours, _ = _real_tensors(pair.reference, feed, window.ours)
    theirs, gains = _real_tensors(pair.candidate, pair.to_candidate(feed), window.theirs)
    if not twins:
        named = _twins_by_name(ours, theirs, pair.is_foreign)
        twins |= _twins_by_value(ours, theirs, named, min_snr) if pair.is_foreign else named
        twins |= {a: b for a, b in pair.output_values() if a in ours and b in theirs}
    ranges, found = pair.candidate.graph.calibration.clipped_ranges, {}
    for value, want in ours.items():
        if (twin := twins.get(value)) and (arrange := layout_change(theirs[twin], want)):
            gain = arrange(gains[twin]) if twin in gains else 1
            limits = ranges.get(_float_name(twin))
            # Any harm that intended clipping does then shows in the tensor's reader.
            want = (want * gain).clip(*limits) / gain if limits else want
            found[value] = TensorPair(twin, want, arrange(theirs[twin]), gain, limits)
    return found


def _real_tensors(model: Runner, feed: Feed, values: list[Value]) -> tuple[Tensors, Tensors]:
    """The tensors as they would be without equalization, and the gains of those that have any."""
    tensors, gains = {v: dequantized(x, v) for v, x in model.inner(feed, values).items()}, {}
    for value, array in tensors.items():
        if (gain := model.graph.calibration.channel_gains.get(_float_name(value))) is not None:
            with suppress(ValueError):  # An operand named after its reader has another shape.
                gains[value] = np.broadcast_to(gain, array.shape)
                tensors[value] = array / gains[value]
    return tensors, gains


def _distance(a: Array, b: Array) -> float:
    with np.errstate(all="ignore"):
        return float(np.nansum(np.abs(a.astype(np.float32) - b)))


def layout_change(array: Array, want: Array) -> Callable[[Array], Array] | None:
    """The function that puts `array` in the layout of `want`, or None if their sizes differ.

    Where several orders of the axes give that shape, the values decide.
    """
    if array.size != want.size:
        return None
    own, sizes = array.squeeze().shape, want.squeeze().shape
    if sorted(own) != sorted(sizes) or len(own) > 6:
        return lambda x: x.reshape(want.shape)

    def arranged(order: tuple[int, ...], x: Array) -> Array:
        return x.squeeze().transpose(order).reshape(want.shape)

    fitting = (p for p in permutations(range(len(own))) if tuple(own[i] for i in p) == sizes)
    if len(orders := list(islice(fitting, _MOST_LAYOUTS))) > 1:
        orders.sort(key=lambda order: _distance(arranged(order, array), want))
    return partial(arranged, orders[0])


def _twins_by_name(ours: Tensors, theirs: Tensors, is_foreign: bool) -> dict[Value, Value]:
    """A converted tensor has the name of the source's that it equals, in some layout."""
    spell = normalized if is_foreign else str
    named, twins = {spell(value.name): value for value in ours}, {}
    for twin, got in theirs.items():
        # TensorFlow's converter joins the names of the nodes that it fuses.
        names = twin.name.split(";") if is_foreign else [_float_name(twin)]
        namesakes = [named[name] for name in map(spell, [twin.name, *names]) if name in named]
        fitting = [value for value in namesakes if ours[value].size == got.size]
        if len(set(fitting)) > 1:
            fitting = [max(fitting, key=lambda value: _snr(ours[value], got))]
        if fitting:
            twins[fitting[0]] = twin  # A tensor's quantised form comes later, and replaces it.
    return twins


def _snr(want: Array, got: Array) -> float:
    """The ratio for the variation about the mean, which is what tells two tensors apart."""
    if not (arrange := layout_change(got, want)) or not want.size or not np.isfinite(want).all():
        return -np.inf
    mean = want.mean(dtype=float)
    return round(Error().add(want - mean, arrange(got) - mean).ratios()["whole"].snr, 1)


def _quantiles(array: Array) -> Array:
    """Evenly spaced order statistics, which no change of layout alters."""
    places = np.linspace(0, array.size - 1, _QUANTILES).astype(int)
    return np.asarray(np.sort(array, axis=None)[places], np.float32)


def _twins_by_value(
    ours: Tensors, theirs: Tensors, named: dict[Value, Value], min_snr: float | None
) -> dict[Value, Value]:
    """Adds pairs of one size whose values are alike, and mends namesakes that are not the same."""
    by_size: dict[int, dict[Value, Array]] = {}
    for value, array in ours.items():
        if array.size > 1 and array.min() < array.max():
            by_size.setdefault(array.size, {})[value] = _quantiles(array)
    namesakes = {twin: value for value, twin in named.items()}
    best: dict[Value, tuple[float, Value]] = {}
    for twin, array in theirs.items():
        scores = {}
        if namesake := namesakes.get(twin):
            scores[namesake] = max(_snr(ours[namesake], array), _ALIKE_DECIBELS) + _NAME_DECIBELS
        if max(scores.values(), default=0) < (min_snr or 80) and array.size in by_size:
            others, quantiles = by_size[array.size], _quantiles(array)
            nearest = sorted(others, key=lambda value: _distance(others[value], quantiles))
            for value in nearest[:_NEAREST_TRIED]:
                scores.setdefault(value, _snr(ours[value], array))
        own = max(scores, key=scores.__getitem__, default=None)
        if own and scores[own] >= max(best.get(own, (0,))[0], _ALIKE_DECIBELS):
            best[own] = scores[own], twin
    return {value: twin for value, (_, twin) in best.items()}
