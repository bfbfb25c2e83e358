"""Ops that read, write or find elements by index."""

from __future__ import annotations

from moco_nb.canonical import Builder, Size, ops
from moco_nb.ir import TensorType, Value, dims
from moco_nb.rewrite import Match, Replacement
from moco_nb.targets.legalizer import Rules, TargetMatch
from moco_nb.targets.ranks import merge_axes
from moco_nb.targets.tflite.operands import int32

rules = Rules()
_COMBINERS = {"add": ops.Add, "mul": ops.Mul, "max": ops.Maximum, "min": ops.Minimum}


def _indices(m: Match) -> Value:
    """The kernels take computed int64 indices as they are. All others become int32."""
    indices: Value = m.inputs[1]
    return indices if indices.dtype == "int64" and not indices.const else int32(m, indices)


@rules.rule(ops.Gather)
def pick_sizes(m: TargetMatch) -> Replacement:
    """Neighbouring entries of a shape are a slice, for runtimes that cannot gather its dtype."""
    x, indices = m.inputs
    if len(x.type.shape or ()) != 1 or not indices.const or indices.rank > 1:
        return None
    if m.has_kernel("GATHER") or not m.has_kernel("STRIDED_SLICE"):
        return None
    positions = indices.ints
    if not positions or positions != list(range(max(positions[0], 0), positions[-1] + 1)):
        return None
    part = m.b.slice_axis(x, 0, positions[0], positions[-1] + 1)
    return m.b.reshape(part, m.output.static_shape)


@rules.kernel({ops.Gather: "GATHER"})
def gather(m: TargetMatch) -> Replacement:
    """The axis and the batch axes are options of the same names."""
    if m.output.dtype == "string" and m.output.rank != m.inputs[1].rank:
        return m.fail("GATHER takes strings only from a vector")
    return m.write("GATHER", m.inputs[0], _indices(m), **m.attrs)


@rules.kernel({ops.GatherND: "GATHER_ND"})
def gather_nd(m: TargetMatch) -> Replacement:
    """An index of no coordinates names the whole tensor, which the kernel does not take."""
    b, (x, indices) = m.b, m.inputs
    if indices.shape[-1] == 0:
        return b.broadcast_to(x, [*b.dims(indices)[:-1], *b.dims(x)])
    return m.write("GATHER_ND", x, _indices(m))


@rules.rule(ops.UpdateSlice)
def update_row(m: TargetMatch) -> Replacement:
    """Without a kernel, a mask writes one whole row, as a recurrent layer's loop needs."""
    b, (x, update, begin) = m.b, m.inputs
    if m.profile.has_kernel("DYNAMIC_UPDATE_SLICE", "float32"):
        return None
    if not x.rank or update.shape != (1, *x.shape[1:]):
        return None
    rows = b.range(0, b.dim(x, 0))
    is_written = b.equal(rows, b.cast(b.slice_axis(begin, 0, 0, 1), "int32"))
    return b.where(b.along(is_written, 0, x.rank), update, x)


@rules.kernel({ops.UpdateSlice: "DYNAMIC_UPDATE_SLICE"})
def update_slice(m: TargetMatch) -> Replacement:
    """Updating a scalar replaces it."""
    x, update, begin = m.inputs
    return m.write("DYNAMIC_UPDATE_SLICE", x, update, int32(m, begin)) if x.rank else update


@rules.emulation(ops.ScatterND, dtypes={"float32", "int32", "int64"})
def scatter(m: TargetMatch) -> Replacement:
    """Every form works on a table with a row for each place that an index can name."""
    b, (x, indices, updates), combine = m.b, m.inputs, m.attrs["combine"]
    depth, sizes = indices.static_dim(-1), b.dims(x)
    rows = merge_axes(b, x, [range(depth), range(depth, x.rank)])
    places = b.reshape(b.flat_indices(int32(m, indices), sizes[:depth]), [-1])
    updates = b.reshape(updates, [b.dim(places, 0), b.dim(rows, 1)])
    if combine == "replace":
        count = b.dim(rows, 0)
        last = _last_update(m, places, count)
        source = b.where(b.less(last, 0), b.range(0, count), last + count)
        result = b.gather(b.concat([rows, updates], 0), source)
    elif x.dtype != "int64" or combine == "add":
        result = _combine_segments(m, rows, places, updates, combine)
    else:
        result = _combine_one_by_one(b, rows, places, updates, combine)
    return b.reshape(result, sizes)


def _segments(m: TargetMatch, kind: str, data: Value, places: Value, count: Size) -> Value:
    shape = (count if isinstance(count, int) else dims.unknown(), *data.shape[1:])
    return m.emit(f"UNSORTED_SEGMENT_{kind}", data.dtype, shape, data, places, m.b.const(count))


def _last_update(m: TargetMatch, places: Value, count: Size) -> Value:
    """For each row, the last update that names it, or a negative number."""
    b, order = m.b, m.b.range(0, m.b.dim(places, 0))
    if places.const and isinstance(count, int):
        last = b.scatter_nd(b.fill([count], -1, "int32"), b.unsqueeze(places, [1]), order)
        if last.const:
            return last
    return _segments(m, "MAX", order, places, count)


def _combine_segments(
    m: TargetMatch, rows: Value, places: Value, updates: Value, how: str
) -> Value:
    b, count = m.b, m.b.dim(rows, 0)
    if how == "add":
        operands = b.unsqueeze(places, [1]), updates, b.shape(rows)
        sums = m.emit("SCATTER_ND", rows.dtype, rows.shape, *operands)
        return sums if rows.const and not rows.array.any() else rows + sums
    gathered = _segments(m, "PROD" if how == "mul" else how.upper(), updates, places, count)
    combined = b.apply(_COMBINERS[how], rows, gathered)
    if how == "mul" or rows.dtype != "float32":
        return combined
    # An empty segment gives the largest finite number, which would replace an infinity.
    return b.where(b.less(b.unsqueeze(_last_update(m, places, count), [1]), 0), rows, combined)


def _combine_one_by_one(b: Builder, rows: Value, places: Value, updates: Value, how: str) -> Value:
    """A loop over the updates, for int64, which the segment operators do not take."""

    def step(b: Builder, i: Value, rows: Value) -> list[Value]:
        place = b.gather(places, i)
        row = b.apply(_COMBINERS[how], b.gather(rows, place), b.gather(updates, i))
        return [i + 1, b.update_slice(rows, b.unsqueeze(row, [0]), [place, 0])]

    count = b.dim(places, 0)
    return b.while_loop(lambda b, i, _: b.less(i, count), step, [b.const(0), rows])[1]


@rules.rule(ops.NonZero)
def nonzero(m: TargetMatch) -> Replacement:
    """With one operand, WHERE lists the coordinates."""
    return m.write("WHERE", *m.inputs)


@rules.kernel({ops.TopK: "TOPK_V2"})
def top_k(m: TargetMatch) -> Replacement:
    """The count is an int32 operand."""
    return m.write("TOPK_V2", m.inputs[0], int32(m, m.inputs[1]))


@rules.kernel({ops.NonMaxSuppression: "NON_MAX_SUPPRESSION_V4"})
def non_max_suppression(m: TargetMatch) -> Replacement:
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
    types = TensorType.of("int32", (room,)), TensorType.of("int32", ())
    chosen, found = m.emit_all(m.operator, types, boxes, ranks, most, overlap, b.const(0.5))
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
