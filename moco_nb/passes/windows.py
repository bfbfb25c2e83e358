"""Folds padding, cropping and space-to-batch into the windows of convolutions."""

from __future__ import annotations

from moco_nb.canonical import ops
from moco_nb.ir import Node, Value
from moco_nb.passes.matching import RESHAPES
from moco_nb.rewrite import Match, Replacement, RulePass

fold_padding = RulePass("fold_padding", "Makes padding and cropping part of a convolution.")
recognise_dilation = RulePass("recognise_dilation", "Turns space-to-batch back into dilation.")

Pairs = list[tuple[int, int]]


def _spatial(m: Match, window: Node, pairs: Pairs) -> Pairs | None:
    """The amounts to pad or crop on the spatial axes, if the window can take over all of them."""
    batch, *spatial = pairs
    channels = spatial.pop(-1 if window.attrs["channels_last"] else 0)
    if window.attrs["padding"] == "same":
        return m.fail(f"the padding of {window.name!r} depends on a dynamic shape")
    is_spatial = batch == channels == (0, 0)
    return spatial if is_spatial else m.fail("the batch or the channels are padded or cropped")


def absorbed_zeros(m: Match, pad: Node | None) -> Pairs | None:
    """The matched window's padding once it takes over from a Pad with zeros."""
    if not pad:
        return None
    if pad.attrs["mode"] != "constant" or pad.inputs[2]:
        return m.fail(f"Pad {pad.name!r} does not pad with zeros")
    if not pad.inputs[1].const:
        return m.fail(f"the amounts of Pad {pad.name!r} are computed at run time")
    if not (extra := _spatial(m, m.node, list(map(tuple, pad.inputs[1].array.tolist())))):
        return None
    return [(a + c, b + d) for (a, b), (c, d) in zip(m.attrs["padding"], extra)]


@fold_padding.rule(ops.Conv)
def padded_input(m: Match) -> Replacement:
    """A convolution pads its input with zeros itself."""
    pad = m.fusable_producer(0, ops.Pad)
    padding = absorbed_zeros(m, pad)
    return m.redo(pad.inputs[0], padding=tuple(padding)) if pad and padding else None


@fold_padding.rule(ops.Slice)
def cropped_output(m: Match) -> Replacement:
    """A convolution that pads less, or a transposed one that crops more, needs no slice."""
    conv = m.sole_producer(0, ops.Conv, ops.TransposedConv)
    if not conv or set(m.attrs["steps"]) != {1}:
        return None
    pairs = []
    for old, new, begin in zip(conv.output.shape, m.output.shape, m.inputs[1].ints):
        if begin < 0 or new == 0 or not isinstance(after := old - new - begin, int) or after < 0:
            return None
        pairs.append((begin, after))
    if not (crops := _spatial(m, conv, pairs)):
        return None
    rates = conv.attrs["strides"] if conv.op is ops.Conv else (-1,) * len(crops)
    axes = zip(conv.attrs["padding"], crops, rates)
    padding = tuple((a - c * rate, b - d * rate) for (a, b), (c, d), rate in axes)
    if conv.op is ops.Conv and min(map(min, padding)) < 0:
        return m.fail(f"it crops more than {conv.name!r} pads")
    return m.b.redo(conv, padding=padding)


@recognise_dilation.rule(*RESHAPES)
def one_dimensional(m: Match) -> Replacement:
    """TensorFlow writes a 1-D convolution as a 2-D one, which hides what is around it."""
    if m.output.rank != 3 or not (conv := m.sole_producer(0, ops.Conv)) or conv.output.rank != 4:
        return None
    lift, padding = m.sole_producer(conv.inputs[0], *RESHAPES), conv.attrs["padding"]
    if not lift or not m.producer(lift.inputs[0], ops.SpaceToBatch):
        return None
    if not conv.attrs["channels_last"] or padding == "same" or padding[0] != (0, 0):
        return None
    x, weights = lift.inputs[0], conv.inputs[1]
    lifted = [(*shape[:1], 1, *shape[1:]) for shape in (x.shape, m.output.shape)]
    if lifted != [lift.output.shape, conv.output.shape] or weights.shape[1] != 1:
        return None
    geometry = {key: conv.attrs[key][1:] for key in ("strides", "dilations", "padding")}
    return m.b.redo(conv, x, m.b.squeeze(weights, [1]), **geometry)


@recognise_dilation.rule(ops.BatchToSpace)
def convolution_in_blocks(m: Match) -> Value | None:
    """TensorFlow writes a dilated convolution as SpaceToBatch, Conv and BatchToSpace."""
    conv, blocks = m.fusable_producer(0, ops.Conv), m.attrs["blocks"]
    if not conv or not (split := m.producer(conv.inputs[0], ops.SpaceToBatch)):
        return None
    ones, no_padding, attrs = (1,) * len(blocks), ((0, 0),) * len(blocks), conv.attrs
    if split.attrs["blocks"] != blocks or not attrs["channels_last"]:
        return None
    if {attrs["strides"], attrs["dilations"]} != {ones} or attrs["padding"] != no_padding:
        return m.fail(f"{conv.name!r} has strides, dilation or padding of its own")
    return m.b.redo(conv, split.inputs[0], dilations=blocks)
