"""Runs the float graph on the samples, once, and keeps what the later passes need."""

from __future__ import annotations

from functools import partial

import numpy as np

from moco_nb.canonical import interpreter, ops
from moco_nb.errors import UsageError
from moco_nb.ir import Array, Graph, Node, Value
from moco_nb.ir.emitter import MALFORMED
from moco_nb.quantize import kernels
from moco_nb.quantize.channels import trace_channels
from moco_nb.quantize.grids import stored
from moco_nb.quantize.layers import Layer
from moco_nb.quantize.outputs import concats_at_outputs
from moco_nb.quantize.plan import Plan, is_kept_float, reading
from moco_nb.quantize.samples import FORMS, Feed, calibration_feeds
from moco_nb.quantize.statistics import Moments, Observed
from moco_nb.rewrite import Log

_FEWEST_FEEDS, _MOST_FEEDS = 4, 64
_ELEMENTS_TO_REPLAY = 2**24
"""Bounds the time that measuring the damage takes. A search for `min_snr` may take 4 times this."""


def calibrate(plan: Plan, graph: Graph, log: Log) -> Graph:
    options = plan.options
    plan.reference = graph = _with_weights_read(graph)
    candidates = list(kernels.integer_nodes(graph, plan.dtype))
    kept = {node.output for node in candidates if is_kept_float(node, options)}
    plan.integer = {node.output for node in candidates} - kept
    if not options.io_dtype:
        plan.integer -= {node.output for node in concats_at_outputs(graph)}
    plan.find_deciders()
    if options.calibration is not None:
        # Gains pass through a float layer too. Otherwise keep_float= could add noise elsewhere.
        plan.channels = trace_channels(graph, plan.integer | kept)
        _Recorder(plan).record()
    elif ops.FakeQuant not in graph.ops or plan.dtype != "int8" or options.min_snr is not None:
        raise UsageError(
            f"quantize={options.quantize!r} needs calibration=, typical inputs from which to learn "
            f"each tensor's range: {FORMS}. 'dynamic' and 'float16' need none."
        )
    return graph


def _with_weights_read(graph: Graph) -> Graph:
    """With each recipe evaluated, which would otherwise happen again for every sample."""
    read = {}
    for value in graph.constants:
        if value.const and value.const.steps:
            read[value] = stored(value, np.asarray(value.array, order="C"), value.type.quantization)
    nodes = [reading(node, read) for node in graph.nodes]
    return graph.replace(nodes=nodes) if read else graph


class _Recorder:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._graph = plan, plan.reference
        self._rng = np.random.default_rng(0)
        self._elements = 0
        self._clamps = [node for node in plan.nodes(self._graph) if node.op in kernels.CLAMPS]
        self._readers: dict[Value, list[Moments]] = {}
        watched = [*self._graph.inputs, *self._graph.producers]
        derived = {node.output for node in self._clamps}
        for value in filter(kernels.is_real, watched):
            if value not in derived:
                plan.observed[value] = Observed(self._channel_axis(value))
        for node in plan.nodes(self._graph):
            if node.op in (ops.Conv, ops.Dense):
                plan.moments[node.output] = Moments(Layer(node))
                self._readers.setdefault(node.inputs[0], []).append(plan.moments[node.output])

    def _channel_axis(self, value: Value) -> int | None:
        if channels := self._plan.channels.get(value):
            return channels.axis
        return value.rank - 1 if value.rank and isinstance(value.shape[-1], int) else None

    def record(self) -> None:
        plan = self._plan
        budget = _ELEMENTS_TO_REPLAY * (1 if plan.options.min_snr is None else 4)
        graph = self._graph
        state = graph.first_state
        for index, given in enumerate(calibration_feeds(plan.options.calibration, graph)):
            self._elements = 0
            # Samples without the state are calls in a row, each of which passes it to the next.
            feed = [given[name] if name in given else state[name] for name in graph.input_names]
            outputs = dict(zip(graph.output_names, self._run(feed, index)))
            state = {name: outputs[after] for name, after in graph.state.items()}
            room = min(max(budget // max(self._elements, 1), _FEWEST_FEEDS), _MOST_FEEDS)
            if len(plan.feeds) < room:
                plan.feeds.append(feed)
            elif (slot := self._rng.integers(index + 1)) < len(plan.feeds):
                plan.feeds[slot] = feed
        for node in self._clamps:
            plan.observed[node.output] = plan.observed[node.inputs[0]].through(partial(clamp, node))
        with np.errstate(all="ignore"):
            for moments in plan.moments.values():
                moments.flush()
        unbounded = {value for value, seen in plan.observed.items() if not seen.is_bounded}
        for node in self._graph.nodes:
            if not unbounded.isdisjoint((*node.inputs, *node.outputs)):
                plan.moments.pop(node.output, None)

    def _run(self, feed: Feed, index: int) -> list[Array]:
        try:
            with np.errstate(all="ignore"):
                return interpreter.run(self._graph, feed, self._observe)
        except MALFORMED as error:
            raise UsageError(f"The model cannot run calibration sample {index}: {error}") from error

    def _observe(self, value: Value, array: Array) -> None:
        self._elements += array.size
        if seen := self._plan.observed.get(value):
            seen.add(array, self._rng)
        for moments in self._readers.get(value, ()):
            moments.add(array, self._rng)


def clamp(node: Node, array: Array) -> Array:
    return interpreter.run_node(node, [array])[0]
