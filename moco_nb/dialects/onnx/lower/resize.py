"""Resize and Upsample: Canonical's Resize where it is the same, else a filter on each axis."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from moco_nb.canonical import Builder, Size
from moco_nb.canonical.functions import polynomial
from moco_nb.canonical.registry import normal_axis, require
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.dialects.onnx.lower.operands import floats, known_elements, one_of, unless_empty
from moco_nb.errors import InvalidModel, Unsupported
from moco_nb.ir import Value, dims
from moco_nb.ir.dtypes import FLOATS

_CROP = "tf_crop_and_resize"
_TIE = 1e-6
"""How near to halfway between two elements counts as halfway."""
_CANONICAL_COORDINATES = ("asymmetric", "half_pixel", "align_corners")
_HALF_PIXELS = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")


class _Filter(NamedTuple):
    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    cubic_coeff_a: float = -0.75
    antialias: int = 0
    exclude_outside: int = 0
    extrapolation_value: float = 0.0


class _Axis(NamedTuple):
    old: Size
    new: Size
    scale: Value
    is_ratio: bool
    """Whether the scale is exactly new / old."""
    roi: tuple[Value, Value] | None = None

    @property
    def whole_scale(self) -> int:
        """The scale if it is a constant integer, else 0."""
        return int(self.scale.item) if self.scale.const and self.scale.item % 1 == 0 else 0


@onnx.op("Resize", "Upsample")
def resize(b: Builder, x: Value, *operands: Value | None, **attrs: Any) -> Value:
    how = _Filter(**{key: attrs[key] for key in _Filter._fields if key in attrs})
    how = how._replace(mode=how.mode.replace("bilinear", "linear"))
    if attrs["op_name"] == "Upsample" or attrs.get("opset", 11) < 11:
        how = how._replace(coordinate_transformation_mode="asymmetric", nearest_mode="simple")
        operands = None, operands[0] if operands else b.const(attrs["scales"], "float32")
    one_of("mode", how.mode, "nearest", "linear", "cubic")
    if how.mode != "nearest" and x.dtype not in FLOATS:
        raise Unsupported(f"runtimes round interpolated {x.dtype} in different ways")
    roi, scales, sizes = map(unless_empty, [*operands, None, None][:3])
    chosen = [normal_axis(i, x.rank) for i in attrs.get("axes") or range(x.rank)]
    if sizes:
        policy = attrs.get("keep_aspect_ratio_policy", "stretch")
        axes = _from_sizes(b, x, chosen, sizes, policy)
    elif scales:
        axes = _from_scales(b, x, chosen, scales)
    else:
        raise InvalidModel("it has neither scales nor sizes")
    if how.coordinate_transformation_mode == _CROP and roi:
        ends = b.unstack(b.cast(roi, "float32"), 0, 2 * len(chosen))
        for i, start, end in zip(chosen, ends, ends[len(chosen) :]):
            if not (start.const and end.const and (start.item, end.item) == (0, 1)):
                axes[i] = axes[i]._replace(roi=(start, end))
    changed = [i for i, axis in axes.items() if axis.whole_scale != 1 or axis.roi]
    if all(axes[i].new == axes[i].old and not axes[i].roi for i in changed):
        return x
    return _as_canonical(b, x, axes, changed, how) or _filtered(b, x, axes, changed, how)


def _keeps_every_size(b: Builder, axes: list[_Axis], how: _Filter) -> Value | None:
    """Whether none of these sizes changes; None if one must, or if the filter would copy anyway.

    onnxruntime copies an input whose sizes all stay, even if the scale is 1.1. With antialiasing
    it does so for each axis by itself.
    """
    shifts_at_scale_one = how.coordinate_transformation_mode == "tf_half_pixel_for_nn"
    if all(axis.is_ratio for axis in axes) and not shifts_at_scale_one:
        return None
    if any(axis.roi or (axis.scale.const and not 1 <= axis.scale.item < 2) for axis in axes):
        return None
    kept = [b.equal(axis.new, axis.old) for axis in axes]
    return None if any(k.const and not k.item for k in kept) else reduce(b.logical_and, kept)


def _from_scales(b: Builder, x: Value, chosen: list[int], scales: Value) -> dict[int, _Axis]:
    axes = {}
    for i, scale in zip(chosen, b.unstack(scales, 0, len(chosen))):
        require(not scale.const or 0 < scale.item < 2**31, "a scale is out of range")
        old = b.dim(x, i)
        if scale.const and scale.item % 1 == 0:
            axes[i] = _Axis(old, b.size(old * int(scale.item)), scale, True)
        else:
            exact = b.mul(*floats(b, old), scale)
            is_ratio = exact.const is not None and exact.item % 1 == 0
            axes[i] = _Axis(old, b.size(exact), scale, is_ratio)
    return axes


def _from_sizes(
    b: Builder, x: Value, chosen: list[int], sizes: Value, policy: str
) -> dict[int, _Axis]:
    one_of("policy", policy, "stretch", "not_larger", "not_smaller")
    axes = {}
    for i, known, new in zip(chosen, known_elements(sizes), b.elements(sizes), strict=True):
        require(not isinstance(known, int) or known > 0 or known == x.shape[i], "a size is empty")
        times = None if known is None else dims.divide_exactly(known, x.shape[i])
        times = 1 if known == x.shape[i] else times
        scale = b.const(times, "float32") if isinstance(times, int) else None
        axes[i] = _Axis(b.dim(x, i), new, scale or b.div(*floats(b, new, b.dim(x, i))), True)
    if policy == "stretch":
        return axes
    pick = b.minimum if policy == "not_larger" else b.maximum
    scale = reduce(pick, [axis.scale for axis in axes.values()])
    return {
        i: _Axis(axis.old, b.size(b.mul(*floats(b, axis.old), scale) + 0.5), scale, False)
        for i, axis in axes.items()
    }


def _as_canonical(
    b: Builder, x: Value, axes: dict[int, _Axis], changed: list[int], how: _Filter
) -> Value | None:
    channels_last = 1 in changed
    spatial = range(2 - channels_last, x.rank - channels_last)
    if x.rank not in (3, 4) or not set(changed) <= set(spatial):
        return None
    forms = set(_CANONICAL_COORDINATES)
    for i in changed:
        forms &= _equal_forms(b, axes[i], how)
    if not forms:
        return None
    sizes = [axes[i].new if i in changed else b.dim(x, i) for i in spatial]
    mode: Any = how.mode
    coordinates: Any = min(forms, key=_CANONICAL_COORDINATES.index)
    return b.resize(x, sizes, mode, coordinates, channels_last)


def _equal_forms(b: Builder, axis: _Axis, how: _Filter) -> set[str]:
    """The coordinates with which Canonical's Resize gives the same result on one axis."""
    coordinates = how.coordinate_transformation_mode
    if how.mode == "cubic" or coordinates == _CROP:
        return set()
    if how.mode == "nearest":
        if isinstance(axis.old, int) and isinstance(axis.new, int) and axis.scale.const:
            return b.child().build(_forms_that_pick, axis, how)
        rounds = how.nearest_mode.startswith("round")
        floors = how.nearest_mode in ("floor", "simple")
        repeats = rounds if coordinates in _HALF_PIXELS else floors and coordinates == "asymmetric"
        return {"half_pixel"} if repeats and axis.whole_scale else set()
    if how.antialias and not (axis.scale.const and axis.scale.item >= 1):
        return set()
    if coordinates == "align_corners":
        return {coordinates}
    is_long = axis.whole_scale > 1 or (isinstance(axis.new, int) and axis.new > 1)
    if coordinates in _HALF_PIXELS and (is_long or coordinates != "pytorch_half_pixel"):
        coordinates = "half_pixel"
    return {coordinates} if axis.is_ratio else set()


def _forms_that_pick(b: Builder, axis: _Axis, how: _Filter) -> set[str]:
    """Rounding decides which element is nearest, so this compares the elements themselves."""
    wanted = _nearest(b, _positions(b, axis, how), axis, how)
    counts = b.reshape(b.range(0, axis.old), [1, -1, 1])
    forms: Any = _CANONICAL_COORDINATES
    picks = {form: b.resize(counts, [axis.new], "nearest", form) for form in forms}
    return {
        form
        for form, picked in picks.items()
        if wanted.const and picked.const and np.array_equal(picked.array.ravel(), wanted.array)
    }


def _positions(b: Builder, axis: _Axis, how: _Filter) -> Value:
    """Where each output falls in the input, in float32 and in onnxruntime's order of operations."""
    coordinates = how.coordinate_transformation_mode
    counts, old, new = floats(b, b.range(0, axis.new), axis.old, axis.new)
    last, steps = old - 1, b.maximum(new - 1, 1)
    if coordinates == "asymmetric":
        return counts / axis.scale
    if coordinates == "align_corners":
        return counts * last / steps
    if coordinates == _CROP:
        start, end = axis.roi or floats(b, 0, 1)
        moved = counts * (end - start) * last / steps
        middle = (start + end) * 0.5 * last
        return b.where(b.greater(new, 1), start * last + moved, middle)
    centres = (counts + 0.5) / axis.scale
    if coordinates == "tf_half_pixel_for_nn":
        return centres
    one_of("coordinate_transformation_mode", coordinates, *_HALF_PIXELS)
    if coordinates == "half_pixel_symmetric":
        kept = new / (axis.scale * old)
        offset = old * 0.5 * (1 - kept)
        if how.mode == "nearest":
            # The middle output falls on a border, and onnxruntime rounds this sum only once.
            lost = _division_error(b, counts + 0.5, axis.scale, centres)
            plain = centres - 0.5
            rough = plain + offset
            return rough + (offset - (rough - plain) + lost)
        centres = offset + centres
    at = centres - 0.5
    return b.where(b.greater(new, 1), at, 0) if coordinates == "pytorch_half_pixel" else at


def _division_error(b: Builder, dividend: Value, divisor: Value, quotient: Value) -> Value:
    """What rounding took from a float32 quotient, found with Dekker's exact product."""

    def halves(x: Value) -> tuple[Value, Value]:
        spread = x * (2**12 + 1)
        high = spread - (spread - x)
        return high, x - high

    products = [x * y for x, y in product(halves(quotient), halves(divisor))]
    return reduce(b.sub, products, dividend) / divisor


def _inside(b: Builder, positions: Value, axis: _Axis) -> Value:
    return b.minimum(b.maximum(b.cast(positions, "int32"), 0), axis.old - 1)


def _nearest(b: Builder, at: Value, axis: _Axis, how: _Filter) -> Value:
    def rounded(is_past: Callable[..., Value], middle: float) -> Value:
        below = b.floor(at)
        return b.add(below, *floats(b, is_past(at - below, middle)))

    roundings = {
        "round_prefer_floor": lambda: rounded(b.greater, 0.5 + _TIE),
        "round_prefer_ceil": lambda: rounded(b.greater_equal, 0.5 - _TIE),
        "floor": lambda: b.floor(at),
        "ceil": lambda: b.ceil(at),
        "simple": lambda: b.where(b.less(axis.scale, 1), b.ceil(at), b.floor(at)),
    }
    one_of("nearest_mode", how.nearest_mode, *roundings)
    return _inside(b, roundings[how.nearest_mode](), axis)


def cubic_weights(b: Builder, distance: Value, a: float) -> Value:
    """Keys' cubic convolution kernel."""
    near = polynomial(b, distance, [a + 2, -a - 3, 0, 1])
    far = polynomial(b, b.minimum(distance, 2), [a, -5 * a, 8 * a, -4 * a])
    return b.where(b.less_equal(distance, 1), near, far)


def _taps(b: Builder, at: Value, axis: _Axis, how: _Filter) -> tuple[Value, Value]:
    """For each output, a row of the inputs that it reads and a row of their weights."""
    squeeze = b.minimum(axis.scale, 1) if how.antialias else b.const(1.0)
    radius = b.size(b.ceil((2 if how.mode == "cubic" else 1) / squeeze))
    at = b.unsqueeze(at, [1])
    taps = b.add(b.floor(at), *floats(b, b.range(1 - radius, radius + 1)))
    distance = b.abs(taps - at) * squeeze
    if how.mode == "cubic":
        weights = cubic_weights(b, distance, how.cubic_coeff_a)
    else:
        weights = b.relu(1 - distance)
    indices = _inside(b, taps, axis)
    if how.exclude_outside:
        weights = b.where(b.equal(*floats(b, indices), taps), weights, 0)
    if how.exclude_outside or how.antialias:
        total = b.reduce_sum(weights, [1], True)
        weights = weights / b.where(b.equal(total, 0), 1, total)
    return indices, weights


def _filtered(
    b: Builder, x: Value, axes: dict[int, _Axis], changed: list[int], how: _Filter
) -> Value:
    positions = {i: _positions(b, axes[i], how) for i in changed}
    for group in [[i] for i in changed] if how.antialias else [changed]:
        if is_copy := _keeps_every_size(b, [axes[i] for i in group], how):
            for i in group:
                counts = b.cast(b.range(0, axes[i].new), "float32")
                positions[i] = b.where(is_copy, counts, positions[i])
    for i, at in positions.items():
        if how.mode == "nearest":
            x = b.gather(x, _nearest(b, at, axes[i], how), i)
        else:
            indices, weights = _taps(b, at, axes[i], how)
            weights = b.unsqueeze(b.cast(weights, x.dtype), range(2, x.rank - i + 1))
            x = b.reduce_sum(b.gather(x, indices, i) * weights, [i + 1])
    for i, at in positions.items():
        if axes[i].roi:
            last = b.sub(*floats(b, axes[i].old), 1)
            is_outside = b.logical_or(b.less(at, 0), b.greater(at, last))
            x = b.where(b.along(is_outside, i, x.rank), how.extrapolation_value, x)
    return x
