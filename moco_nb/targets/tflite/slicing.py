"""Cutting a tensor down, and padding it out."""

from __future__ import annotations

from functools import partial

import numpy as np

from moco_nb.canonical import END, ops
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.ir import Dim, Value
from moco_nb.rewrite import Match, Replacement
from moco_nb.targets.tflite.kernels import (
    MOVABLE,
    holds_sizes,
    int32,
    ints,
    kernel,
    on_middle_axis,
)

_HIGHEST_RANK = 5
_NOTHING = 0, 0, 2
"""An empty slice that XNNPACK leaves alone: it would take an end of 0 for the whole axis."""


@kernel(ops.Slice, dtypes=MOVABLE | {"bool", "int16", "string"})
def slice_(m: Match) -> Replacement:
    x: Value = m.inputs[0]
    b, steps = m.b, [max(-END, min(step, END)) for step in m.attrs["steps"]]
    begin, end = (_bounds(m, value) for value in m.inputs[1:])
    if not steps:
        return x
    if len(steps) > _HIGHEST_RANK:
        for axis, (first, last, step) in enumerate(zip(b.elements(begin), b.elements(end), steps)):
            if (first, last, step) != (0, END, 1):
                cut = partial(b.slice_axis, axis=1, begin=first, end=last, step=step)
                x = on_middle_axis(b, x, axis, cut)
        return x
    if not (begin.const and end.const):
        return m.become(tfl["STRIDED_SLICE"], x, begin, end, ints(b, steps))
    axes = list(map(_normal_bounds, x.shape, begin.ints, end.ints, steps))
    starts, stops, steps = map(list, zip(*axes))
    is_plain = all(
        step == 1 and (isinstance(size, int) or (start, stop) == (0, END))
        for size, (start, stop, step) in zip(x.shape, axes)
    )
    if is_plain:
        sizes = [-1 if stop == END else stop - start for start, stop, _ in axes]
        return m.become(tfl["SLICE"], x, ints(b, starts), ints(b, sizes))
    to_end = [stop == (END if step > 0 else -END) for _, stop, step in axes]
    stops = [0 if is_masked else stop for stop, is_masked in zip(stops, to_end)]
    bounds = (ints(b, numbers) for numbers in (starts, stops, steps))
    mask = sum(is_masked << axis for axis, is_masked in enumerate(to_end))
    return m.become(tfl["STRIDED_SLICE"], x, *bounds, end_mask=mask)


def _bounds(m: Match, bounds: Value) -> Value:
    """As int32. A bound past either end means that end, so it is clipped and must not wrap."""
    if bounds.dtype == "int32" or holds_sizes(bounds):
        return int32(m, bounds)
    return m.b.cast(m.b.clip(bounds, -END, END), "int32")


def _normal_bounds(size: Dim, start: int, stop: int, step: int) -> tuple[int, int, int]:
    if not isinstance(size, int):
        return _NOTHING if stop == 0 and step > 0 else (start, max(stop, -END), step)
    start, stop, step = slice(start, stop, step).indices(size)
    if not (length := len(range(start, stop, step))):
        return _NOTHING
    return (start, start + 1, 1) if length == 1 else (start, stop if stop >= 0 else -END, step)


@kernel(ops.Pad, dtypes=MOVABLE, data=slice(0, None, 2))
def pad(m: Match) -> Replacement:
    x: Value = m.inputs[0]
    b, (pads, fill), mode = m.b, m.inputs[1:], m.attrs["mode"]
    if not x.rank:
        return x
    if x.rank > _HIGHEST_RANK:
        amounts = b.elements(pads)
        for axis, pair in enumerate(zip(amounts[::2], amounts[1::2])):
            if pair != (0, 0):
                grow = partial(b.pad, pads=[(0, 0), pair, (0, 0)], fill=fill, mode=mode)
                x = on_middle_axis(b, x, axis, grow)
        return x
    if mode != "constant":
        if pads.const and x.is_static and mirrors_twice(x, pads, mode):
            for axis, (size, pair) in enumerate(zip(x.static_shape, pads.array)):
                if pair.any():
                    x = b.gather(x, np.pad(np.arange(size, dtype=np.int32), pair, mode), axis)
            return x
        return m.become(tfl["MIRROR_PAD"], x, int32(m, pads), mode=mode.upper())
    if not fill and x.type.quantization:  # PAD would fill with the zero point
        fill = Value.constant(np.zeros((), x.dtype), quantization=x.type.quantization)
    if fill:
        return m.become(tfl["PADV2"], x, int32(m, pads), fill)
    return m.become(tfl["PAD"], x, int32(m, pads))


def mirrors_twice(x: Value, pads: Value, mode: str) -> bool:
    room = np.maximum(np.subtract(x.static_shape, mode == "reflect"), 0)
    return mode != "constant" and bool((pads.array.max(1, initial=0) > room).any())
