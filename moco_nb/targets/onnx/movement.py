"""Ops that rearrange elements, or that read, write or find them by index."""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import END, Builder, ops
from moco_nb.canonical.registry import Ints
from moco_nb.canonical.reshaping import sizes_in
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.ir import Dim, TensorType, Value, dims
from moco_nb.ir.dtypes import FLOATS
from moco_nb.rewrite import Replacement
from moco_nb.targets.fitting import gather_mirrored
from moco_nb.targets.legalizer import COMBINERS, Rules, TargetMatch
from moco_nb.targets.onnx.operands import int64, transposed
from moco_nb.targets.onnx.quantization import has_plain_parameters

rules = Rules()
_LONGEST_TABLE = 2**16
_FIRST_OPSET_TO_COMBINE = {"replace": 11, "add": 16, "mul": 16, "max": 18, "min": 18}


@rules.kernel({ops.ShapeOf: "Shape"})
def shape_of(m: TargetMatch, x: Value, *, dtype: str) -> Replacement:
    """Reads the integers behind a DequantizeLinear, which the runtime can then fuse away."""
    if dequantize := m.producer(x, onnx["DequantizeLinear"]):
        x = dequantize.inputs[0]
    return m.b.cast(m.emit("Shape", "int64", m.output.shape, x), dtype)


def _fixed_target(x: Value, shape: Value) -> list[Dim] | None:
    """The new shape in numbers alone, where 0 keeps a size and -1 stands for the rest."""
    if not shape.const and shape.elements is None:
        return None
    sizes, old = sizes_in(shape), dict(enumerate(x.type.shape or ()))
    target = [0 if not isinstance(d, int) and old.get(i) == d else d for i, d in enumerate(sizes)]
    rest = [d for d in target if not isinstance(d, int) or d == -1]
    # An unnamed size, such as a count of detections, may be zero, and then -1 is ambiguous.
    may_be_empty = not all(map(dims.knowledge, sizes))
    if 0 in sizes or len(rest) > 1 or (may_be_empty and rest not in ([], [-1])):
        return None
    return [d if isinstance(d, int) else -1 for d in target]


@rules.kernel({ops.Reshape: "Reshape"})
def reshape(m: TargetMatch, x: Value, shape: Value) -> Replacement:
    """A constant shape is preferred. Only from opset 14 can a computed 0 mean zero."""
    if (target := _fixed_target(x, shape)) is not None:
        return m.write("Reshape", x, m.b.const(target, "int64"))
    if m.opset >= 14:
        return m.write("Reshape", x, int64(m, shape), allowzero=1)
    # Here a zero keeps the old size, so an empty tensor first takes the zeros of its new shape.
    b, shape = m.b, int64(m, shape)
    if isinstance(size := x.type.size, int) and size:
        return m.write("Reshape", x, shape)
    is_zero = b.equal(shape, 0)
    flat = m.emit("Reshape", x.dtype, (dims.unknown(),), x, int64(m, [-1]))
    row = b.unsqueeze(flat, range(m.output.rank - 1))
    return m.write("Reshape", b.tile(row, b.cast(b.logical_not(is_zero), "int64")), shape)


rules.direct({ops.Squeeze: "Squeeze", ops.Unsqueeze: "Unsqueeze"}, "axes")
rules.direct({ops.Split: "Split"}, "sizes")


@rules.kernel({ops.BroadcastTo: "Expand", ops.Tile: "Tile"})
def repeat(m: TargetMatch, x: Value, sizes: Value) -> Replacement:
    """The sizes are an int64 operand."""
    is_empty = m.output.type.size == 0 and m.output.is_static
    if is_empty and m.profile.wants("empty_result_as_constant"):
        return m.b.const(np.empty(m.output.static_shape), x.dtype)
    return m.write(m.operator, x, int64(m, sizes))


@rules.kernel({ops.Transpose: "Transpose"})
def transpose(m: TargetMatch, x: Value, *, perm: Ints) -> Replacement:
    """Transposes merge, and one of dequantised weights is applied to the stored ones."""
    if inner := m.producer(x, onnx["Transpose"]):
        return m.b.transpose(inner.inputs[0], [inner.attrs["perm"][axis] for axis in perm])
    stored = m.producer(x, onnx["DequantizeLinear"]) or m.producer(x, onnx["Cast"])
    # Blockwise scales would have to move too, and onnxruntime would then round a product's data.
    is_plain = stored and (stored.op.name == "Cast" or has_plain_parameters(stored))
    if stored and stored.inputs[0].const and is_plain:
        attrs = {key: perm.index(n) if key == "axis" else n for key, n in stored.attrs.items()}
        weights = transposed(m, stored.inputs[0], perm)
        return m.become(stored.op, weights, *stored.inputs[1:], **attrs)
    return m.write("Transpose", x, perm=perm)


def _constant_bounds(size: Dim, start: int, stop: int, step: int) -> tuple[int, int, int] | None:
    """Bounds that mean in ONNX what these mean in Python. None if they take everything."""
    if isinstance(size, int):
        taken = range(size)[start:stop:step]
        if taken == range(size):
            return None
        return (taken.start, taken.stop if taken.stop >= 0 else -END, step) if taken else (0, 0, 1)
    is_whole = step == 1 and start == 0 and stop >= END
    return None if is_whole else (start, stop if step > 0 else min(stop, END - 1), step)


@rules.kernel({ops.Slice: "Slice"})
def slice_(m: TargetMatch, x: Value, begin: Value, end: Value, *, steps: Ints) -> Replacement:
    """Backward slices need care with their bounds.

    ONNX moves a start that is before the first element onto it, and onnxruntime takes the largest
    integer as an end to mean the smallest.
    """
    if begin.const and end.const:
        sizes = x.type.shape or [dims.unknown()] * len(steps)
        given = list(zip(sizes, begin.ints, end.ints, steps))
        if all(isinstance(n, int) or step > 0 or start >= -1 for n, start, _, step in given):
            cuts = {axis: cut for axis, row in enumerate(given) if (cut := _constant_bounds(*row))}
            if not cuts:
                return [x]
            starts, stops, strides = zip(*cuts.values())
            operands = [starts, stops, list(cuts), *[strides] * (set(strides) != {1})]
            return m.write("Slice", x, *[int64(m, each) for each in operands])
    b, begin, end = m.b, int64(m, begin), int64(m, end)
    if min(steps) < 0:
        is_before = b.less(begin + b.shape(x, "int64"), 0)
        is_empty = b.logical_and(is_before, np.less(steps, 0))
        end = b.where(is_empty, 0, b.minimum(end, END - 1))
    operands = [list(range(len(steps))), steps] if set(steps) != {1} else []
    return m.write("Slice", x, begin, end, *[int64(m, each) for each in operands])


@rules.kernel({ops.Pad: "Pad"})
def pad(m: TargetMatch, x: Value, pads: Value, fill: Value | None, *, mode: str) -> Replacement:
    """Pad has no symmetric mode and reflects only once, so a table of indices may stand in."""
    if pads.const and not pads.array.any():
        return [x]
    if mode == "symmetric" and pads.const and pads.array.max() == 1:
        mode = "edge"
    if mode in ("symmetric", "reflect") and pads.const:
        padded = [(size, pair) for size, pair in zip(x.shape, pads.array.tolist()) if any(pair)]
        static = [(size, pair) for size, pair in padded if isinstance(size, int)]
        needs = (mode == "symmetric" and static == padded) or any(max(p) >= n for n, p in static)
        if needs and all(0 < size <= _LONGEST_TABLE - sum(pair) for size, pair in static):
            return gather_mirrored(m.b, x, pads, mode)
    if mode == "symmetric":
        return None
    amounts = int64(m, m.b.reshape(m.b.transpose(pads, (1, 0)), [-1]))
    return m.write("Pad", x, amounts, *filter(None, [fill]), mode=mode)


@rules.kernel({ops.Range: "Range"})
def range_(m: TargetMatch, b: Builder, start: Value, stop: Value, step: Value) -> Replacement:
    """A float range may have to be computed from a range of integers, to match the source's."""
    if start.dtype not in FLOATS or not m.profile.wants("count_float_range"):
        return m.write("Range", *m.inputs)
    count = b.cast(b.ceil((stop - start) / step), "int64")
    return b.add(start, b.cast(b.range(0, count), start.dtype) * step)


@rules.rule(ops.DepthToSpace, ops.SpaceToDepth)
def blocks(m: TargetMatch, x: Value, *, block: int, channels_last: bool) -> Replacement:
    """Without a kernel, a reshape and a transpose are faster than a cast would be."""
    is_native = not channels_last and m.has_kernel(m.node.op.name)
    return m.write(m.node.op.name, x, blocksize=block) if is_native else None


def _indices(m: TargetMatch, indices: Value) -> Value:
    return indices if indices.dtype == "int32" else int64(m, indices)


@rules.kernel({ops.Gather: "Gather"})
def gather(m: TargetMatch, x: Value, indices: Value, *, axis: int, batch_dims: int) -> Replacement:
    """Only GatherND has batch axes, and they must be followed by the gathered one."""
    if not batch_dims:
        return m.write("Gather", x, _indices(m, indices), axis=axis)
    if axis == batch_dims:
        return m.write("GatherND", x, m.b.unsqueeze(int64(m, indices), [-1]), batch_dims=axis)
    return None


@rules.kernel({ops.GatherND: "GatherND"})
def gather_nd(m: TargetMatch, x: Value, indices: Value) -> Replacement:
    """An index of no coordinates is left to the decomposition."""
    return None if indices.shape[-1] == 0 else m.write("GatherND", x, int64(m, indices))


@rules.kernel({ops.GatherElements: "GatherElements"})
def gather_elements(m: TargetMatch, x: Value, indices: Value, *, axis: int) -> Replacement:
    """The indices may stay int32."""
    return m.write("GatherElements", x, _indices(m, indices), axis=axis)


@rules.kernel({ops.ScatterND: "ScatterND"})
def scatter_nd(m: TargetMatch, x: Value, indices: Value, updates: Value) -> Replacement:
    """Before the opset that can combine updates in this way, a loop applies them one by one."""
    b, combine = m.b, m.attrs["combine"]
    if m.opset >= _FIRST_OPSET_TO_COMBINE[combine]:
        attrs = {} if combine == "replace" else {"reduction": combine}
        return m.write("ScatterND", x, int64(m, indices), updates, **attrs)
    depth, count = indices.static_dim(-1), b.product(b.dims(indices)[:-1])
    places = b.reshape(indices, [count, 1, depth])
    rows = b.reshape(updates, [count, 1, *b.dims(x)[depth:]])

    def step(b: Builder, i: Value, x: Value) -> list[Value]:
        place = b.gather(places, i)
        combined = b.apply(COMBINERS[combine], b.gather_nd(x, place), b.gather(rows, i))
        return [i + 1, b.scatter_nd(x, place, combined)]

    return b.while_loop(lambda b, i, _: b.less(i, count), step, [b.const(0), x])[1]


@rules.rule(ops.UpdateSlice)
def update_slice(m: TargetMatch, b: Builder, x: Value, update: Value, begin: Value) -> Replacement:
    """Scatters whole rows of the trailing axes that the block fills."""
    depth = max((i + 1 for i in range(x.rank) if x.shape[i] != update.shape[i]), default=0)
    if not depth:
        return [update]
    sizes = b.dims(update)[:depth]
    lines = (b.along(b.range(0, size), axis, depth) for axis, size in enumerate(sizes))
    coordinates = [b.broadcast_to(line, sizes) for line in lines]
    corner = int64(m, b.slice_axis(begin, 0, 0, depth))
    return b.scatter_nd(x, int64(m, b.stack(coordinates, -1)) + corner, update)


@rules.rule(ops.NonZero)
def nonzero(m: TargetMatch) -> Replacement:
    """NonZero gives a row for each axis, where Canonical has a row for each element."""
    return m.b.transpose(m.emit("NonZero", "int64", m.output.shape[::-1], *m.inputs), (1, 0))


@rules.kernel({ops.TopK: "TopK"})
def top_k(m: TargetMatch, x: Value, k: Value) -> Replacement:
    """TopK takes its count as a vector, and gives int64 indices."""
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
