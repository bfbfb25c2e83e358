"""Ops that read, write or find elements by index."""

from __future__ import annotations

from moco_nb.canonical import Builder, ops
from moco_nb.ir import TensorType, Value
from moco_nb.rewrite import Replacement
from moco_nb.targets.onnx.site import Site, writes

_COMBINERS = {
    "add": (16, ops.Add),
    "mul": (16, ops.Mul),
    "max": (18, ops.Maximum),
    "min": (18, ops.Minimum),
}
"""The first opset that scatters in this way, and the op that does it for one update."""


def _indices(t: Site, indices: Value) -> Value:
    return indices if indices.dtype == "int32" else t.int64(indices)


@writes(ops.Gather)
def gather(t: Site, x: Value, indices: Value, *, axis: int, batch_dims: int) -> Replacement:
    if not batch_dims:
        return t.become("Gather", x, _indices(t, indices), axis=axis)
    if axis == batch_dims:
        return t.become("GatherND", x, t.b.unsqueeze(t.int64(indices), [-1]), batch_dims=axis)
    return None


@writes(ops.GatherND)
def gather_nd(t: Site, x: Value, indices: Value) -> Replacement:
    return None if indices.shape[-1] == 0 else t.become("GatherND", x, t.int64(indices))


@writes(ops.GatherElements)
def gather_elements(t: Site, x: Value, indices: Value, *, axis: int) -> Replacement:
    return t.become("GatherElements", x, _indices(t, indices), axis=axis)


@writes(ops.ScatterND)
def scatter_nd(t: Site, x: Value, indices: Value, updates: Value, *, combine: str) -> Replacement:
    if combine == "replace":
        return t.become("ScatterND", x, t.int64(indices), updates)
    first_opset, op = _COMBINERS[combine]
    if t.opset >= first_opset:
        return t.become("ScatterND", x, t.int64(indices), updates, reduction=combine)
    depth, count = indices.static_dim(-1), t.b.product(t.b.dims(indices)[:-1])
    places = t.b.reshape(indices, [count, 1, depth])
    rows = t.b.reshape(updates, [count, 1, *t.b.dims(x)[depth:]])

    def step(b: Builder, i: Value, x: Value) -> list[Value]:
        place = b.gather(places, i)
        combined = b.apply(op, b.gather_nd(x, place), b.gather(rows, i))
        return [i + 1, b.scatter_nd(x, place, combined)]

    return t.b.while_loop(lambda b, i, _: b.less(i, count), step, [t.b.const(0), x])[1]


@writes(ops.UpdateSlice)
def update_slice(t: Site, x: Value, update: Value, begin: Value) -> Replacement:
    """Scatters whole rows of the trailing axes that the block fills."""
    b = t.b
    depth = max((i + 1 for i in range(x.rank) if x.shape[i] != update.shape[i]), default=0)
    if not depth:
        return update
    sizes = b.dims(update)[:depth]
    grid = [
        b.broadcast_to(b.along(b.range(0, size), axis, depth), sizes)
        for axis, size in enumerate(sizes)
    ]
    corner = t.int64(b.slice_axis(begin, 0, 0, depth))
    return b.scatter_nd(x, t.int64(b.stack(grid, -1)) + corner, update)


@writes(ops.NonZero)
def nonzero(t: Site, x: Value) -> Replacement:
    if not x.rank:
        return t.b.slice_axis(t.b.nonzero(t.b.unsqueeze(x, [0])), 1, 0, 0)
    return t.b.transpose(t.emit("NonZero", "int64", t.output.shape[::-1], x), (1, 0))


@writes(ops.TopK)
def top_k(t: Site, x: Value, k: Value) -> Replacement:
    types = t.output.type, TensorType.of("int64", t.output.type.shape)
    values, indices = t.emit_all("TopK", types, x, t.b.reshape(t.int64(k), [1]), axis=-1)
    return values, t.b.cast(indices, "int32")


@writes(ops.NonMaxSuppression)
def non_max_suppression(
    t: Site, boxes: Value, scores: Value, most: Value, *thresholds: Value
) -> Replacement:
    b = t.b
    floats = (b.cast(x, "float32") for x in (boxes, scores, *thresholds))
    boxes, scores, iou, least = map(b.at_rank, floats, (3, 3, 1, 1))
    operands = boxes, scores, b.at_rank(t.int64(most), 1), iou, least
    rows = t.emit("NonMaxSuppression", "int64", (*t.output.shape, 3), *operands)
    return b.cast(b.gather(rows, 2, 1), "int32")
