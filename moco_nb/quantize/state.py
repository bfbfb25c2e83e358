"""Gives each state and its next value the same scale and zero point, so that it can be fed back."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from moco_nb.ir import Array, Quantization, Value
from moco_nb.ir.dtypes import value_range
from moco_nb.ir.state import state_positions
from moco_nb.quantize.calibration import Calibrated
from moco_nb.quantize.operators import is_real
from moco_nb.quantize.parameters import LARGEST, quantization_for
from moco_nb.quantize.ranges import Ranges, decision_about
from moco_nb.rewrite import Log


def share_state_scales(model: Calibrated, ranges: Ranges, log: Log) -> Ranges:
    """Takes the parameters of the next value, widened to hold every value that is fed."""
    target, limits, states = model.target, dict(ranges.limits), {}
    ranges = ranges._replace(limits=limits)
    for graph in model.signatures.graphs.values():
        for i, j in state_positions(graph).items():
            state = graph.inputs[i]
            source = after = graph.outputs[j]
            fixed = None
            while (node := graph.producers.get(source)) and model.is_integer(node):
                if not target.keeps_scale(node.op):
                    fixed = target.fixed_output(node.op)
                    break
                source = node.inputs[0]
            shared = fixed or ranges.quantization(source) or ranges.quantization(state)
            if not shared or not is_real(state):
                continue
            first = graph.first_state.get(state.name, np.zeros(()))
            fed = [*_extremes_seen(state, model), *_finite_extremes(first)]
            if source.const or not _spans(shared, fed, target.dtype):
                owner = model.owner(source)
                computed = () if fixed else limits.get(owner, ())
                reached = [*fed, *computed, *_extremes_seen(after, model)]
                shared = quantization_for(min(reached), max(reached), target.dtype)
                if computed:
                    limits[owner] = min(reached), max(reached)
            states[state] = shared
            text = (
                f"The state {state.name!r} and its next value share the scale {shared.scale:.3g}."
            )
            log.decisions += decision_about(graph, after, "share_state_grids", text)
    return ranges._replace(states=states)


def _spans(quantization: Quantization, reals: Iterable[float], dtype: str) -> bool:
    """Whether none of the numbers is more than one step outside the dtype's range."""
    first, last = value_range(dtype)
    positions = (real / quantization.scale + quantization.zero_point for real in reals)
    return all(first - 1 <= position <= last + 1 for position in positions)


def _extremes_seen(value: Value, model: Calibrated) -> list[float]:
    """The least and the largest element, where they are known and finite."""
    if seen := model.bounded(value):
        return list(seen.limits)
    return _finite_extremes(value.array) if value.const else []


def _finite_extremes(array: Array) -> list[float]:
    finite = np.abs(array) < LARGEST
    return [float(extreme(array, where=finite, initial=0)) for extreme in (np.min, np.max)]
