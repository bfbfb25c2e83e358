"""Finds how far float rounding alone can move a model's outputs, by perturbing its tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from moco_nb.canonical import ops
from moco_nb.canonical.interpreter import Observer
from moco_nb.ir import Array, Graph, Node, Value
from moco_nb.ir.emitter import flattened
from moco_nb.measures import Error
from moco_nb.targets.profile import Accuracy
from moco_nb.verify.dataflow import live_part, varying_with
from moco_nb.verify.judging.criteria import Criterion
from moco_nb.verify.running.jobs import RunFailed
from moco_nb.verify.running.runner import Feed, Runner

_MARGIN = 4
"""An error may be this many times the one that perturbing gives."""
_PER_TERM, _LEAST, _MOST = 3e-8, 1e-6, 3e-5
"""The share by which adding in another order may move a float32 sum."""
_PER_LONG_TERM, _MOST_LONG = 1e-9, 1e-3
"""A sum of millions of terms, added one by one, moves further still."""
LAST_DIGITS = 2.4e-7
"""Two units in the last place of a float32."""


def _is_sum(node: Node) -> bool:
    is_layer = node.op.family in ("convolution", "linear", "normalization")
    return is_layer or node.op in (ops.ReduceSum, ops.ReduceMean, ops.AvgPool)


def with_weights(graph: Graph, change: Callable[[Array, Node], Array]) -> Graph:
    """The graph with `change(weights, reader)` in place of each matrix or kernel of floats."""
    changed: dict[Value, Value] = {}

    def operand(value: Value | None, node: Node) -> Value | None:
        if not (value and value.const and value.dtype.startswith("float")):
            return value
        if sum(size > 1 for size in value.static_shape) < 2 and value.rank != 2:
            return value
        if value not in changed:
            changed[value] = Value.constant(change(value.array, node))
        return changed[value]

    def rebuilt(node: Node) -> Node:
        node = node.map_regions(lambda region: with_weights(region, change))
        return node.replace(inputs=tuple(operand(value, node) for value in node.inputs))

    return graph.replace(nodes=map(rebuilt, live_part(graph).nodes))


def perturbed(
    model: Runner, accuracy: Accuracy, least: float, elsewhere: float, float64: float
) -> tuple[Runner, Observer]:
    """A model and an observer that together move each tensor by a random share, as rounding may.

    Sums of float32 move by `least` or more, other float32 by `elsewhere`, and float64 by `float64`.
    """
    nodes = list(flattened(model.graph.nodes))
    varying = varying_with(model.graph.inputs, model.graph)
    sums = {node.output: node for node in nodes if _is_sum(node)}
    approximated = {node.output for node in nodes if node.op in accuracy.approximated}
    random, sizes = np.random.default_rng(0), dict[Value, int]()

    def observe(value: Value, array: Array) -> Array | None:
        sizes[value], share = array.size, elsewhere * (array.dtype == np.float32)
        if value not in varying:  # Arithmetic on sizes has to be exact.
            return None
        if array.dtype == np.float64:
            share = float64
        elif array.dtype == np.float32 and value in sums:
            terms = sizes.get(sums[value].inputs[0], 0) / max(array.size, 1)
            most = np.clip(_PER_LONG_TERM * terms, _MOST, _MOST_LONG)
            share = np.clip(_PER_TERM * terms, least, most)
        if array.dtype == np.float32 and value in approximated:
            shifts = random.uniform(-1, 1, array.shape) * accuracy.approximation_error / _MARGIN
            return np.asarray(array + shifts, np.float32)
        if not share:
            return None
        moved = array * random.uniform(1 - share, 1 + share, array.shape)
        # Whole numbers are exact, and may be sizes or indices.
        return np.where(value in sums or array != np.round(array), moved, array).astype(array.dtype)

    # No observer sees the sums in a loop, a branch or a recurrent layer, so their weights move.
    if any(node.regions or node.op.family == "recurrent" for node in nodes):
        model = Runner(with_weights(model.graph, _perturbed_weights))
    return model, observe


def _perturbed_weights(weights: Array, _: Node) -> Array:
    shares = np.random.default_rng(0).uniform(1 - _LEAST, 1 + _LEAST, weights.shape)
    return np.asarray(weights * shares, weights.dtype)


@dataclass
class Sensitivity:
    """How far a model amplifies float rounding on one input, as it does when large sums cancel.

    On an input that `is_random`, float64 that is too sensitive for float32 is no fault. With
    `is_everywhere`, every tensor is rounded, the inputs too, and not only sums.
    """

    model: Runner
    feed: Feed
    criterion: Criterion
    is_random: bool = False
    is_everywhere: bool = False

    @cached_property
    def _spreads(self) -> list[Error]:
        shares = _LEAST, LAST_DIGITS * self.is_everywhere, LAST_DIGITS * self.is_random
        try:
            model, observe = perturbed(self.model, self.criterion.accuracy, *shares)
            runs = self.model.interpret(self.feed), model.interpret(self.feed, observe)
        except RunFailed:
            return []
        return [Error().add(a, b) if a.shape == b.shape else Error() for a, b in zip(*runs)]

    def explains(self, output: int, error: Error) -> bool:
        """Whether rounding alone may give this error in the output at that position."""
        if self.criterion.is_noisy or not np.isfinite(error.noise):
            return False
        accuracy, nodes = self.criterion.accuracy, flattened(self.model.graph.walk())
        is_tiny = error.absolute <= accuracy.approximation_error
        if is_tiny and any(node.op in accuracy.approximated for node in nodes):
            return True
        if not self._spreads:
            return False
        spread = self._spreads[output]
        is_near = error.absolute <= _MARGIN * spread.absolute
        return is_near and error.noise <= _MARGIN**2 * spread.noise
