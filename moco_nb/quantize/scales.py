"""Scales and zero points, for a range of reals and for weights."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from moco_nb.ir import Array, Constant, Quantization, Value
from moco_nb.ir.dtypes import value_range
from moco_nb.ir.integer_signs import shifted
from moco_nb.passes.clusters import MOST_CLUSTERS, is_clustered, palettes
from moco_nb.schemes import LayerForm
from moco_nb.targets.integer_limits import LARGEST_PAIR_SUM, pairs

LARGEST = 1e15
"""Beyond this a number stands for infinity, as in an attention mask."""
_SMALLEST_SCALE = 1e-12
WEIGHT_LIMIT = 127
_LARGEST_WEIGHT_SUM = 0.9 * 2**30 / 255
"""In steps. The products may fill half of an int32 accumulator, less a margin for rounding."""
_STRETCHES = np.linspace(1, 1.25, 64, dtype=np.float32)
"""What the finest scale is multiplied by, in the search for the one that suits some clusters."""
_TILE = 2**16
"""This many floats stay in the processor's cache from one pass over them to the next."""


def quantization_for(low: float, high: float, dtype: str) -> Quantization:
    """The finest per-tensor quantisation that spans the range and zero. int16 is symmetric."""
    low, high = min(low, 0), max(high, 0)
    if low == high:
        high = 1
    first, last = value_range(dtype)
    is_symmetric = dtype == "int16"
    scale = max(-low, high) / last if is_symmetric else (high - low) / (last - first)
    zero_point = 0 if is_symmetric else round(first - low / scale)
    return Quantization(max(scale, _SMALLEST_SCALE), zero_point)


def without_loss(quantization: Quantization, dtype: str, to: str) -> Quantization | None:
    """Parameters with which `to` holds every number that these stand for, if it is wide enough."""
    if dtype == to:
        return quantization
    if dtype == "int16":
        return None
    if to != "int16":
        return shifted(quantization, to)
    reach = max(abs(limit - quantization.zero_point) for limit in value_range(dtype))
    return Quantization(quantization.scale / (value_range(to)[1] // reach))


def constant_like(
    like: Value, data: Array | Constant, quantization: Quantization | None = None
) -> Value:
    """A constant that takes the place of `like`, under its name."""
    constant = Value.constant(data, like.name, quantization)
    constant.origin = like.origin
    return constant


def per_channel(like: Value, integers: Array | Constant, scales: Array) -> Value:
    """A constant with a scale for each slice along its first axis, and zero points of 0."""
    return constant_like(like, integers, Quantization(scales.ravel(), 0, 0))


def weight_limits(dtype: str) -> tuple[int, int]:
    """The lowest and the highest stored weight. Signed ones are symmetric."""
    first, last = value_range(dtype)
    return int(max(first, -last)), int(last)


def nearest(
    weights: Array, scales: Array, zero_points: Array | int = 0, dtype: str = "int8"
) -> Array:
    """The stored weights that are nearest to these, at these scales."""
    whole = weights / scales
    np.rint(whole, out=whole)
    if np.any(zero_points):
        whole += zero_points
    return np.asarray(whole.clip(*weight_limits(dtype), out=whole), dtype)


def to_integers(weights: Value, grid: Quantization, dtype: str) -> Value:
    """The weights rounded to nearest, with parameters for the first axis or for the whole."""
    shape = -1, *[1] * (weights.rank - 1)
    scales, zero_points = grid.scales.reshape(shape), grid.zero_points.reshape(shape)
    return constant_like(weights, nearest(weights.array, scales, zero_points, dtype), grid)


def in_rows(weights: Array) -> tuple[Array, list[int]]:
    """A row for each slice along the first axis, and the order in which that has the axes.

    Each row runs in the order of the memory, so that transposed weights need no copy.
    """
    order = [0, *sorted(range(1, weights.ndim), key=lambda axis: -abs(weights.strides[axis]))]
    return weights.transpose(order).reshape(len(weights), -1), order


def to_int8(weights: Array, scales: Array) -> Array:
    """The weights rounded to nearest, with a column of scales that spans every row or each."""
    rows, order = in_rows(weights)
    integers, scales = np.empty_like(rows, np.int8), np.broadcast_to(scales, (len(rows), 1))
    for tile, room in _tiles(rows):
        np.divide(rows[tile], scales[tile[0]], out=room)
        integers[tile] = np.rint(room, out=room)
    return integers.reshape([weights.shape[axis] for axis in order]).transpose(np.argsort(order))


def to_int8_evenly(weights: Array, scales: Array) -> Array:
    """Like `to_int8`, but the errors of each row nearly cancel, as in SQuant (Guo et al. 2022).

    Shifting a row by its mean error rounds the other way only weights that are close to a tie.
    """
    steps = weights / scales.reshape(-1, *[1] * (weights.ndim - 1))
    errors = np.rint(steps)
    errors -= steps
    steps -= errors.mean(axis=tuple(range(1, weights.ndim)), keepdims=True)
    return np.asarray(np.rint(steps, out=steps), np.int8)


def median(numbers: Array) -> float:
    """The upper median. numpy's own imports masked arrays, which slows every conversion."""
    return float(np.sort(numbers, axis=None)[numbers.size // 2])


def _tiles(rows: Array) -> Iterator[tuple[tuple[slice, slice], Array]]:
    """Cuts a matrix along its memory. Gives the index of each part, and room for its floats."""
    by_column = abs(rows.strides[0]) < abs(rows.strides[1])
    count, length = rows.shape[::-1] if by_column else rows.shape
    step, whole = max(_TILE // max(length, 1), 1), slice(None)
    spare = np.empty((min(step, count), length), rows.dtype)
    for start in range(0, count, step):
        part, room = slice(start, start + step), spare[: count - start]
        yield ((whole, part), room.T) if by_column else ((part, whole), room)


def weight_grid(rows: Array, form: LayerForm, *, limits_pairs: bool = False) -> Quantization:
    """A scale and a zero point for each row, which per-tensor weights have all alike."""
    is_per_tensor, zero_points = form.granularity == "tensor", np.zeros((len(rows), 1))
    if form.weights == "int8":
        scales = weight_scales(rows, is_summed=form.bias == "int32", limits_pairs=limits_pairs)
    elif form.weights == "int16":
        scales = _nonzero(magnitudes(rows)) / weight_limits("int16")[1]
    else:
        scales, zero_points = _unsigned_grid(rows.reshape(1, -1) if is_per_tensor else rows)
        scales = _summable(rows, scales, weight_limits("uint8")[1])
    if is_per_tensor:
        scales = np.full(len(rows), scales.max())
    return Quantization(np.maximum(scales, _SMALLEST_SCALE).ravel(), zero_points.ravel(), 0)


def _unsigned_grid(rows: Array) -> tuple[Array, Array]:
    """Spans each row and zero. Quantisation-aware training keeps its scales."""
    high, low = (pick(rows, axis=1, keepdims=True, initial=0) for pick in (np.max, np.min))
    spans, most = _nonzero(high - low), weight_limits("uint8")[1]
    levels = _trained_levels(rows, spans, most, most)
    scales = spans / np.where(levels > 0, levels, most)
    return scales, np.rint(-low / scales)


def _nonzero(sizes: Array) -> Array:
    """A row of zeros suits any scale, so it takes the coarsest."""
    return np.where(sizes == 0, sizes.max() or np.float32(1), sizes)


def _summable(rows: Array, scales: Array, limit: int) -> Array:
    """Widens the scales at which a row's products could overflow an int32."""
    if rows.shape[1] * limit <= _LARGEST_WEIGHT_SUM:
        return scales
    sums = [rows.sum(axis=1, keepdims=True, where=side) for side in (rows > 0, rows < 0)]
    return np.asarray(np.maximum(scales, np.maximum(sums[0], -sums[1]) / _LARGEST_WEIGHT_SUM))


def weight_scales(
    rows: Array, *, is_summed: bool, limits_pairs: bool = False, peaks: Array | None = None
) -> Array:
    """A column with the scale of each row. Quantisation-aware training keeps its scales.

    Args:
        rows: The weights of each output, or all the weights as one row.
        is_summed: Whether a kernel adds up each row's products in an int32.
        limits_pairs: Whether the sum of two neighbouring weights must fit in an int8 too.
        peaks: The `magnitudes` of the rows, if they are at hand.
    """
    largest = _nonzero(magnitudes(rows) if peaks is None else peaks)
    reach = np.maximum(largest, magnitudes(np.add(*pairs(rows)))) if limits_pairs else largest
    scales = reach / WEIGHT_LIMIT
    levels = _trained_levels(rows, largest, LARGEST_PAIR_SUM // 2 if limits_pairs else WEIGHT_LIMIT)
    if not levels.all() and is_clustered(rows):
        scales = _cluster_scales(rows, scales)
    else:
        np.divide(largest, levels, out=scales, where=levels > 0)
    scales = _summable(rows, scales, WEIGHT_LIMIT) if is_summed else scales
    return np.asarray(np.maximum(scales, _SMALLEST_SCALE), np.float32)


def magnitudes(rows: Array) -> Array:
    """A column with the largest magnitude of each row. It is not finite if any weight is not."""
    largest = np.zeros(len(rows), rows.dtype)
    for tile, room in _tiles(rows):
        so_far = largest[tile[0]]
        np.maximum(so_far, np.abs(rows[tile], out=room).max(axis=1, initial=0), out=so_far)
    return largest[:, None]


def has_own_levels(rows: Array) -> bool:
    """Whether the weights were trained or rounded to a few values, which rescaling would undo."""
    return _may_be_whole(rows, _nonzero(magnitudes(rows[:4])), WEIGHT_LIMIT) or is_clustered(rows)


def _may_be_whole(rows: Array, largest: Array, most: int) -> bool:
    """Whether each of the first few rows starts with multiples of some step."""
    counts = np.arange(1, most + 1, dtype=rows.dtype)[:, None, None]
    return bool(_are_whole(rows[:4, :16] / largest[:4] * counts).any(axis=0).all())


def _trained_levels(rows: Array, largest: Array, preferred: int, most: int = WEIGHT_LIMIT) -> Array:
    """For each row, a number of steps to its largest weight that makes all weights whole, or 0.

    Of several such numbers, the largest that is at most `preferred` is taken.
    """
    levels = np.zeros_like(largest)
    unsettled = np.arange(len(rows))
    if _may_be_whole(rows, largest, most):
        fits = _lattice_levels(rows[:, :64] / largest, most)
        for count in (*range(preferred, 0, -1), *range(preferred + 1, most + 1)):
            tried = unsettled[fits[count - 1, unsettled]]
            exact = tried[_are_whole(rows[tried] / largest[tried] * count)]
            levels[exact], unsettled = count, np.setdiff1d(unsettled, exact)
    return levels


def _lattice_levels(fractions: Array, most: int) -> Array:
    """For each count from 1, whether each row holds only multiples of 1 / count."""
    return np.array([_are_whole(fractions * n) for n in range(1, most + 1)])


def _are_whole(rows: Array) -> Array:
    return np.asarray((np.abs(rows - np.rint(rows)) < 1e-3).all(axis=-1))


def _cluster_scales(rows: Array, finest: Array) -> Array:
    """The scales whose multiples come closest to the clusters.

    Rows that share their clusters share a scale, so that they share their integers too.
    """
    values, counts = palettes(rows)
    shared, members = np.unique(values, return_inverse=True)
    is_one_palette = len(shared) <= min(MOST_CLUSTERS + 1, int(np.count_nonzero(counts)) // 2)
    if is_one_palette:
        values, counts = shared[None], np.bincount(members.ravel(), counts.ravel())[None]
        finest = finest[rows.any(axis=1)].max(keepdims=True)
    finest = np.maximum(finest, _SMALLEST_SCALE)

    def error(stretch: Array) -> Array:
        steps = values / (finest * stretch)
        return np.asarray((counts * np.square((steps - np.rint(steps)) * stretch)).sum(axis=1))

    best = _STRETCHES[np.argmin([error(stretch) for stretch in _STRETCHES], axis=0)]
    return np.broadcast_to(finest * best[:, None], (len(rows), 1))
