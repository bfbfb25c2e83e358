"""Ops that read an image at positions computed at run time.

The positions are computed in float32 and in the order of TensorFlow's kernels, since rounding
decides on which side of the image's edge one falls.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from moco_nb.canonical import Builder, Size
from moco_nb.canonical.lowerings.elementwise import clamp, round_half_away
from moco_nb.canonical.lowerings.operands import arange
from moco_nb.canonical.lowerings.resize import clamped, is_inside
from moco_nb.dialects.tf.dialect import tf
from moco_nb.dialects.tf.lower.operands import as_float
from moco_nb.errors import Unsupported
from moco_nb.ir import Value


def _sampled(
    b: Builder, x: Value, images: Value, grid: Sequence[Value], linear: bool, fill: Value | None
) -> Value:
    """Reads `x[images, *grid]` at real positions. Outside is `fill`, or else the nearest edge.

    It interpolates by differences, so that a flat region keeps its exact value when it is cast back
    to integers.
    """
    rows, columns = grid
    _, height, width, channels = b.dims(x)
    pixels, offsets = b.reshape(x, [-1, channels]), b.along(images, 0, 3) * height

    def read(rows: Value, columns: Value) -> Value:
        row, column = (
            b.cast(clamped(b, *at), "int32") for at in ((rows, height), (columns, width))
        )
        found = b.gather(pixels, (offsets + row) * width + column)
        return _within(b, x, (rows, columns), found, fill) if fill else found

    def between(at: Value, read: Callable[[Value], Value]) -> Value:
        below = b.floor(at)
        low, share = read(below), b.unsqueeze(b.cast(at - below, x.dtype), [3])
        return low + (read(below + 1) - low) * share

    if linear:
        return between(rows, lambda row: between(columns, partial(read, row)))
    return read(round_half_away(b, rows), round_half_away(b, columns))


def _within(b: Builder, x: Value, grid: Sequence[Value], y: Value, fill: Value) -> Value:
    """Replaces the samples `y` whose positions are outside the images `x` by `fill`."""
    is_kept = b.logical_and(*(is_inside(b, at, size) for at, size in zip(grid, b.dims(x)[1:])))
    return b.where(b.unsqueeze(is_kept, [3]), y, fill)


@tf.op("CropAndResize")
def crop_and_resize(
    b: Builder,
    x: Value,
    boxes: Value,
    images: Value,
    size: Value,
    *,
    method: str,
    extrapolation_value: float,
) -> Value:
    corners, grid = b.split(boxes, 1, 4), []
    for i, new in enumerate(b.elements(size)):
        start, stop, last = corners[i], corners[i + 2], as_float(b, b.dim(x, i + 1) - 1)
        step = (stop - start) * last / as_float(b, b.maximum(new - 1, 1))
        spaced = start * last + arange(b, new, "float32") * step
        centre = (start + stop) * 0.5 * last
        grid.append(b.unsqueeze(b.where(b.greater(new, 1), spaced, centre), [2 - i]))
    y = _sampled(b, as_float(b, x), images, grid, method == "bilinear", None)
    return _within(b, x, grid, y, b.const(extrapolation_value))


def _folded(b: Builder, at: Value, size: Size, mode: str) -> Value:
    """A position outside the image, brought inside as a fill mode says."""
    if mode == "CONSTANT":
        return at
    length, last = as_float(b, size), as_float(b, size - 1)
    if mode == "WRAP":
        # TensorFlow counts the turns by the last index, but moves by the length.
        turns = b.floor(abs(at) / b.maximum(last, 1))
        turns = b.where(b.less(at, 0), -1 - turns, b.where(b.greater(at, last), turns, 0))
        at = at - turns * length
    elif mode == "REFLECT":
        period = length * 2
        at = b.floor_mod(b.where(b.less(at, 0), -1 - at, at), period)
        at = b.where(b.less(at, length), at, period - at - 1)
    return clamp(b, at, 0, last)


@tf.op("ImageProjectiveTransformV2", "ImageProjectiveTransformV3")
def projective_transform(
    b: Builder,
    x: Value,
    transforms: Value,
    size: Value,
    fill: Value | None = None,
    *,
    interpolation: str,
    fill_mode: str = "CONSTANT",
) -> Value:
    height, width = b.elements(size)
    down, across = b.unsqueeze(arange(b, height, "float32"), [1]), arange(b, width, "float32")
    terms = b.split(b.unsqueeze(transforms, [2]), 1, 8)
    columns, rows, depth = (
        terms[i] * across + terms[i + 1] * down + (*terms, 1)[i + 2] for i in (0, 3, 6)
    )
    is_flat = b.equal(depth, 0)
    rows, columns = (
        b.where(is_flat, -1, _folded(b, at / depth, b.dim(x, axis), fill_mode))
        for axis, at in ((1, rows), (2, columns))
    )
    linear = interpolation == "BILINEAR"
    pixels = as_float(b, x) if linear else x
    outside = b.cast(b.cast(fill or 0, x.dtype), pixels.dtype)
    y = _sampled(b, pixels, arange(b, b.dim(x, 0)), (rows, columns), linear, outside)
    return b.cast(y, x.dtype)


@tf.op("ExtractGlimpseV2")
def extract_glimpse(
    b: Builder,
    x: Value,
    size: Value,
    offsets: Value,
    *,
    centered: bool,
    normalized: bool,
    uniform_noise: bool,
    noise: str,
) -> Value:
    if noise != "zero" or uniform_noise:
        raise Unsupported("it fills the outside with random noise")
    grid = []
    for i, (at, new) in enumerate(zip(b.split(offsets, 1, 2), b.elements(size))):
        old = as_float(b, b.dim(x, i + 1))
        at = at * old if normalized else at
        if centered and normalized:
            at = at / 2 + old / 2 - as_float(b, new) / 2
        elif centered:
            at = at + old / 2
        first = as_float(b, b.cast(at, "int32"))
        grid.append(b.unsqueeze(first + arange(b, new, "float32"), [2 - i]))
    return _sampled(b, x, arange(b, b.dim(x, 0)), grid, False, b.const(0.0))
