"""Pools, resizing and local response normalisation."""

from __future__ import annotations

import math

from moco_nb.canonical import ops
from moco_nb.canonical.windows import Window
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.ir import Value
from moco_nb.rewrite import Match, Replacement
from moco_nb.targets.legalizer import Rules, TargetMatch
from moco_nb.targets.ranks import merge_axes, with_unit_height
from moco_nb.targets.tflite.convolution import NEEDS_PAD, named_padding, stride_options
from moco_nb.targets.tflite.operands import int32

rules = Rules()
_RESIZES = {"linear": "RESIZE_BILINEAR", "nearest": "RESIZE_NEAREST_NEIGHBOR"}


@rules.kernel({ops.MaxPool: "MAX_POOL_2D", ops.AvgPool: "AVERAGE_POOL_2D"})
def pool(m: TargetMatch) -> Replacement:
    """The kernels are 2-D and undilated. Other padding than SAME and VALID is done first."""
    b, (x,), pads = m.b, m.inputs, m.attrs["padding"]
    window = Window(m.attrs["kernel"], m.attrs["strides"], m.attrs["dilations"])
    if window.extents != window.kernel:
        return None
    if x.rank != 4:
        return with_unit_height(m) if x.rank == 3 else _first_axis_apart(m)
    if padding := named_padding(window, x.shape[1:-1], pads):
        height, width = window.kernel
        options = {"filter_height": height, "filter_width": width, **stride_options(window.strides)}
        return m.write(m.operator, x, padding=padding, **options)

    def padded_pool(value: Value, fill: float) -> Value:
        return m.redo(b.pad(value, [(0, 0), *pads, (0, 0)], fill), padding=((0, 0), (0, 0)))

    m.fail(NEEDS_PAD)
    if m.node.op is ops.MaxPool:
        is_rectified = m.producer(0, tfl["RELU"], tfl["RELU6"])  # XNNPACK pads only with 0.
        always_sees_data = all(max(pair) < size for pair, size in zip(pads, window.kernel))
        return padded_pool(x, 0 if is_rectified and always_sees_data else -math.inf)
    share = padded_pool(b.fill([1, b.dim(x, 1), b.dim(x, 2), 1], 1, x.dtype), 0)
    return padded_pool(x, 0) * (1 / share)


def _first_axis_apart(m: Match) -> Value:
    """Pools over three or more axes: first within each plane, then across the planes."""
    b, (x,) = m.b, m.inputs
    batch, depth = b.dims(x)[:2]

    def along(value: Value, axes: slice) -> Value:
        return m.redo(value, **{k: v[axes] for k, v in m.attrs.items() if isinstance(v, tuple)})

    planes = along(merge_axes(b, x, [[0, 1], *[[i] for i in range(2, x.rank)]]), slice(1, None))
    rest = b.dims(planes)[1:]
    y = along(b.reshape(planes, [batch, depth, b.product(rest)]), slice(1))
    return b.reshape(y, [batch, b.dim(y, 1), *rest])


@rules.kernel({ops.Resize: lambda m: _RESIZES[m.attrs["mode"]]})
def resize(m: TargetMatch) -> Replacement:
    """The kernels are 2-D, so a 1-D resize gets a height of 1."""
    b, (x, size), coordinates = m.b, m.inputs, m.attrs["coordinates"]
    if x.rank == 3:
        return b.squeeze(m.redo(b.unsqueeze(x, [1]), b.vector([1, *b.elements(size)])), [1])
    if x.rank != 4:
        return None
    flags = {"align_corners": coordinates == "align_corners"}
    flags["half_pixel_centers"] = coordinates == "half_pixel"
    return m.write(m.operator, x, int32(m, size), **flags)


@rules.kernel({ops.LocalResponseNorm: "LOCAL_RESPONSE_NORMALIZATION"})
def local_response_norm(m: TargetMatch) -> Replacement:
    """The kernel takes only rank 4, and works on the last axis."""
    b, (x,) = m.b, m.inputs
    if x.rank != 4:
        return b.reshape(m.redo(b.reshape(x, [-1, 1, 1, b.dim(x, -1)])), b.shape(x))
    options = {key: m.attrs[key] for key in ("radius", "bias", "alpha", "beta")}
    return m.write("LOCAL_RESPONSE_NORMALIZATION", x, **options)
