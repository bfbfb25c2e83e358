"""Colour spaces and adjustments. The last axis holds red, green and blue."""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import Builder
from moco_nb.canonical.lowerings.operands import widened
from moco_nb.dialects.tf.dialect import tf
from moco_nb.ir import Value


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


@tf.op("AdjustContrastv2")
def adjust_contrast(b: Builder, x: Value, factor: Value) -> Value:
    return b.cast(_contrasted(b, x, factor), x.dtype)


@tf.op("AdjustContrast")
def adjust_contrast_v1(b: Builder, x: Value, factor: Value, low: Value, high: Value) -> Value:
    return b.maximum(b.minimum(_contrasted(b, x, factor), high), low)
