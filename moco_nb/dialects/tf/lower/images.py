"""Ops on images: sampling at computed positions, colour spaces, and bounding boxes.

Positions are computed in float32 and in the order of TensorFlow's kernels, since rounding decides
on which side of the image's edge one falls.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from moco_nb.canonical import Builder, Size, require
from moco_nb.canonical.lowerings.control import repeat
from moco_nb.canonical.lowerings.elementwise import clamp, is_between, round_half_away
from moco_nb.canonical.lowerings.operands import Values, arange, cut_or_padded, widened
from moco_nb.canonical.lowerings.resize import clamped, is_inside
from moco_nb.canonical.lowerings.suppression import select_greedily, soft_suppression
from moco_nb.dialects.tf.dialect import tf
from moco_nb.dialects.tf.lower.operands import as_float
from moco_nb.errors import Unsupported
from moco_nb.ir import Value


def _sampled(
    b: Builder, x: Value, images: Value, grid: Values, linear: bool, fill: Value | None
) -> Value:
    """Reads `x[images, *grid]` at real positions. Outside is `fill`, or else the nearest edge.

    It interpolates by differences, so that a flat region keeps its exact value when it is cast back
    to integers.
    """
    rows, columns = grid
    _, height, width, channels = b.dims(x)
    pixels, offsets = b.reshape(x, [-1, channels]), b.along(images, 0, 3) * height

    def read(rows: Value, columns: Value) -> Value:
        row = b.cast(clamped(b, rows, height), "int32")
        column = b.cast(clamped(b, columns, width), "int32")
        found = b.gather(pixels, (offsets + row) * width + column)
        return _within(b, x, (rows, columns), found, fill) if fill else found

    def between(at: Value, read: Callable[[Value], Value]) -> Value:
        below = b.floor(at)
        low, share = read(below), b.unsqueeze(b.cast(at - below, x.dtype), [3])
        return low + (read(below + 1) - low) * share

    if linear:
        return between(rows, lambda row: between(columns, partial(read, row)))
    return read(round_half_away(b, rows), round_half_away(b, columns))


def _within(b: Builder, x: Value, grid: Values, y: Value, fill: Value) -> Value:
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
def projective_transform(b: Builder, *inputs: Value, interpolation: str, fill_mode: str) -> Value:
    x, transforms, size, *fill = inputs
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
    outside = b.cast(b.cast(fill[0] if fill else 0, x.dtype), pixels.dtype)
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


def _hue_chroma_value(b: Builder, rgb: Value) -> tuple[Value, Value, Value]:
    """Gives the hue, in sixths of a turn, then the chroma and the value."""
    red, green, blue = b.split(rgb, -1, 3)
    value = b.reduce_max(rgb, [-1], True)
    chroma = value - b.reduce_min(rgb, [-1], True)
    divisor = b.where(b.greater(chroma, 0), chroma, 1)
    near_red, near_green, near_blue = (
        (after - before) / divisor + centre
        for centre, after, before in ((0, green, blue), (2, blue, red), (4, red, green))
    )
    hue = b.where(b.equal(green, value), near_green, near_blue)
    hue = b.where(b.equal(red, value), near_red, hue)
    return b.where(b.less(hue, 0), hue + 6, hue), chroma, value


def _rgb(b: Builder, hue: Value, chroma: Value, value: Value) -> Value:
    distances = abs(hue - [3, 2, 4])
    lack = b.clip(distances * [-1, 1, 1] + np.array([2, -1, -1]), 0, 1)
    return value - lack * chroma


def _saturation(b: Builder, chroma: Value, value: Value) -> Value:
    return b.where(b.greater(value, 0), chroma / value, 0)


@tf.op("RGBToHSV")
def rgb_to_hsv(b: Builder, rgb: Value) -> Value:
    hue, chroma, value = _hue_chroma_value(b, rgb)
    return b.concat([hue / 6, _saturation(b, chroma, value), value], -1)


@tf.op("HSVToRGB")
def hsv_to_rgb(b: Builder, hsv: Value) -> Value:
    hue, saturation, value = b.split(hsv, -1, 3)
    return _rgb(b, hue * 6, saturation * value, value)


@tf.op("AdjustHue")
def adjust_hue(b: Builder, rgb: Value, delta: Value) -> Value:
    hue, chroma, value = _hue_chroma_value(b, widened(b, rgb))
    hue = b.floor_mod(hue + delta * 6, 6)
    return b.cast(_rgb(b, hue, chroma, value), rgb.dtype)


@tf.op("AdjustSaturation")
def adjust_saturation(b: Builder, rgb: Value, factor: Value) -> Value:
    hue, chroma, value = _hue_chroma_value(b, widened(b, rgb))
    saturation = b.clip(_saturation(b, chroma, value) * factor, 0, 1)
    return b.cast(_rgb(b, hue, saturation * value, value), rgb.dtype)


def _contrasted(b: Builder, x: Value, factor: Value) -> Value:
    x = b.cast(x, "float32")
    mean = b.reduce_mean(x, [-3, -2], True)
    return (x - mean) * factor + mean


tf.op("AdjustContrastv2")(lambda b, x, factor: b.cast(_contrasted(b, x, factor), x.dtype))


@tf.op("AdjustContrast")
def adjust_contrast_v1(b: Builder, x: Value, factor: Value, low: Value, high: Value) -> Value:
    return b.maximum(b.minimum(_contrasted(b, x, factor), high), low)


_BOX_COLOURS = [
    (1, 1, 0, 1), (0, 0, 1, 1), (1, 0, 0, 1), (0, 1, 0, 1), (0.5, 0, 0.5, 1),
    (0.5, 0.5, 0, 1), (0.5, 0, 0, 1), (0, 0, 0.5, 1), (0, 1, 1, 1), (1, 0, 1, 1),
]  # fmt: skip


def _numbers(limits: Values) -> Values:
    """Checks that no limit is text, which a cast would parse."""
    require(all(x.dtype != "string" for x in limits), "its limits must be numbers, not strings")
    return limits


@tf.op("NonMaxSuppression", *[f"NonMaxSuppressionV{version}" for version in (2, 3, 4, 5)])
def non_max_suppression(
    b: Builder, *inputs: Value, iou_threshold: float = 0.5, pad_to_max_output_size: bool = False
) -> Values:
    """Later versions have more inputs. A positive sigma asks for soft suppression."""
    boxes, scores, most, *limits = _numbers(inputs)
    iou, least, sigma = (*limits, None, None, None)[:3]
    least = least or b.const(-math.inf)

    def hard(b: Builder) -> list[Value]:
        reals = b.cast(boxes, "float32"), b.cast(scores, "float32")
        chosen = b.non_max_suppression(*reals, most, iou or iou_threshold, least)
        return [chosen, b.gather(scores, chosen)] if sigma else [chosen]

    def soft(b: Builder) -> list[Value]:
        assert sigma
        return soft_suppression(b, boxes, scores, most, least, sigma)

    found = b.cond(b.greater(sigma, 0), soft, hard) if sigma else hard(b)
    padded = [cut_or_padded(b, x, b.size(most)) for x in found] if pad_to_max_output_size else found
    return [*padded, b.const(b.dim(found[0], 0))]


@tf.op("NonMaxSuppressionWithOverlaps")
def suppression_with_overlaps(b: Builder, overlaps: Value, scores: Value, *limits: Value) -> Value:
    most, threshold, least = _numbers(limits)

    def suppress(b: Builder, index: Value, score: Value, is_rival: Value) -> Value:
        is_close = b.logical_and(is_rival, b.greater(b.gather(overlaps, index), threshold))
        return b.where(b.reduce_any(is_close), -math.inf, score)

    return select_greedily(b, scores, most, least, suppress)[0]


@tf.op("CombinedNonMaxSuppression")
def combined_non_max_suppression(
    b: Builder, boxes: Value, scores: Value, *limits: Value, pad_per_class: bool, clip_boxes: bool
) -> list[Value]:
    """Suppresses within each image and class, then keeps each image's best."""
    most_per_class, most, iou, least = _numbers(limits)
    batch, count, classes = b.dims(scores)
    each, shapes = b.size(b.minimum(most_per_class, count)), b.dim(boxes, 2)
    total = b.size(b.minimum(most, most_per_class * classes) if pad_per_class else most)
    by_class = b.reshape(b.transpose(scores, (0, 2, 1)), [batch * classes, count])
    corners = b.reshape(b.transpose(boxes, (0, 2, 1, 3)), [batch * shapes, count, 4])

    def suppress(b: Builder, i: Value, rows: Value) -> list[Value]:
        own_boxes = b.gather(corners, b.floor_div(i, b.floor_div(classes, shapes)))
        own_scores = b.gather(by_class, i)
        chosen = b.non_max_suppression(own_boxes, own_scores, each, iou, least)
        label = b.cast(b.floor_mod(i, classes), "float32")
        tags = b.broadcast_to(b.stack([label, b.const(1.0)], 0), [count, 2])
        table = b.concat([own_boxes, b.unsqueeze(own_scores, [1]), tags], 1)
        found = b.unsqueeze(cut_or_padded(b, b.gather(table, chosen), each, 0), [0])
        return [b.update_slice(rows, found, [i, 0, 0])]

    # A row is a box, its score, its class and a one; an unused row is all zeros.
    (rows,) = repeat(b, b.dim(by_class, 0), suppress, [b.fill([b.dim(by_class, 0), each, 7], 0.0)])
    rows = b.reshape(rows, [batch, classes * each, 7])
    keys = b.where(b.greater(b.index(rows, 6, 2), 0), b.index(rows, 4, 2), -math.inf)
    best = b.top_k(keys, b.minimum(total, b.dim(rows, 1)))[1]
    rows = cut_or_padded(b, b.gather(rows, best, 1, 1), total, 1)
    found, *columns = b.split(rows, 2, [4, 1, 1, 1])
    best_scores, labels, ones = (b.squeeze(column, [2]) for column in columns)
    found = b.clip(found, 0, 1) if clip_boxes else found
    return [found, best_scores, labels, b.cast(b.reduce_sum(ones, [1]), "int32")]


@tf.op("DrawBoundingBoxes", "DrawBoundingBoxesV2")
def draw_boxes(b: Builder, x: Value, boxes: Value, colours: Value | None = None) -> Value:
    """The boxes take the colours in turn, and a later box covers an earlier one."""
    _, height, width, depth = b.dims(x)
    if colours is None or colours.static_dim(0) == 0:
        colours = b.const([[1.0]] if depth == 1 else _BOX_COLOURS, "float32")
    is_within, is_on_edge = [], []
    for axis, size in enumerate((height, width)):
        ends = b.cast(boxes * b.cast(size - 1, "float32"), "int32")
        low, high = (b.unsqueeze(b.index(ends, i, 2), [1, 2]) for i in (axis, axis + 2))
        at = b.along(arange(b, size), axis + 1, 4)
        is_within.append(is_between(b, at, low, high))
        is_on_edge.append(b.logical_or(b.equal(low, at), b.equal(at, high)))
    is_drawn = b.logical_and(b.logical_and(*is_within), b.logical_or(*is_on_edge))
    last = b.reduce_max(b.where(is_drawn, arange(b, b.dim(boxes, 1)), -1), [3])
    palette = b.cast(b.slice_axis(colours, 1, 0, depth), x.dtype)
    painted = b.gather(palette, b.floor_mod(last, b.dim(colours, 0)))
    return b.where(b.unsqueeze(b.less(last, 0), [3]), x, painted)
