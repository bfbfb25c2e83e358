"""Chooses each tensor's range to minimise the mean squared error that its reader sees.

A narrow range rounds finely and clips more. A range from few samples also has to leave room for
the values that calibration did not happen to meet.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from moco_nb.canonical import ops
from moco_nb.ir import Array, Graph, Node, Quantization, Value
from moco_nb.ir.empty import EMPTY
from moco_nb.ir.inference import evaluate
from moco_nb.quantize.calibration import Calibrated
from moco_nb.quantize.operators import data_inputs, sole_reader
from moco_nb.quantize.parameters import quantization_for, steps
from moco_nb.quantize.statistics import TensorStatistics
from moco_nb.rewrite import Decision, Log

View = Callable[[Array], Array]
"""What a tensor's only reader makes of rows of it."""

_CLIPPING_COST = 2.0
"""Clipping errors all point one way and hit the values that matter most, so they count for more."""
_SHRINK = 0.95
_MOST_SHRINKS = 700
_TAIL = 16
_NUDGE = 1e-2
_CURVES = ops.Sigmoid, ops.Tanh, ops.LeakyRelu, ops.HardSwish, ops.Gelu, ops.Elu, ops.Exp


class Ranges(NamedTuple):
    """What sets the scale and zero point of each activation."""

    dtype: str
    owners: Mapping[Value, Value]
    """For a tensor that takes the range of a later one, that later tensor."""
    limits: Mapping[Value, tuple[float, float]]
    """The calibrated ranges."""
    learned: Mapping[Value, Quantization]
    """By the output of each FakeQuant, what quantisation-aware training learned."""
    narrowed: Collection[Value] = ()
    """The tensors whose range leaves out values that their reader cannot tell from its limits."""
    states: Mapping[Value, Quantization] = EMPTY
    """By each state's input, what that input and its next value share."""

    def quantization(self, value: Value) -> Quantization | None:
        """The parameters for a kernel that is free to choose, or None if no range is known."""
        value = self.owners.get(value, value)
        if value in self.learned or value not in self.limits:
            return self.learned.get(value)
        return quantization_for(*self.limits[value], self.dtype)

    def clipped_on_purpose(self, values: Iterable[Value]) -> dict[Value, tuple[float, float]]:
        """The ranges of those tensors that lose values which their reader has no use for."""
        owners = {
            v: self.owners.get(v, v) for v in values if v in self.owners or v in self.narrowed
        }
        return {v: self.limits[owner] for v, owner in owners.items() if owner in self.limits}


def min_max_ranges(model: Calibrated) -> Ranges:
    """The plain ranges, from the least to the largest value that calibration saw."""
    limits = {value: seen.limits for value, seen in model.tensors.items() if seen.is_bounded}
    learned = {}
    for node in model.integer_nodes():
        if node.op is ops.FakeQuant:
            # The lowest level that training rounded to becomes the lowest int8.
            trained, (lowest, _) = node.attrs["quantization"], node.attrs["levels"]
            learned[node.output] = Quantization(trained.scale, trained.zero_point - lowest - 128)
    return Ranges(model.target.dtype, model.range_owners, limits, learned)


def choose_ranges(model: Calibrated, plain: Ranges, log: Log) -> Ranges:
    """Improves the range of each tensor that an integer node reads or writes."""
    graph, limits, narrowed = model.graph, dict(plain.limits), set()
    used = [v for n in model.integer_nodes() for v in (*data_inputs(n), *n.outputs)]
    for value in dict.fromkeys(map(model.owner, used)):
        if not (seen := model.bounded(value)):
            continue
        # A reader that stays float keeps the small differences that a view would discount.
        reader = sole_reader(graph, value)
        view = _view(reader, value, seen) if reader and model.is_integer(reader) else None
        low, high = _Search(seen, view, plain.dtype).best_range()
        if (producer := graph.producers.get(value)) and producer.op is ops.Clip:
            low, high = max(low, producer.attrs["low"]), min(high, producer.attrs["high"])
        limits[value] = low, high
        if view:
            narrowed.add(value)
        if value not in plain.learned:
            text = _description(value, low, high, seen)
            log.decisions += decision_about(graph, value, "choose_ranges", text)
    return plain._replace(limits=limits, narrowed=narrowed)


def _description(value: Value, low: float, high: float, seen: TensorStatistics) -> str:
    least, most = seen.limits
    cuts = [f"down to {least:.3g}"] * (least < low) + [f"up to {most:.3g}"] * (most > high)
    clipped = f"values {' and '.join(cuts)}" if cuts else "nothing that was seen"
    return f"The range of {value.name!r} is {low + 0:.3g} to {high:.3g}, which clips {clipped}."


def decision_about(graph: Graph, value: Value, step: str, text: str) -> list[Decision]:
    """A decision at the node that makes the value, or for an input at the first that reads it."""
    nodes = [graph.producers[value]] if value in graph.producers else graph.consumers.get(value, [])
    return [Decision(step, node, text) for node in nodes[:1]]


def _view(reader: Node, value: Value, seen: TensorStatistics) -> View | None:
    """The view that this reader has of the value, where that can be told from rows alone."""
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
    elif reader.op not in _CURVES:
        return None
    return lambda rows: evaluate(reader.op, [rows, *others], attrs, [reader.output.dtype])[0]


class _Search:
    """Shrinks each side of the range in turn, for as long as the error can still fall."""

    def __init__(self, seen: TensorStatistics, view: View | None, dtype: str) -> None:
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
        seen = {side: max(float((side * peaks).max()), 0) for side, peaks in self._peaks.items()}
        limits = dict(seen)
        if 0 < self._slope < math.inf:
            for side in sorted(seen, key=seen.__getitem__, reverse=True):
                limits[side] = self._best_limit(side, seen[side], limits[-side])
        span = sum(limits.values())
        for side, peak in seen.items():
            if peak:
                limits[side] *= 1 + self._headroom(side, peak, span) / peak
        return -limits[-1], limits[1]

    def _best_limit(self, side: int, limit: float, opposite: float) -> float:
        best, least = limit, math.inf
        rows, peaks = side * self._rows, side * self._peaks[side]
        for _ in range(_MOST_SHRINKS if limit else 0):
            # The rows miss rare outliers; the peaks hold those, but not their neighbours.
            clipping = _CLIPPING_COST * max(
                self._clipping(rows, side, limit) / rows.size,
                self._clipping(peaks, side, limit) / self._elements,
            )
            if clipping + self._rounding(0, opposite) >= least:
                break
            if (error := clipping + self._rounding(limit, opposite)) < least:
                best, least = limit, error
            limit *= _SHRINK
        return best

    def _rounding(self, limit: float, opposite: float) -> float:
        """The mean squared error from rounding. An int16 range is symmetric."""
        span = 2 * max(limit, opposite) if self._dtype == "int16" else limit + opposite
        return self._slope * (span / steps(self._dtype)) ** 2 / 12

    def _clipping(self, rows: Array, side: int, limit: float) -> float:
        """The summed squared error from clipping, of rows that were multiplied by `side`."""
        if self._view is None:
            return float(np.square(rows[rows > limit] - limit, dtype=float).sum())
        rows = rows[rows.max(axis=1) > limit]
        error = self._view(side * rows) - self._view(side * np.minimum(rows, limit))
        return float(np.square(error, dtype=float).sum())

    def _headroom(self, side: int, peak: float, span: float) -> float:
        """The best margin if values beyond those seen thin out as the largest of those do."""
        top = np.sort(side * self._peaks[side], axis=None)[-_TAIL:]
        top = top[top > 0]
        decay = min(float(top.mean() - top[0]), peak / 4)
        odds = _CLIPPING_COST * 12 * steps(self._dtype) ** 2 * decay / (span * self._elements)
        return decay * math.log(max(odds, 1))
