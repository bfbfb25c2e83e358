"""Calibration: runs the float graphs on the samples, once, and keeps what later steps need."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from moco_nb.canonical import interpreter, ops
from moco_nb.errors import MALFORMED, UsageError
from moco_nb.ir import Array, Graph, Node, Value
from moco_nb.ir.state import next_feed
from moco_nb.options import Options
from moco_nb.quantize.channels import Channels, trace_channels
from moco_nb.quantize.layer_matrices import Layer
from moco_nb.quantize.operators import CLAMPS, WEIGHTED, IntegerTarget, is_real
from moco_nb.quantize.placement import float_reasons, range_owners
from moco_nb.quantize.samples import FORMS, Feed, calibration_feeds
from moco_nb.quantize.signatures import Signatures
from moco_nb.quantize.statistics import InputMoments, TensorStatistics
from moco_nb.rewrite import Decision, Log
from moco_nb.targets import profile_for

_FEWEST_KEPT, _MOST_KEPT = 4, 64
_ELEMENTS_TO_REPLAY = 2**24
"""Bounds the time that measuring the damage takes. A search for `min_snr` may take 4 times this."""


class Calibrated(NamedTuple):
    """The float model with what its samples showed. Every later step starts from this."""

    signatures: Signatures
    graph: Graph
    """The signatures' graphs, joined."""
    target: IntegerTarget
    float_reasons: Mapping[Value, str]
    """For the first output of each node that stays in float, the reason."""
    range_owners: Mapping[Value, Value]
    """For a tensor that takes the range of a later one, that later tensor."""
    channels: Mapping[Value, Channels]
    tensors: dict[Value, TensorStatistics]
    moments: dict[Value, InputMoments]
    """By the output of each layer to quantise, the moments of what its weights multiply."""
    samples: dict[str, list[Feed]]
    """By signature, a fair few of the samples, on which later steps run the quantised graph."""
    gains: dict[Value, Array]
    """The factors by which equalization has scaled the channels of tensors, shaped to broadcast."""

    def is_integer(self, node: Node) -> bool:
        """Whether the node is to be quantised."""
        return node.output not in self.float_reasons

    def integer_nodes(self) -> list[Node]:
        """The nodes to quantise, in their order."""
        return list(filter(self.is_integer, self.graph.nodes))

    def layers_by_weights(self) -> dict[Value, list[Layer]]:
        """The layers to quantise, by the weights that they read."""
        layers: dict[Value, list[Layer]] = {}
        for node in (node for node in self.integer_nodes() if node.op in WEIGHTED):
            layers.setdefault(node.inputs[1], []).append(Layer(node))
        return layers

    def with_float(self, nodes: Iterable[Node], reason: str) -> Calibrated:
        """The same model, with these nodes in float too."""
        added = {node.output: reason for node in nodes}
        return self._replace(float_reasons={**self.float_reasons, **added})

    def owner(self, value: Value) -> Value:
        """The tensor, this or a later one, whose range this one has."""
        return self.range_owners.get(value, value)

    def bounded(self, value: Value) -> TensorStatistics | None:
        """The tensor's statistics, if it was seen and stayed finite."""
        seen = self.tensors.get(value)
        return seen if seen and seen.is_bounded else None


def calibrate(
    signatures: Signatures, samples: Mapping[str, Any], options: Options, log: Log
) -> Calibrated:
    """Runs each signature on its own samples. One that was trained with FakeQuant needs none."""
    graph, target = signatures.joined, IntegerTarget(options.scheme, profile_for(options).integer)
    floats = float_reasons(signatures, target, options)
    owners, channels = range_owners(graph, floats), trace_channels(graph)
    model = Calibrated(signatures, graph, target, floats, owners, channels, {}, {}, {}, {})
    budget = _ELEMENTS_TO_REPLAY * (1 if options.min_snr is None else 4)
    for key, own in signatures.graphs.items():
        is_trained = ops.FakeQuant in own.ops and target.dtype == "int8"
        if samples[key] is not None:
            observer = _Observer(own, model)
            model.samples[key] = observer.run(signatures.reference[key], samples[key], budget)
            model.tensors.update(observer.tensors)
            model.moments.update(observer.moments)
        elif not is_trained or options.min_snr is not None:
            raise UsageError(
                f"quantize={options.quantize!r} needs calibration=, typical inputs from which to "
                f"learn each tensor's range: {FORMS}. 'dynamic' and 'float16' need none."
            )
    for node in graph.nodes:
        if (seen := model.tensors.get(node.output)) and seen.count:
            text = "On the samples, its result lies between {:.3g} and {:.3g}.".format(*seen.limits)
            log.decisions.append(Decision("calibrate", node, text))
    return model


class _Observer:
    """Gathers the statistics of one signature."""

    def __init__(self, graph: Graph, model: Calibrated) -> None:
        self._graph, self._rng, self._elements = graph, np.random.default_rng(0), 0
        # A clamp's statistics follow from its input's, so it need not be watched.
        self._clamps = [node for node in filter(model.is_integer, graph.nodes) if node.op in CLAMPS]
        derived = {node.output for node in self._clamps}
        self.tensors = {
            value: TensorStatistics(_channel_axis(value, model.channels))
            for value in (*graph.inputs, *graph.producers)
            if is_real(value) and value not in derived
        }
        self.moments: dict[Value, InputMoments] = {}
        self._readers: dict[Value, list[InputMoments]] = {}
        for node in filter(model.is_integer, graph.nodes):
            if node.op in (ops.Conv, ops.Dense):
                self.moments[node.output] = InputMoments(Layer(node))
                self._readers.setdefault(node.inputs[0], []).append(self.moments[node.output])

    def run(self, runnable: Graph, samples: Any, budget: int) -> list[Feed]:
        """Runs all the samples, and keeps by reservoir sampling as many as `budget` allows."""
        kept: list[Feed] = []
        names = runnable.input_names
        carried: list[Any] = [runnable.first_state.get(name) for name in names]
        for index, given in enumerate(calibration_feeds(samples, runnable)):
            # Samples without the state are calls in a row, each of which passes it to the next.
            feed = [given.get(name, state) for name, state in zip(names, carried)]
            _check_state_can_be_carried(runnable, given)
            carried = next_feed(runnable, feed, self._outputs(runnable, feed, index))
            room = min(max(budget // max(self._elements, 1), _FEWEST_KEPT), _MOST_KEPT)
            if len(kept) < room:
                kept.append(feed)
            elif (slot := self._rng.integers(index + 1)) < len(kept):
                kept[slot] = feed
        self._finish()
        return kept

    def _outputs(self, graph: Graph, feed: Feed, index: int) -> list[Array]:
        self._elements = 0
        try:
            with np.errstate(all="ignore"):
                return interpreter.run(graph, feed, self._observe)
        except MALFORMED as error:
            raise UsageError(f"The model cannot run calibration sample {index}: {error}") from error

    def _observe(self, value: Value, array: Array) -> None:
        self._elements += array.size
        if seen := self.tensors.get(value):
            seen.add(array, self._rng)
        for moments in self._readers.get(value, ()):
            moments.add(array, self._rng)

    def _finish(self) -> None:
        for node in self._clamps:
            self.tensors[node.output] = self.tensors[node.inputs[0]].through(partial(clamp, node))
        with np.errstate(all="ignore"):
            for moments in self.moments.values():
                moments.flush()
        unbounded = {value for value, seen in self.tensors.items() if not seen.is_bounded}
        for node in self._graph.nodes:
            if not unbounded.isdisjoint((*node.inputs, *node.outputs)):
                self.moments.pop(node.output, None)


def _channel_axis(value: Value, channels: Mapping[Value, Channels]) -> int | None:
    if value in channels:
        return channels[value].axis
    return value.rank - 1 if value.rank and isinstance(value.shape[-1], int) else None


def _check_state_can_be_carried(runnable: Graph, given: Mapping[str, Array]) -> None:
    for name, after in runnable.state.items():
        if name not in given and after not in runnable.output_names:
            raise UsageError(
                f"The next value of the state {name!r} comes after a custom operator, which "
                "calibration cannot run. Give the state in every sample."
            )


def clamp(node: Node, array: Array) -> Array:
    """What a Relu or a Clip makes of the array."""
    return interpreter.run_node(node, [array])[0]
