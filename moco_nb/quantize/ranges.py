"""Chooses each tensor's range to minimise the mean squared error that its reader sees.

A narrow range rounds finely and clips more. A range from few samples also has to leave room for
the values that calibration did not happen to meet. A state shares its range with its next value.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from moco_nb.canonical import ops
from moco_nb.ir import Array, Graph, Node, Quantization, Value
from moco_nb.ir.dtypes import value_range
from moco_nb.ir.inference import evaluate
from moco_nb.ir.state import state_positions
from moco_nb.quantize.loops import loops_of
from moco_nb.quantize.operators import IntegerTarget, data_inputs, is_real, sole_reader
from moco_nb.quantize.plan import Decisions, Plan
from moco_nb.quantize.scales import LARGEST, quantization_for
from moco_nb.quantize.statistics import TensorStatistics

View = Callable[[Array], Array]
"""What a tensor's only reader makes of rows of it."""

_CLIPPING_COST = 2.0
"""Clipping errors all point one way and hit the values that matter most, so they count for more."""
_SHRINK = 0.95
_MOST_SHRINKS = 700
_TAIL = 16
_NUDGE = 1e-2
_CURVES = ops.Sigmoid, ops.Tanh, ops.LeakyRelu, ops.HardSwish, ops.Gelu, ops.Elu, ops.Exp


def choose_ranges(plan: Plan, decisions: Decisions) -> Plan:
    """Improves the range of each tensor that an integer node reads or writes."""
    graph, ranges, byte_ranges, narrowed = plan.graph, {}, {}, set()
    nodes = [node for node in plan.integer_nodes() if node.output not in plan.float_data]
    used = [value for node in nodes for value in (*data_inputs(node), *node.outputs)]
    for value in dict.fromkeys(map(plan.owner, used)):
        if not (seen := plan.tensors.get(value)):
            continue
        # A reader that stays float keeps the small differences that a view would discount.
        reader = sole_reader(graph, value)
        view = _view(reader, value, seen) if reader and plan.is_integer(reader) else None
        low, high = _Search(seen, view, plan.target_of(value)).best_range()
        if value in plan.wide and _leaves_int16(value, plan):
            byte_ranges[value] = _Search(seen, None, plan.target).best_range()
        if (producer := graph.producers.get(value)) and producer.op is ops.Clip:
            low, high = max(low, producer.attrs["low"]), min(high, producer.attrs["high"])
        ranges[value] = low, high
        if view:
            narrowed.add(value)
        if value not in plan.learned:
            decisions[value] = _description(value, low, high, seen)
    return plan._replace(ranges=ranges, byte_ranges=byte_ranges, narrowed=narrowed)


def _leaves_int16(value: Value, plan: Plan) -> bool:
    """Whether an int16 tensor of an 8-bit model may be read in 8 bits too."""
    readers = plan.graph.consumers.get(value, ())
    wide_readers = sum(reader.output in plan.wide for reader in readers)
    return plan.target.dtype != "int16" and wide_readers < plan.graph.use_counts[value]


def clipped_on_purpose(plan: Plan, graph: Graph) -> dict[Value, tuple[float, float]]:
    """The ranges of a signature's tensors that lose values which their reader has no use for."""
    own = {*graph.inputs, *graph.producers} & {*plan.range_owners, *plan.narrowed}
    return {value: limits for value in own if (limits := plan.range_of(value))}


def _description(value: Value, low: float, high: float, seen: TensorStatistics) -> str:
    least, most = seen.limits
    cuts = [f"down to {least:.3g}"] * (least < low) + [f"up to {most:.3g}"] * (most > high)
    clipped = f"values {' and '.join(cuts)}" if cuts else "nothing that was seen"
    return f"The range of {value.name!r} is {low + 0:.3g} to {high:.3g}, which clips {clipped}."


def _view(reader: Node, value: Value, seen: TensorStatistics) -> View | None:
    """The view that this reader has of the value, where that can be told from rows alone."""
    if reader.inputs[0] is not value:
        return None
    attrs, others = dict(reader.attrs), []
    if reader.op is ops.Softmax and attrs["axis"] == seen.axis:
        attrs["axis"] = 1
    elif reader.op is ops.PRelu:
        is_alike = reader.output.type.shape == value.type.shape
        if not reader.inputs[1].const or seen.axis is None or not is_alike:
            return None
        alpha = reader.inputs[1].array
        alpha = np.moveaxis(alpha[(None,) * (reader.output.rank - alpha.ndim)], seen.axis, -1)
        others = [np.abs(alpha).reshape(-1, alpha.shape[-1]).max(axis=0)]
    elif reader.op not in _CURVES:
        return None
    return lambda rows: evaluate(reader.op, [rows, *others], attrs, [reader.output.dtype])[0]


class _Search:
    """Shrinks each side of the range in turn, for as long as the error can still fall."""

    def __init__(self, seen: TensorStatistics, view: View | None, target: IntegerTarget) -> None:
        self._target, self._view = target, view
        self._rows, self._peaks = seen.rows, {-1: seen.lows, 1: seen.highs}
        self._elements = seen.row_count * self._rows.shape[1]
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
        span = 2 * max(limit, opposite) if self._target.dtype == "int16" else limit + opposite
        return self._slope * (span / self._target.steps) ** 2 / 12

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
        odds = _CLIPPING_COST * 12 * self._target.steps**2 * decay / (span * self._elements)
        return decay * math.log(max(odds, 1))


def share_state_grids(plan: Plan, decisions: Decisions) -> Plan:
    """Takes the parameters of the next value, widened to hold every value that is fed."""
    ranges, states = dict(plan.ranges), dict[Value, Quantization]()
    plan = plan._replace(ranges=ranges, states=states)
    for state, after, first in _states(plan):
        target = plan.target_of(state)
        source, fixed = _source_of_scale(after, plan, target)
        shared = fixed or plan.quantization(source, target.dtype) or plan.quantization(state)
        if not shared or not is_real(state):
            continue
        fed = [*_extremes(state, plan), *_extremes(first, plan)]
        if source.const or not _spans(shared, fed, target.dtype):
            computed = None if fixed else plan.range_of(source)
            reached = [*fed, *(computed or ()), *_extremes(after, plan)]
            shared = quantization_for(min(reached), max(reached), target.dtype)
            if computed:
                ranges[plan.owner(source)] = min(reached), max(reached)
        states[state] = shared
        decisions[after] = f"It has the scale of the state {state.name!r}, {shared.scale:.3g}."
    return plan


def _states(plan: Plan) -> Iterator[tuple[Value, Value, Value]]:
    """Each state of a signature or of a recurrent loop, with its next and its first value."""
    for graph in plan.signatures.graphs.values():
        for i, j in state_positions(graph).items():
            first = graph.first_state.get(graph.inputs[i].name, np.zeros(()))
            yield graph.inputs[i], graph.outputs[j], Value.constant(first)
        for loop in loops_of(graph):
            yield from ((state.before, state.after, state.first) for state in loop.states)


def _source_of_scale(
    value: Value, plan: Plan, target: IntegerTarget
) -> tuple[Value, Quantization | None]:
    """The tensor that hands its scale on to this one, and any that its kernel demands for it."""
    while (node := plan.graph.producers.get(value)) and plan.is_integer(node):
        if not target.keeps_scale(node.op):
            return value, target.fixed_output(node.op)
        value = node.inputs[0]
    return value, None


def _spans(quantization: Quantization, reals: list[float], dtype: str) -> bool:
    """Whether none of the numbers is more than one step outside the dtype's range."""
    positions = np.divide(reals, quantization.scale) + quantization.zero_point
    return bool(np.abs(positions - positions.clip(*value_range(dtype))).max() <= 1)


def _extremes(value: Value, plan: Plan) -> tuple[float, ...]:
    """The least and the largest element, where they are known and finite."""
    if not value.const:
        return plan.tensors[value].limits if value in plan.tensors else ()
    finite = value.array[np.abs(value.array) < LARGEST]
    return float(finite.min(initial=0)), float(finite.max(initial=0))
