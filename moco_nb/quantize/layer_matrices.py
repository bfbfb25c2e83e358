"""Convolutions and dense layers, seen as one kind of thing: a matrix for each group."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from moco_nb.canonical import ops
from moco_nb.canonical.windows import Window, kernel_of
from moco_nb.ir import Array, Node, Value


class Layer:
    """A Conv, TransposedConv or Dense whose weights and bias are constants."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.weights: Value = node.inputs[1]
        self._channels_last: bool = node.attrs.get("channels_last", True)
        self.axis = node.output.rank - 1 if self._channels_last else 1
        """The axis of the channels, in the input and the output."""
        self.groups: int = node.attrs.get("groups", 1)
        self.outputs, *rest = self.weights.static_shape
        self.inputs = rest[-1 if self._channels_last else 0]
        """The number of input channels in each group."""
        self.taps = math.prod(rest) // self.inputs
        strides, padding = node.attrs.get("strides", ()), node.attrs.get("padding")
        self._sees_every_pixel = set(strides) == {1} and padding == ((0, 0),) * len(strides)

    def matrices(self, rounded: Value | None = None) -> Array:
        """The weights, or their integers, as [groups, outputs in a group, its inputs * taps]."""
        weights = (rounded or self.weights).array
        weights = np.moveaxis(weights, -1, 1) if self._channels_last else weights
        return np.reshape(weights, (self.groups, -1, self.inputs * self.taps))

    def weights_from(self, matrices: Array) -> Array:
        """The inverse of `matrices`."""
        by_tap = matrices.reshape(self.outputs, self.inputs, self.taps)
        return (by_tap.mT if self._channels_last else by_tap).reshape(self.weights.static_shape)

    def rows(self, matrices: Array) -> Array:
        """Matrices as [outputs, taps * inputs in a group], the order in which kernels read them."""
        return matrices.reshape(self.outputs, self.inputs, self.taps).mT.reshape(self.outputs, -1)

    def matrices_from(self, rows: Array) -> Array:
        """The inverse of `rows`."""
        by_input = rows.reshape(self.outputs, self.taps, self.inputs).mT
        return by_input.reshape(self.groups, -1, self.inputs * self.taps)

    def bias(self) -> Array:
        """A number for each output channel, which is zero if the layer has no bias."""
        bias = self.node.inputs[2]
        return np.broadcast_to(bias.array if bias else np.float32(0), self.outputs)

    def by_row(self, per_channel: Array) -> Array:
        """A number for each output channel, as [groups, rows, 1]."""
        return per_channel.reshape(self.groups, -1, 1)

    def by_column(self, per_channel: Array) -> Array:
        """A number for each input channel, as [groups, 1, columns]."""
        return np.repeat(per_channel, self.taps).reshape(self.groups, 1, -1)

    def patches(self, x: Array, count: int, rng: np.random.Generator) -> Array:
        """What the kernel sees at up to `count` random places: [places, taps, channels]."""
        x = np.moveaxis(x, self.axis, -1)
        if self.node.op is ops.Dense or (self.taps == 1 and self._sees_every_pixel):
            rows = x.reshape(-1, 1, x.shape[-1])
            return rows[_places(len(rows), count, rng)]
        attrs, sizes = self.node.attrs, x.shape[1:-1]
        kernel = kernel_of(self.weights, self._channels_last)
        window = Window(kernel, attrs["strides"], attrs["dilations"])
        pads: Any = window.padding(sizes, attrs["padding"])
        extent: Any = (len(x), *window.output_sizes(sizes, pads))
        item, *corner = np.unravel_index(_places(math.prod(extent), count, rng)[:, None], extent)
        offsets = np.indices(kernel).reshape(len(kernel), 1, -1)
        index, is_padding = [item], np.False_
        for axis, size in enumerate(sizes):
            start = corner[axis] * window.strides[axis] - pads[axis][0]
            wanted = start + offsets[axis] * window.dilations[axis]
            index.append(np.minimum(np.maximum(wanted, 0), size - 1))
            is_padding = is_padding | (wanted != index[-1])
        patches = x[tuple(index)]
        patches[is_padding] = 0
        return patches


def _places(total: int, count: int, rng: np.random.Generator) -> Array:
    return np.arange(total) if total <= count else rng.integers(total, size=count)
