"""Resizing: the flags that TensorFlow and TFLite share, and resampling with any filter."""

from __future__ import annotations

from moco_nb.canonical import Builder, Size
from moco_nb.canonical.functions import polynomial
from moco_nb.canonical.lowerings.elementwise import clamp, is_between
from moco_nb.canonical.resize import Coordinates, Mode
from moco_nb.errors import Unsupported
from moco_nb.ir import Value, forwards


def clamped(b: Builder, positions: Value, size: Size) -> Value:
    """Moves the positions that are outside an axis to its nearest end."""
    return clamp(b, positions, 0, b.cast(size - 1, positions.dtype))


def is_inside(b: Builder, positions: Value, size: Size) -> Value:
    """Whether each position lies between the first and the last element of an axis."""
    return is_between(b, positions, 0, b.cast(size - 1, positions.dtype))


def cubic_weights(b: Builder, distance: Value, a: float = -0.5) -> Value:
    """The cubic convolution kernel (Keys 1981)."""
    near = polynomial(b, distance, [a + 2, -a - 3, 0, 1])
    far = polynomial(b, b.minimum(distance, 2), [a, -5 * a, 8 * a, -4 * a])
    return b.where(b.less_equal(distance, 1), near, far)


def resample(b: Builder, x: Value, axis: int, positions: Value, weights: Value) -> Value:
    """Filters one axis: output i is the sum over k of `x[positions[i, k]] * weights[i, k]`.

    A position outside `x` reads the nearest end.
    """
    weights = b.unsqueeze(b.cast(weights, x.dtype), range(2, x.rank - axis + 1))
    seen = b.gather(x, clamped(b, b.cast(positions, "int32"), b.dim(x, axis)), axis)
    return b.reduce_sum(seen * weights, [axis + 1])


def normalized(b: Builder, weights: Value, is_used: Value | None = None) -> Value:
    """Scales each output's weights to add up to 1, after it has dropped those that are not used."""
    weights = b.where(is_used, weights, 0) if is_used else weights
    total = b.reduce_sum(weights, [1], True)
    return b.where(b.less(abs(total), 1e-35), 0, weights / total)


def coordinates_of(*, align_corners: bool = False, half_pixel_centers: bool = False) -> Coordinates:
    """Reads the flags of TensorFlow's and TFLite's bilinear and nearest-neighbour resizes."""
    if align_corners and half_pixel_centers:
        raise Unsupported("it has both align_corners and half_pixel_centers")
    otherwise: Coordinates = "half_pixel" if half_pixel_centers else "asymmetric"
    return "align_corners" if align_corners else otherwise


@forwards(coordinates_of)
def resize_image(b: Builder, x: Value, size: Value, *, op_name: str, **flags: bool) -> Value:
    """The bilinear and the nearest-neighbour resize of TensorFlow and TFLite."""
    mode: Mode = "linear" if "bilinear" in op_name.lower() else "nearest"
    return b.resize(x, size, mode, coordinates_of(**flags))
