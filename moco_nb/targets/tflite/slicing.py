"""Cutting a tensor down, and padding it out."""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import END, ops
from moco_nb.ir import Dim, Value
from moco_nb.rewrite import Match, Replacement
from moco_nb.targets.legalizer import Rules, TargetMatch
from moco_nb.targets.tflite.operands import holds_sizes, int32, ints

rules = Rules()


def _constant_bounds(m: TargetMatch) -> list[tuple[int, int, int]] | None:
    """The start, stop and step of each axis, within int32 and counted from the front."""
    x, begin, end = m.inputs
    if not (begin.const and end.const):
        return None
    nothing = 0, 0, 2 if m.profile.wants("strided_empty_slice") else 1

    def normal(size: Dim, *bounds: int) -> tuple[int, int, int]:
        start, stop, step = map(_within_int32, bounds)
        if not isinstance(size, int):
            return nothing if stop == 0 and step > 0 else (start, stop, step)
        taken = range(size)[start:stop:step]
        if len(taken) < 2:
            return (taken.start, taken.start + 1, 1) if taken else nothing
        return taken.start, taken.stop if taken.stop >= 0 else -END, step

    return list(map(normal, x.shape, begin.ints, end.ints, m.attrs["steps"]))


def _within_int32(number: int) -> int:
    return max(-END, min(number, END))


def _computed_bounds(m: Match, bounds: Value) -> Value:
    """The bounds as int32. One past either end means that end, so it is clipped, not wrapped."""
    if bounds.dtype == "int32" or holds_sizes(bounds):
        return int32(m, bounds)
    return m.b.cast(m.b.clip(bounds, -END, END), "int32")


@rules.kernel({ops.Slice: "SLICE"})
def slice_(m: TargetMatch) -> Replacement:
    """SLICE takes constant sizes and no steps. Of a dynamic size, it can only take all."""
    x: Value = m.inputs[0]
    if not m.attrs["steps"]:
        return x
    if not (axes := _constant_bounds(m)) or not all(
        step == 1 and (isinstance(size, int) or (start, stop) == (0, END))
        for size, (start, stop, step) in zip(x.shape, axes)
    ):
        return None
    sizes = [-1 if stop == END else stop - start for start, stop, _ in axes]
    return m.write("SLICE", x, ints(m.b, [start for start, _, _ in axes]), ints(m.b, sizes))


@rules.kernel({ops.Slice: "STRIDED_SLICE"})
def strided_slice(m: TargetMatch) -> Replacement:
    """A mask says which axes run to their end."""
    b, x = m.b, m.inputs[0]
    if (axes := _constant_bounds(m)) is None:
        begin, end = (_computed_bounds(m, value) for value in m.inputs[1:])
        steps = ints(b, list(map(_within_int32, m.attrs["steps"])))
        return m.write("STRIDED_SLICE", x, begin, end, steps)
    to_end = [stop == (END if step > 0 else -END) for _, stop, step in axes]
    axes = [(start, 0 if ends else stop, step) for (start, stop, step), ends in zip(axes, to_end)]
    bounds = (ints(b, column) for column in zip(*axes))
    mask = sum(ends << axis for axis, ends in enumerate(to_end))
    return m.write("STRIDED_SLICE", x, *bounds, end_mask=mask) if axes else x


@rules.rule(ops.Slice)
def gather_computed_slice(m: Match) -> Replacement:
    """Where no kernel takes computed bounds, each such axis is a gather over a range."""
    b, (x, begin, end) = m.b, m.inputs
    if begin.const and end.const:
        return None
    starts, ends = (b.elements(_computed_bounds(m, value)) for value in (begin, end))
    for axis, (start, stop, step) in enumerate(zip(starts, ends, m.attrs["steps"])):
        if isinstance(start, Value) or isinstance(stop, Value):
            size, shift = b.dim(x, axis), -(step < 0)
            bounds = (b.wrap_indices(b.const(bound), size) for bound in (start, stop))
            first, last = (b.minimum(b.maximum(n, shift), size + shift) for n in bounds)
            x = b.gather(x, b.range(first, last, step), axis)
        elif (start, stop, step) != (0, END, 1):
            x = b.slice_axis(x, axis, start, stop, step)
    return [x]


def mirrors_twice(x: Value, pads: Value, mode: str) -> bool:
    """Whether a padding is longer than the static axis that it mirrors."""
    room = np.maximum(np.subtract(x.static_shape, mode == "reflect"), 0)
    return mode != "constant" and bool((pads.array.max(1, initial=0) > room).any())


@rules.rule(ops.Pad)
def gather_long_mirror(m: Match) -> Replacement:
    """MIRROR_PAD reflects only once, so a longer padding is gathered by a table of indices."""
    (x, pads, _), mode = m.inputs, m.attrs["mode"]
    if mode == "constant" or not (pads.const and x.is_static and mirrors_twice(x, pads, mode)):
        return None
    for axis, (size, pair) in enumerate(zip(x.static_shape, pads.array)):
        if pair.any():
            x = m.b.gather(x, np.pad(np.arange(size, dtype=np.int32), pair, mode), axis)
    return [x]


def _pad_operator(m: Match) -> str:
    """PAD fills a quantised tensor with its zero point, where Canonical fills it with 0."""
    x, _, fill = m.inputs
    if m.attrs["mode"] != "constant":
        return "MIRROR_PAD"
    return "PADV2" if fill or x.type.quantization else "PAD"


@rules.kernel({ops.Pad: _pad_operator})
def pad(m: TargetMatch) -> Replacement:
    """A scalar has no axis to pad."""
    x, pads, fill = m.inputs
    if not x.rank:
        return [x]
    if m.operator == "MIRROR_PAD":
        return m.write("MIRROR_PAD", x, int32(m, pads), mode=m.attrs["mode"].upper())
    if m.operator == "PAD":
        return m.write("PAD", x, int32(m, pads))
    fill = fill or Value.constant(np.zeros((), x.dtype), quantization=x.type.quantization)
    return m.write("PADV2", x, int32(m, pads), fill)


@rules.rule(ops.Pad)
def gather_computed_mirror(m: Match) -> Replacement:
    """The decomposition's slices are empty where an amount is zero, and kernels fail on that."""
    b, (x, pads, _), mode = m.b, m.inputs, m.attrs["mode"]
    if mode == "constant" or pads.const:
        return None
    amounts, repeats_edge = b.elements(pads), int(mode == "symmetric")
    for axis, (before, after) in enumerate(zip(amounts[::2], amounts[1::2])):
        size = b.dim(x, axis)
        at = b.range(-before, size + after)
        at = b.maximum(at, -repeats_edge - at)
        x = b.gather(x, b.minimum(at, size * 2 + (repeats_edge - 2) - at), axis)
    return [x]
