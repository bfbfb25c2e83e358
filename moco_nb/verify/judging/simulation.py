"""Simulates rounding in the interpreter, to tell the noise that it must add from a fault.

Float rounding is simulated by perturbing each tensor at random, and quantisation by rounding it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from moco_nb.canonical import ops
from moco_nb.canonical.interpreter import Observer
from moco_nb.canonical.quantization import parameters
from moco_nb.ir import Array, Graph, Node, Op, TensorType, Value
from moco_nb.ir.dtypes import value_range
from moco_nb.ir.emitter import flattened
from moco_nb.ir.state import next_feed
from moco_nb.ir.types import Quantization
from moco_nb.measures import Error, masked
from moco_nb.options import Options
from moco_nb.targets import profile_for
from moco_nb.targets.profile import Accuracy
from moco_nb.verify.dataflow import after_suppression, live_part, varying_with
from moco_nb.verify.judging.criteria import BitWidths, Criterion, Precision
from moco_nb.verify.judging.records import Runs
from moco_nb.verify.running.pair import ModelPair, Outputs, Trial, dequantized, real_numbers
from moco_nb.verify.running.process import RunFailed
from moco_nb.verify.running.runners import Feed, Runner

_MARGIN = 4
"""An error may be this many times the one that perturbing gives."""
_PER_TERM, _LEAST, _MOST = 3e-8, 1e-6, 3e-5
"""The share by which adding in another order may move a float32 sum."""
_PER_LONG_TERM, _MOST_LONG = 1e-9, 1e-3
"""A sum of millions of terms, added one by one, moves further still."""
_LAST_DIGITS = 2.4e-7
"""Two units in the last place of a float32."""

_FLOAT_BITS = 24
_MOST_ELEMENTS, _FEWEST_TRIALS = 10**8, 4
"""After so many trials, no more are simulated once the interpreter has computed so many numbers."""
_LAYERS = "convolution", "linear", "recurrent"
_ROUNDED_AFTER = *_LAYERS, "activation", "normalization"
"""A calibrated model rounds the results of these families, even where it computes them in float."""
_ACTIVATION_CEILINGS = 1, 6
"""A range that ends at one of these may stand for an activation, as one that starts at 0 does."""


def _is_sum(node: Node) -> bool:
    is_layer = node.op.family in ("convolution", "linear", "normalization")
    return is_layer or node.op in (ops.ReduceSum, ops.ReduceMean, ops.AvgPool)


def _with_weights(graph: Graph, change: Callable[[Array, Node], Array]) -> Graph:
    """The graph with `change(weights, reader)` in place of each matrix or kernel of floats."""
    changed: dict[Value, Value] = {}

    def rebuilt(node: Node) -> Node:
        for value in (v for v in node.inputs if v and v.const and v not in changed):
            is_matrix = value.rank == 2 or sum(size > 1 for size in value.static_shape) > 1
            if is_matrix and value.dtype.startswith("float"):
                changed[value] = Value.constant(change(value.array, node))
        return node.map_regions(lambda region: _with_weights(region, change)).with_inputs(changed)

    return graph.replace(nodes=map(rebuilt, live_part(graph).nodes))


def _perturbed(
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
        model = Runner(_with_weights(model.graph, _perturbed_weights))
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
        shares = _LEAST, _LAST_DIGITS * self.is_everywhere, _LAST_DIGITS * self.is_random
        model, observe = _perturbed(self.model, self.criterion.accuracy, *shares)
        with suppress(RunFailed):
            runs = self.model.interpret(self.feed), model.interpret(self.feed, observe)
            return [Error().add(a, b) if a.shape == b.shape else Error() for a, b in zip(*runs)]
        return []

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


class Simulations:
    """Runs the first trials again in the interpreter, with more or less rounding.

    Each property holds the runs of each output, or none if the interpreter cannot make them. They
    take long, so each is made on demand.
    """

    def __init__(
        self, pair: ModelPair, trials: Sequence[Trial], criterion: Criterion, is_random: bool
    ) -> None:
        self._pair, self._source, self._graph = pair, pair.reference, pair.reference.graph
        self.trials, self.criterion, self.is_random = trials, criterion, is_random
        self._ranges: dict[Value, tuple[float, float]] = {}
        """The range of each float tensor of the source, as calibration would find it."""

    def reorders_boxes(self, output: Value) -> bool:
        """Whether the output is of a detector whose scores are rounded, on inputs of mere noise."""
        is_rounded = self.is_random and self.criterion.widths
        return bool(is_rounded) and output in after_suppression(self._graph)

    @cached_property
    def rounded(self) -> list[Runs]:
        """The source, without and with the rounding that the models have."""
        if widths := self.criterion.widths:
            return self._against_exact(*self._quantized(widths))
        shares = _LAST_DIGITS, _LAST_DIGITS, _LAST_DIGITS * self.is_random
        return self._against_exact(*_perturbed(self._source, self.criterion.accuracy, *shares))

    @cached_property
    def rounded_weights(self) -> list[Runs]:
        """The source, without and with the rounding of weights alone."""
        widths = self.criterion.widths
        assert widths
        return self._against_exact(*self._quantized(widths._replace(activations=_FLOAT_BITS)))

    @cached_property
    def unclipped(self) -> list[Runs]:
        """The source, and the result as it would be if no activation were clipped."""
        return self._widened(rounds=True)

    @cached_property
    def exact_activations(self) -> list[Runs]:
        """The source, and the result as it would be if only its weights were quantised."""
        return self._widened(rounds=False)

    @cached_property
    def interpreted(self) -> list[Runs]:
        """The source, and the result as the interpreter runs it."""
        return self._against_source(self._pair, self._pair.candidate.interpret)

    @cached_property
    def as_quantized(self) -> list[Runs]:
        """The source, and the result as the quantiser left it, before it was made a file."""
        if self._pair.is_foreign or not (stage := self._pair.candidate.quantized_stage):
            return self._by_output(())
        pair = self._pair.against(stage)
        return self._against_source(pair, pair.candidate.interpret)

    def _widened(self, rounds: bool) -> list[Runs]:
        """There are runs only if the result alone has calibrated ranges."""
        widths = self.criterion.widths
        if not (widths and widths.is_calibrated) or Precision(self._source).is_quantized:
            return self._by_output(())
        return self._against_source(self._pair, _without_clipping(self._pair.candidate, rounds))

    def _by_output(self, results: Iterable[Outputs]) -> list[Runs]:
        runs: list[Runs] = [{} for _ in self._graph.outputs]
        try:
            for number, (trial, outputs) in enumerate(zip(self.trials, results)):
                for i, (want, got) in enumerate(outputs):
                    if got is not None and got.shape == want.shape == trial.want[i].shape:
                        runs[i][number] = want, got
        except RunFailed:
            return self._by_output(())
        return runs

    def _against_source(self, pair: ModelPair, run: Callable[[Feed], list[Array]]) -> list[Runs]:
        trials = self.trials[: len(self._exact)]
        return self._by_output(pair.outputs(t.want, run(pair.to_candidate(t.feed))) for t in trials)

    def _against_exact(self, model: Runner, observe: Observer) -> list[Runs]:
        runs = zip(self._exact, self._replayed(model, observe))
        return self._by_output(
            [(dequantized(a, v), dequantized(b, v)) for a, b, v in zip(*run, self._graph.outputs)]
            for run in runs
        )

    def _replayed(self, model: Runner, observe: Observer) -> Iterator[list[Array]]:
        """The outputs on each trial. Calls in a row pass on the state of this simulation."""
        outputs: list[Array] = []
        for trial in self.trials:
            feed = next_feed(model.graph, trial.feed, outputs) if trial.continues else trial.feed
            with np.errstate(all="ignore"):
                outputs = [np.asarray(array) for array in model.interpret(feed, observe)]
            yield outputs

    @cached_property
    def _exact(self) -> list[list[Array]]:
        """The source's outputs on as many trials as are worth the time. It fills `_ranges`."""
        runs, elements = [], 0

        def observe(value: Value, array: Array) -> None:
            nonlocal elements
            elements += array.size
            if array.dtype.kind == "f":
                (low, high), (least, most) = _range_of(array), self._ranges.get(value, (0, 0))
                self._ranges[value] = min(low, least), max(high, most)

        with suppress(RunFailed):
            for outputs in self._replayed(self._source, observe):
                runs.append(outputs)
                if len(runs) >= _FEWEST_TRIALS and elements > _MOST_ELEMENTS:
                    break
            return runs
        return []

    def _quantized(self, widths: BitWidths) -> tuple[Runner, Observer]:
        """The source with rounded weights, and an observer that rounds what its kernels would."""
        graph, profile = self._graph, self._pair.candidate.profile or profile_for(Options("tflite"))
        kernels = {ops.Concat, *profile.integer.by_canonical_op("int8")}
        held = set(graph.outputs if widths.is_calibrated else ())
        for node in flattened(graph.nodes):
            held.update(node.inputs if node.op.family in _LAYERS else ())
            if widths.is_calibrated and (node.op in kernels or node.op.family in _ROUNDED_AFTER):
                held.update(node.outputs)
        held &= varying_with(graph.inputs, graph)

        def observe(value: Value, array: Array) -> Array | None:
            if value not in held or value not in self._ranges:
                return None
            if not widths.is_calibrated:
                return _rounded(array, widths.activations)
            low, high = self._ranges[value]
            return _in_steps_of(array, (high - low) / (2**widths.activations - 1))

        return Runner(_with_weights(graph, partial(_rounded_weights, widths))), observe


def _range_of(array: Array) -> tuple[float, float]:
    """The range that a quantiser would give an array: with zero, and without any mask."""
    live = array[np.isfinite(array)]
    if live.size and (is_mask := masked(live)) is not None:
        live = live[~is_mask]
    return float(live.min(initial=0)), float(live.max(initial=0))


def _in_steps_of(array: Array, step: float | Array) -> Array:
    """Rounds to multiples of `step`. Where that is zero, the elements stay as they are."""
    with np.errstate(all="ignore"):
        rounded = np.round(array.astype(np.float32) / step) * step
    return np.where(np.isfinite(rounded), rounded, array).astype(array.dtype)


def _rounded(array: Array, bits: int) -> Array:
    """Rounds with one symmetric scale, which is no finer than any quantiser's."""
    return _in_steps_of(array, max(map(abs, _range_of(array))) / (2 ** (bits - 1) - 1))


def _rounded_weights(widths: BitWidths, weights: Array, reader: Node) -> Array:
    """Rounds symmetrically, in blocks along the axis that the reader sums over if there are any."""
    bits, block_size = widths.by_size.get(weights.size, widths.weights)
    if not block_size:
        return _rounded(weights, bits)
    axis = -2 if reader.op is ops.MatMul and not reader.attrs["transpose_y"] else -1
    moved = weights.swapaxes(axis, -1)
    rows = moved.reshape(len(moved), -1)
    blocks = np.arange(rows.shape[1]) // block_size
    peaks = np.maximum.reduceat(np.abs(rows), np.arange(0, rows.shape[1], block_size), axis=1)
    rounded = _in_steps_of(rows, peaks[:, blocks] / (2 ** (bits - 1) - 1))
    return rounded.reshape(moved.shape).swapaxes(axis, -1)


def _without_clipping(model: Runner, rounds: bool) -> Callable[[Feed], list[Array]]:
    """Makes a function that runs a calibrated model with floats in place of integer activations.

    Random inputs drive inner tensors past the ranges that real samples calibrated. The error that
    comes of this says nothing about the model, and would hide what is wrong with it. Unless the
    function `rounds`, activations are exact, and only the weights' error is left.
    """
    graph, widened, nodes = model.canonical, dict[Value, Value](), []
    fed = set(graph.inputs)  # The ranges of the inputs and their parts stand for no activation.
    for node in graph.nodes:
        op, outputs = node.op, node.outputs
        if op is ops.Quantize or any(value in widened for value in node.inputs):
            for value in outputs:
                if value.type.dtype in ("int8", "uint8", "int16", "uint16"):
                    widened[value] = Value(TensorType.of("float32", value.type.shape))
        if op.family in ("shape", "indexing", "quantization") and node.inputs[0] in fed:
            fed.update(outputs)
        if op is ops.Quantize and node.output in widened:
            op = Op(op.dialect, op.name, evaluate=partial(_steps, rounds, node.output not in fed))
        outputs = tuple(widened.get(value, value) for value in outputs)
        nodes.append(node.with_inputs(widened).replace(op=op, outputs=outputs))
    runner = Runner(graph.replace(nodes=nodes, outputs=[widened.get(v, v) for v in graph.outputs]))
    return lambda feed: list(map(real_numbers, runner.interpret(feed), graph.outputs))


def _steps(
    rounds: bool, may_activate: bool, x: Array, dtype: str, quantization: Quantization
) -> Array:
    """What a Quantize node gives if it clips only where that stands for an activation."""
    (low, high), zero = value_range(dtype), quantization.zero_point
    ceiling = (high - zero) * quantization.scale
    is_activation = any(math.isclose(ceiling, top, rel_tol=0.01) for top in _ACTIVATION_CEILINGS)
    scales, zero_points = parameters(quantization, x.ndim)
    least = low if may_activate and zero == low else -math.inf
    most = high if may_activate and is_activation else math.inf
    steps: Array = np.clip(x / scales + zero_points, least, most)
    return np.rint(steps) if rounds else steps
