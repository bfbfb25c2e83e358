"""Ops that rearrange elements, or that read, write or find them by index."""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import END, Builder, Size, ops
from moco_nb.canonical.registry import Ints
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.ir import Dim, TensorType, Value, dims
from moco_nb.ir.dims import fixed_sizes
from moco_nb.rewrite import Match, Replacement
from moco_nb.targets.fitting import gather_mirrored, merge_axes
from moco_nb.targets.legalizer import COMBINERS, Rules, TargetMatch
from moco_nb.targets.tflite.operands import holds_sizes, int32, ints
from moco_nb.targets.xnnpack.delegation import MOST_JOINED, is_worth_delegating

rules = Rules()
VIEWS = tfl["RESHAPE"], tfl["SQUEEZE"], tfl["EXPAND_DIMS"]
"""The operators that change only a tensor's shape."""


@rules.rule(ops.ShapeOf)
def shape(m: TargetMatch) -> Replacement:
    """SHAPE reads no elements, so it takes any dtype."""
    return m.write("SHAPE", *m.inputs, out_type=m.attrs["dtype"])


def _before_views(m: Match, x: Value) -> Value:
    while view := m.producer(x, *VIEWS):
        x = view.inputs[0]
    return x


@rules.rule(ops.Reshape, ops.Squeeze, ops.Unsqueeze)
def reshape(m: TargetMatch, b: Builder, x: Value) -> Replacement:
    """A constant shape is preferred, since it keeps the tensor static, and so in XNNPACK."""
    source, wanted = _before_views(m, x), m.output.type
    if wanted.shape is not None and source.type == wanted:
        return source
    if (target := fixed_sizes(wanted.shape)) is not None:
        return m.write("RESHAPE", source, ints(b, target))
    if m.node.op is ops.Reshape:
        return m.write("RESHAPE", source, int32(m, m.inputs[1]))
    if not m.has_kernel("SQUEEZE" if m.node.op is ops.Squeeze else "EXPAND_DIMS"):
        return None
    if m.node.op is ops.Squeeze:
        return m.write("SQUEEZE", x, squeeze_dims=m.attrs["axes"])
    *others, last = m.attrs["axes"]
    return m.write("EXPAND_DIMS", b.unsqueeze(x, others), ints(b, last))


rules.direct({ops.Transpose: "TRANSPOSE"}, "perm")


def _may_use(m: TargetMatch, operator: str) -> bool:
    """Between layers, a few float parts are better left to the operators that XNNPACK takes."""
    is_few = max(len(m.inputs), len(m.node.outputs)) <= MOST_JOINED
    is_avoided = m.profile.wants("concat_for_pack") and is_few and is_worth_delegating(m)
    return m.has_kernel(operator) and not (is_avoided and fixed_sizes(m.output.shape))


@rules.kernel({ops.Concat: "CONCATENATION"})
def concatenate(m: TargetMatch, *, axis: int) -> Replacement:
    """Parts that were each given a new axis are packed, which saves those reshapes."""
    if all(part.shape[axis] == 1 for part in m.inputs) and _may_use(m, "PACK"):
        shape = m.output.shape[:axis] + m.output.shape[axis + 1 :]
        items = [m.b.squeeze(x, [axis]) if x.const else _before_views(m, x) for x in m.inputs]
        if all(item.type.shape == shape for item in items):
            return m.write("PACK", *items, values_count=len(items), axis=axis)
    return m.write("CONCATENATION", *m.inputs, axis=axis)


@rules.kernel({ops.Split: lambda m: "SPLIT" if len(set(m.attrs["sizes"])) == 1 else "SPLIT_V"})
def split(m: TargetMatch, b: Builder, x: Value, *, axis: int, sizes: Ints) -> Replacement:
    """Parts that each lose the axis next are unpacked, which saves those reshapes."""
    if len(sizes) == 1:
        return m.inputs
    if 0 in sizes:
        return None
    if set(sizes) == {1} and _may_use(m, "UNPACK") and _are_squeezed(m):
        item = TensorType.of(x.dtype, x.shape[:axis] + x.shape[axis + 1 :])
        items = m.emit_all("UNPACK", [item] * len(sizes), x, num=len(sizes), axis=axis)
        return [b.unsqueeze(value, [axis]) for value in items]
    if m.operator == "SPLIT":
        return m.write("SPLIT", ints(b, axis), x, num_splits=len(sizes))
    return m.write("SPLIT_V", x, ints(b, sizes), ints(b, axis), num_splits=len(sizes))


def _are_squeezed(m: Match) -> bool:
    users = [user for value in m.node.outputs for user in m.graph.consumers.get(value, ())]
    are_views = all(user.op in (ops.Squeeze, ops.Reshape) for user in users)
    return are_views and {user.output.rank for user in users} == {m.output.rank - 1}


@rules.rule(ops.BroadcastTo)
def fill(m: TargetMatch, x: Value, sizes: Value) -> Replacement:
    """A broadcast that repeats nothing is a reshape, and one of a single element is a FILL."""
    if m.output.is_static and x.type.size == m.output.type.size:
        return m.b.reshape(x, m.output.static_shape)
    is_fill = x.type.size == 1 and m.has_kernel("FILL")
    return m.write("FILL", int32(m, sizes), m.b.scalar(x)) if is_fill else None


@rules.kernel({ops.BroadcastTo: "BROADCAST_TO"})
def broadcast_to(m: TargetMatch, x: Value, sizes: Value) -> Replacement:
    """A scalar becomes a vector first, which every runtime takes."""
    is_scalar = x.type.shape == () != m.output.type.shape
    return m.write("BROADCAST_TO", m.b.reshape(x, [1]) if is_scalar else x, int32(m, sizes))


@rules.kernel({ops.Tile: "TILE", ops.TopK: "TOPK_V2"})
def with_counts(m: TargetMatch, x: Value, counts: Value) -> Replacement:
    """The counts are an int32 operand. A scalar has no axis to repeat."""
    return m.write(m.operator, x, int32(m, counts)) if x.type.shape != () else x


@rules.kernel({ops.Reverse: "REVERSE_V2"})
def reverse(m: TargetMatch) -> Replacement:
    """Each axis gets an operator of its own, since older runtimes reverse only one."""
    *others, last = m.attrs["axes"]
    return m.write("REVERSE_V2", m.b.reverse(m.inputs[0], others), ints(m.b, [last]))


@rules.kernel({ops.Range: "RANGE"})
def count(m: TargetMatch, b: Builder, start: Value, stop: Value, step: Value) -> Replacement:
    """A range that would be empty may have to end where it starts."""
    if (clamps := m.profile.wants("clamp_empty_range")) and step.const:
        stop = (b.maximum if step.item > 0 else b.minimum)(stop, start)
    elif clamps:
        stop = b.where(b.greater(step, 0), b.maximum(stop, start), b.minimum(stop, start))
    return m.write("RANGE", start, stop, step)


_DEPTH_TRADES = {ops.DepthToSpace: "DEPTH_TO_SPACE", ops.SpaceToDepth: "SPACE_TO_DEPTH"}
rules.direct(_DEPTH_TRADES, block="block_size", channels_last=None)


@rules.kernel({ops.SpaceToBatch: "SPACE_TO_BATCH_ND", ops.BatchToSpace: "BATCH_TO_SPACE_ND"})
def trade_batch(m: TargetMatch, b: Builder, x: Value, *, blocks: Ints) -> Replacement:
    """The kernels take one or two spatial axes, each with a block size."""
    if x.rank not in (3, 4) or len(blocks) > x.rank - 2:
        return None
    blocks += (1,) * (x.rank - 2 - len(blocks))
    return m.write(m.operator, x, ints(b, blocks), ints(b, [[0, 0]] * len(blocks)))


def _constant_bounds(m: TargetMatch) -> list[tuple[int, int, int]] | None:
    """The start, stop and step of each axis, within int32 and counted from the front."""
    x, begin, end = m.inputs
    if not (begin.const and end.const):
        return None
    nothing = 0, 0, 2 if m.profile.wants("strided_empty_slice") else 1

    def normal(size: Dim, *bounds: int) -> tuple[int, int, int]:
        start, stop, step = map(within_int32, bounds)
        if not isinstance(size, int):
            return nothing if stop == 0 and step > 0 else (start, stop, step)
        taken = range(size)[start:stop:step]
        if len(taken) < 2:
            return (taken.start, taken.start + 1, 1) if taken else nothing
        return taken.start, taken.stop if taken.stop >= 0 else -END, step

    return list(map(normal, x.shape, begin.ints, end.ints, m.attrs["steps"]))


def within_int32(number: int) -> int:
    """A slice's bound or step. Past these limits, all mean the same."""
    return max(-END, min(number, END))


def _computed_bounds(m: Match, bounds: Value) -> Value:
    """The bounds as int32. One past either end means that end, so it is clipped, not wrapped."""
    fits = bounds.dtype == "int32" or holds_sizes(bounds)
    return int32(m, bounds if fits else m.b.clip(bounds, -END, END))


@rules.kernel({ops.Slice: "SLICE"})
def slice_(m: TargetMatch, x: Value) -> Replacement:
    """SLICE takes constant sizes and no steps. Of a dynamic size, it can only take all."""
    if not (axes := _constant_bounds(m)) or any(step != 1 for _, _, step in axes):
        return None
    if not all(isinstance(size, int) or cut == (0, END, 1) for size, cut in zip(x.shape, axes)):
        return None
    sizes = [-1 if stop == END else stop - start for start, stop, _ in axes]
    return m.write("SLICE", x, ints(m.b, [start for start, _, _ in axes]), ints(m.b, sizes))


@rules.kernel({ops.Slice: "STRIDED_SLICE"})
def strided_slice(m: TargetMatch, b: Builder, x: Value) -> Replacement:
    """A mask says which axes run to their end."""
    if (axes := _constant_bounds(m)) is None:
        begin, end = (_computed_bounds(m, value) for value in m.inputs[1:])
        steps = ints(b, list(map(within_int32, m.attrs["steps"])))
        return m.write("STRIDED_SLICE", x, begin, end, steps)
    to_end = [stop == (END if step > 0 else -END) for _, stop, step in axes]
    axes = [(start, 0 if ends else stop, step) for (start, stop, step), ends in zip(axes, to_end)]
    bounds = (ints(b, column) for column in zip(*axes))
    mask = sum(ends << axis for axis, ends in enumerate(to_end))
    return m.write("STRIDED_SLICE", x, *bounds, end_mask=mask) if axes else x


@rules.rule(ops.Slice)
def gather_computed_slice(m: Match, b: Builder, x: Value, begin: Value, end: Value) -> Replacement:
    """Where no kernel takes computed bounds, each such axis is a gather over a range."""
    if begin.const and end.const:
        return None
    starts, ends = (b.elements(_computed_bounds(m, value)) for value in (begin, end))
    for axis, (start, stop, step) in enumerate(zip(starts, ends, m.attrs["steps"])):
        if isinstance(start, Value) or isinstance(stop, Value):
            x = gather_slice(b, x, axis, start, stop, step)
        elif (start, stop, step) != (0, END, 1):
            x = b.slice_axis(x, axis, start, stop, step)
    return [x]


def gather_slice(b: Builder, x: Value, axis: int, start: Size, stop: Size, step: int) -> Value:
    """A slice of one axis, as a gather over a range."""
    size, shift = b.dim(x, axis), -(step < 0)
    bounds = (b.wrap_indices(b.const(bound), size) for bound in (start, stop))
    first, last = (b.minimum(b.maximum(n, shift), size + shift) for n in bounds)
    return b.gather(x, b.range(first, last, step), axis)


def mirrors_twice(x: Value, pads: Value, mode: str) -> bool:
    """Whether a padding is longer than a static axis that it mirrors."""
    axes, edge = zip(x.type.shape or (), pads.array.max(1, initial=0)), mode == "reflect"
    return mode != "constant" and any(isinstance(n, int) and k > max(n - edge, 0) for n, k in axes)


@rules.rule(ops.Pad)
def gather_long_mirror(m: Match, x: Value, pads: Value, *, mode: str) -> Replacement:
    """MIRROR_PAD reflects only once, so a longer padding is gathered by a table of indices."""
    is_long = mode != "constant" and pads.const and mirrors_twice(x, pads, mode)
    return gather_mirrored(m.b, x, pads, mode) if is_long else None


def _pad_operator(m: Match) -> str:
    """PAD fills a quantised tensor with its zero point, where Canonical fills it with 0."""
    x, _, fill = m.inputs
    if m.attrs["mode"] != "constant":
        return "MIRROR_PAD"
    return "PADV2" if fill or x.type.quantization else "PAD"


@rules.kernel({ops.Pad: _pad_operator})
def pad(m: TargetMatch, x: Value, pads: Value, fill: Value | None) -> Replacement:
    """A scalar has no axis to pad."""
    if not x.rank:
        return [x]
    if m.operator == "MIRROR_PAD":
        return m.write("MIRROR_PAD", x, int32(m, pads), mode=m.attrs["mode"].upper())
    if m.operator == "PAD":
        return m.write("PAD", x, int32(m, pads))
    fill = fill or Value.constant(np.zeros((), x.dtype), quantization=x.type.quantization)
    return m.write("PADV2", x, int32(m, pads), fill)


@rules.rule(ops.Pad)
def gather_mirror(m: Match, b: Builder, x: Value, pads: Value, *, mode: str) -> Replacement:
    """The decomposition's slices are empty where an amount is zero, and kernels fail on that."""
    if mode == "constant" or pads.const:
        return None
    amounts, repeats_edge = b.elements(pads), int(mode == "symmetric")
    for axis, (before, after) in enumerate(zip(amounts[::2], amounts[1::2])):
        size = b.dim(x, axis)
        at = b.range(-before, size + after)
        at = b.maximum(at, -repeats_edge - at)
        x = b.gather(x, b.minimum(at, size * 2 + (repeats_edge - 2) - at), axis)
    return [x]


def _indices(m: Match, indices: Value) -> Value:
    """The kernels take computed int64 indices as they are. All others become int32."""
    return indices if indices.dtype == "int64" and not indices.const else int32(m, indices)


@rules.rule(ops.Gather)
def pick_sizes(m: TargetMatch, x: Value, indices: Value) -> Replacement:
    """Neighbouring entries of a shape are a slice, for runtimes that cannot gather its dtype."""
    is_listed = len(x.type.shape or ()) == 1 and indices.const and indices.rank <= 1
    if not is_listed or m.has_kernel("GATHER") or not m.has_kernel("STRIDED_SLICE"):
        return None
    positions = indices.ints
    if not positions or positions != list(range(max(positions[0], 0), positions[-1] + 1)):
        return None
    part = m.b.slice_axis(x, 0, positions[0], positions[-1] + 1)
    return m.b.reshape(part, m.output.static_shape)


@rules.kernel({ops.Gather: "GATHER"})
def gather(m: TargetMatch, x: Value, indices: Value) -> Replacement:
    """The axis and the batch axes are options of the same names."""
    if m.output.dtype == "string" and m.output.rank != indices.rank:
        return m.fail("GATHER takes strings only from a vector")
    return m.write("GATHER", x, _indices(m, indices), **m.attrs)


@rules.kernel({ops.GatherND: "GATHER_ND"})
def gather_nd(m: TargetMatch, b: Builder, x: Value, indices: Value) -> Replacement:
    """An index of no coordinates names the whole tensor, which the kernel does not take."""
    if indices.shape[-1] == 0:
        return b.broadcast_to(x, [*b.dims(indices)[:-1], *b.dims(x)])
    return m.write("GATHER_ND", x, _indices(m, indices))


@rules.kernel({ops.UpdateSlice: "DYNAMIC_UPDATE_SLICE"})
def update_slice(m: TargetMatch, x: Value, update: Value, begin: Value) -> Replacement:
    """Updating a scalar replaces it."""
    return m.write("DYNAMIC_UPDATE_SLICE", x, update, int32(m, begin)) if x.rank else update


def as_rows(m: Match) -> tuple[Value, Value, Value]:
    """The matched ScatterND on a table that has a row for each place that an index can name.

    Gives the table, the row of each update, and the updates.
    """
    b, (x, indices, updates) = m.b, m.inputs
    depth = indices.static_dim(-1)
    rows = merge_axes(b, x, [range(depth), range(depth, x.rank)])
    places = b.reshape(b.flat_indices(int32(m, indices), b.dims(x)[:depth]), [-1])
    return rows, places, b.reshape(updates, [b.dim(places, 0), b.dim(rows, 1)])


@rules.emulation(ops.ScatterND, dtypes={"float32", "int32", "int64"})
def scatter(m: TargetMatch, b: Builder, x: Value, *, combine: str) -> Replacement:
    """The segment operators and SCATTER_ND each combine the updates of one row."""
    (rows, places, updates), sizes = as_rows(m), b.dims(x)
    if combine == "replace":
        count = b.dim(rows, 0)
        last = _last_update(m, places, count)
        source = b.where(b.less(last, 0), b.range(0, count), last + count)
        result = b.gather(b.concat([rows, updates], 0), source)
    elif x.dtype != "int64" or combine == "add":
        result = _combine_segments(m, rows, places, updates)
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


def _combine_segments(m: TargetMatch, rows: Value, places: Value, updates: Value) -> Value:
    b, count, how = m.b, m.b.dim(rows, 0), m.attrs["combine"]
    if how == "add":
        operands = b.unsqueeze(places, [1]), updates, b.shape(rows)
        sums = m.emit("SCATTER_ND", rows.dtype, rows.shape, *operands)
        return sums if rows.const and not rows.array.any() else rows + sums
    gathered = _segments(m, "PROD" if how == "mul" else how.upper(), updates, places, count)
    combined = b.apply(COMBINERS[how], rows, gathered)
    if how == "mul" or rows.dtype != "float32":
        return combined
    # An empty segment gives the largest finite number, which would replace an infinity.
    return b.where(b.less(b.unsqueeze(_last_update(m, places, count), [1]), 0), rows, combined)


def _combine_one_by_one(b: Builder, rows: Value, places: Value, updates: Value, how: str) -> Value:
    """A loop over the updates, for int64, which the segment operators do not take."""

    def step(b: Builder, i: Value, rows: Value) -> list[Value]:
        place = b.gather(places, i)
        row = b.apply(COMBINERS[how], b.gather(rows, place), b.gather(updates, i))
        return [i + 1, b.update_slice(rows, b.unsqueeze(row, [0]), [place, 0])]

    count = b.dim(places, 0)
    return b.while_loop(lambda b, i, _: b.less(i, count), step, [b.const(0), rows])[1]


@rules.rule(ops.NonZero)
def nonzero(m: TargetMatch) -> Replacement:
    """With one operand, WHERE lists the coordinates."""
    return m.write("WHERE", *m.inputs)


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
