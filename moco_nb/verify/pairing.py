"""Finds the tensors of two models that stand for the same thing."""

from __future__ import annotations

import re

import numpy as np

from moco_nb.ir import Array, Value
from moco_nb.verify.ends import arrangements, plain
from moco_nb.verify.measures import Criterion, Error
from moco_nb.verify.models import Tensors

_GRID_SUFFIX = re.compile(r"/u?int(8|16)$")
_SKETCH_POINTS = 33
_NEAREST_TRIED = 4
_NAME_DECIBELS = 3
"""How much nearer than its namesake another tensor must be."""
_ALIKE_DECIBELS = 6
"""Unrelated tensors of one size and spread stay well under this."""


def unrounded_name(value: Value) -> str:
    """Of the float tensor that this one is the quantised form of."""
    return _GRID_SUFFIX.sub("", value.name)


def _distance(a: Array, b: Array) -> float:
    with np.errstate(all="ignore"):
        return float(np.nansum(np.abs(a.astype(np.float32) - b)))


def nearest_arrangement(array: Array, want: Array) -> Array | None:
    """`array` in the layout of `want`. Among equal sizes, the values say which axis is which."""
    options = list(arrangements(array, want.shape))
    if len(options) < 2:
        return next(iter(options), None)
    return min(options, key=lambda option: _distance(option, want))


def pair_by_name(want: Tensors, got: Tensors, is_foreign: bool) -> dict[Value, Value]:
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
    arranged = nearest_arrangement(got, want)
    if arranged is None or not want.size or not np.isfinite(want).all():
        return -np.inf
    mean = want.mean(dtype=float)
    return round(Error().add(want - mean, arranged - mean).snr, 1)


def _sketch(array: Array) -> Array:
    """Evenly spaced order statistics, which no change of layout alters."""
    places = np.linspace(0, array.size - 1, _SKETCH_POINTS).astype(int)
    return np.asarray(np.sort(array, axis=None)[places], np.float32)


def pair_by_value(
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
