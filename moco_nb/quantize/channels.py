"""Follows each layer's output channels through the graph, to find which can be rescaled.

A channel can be multiplied by any positive gain if all that it passes through commutes with the
gain, and it ends only in weights, which divide the gain out again.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from moco_nb.canonical import ops
from moco_nb.ir import Array, Graph, Node, Value, dims
from moco_nb.quantize.kernels import RESHAPES, WEIGHTED
from moco_nb.quantize.layers import Layer

PINNED = 0
"""The label of every channel that must keep its size."""
_ELEMENTWISE = (ops.Relu, ops.LeakyRelu, ops.PRelu, ops.Abs)
_REDUCTIONS = (ops.ReduceMean, ops.ReduceSum, ops.ReduceMax, ops.ReduceMin)
SUMS = (ops.Add, ops.Sub, ops.Maximum, ops.Minimum)


class Channels(NamedTuple):
    axis: int
    labels: Array
    """Channels with the same label must have the same gain."""


def trace_channels(graph: Graph, integer: Collection[Value]) -> dict[Value, Channels]:
    """`integer` has the first output of each node that may be changed."""
    tracer = _Tracer()
    for node in graph.nodes:
        if node.op is not ops.ShapeOf:
            tracer.visit(node, node.output in integer)
    for value in graph.outputs:
        tracer.pin(value)
    return tracer.result()


class _Tracer:
    def __init__(self) -> None:
        self._found: dict[Value, Channels] = {}
        self._parents = [PINNED]

    def result(self) -> dict[Value, Channels]:
        roots = np.array([self._root(label) for label in range(len(self._parents))])
        return {v: Channels(axis, roots[labels]) for v, (axis, labels) in self._found.items()}

    def _root(self, label: int) -> int:
        parents = self._parents
        while parents[label] != label:
            parents[label] = label = parents[parents[label]]
        return label

    def _tie(self, labels: Array, others: Array) -> None:
        for pair in set(zip(labels.tolist(), others.tolist())):
            first, second = sorted(map(self._root, pair))
            self._parents[second] = first

    def pin(self, value: Value) -> None:
        if found := self._found.get(value):
            self._tie(found.labels, np.full_like(found.labels, PINNED))

    def visit(self, node: Node, may_change: bool) -> None:
        carried = self._carry(node) if may_change else ()
        for index, value in enumerate(node.inputs):
            if index not in carried:
                self.pin(value)

    def _carry(self, node: Node) -> Collection[int]:
        """Labels the node's output. Gives the indices of the inputs whose gains it can take."""
        first = self._found.get(node.inputs[0])
        if node.op in WEIGHTED:
            layer, start = Layer(node), len(self._parents)
            self._parents += range(start, start + layer.outputs)
            self._found[node.output] = Channels(layer.axis, np.arange(start, len(self._parents)))
            return [0] if first and first.axis == layer.axis else []
        if node.op in SUMS or node.op is ops.Concat:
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

    def _join(self, node: Node) -> Collection[int]:
        known = [self._found.get(value) for value in node.inputs]
        axes = {found.axis for found in known if found}
        if len(axes) != 1 or any(
            f and v.rank != node.output.rank for f, v in zip(known, node.inputs)
        ):
            return []
        axis = axes.pop()
        if not isinstance(size := node.output.shape[axis], int):
            return []
        if node.op is ops.Concat and node.attrs["axis"] == axis:
            parts = [
                found.labels if found else np.full(value.static_dim(axis), PINNED)
                for found, value in zip(known, node.inputs)
            ]
            labels = np.concatenate(parts)
        else:
            parts = [np.broadcast_to(f.labels if f else PINNED, size) for f in known]
            labels = parts[0]
            for part in parts[1:]:
                self._tie(labels, part)
        self._found[node.output] = Channels(axis, labels)
        return range(len(known))


def _moved(node: Node, channels: Channels) -> Channels | None:
    """Where the channels of the first input are in the output, if the op commutes with gains."""
    op, attrs, (axis, labels) = node.op, node.attrs, channels
    before, after = node.inputs[0].shape, node.output.shape
    if op in _ELEMENTWISE or (op is ops.Clip and attrs["low"] == 0):
        # A gain lowers a Clip's ceiling. Equalisation keeps it above all that the channel reaches.
        return channels if before == after else None
    if op in (ops.MaxPool, ops.AvgPool, ops.Resize):
        return channels if axis == (len(before) - 1 if attrs["channels_last"] else 1) else None
    if op is ops.Pad:
        pads = node.inputs[1]
        return channels if pads.const and not pads.array[axis].any() else None
    if op is ops.Transpose:
        return Channels(attrs["perm"].index(axis), labels)
    if op in _REDUCTIONS and axis not in attrs["axes"]:
        dropped = 0 if attrs["keepdims"] else sum(other < axis for other in attrs["axes"])
        return Channels(axis - dropped, labels)
    return _reshaped(labels, before[axis + 1 :], after) if op in RESHAPES else None


def _reshaped(labels: Array, inner: Any, shape: Any) -> Channels | None:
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
