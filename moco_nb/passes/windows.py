"""Folds padding, cropping and space-to-batch into the windows of convolutions."""

from __future__ import annotations

from moco_nb.canonical import ops
from moco_nb.ir import Node, Value
from moco_nb.passes.matching import RESHAPES
from moco_nb.rewrite import Match, Replacement, RulePass

fold_padding = RulePass("fold_padding", "Makes padding and cropping part of a convolution.")
recognise_dilation = RulePass("recognise_dilation", "Turns space-to-batch back into dilation.")

Pairs = list[tuple[int, int]]


def _spatial(node: Node, pairs: Pairs) -> Pairs | None:
    """The pairs for the spatial axes, if the batch and the channels have none."""
    batch, *spatial = pairs
    channels = spatial.pop(-1 if node.attrs["channels_last"] else 0)
    return spatial if batch == channels == (0, 0) and node.attrs["padding"] != "same" else None


def absorbed_zeros(m: Match, pad: Node | None) -> Pairs | None:
    """The matched window's padding once it takes over from a Pad with zeros."""
    if not pad or pad.attrs["mode"] != "constant" or pad.inputs[2]:
        return None
    if not (extra := _spatial(m.node, list(map(tuple, pad.inputs[1].array.tolist())))):
        return None
    return [(a + c, b + d) for (a, b), (c, d) in zip(m.attrs["padding"], extra)]


@fold_padding.rule(ops.Conv)
def padded_input(m: Match) -> Replacement:
    pad = m.sole_producer(0, ops.Pad)
    padding = absorbed_zeros(m, pad)
    return m.redo(pad.inputs[0], padding=tuple(padding)) if pad and padding else None


@fold_padding.rule(ops.Slice)
def cropped_output(m: Match) -> Replacement:
    conv = m.sole_producer(0, ops.Conv, ops.TransposedConv)
    if not conv or set(m.attrs["steps"]) != {1}:
        return None
    pairs = []
    for old, new, begin in zip(conv.output.shape, m.output.shape, m.inputs[1].ints):
        if begin < 0 or new == 0 or not isinstance(after := old - new - begin, int) or after < 0:
            return None
        pairs.append((begin, after))
    if not (crops := _spatial(conv, pairs)):
        return None
    rates = conv.attrs["strides"] if conv.op is ops.Conv else (-1,) * len(crops)
    axes = zip(conv.attrs["padding"], crops, rates)
    padding = tuple((a - c * rate, b - d * rate) for (a, b), (c, d), rate in axes)
    if conv.op is ops.Conv and min(map(min, padding)) < 0:
        return None
    return m.b.redo(conv, padding=padding)


@recognise_dilation.rule(*RESHAPES)
def one_dimensional(m: Match) -> Replacement:
    """TensorFlow writes a 1-D convolution as a 2-D one, which hides what is around it."""
    if m.output.rank != 3 or not (conv := m.sole_producer(0, ops.Conv)) or conv.output.rank != 4:
        return None
    lift = m.sole_producer(conv.inputs[0], *RESHAPES)
    if (
        not lift
        or not m.producer(lift.inputs[0], ops.SpaceToBatch)
        or conv.attrs["padding"] == "same"
    ):
        return None
    x, weights = lift.inputs[0], conv.inputs[1]
    shapes = lift.output.shape, conv.output.shape, weights.shape
    if not conv.attrs["channels_last"] or {shape[1] for shape in shapes} != {1}:
        return None
    if [(n, w, c) for n, _, w, c in shapes[:2]] != [x.shape, m.output.shape]:
        return None
    if conv.attrs["padding"][0] != (0, 0):
        return None
    geometry = {key: conv.attrs[key][1:] for key in ("strides", "dilations", "padding")}
    return m.b.redo(conv, x, m.b.squeeze(weights, [1]), **geometry)


@recognise_dilation.rule(ops.BatchToSpace)
def convolution_in_blocks(m: Match) -> Value | None:
    conv, blocks = m.sole_producer(0, ops.Conv), m.attrs["blocks"]
    if not conv or not (split := m.producer(conv.inputs[0], ops.SpaceToBatch)):
        return None
    ones, attrs = (1,) * len(blocks), conv.attrs
    if split.attrs["blocks"] != blocks or not attrs["channels_last"]:
        return None
    if (attrs["strides"], attrs["dilations"], attrs["padding"]) != (
        ones,
        ones,
        ((0, 0),) * len(ones),
    ):
        return None
    return m.b.redo(conv, split.inputs[0], dilations=blocks)
