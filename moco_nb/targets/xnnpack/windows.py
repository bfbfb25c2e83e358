"""Faster forms of convolutions, pools and pads that have few channels or large windows."""

from __future__ import annotations

from moco_nb.canonical import Builder, ops
from moco_nb.canonical.registry import Ints
from moco_nb.canonical.windows import Padding
from moco_nb.ir import Value
from moco_nb.rewrite import Match, Replacement
from moco_nb.targets.fitting import window_of
from moco_nb.targets.legalizer import Rules, TargetMatch
from moco_nb.targets.xnnpack.costs import LARGE

before_quantization, while_legalizing = Rules(), Rules()
_NARROW_PIXEL = 64
_BYTES_AT_ONCE = 8
"""The 8-bit kernels multiply this many channels at a time, and pad fewer with zeros."""
_FEWEST_WEIGHTS = 1024
_MOST_COPIES, _LARGE_POOL = 8, 7


def _is_large_image(x: Value) -> bool:
    """XNNPACK takes a reshape only with a constant shape, so at most the batch may be dynamic."""
    if x.type.dtype != "float32" or len(x.type.shape or ()) != 4:
        return False
    is_fixed = all(isinstance(size, int) for size in x.shape[1:])
    return is_fixed and x.static_dim(1) * x.static_dim(2) * x.static_dim(3) >= LARGE


@before_quantization.optional(ops.Conv)
def fold_stride_into_channels(m: TargetMatch, b: Builder, x: Value, weights: Value) -> Replacement:
    """The pixels of one stride become channels, which fills an 8-bit kernel's lanes."""
    window, padding = window_of(m), m.attrs["padding"]
    if m.options.scheme.weights != "int8" or not _is_large_image(x) or not weights.const:
        return None
    (outputs, rows, taps, depth), step = weights.static_shape, window.strides[1]
    is_plain = m.attrs["groups"] == 1 == window.dilations[1] and not m.is_shared(weights)
    if not is_plain or depth >= _BYTES_AT_ONCE or weights.const.size < _FEWEST_WEIGHTS:
        return None
    blocks = -(-taps // step)
    if blocks * -(-step * depth // _BYTES_AT_ONCE) * 3 > taps * 2:
        return None
    (top, bottom), (left, _) = padding
    width = (m.output.static_dim(2) + blocks - 1) * step
    if (right := width - left - x.static_dim(2)) < 0:
        x = b.slice_axis(x, 2, 0, right)
    if top or bottom or left or right > 0:
        x = b.pad(x, [(0, 0), (top, bottom), (left, max(right, 0)), (0, 0)])
    wide = b.pad(weights, [(0, 0), (0, 0), (0, blocks * step - taps), (0, 0)])
    folded = b.reshape(wide, [outputs, rows, blocks, step * depth])
    folded.name = weights.name
    x = b.reshape(x, [-1, x.static_dim(1), width // step, step * depth])
    return m.redo(x, folded, strides=(window.strides[0], 1), padding=((0, 0), (0, 0)))


@before_quantization.optional(ops.Conv)
def repeat_for_multiplier(m: Match, b: Builder, x: Value, weights: Value) -> Replacement:
    """XNNPACK's depthwise kernels give one channel for each, so the input is repeated instead."""
    groups, bias = m.attrs["groups"], m.inputs[2]
    if groups == 1 or not _is_large_image(x) or not weights.const or weights.shape[-1] != 1:
        return None
    copies = weights.static_dim(0) // groups
    if not 1 < copies <= min(_MOST_COPIES, groups // 2) or m.is_shared(weights):
        return None

    def by_copy(value: Value) -> Value:
        moved = b.transpose(b.reshape(value, [groups, copies, -1]), (1, 0, 2))
        return b.reshape(moved, value.static_shape)

    y = m.redo(
        b.concat([x] * copies, 3), by_copy(weights), bias and by_copy(bias), groups=groups * copies
    )
    interleaved = b.transpose(b.reshape(y, [-1, copies, groups]), (0, 2, 1))
    return b.reshape(interleaved, [-1, *map(m.output.static_dim, (1, 2, 3))])


@before_quantization.optional(ops.MaxPool)
def separate_large_pool(m: Match, x: Value, *, kernel: Ints, strides: Ints) -> Replacement:
    """The largest in a window is the largest of those in its rows."""
    padding: Padding = m.attrs["padding"]
    if x.rank != 4 or min(kernel) < _LARGE_POOL or max(strides) > 1 or padding == "same":
        return None
    if not _is_large_image(x):
        return None
    across = m.redo(x, kernel=(1, kernel[1]), padding=((0, 0), padding[1]))
    return m.redo(across, kernel=(kernel[0], 1), padding=(padding[0], (0, 0)))


@while_legalizing.optional(ops.Pad)
def pad_whole_rows(m: Match, b: Builder, x: Value, pads: Value, fill: Value | None) -> Replacement:
    """PAD copies each pixel by itself, so narrow pixels are padded as one row of numbers."""
    if m.attrs["mode"] != "constant" or fill or not pads.const or not _is_large_image(x):
        return None
    batch, rows, columns, channels = pads.array.tolist()
    height, width, depth = map(x.static_dim, (1, 2, 3))
    if depth > _NARROW_PIXEL or any(batch + channels) or not any(columns):
        return None
    flat = b.reshape(x, [-1, height, width * depth])
    padded = b.pad(flat, [batch, rows, (columns[0] * depth, columns[1] * depth)])
    return b.reshape(padded, [-1, height + sum(rows), width + sum(columns), depth])
