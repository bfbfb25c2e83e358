"""MediaPipe's custom operators. The options of the oldest three are TFLite's own C structs."""

from __future__ import annotations

import math
import struct
from typing import Any, NamedTuple

import numpy as np

from moco_nb.canonical import Builder, require
from moco_nb.canonical.lowerings.indexing import checked_indices
from moco_nb.canonical.lowerings.operands import arange
from moco_nb.canonical.lowerings.resize import is_inside
from moco_nb.canonical.lowerings.warps import bilinear
from moco_nb.canonical.lowerings.windows import Geometry, taps, transposed_conv
from moco_nb.dialects.tf import lower, tf  # noqa: F401  (registers the lowerings)
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.dialects.tfl.lower.operands import activate, computes
from moco_nb.errors import Unsupported
from moco_nb.formats.flexbuffer import options_of
from moco_nb.ir import Value

_PADDINGS = {1: "same", 2: "valid"}
_ACTIVATIONS = {0: "NONE", 1: "RELU", 2: "RELU_N1_TO_1", 3: "RELU6"}
_INDEX_MARGIN = 0.1
"""The kernel adds this to each index, so that rounding it down is safe in a 16-bit float."""


class _Pool(NamedTuple):
    geometry: Geometry
    kernel: tuple[int, int]
    activation: str


def _fields(options: bytes, count: int) -> tuple[Geometry, list[int]]:
    """Each struct starts with the padding, and the strides across and down."""
    require(len(options) >= 4 * count, "its options are cut short")
    padding, across, down, *rest = struct.unpack_from(f"<{count}i", options)
    require(padding in _PADDINGS and min(across, down) > 0, "its options are not valid")
    return Geometry((down, across), (1, 1), _PADDINGS[padding]), rest


def _pool(options: bytes) -> _Pool:
    geometry, (width, height, activation) = _fields(options, 6)
    require(min(width, height) > 0, "its options are not valid")
    return _Pool(geometry, (height, width), _ACTIVATIONS.get(activation, "NONE"))


@computes("Convolution2DTransposeBias")
def transposed(
    b: Builder, x: Value, weights: Value, bias: Value, *, custom_options: bytes
) -> Value:
    geometry, _ = _fields(custom_options, 3)
    extents = weights.static_shape[1:3] if geometry.padding == "valid" else geometry.strides
    steps = zip(b.dims(x)[1:3], geometry.strides, extents)
    sizes = [b.size(size * stride + (extent - stride)) for size, stride, extent in steps]
    return transposed_conv(b, x, weights, bias, sizes, geometry)


@tfl.op("MaxPoolingWithArgmax2D")
def max_pool_with_places(b: Builder, x: Value, *, custom_options: bytes) -> list[Value]:
    """Each index is that of the first maximum within its own window."""
    geometry, kernel, activation = _pool(custom_options)
    maxima, places = b.max_pool(x, kernel, **geometry._asdict()), b.const(_INDEX_MARGIN)
    for place, seen in reversed(list(enumerate(taps(b, x, kernel, geometry, -math.inf)))):
        places = b.where(b.equal(seen, maxima), place + _INDEX_MARGIN, places)
    return [activate(b, maxima, activation), places]


@tfl.op("MaxUnpooling2D")
def max_unpool(b: Builder, x: Value, places: Value, *, custom_options: bytes) -> Any:
    """With integer indices, it is the op of that name in TensorFlow Addons."""
    geometry, (height, width), _ = _pool(custom_options)
    if places.dtype != "float32":
        how = {
            "pool_size": (height, width),
            "strides": geometry.strides,
            "padding": geometry.padding,
        }
        return tf["addons:MaxUnpooling2D"].lower(b, [x, places], how)
    if geometry.strides != (height, width):
        raise Unsupported("its windows overlap, or leave gaps")
    batch, rows, columns, channels = b.dims(x)
    x, places = (b.reshape(v, [batch * rows, 1, columns, 1, channels]) for v in (x, places))
    own = b.reshape(arange(b, height * width, "float32"), [height, 1, width, 1])
    y = b.where(b.equal(b.floor(places), own), x, 0)
    return b.reshape(y, [batch, rows * height, columns * width, channels])


@computes("Resampler")
def resampler(b: Builder, x: Value, points: Value) -> Value:
    columns, rows = b.unstack(points, -1, 2)
    return bilinear(b, x, rows, columns)


def _options(data: bytes, version: int, *names: str) -> list[Any]:
    if version != 2:
        raise Unsupported(f"only its version 2 is known, not {version}")
    options = options_of(data)
    require(options.keys() >= set(names), "its options lack one of {}", names)
    return [options[name] for name in names]


def _moved(b: Builder, points: Value, matrix: Value) -> Value:
    """Applies a 4 x 4 matrix to points in the plane, which are (x, y) on the last axis."""
    rows = b.slice_axis(b.reshape(matrix, [4, 4]), 0, 0, 2)
    return b.matmul(points, b.slice_axis(rows, 1, 0, 2), transpose_y=True) + b.index(rows, 3, 1)


@computes("TransformLandmarks")
def transform_landmarks(b: Builder, points: Value, matrix: Value, *, version: int = 1) -> Value:
    _options(b"", version)
    moved = _moved(b, b.slice_axis(points, 2, 0, 2), matrix)
    return b.concat([moved, b.slice_axis(points, 2, 2)], 2) if points.static_dim(2) > 2 else moved


@computes("TransformTensorBilinear")
def transform_tensor(
    b: Builder, x: Value, matrix: Value, *, custom_options: bytes, version: int = 1
) -> Value:
    """The matrix leads from the centre of each output pixel to its place in the input."""
    height, width = _options(custom_options, version, "output_height", "output_width")
    require(0 < min(height, width) <= max(height, width) <= 2**12, "its size is out of range")
    centres = b.const(np.stack(np.meshgrid(range(width), range(height)), -1)[None] + 0.5, "float32")
    columns, rows = b.unstack(_moved(b, centres, matrix) - 0.5, -1, 2)
    is_seen = b.logical_and(is_inside(b, rows, b.dim(x, 1)), is_inside(b, columns, b.dim(x, 2)))
    return b.where(b.unsqueeze(is_seen, [3]), bilinear(b, x, rows, columns), 0)


@computes("Landmarks2TransformMatrix")
def crop_around(b: Builder, landmarks: Value, *, custom_options: bytes, version: int = 1) -> Value:
    """The matrix from a crop's pixels to the image. Two landmarks set the angle of the crop."""
    names = (
        "left_rotation_idx",
        "right_rotation_idx",
        "subset_idxs",
        "output_width",
        "output_height",
    )
    left, right, subset, *size = _options(custom_options, version, *names)
    given = options_of(custom_options)
    points = b.slice_axis(b.reshape(landmarks, [-1, 3]), 1, 0, 2)
    across, down = b.unstack(b.index(points, right) - b.index(points, left), 0, 2)
    angle = given.get("target_rotation_radians", 0.0) - b.atan2(down, across)
    cos, sin = b.cos(angle), b.sin(angle)
    back = b.reshape(b.stack([cos, sin, -sin, cos], 0), [2, 2])
    upright = b.gather(points, checked_indices(b, b.const(subset), b.dim(points, 0))) @ back
    low, high = b.reduce_min(upright, [0]), b.reduce_max(upright, [0])
    extent = (high - low) * [given.get("scale_x", 1.0), given.get("scale_y", 1.0)]
    corner = back @ b.unsqueeze((low + high - extent) * 0.5, [1])
    rows = b.concat([back * (extent / size), b.fill([2, 1], 0.0), corner], 1)
    return b.unsqueeze(b.concat([rows, b.const(np.eye(4)[2:], "float32")], 0), [0])
