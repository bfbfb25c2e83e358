"""Ops that resize images. Positions are computed in float32, as TensorFlow's kernels do."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from moco_nb.canonical import Builder, Size, require
from moco_nb.canonical.functions import polynomial
from moco_nb.canonical.lowerings.operands import arange
from moco_nb.canonical.lowerings.resize import (
    cubic_weights,
    is_inside,
    normalized,
    resample,
    resize_image,
)
from moco_nb.dialects.tf.dialect import tf
from moco_nb.dialects.tf.lower.operands import as_float
from moco_nb.ir import Value, forwards

_CUBIC_TABLE_STEPS = 1024


def _column(b: Builder, count: Size) -> Value:
    return b.unsqueeze(arange(b, count, "float32"), [1])


def _step(b: Builder, old: Size, new: Size, align_corners: bool) -> Value:
    """The distance in the input between two neighbouring outputs."""
    corners = b.cast(b.greater(b.minimum(old, new), 1), "int32") if align_corners else 0
    return as_float(b, old - corners) / as_float(b, new - corners)


@tf.op("ResizeBilinear", "ResizeNearestNeighbor")
@forwards(resize_image)
def resize(b: Builder, x: Value, size: Value, *, op_name: str, **flags: Any) -> Value:
    x = as_float(b, x) if op_name == "ResizeBilinear" else x
    return resize_image(b, x, size, op_name=op_name, **flags)


def _mitchell(b: Builder, distance: Value) -> Value:
    """The cubic filter of Mitchell and Netravali (1988), with B = C = 1/3."""
    tail = b.where(b.less(distance, 2), polynomial(b, distance, [-7 / 18, 2, -10 / 3, 16 / 9]), 0)
    return b.where(b.less(distance, 1), polynomial(b, distance, [7 / 6, -2, 0, 8 / 9]), tail)


def _lanczos(b: Builder, distance: Value, radius: int) -> Value:
    angle = distance * math.pi
    y = b.sin(angle) * b.sin(angle / radius) * radius / b.square(angle)
    return b.where(b.greater(distance, radius), 0, b.where(b.greater(distance, 1e-3), y, 1))


_KERNELS: dict[str, tuple[float, Callable[[Builder, Value], Value]]] = {
    "box": (1, lambda b, d: (b.sign(0.5 - d) + 1) * 0.5),
    "triangle": (1, lambda b, d: b.relu(1 - d)),
    "gaussian": (1.5, lambda b, d: b.where(b.less(d, 1.5), b.exp(b.square(d) * -2), 0)),
    "keyscubic": (2, cubic_weights),
    "mitchellcubic": (2, _mitchell),
    **{f"lanczos{radius}": (radius, partial(_lanczos, radius=radius)) for radius in (1, 3, 5)},
}
"""Each filter's radius, and its weight at a distance."""


@tf.op("ResizeBicubic")
def resize_bicubic(
    b: Builder, x: Value, size: Value, *, align_corners: bool, half_pixel_centers: bool = False
) -> Value:
    """TensorFlow looks the weights up in a table, so the fraction is rounded as it is there."""
    x, shift, offsets = as_float(b, x), half_pixel_centers / 2, [-1, 0, 1, 2]
    for axis, new in enumerate(b.elements(size), 1):
        at = (_column(b, new) + shift) * _step(b, b.dim(x, axis), new, align_corners) - shift
        below = b.floor(at)
        fraction = b.round((at - below) * _CUBIC_TABLE_STEPS) / _CUBIC_TABLE_STEPS
        weights = cubic_weights(b, abs(fraction - offsets), -0.5 if half_pixel_centers else -0.75)
        if half_pixel_centers:
            weights = normalized(b, weights, is_inside(b, below + offsets, b.dim(x, axis)))
        x = resample(b, x, axis, below + offsets, weights)
    return x


def _span(b: Builder, first: Value, width: Value) -> Value:
    """Enough whole positions, from each of `first`, to cover this width."""
    return first + arange(b, b.size(b.cast(b.ceil(width), "int32") + 1), "float32")


@tf.op("ResizeArea")
def resize_area(b: Builder, x: Value, size: Value, *, align_corners: bool) -> Value:
    x = as_float(b, x)
    for axis, new in enumerate(b.elements(size), 1):
        step = _step(b, b.dim(x, axis), new, align_corners)
        start, stop = ((_column(b, new) + i) * step for i in (0, 1))
        positions = _span(b, b.floor(start), step)
        overlap = b.relu(b.minimum(positions + 1, stop) - b.maximum(positions, start))
        x = resample(b, x, axis, positions, overlap / step)
    return x


@tf.op("ScaleAndTranslate")
def scale_and_translate(
    b: Builder, x: Value, size: Value, *transform: Value, kernel_type: str, antialias: bool
) -> Value:
    require(kernel_type.lower() in _KERNELS, f"{kernel_type!r} is not a kind of filter")
    x, (radius, kernel) = as_float(b, x), _KERNELS[kernel_type.lower()]
    for axis, new in enumerate(b.elements(size), 1):
        scale, shift = (b.index(vector, axis - 1) for vector in transform)
        old, step = b.dim(x, axis), 1 / scale
        at = (_column(b, new) + 0.5) * step - step * shift
        stretch = b.maximum(step, 1) if antialias else b.const(1.0)
        reach = stretch * radius
        positions = _span(b, b.ceil(at - reach - 0.5), reach * 2)
        weights = kernel(b, abs((positions + 0.5 - at) * (1 / stretch)))
        weights = b.where(is_inside(b, at, old + 1), weights, 0)
        x = resample(b, x, axis, positions, normalized(b, weights, is_inside(b, positions, old)))
    return x
