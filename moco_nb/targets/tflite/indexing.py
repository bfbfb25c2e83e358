"""Ops that read, write or find elements by index."""

from __future__ import annotations

from moco_nb.canonical import Builder, Size, ops
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.errors import Unsupported
from moco_nb.ir import TensorType, Value, dims
from moco_nb.rewrite import Match, Replacement
from moco_nb.targets.tflite.kernels import (
    FLOAT,
    MOVABLE,
    NUMBERS,
    NUMBERS_32,
    emit,
    int32,
    kernel,
    legalize,
    merge_axes,
)

_HIGHEST_UPDATE_RANK = 8
_GATHERABLE = MOVABLE | {"bool", "int16", "string"}
_TARGET_AND_UPDATES = slice(0, None, 2)
_COMBINERS = {"add": ops.Add, "mul": ops.Mul, "max": ops.Maximum, "min": ops.Minimum}


def _indices(m: Match) -> Value:
    indices: Value = m.inputs[1]
    return indices if indices.dtype == "int64" and not indices.const else int32(m, indices)


@kernel(ops.Gather, dtypes=_GATHERABLE)
def gather(m: Match) -> Replacement:
    if m.output.dtype == "string" and m.output.rank != m.inputs[1].rank:
        return None  # strings are gathered only from a vector
    return m.become(tfl["GATHER"], m.inputs[0], _indices(m), **m.attrs)


@kernel(ops.GatherND, dtypes=_GATHERABLE)
def gather_nd(m: Match) -> Replacement:
    b, (x, indices) = m.b, m.inputs
    if indices.shape[-1] == 0:
        return b.broadcast_to(x, [*b.dims(indices)[:-1], *b.dims(x)])
    return m.become(tfl["GATHER_ND"], x, _indices(m))


@kernel(ops.UpdateSlice, dtypes=NUMBERS | {"bool"}, data=slice(2))
def update_slice(m: Match) -> Replacement:
    x, update, begin = m.inputs
    if x.rank > _HIGHEST_UPDATE_RANK:
        b, last = m.b, _HIGHEST_UPDATE_RANK - 1
        if x.shape[last:] != update.shape[last:]:
            raise Unsupported(f"TFLite updates a slice on only the first {last} of {x.rank} axes")
        # The update spans the later axes whole, as an item of a list does, so they can be one.
        groups = [*([axis] for axis in range(last)), range(last, x.rank)]
        target, block = (merge_axes(b, value, groups) for value in (x, update))
        updated = b.update_slice(target, block, [*b.elements(begin)[:last], 0])
        return b.reshape(updated, b.shape(x))
    return m.become(tfl["DYNAMIC_UPDATE_SLICE"], x, update, int32(m, begin)) if x.rank else update


@kernel(ops.ScatterND, dtypes=NUMBERS, data=_TARGET_AND_UPDATES)
def scatter(m: Match) -> Replacement:
    """Every form works on a table with a row for each place that an index can name."""
    b, (x, indices, updates), combine = m.b, m.inputs, m.attrs["combine"]
    depth, sizes = indices.static_dim(-1), b.dims(x)
    rows = merge_axes(b, x, [range(depth), range(depth, x.rank)])
    places = b.reshape(b.flat_indices(int32(m, indices), sizes[:depth]), [-1])
    updates = b.reshape(updates, [b.dim(places, 0), b.dim(rows, 1)])
    if combine == "replace":
        count = b.dim(rows, 0)
        last = _last_update(b, places, count)
        source = b.where(b.less(last, 0), b.range(0, count), last + count)
        result = b.gather(b.concat([rows, updates], 0), source)
    elif x.dtype in NUMBERS_32 or combine == "add":
        result = _combine_segments(b, rows, places, updates, combine)
    else:
        result = _combine_one_by_one(b, rows, places, updates, combine)
    return b.reshape(result, sizes)


def _segments(b: Builder, kind: str, data: Value, places: Value, count: Size) -> Value:
    shape = (count if isinstance(count, int) else dims.unknown(), *data.shape[1:])
    name = f"UNSORTED_SEGMENT_{kind}"
    return emit(b, name, data, places, b.const(count), dtype=data.dtype, shape=shape)


def _last_update(b: Builder, places: Value, count: Size) -> Value:
    """For each row, the last update that names it, or a negative number."""
    order = b.range(0, b.dim(places, 0))
    if places.const and isinstance(count, int):
        last = b.scatter_nd(b.fill([count], -1, "int32"), b.unsqueeze(places, [1]), order)
        if last.const:
            return last
    return _segments(b, "MAX", order, places, count)


def _combine_segments(b: Builder, rows: Value, places: Value, updates: Value, how: str) -> Value:
    count = b.dim(rows, 0)
    if how == "add":
        operands = b.unsqueeze(places, [1]), updates, b.shape(rows)
        sums = emit(b, "SCATTER_ND", *operands, dtype=rows.dtype, shape=rows.shape)
        return sums if _is_zero(rows) else rows + sums
    gathered = _segments(b, "PROD" if how == "mul" else how.upper(), updates, places, count)
    combined = b.apply(_COMBINERS[how], rows, gathered)
    if how == "mul" or rows.dtype not in FLOAT:
        return combined
    # An empty segment gives the largest finite number, which would replace an infinity.
    return b.where(b.less(b.unsqueeze(_last_update(b, places, count), [1]), 0), rows, combined)


def _is_zero(value: Value) -> bool:
    return value.const is not None and not value.array.any()


def _combine_one_by_one(b: Builder, rows: Value, places: Value, updates: Value, how: str) -> Value:
    def step(b: Builder, i: Value, rows: Value) -> list[Value]:
        place = b.gather(places, i)
        row = b.apply(_COMBINERS[how], b.gather(rows, place), b.gather(updates, i))
        return [i + 1, b.update_slice(rows, b.unsqueeze(row, [0]), [place, 0])]

    count = b.dim(places, 0)
    return b.while_loop(lambda b, i, _: b.less(i, count), step, [b.const(0), rows])[1]


@legalize.rule(ops.NonZero)
def nonzero(m: Match) -> Replacement:
    b, (x,) = m.b, m.inputs
    if x.type.shape == ():
        return b.slice_axis(m.redo(b.reshape(x, [1])), 1, 0, 0)
    return m.become(tfl["WHERE"], x)


@kernel(ops.TopK, dtypes=NUMBERS)
def top_k(m: Match) -> Replacement:
    return m.become(tfl["TOPK_V2"], m.inputs[0], int32(m, m.inputs[1]))


@kernel(ops.NonMaxSuppression, dtypes=FLOAT)
def non_max_suppression(m: Match) -> Replacement:
    """The kernel breaks ties at random, so it is given each box's rank as its score."""
    b, (boxes, scores, most, overlap, least) = m.b, m.inputs
    count = b.dim(scores, 0)
    falling, order = b.top_k(scores, count)
    ranks = b.where(b.greater(falling, least), b.cast(b.range(count, 0, -1), "float32"), 0)
    boxes = _with_area(b, b.gather(boxes, order), b.less(overlap, 1))
    # It also drops a box whose overlap equals the limit, so the limit becomes the next float.
    overlap = b.minimum(overlap + b.maximum(b.mul(overlap, 1.001 * 2**-24), 1e-37), 1)
    most = b.clip(b.minimum(int32(m, most), count), 0, 2**31 - 1)
    room = most.item if most.const else dims.unknown()
    chosen, found = b.emit_typed(
        tfl["NON_MAX_SUPPRESSION_V4"],
        [boxes, ranks, most, overlap, b.const(0.5)],
        {},
        [TensorType.of("int32", (room,)), TensorType.of("int32", ())],
    )
    return b.gather(order, b.slice_axis(chosen, 0, 0, found))


def _with_area(b: Builder, boxes: Value, can_suppress: Value) -> Value:
    """Puts a box that overlaps no other in the place of each that cannot suppress one.

    The kernel chooses a box again and again until its overlap with itself suppresses it.
    """
    top, left, bottom, right = b.split(boxes, 1, 4)
    has_area = b.greater(b.abs((bottom - top) * (right - left)), 1e-37)
    beyond = b.reduce_max(b.abs(boxes)) * 2 + 1
    row = b.unsqueeze(b.cast(b.range(0, b.dim(boxes, 0)), "float32"), [1])
    apart = b.mul(b.add(row, [0, 0, 1, 0]), [1, 0, 1, 0]) + b.mul(beyond, [0, 1, 0, 2])
    return b.where(b.logical_and(has_area, can_suppress), boxes, apart)
