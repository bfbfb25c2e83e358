"""Ops that read, write or find elements by index."""

from __future__ import annotations

from moco_nb.canonical import Builder, ops
from moco_nb.ir import TensorType, Value
from moco_nb.rewrite import Replacement
from moco_nb.targets.legalizer import Rules, TargetMatch
from moco_nb.targets.onnx.operands import int64

rules = Rules()

_COMBINERS = {
    "add": (16, ops.Add),
    "mul": (16, ops.Mul),
    "max": (18, ops.Maximum),
    "min": (18, ops.Minimum),
}
"""The first opset that scatters in this way, and the op that does it for one update."""


def _indices(m: TargetMatch, indices: Value) -> Value:
    return indices if indices.dtype == "int32" else int64(m, indices)


@rules.kernel({ops.Gather: "Gather"})
def gather(m: TargetMatch) -> Replacement:
    """Only GatherND has batch axes, and they must be followed by the gathered one."""
    (x, indices), axis, batch_dims = m.inputs, m.attrs["axis"], m.attrs["batch_dims"]
    if not batch_dims:
        return m.write("Gather", x, _indices(m, indices), axis=axis)
    if axis == batch_dims:
        return m.write("GatherND", x, m.b.unsqueeze(int64(m, indices), [-1]), batch_dims=axis)
    return None


@rules.kernel({ops.GatherND: "GatherND"})
def gather_nd(m: TargetMatch) -> Replacement:
    """An index of no coordinates is left to the decomposition."""
    x, indices = m.inputs
    return None if indices.shape[-1] == 0 else m.write("GatherND", x, int64(m, indices))


@rules.kernel({ops.GatherElements: "GatherElements"})
def gather_elements(m: TargetMatch) -> Replacement:
    """The indices may stay int32."""
    (x, indices), axis = m.inputs, m.attrs["axis"]
    return m.write("GatherElements", x, _indices(m, indices), axis=axis)


@rules.kernel({ops.ScatterND: "ScatterND"})
def scatter_nd(m: TargetMatch) -> Replacement:
    """Before the opset that can combine updates in this way, a loop applies them one by one."""
    (x, indices, updates), combine = m.inputs, m.attrs["combine"]
    if combine == "replace":
        return m.write("ScatterND", x, int64(m, indices), updates)
    first_opset, op = _COMBINERS[combine]
    if m.opset >= first_opset:
        return m.write("ScatterND", x, int64(m, indices), updates, reduction=combine)
    depth, count = indices.static_dim(-1), m.b.product(m.b.dims(indices)[:-1])
    places = m.b.reshape(indices, [count, 1, depth])
    rows = m.b.reshape(updates, [count, 1, *m.b.dims(x)[depth:]])

    def step(b: Builder, i: Value, x: Value) -> list[Value]:
        place = b.gather(places, i)
        combined = b.apply(op, b.gather_nd(x, place), b.gather(rows, i))
        return [i + 1, b.scatter_nd(x, place, combined)]

    return m.b.while_loop(lambda b, i, _: b.less(i, count), step, [m.b.const(0), x])[1]


@rules.rule(ops.UpdateSlice)
def update_slice(m: TargetMatch) -> Replacement:
    """Scatters whole rows of the trailing axes that the block fills."""
    b, (x, update, begin) = m.b, m.inputs
    depth = max((i + 1 for i in range(x.rank) if x.shape[i] != update.shape[i]), default=0)
    if not depth:
        return [update]
    sizes = b.dims(update)[:depth]
    coordinates = [
        b.broadcast_to(b.along(b.range(0, size), axis, depth), sizes)
        for axis, size in enumerate(sizes)
    ]
    corner = int64(m, b.slice_axis(begin, 0, 0, depth))
    return b.scatter_nd(x, int64(m, b.stack(coordinates, -1)) + corner, update)


@rules.rule(ops.NonZero)
def nonzero(m: TargetMatch) -> Replacement:
    """NonZero gives a row for each axis, where Canonical has a row for each element."""
    return m.b.transpose(m.emit("NonZero", "int64", m.output.shape[::-1], *m.inputs), (1, 0))


@rules.kernel({ops.TopK: "TopK"})
def top_k(m: TargetMatch) -> Replacement:
    """TopK takes its count as a vector, and gives int64 indices."""
    x, k = m.inputs
    types = m.output.type, TensorType.of("int64", m.output.type.shape)
    values, indices = m.emit_all("TopK", types, x, m.b.reshape(int64(m, k), [1]), axis=-1)
    return values, m.b.cast(indices, "int32")


@rules.rule(ops.NonMaxSuppression)
def non_max_suppression(m: TargetMatch) -> Replacement:
    """The operator has axes for the batch and the class, and takes only float32."""
    b, (boxes, scores, most, *thresholds) = m.b, m.inputs
    floats = (b.cast(x, "float32") for x in (boxes, scores, *thresholds))
    boxes, scores, iou, least = map(b.at_rank, floats, (3, 3, 1, 1))
    operands = boxes, scores, b.at_rank(int64(m, most), 1), iou, least
    rows = m.emit("NonMaxSuppression", "int64", (*m.output.shape, 3), *operands)
    return b.cast(b.gather(rows, 2, 1), "int32")
