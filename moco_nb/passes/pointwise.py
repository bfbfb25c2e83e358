"""Moves 1 x 1 convolutions to where they have the least to compute."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from moco_nb.canonical import ops
from moco_nb.canonical.windows import Window, kernel_of, split_shape
from moco_nb.ir import Graph, Node, Value
from moco_nb.passes.layer_fusion import channel_axis
from moco_nb.passes.matching import ELEMENTWISE, is_float
from moco_nb.rewrite import Match, Replacement, RulePass

_DEEPEST = 6


def move_pointwise(pads_explicitly: bool) -> RulePass:
    """The pass for a target. `pads_explicitly` says that its convolutions take any padding."""
    description = "Moves 1 x 1 convolutions to where there are fewer pixels or channels."
    rules = RulePass("move_pointwise", description)
    rules.rule(ops.AvgPool)(after_shrinking_average)
    rules.rule(ops.Conv)(before_smoothing_average)
    rules.rule(ops.Conv)(after_skipping_pixels)
    rules.rule(ops.Add)(sum_of_projections)

    @rules.rule(ops.Conv)
    def skip_unread_pixels(m: Match) -> Replacement:
        """Where only strided 1 x 1 convolutions read a tensor, the layers before can stride."""
        x, strides = m.inputs[0], m.attrs["strides"]
        readers = math.prod(strides) > 1 and m.cached(_pointwise_readers, m.graph)[x, strides]
        if not readers or readers != m.graph.use_counts[x]:
            return None
        subsampled = _subsampled(m, m.producer(x), pads_explicitly)
        return subsampled and m.redo(subsampled, strides=(1,) * len(strides))

    return rules


def _is_pointwise(node: Node | None, strides: Sequence[int] | None = None) -> bool:
    """Whether it is a float 1 x 1 convolution with these strides, and no groups or padding."""
    if node is None or node.op is not ops.Conv or not is_float(node.output):
        return False
    ones = (1,) * len(node.attrs["strides"])
    geometry = kernel_of(node.inputs[1], node.attrs["channels_last"]), node.attrs["strides"]
    is_plain = node.attrs["groups"] == 1 and node.attrs["padding"] == ((0, 0),) * len(ones)
    return is_plain and geometry == (ones, strides or ones)


def after_shrinking_average(m: Match) -> Replacement:
    """Averaging over space commutes with mixing channels."""
    conv = m.sole_producer(0)
    if not conv or not _is_pointwise(conv) or math.prod(m.attrs["strides"]) == 1:
        return None
    return m.b.redo(conv, m.redo(conv.inputs[0]))


def before_smoothing_average(m: Match) -> Replacement:
    """A convolution that at least halves the channels goes first, so there is less to average."""
    pool = m.sole_producer(0, ops.AvgPool)
    if not pool or not _is_pointwise(m.node) or math.prod(pool.attrs["strides"]) != 1:
        return None
    (x,), axis = pool.inputs, channel_axis(m.node)
    if x.shape != pool.output.shape or 2 * m.output.static_dim(axis) > x.static_dim(axis):
        return None
    return m.b.redo(pool, m.redo(x))


def after_skipping_pixels(m: Match) -> Replacement:
    """A pool over single pixels only strides, which the convolution can do itself."""
    pool = m.sole_producer(0, ops.MaxPool, ops.AvgPool)
    if not pool or not _is_pointwise(m.node) or max(pool.attrs["kernel"]) > 1:
        return None
    is_plain = pool.attrs["padding"] == m.attrs["padding"]
    return m.redo(pool.inputs[0], strides=pool.attrs["strides"]) if is_plain else None


def _pointwise_readers(graph: Graph) -> Counter[tuple[Value, tuple[int, ...]]]:
    """How many 1 x 1 convolutions read each tensor at each stride."""
    convs = [node for node in graph.nodes if _is_pointwise(node, node.attrs.get("strides"))]
    return Counter((conv.inputs[0], conv.attrs["strides"]) for conv in convs)


def _subsampled(m: Match, node: Node | None, pads_explicitly: bool, depth: int = 0) -> Value | None:
    """The pixels of a node's output that the matched strides keep, if that saves a convolution."""
    strides, channels_last = m.attrs["strides"], m.attrs["channels_last"]

    def earlier(value: Value) -> Value | None:
        is_private = m.graph.use_counts[value] == 1 and depth < _DEEPEST
        return _subsampled(m, m.producer(value), pads_explicitly, depth + 1) if is_private else None

    if node is None or not all(is_float(value) for value in node.inputs if value):
        return None
    if node.op is ops.Conv and math.prod(node.attrs["strides"]) == 1:
        if _is_pointwise(node) and (x := earlier(node.inputs[0])):
            return m.b.redo(node, x)
        return _strided(m, node, pads_explicitly)
    images = [v for v in node.inputs if v and (not v.const or v.const.size > 1)]
    if node.op not in ELEMENTWISE or any(v.const or v.shape != node.output.shape for v in images):
        return None
    subsampled = {value: earlier(value) for value in images}
    if not any(subsampled.values()):
        return None
    ones, picking = (1,) * len(strides), {"strides": strides, "channels_last": channels_last}
    parts = {v: made or m.b.max_pool(v, ones, **picking) for v, made in subsampled.items()}
    return m.b.redo(node, *[parts.get(value, value) for value in node.inputs])


def _strided(m: Match, conv: Node, pads_explicitly: bool) -> Value | None:
    """The convolution with the matched strides, unless its padding would then need an op."""
    channels_last, strides = conv.attrs["channels_last"], m.attrs["strides"]
    window = Window(kernel_of(conv.inputs[1], channels_last), strides, conv.attrs["dilations"])
    same = window.same_pads(split_shape(conv.inputs[0].shape, channels_last)[1])
    if max(window.dilations) > 1 or (not pads_explicitly and conv.attrs["padding"] != same):
        return None
    return m.b.redo(conv, strides=strides)


def sum_of_projections(m: Match) -> Replacement:
    """One convolution of both inputs, where joining them moves less data than the sum does."""
    first, second = m.sole_producer(0), m.sole_producer(1)
    if not first or not second or not _is_pointwise(first) or not _is_pointwise(second):
        return None
    (x, y), weights, biases = zip(first.inputs, second.inputs)
    axis = channel_axis(first)
    is_constant = all(value and value.const for value in (*weights, *biases))
    if first.output.shape != second.output.shape or not is_constant:
        return None
    if x.static_dim(axis) + y.static_dim(axis) > m.output.static_dim(axis):
        return None
    joined = m.b.concat(weights, axis)
    if not all(m.may_replace(part, joined) for part in weights):
        return None
    return m.b.redo(first, m.b.concat([x, y], axis), joined, m.b.add(*biases))
