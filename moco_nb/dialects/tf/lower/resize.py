"""Ops that resample images. Positions are computed in float32, as TensorFlow's kernels do."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from moco_nb.canonical import Builder, Size
from moco_nb.canonical.functions import polynomial
from moco_nb.canonical.lowerings.operands import counting
from moco_nb.canonical.resize import Coordinates
from moco_nb.dialects.tf.dialect import tf
from moco_nb.dialects.tf.lower.fake_quant import round_half_away
from moco_nb.errors import Unsupported
from moco_nb.ir import Value

_CUBIC_TABLE_STEPS = 1024


def _real(b: Builder, x: Size) -> Value:
    return b.cast(x, "float32")


def _inside(b: Builder, positions: Value, size: Size) -> Value:
    """The nearest valid indices."""
    return b.cast(b.minimum(b.maximum(positions, 0), _real(b, size - 1)), "int32")


def _is_inside(b: Builder, positions: Value, size: Size) -> Value:
    last = _real(b, size - 1)
    return b.logical_and(b.greater_equal(positions, 0), b.less_equal(positions, last))


def _filtered(b: Builder, x: Value, axis: int, positions: Value, weights: Value) -> Value:
    """Output i is the sum over k of x[positions[i, k]] * weights[i, k]."""
    taps = b.gather(x, _inside(b, positions, b.dim(x, axis)), axis)
    return b.reduce_sum(taps * b.unsqueeze(weights, range(2, 5 - axis)), [axis + 1])


def _column(b: Builder, count: Size) -> Value:
    return b.unsqueeze(counting(b, count, "float32"), [1])


def _step(b: Builder, old: Size, new: Size, align_corners: bool) -> Value:
    corners = b.cast(b.greater(b.minimum(old, new), 1), "int32") if align_corners else 0
    return _real(b, old - corners) / _real(b, new - corners)


def _normalised(b: Builder, weights: Value) -> Value:
    total = b.reduce_sum(weights, [1], True)
    return b.where(b.less(b.abs(total), 1e-35), 0, weights / total)


@tf.op("ResizeBilinear", "ResizeNearestNeighbor")
def resize(
    b: Builder,
    x: Value,
    size: Value,
    *,
    op_name: str,
    align_corners: bool,
    half_pixel_centers: bool = False,
) -> Value:
    coordinates: Coordinates = (
        "align_corners" if align_corners else "half_pixel" if half_pixel_centers else "asymmetric"
    )
    if op_name == "ResizeBilinear":
        return b.resize(_real(b, x), size, "linear", coordinates)
    return b.resize(x, size, "nearest", coordinates)


def _cubic(b: Builder, distance: Value, inner: list[float], outer: list[float]) -> Value:
    tail = b.where(b.less(distance, 2), polynomial(b, distance, outer), 0)
    return b.where(b.less(distance, 1), polynomial(b, distance, inner), tail)


def _keys(b: Builder, distance: Value, a: float = -0.5) -> Value:
    return _cubic(b, distance, [a + 2, -a - 3, 0, 1], [a, -5 * a, 8 * a, -4 * a])


def _mitchell(b: Builder, distance: Value) -> Value:
    return _cubic(b, distance, [7 / 6, -2, 0, 8 / 9], [-7 / 18, 2, -10 / 3, 16 / 9])


def _lanczos(b: Builder, distance: Value, radius: int) -> Value:
    angle = distance * math.pi
    y = b.sin(angle) * b.sin(angle / radius) * radius / b.square(angle)
    return b.where(b.greater(distance, radius), 0, b.where(b.greater(distance, 1e-3), y, 1))


_KERNELS: dict[str, tuple[float, Callable[[Builder, Value], Value]]] = {
    "box": (1, lambda b, d: (b.sign(0.5 - d) + 1) * 0.5),
    "triangle": (1, lambda b, d: b.relu(1 - d)),
    "gaussian": (1.5, lambda b, d: b.where(b.less(d, 1.5), b.exp(b.square(d) * -2), 0)),
    "keyscubic": (2, _keys),
    "mitchellcubic": (2, _mitchell),
    **{f"lanczos{radius}": (radius, partial(_lanczos, radius=radius)) for radius in (1, 3, 5)},
}
"""Each filter's radius, and its weight at a distance."""


@tf.op("ResizeBicubic")
def resize_bicubic(
    b: Builder, x: Value, size: Value, *, align_corners: bool, half_pixel_centers: bool = False
) -> Value:
    """TensorFlow looks the weights up in a table, so the fraction is rounded as it is there."""
    x, shift, offsets = _real(b, x), half_pixel_centers / 2, [-1, 0, 1, 2]
    for axis, new in enumerate(b.elements(size), 1):
        old = b.dim(x, axis)
        at = (_column(b, new) + shift) * _step(b, old, new, align_corners) - shift
        below = b.floor(at)
        fraction = b.round((at - below) * _CUBIC_TABLE_STEPS) / _CUBIC_TABLE_STEPS
        positions = b.add(below, offsets)
        weights = _keys(b, b.abs(b.sub(fraction, offsets)), -0.5 if half_pixel_centers else -0.75)
        if half_pixel_centers:
            weights = _normalised(b, b.where(_is_inside(b, positions, old), weights, 0))
        x = _filtered(b, x, axis, positions, weights)
    return x


def _span(b: Builder, first: Value, width: Value) -> Value:
    """Enough whole positions, from each of `first`, to cover this width."""
    return first + counting(b, b.size(b.cast(b.ceil(width), "int32") + 1), "float32")


@tf.op("ResizeArea")
def resize_area(b: Builder, x: Value, size: Value, *, align_corners: bool) -> Value:
    x = _real(b, x)
    for axis, new in enumerate(b.elements(size), 1):
        step = _step(b, b.dim(x, axis), new, align_corners)
        start, stop = ((_column(b, new) + i) * step for i in (0, 1))
        positions = _span(b, b.floor(start), step)
        overlap = b.relu(b.minimum(positions + 1, stop) - b.maximum(positions, start))
        x = _filtered(b, x, axis, positions, overlap / step)
    return x


@tf.op("ScaleAndTranslate")
def scale_and_translate(
    b: Builder,
    x: Value,
    size: Value,
    scales: Value,
    shifts: Value,
    *,
    kernel_type: str,
    antialias: bool,
) -> Value:
    x, (radius, kernel) = _real(b, x), _KERNELS[kernel_type.lower()]
    for axis, new in enumerate(b.elements(size), 1):
        old, step = b.dim(x, axis), 1 / b.index(scales, axis - 1)
        at = (_column(b, new) + 0.5) * step - step * b.index(shifts, axis - 1)
        stretch = b.maximum(step, 1) if antialias else b.const(1.0)
        reach = stretch * radius
        positions = _span(b, b.ceil(at - reach - 0.5), reach * 2)
        weights = kernel(b, b.abs((positions + 0.5 - at) * (1 / stretch)))
        counts = b.logical_and(_is_inside(b, positions, old), _is_inside(b, at, old + 1))
        x = _filtered(b, x, axis, positions, _normalised(b, b.where(counts, weights, 0)))
    return x


def _sampled(
    b: Builder,
    x: Value,
    images: Value,
    rows: Value,
    columns: Value,
    linear: bool,
    fill: Value | None,
) -> Value:
    """`x[images, rows, columns]` at real positions. Outside is `fill`, or else the nearest edge."""
    _, height, width, channels = b.dims(x)
    pixels, offsets = b.reshape(x, [-1, channels]), b.along(images, 0, 3) * height

    def read(rows: Value, columns: Value) -> Value:
        starts = (offsets + _inside(b, rows, height)) * width
        found = b.gather(pixels, starts + _inside(b, columns, width))
        return _within(b, x, rows, columns, found, fill) if fill else found

    def between(at: Value, read: Callable[[Value], Value]) -> Value:
        below = b.floor(at)
        low, share = read(below), b.unsqueeze(b.cast(at - below, x.dtype), [3])
        return low + (read(below + 1) - low) * share

    if linear:
        return between(rows, lambda row: between(columns, partial(read, row)))
    return read(round_half_away(b, rows), round_half_away(b, columns))


def _within(b: Builder, x: Value, rows: Value, columns: Value, y: Value, fill: Value) -> Value:
    is_inside = b.logical_and(_is_inside(b, rows, b.dim(x, 1)), _is_inside(b, columns, b.dim(x, 2)))
    return b.where(b.unsqueeze(is_inside, [3]), y, fill)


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
        start, stop, last = corners[i], corners[i + 2], _real(b, b.dim(x, i + 1) - 1)
        step = (stop - start) * last / _real(b, b.maximum(new - 1, 1))
        spaced = start * last + counting(b, new, "float32") * step
        centre = (start + stop) * 0.5 * last
        grid.append(b.unsqueeze(b.where(b.greater(new, 1), spaced, centre), [2 - i]))
    rows, columns = grid
    y = _sampled(b, _real(b, x), images, rows, columns, method == "bilinear", None)
    return _within(b, x, rows, columns, y, b.const(extrapolation_value))


def _folded(b: Builder, at: Value, size: Size, mode: str) -> Value:
    """A position outside the image, brought inside as a fill mode says."""
    if mode == "CONSTANT":
        return at
    length, last = _real(b, size), _real(b, size - 1)
    if mode == "WRAP":
        # TensorFlow counts the turns by the last index, but moves by the length.
        turns = b.floor(b.abs(at) / b.maximum(last, 1))
        turns = b.where(b.less(at, 0), -1 - turns, b.where(b.greater(at, last), turns, 0))
        at = at - turns * length
    elif mode == "REFLECT":
        period = length * 2
        at = b.floor_mod(b.where(b.less(at, 0), -1 - at, at), period)
        at = b.where(b.less(at, length), at, period - at - 1)
    return b.minimum(b.maximum(at, 0), last)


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
    down, across = _column(b, height), counting(b, width, "float32")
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
    pixels = _real(b, x) if linear else x
    outside = b.cast(b.cast(fill or 0, x.dtype), pixels.dtype)
    y = _sampled(b, pixels, counting(b, b.dim(x, 0)), rows, columns, linear, outside)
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
        old = _real(b, b.dim(x, i + 1))
        at = at * old if normalized else at
        if centered and normalized:
            at = at / 2 + old / 2 - _real(b, new) / 2
        elif centered:
            at = at + old / 2
        first = _real(b, b.cast(at, "int32"))
        grid.append(b.unsqueeze(first + counting(b, new, "float32"), [2 - i]))
    return _sampled(b, x, counting(b, b.dim(x, 0)), grid[0], grid[1], False, b.const(0.0))
