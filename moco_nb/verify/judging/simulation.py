"""Simulates quantisation in the interpreter, to tell the noise that it must add from a fault."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial

import numpy as np

from moco_nb.canonical import ops
from moco_nb.canonical.interpreter import Observer
from moco_nb.canonical.quantization import parameters
from moco_nb.ir import Array, Node, TensorType, Value
from moco_nb.ir.dtypes import value_range
from moco_nb.ir.emitter import flattened
from moco_nb.ir.state import next_feed
from moco_nb.measures import masked
from moco_nb.options import Options
from moco_nb.targets import profile_for
from moco_nb.verify.dataflow import varying_with
from moco_nb.verify.judging.criteria import BitWidths, Criterion, Precision
from moco_nb.verify.judging.records import Runs
from moco_nb.verify.judging.sensitivity import LAST_DIGITS, perturbed, with_weights
from moco_nb.verify.running.jobs import RunFailed
from moco_nb.verify.running.pair import ModelPair, Outputs, Trial, dequantized, real_numbers
from moco_nb.verify.running.runner import Feed, Runner

_FLOAT_BITS = 24
_MOST_ELEMENTS, _FEWEST_TRIALS = 10**8, 4
"""After so many trials, no more are simulated once the interpreter has computed so many numbers."""
_LAYERS = "convolution", "linear", "recurrent"
_ROUNDED_AFTER = *_LAYERS, "activation", "normalization"
"""A calibrated model rounds the results of these families, even where it computes them in float."""
_ACTIVATION_CEILINGS = 1, 6
"""A range that ends at one of these may stand for an activation, as one that starts at 0 does."""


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

    @cached_property
    def rounded(self) -> list[Runs]:
        """The source, without and with the rounding that the models have."""
        if widths := self.criterion.widths:
            return self._against_exact(*self._quantized(widths))
        shares = LAST_DIGITS, LAST_DIGITS, LAST_DIGITS * self.is_random
        return self._against_exact(*perturbed(self._source, self.criterion.accuracy, *shares))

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

        return Runner(with_weights(graph, partial(_rounded_weights, widths))), observe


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
    quantizers: dict[Value, Node] = {}
    fed = set(graph.inputs)  # The ranges of the inputs and their parts stand for no activation.
    for node in graph.nodes:
        if node.op is ops.Quantize or any(value in widened for value in node.inputs):
            for value in node.outputs:
                if value.type.dtype in ("int8", "uint8", "int16", "uint16"):
                    widened[value] = Value(TensorType.of("float32", value.type.shape))
        inputs = tuple(widened.get(value, value) for value in node.inputs)
        outputs = tuple(widened.get(value, value) for value in node.outputs)
        nodes.append(node.replace(inputs=inputs, outputs=outputs))
        if node.op.family in ("shape", "indexing", "quantization") and inputs[0] in fed:
            fed.update(outputs)
        if node.op is ops.Quantize and node.output in widened:
            quantizers[outputs[0]] = nodes[-1]
    runner = Runner(graph.replace(nodes=nodes, outputs=[widened.get(v, v) for v in graph.outputs]))
    operands: dict[Value, Array | None] = {node.inputs[0]: None for node in quantizers.values()}

    def observe(value: Value, array: Array) -> Array | None:
        if value in operands:
            operands[value] = array
        if not (node := quantizers.get(value)) or (real := operands[node.inputs[0]]) is None:
            return None
        steps = _before_rounding(real, node, may_activate=value not in fed)
        return np.rint(steps) if rounds else steps

    return lambda feed: list(map(real_numbers, runner.interpret(feed, observe), graph.outputs))


def _before_rounding(array: Array, quantizer: Node, may_activate: bool) -> Array:
    """What a Quantize node gives before rounding. It clips only where that is an activation."""
    q, (low, high) = quantizer.attrs["quantization"], value_range(quantizer.attrs["dtype"])
    ceiling = (high - q.zero_point) * q.scale
    is_activation = any(math.isclose(ceiling, top, rel_tol=0.01) for top in _ACTIVATION_CEILINGS)
    scales, zero_points = parameters(q, array.ndim)
    least = low if may_activate and q.zero_point == low else -math.inf
    most = high if may_activate and is_activation else math.inf
    return np.asarray(np.clip(array / scales + zero_points, least, most), np.float32)
