"""Splits large depthwise kernels. XNNPACK's depthwise code stops at 25 taps, and beyond them it
computes each channel as a matrix product of its own.
"""

from __future__ import annotations

import math
from functools import cache, partial, reduce

import numpy as np

from moco_nb.canonical import END, ops
from moco_nb.canonical.windows import Padding
from moco_nb.ir import Value
from moco_nb.rewrite import Match, Replacement
from moco_nb.targets.fitting import window_of
from moco_nb.targets.legalizer import Rules, TargetMatch

rules = Rules()
_TILES = 4, 9, 25
"""XNNPACK pads a kernel with zeros to one of these numbers of taps."""
_COST_OF_SUM = 8
"""Adding one more part takes about as long as this many taps."""
_LONGEST_AXIS = 255
_CACHE_BYTES = 2**15
"""A part's weights are read for every pixel, so they should fit the first level of the cache."""

Part = tuple[range, range]
"""Some rows and columns of a kernel. Each range is symmetric about the kernel's centre."""


def _halves(taps: range) -> list[tuple[range, range]]:
    """The ways to cut a range in two that are both symmetric about its centre."""
    ways = [(taps[1:-1], taps[:: len(taps) - 1])] if len(taps) > 2 else []
    return ways + [(taps[::2], taps[1::2])] * (len(taps) > 3 and len(taps) % 2)


def _cuts(rows: range, columns: range) -> list[tuple[Part, Part]]:
    by_rows = [((first, columns), (second, columns)) for first, second in _halves(rows)]
    return by_rows + [((rows, first), (rows, second)) for first, second in _halves(columns)]


@cache
def _cost(most: int, rows: int, columns: int) -> int:
    if rows * columns <= most:
        return next(tile for tile in _TILES if rows * columns <= tile) + _COST_OF_SUM
    return min(_cost_of_cut(most, cut) for cut in _cuts(range(rows), range(columns)))


def _cost_of_cut(most: int, cut: tuple[Part, Part]) -> int:
    return sum(_cost(most, len(rows), len(columns)) for rows, columns in cut)


def centred_parts(most: int, rows: range, columns: range) -> list[Part]:
    """The cheapest dilated kernels of at most this many taps that together have each tap once.

    They share the kernel's centre, so where it has SAME padding they do too, and copy nothing.
    """
    if len(rows) * len(columns) <= most:
        return [(rows, columns)]
    halves = min(_cuts(rows, columns), key=partial(_cost_of_cut, most))
    return [part for half in halves for part in centred_parts(most, *half)]


@rules.optional(ops.Conv, only=["float32"])
def split_depthwise(m: TargetMatch, x: Value, weights: Value, *, groups: int) -> Replacement:
    """A convolution is the sum of the convolutions with each part of its kernel."""
    if x.rank != 4 or not weights.const or groups == 1 or weights.shape[::3] != (groups, 1):
        return None
    window, padding = window_of(m), m.attrs["padding"]
    if math.prod(window.kernel) <= _TILES[-1] or max(window.kernel) > _LONGEST_AXIS:
        return None
    fits = _TILES[-1] * groups * (1 if m.options.scheme.activations else 4) <= _CACHE_BYTES
    parts = centred_parts(_TILES[-1 if fits else -2], *map(range, window.kernel))
    if padding == "same" and any(len(taps) < max(window.strides) for p in parts for taps in p):
        return m.fail("at dynamic sizes, its parts would need other padding than SAME")
    if m.is_shared(weights):
        return m.fail("its weights have other users, so they would be stored twice")
    biases = [m.inputs[2], *[None] * len(parts)]
    return reduce(
        m.b.add, [_with_part(m, part, bias, padding) for part, bias in zip(parts, biases)]
    )


def _with_part(m: Match, part: Part, bias: Value | None, padding: Padding) -> Value:
    (x, whole, _), (rows, columns), dilations = m.inputs, part, m.attrs["dilations"]
    starts, ends = [0, rows[0], columns[0], 0], [END, rows[-1] + 1, columns[-1] + 1, END]
    weights = m.b.slice(whole, starts, ends, [1, rows.step, columns.step, 1])
    if padding != "same":
        pads = np.array(padding) - np.multiply(starts[1:3], dilations)[:, None]
        before, after = np.maximum(-pads, 0).T.tolist()
        if any(before + after):
            x = m.b.slice(x, [0, *before, 0], [END, *[-n or END for n in after], END])
        padding = tuple([(first, last) for first, last in np.maximum(pads, 0).tolist()])
    steps = tuple([taps.step * n if len(taps) > 1 else 1 for taps, n in zip(part, dilations)])
    return m.redo(x, weights, bias, dilations=steps, padding=padding)
