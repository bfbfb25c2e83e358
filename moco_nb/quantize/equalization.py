"""Cross-layer equalization (Nagel et al. 2019), with gains chosen from the calibration samples.

A tensor has one scale for all its channels, so small channels are rounded coarsely. A gain on a
channel shrinks the rounding noise of the activation, as the next layer sees it, and magnifies that
of the weights which read it. Each gain minimises the sum of the two. After a norm this is
SmoothQuant (Xiao et al. 2023), with that sum in place of its fixed migration strength.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from functools import partial

import numpy as np

from moco_nb.canonical import ops
from moco_nb.ir import Array, Node, Value
from moco_nb.quantize.channels import PINNED, carriers, is_idle_carrier
from moco_nb.quantize.layer_kernels import row_step, too_noisy_for_integers
from moco_nb.quantize.norms import makers
from moco_nb.quantize.operators import CLAMPS, Layer, clamp, has_weights
from moco_nb.quantize.plan import Decisions, Plan
from moco_nb.quantize.scales import WEIGHT_LIMIT, constant_like
from moco_nb.quantize.statistics import TensorStatistics

_LARGEST_GAIN = 16
_DEVIATIONS = 5.0
"""How far beyond its usual peak a channel is expected to go on samples not yet seen."""
_STREAM_MARGIN = 2.0
"""A transformer's channels have heavier tails: an unusual sentence can drive a quiet one hard."""
_USUAL, _ROW_MARGIN = 0.9, 2.0
"""The largest of a few hundred normal values is about twice the 0.9 quantile of their sizes."""
_LEFT_BY_GPTQ = 0.5
"""The share of the weights' rounding noise that GPTQ is expected to leave."""
_ROUNDS, _SMALL_ROUNDS = 3, 40
_NORM = 16
_TINY = 1e-30
_LEAST_BENEFIT = 1.5
"""How many times less noise a product must leave, if it is there only to carry gains."""
_NoiseModel = Callable[[Array], tuple[Array, Array | float]]


def equalize_channels(plan: Plan, decisions: Decisions) -> Plan:
    """Rescales the layers, and their statistics and any rounded weights to match."""
    gains, tensors = _by_tensor(plan, _best_gains(plan, ())), dict(plan.tensors)
    if hybrid := too_noisy_for_integers(plan, gains):
        gains = _by_tensor(plan, _best_gains(plan, hybrid))
    for value in filter(tensors.__contains__, gains):
        tensors[value] = tensors[value].through(partial(np.multiply, gains[value].ravel()))
    moments, rounded, nodes = dict(plan.moments), dict(plan.weights), list(plan.graph.nodes)
    rescaled, carrying = dict[Value, Value](), carriers(plan.graph)
    for index, node in enumerate(nodes):
        if node in carrying and (gain := gains.get(node.output)) is not None:
            scaled = {c: constant_like(c, c.array * gain) for c in node.inputs if c and c.const}
            nodes[index], decisions[node.output] = node.with_inputs(scaled), _description(gain)
        if not has_weights(node) or gains.keys().isdisjoint((node.inputs[0], node.output)):
            continue
        layer, (x, old, bias) = Layer(node), node.inputs
        before, after = gains.get(x), gains.get(node.output)
        if old not in rescaled:  # All users of the same weights have the same gains.
            rescaled[old], row_gains = _rescaled(layer, before, after)
            if integers := rounded.pop(old, None):
                grid = integers.type.quantization
                assert grid
                grid = grid.replace(scales=(layer.scales(integers) * row_gains).ravel())
                rounded[rescaled[old]] = constant_like(old, integers.array, grid)
        if before is not None and node.output in moments:
            moments[node.output] = moments[node.output].rescaled(before)
        if after is not None:
            bias = bias and constant_like(bias, layer.bias() * after.ravel())
            decisions[node.output] = _description(after)
        nodes[index] = node.replace(inputs=(x, rescaled[old], bias))
    graph = plan.graph.replace(nodes=nodes)
    recorded = plan.signatures.as_recorded(plan.signatures.split(graph), gains)
    plan = plan._replace(graph=graph, recorded=recorded, weights=rounded, gains=gains)
    return plan._replace(tensors=tensors, moments=moments)


def _by_tensor(plan: Plan, by_label: Array) -> dict[Value, Array]:
    """The gains of each tensor that has any, shaped to broadcast."""
    return {
        value: own.reshape(-1, *[1] * (value.rank - axis - 1))
        for value, (axis, labels) in plan.channels.items()
        if (own := by_label[labels].astype(np.float32)).max() > 1
    }


def _description(gains: Array) -> str:
    return f"Its output channels are scaled up by {gains.min():.2g} to {gains.max():.2g}."


def _rescaled(layer: Layer, before: Array | None, after: Array | None) -> tuple[Value, Array]:
    """The weights for these gains on the input and the output, and the factor on each whole row."""
    ones = np.ones((layer.groups, 1, 1), np.float32)
    columns = ones if before is None else layer.by_column(before)
    rows = ones if after is None else layer.by_row(after)
    matrices, row_gains = layer.matrices() / columns * rows, 1 / columns[..., :1] * rows
    return constant_like(layer.weights, layer.weights_from(matrices)), row_gains


def _best_gains(plan: Plan, hybrid: Collection[Value]) -> Array:
    """For each label, the gain that makes the noise least. The gains interact, so this repeats."""
    limits, channels = _gain_limits(plan, hybrid), plan.channels
    readers = [
        (channels[node.inputs[0]].labels, _noise_model(node, plan, node.output in hybrid))
        for node in plan.graph.nodes
        if node.op in (ops.Conv, ops.Dense) and node.output in channels
        if (x := node.inputs[0]) in channels and channels[x].labels.any()
        if {x, plan.owner(x), node.output} <= plan.tensors.keys()
    ]
    per_tensor = [
        _OneScale(node, plan)
        for node in plan.graph.nodes
        if node.output in plan.moments and _is_per_tensor(node, plan)
    ]
    # One scale for a whole layer ties its gains together, so they must move in small steps.
    rounds, pace = (_SMALL_ROUNDS, 4 / (_NORM + 2)) if per_tensor else (_ROUNDS, 1)
    gains = np.sqrt(limits)
    for _ in range(rounds):
        falling, rising = np.zeros((2, len(gains)))
        for labels, noise in readers:
            for total, part in zip((falling, rising), noise(gains[labels])):
                np.add.at(total, labels, part)
        for layer in per_tensor:
            layer.add_noise(gains, falling, rising)
        best = ((falling + _TINY) / (rising + _TINY)) ** 0.25
        gains = np.clip(best**pace * gains ** (1 - pace), 1, limits)
    for node in filter(is_idle_carrier, plan.graph.nodes):
        own = channels[node.output].labels if node.output in channels else np.array([PINNED])
        models = [noise for labels, noise in readers if np.array_equal(labels, own)]
        plain, smoothed = (_total_noise(models, each) for each in (np.ones(len(own)), gains[own]))
        if smoothed * _LEAST_BENEFIT >= plain:
            # A gain of 2 on every channel changes no digit, but keeps the product in the graph.
            gains[own] = 2 if own.all() and _keeps_float(node, plan, hybrid) else 1
    return np.asarray(gains)


def _keeps_float(carrier: Node, plan: Plan, hybrid: Collection[Value]) -> bool:
    """Whether a GELU would stand alone between two integer layers, were it not for this product.

    The target would then make an int8 kernel of it, which XNNPACK does not take.
    """
    graph, maker = plan.graph, plan.graph.producers[carrier.inputs[0]]
    layers = [*makers(graph, maker), *graph.consumers[carrier.output]]
    is_between = all(has_weights(node) and node.output not in hybrid for node in layers)
    return maker.op is ops.Gelu and is_between and not plan.target.kernels.is_qdq


def _total_noise(models: list[_NoiseModel], gains: Array) -> float:
    factors = (noise(gains) for noise in models)
    return sum(float(np.sum(falling / gains**2 + rising * gains**2)) for falling, rising in factors)


def _is_per_tensor(node: Node, plan: Plan) -> bool:
    return plan.target_of(node.output).layer_form.granularity == "tensor"


class _OneScale:
    """The rounding noise of per-tensor weights, which the gains of both sides of a layer change.

    The scale follows the largest weight. A high norm stands for that, as it has a slope.
    """

    def __init__(self, node: Node, plan: Plan) -> None:
        layer, channels = Layer(node), plan.channels
        by_channel = layer.groups, -1, layer.inputs, layer.taps
        largest = np.abs(layer.matrices()).reshape(by_channel).max(axis=3).astype(float)
        self._powers = (largest / (largest.max() + _TINY)) ** _NORM
        power = float(plan.tensors[node.output].rows.var(axis=0).sum()) + _TINY
        variance = plan.moments[node.output].variance.reshape(by_channel).sum(axis=3, dtype=float)
        self._variance = variance * _LEFT_BY_GPTQ * (largest.max() / WEIGHT_LIMIT) ** 2 / power
        sides = channels.get(layer.data), channels.get(node.output)
        self._labels = [
            own.labels if own and own.axis == layer.axis else np.full(count, PINNED)
            for own, count in zip(sides, (variance.size, layer.outputs))
        ]

    def add_noise(self, gains: Array, falling: Array, rising: Array) -> None:
        """Adds to the factors of 1 / gain ** 2 and of gain ** 2, for the noise near these gains."""
        (inputs, outputs), groups = self._labels, len(self._powers)
        before, after = gains[inputs].reshape(groups, 1, -1), gains[outputs].reshape(groups, -1, 1)
        by_input = (after**_NORM).mT @ self._powers * before**-_NORM
        by_output = self._powers @ (before**-_NORM).mT * after**_NORM
        total = by_input.sum() + _TINY
        variance = self._variance * (total / (self._powers.sum() + _TINY)) ** (2 / _NORM)
        of_inputs = variance * (after**-2.0).sum(axis=1, keepdims=True)
        of_outputs = (variance * before**2).sum(axis=2, keepdims=True) * np.ones_like(after)
        share = (of_inputs * before**2).sum() / total
        np.add.at(rising, inputs, of_inputs.ravel())
        np.add.at(falling, outputs, of_outputs.ravel())
        np.add.at(falling, inputs, (share * by_input * before**2).ravel())
        np.add.at(rising, outputs, (share * by_output / after**2).ravel())


def _gain_limits(plan: Plan, hybrid: Collection[Value]) -> Array:
    """For each label, the gain at which a channel would start to widen some tensor's range."""
    graph, channels, owners = plan.graph, plan.channels, plan.range_owners
    count = 1 + max((int(labels.max()) for _, labels in channels.values()), default=PINNED)
    shares = np.full(count, 1 / _LARGEST_GAIN)
    shares[PINNED] = 1
    for node in graph.nodes:
        # The scales of weights that are rounded already can take a gain on a whole row only.
        if has_weights(node) and node.inputs[1] in plan.weights:
            pinned = [node.inputs[0]] * (Layer(node).inputs > 1)
            for value in (node.inputs[0], node.output) if _is_per_tensor(node, plan) else pinned:
                shares[channels[value].labels if value in channels else PINNED] = 1
    for value, (_, labels) in channels.items():
        if plan.is_inside_stream(value):
            continue
        producer, seen = graph.producers[value], plan.tensors.get(value)
        if not seen or (producer.op in CLAMPS and producer.inputs[0] not in plan.tensors):
            shares[labels] = 1
        elif (
            hybrid and (own := graph.consumers.get(value)) and all(n.output in hybrid for n in own)
        ):
            np.maximum.at(shares, labels, _shares_of_a_row(seen))
        elif value not in owners or producer.op is ops.Clip:
            top = np.inf if value in owners else seen.magnitudes.max()
            top = min(top, producer.attrs["high"]) if producer.op is ops.Clip else top
            # A few samples say little about how far one channel can go.
            least = max(2 / math.sqrt(seen.row_count), 1 / len(seen.highs))
            peaks = _likely_peaks(producer, plan) * (_STREAM_MARGIN if value in plan.stream else 1)
            share = np.maximum(peaks / top, least) if top > 0 else 1
            np.maximum.at(shares, labels, np.minimum(share, 1))
    return np.asarray(1 / shares)


def _shares_of_a_row(seen: TensorStatistics) -> Array:
    """How much of a typical row's range each channel fills, as a hybrid kernel finds that range."""
    sizes = np.abs(seen.rows)
    top, usual = np.median(sizes.max(axis=1)), np.quantile(sizes, _USUAL, axis=0)
    return np.asarray(np.minimum(_ROW_MARGIN * usual / top, 1) if top > 0 else np.ones_like(usual))


def _likely_peaks(producer: Node, plan: Plan) -> Array:
    """The magnitude that each channel of the output may be expected to stay within."""
    is_clamped = producer.op in CLAMPS
    seen = plan.tensors[producer.inputs[0] if is_clamped else producer.output]
    peaks = np.array([-seen.lows, seen.highs])
    likely = np.maximum(peaks.max(axis=1), peaks.mean(axis=1) + _DEVIATIONS * peaks.std(axis=1))
    # A channel that hardly fired may well do so later, by about as much as it varies.
    both = np.maximum(likely, seen.rows.std(axis=0)) * np.array([[-1], [1]], np.float32)
    return np.asarray(np.abs(clamp(producer, both) if is_clamped else both).max(axis=0))


def _noise_model(node: Node, plan: Plan, is_hybrid: bool) -> _NoiseModel:
    """The noise that a layer's output gets from each input channel, relative to its own power.

    For the channels' gains, the result gives the factors of 1 / gain ** 2 and of gain ** 2.
    """
    layer, (low, high) = Layer(node), plan.tensors[plan.owner(node.inputs[0])].limits
    steps = plan.target_of(node.inputs[0]).steps
    step_size = (np.float32(max(high, 0)) - np.float32(min(low, 0))) / steps
    if is_hybrid:
        step_size = np.float32(row_step(plan.tensors[layer.data], steps))
    by_channel = (layer.groups, -1, layer.inputs, layer.taps)
    weights = layer.matrices().reshape(by_channel)
    power = float(plan.tensors[node.output].rows.var(axis=0).sum()) + _TINY
    falling = np.square(weights).sum(axis=(1, 3), dtype=float).ravel() * step_size**2 / power
    # A float layer's weights are exact, and each output's scale absorbs the gain of a sole input.
    moments = plan.moments.get(node.output)
    if layer.inputs == 1 or not moments or _is_per_tensor(node, plan):
        return lambda gains: (falling, 0.0)
    largest = np.abs(weights).max(axis=3)
    variance = moments.variance.reshape(by_channel).sum(axis=3, dtype=float) * _LEFT_BY_GPTQ / power

    def noise(gains: Array) -> tuple[Array, Array]:
        own = gains.reshape(layer.groups, 1, -1).astype(np.float32)
        scales = (largest / own).max(axis=2, keepdims=True) / WEIGHT_LIMIT
        return falling, (np.square(scales).sum(1, keepdims=True) * variance).ravel()

    return noise
