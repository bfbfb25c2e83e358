"""What the integer passes learn and decide, handed from each to the next."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from moco_nb.canonical import ops
from moco_nb.ir import Array, Graph, Node, Quantization, Value
from moco_nb.ir.names import bare
from moco_nb.options import Options
from moco_nb.quantize import kernels
from moco_nb.quantize.channels import Channels
from moco_nb.quantize.grids import grid_for, learned_grid
from moco_nb.quantize.samples import Feed
from moco_nb.quantize.statistics import Moments, Observed


def matches(node: Node, pattern: str) -> bool:
    pattern = bare(pattern)
    return any(name == pattern or fnmatchcase(name, pattern) for name in node.sources)


def is_kept_float(node: Node, options: Options) -> bool:
    return any(matches(node, pattern) for pattern in options.keep_float)


def reading(node: Node, replacements: Mapping[Value, Value]) -> Node:
    """The node with some of its inputs replaced."""
    inputs = tuple([replacements.get(value, value) for value in node.inputs])
    return node if inputs == node.inputs else node.replace(inputs=inputs)


class RoundedWeights(NamedTuple):
    matrices: Array
    """int8, laid out as by `Layer.matrices`."""
    scales: Array
    """[groups, outputs in a group, 1]."""


class Plan:
    """Passes change a node's constants but not its outputs, so its first output stands for it."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.dtype = "int16" if options.quantize == "int16x8" else "int8"
        """Of the activations."""
        self.reference = Graph((), (), ())
        """The float graph that was calibrated."""
        self.integer: set[Value] = set()
        """The nodes to quantise."""
        self.channels: dict[Value, Channels] = {}
        self.observed: dict[Value, Observed] = {}
        self.moments: dict[Value, Moments] = {}
        self.feeds: list[Feed] = []
        """A few of the samples, to measure the damage on."""
        self.gains: dict[Value, Array] = {}
        self.ranges: dict[Value, tuple[float, float]] = {}
        self.narrowed: set[Value] = set()
        """Those whose range leaves out values that their reader cannot tell from its ends."""
        self.state_grids: dict[str, Quantization] = {}
        """By the name of a state's input or output."""
        self.weights: dict[Value, RoundedWeights] = {}
        self.biases: dict[Value, Array] = {}
        self.drifts: dict[Value, Array] = {}
        """To take from the biases. They hold only while `integer` stays as it is."""
        self._deciders: dict[Value, Value] = {}

    def release(self) -> None:
        """The history keeps the passes, and through them this plan, but needs none of its data."""
        self.options = self.options._replace(calibration=None)
        for held in (self.observed, self.moments, self.feeds, self.weights, self.channels):
            held.clear()

    def nodes(self, graph: Graph) -> Iterator[Node]:
        return (node for node in graph.nodes if node.output in self.integer)

    def find_deciders(self) -> None:
        """Saturating early does no harm where only a selection or a clamp of a value is read."""
        graph, self._deciders = self.reference, {}
        for node in reversed(list(self.nodes(graph))):
            passes_on = node.op in kernels.SELECTS | kernels.JOINS | kernels.CLAMPS
            if (passes_on or node.op is ops.FakeQuant) and len(node.outputs) == 1:
                decider = node.output if node.op is ops.FakeQuant else self.decider(node.output)
                for value in kernels.data_inputs(node):
                    if kernels.sole_reader(graph, value) is node:
                        self._deciders[value] = decider
            if node.op is ops.FakeQuant:
                self._deciders.pop(node.output, None)

    def decider(self, value: Value) -> Value:
        """The value, this or a later one, whose range sets this one's grid."""
        return self._deciders.get(value, value)

    def meant_ranges(self) -> dict[Value, tuple[float, float]]:
        """The ranges of the tensors that are clipped on purpose, as their reader cannot tell."""
        deciders = {value: self.decider(value) for value in self.observed}
        return {
            value: self.ranges[decider]
            for value, decider in deciders.items()
            if (decider is not value or value in self.narrowed) and decider in self.ranges
        }

    def grid(self, value: Value) -> Quantization | None:
        """For a kernel that is free to choose. None if the range is not known."""
        value = self.decider(value)
        producer = self.reference.producers.get(value)
        if producer and producer.op is ops.FakeQuant and value in self.integer:
            return learned_grid(producer)
        if value not in self.ranges:
            if not (seen := self.observed.get(value)) or not seen.is_bounded:
                return None
            self.ranges[value] = float(seen.lows.min()), float(seen.highs.max())
        return grid_for(*self.ranges[value], self.dtype)
