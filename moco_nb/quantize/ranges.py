"""Chooses each tensor's range to minimise the error that its reader sees.

A narrow range rounds finely and clips more. A range from few samples also has to leave room for
the values that calibration did not happen to meet.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from moco_nb.canonical import ops
from moco_nb.ir import Array, Graph, Node, Value
from moco_nb.ir.inference import evaluate
from moco_nb.quantize import kernels
from moco_nb.quantize.grids import steps
from moco_nb.quantize.plan import Plan
from moco_nb.quantize.statistics import Observed
from moco_nb.rewrite import Log

View = Callable[[Array], Array]

_CLIPPING_COST = 2.0
"""Clipping errors all point one way and hit the values that matter most, so they count for more."""
_SHRINK = 0.95
_MOST_SHRINKS = 700
_TAIL = 16
_NUDGE = 1e-2


def choose_ranges(plan: Plan, graph: Graph, log: Log) -> Graph:
    used = [v for node in plan.nodes(graph) for v in (*kernels.data_inputs(node), *node.outputs)]
    for value in dict.fromkeys(map(plan.decider, used)):
        if (seen := plan.observed.get(value)) and seen.is_bounded:
            # A reader that stays float keeps the small differences that a view would discount.
            reader = kernels.sole_reader(graph, value)
            view = _view(reader, value, seen) if reader and reader.output in plan.integer else None
            low, high = _Search(seen, view, plan.dtype).best_range()
            if (producer := graph.producers.get(value)) and producer.op is ops.Clip:
                low, high = max(low, producer.attrs["low"]), min(high, producer.attrs["high"])
            plan.ranges[value] = low, high
            if view:
                plan.narrowed.add(value)
    return graph


def _view(reader: Node, value: Value, seen: Observed) -> View | None:
    """What the only reader makes of rows of the value, where that can be told from rows alone."""
    if reader.inputs[0] is not value:
        return None
    attrs, others = dict(reader.attrs), []
    if reader.op is ops.Softmax and attrs["axis"] == seen.axis:
        attrs["axis"] = 1
    elif reader.op is ops.PRelu:
        if not reader.inputs[1].const or seen.axis is None:
            return None
        alpha = reader.inputs[1].array
        alpha = np.moveaxis(alpha[(None,) * (reader.output.rank - alpha.ndim)], seen.axis, -1)
        others = [np.abs(alpha).reshape(-1, alpha.shape[-1]).max(axis=0)]
    elif reader.op not in kernels.CURVES:
        return None
    return lambda rows: evaluate(reader.op, [rows, *others], attrs, [reader.output.dtype])[0]


class _Search:
    def __init__(self, seen: Observed, view: View | None, dtype: str) -> None:
        self._dtype, self._view = dtype, view
        self._rows, self._peaks = seen.rows, {-1: seen.lows, 1: seen.highs}
        self._elements = seen.count * self._rows.shape[1]
        self._slope = 1.0
        """The mean square of the view's slope."""
        if view:
            nudges = np.random.default_rng(0).choice([-_NUDGE, _NUDGE], self._rows.shape)
            change = view(self._rows + nudges.astype(np.float32)) - view(self._rows)
            self._slope = float(np.square(change, dtype=float).mean()) / _NUDGE**2

    def best_range(self) -> tuple[float, float]:
        limits = {side: max(float((side * peaks).max()), 0) for side, peaks in self._peaks.items()}
        ends = dict(limits)
        if 0 < self._slope < math.inf:
            for side in sorted(ends, key=limits.__getitem__, reverse=True):
                ends[side] = self._best_end(side, limits[side], ends[-side])
        span = sum(ends.values())
        for side, limit in limits.items():
            if limit:
                ends[side] *= 1 + self._headroom(side, limit, span) / limit
        return -ends[-1], ends[1]

    def _best_end(self, side: int, end: float, other_end: float) -> float:
        best, least = end, math.inf
        rows, peaks = side * self._rows, side * self._peaks[side]
        for _ in range(_MOST_SHRINKS if end else 0):
            # The rows miss rare outliers; the peaks hold those, but not their neighbours.
            clipping = _CLIPPING_COST * max(
                self._loss(rows, side, end) / rows.size,
                self._loss(peaks, side, end) / self._elements,
            )
            if clipping + self._rounding(0, other_end) >= least:
                break
            if (error := clipping + self._rounding(end, other_end)) < least:
                best, least = end, error
            end *= _SHRINK
        return best

    def _rounding(self, end: float, other_end: float) -> float:
        span = 2 * max(end, other_end) if self._dtype == "int16" else end + other_end
        return self._slope * (span / steps(self._dtype)) ** 2 / 12

    def _loss(self, rows: Array, side: int, end: float) -> float:
        """The summed squared error from clipping, of rows that were multiplied by `side`."""
        if self._view is None:
            return float(np.square(rows[rows > end] - end, dtype=float).sum())
        rows = rows[rows.max(axis=1) > end]
        error = self._view(side * rows) - self._view(side * np.minimum(rows, end))
        return float(np.square(error, dtype=float).sum())

    def _headroom(self, side: int, limit: float, span: float) -> float:
        """The best margin if values beyond those seen thin out as the largest of those do."""
        top = np.sort(side * self._peaks[side], axis=None)[-_TAIL:]
        top = top[top > 0]
        decay = min(float(top.mean() - top[0]), limit / 4)
        odds = _CLIPPING_COST * 12 * steps(self._dtype) ** 2 * decay / (span * self._elements)
        return decay * math.log(max(odds, 1))
