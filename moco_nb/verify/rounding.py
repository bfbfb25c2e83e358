"""Tells a fault from honest rounding, by simulating that rounding on the source."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial

import numpy as np

from moco_nb.canonical import ops
from moco_nb.canonical.interpreter import Observer
from moco_nb.ir import Array, Graph, Node, Value
from moco_nb.ir.emitter import flattened
from moco_nb.measures import Error, masked
from moco_nb.verify.criteria import Criterion, Grids
from moco_nb.verify.jobs import RunFailed
from moco_nb.verify.models import Feed, Model
from moco_nb.verify.streams import Trial, carried

Simulation = list[tuple[list[Array], list[Array]]]
"""For each of the first few trials, the source's outputs without added rounding and with it."""

_MARGIN = 4
_PER_TERM, _LEAST, _MOST = 3e-8, 1e-6, 3e-5
"""The share by which adding in another order may move a float32 sum."""
_PER_LONG_TERM, _MOST_LONG = 1e-9, 1e-3
"""A sum of millions of terms, added one by one, moves further still."""
_LAST_DIGITS = 2.4e-7
"""Two units in the last place of a float32."""
_APPROXIMATED = ops.Sigmoid, ops.Tanh, ops.Erf, ops.Gelu, ops.Elu, ops.Softplus
_APPROXIMATION = 2.4e-7
"""Runtimes compute those functions to about this absolute error, however small the result."""
_MOST_ELEMENTS = 10**8
"""A simulation takes no more trials once the interpreter has computed this many numbers."""
_FEWEST_TRIALS = 4
_LAYERS = "convolution", "linear", "recurrent"
_ARITHMETIC = ops.Add, ops.Sub, ops.Mul, ops.Concat, ops.AvgPool, ops.ReduceMean


def varying_with(inputs: Iterable[Value], graph: Graph) -> set[Value]:
    """The tensors that may depend on the values of these inputs, and not only on their shapes."""
    varying = set(inputs)
    for node in flattened(graph.nodes):
        is_fed = node.op is not ops.ShapeOf and not varying.isdisjoint(node.inputs)
        if is_fed or not node.op.is_canonical:
            varying.update(value for value in node.outputs if not value.const)
    return varying


def _is_sum(node: Node) -> bool:
    is_layer = node.op.family in ("convolution", "linear", "normalization")
    return is_layer or node.op in (ops.ReduceSum, ops.ReduceMean, ops.AvgPool)


def _with_jittered_regions(model: Model) -> Model:
    """No observer sees the sums in a loop, a branch or a recurrent layer, so weights are moved."""
    nodes = flattened(model.graph.nodes)
    has_hidden_sums = any(node.regions or node.op.family == "recurrent" for node in nodes)
    return Model(_with_weights(model.graph, _jittered)) if has_hidden_sums else model


def _jittered(weights: Array) -> Array:
    shares = np.random.default_rng(0).uniform(1 - _LEAST, 1 + _LEAST, weights.shape)
    return np.asarray(weights * shares, weights.dtype)


def _jitter(graph: Graph, least: float, elsewhere: float, float64: float = 0) -> Observer:
    """Moves tensors by a random share: float32 sums by `least` or more, the rest as given."""
    sums = {node.output: node for node in flattened(graph.nodes) if _is_sum(node)}
    approximated = {node.output for node in flattened(graph.nodes) if node.op in _APPROXIMATED}
    varying = varying_with(graph.inputs, graph)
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
            shifts = random.uniform(-1, 1, array.shape) * _APPROXIMATION / _MARGIN
            return np.asarray(array + shifts, np.float32)
        if not share:
            return None
        moved = array * random.uniform(1 - share, 1 + share, array.shape)
        # Whole numbers are exact, and may be sizes or indices.
        return np.where(value in sums or array != np.round(array), moved, array).astype(array.dtype)

    return observe


class Rounding:
    """Float rounding that the model itself amplifies on one input, as when large sums cancel."""

    def __init__(
        self,
        reference: Model,
        feed: Feed,
        criterion: Criterion,
        is_drawn: bool = False,
        is_everywhere: bool = False,
    ) -> None:
        """On an input that `is_drawn`, float64 that is too sensitive for float32 is no fault.

        With `is_everywhere`, every tensor is rounded, the inputs too, and not only sums.
        """
        self._elsewhere, self._float64 = _LAST_DIGITS * is_everywhere, _LAST_DIGITS * is_drawn
        self._reference, self._feed, self._criterion = reference, feed, criterion

    @cached_property
    def _spreads(self) -> list[Error]:
        graph = self._reference.graph
        jitter = _jitter(graph, _LEAST, self._elsewhere, self._float64)
        try:
            model = _with_jittered_regions(self._reference)
            runs = self._reference.interpret(self._feed), model.interpret(self._feed, jitter)
        except RunFailed:
            return []
        return [Error().add(a, b) if a.shape == b.shape else Error() for a, b in zip(*runs)]

    def explains(self, output: int, error: Error) -> bool:
        if self._criterion.min_snr is not None or not np.isfinite(error.noise):
            return False
        nodes = flattened(self._reference.graph.walk())
        if error.absolute <= _APPROXIMATION and any(node.op in _APPROXIMATED for node in nodes):
            return True
        if not self._spreads:
            return False
        spread = self._spreads[output]
        return (
            error.absolute <= _MARGIN * spread.absolute and error.noise <= _MARGIN**2 * spread.noise
        )


def simulate(
    reference: Model, trials: Sequence[Trial], grids: Grids | None, is_drawn: bool
) -> Simulation:
    """Runs the source in the interpreter with the rounding of these grids, or else of float32.

    The simulation is empty if the interpreter cannot run the source.
    """
    graph, spans = reference.graph, _Spans()
    try:
        exact = _replay(reference, trials, spans.observe, spans.is_spent)
        if grids:
            model = Model(_with_weights(graph, partial(_rounded, bits=grids.weight_bits)))
            observe = spans.rounder(graph, grids)
        else:
            model = _with_jittered_regions(reference)
            observe = _jitter(graph, _LAST_DIGITS, _LAST_DIGITS, _LAST_DIGITS * is_drawn)
        return list(zip(exact, _replay(model, trials[: len(exact)], observe)))
    except RunFailed:
        return []


def _replay(
    model: Model,
    trials: Sequence[Trial],
    observe: Observer,
    is_spent: Callable[[], bool] = lambda: False,
) -> list[list[Array]]:
    runs: list[list[Array]] = []
    for trial in trials:
        if len(runs) >= _FEWEST_TRIALS and is_spent():
            break
        is_next = trial.continues and runs
        feed = carried(model.graph, trial.feed, runs[-1]) if is_next else trial.feed
        with np.errstate(all="ignore"):
            runs.append(model.interpret(feed, observe))
    return runs


def _span(array: Array) -> tuple[float, float]:
    """The range that a quantiser would give an array: with zero, and without any mask."""
    live = array[np.isfinite(array)]
    if live.size and (is_mask := masked(live)) is not None:
        live = live[~is_mask]
    return float(live.min(initial=0)), float(live.max(initial=0))


def _on_grid(array: Array, step: float) -> Array:
    if not step:
        return array
    rounded = np.round(array.astype(np.float32) / step) * step
    return np.where(np.isfinite(rounded), rounded, array).astype(array.dtype)


class _Spans:
    """The range of each float tensor over some runs, as calibration would find it."""

    def __init__(self) -> None:
        self._spans: dict[Value, tuple[float, float]] = {}
        self._elements = 0

    def observe(self, value: Value, array: Array) -> None:
        self._elements += array.size
        if array.dtype.kind == "f":
            (low, high), (least, most) = _span(array), self._spans.get(value, (0, 0))
            self._spans[value] = min(low, least), max(high, most)

    def is_spent(self) -> bool:
        return self._elements > _MOST_ELEMENTS

    def rounder(self, graph: Graph, grids: Grids) -> Observer:
        """Rounds the tensors that such a model rounds."""
        held = set(graph.outputs if grids.is_calibrated else ())
        for node in flattened(graph.nodes):
            is_layer = node.op.family in _LAYERS
            if is_layer:
                held.update(node.inputs)
            is_kernel = node.op.family in ("activation", "normalization") or node.op in _ARITHMETIC
            if grids.is_calibrated and (is_layer or is_kernel):
                held.update(node.outputs)

        held &= varying_with(graph.inputs, graph)

        def observe(value: Value, array: Array) -> Array | None:
            if value not in held or value not in self._spans:
                return None
            if not grids.is_calibrated:
                return _rounded(array, grids.activation_bits)
            low, high = self._spans[value]
            return _on_grid(array, (high - low) / (2**grids.activation_bits - 1))

        return observe


def _rounded(array: Array, bits: int) -> Array:
    """Rounds with one symmetric scale, which is no finer than any quantiser's."""
    return _on_grid(array, max(map(abs, _span(array))) / (2 ** (bits - 1) - 1))


def _with_weights(graph: Graph, change: Callable[[Array], Array]) -> Graph:
    """The graph in Canonical, with each matrix or kernel of floats changed."""
    changed: dict[Value, Value] = {}

    def operand(value: Value | None) -> Value | None:
        if not (value and value.const and value.dtype.startswith("float")):
            return value
        if sum(size > 1 for size in value.static_shape) < 2 and value.rank != 2:
            return value
        if value not in changed:
            changed[value] = Value.constant(change(value.array))
        return changed[value]

    def rebuilt(part: Graph) -> Graph:
        nodes = [
            node.replace(
                inputs=tuple(map(operand, node.inputs)), regions=tuple(map(rebuilt, node.regions))
            )
            for node in flattened(part.nodes)
            if not all(value.const for value in node.outputs)
        ]
        return part.replace(nodes=nodes)

    return rebuilt(graph)
