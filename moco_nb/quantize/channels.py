"""Follows each layer's output channels through the graph, to find which can be rescaled.

A channel can be multiplied by any positive gain if all that it passes through commutes with the
gain, and it ends only in weights, which divide the gain out again. All users of the same
weights get the same gains, so that the weights stay one constant. Gains start in a layer's weights,
or in a norm's own gain and shift, as in SmoothQuant (Xiao et al. 2023).
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from moco_nb.canonical import Trait, ops
from moco_nb.ir import Array, Graph, Node, Value, dims
from moco_nb.quantize.norms import WHOLE_NORMS, find_norms
from moco_nb.quantize.operators import Layer, has_fill, has_weights, is_real

PINNED = 0
"""The label of every channel that must keep its size."""
SMOOTHING = "/smoothing"
"""How the name ends of a product that is there only to carry gains."""
_ELEMENTWISE = (ops.Relu, ops.LeakyRelu, ops.PRelu, ops.Abs)
_REDUCTIONS = (ops.ReduceMean, ops.ReduceSum, ops.ReduceMax, ops.ReduceMin)
_SUMS = (ops.Add, ops.Sub, ops.Maximum, ops.Minimum)


class Channels(NamedTuple):
    """Where a tensor's channels lie, and which of all the graph's channels each one is."""

    axis: int
    labels: Array
    """Channels with the same label must have the same gain."""


def trace_channels(graph: Graph) -> dict[Value, Channels]:
    """The channels of each tensor that holds the outputs of some layer or carrier."""
    tracer, pinned = _Tracer(carriers(graph)), list(graph.outputs)
    for node in graph.nodes:
        carried = tracer.carry(node) if node.inputs and all(map(is_real, node.outputs)) else ()
        if node.op is not ops.ShapeOf:
            pinned += [value for index, value in enumerate(node.inputs) if index not in carried]
        # Weights that a loop or a branch reads too must stay as they are.
        pinned += [v for region in node.regions for inner in region.walk() for v in inner.inputs]
    for value in pinned:
        tracer.pin(value)
    return tracer.result()


def carriers(graph: Graph) -> dict[Node, int]:
    """The nodes whose constants can take a gain for each channel, with the channels' axis."""
    affine = [node for norm in find_norms(graph) for node in norm.affine]
    found = {}
    for node in (*affine, *filter(is_idle_carrier, graph.nodes)):
        given = [value for value in node.inputs[1:] if value]
        constants = [value for value in node.inputs if value and value.const]
        is_affine = node.op not in WHOLE_NORMS or (node.inputs[1] and given == constants)
        if is_affine and is_real(node.output):
            sizes = (enumerate(c.static_shape, node.output.rank - c.rank) for c in constants)
            if len(axes := {axis for each in sizes for axis, size in each if size > 1}) == 1:
                found[node] = axes.pop()
    return found


def is_idle_carrier(node: Node) -> bool:
    """Whether the node multiplies by ones. Only smoothing leaves such a node in a graph."""
    if node.op is not ops.Mul or not node.name.endswith(SMOOTHING):
        return False
    return bool(node.inputs[1].const and (node.inputs[1].array == 1).all())


class _Tracer:
    """Ties together the labels of channels that need the same gain, by union-find."""

    def __init__(self, carriers: Mapping[Node, int]) -> None:
        self._carriers = carriers
        self._found: dict[Value, Channels] = {}
        self._of_weights: dict[Value, tuple[Array, Array]] = {}
        """The labels of the channels that each weight's first user reads and writes."""
        self._parents = [PINNED]

    def result(self) -> dict[Value, Channels]:
        roots = np.array([self._root(label) for label in range(len(self._parents))])
        return {v: Channels(axis, roots[labels]) for v, (axis, labels) in self._found.items()}

    def _root(self, label: int) -> int:
        while (parent := self._parents[label]) != label:
            self._parents[label], label = self._parents[parent], parent
        return label

    def _tie(self, labels: Array, others: Array) -> None:
        for pair in set(zip(labels.tolist(), others.tolist())):
            first, second = sorted(map(self._root, pair))
            self._parents[second] = first

    def pin(self, value: Value) -> None:
        """Keeps the channels of a tensor, or those on both sides of a weight, as they are."""
        found = self._found.get(value)
        for labels in [found.labels] if found else self._of_weights.get(value, ()):
            self._tie(labels, np.full_like(labels, PINNED))

    def carry(self, node: Node) -> Collection[int]:
        """Labels the node's output. Gives the indices of the inputs whose gains it can take."""
        first = self._found.get(node.inputs[0])
        if has_weights(node) and is_real(node.inputs[0]):
            return self._layer(Layer(node), first)
        if node in self._carriers:
            return self._carrier(node, self._carriers[node])
        if node.op in _SUMS or node.op is ops.Concat:
            return self._join(node)
        if node.op is ops.Mul:
            for index, value in enumerate(node.inputs):
                if value in self._found and value.shape == node.output.shape:
                    self._found[node.output] = self._found[value]
                    return [index]
        elif first and (moved := _moved(node, first)):
            self._found[node.output] = moved
            return [0]
        return []

    def _new_labels(self, count: int) -> Array:
        start = len(self._parents)
        self._parents += range(start, start + count)
        return np.arange(start, start + count)

    def _carrier(self, node: Node, axis: int) -> Collection[int]:
        """A gain starts new channels, and a shift follows those of the gain before it."""
        size = next(c.type.size for c in node.inputs if c and c.const and c.type.size != 1)
        if node.op is not ops.Add:
            self._found[node.output] = Channels(axis, self._new_labels(size or 0))
            return []
        for index, value in enumerate(node.inputs):
            found = self._found.get(value)
            if found and found.axis == axis and value.shape == node.output.shape:
                self._found[node.output] = found
                return [index]
        return []

    def _layer(self, layer: Layer, read: Channels | None) -> Collection[int]:
        read = read if read and read.axis == layer.axis else None
        inputs = read.labels if read else np.full(layer.groups * layer.inputs, PINNED)
        if layer.weights not in self._of_weights:
            self._of_weights[layer.weights] = inputs, self._new_labels(layer.outputs)
        first_inputs, outputs = self._of_weights[layer.weights]
        self._found[layer.node.output] = Channels(layer.axis, outputs)
        if len(inputs) != len(first_inputs):  # These users group the same weights differently.
            return []
        if inputs is not first_inputs:
            self._tie(inputs, first_inputs)
        return [0, 1] if read else [1]

    def _join(self, node: Node) -> Collection[int]:
        known = [self._found.get(value) for value in node.inputs]
        places = {(found.axis, v.rank) for found, v in zip(known, node.inputs) if found}
        if len(places) != 1:
            return []
        axis, rank = places.pop()
        if rank != node.output.rank or not isinstance(size := node.output.shape[axis], int):
            return []
        parts = [found.labels if found else np.array(PINNED) for found in known]
        if node.op is ops.Concat and node.attrs["axis"] == axis:
            sizes = [value.static_dim(axis) for value in node.inputs]
            labels = np.concatenate(list(map(np.broadcast_to, parts, sizes)))
        else:
            labels, *others = (np.broadcast_to(part, size) for part in parts)
            for part in others:
                self._tie(labels, part)
        self._found[node.output] = Channels(axis, labels)
        return range(len(known))


def _moved(node: Node, channels: Channels) -> Channels | None:
    """Where the channels of the first input are in the output, if the op commutes with gains."""
    op, attrs, (axis, labels) = node.op, node.attrs, channels
    before, after = node.inputs[0].shape, node.output.shape
    if op in _ELEMENTWISE or (op is ops.Clip and attrs["low"] == 0):
        # A gain lowers a Clip's ceiling. Equalization keeps it above all that the channel reaches.
        return channels if before == after else None
    if op in (ops.MaxPool, ops.AvgPool, ops.Resize):
        return channels if axis == (len(before) - 1 if attrs["channels_last"] else 1) else None
    if op is ops.Pad and not has_fill(node):
        pads = node.inputs[1]
        return channels if pads.const and not pads.array[axis].any() else None
    if op is ops.Transpose:
        return Channels(attrs["perm"].index(axis), labels)
    if op in _REDUCTIONS and axis not in attrs["axes"]:
        dropped = 0 if attrs["keepdims"] else sum(other < axis for other in attrs["axes"])
        return Channels(axis - dropped, labels)
    return _reshaped(labels, before[axis + 1 :], after) if Trait.RESHAPE in op.traits else None


def _reshaped(labels: Array, inner: Any, shape: Any) -> Channels | None:
    """The channels after a reshape, if one axis still tells them. `inner` is the shape of one."""
    if not dims.is_static(inner) or 0 in (*inner, *shape):
        return None
    period = np.repeat(labels, math.prod(inner))
    for axis in reversed(range(len(shape))):
        if not isinstance(shape[axis], int):
            break
        repeats, rest = divmod(math.prod(shape[axis:]), len(period))
        if not rest:
            pattern = np.tile(period, repeats).reshape(shape[axis], -1)
            return Channels(axis, pattern[:, 0]) if (pattern == pattern[:, :1]).all() else None
    return None
