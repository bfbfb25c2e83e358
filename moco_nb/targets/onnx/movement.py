"""Ops that rearrange elements."""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import END, ops
from moco_nb.canonical.reshaping import sizes_in
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.ir import Dim, Value, dims
from moco_nb.ir.dtypes import FLOATS
from moco_nb.rewrite import Replacement
from moco_nb.targets.legalizer import Rules, TargetMatch
from moco_nb.targets.onnx.operands import int64, transposed
from moco_nb.targets.onnx.quantization import has_plain_parameters

rules = Rules()

_LONGEST_TABLE = 2**16


@rules.kernel({ops.ShapeOf: "Shape"})
def shape_of(m: TargetMatch) -> Replacement:
    """Reads the integers behind a DequantizeLinear, which the runtime can then fuse away."""
    (x,), dtype = m.inputs, m.attrs["dtype"]
    if dequantize := m.producer(x, onnx["DequantizeLinear"]):
        x = dequantize.inputs[0]
    return m.b.cast(m.emit("Shape", "int64", m.output.shape, x), dtype)


def _fixed_target(x: Value, shape: Value) -> list[Dim] | None:
    """The new shape in numbers alone, where 0 keeps a size and -1 stands for the rest."""
    if not shape.const and shape.elements is None:
        return None
    sizes, old = sizes_in(shape), x.type.shape or ()
    target = [
        0 if not isinstance(d, int) and old[i : i + 1] == (d,) else d for i, d in enumerate(sizes)
    ]
    rest = [d for d in target if not isinstance(d, int) or d == -1]
    # An unnamed size, such as a count of detections, may be zero, and then -1 is ambiguous.
    may_be_empty = not all(map(dims.knowledge, sizes))
    if 0 in sizes or len(rest) > 1 or (may_be_empty and rest not in ([], [-1])):
        return None
    return [d if isinstance(d, int) else -1 for d in target]


@rules.kernel({ops.Reshape: "Reshape"})
def reshape(m: TargetMatch) -> Replacement:
    """A constant shape is preferred. Only from opset 14 can a computed 0 mean zero."""
    x, shape = m.inputs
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


@rules.kernel({ops.Squeeze: "Squeeze", ops.Unsqueeze: "Unsqueeze"})
def unit_axes(m: TargetMatch) -> Replacement:
    """The axes are an operand."""
    return m.write(m.operator, *m.inputs, int64(m, m.attrs["axes"]))


@rules.kernel({ops.BroadcastTo: "Expand", ops.Tile: "Tile"})
def repeat(m: TargetMatch) -> Replacement:
    """The sizes are an int64 operand."""
    x, sizes = m.inputs
    if (
        m.output.type.size == 0
        and m.output.is_static
        and m.profile.wants("empty_result_as_constant")
    ):
        return m.b.const(np.empty(m.output.static_shape), x.dtype)
    return m.write(m.operator, x, int64(m, sizes))


@rules.kernel({ops.Transpose: "Transpose"})
def transpose(m: TargetMatch) -> Replacement:
    """Transposes merge, and one of dequantised weights is applied to the stored ones."""
    (x,), perm = m.inputs, m.attrs["perm"]
    if inner := m.producer(x, onnx["Transpose"]):
        return m.b.transpose(inner.inputs[0], [inner.attrs["perm"][axis] for axis in perm])
    stored = m.producer(x, onnx["DequantizeLinear"]) or m.producer(x, onnx["Cast"])
    # Blockwise scales would have to move too, and onnxruntime would then round a product's data.
    if (
        stored
        and stored.inputs[0].const
        and (stored.op.name == "Cast" or has_plain_parameters(stored))
    ):
        attrs = {key: perm.index(n) if key == "axis" else n for key, n in stored.attrs.items()}
        weights = transposed(m, stored.inputs[0], perm)
        return m.become(stored.op, weights, *stored.inputs[1:], **attrs)
    return m.write("Transpose", x, perm=perm)


@rules.kernel({ops.Split: "Split"})
def split(m: TargetMatch) -> Replacement:
    """The sizes are an operand."""
    return m.write("Split", *m.inputs, int64(m, m.attrs["sizes"]), axis=m.attrs["axis"])


def _constant_bounds(size: Dim, start: int, stop: int, step: int) -> tuple[int, int, int] | None:
    """Bounds that mean in ONNX what these mean in Python. None if they take everything."""
    if isinstance(size, int):
        taken = range(size)[start:stop:step]
        if taken == range(size):
            return None
        return (taken.start, taken.stop if taken.stop >= 0 else -END, step) if taken else (0, 0, 1)
    if step == 1 and start == 0 and stop >= END:
        return None
    return start, stop if step > 0 else min(stop, END - 1), step


@rules.kernel({ops.Slice: "Slice"})
def slice_(m: TargetMatch) -> Replacement:
    """Backward slices need care with their bounds.

    ONNX moves a start that is before the first element onto it, and onnxruntime takes the largest
    integer as an end to mean the smallest.
    """
    (x, begin, end), steps = m.inputs, m.attrs["steps"]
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
def pad(m: TargetMatch) -> Replacement:
    """Pad has no symmetric mode and reflects only once, so a table of indices may stand in."""
    b, (x, pads, fill), mode = m.b, m.inputs, m.attrs["mode"]
    if pads.const and not pads.array.any():
        return [x]
    if mode == "symmetric" and pads.const and pads.array.max() == 1:
        mode = "edge"
    if mode in ("symmetric", "reflect") and pads.const:
        padded = [(i, x.shape[i], pair) for i, pair in enumerate(pads.array) if pair.any()]
        fixed = [(i, size, pair) for i, size, pair in padded if isinstance(size, int)]
        wraps = any(pair.max() >= size for _, size, pair in fixed)
        is_short = all(size > 0 and size + pair.sum() <= _LONGEST_TABLE for _, size, pair in fixed)
        if len(fixed) == len(padded) and is_short and (wraps or mode == "symmetric"):
            for axis, size, pair in fixed:
                x = b.gather(x, np.pad(np.arange(size), pair, mode), axis)
            return [x]
    if mode == "symmetric":
        return None
    amounts = int64(m, b.reshape(b.transpose(pads, (1, 0)), [-1]))
    return m.write("Pad", x, amounts, *filter(None, [fill]), mode=mode)


@rules.kernel({ops.Range: "Range"})
def range_(m: TargetMatch) -> Replacement:
    """A float range may have to be computed from a range of integers, to match the source's."""
    b, (start, stop, step) = m.b, m.inputs
    if start.dtype not in FLOATS or not m.profile.wants("count_float_range"):
        return m.write("Range", *m.inputs)
    count = b.cast(b.ceil((stop - start) / step), "int64")
    return b.add(start, b.cast(b.range(0, count), start.dtype) * step)


@rules.rule(ops.DepthToSpace, ops.SpaceToDepth)
def blocks(m: TargetMatch) -> Replacement:
    """Without a kernel, a reshape and a transpose are faster than a cast would be."""
    if m.attrs["channels_last"] or not m.has_kernel(m.node.op.name):
        return None
    return m.write(m.node.op.name, *m.inputs, blocksize=m.attrs["block"])
