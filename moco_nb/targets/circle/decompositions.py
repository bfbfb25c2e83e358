"""Canonical ops whose TFLite operator onert lacks, or computes wrongly at some ranks."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from moco_nb.canonical import END, ops
from moco_nb.ir import Op, Value
from moco_nb.rewrite import Legalizer, Match, Replacement, Rule
from moco_nb.rewrite.passes import decompose
from moco_nb.targets.tflite import kernels as tflite
from moco_nb.targets.tflite.broadcasting import at_lower_rank
from moco_nb.targets.tflite.convolution import (
    as_convolution,
    as_matrix_product,
    each_group,
    window_of,
)
from moco_nb.targets.tflite.elementwise import built_in
from moco_nb.targets.tflite.kernels import on_middle_axis

_HIGHEST_RANK = 4


class CircleLegalizer(Legalizer):
    """Its own rules come first, then TFLite's."""

    def rules_for(self, op: Op) -> Sequence[Rule]:
        inherited = tflite.legalize.rules_for(op)
        return (
            [tflite.empty_tensors, *self.rules[op], *inherited] if op in self.rules else inherited
        )


legalize = CircleLegalizer("legalize", "Turns each op into Circle's operators.", "circle")
legalize.rule(ops.HardSwish, ops.LogSoftmax, ops.LocalResponseNorm, ops.GatherND)(decompose)


@legalize.rule(ops.Pad)
def gather_computed_mirror(m: Match) -> Replacement:
    """Slices would be empty where an amount is zero, and RANGE fails on that."""
    b, (x, pads, _), mode = m.b, m.inputs, m.attrs["mode"]
    if mode == "constant" or pads.const:
        return None
    amounts, repeats_edge = b.elements(pads), int(mode == "symmetric")
    for axis, (before, after) in enumerate(zip(amounts[::2], amounts[1::2])):
        size = b.dim(x, axis)
        at = b.range(-before, size + after)
        at = b.maximum(at, -repeats_edge - at)
        x = b.gather(x, b.minimum(at, size * 2 + (repeats_edge - 2) - at), axis)
    return [x]


@legalize.rule(ops.Ceil, ops.PRelu, ops.Resize, ops.Split, ops.Pad, ops.Gather)
def decompose_some_forms(m: Match) -> Replacement:
    match m.node.op.name:
        case "Ceil":
            lacks_kernel = m.output.dtype == "float32"
        case "PRelu":
            lacks_kernel = not (m.inputs[1].const and m.inputs[1].type.size == 1)
        case "Split":
            lacks_kernel = len(set(m.attrs["sizes"])) > 1
        case "Gather":
            lacks_kernel = m.attrs["batch_dims"] > 0
        case _:
            lacks_kernel = m.attrs["mode"] in ("nearest", "reflect", "symmetric")
    return decompose(m) if lacks_kernel else None


@legalize.rule(ops.DepthToSpace, ops.SpaceToDepth, ops.SpaceToBatch, ops.BatchToSpace)
def decompose_open(m: Match) -> Replacement:
    """These kernels are set up before the open sizes are known."""
    is_static = all(value.is_static for value in (m.inputs[0], *m.graph.inputs))
    return None if is_static else decompose(m)


@legalize.rule(ops.SpaceToBatch, ops.BatchToSpace)
def decompose_unless_image(m: Match) -> Replacement:
    return None if m.output.rank == _HIGHEST_RANK else decompose(m)


@legalize.rule(ops.MatMul)
def constant_on_the_right(m: Match) -> Replacement:
    b, (x, y) = m.b, m.inputs
    if not x.const or y.const:
        return None
    swapped = b.matmul(y, x, not m.attrs["transpose_y"], not m.attrs["transpose_x"])
    return b.move_axis(swapped, -1, -2)


@legalize.rule(ops.Conv)
def convolution(m: Match) -> Replacement:
    x, weights, _ = m.inputs
    if m.attrs["groups"] > 1 and (weights.shape[-1] != 1 or x.rank > _HIGHEST_RANK):
        return each_group(m)
    return as_matrix_product(m, window_of(m)) if x.rank > _HIGHEST_RANK else None


@legalize.rule(ops.Conv)
def pad_input_as_large_as_kernel(m: Match) -> Replacement:
    """The kernel takes such an input for a single window, unless it is padded in front."""
    b, (x, *others), window, padding = m.b, m.inputs, window_of(m), m.attrs["padding"]
    zeros = ((0, 0),) * len(window.kernel)
    axes = zip(x.shape[1:-1], window.kernel)
    if padding == zeros or any(isinstance(size, int) and size != k for size, k in axes):
        return None
    if (2, 1) not in zip(window.kernel, window.strides):
        return None
    padded = b.pad(x, [(0, 0), *b.window_pads(x, window, padding, True), (0, 0)])
    return m.redo(padded, *others, padding=zeros)


@legalize.rule(ops.TransposedConv)
def transposed_convolution(m: Match) -> Replacement:
    return as_convolution(m, window_of(m))


@legalize.rule(ops.Sign)
def sign(m: Match) -> Replacement:
    b, (x,) = m.b, m.inputs
    return (
        b.where(b.greater(x, 0), b.const(1, x.dtype), b.where(b.less(x, 0), -1, x))
        if x.dtype == "float32"
        else None
    )


@legalize.rule(ops.Rsqrt)
def reciprocal_root(m: Match) -> Replacement:
    """Unlike XNNPACK's, onert's kernel is right at zero."""
    return built_in(m) if m.output.dtype == "float32" else None


@legalize.rule(ops.ReduceMin)
def least(m: Match) -> Replacement:
    b, (x,) = m.b, m.inputs
    return -b.apply(ops.ReduceMax, b.neg(x), **m.attrs) if x.dtype == "float32" else None


@legalize.rule(ops.UpdateSlice)
def update_row(m: Match) -> Replacement:
    """How a recurrent layer's loop collects its outputs."""
    b, (x, update, begin) = m.b, m.inputs
    if not x.rank or update.shape != (1, *x.shape[1:]):
        return None
    rows = b.range(0, b.dim(x, 0))
    is_written = b.equal(rows, b.cast(b.slice_axis(begin, 0, 0, 1), "int32"))
    return b.where(b.along(is_written, 0, x.rank), update, x)


@legalize.rule(ops.MatMul)
def multiply_at_lower_rank(m: Match) -> Replacement:
    if m.output.rank <= _HIGHEST_RANK:
        return None
    return at_lower_rank(m.b, m.redo, m.inputs, m.output.shape, _HIGHEST_RANK, 2)


@legalize.rule(ops.BroadcastTo)
def tile_at_high_rank(m: Match) -> Replacement:
    if m.output.rank <= _HIGHEST_RANK:
        return None
    b, x = m.b, m.b.at_rank(m.inputs[0], m.output.rank)
    return b.tile(x, b.floor_div(b.cast(m.inputs[1], "int32"), b.maximum(b.shape(x), 1)))


@legalize.rule(ops.Slice)
def gather_computed_slice(m: Match) -> Replacement:
    """STRIDED_SLICE crashes unless its bounds are constants."""
    b, (x, begin, end) = m.b, m.inputs
    if begin.const and end.const:
        return None
    starts, ends = (
        b.elements(
            b.cast(b.clip(v, -END, END), "int32")
            if v.dtype == "int64" and v.elements is None
            else v
        )
        for v in (begin, end)
    )
    for axis, (start, stop, step) in enumerate(zip(starts, ends, m.attrs["steps"])):
        if isinstance(start, Value) or isinstance(stop, Value):
            size, shift = b.dim(x, axis), -(step < 0)
            bounds = (b.wrap_indices(b.const(bound), size) for bound in (start, stop))
            first, last = (b.minimum(b.maximum(n, shift), size + shift) for n in bounds)
            x = b.gather(x, b.range(first, last, step), axis)
        elif (start, stop, step) != (0, END, 1):
            x = b.slice_axis(x, axis, start, stop, step)
    return [x]


@legalize.rule(ops.Slice)
def slice_each_axis(m: Match) -> Replacement:
    b, (x, begin, end) = m.b, m.inputs
    if x.rank <= _HIGHEST_RANK:
        return None
    for axis, bounds in enumerate(zip(b.elements(begin), b.elements(end), m.attrs["steps"])):
        if bounds != (0, END, 1):
            x = on_middle_axis(
                b,
                x,
                axis,
                partial(b.slice_axis, axis=1, begin=bounds[0], end=bounds[1], step=bounds[2]),
            )
    return [x]


@legalize.rule(ops.Pad)
def pad_each_axis(m: Match) -> Replacement:
    b, (x, pads, fill) = m.b, m.inputs
    if x.rank <= _HIGHEST_RANK:
        return None
    amounts = b.elements(pads)
    for axis, pair in enumerate(zip(amounts[::2], amounts[1::2])):
        if pair != (0, 0):
            x = on_middle_axis(b, x, axis, partial(b.pad, pads=[(0, 0), pair, (0, 0)], fill=fill))
    return [x]


@legalize.rule(
    ops.ReduceSum, ops.ReduceProd, ops.ReduceMean, ops.ReduceMax, ops.ReduceAny, ops.ReduceAll
)
def reduce_in_place(m: Match) -> Replacement:
    """An image can lose only its height and width together, and no rank is above an image's."""
    b, (x,), axes = m.b, m.inputs, m.attrs["axes"]
    if m.node.op is ops.ReduceMean and x.dtype != "float32":
        return None  # a mean of truncated means would differ; it becomes a sum first
    if x.rank > _HIGHEST_RANK:
        for axis in axes:
            x = on_middle_axis(b, x, axis, partial(m.redo, axes=(1,), keepdims=True))
    elif x.rank == _HIGHEST_RANK and not m.attrs["keepdims"] and axes != (1, 2):
        x = m.redo(x, keepdims=True)
    else:
        return None
    return x if m.attrs["keepdims"] else b.squeeze(x, axes)
