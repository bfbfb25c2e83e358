"""Finds the tensors of two models that stand for the same thing."""

from __future__ import annotations

import re
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np

from moco_nb.ir import Array, Value
from moco_nb.measures import Error
from moco_nb.verify.criteria import Criterion
from moco_nb.verify.ends import Ends, arrangements, plain, real
from moco_nb.verify.models import Feed, Model, Tensors

_GRID_SUFFIX = re.compile(r"/u?int(8|16)$")
_SKETCH_POINTS = 33
_NEAREST_TRIED = 4
_NAME_DECIBELS = 3
"""How much nearer than its namesake another tensor must be."""
_ALIKE_DECIBELS = 6
"""Unrelated tensors of one size and spread stay well under this."""


class Window(NamedTuple):
    """Consecutive tensors of the reference, and those of the candidate that may stand for them."""

    ours: list[Value]
    theirs: list[Value]


class Pair(NamedTuple):
    """One tensor in both models, as real numbers in the reference's layout and scale."""

    other: Value
    want: Array
    got: Array
    gain: Array | None = None
    """What the quantiser multiplied each channel by."""
    meant_range: tuple[float, float] | None = None
    """What the quantiser clips the tensor to on purpose, as its reader hardly sees the rest."""

    def as_held(self, array: Array) -> Array:
        """In the scale and range in which the tensor is rounded, as `damage()` measures it."""
        array = array if self.gain is None else array * self.gain
        return array if self.meant_range is None else array.clip(*self.meant_range)


def paired_tensors(
    reference: Model,
    candidate: Model,
    ends: Ends,
    feed: Feed,
    window: Window,
    twins: dict[Value, Value],
    criterion: Criterion,
    is_foreign: bool,
) -> dict[Value, Pair]:
    """Runs both models. If `twins` is empty it is filled, so that later feeds pair alike."""
    want = _real_tensors(reference, feed, window.ours)
    theirs = _real_tensors(candidate, ends.forward(feed), window.theirs)
    if not twins:
        named = _pair_by_name(want, theirs, is_foreign)
        twins |= _pair_by_value(want, theirs, named, criterion) if is_foreign else named
        twins |= {
            own: other for own, other in ends.output_pairs() if own in want and other in theirs
        }
    ranges, pairs = candidate.graph.calibration.clipped_ranges, {}
    for value, array in want.items():
        if (other := twins.get(value)) is None or (order := _nearest(theirs[other], array)) is None:
            continue
        gain = _gain(candidate, other, theirs[other])
        gain = None if gain is None else _arranged(gain, array, order)
        got = _arranged(theirs[other], array, order)
        pair = Pair(other, array, got, gain, ranges.get(unrounded_name(other)))
        if pair.meant_range:  # Any harm that this clipping does then shows in the reader.
            pair = pair._replace(want=pair.as_held(array) / (1 if gain is None else gain))
        pairs[value] = pair
    return pairs


def _gain(model: Model, value: Value, array: Array) -> Array | None:
    if (gain := model.graph.calibration.channel_gains.get(unrounded_name(value))) is not None:
        with suppress(ValueError):  # An operand that is named after its reader has another shape.
            return np.broadcast_to(gain, array.shape)
    return None


def _real_tensors(model: Model, feed: Feed, values: list[Value]) -> Tensors:
    tensors = {value: real(array, value) for value, array in model.inner(feed, values).items()}
    for value, array in tensors.items():
        if (gain := _gain(model, value, array)) is not None:
            tensors[value] = array / gain
    return tensors


def unrounded_name(value: Value) -> str:
    """Of the float tensor that this one is the quantised form of."""
    return _GRID_SUFFIX.sub("", value.name)


def _distance(a: Array, b: Array) -> float:
    with np.errstate(all="ignore"):
        return float(np.nansum(np.abs(a.astype(np.float32) - b)))


def _nearest(array: Array, want: Array) -> int | None:
    """Which of its arrangements is in the layout of `want`. Among equal sizes, the values say."""
    options = list(arrangements(array, want.shape))
    if len(options) < 2:
        return 0 if options else None
    return min(range(len(options)), key=lambda i: _distance(options[i], want))


def arranged_like(array: Array, want: Array) -> Array | None:
    """`array` in the layout of `want`, or None if their sizes differ."""
    order = _nearest(array, want)
    return None if order is None else _arranged(array, want, order)


def _arranged(array: Array, want: Array, order: int) -> Array:
    return next(islice(arrangements(array, want.shape), order, None))


def _pair_by_name(want: Tensors, got: Tensors, is_foreign: bool) -> dict[Value, Value]:
    """A converted tensor has the name of the source's that it equals, in some layout."""
    spell = plain if is_foreign else str
    named = {spell(value.name): value for value in want}
    pairs: dict[Value, Value] = {}
    for other in got:
        # TensorFlow's converter joins the names of the nodes that it fuses.
        names = other.name.split(";") if is_foreign else [unrounded_name(other)]
        namesakes = [named[name] for name in map(spell, [other.name, *names]) if name in named]
        if fitting := [value for value in namesakes if want[value].size == got[other].size]:
            best = (
                max(fitting, key=lambda v: _snr(want[v], got[other])) if fitting[1:] else fitting[0]
            )
            pairs[best] = other  # a tensor's quantised form comes after it
    return pairs


def _snr(want: Array, got: Array) -> float:
    """Of the variation about the mean, which is what tells two tensors apart."""
    arranged = arranged_like(got, want)
    if arranged is None or not want.size or not np.isfinite(want).all():
        return -np.inf
    mean = want.mean(dtype=float)
    return round(Error().add(want - mean, arranged - mean).ratios()["whole"].snr, 1)


def _sketch(array: Array) -> Array:
    """Evenly spaced order statistics, which no change of layout alters."""
    places = np.linspace(0, array.size - 1, _SKETCH_POINTS).astype(int)
    return np.asarray(np.sort(array, axis=None)[places], np.float32)


def _pair_by_value(
    want: Tensors, got: Tensors, named: dict[Value, Value], criterion: Criterion
) -> dict[Value, Value]:
    """Adds pairs of one size whose values are alike, and mends namesakes that are not the same."""
    by_size: dict[int, list[Value]] = {}
    for value, array in want.items():
        if array.size > 1 and array.min() < array.max():
            by_size.setdefault(array.size, []).append(value)
    sketches = {value: _sketch(want[value]) for values in by_size.values() for value in values}
    namesakes = {other: value for value, other in named.items()}
    best: dict[Value, tuple[float, Value]] = {}
    for other, array in got.items():
        scores = {}
        if namesake := namesakes.get(other):
            scores[namesake] = max(_snr(want[namesake], array), _ALIKE_DECIBELS) + _NAME_DECIBELS
        is_settled = max(scores.values(), default=0) >= (criterion.min_snr or 80)
        if not is_settled and array.size in by_size:
            sketch = _sketch(array)
            nearest = sorted(by_size[array.size], key=lambda v: _distance(sketches[v], sketch))
            for value in nearest[:_NEAREST_TRIED]:
                scores.setdefault(value, _snr(want[value], array))
        if scores:
            value = max(scores, key=scores.__getitem__)
            if scores[value] >= max(best.get(value, (0,))[0], _ALIKE_DECIBELS):
                best[value] = scores[value], other
    return {value: other for value, (_, other) in best.items()}
