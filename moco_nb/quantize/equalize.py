"""Rescales channels between layers, so that each makes good use of its tensor's one grid.

A gain on a channel shrinks the rounding noise of the activation, as the next layer sees it, and
magnifies that of the weights which read it. Each gain minimises the sum of the two.
"""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from moco_nb.canonical import ops
from moco_nb.ir import Array, Graph, Node
from moco_nb.quantize import kernels
from moco_nb.quantize.calibrate import clamp
from moco_nb.quantize.channels import PINNED
from moco_nb.quantize.grids import WEIGHT_LIMIT, steps, stored
from moco_nb.quantize.layers import Layer
from moco_nb.quantize.plan import Plan
from moco_nb.rewrite import Log

_LARGEST_GAIN = 16
_DEVIATIONS = 5.0
"""How far beyond its usual peak a channel is expected to go on samples not yet seen."""
_COMPENSATED = 0.5
"""The share of the weights' noise that is left after compensated rounding."""
_ROUNDS = 3
_TINY = 1e-30


def equalize_channels(plan: Plan, graph: Graph, log: Log) -> Graph:
    if not plan.channels:
        return graph
    ceilings = _ceilings(plan, graph)
    gains = np.sqrt(ceilings)
    readers = [_Reader(plan, node) for node in graph.nodes if _can_gain(plan, node)]
    for _ in range(_ROUNDS):
        falling, rising = np.zeros((2, len(gains)))
        for reader in readers:
            activations, weights = reader.noise(gains)
            np.add.at(falling, reader.labels, activations)
            np.add.at(rising, reader.labels, weights)
        gains = np.clip(((falling + _TINY) / (rising + _TINY)) ** 0.25, 1, ceilings)
    for value, (axis, labels) in plan.channels.items():
        if (own := gains[labels].astype(np.float32)).max() > 1:
            plan.gains[value] = own.reshape(-1, *[1] * (value.rank - axis - 1))
            plan.observed[value] = plan.observed[value].through(partial(np.multiply, own))
    if not plan.gains:
        return graph
    named = {value.name: gain for value, gain in plan.gains.items()}
    nodes = [_rescaled(plan, node) if node.op in kernels.WEIGHTED else node for node in graph.nodes]
    return graph.replace(nodes=nodes, calibration=graph.calibration._replace(channel_gains=named))


def _ceilings(plan: Plan, graph: Graph) -> Array:
    """For each label, the gain at which a channel would start to widen some tensor's range."""
    count = 1 + max(int(labels.max()) for _, labels in plan.channels.values())
    shares = np.full(count, 1 / _LARGEST_GAIN)
    shares[PINNED] = 1
    for node in plan.nodes(graph):
        # Clustered weights are rounded already. Their scales can take a gain on a whole row only.
        is_rounded = node.output in plan.weights and Layer(node).inputs > 1
        if is_rounded and (read := plan.channels.get(node.inputs[0])):
            shares[read.labels] = 1
    for value, (_, labels) in plan.channels.items():
        producer = graph.producers[value]
        is_clamped = producer.op in kernels.CLAMPS
        if not all(plan.observed[v].is_bounded for v in (value, *producer.inputs[:is_clamped])):
            shares[labels] = 1
            continue
        is_decider = plan.decider(value) is value
        if is_decider or producer.op is ops.Clip:
            reach = _reach(plan, producer)
            top = plan.observed[value].magnitudes.max() if is_decider else np.inf
            top = min(top, producer.attrs["high"]) if producer.op is ops.Clip else top
            seen = plan.observed[value]
            # A few samples say little about how far one channel can go.
            least = max(2 / math.sqrt(seen.count), 1 / len(seen.highs))
            share = np.maximum(reach / top, least) if top > 0 else 1
            np.maximum.at(shares, labels, np.minimum(share, 1))
    return np.asarray(1 / shares)


def _reach(plan: Plan, producer: Node) -> Array:
    """The magnitude that each channel of the output may be expected to stay within."""
    is_clamped = producer.op in kernels.CLAMPS
    seen = plan.observed[producer.inputs[0] if is_clamped else producer.output]
    spread = seen.rows.std(axis=0)
    ends = []
    for sign, peaks in ((-1, -seen.lows), (1, seen.highs)):
        likely = peaks.mean(axis=0) + _DEVIATIONS * peaks.std(axis=0)
        # A channel that hardly fired may well do so later, by about as much as it varies.
        ends.append(sign * np.maximum(np.maximum(peaks.max(axis=0), likely), spread))
    both = np.array(ends)
    return np.asarray(np.abs(clamp(producer, both) if is_clamped else both).max(axis=0))


def _can_gain(plan: Plan, node: Node) -> bool:
    if node.op not in (ops.Conv, ops.Dense) or node.output not in plan.channels:
        return False
    x = node.inputs[0]
    if x not in plan.channels or not plan.channels[x].labels.any():
        return False
    return all(plan.observed[value].is_bounded for value in (x, plan.decider(x), node.output))


class _Reader:
    """The noise that a layer's output gets from each input channel, relative to its own power."""

    def __init__(self, plan: Plan, node: Node) -> None:
        self._layer = layer = Layer(node)
        x = node.inputs[0]
        self.labels = plan.channels[x].labels
        seen = plan.observed[plan.decider(x)]
        span = max(seen.highs.max(), 0) - min(seen.lows.min(), 0)
        by_channel = (layer.groups, -1, layer.inputs, layer.taps)
        weights = layer.matrices().reshape(by_channel)
        power = float(plan.observed[node.output].rows.var(axis=0).sum()) + _TINY
        self._largest = np.abs(weights).max(axis=3)
        squares = np.square(weights).sum(axis=(1, 3), dtype=float).ravel()
        self._activations = squares * (span / steps(plan.dtype)) ** 2 / power
        self._variance: Array | None = None
        """None where the weights' noise does not depend on the gains."""
        # A float layer has no such noise, and each output's scale absorbs the gain of a sole input.
        if layer.inputs > 1 and (moments := plan.moments.get(node.output)):
            variance = moments.variance.reshape(by_channel).sum(axis=3, dtype=float)
            self._variance = variance * _COMPENSATED / power

    def noise(self, gains: Array) -> tuple[Array, Array]:
        """The parts that go as 1 / gain ** 2 and as gain ** 2."""
        if self._variance is None:
            return self._activations, np.zeros_like(self._activations)
        own = gains[self.labels].reshape(self._layer.groups, 1, -1).astype(np.float32)
        scales = (self._largest / own).max(axis=2, keepdims=True) / WEIGHT_LIMIT
        return self._activations, (np.square(scales).sum(1, keepdims=True) * self._variance).ravel()


def _rescaled(plan: Plan, node: Node) -> Node:
    x, weights, bias = node.inputs
    before, after = plan.gains.get(x), plan.gains.get(node.output)
    if before is None and after is None:
        return node
    layer = Layer(node)
    matrices, rounded = layer.matrices(), plan.weights.get(node.output)
    row_gains: Array = np.ones((layer.groups, 1, 1), np.float32)
    if before is not None:
        matrices = matrices / layer.by_column(before)
        row_gains = row_gains / layer.by_column(before)[..., :1]
        if moments := plan.moments.get(node.output):
            moments.rescale(before)
    if after is not None:
        matrices = matrices * after.reshape(layer.groups, -1, 1)
        row_gains = row_gains * after.reshape(layer.groups, -1, 1)
        bias = bias and stored(bias, layer.bias() * after.ravel())
    if rounded:
        plan.weights[node.output] = rounded._replace(scales=rounded.scales * row_gains)
    return node.replace(inputs=(x, stored(weights, layer.weights_from(matrices)), bias))
