"""Resize and Upsample: Canonical's Resize where it is the same, else a filter on each axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

from moco_nb.canonical import Builder, Size, normal_axis, require
from moco_nb.canonical.lowerings.operands import Ints, arange, flat, known_elements
from moco_nb.canonical.lowerings.resize import (
    clamped,
    cubic_weights,
    is_inside,
    normalized,
    resample,
)
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.dialects.onnx.lower.operands import one_of, optional, unless_empty
from moco_nb.errors import InvalidModel, Unsupported
from moco_nb.ir import Value, dims, forwards
from moco_nb.ir.dtypes import FLOATS

_CROP = "tf_crop_and_resize"
_TIE = 1e-6
"""How near to halfway between two elements counts as halfway."""
_CANONICAL_COORDINATES = ("asymmetric", "half_pixel", "align_corners")
_HALF_PIXELS = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")


class _Method(NamedTuple):
    """The attributes that say how to compute an output, whatever its size."""

    mode: Any = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    cubic_coeff_a: float = -0.75
    antialias: int = 0
    exclude_outside: int = 0
    extrapolation_value: float = 0.0


class _Axis(NamedTuple):
    """How one axis is resized."""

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
@forwards(_Method)
def resize(
    b: Builder,
    x: Value,
    *operands: Value | None,
    op_name: str,
    opset: int = 11,
    axes: Ints = (),
    keep_aspect_ratio_policy: str = "stretch",
    scales: Sequence[float] = (),
    height_scale: float = 0.0,
    width_scale: float = 0.0,
    **attrs: Any,
) -> Value:
    """The scales are two attributes at opset 1, one at opset 7, and an operand from opset 9."""
    how = _Method(**attrs)
    how = how._replace(mode=how.mode.replace("bilinear", "linear"))
    if op_name == "Upsample" or opset < 11:
        how = how._replace(coordinate_transformation_mode="asymmetric", nearest_mode="simple")
        stated = scales or (1, 1, height_scale, width_scale)
        operands = None, operands[0] if operands else b.const(stated, "float32")
    one_of("mode", how.mode, "nearest", "linear", "cubic")
    if how.mode != "nearest" and x.dtype not in FLOATS:
        raise Unsupported(f"runtimes round interpolated {x.dtype} in different ways")
    roi, factors, sizes = map(unless_empty, optional(b, operands, None, None, None))
    chosen = [normal_axis(i, x.rank) for i in axes or range(x.rank)]
    if sizes:
        plan = _from_sizes(b, x, chosen, sizes, keep_aspect_ratio_policy)
    elif factors:
        plan = _from_scales(b, x, chosen, factors)
    else:
        raise InvalidModel("it has neither scales nor sizes")
    if how.coordinate_transformation_mode == _CROP and roi:
        ends = b.unstack(b.cast(roi, "float32"), 0, 2 * len(chosen))
        for i, start, end in zip(chosen, ends, ends[len(chosen) :]):
            if not (start.const and end.const and (start.item, end.item) == (0, 1)):
                plan[i] = plan[i]._replace(roi=(start, end))
    changed = {i: axis for i, axis in plan.items() if axis.whole_scale != 1 or axis.roi}
    if all(axis.new == axis.old and not axis.roi for axis in changed.values()):
        return x
    return _as_canonical(b, x, changed, how) or _filtered(b, x, changed, how)


def _keeps_every_size(b: Builder, axes: list[_Axis], how: _Method) -> Value | None:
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
    """Each chosen axis, with the size that its scale gives."""
    axes = {}
    for i, scale in zip(chosen, b.unstack(scales, 0, len(chosen))):
        require(not scale.const or 0 < scale.item < 2**31, "a scale is out of range")
        old = b.dim(x, i)
        if scale.const and scale.item % 1 == 0:
            axes[i] = _Axis(old, b.size(old * int(scale.item)), scale, True)
        else:
            exact = b.cast(old, "float32") * scale
            is_ratio = exact.const is not None and exact.item % 1 == 0
            axes[i] = _Axis(old, b.size(exact), scale, is_ratio)
    return axes


def _from_sizes(
    b: Builder, x: Value, chosen: list[int], sizes: Value, policy: str
) -> dict[int, _Axis]:
    """Each chosen axis, with the scale that its size gives. A policy may keep the aspect ratio."""
    one_of("policy", policy, "stretch", "not_larger", "not_smaller")
    require(sizes.type.size in (None, len(chosen)), "it needs a size for each axis")
    axes = {}
    for i, known, new in zip(chosen, known_elements(sizes), b.elements(sizes), strict=True):
        require(not isinstance(known, int) or known > 0 or known == x.shape[i], "a size is empty")
        times = None if known is None else dims.divide_exactly(known, x.shape[i])
        times = 1 if known == x.shape[i] else times
        scale = b.const(times, "float32") if isinstance(times, int) else None
        axes[i] = _Axis(b.dim(x, i), new, scale or b.div(*_floats(b, new, b.dim(x, i))), True)
    if policy == "stretch":
        return axes
    pick = b.minimum if policy == "not_larger" else b.maximum
    scale = reduce(pick, [axis.scale for axis in axes.values()])
    scaled = {i: b.size(b.cast(axis.old, "float32") * scale + 0.5) for i, axis in axes.items()}
    return {i: _Axis(axes[i].old, new, scale, False) for i, new in scaled.items()}


def _as_canonical(b: Builder, x: Value, axes: dict[int, _Axis], how: _Method) -> Value | None:
    """Canonical's Resize of the axes that change, or None if it would give another result."""
    channels_last = 1 in axes
    spatial = range(2 - channels_last, x.rank - channels_last)
    if x.rank not in (3, 4) or not set(axes) <= set(spatial):
        return None
    equal = [_equal_forms(b, axis, how) for axis in axes.values()]
    forms: Any = [form for form in _CANONICAL_COORDINATES if all(form in own for own in equal)]
    if not forms:
        return None
    sizes = [axes[i].new if i in axes else b.dim(x, i) for i in spatial]
    return b.resize(x, sizes, how.mode, forms[0], channels_last)


def _equal_forms(b: Builder, axis: _Axis, how: _Method) -> set[str]:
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


def _forms_that_pick(b: Builder, axis: _Axis, how: _Method) -> set[str]:
    """The coordinates that pick the same elements. Rounding decides that, so it tries each."""
    wanted = _nearest(b, _positions(b, axis, how), axis, how)
    counts = b.reshape(b.range(0, axis.old), [1, -1, 1])
    forms: Any = _CANONICAL_COORDINATES
    same = (b.equal(flat(b, b.resize(counts, [axis.new], "nearest", f)), wanted) for f in forms)
    return {form for form, is_same in zip(forms, same) if is_same.const and is_same.array.all()}


def _positions(b: Builder, axis: _Axis, how: _Method) -> Value:
    """Where each output falls in the input, in float32 and in onnxruntime's order of operations."""
    coordinates = how.coordinate_transformation_mode
    counts, old, new = _floats(b, b.range(0, axis.new), axis.old, axis.new)
    last, steps = old - 1, b.maximum(new - 1, 1)
    if coordinates == "asymmetric":
        return counts / axis.scale
    if coordinates == "align_corners":
        return counts * last / steps
    if coordinates == _CROP:
        start, end = axis.roi or _floats(b, 0, 1)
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


def _nearest(b: Builder, at: Value, axis: _Axis, how: _Method) -> Value:
    """The index of the element that each position picks."""

    def rounded(is_past: Callable[..., Value], middle: float) -> Value:
        below = b.floor(at)
        return below + b.cast(is_past(at - below, middle), "float32")

    roundings = {
        "round_prefer_floor": lambda: rounded(b.greater, 0.5 + _TIE),
        "round_prefer_ceil": lambda: rounded(b.greater_equal, 0.5 - _TIE),
        "floor": lambda: b.floor(at),
        "ceil": lambda: b.ceil(at),
        "simple": lambda: b.where(b.less(axis.scale, 1), b.ceil(at), b.floor(at)),
    }
    one_of("nearest_mode", how.nearest_mode, *roundings)
    return clamped(b, b.cast(roundings[how.nearest_mode](), "int32"), axis.old)


def _interpolated(b: Builder, x: Value, i: int, at: Value, axis: _Axis, how: _Method) -> Value:
    """Reads axis `i` at these positions. Antialiasing widens the filter when the axis shrinks."""
    narrowing = b.minimum(axis.scale, 1) if how.antialias else b.const(1.0)
    radius = b.size(b.ceil((2 if how.mode == "cubic" else 1) / narrowing))
    at = b.unsqueeze(at, [1])
    taps = b.floor(at) + b.cast(b.range(1 - radius, radius + 1), "float32")
    distance = abs(taps - at) * narrowing
    is_cubic = how.mode == "cubic"
    weights = cubic_weights(b, distance, how.cubic_coeff_a) if is_cubic else b.relu(1 - distance)
    is_used = is_inside(b, taps, axis.old) if how.exclude_outside else None
    weights = normalized(b, weights, is_used) if is_used or how.antialias else weights
    return resample(b, x, i, taps, weights)


def _filtered(b: Builder, x: Value, axes: dict[int, _Axis], how: _Method) -> Value:
    """Resizes one axis after another, with gathers."""
    positions = {i: _positions(b, axis, how) for i, axis in axes.items()}
    for group in [[i] for i in axes] if how.antialias else [list(axes)]:
        if is_copy := _keeps_every_size(b, [axes[i] for i in group], how):
            for i in group:
                positions[i] = b.where(is_copy, arange(b, axes[i].new, "float32"), positions[i])
    for i, at in positions.items():
        if how.mode == "nearest":
            x = b.gather(x, _nearest(b, at, axes[i], how), i)
        else:
            x = _interpolated(b, x, i, at, axes[i], how)
    for i, at in positions.items():
        if axes[i].roi:
            is_kept = b.along(is_inside(b, at, axes[i].old), i, x.rank)
            x = b.where(is_kept, x, how.extrapolation_value)
    return x


def _floats(b: Builder, *operands: Value | Size | float) -> list[Value]:
    return [b.cast(x, "float32") for x in operands]
