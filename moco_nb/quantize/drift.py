"""Takes out of each bias the mean error that reaches its layer in the quantised graph.

Rounding and clipping an activation errs the same way wherever the input is alike, as in the flat
parts of an image, and no statistic of the float graph shows that.
"""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import interpreter
from moco_nb.ir import Array, Graph, Value
from moco_nb.measures import as_rows
from moco_nb.quantize.assemble import assemble
from moco_nb.quantize.layers import Layer
from moco_nb.quantize.plan import Plan
from moco_nb.quantize.samples import Feed
from moco_nb.rewrite import Log

_FEWEST_FEEDS = 4


def correct_drift(plan: Plan, graph: Graph, log: Log) -> Graph:
    layers = {n.output: Layer(n) for n in plan.nodes(graph) if n.output in plan.moments}
    if len(plan.feeds) < _FEWEST_FEEDS or not layers:
        return graph
    wanted = [_channel_means(graph, feed, layers) for feed in plan.feeds]
    quantized = assemble(plan, graph, plan.integer).graph
    uses = quantized.use_counts.copy()
    # All the samples advance together, so that each layer sees the earlier ones corrected.
    arrays = dict(zip(quantized.inputs, map(list, zip(*plan.feeds))))
    for node in quantized.nodes:
        count = len(plan.feeds)
        operands = [arrays[v] if v in arrays else [v and v.array] * count for v in node.inputs]
        if all(v.const for v in node.inputs if v):
            results = [interpreter.run_node(node, [each[0] for each in operands])] * count
        else:
            results = [interpreter.run_node(node, list(each)) for each in zip(*operands)]
        arrays.update(zip(node.outputs, map(list, zip(*results))))
        if layer := layers.get(node.output):
            errors = np.empty((count, layer.outputs), np.float32)
            for error, array, means in zip(errors, arrays[node.output], wanted):
                error[:] = _mean(array, layer.axis) - means.pop(node.output)
            drift = _common_part(errors)
            plan.drifts[node.output] = drift
            for array in arrays[node.output]:
                np.moveaxis(array, layer.axis, -1)[...] -= drift
        for value in node.inputs:
            uses[value] -= 1
            if not uses[value]:
                arrays.pop(value, None)
    return graph


def _channel_means(graph: Graph, feed: Feed, layers: dict[Value, Layer]) -> dict[Value, Array]:
    means = {}

    def observe(value: Value, array: Array) -> None:
        if value in layers:
            means[value] = _mean(array, layers[value].axis)

    interpreter.run(graph, feed, observe)
    return means


def _mean(array: Array, axis: int) -> Array:
    rows = as_rows(array, axis)
    return np.asarray(rows.sum(axis=0, dtype=float) / max(len(rows), 1), np.float32)


def _common_part(errors: Array) -> Array:
    """The mean of [samples, channels], shrunk by the share of it that chance would explain."""
    errors[~np.isfinite(errors)] = 0
    mean = errors.mean(axis=0, dtype=float)
    chance = sum(np.square(error - mean) for error in errors) / (len(errors) * (len(errors) - 1))
    trust = np.maximum(1 - 2 * chance / np.maximum(mean**2, 1e-60), 0)
    return np.asarray(mean * trust, np.float32)
