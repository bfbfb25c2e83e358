"""Ops that rearrange elements."""

from __future__ import annotations

from typing import Any

import numpy as np

from moco_nb.canonical import END, ops
from moco_nb.canonical.reshaping import sizes_in
from moco_nb.ir import Dim, Value, dims
from moco_nb.ir.dtypes import FLOATS
from moco_nb.rewrite import Replacement
from moco_nb.targets.onnx.site import NATIVE_FLOATS, Site, writes

_LONGEST_TABLE = 2**16


@writes(ops.Identity)
def identity(t: Site, x: Value) -> Replacement:
    return x


@writes(ops.ShapeOf)
def shape_of(t: Site, x: Value, *, dtype: str) -> Replacement:
    if dequantize := t.producer(x, "DequantizeLinear"):
        x = dequantize.inputs[0]
    return t.b.cast(t.emit("Shape", "int64", t.output.shape, x), dtype)


def _fixed_target(x: Value, shape: Value) -> list[Dim] | None:
    """The new shape in numbers alone, where 0 keeps a size and -1 stands for the rest."""
    if not shape.const and shape.elements is None:
        return None
    sizes, old = sizes_in(shape), x.type.shape or ()
    target = [
        0 if not isinstance(d, int) and old[i : i + 1] == (d,) else d for i, d in enumerate(sizes)
    ]
    rest = [d for d in target if not isinstance(d, int) or d == -1]
    # An unnamed size, such as a count of detections, may be zero, and then -1 is ambiguous.
    may_be_empty = not all(map(dims.knowledge, sizes))
    if 0 in sizes or len(rest) > 1 or (may_be_empty and rest not in ([], [-1])):
        return None
    return [d if isinstance(d, int) else -1 for d in target]


@writes(ops.Reshape)
def reshape(t: Site, x: Value, shape: Value) -> Replacement:
    if (target := _fixed_target(x, shape)) is not None:
        return t.become("Reshape", x, t.b.const(target, "int64"))
    if t.opset >= 14:
        return t.become("Reshape", x, t.int64(shape), allowzero=1)
    # Here a zero keeps the old size, so an empty tensor first takes the zeros of its new shape.
    b, shape = t.b, t.int64(shape)
    if isinstance(size := x.type.size, int) and size:
        return t.become("Reshape", x, shape)
    is_zero = b.equal(shape, 0)
    flat = t.emit("Reshape", x.dtype, (dims.unknown(),), x, t.int64([-1]))
    row = b.unsqueeze(flat, range(t.output.rank - 1))
    return t.become("Reshape", b.tile(row, b.cast(b.logical_not(is_zero), "int64")), shape)


@writes(ops.Squeeze, ops.Unsqueeze)
def unit_axes(t: Site, x: Value, *, axes: tuple[int, ...]) -> Replacement:
    return t.become(t.op.name, x, t.int64(axes))


@writes(ops.BroadcastTo, ops.Tile)
def repeat(t: Site, x: Value, sizes: Value) -> Replacement:
    if t.output.is_static and not t.output.type.size:  # onnxruntime drops an Expand from 1 to 0
        return t.b.const(np.empty(t.output.static_shape), x.dtype)
    return t.become("Tile" if t.op is ops.Tile else "Expand", x, t.int64(sizes))


@writes(ops.Transpose)
def transpose(t: Site, x: Value, *, perm: tuple[int, ...]) -> Replacement:
    if inner := t.producer(x, "Transpose"):
        return t.b.transpose(inner.inputs[0], [inner.attrs["perm"][axis] for axis in perm])
    stored = t.producer(x, "DequantizeLinear") or t.producer(x, "Cast")
    if stored and stored.inputs[0].const:
        attrs = {key: perm.index(n) if key == "axis" else n for key, n in stored.attrs.items()}
        weights = t.transpose(stored.inputs[0], perm)
        return t.match.become(stored.op, weights, *stored.inputs[1:], **attrs)
    return t.become("Transpose", x, perm=perm)


@writes(ops.Split)
def split(t: Site, x: Value, *, axis: int, sizes: tuple[int, ...]) -> Replacement:
    return t.become("Split", x, t.int64(sizes), axis=axis)


def _constant_bounds(size: Dim, start: int, stop: int, step: int) -> tuple[int, int, int] | None:
    """Bounds that mean in ONNX what these mean in Python. None if they take everything."""
    if isinstance(size, int):
        taken = range(size)[start:stop:step]
        if taken == range(size):
            return None
        return (taken.start, taken.stop if taken.stop >= 0 else -END, step) if taken else (0, 0, 1)
    if step == 1 and start == 0 and stop >= END:
        return None
    return start, stop if step > 0 else min(stop, END - 1), step


@writes(ops.Slice)
def slice_(t: Site, x: Value, begin: Value, end: Value, *, steps: tuple[int, ...]) -> Replacement:
    """Backwards, ONNX moves a start before the first element onto it, and onnxruntime takes the
    largest integer as an end to mean the smallest."""
    if begin.const and end.const:
        sizes = x.type.shape or [dims.unknown()] * len(steps)
        given = list(zip(sizes, begin.ints, end.ints, steps))
        if all(isinstance(n, int) or step > 0 or start >= -1 for n, start, _, step in given):
            cuts = {axis: cut for axis, row in enumerate(given) if (cut := _constant_bounds(*row))}
            if not cuts:
                return x
            starts, stops, strides = zip(*cuts.values())
            operands = [starts, stops, list(cuts), *[strides] * (set(strides) != {1})]
            return t.become("Slice", x, *map(t.int64, operands))
    b, begin, end = t.b, t.int64(begin), t.int64(end)
    if min(steps) < 0:
        is_before = b.less(begin + b.shape(x, "int64"), 0)
        is_empty = b.logical_and(is_before, np.less(steps, 0))
        end = b.where(is_empty, 0, b.minimum(end, END - 1))
    operands = [list(range(len(steps))), steps] if set(steps) != {1} else []
    return t.become("Slice", x, begin, end, *map(t.int64, operands))


@writes(ops.Pad)
def pad(t: Site, x: Value, pads: Value, fill: Value | None, *, mode: Any) -> Replacement:
    b = t.b
    if pads.const and not pads.array.any():
        return x
    if mode == "symmetric" and pads.const and pads.array.max() == 1:
        mode = "edge"
    if mode in ("symmetric", "reflect") and pads.const:
        padded = [(i, x.shape[i], pair) for i, pair in enumerate(pads.array) if pair.any()]
        fixed = [(i, size, pair) for i, size, pair in padded if isinstance(size, int)]
        wraps = any(pair.max() >= size for _, size, pair in fixed)
        is_short = all(size > 0 and size + pair.sum() <= _LONGEST_TABLE for _, size, pair in fixed)
        if len(fixed) == len(padded) and is_short and (wraps or mode == "symmetric"):
            for axis, size, pair in fixed:
                x = b.gather(x, np.pad(np.arange(size), pair, mode), axis)
            return x
    if mode == "symmetric":
        return None
    amounts = t.int64(b.reshape(b.transpose(pads, (1, 0)), [-1]))
    return t.become("Pad", x, amounts, *filter(None, [fill]), mode=mode)


@writes(ops.Range)
def range_(t: Site, start: Value, stop: Value, step: Value) -> Replacement:
    if start.dtype not in FLOATS:
        return t.become("Range", start, stop, step)
    # onnxruntime would count in float64 and add up the steps, so length and values could differ.
    b = t.b
    count = b.cast(b.ceil((stop - start) / step), "int64")
    return start + b.cast(b.range(0, count), start.dtype) * step


@writes(ops.DepthToSpace, ops.SpaceToDepth)
def blocks(t: Site, x: Value, *, block: int, channels_last: bool) -> Replacement:
    is_native = x.dtype in NATIVE_FLOATS and not channels_last
    return t.become(t.op.name, x, blocksize=block) if is_native else None
