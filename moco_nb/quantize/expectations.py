"""What the first layers' channels are likely to hold, going by their weights alone.

A folded batch norm can give a channel a bias of many times its spread. Means and variances are
passed from layer to layer, as in Nagel et al. (2019), but from the input, as the norms are gone.
The estimates worsen with depth, so they stop after a few small layers.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from moco_nb.canonical import Trait, interpreter, ops
from moco_nb.ir import Array, Graph, Node, Value
from moco_nb.quantize.operators import Layer, has_fill, has_weights, is_real
from moco_nb.quantize.scales import median

_MOST_LAYERS, _MOST_WEIGHTS = 12, 2**19
_INPUT_DEVIATIONS = np.array([[0.25], [1.0]], np.float32)
"""The inputs' scale is unknown. A faint input gives the safer means, and a loud one the safer
sizes, since either guess then does less if it is wrong."""
_LARGEST_USUAL_OFFSET = 8
"""In standard deviations. If most channels lie further from zero, the input is not as supposed."""
_POINTS = np.linspace(-3, 3, 13, dtype=np.float32)[:, None, None]
_SHARES = np.exp(-(_POINTS**2) / 2) / np.exp(-(_POINTS**2) / 2).sum()


class Expected(NamedTuple):
    """The values of a tensor's channels at some quantiles, if the inputs are normal about zero."""

    axis: int | None
    """That of the channels, or None if all elements are alike."""
    points: Array
    """As [quantiles, the two inputs, channels]."""

    @property
    def mean(self) -> Array:
        """The mean of each channel."""
        return np.asarray(self.moments()[0][0])

    @property
    def sizes(self) -> Array:
        """The magnitude that each channel stays within."""
        return np.asarray(np.abs(self.points[:, 1]).max(axis=0))

    @property
    def is_plausible(self) -> bool:
        """Whether the biases set the means rather than the input, and the input still matters."""
        (mean, _), (_, variance) = self.moments()
        if not np.square(mean).sum() > variance.sum():
            return False
        is_live = self.sizes > 0
        return median(mean[is_live] ** 2) < _LARGEST_USUAL_OFFSET**2 * median(variance[is_live])

    def moments(self) -> tuple[Array, Array]:
        """The means and the variances, with a row for each of the two inputs."""
        mean = (self.points * _SHARES).sum(axis=0)
        return mean, (np.square(self.points - mean) * _SHARES).sum(axis=0)


def expectations(graph: Graph) -> dict[Value, Expected]:
    """An estimate for each tensor from the inputs up to where none can be made. It may be empty."""
    inputs = (x for x in graph.inputs if is_real(x) and x.name not in graph.state)
    found = dict.fromkeys(inputs, Expected(None, _POINTS * _INPUT_DEVIATIONS))
    layers, weights, is_trusted = 0, 0, False
    for node in graph.nodes:
        if found.keys().isdisjoint(node.inputs) or not is_real(node.output):
            continue
        if node.op in (ops.Conv, ops.Dense) and has_weights(node):
            layers, weights = layers + 1, weights + (node.inputs[1].type.size or 0)
            if layers > _MOST_LAYERS or weights > _MOST_WEIGHTS:
                break
            x = found[node.inputs[0]]
            if (
                layers > 1
                and x.axis is not None
                and not (is_trusted := is_trusted or x.is_plausible)
            ):
                break
        with np.errstate(all="ignore"):
            result = _result(node, found)
        if result and np.isfinite(result.points).all():
            found[node.output] = result
    return found if is_trusted else {}


def carried_axis(node: Node, axis: int) -> int | None:
    """Where the channels on this axis of the first input end up, if the node only pools or moves.

    Such a node commutes with a positive gain on each channel.
    """
    before, after = node.inputs[0], node.output
    if node.op in (ops.MaxPool, ops.AvgPool, ops.Resize):
        return axis if axis == (before.rank - 1 if node.attrs["channels_last"] else 1) else None
    if node.op is ops.Pad and node.inputs[1].const and not has_fill(node):
        return None if node.inputs[1].array[axis].any() else axis
    if node.op is ops.Transpose:
        return int(node.attrs["perm"].index(axis))
    if Trait.RESHAPE in node.op.traits and axis == before.rank - 1:
        return after.rank - 1 if after.shape[-1:] == before.shape[-1:] else None
    return None


def sole_axis(constant: Value, rank: int) -> int | None:
    """The one axis of a tensor of this rank along which a broadcast constant varies."""
    axes = [rank - constant.rank + i for i, size in enumerate(constant.shape) if size != 1]
    return axes[0] if len(axes) == 1 else None


def _result(node: Node, found: Mapping[Value, Expected]) -> Expected | None:
    if Trait.ELEMENTWISE in node.op.traits:
        return _elementwise(node, found)
    if not (first := found.get(node.inputs[0])):
        return None
    if node.op in (ops.Conv, ops.Dense) and has_weights(node):
        return _through_layer(Layer(node), first)
    if first.axis is None:
        return first if Trait.MOVES in node.op.traits or node.op is ops.Pad else None
    if node.op is ops.Concat:
        parts = [found[x] for x in node.inputs if x in found]
        if [part.axis for part in parts] != [node.attrs["axis"]] * len(node.inputs):
            return None
        return Expected(first.axis, np.concatenate([part.points for part in parts], axis=2))
    axis = carried_axis(node, first.axis)
    return None if axis is None else Expected(axis, first.points)


def _elementwise(node: Node, found: Mapping[Value, Expected]) -> Expected | None:
    """Operands are taken to rise together, which is right for x * sigmoid(x)."""
    axes, arrays, rank = set[int | None](), [], node.output.rank
    for x in node.inputs:
        if x in found and x.rank == rank:
            axes.add(found[x].axis)
            arrays.append(found[x].points)
        elif is_real(x) and x.const and (x.const.size == 1 or sole_axis(x, rank) is not None):
            axes.add(sole_axis(x, rank))
            arrays.append(x.array.ravel())
        else:
            return None
    axis, *others = axes - {None} or {None}
    return None if others else Expected(axis, interpreter.run_node(node, arrays)[0])


def _through_layer(layer: Layer, x: Expected) -> Expected | None:
    """The inputs' means add up, and so do their variances."""
    if x.axis not in (None, layer.axis):
        return None
    taps = layer.matrices().reshape(layer.groups, -1, layer.inputs, layer.taps)

    def product(matrices: Array, vectors: Array) -> Array:
        columns = np.broadcast_to(vectors, (2, layer.groups * layer.inputs))
        return np.asarray((matrices @ columns.T.reshape(layer.groups, -1, 2)).reshape(-1, 2).T)

    mean, variance = map(product, (taps.sum(axis=3), np.square(taps).sum(axis=3)), x.moments())
    return Expected(layer.axis, mean + layer.bias() + _POINTS * np.sqrt(variance))
