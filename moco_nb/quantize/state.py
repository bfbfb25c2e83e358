"""Puts each state's input and its `_next` output on one grid, so that it can be fed back as is."""

from __future__ import annotations

import numpy as np

from moco_nb.ir import Array, Graph, Value
from moco_nb.quantize import kernels
from moco_nb.quantize.grids import LARGEST, grid_for, spans
from moco_nb.quantize.plan import Plan
from moco_nb.rewrite import Log


def share_state_grids(plan: Plan, graph: Graph, log: Log) -> Graph:
    """The grid is the one that the next value is computed on, widened to hold every value fed."""
    inputs = dict(zip(graph.input_names, graph.inputs))
    outputs = dict(zip(graph.output_names, graph.outputs))
    for name, next_name in graph.state.items():
        state, after = inputs[name], outputs[next_name]
        if not kernels.is_real(state):
            continue
        source = _grid_source(plan, graph, after)
        fed = _values_fed(plan, graph, state)
        producer = graph.producers.get(source) if source in plan.integer else None
        fixed = kernels.FIXED_GRIDS[plan.dtype].get(producer.op) if producer else None
        if not (grid := fixed or plan.grid(source) or plan.grid(state)):
            continue
        if source.const or not spans(grid, fed, plan.dtype):
            computed = plan.ranges.get(plan.decider(source), ()) if not fixed else ()
            reached = [*fed, *computed, *_values_seen(plan, after)]
            grid = grid_for(min(reached), max(reached), plan.dtype)
            if computed:
                plan.ranges[plan.decider(source)] = min(reached), max(reached)
        plan.state_grids[name] = plan.state_grids[next_name] = grid
    return graph


def _grid_source(plan: Plan, graph: Graph, value: Value) -> Value:
    """The earliest value whose grid this one inherits."""
    while (node := graph.producers.get(value)) and node.output in plan.integer:
        if node.op not in kernels.KEEPS_GRID:
            break
        value = node.inputs[0]
    return value


def _values_seen(plan: Plan, value: Value) -> list[float]:
    """The least and the largest, where they are known and finite."""
    seen = plan.observed.get(value)
    if seen and seen.is_bounded:
        return [float(seen.lows.min()), float(seen.highs.max())]
    return _ends(value.array) if value.const else []


def _values_fed(plan: Plan, graph: Graph, state: Value) -> list[float]:
    first = graph.first_state.get(state.name)
    return [0.0, *_values_seen(plan, state), *([] if first is None else _ends(first))]


def _ends(array: Array) -> list[float]:
    finite = np.abs(array) < LARGEST
    return [float(end(array, where=finite, initial=0)) for end in (np.min, np.max)]
