"""Merges runs of ops that only move data."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from operator import mul

import numpy as np

from moco_nb.canonical import Builder, ops
from moco_nb.ir import Dim, Node, Shape, Value, dims
from moco_nb.ir.dims import fixed_sizes
from moco_nb.ir.sharing import SMALL
from moco_nb.passes.matching import REDUCTIONS, RESHAPES
from moco_nb.rewrite import Match, Replacement, RulePass

Perm = tuple[int, ...]

merge_reshapes = RulePass("merge_reshapes", "Makes one reshape of several, with a fixed shape.")
merge_transposes = RulePass("merge_transposes", "Makes one transpose of several.")
merge_concats = RulePass("merge_concats", "Merges concats with each other, and with slices.")
_MOST_MERGED_PARTS = 64


def compose(first: Sequence[int], then: Sequence[int]) -> Perm:
    """The permutation of one transpose that does the work of these two."""
    return tuple([first[axis] for axis in then])


def inverse(perm: Sequence[int]) -> Perm:
    """The permutation that undoes this one."""
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


def moves_only_units(shape: Shape, perm: Sequence[int]) -> bool:
    """Whether a transpose moves only axes of size 1, so that a reshape could do it."""
    order = [axis for axis in perm if shape[axis] != 1]
    return order == sorted(order)


def reshape_to(b: Builder, x: Value, shape: Sequence[Dim]) -> Value | None:
    """`x` in this shape, or None if the shape is too dynamic to be written as a constant."""
    if x.type.shape == tuple(shape):
        return x
    sizes = fixed_sizes(shape)
    return None if sizes is None else b.reshape(x, sizes)


@merge_reshapes.rule(*RESHAPES)
def reshape_of_reshape(m: Match) -> Replacement:
    if not (inner := m.producer(0, *RESHAPES)):
        return None
    merged = reshape_to(m.b, inner.inputs[0], m.output.shape)
    return m.redo(inner.inputs[0]) if not merged and m.node.op is ops.Reshape else merged


@merge_reshapes.rule(*RESHAPES)
def reshaped_reduction(m: Match) -> Replacement:
    """A reduction can keep or drop its axes itself."""
    if not (reduction := m.sole_producer(0, *REDUCTIONS)):
        return None
    other_form = m.b.redo(reduction, keepdims=not reduction.attrs["keepdims"])
    return other_form if other_form.shape == m.output.shape else None


@merge_reshapes.rule(ops.Reshape)
def known_shape(m: Match) -> Replacement:
    """A shape with at most one dynamic size need not be computed at run time."""
    return None if m.inputs[1].const else reshape_to(m.b, m.inputs[0], m.output.shape)


@merge_transposes.rule(ops.Transpose)
def transpose_of_transpose(m: Match) -> Replacement:
    if inner := m.producer(0, ops.Transpose):
        return m.b.transpose(inner.inputs[0], compose(inner.attrs["perm"], m.attrs["perm"]))
    return None


@merge_transposes.rule(ops.Transpose)
def transposes_around_reshape(m: Match) -> Replacement:
    """Merges two transposes if the reshape between them only splits or joins adjacent axes.

    A channel shuffle is an example.
    """
    reshape = m.sole_producer(0, *RESHAPES)
    if not reshape or not (inner := m.fusable_producer(reshape.inputs[0], ops.Transpose)):
        return None
    x, first, last = inner.inputs[0], inner.attrs["perm"], m.attrs["perm"]
    if swapped := _reshape_first(x.shape, first, reshape.output.shape):
        reshaped = reshape_to(m.b, x, swapped[0])
        return reshaped and m.b.transpose(reshaped, compose(swapped[1], last))
    if swapped := _reshape_first(m.output.shape, inverse(last), inner.output.shape):
        moved = m.b.transpose(x, compose(first, inverse(swapped[1])))
        return reshape_to(m.b, moved, m.output.shape)
    return m.fail(f"the reshape after Transpose {inner.name!r} mixes the axes that both move")


def _reshape_first(shape: Shape, perm: Perm, target: Shape) -> tuple[Shape, Perm] | None:
    """A reshape and then a transpose that do what transposing and then reshaping does.

    The transpose moves runs of adjacent axes. Each run must begin where an axis of `target` does,
    and both are told by the product of the sizes before them.
    """
    axes = [axis for axis in perm if shape[axis] != 1]
    products = accumulate([shape[axis] for axis in axes], mul, initial=1)
    before = dict(zip(sorted(axes)[1:], sorted(axes)))
    runs = {p: a for p, a, last in zip(products, axes, [-1, *axes]) if before.get(a) != last}
    sources = [-1]  # For each axis of `target`, the first axis of its run.
    for size, product in zip(target, accumulate(target, mul, initial=1)):
        sources.append(sources[-1] if size == 1 else runs.pop(product, sources[-1]))
    if runs or dims.product(shape) != dims.product(target):
        return None
    order = sorted(range(len(target)), key=lambda axis: sources[axis + 1])
    return tuple(target[axis] for axis in order), inverse(order)


@merge_transposes.rule(ops.Reshape)
def swap_between_reshapes(m: Match) -> Replacement:
    """Matrices need not be put in one stack to be transposed, as PyTorch's attention does."""
    swap = m.sole_producer(0, ops.Transpose)
    stack = swap and swap.attrs["perm"] == (0, 2, 1) and m.producer(swap.inputs[0], ops.Reshape)
    if not swap or not stack or (x := stack.inputs[0]).rank < 3:
        return None
    *batch, rows, columns = x.shape
    is_same = stack.output.shape[1:] == (rows, columns) and m.output.shape == (
        *batch,
        columns,
        rows,
    )
    return m.b.move_axis(x, -1, -2) if is_same else None


@merge_transposes.rule(ops.MatMul)
def transposed_operand(m: Match) -> Replacement:
    """A matrix product can transpose its second operand itself."""
    if not (inner := m.fusable_producer(1, ops.Transpose)):
        return None
    rank = inner.output.rank
    if inner.attrs["perm"] != (*range(rank - 2), rank - 1, rank - 2):
        return m.fail(f"Transpose {inner.name!r} does more than swap the last two axes")
    return m.redo(m.inputs[0], inner.inputs[0], transpose_y=not m.attrs["transpose_y"])


@merge_concats.rule(ops.Concat)
def nested_concat(m: Match) -> Replacement:
    axis, parts = m.attrs["axis"], list[Value]()
    for part in m.inputs:
        inner = m.sole_producer(part, ops.Concat)
        if inner and inner.attrs["axis"] == axis and len(inner.inputs) < _MOST_MERGED_PARTS:
            parts += inner.inputs
        elif part.shape[axis] != 0:
            parts.append(part)
    return m.b.concat(parts, axis) if parts and tuple(parts) != m.inputs else None


@merge_concats.rule(ops.Split)
def split_of_concat(m: Match) -> Replacement:
    inner, axis = m.producer(0, ops.Concat), m.attrs["axis"]
    if not inner or inner.attrs["axis"] != axis:
        return None
    return inner.inputs if tuple(p.shape[axis] for p in inner.inputs) == m.attrs["sizes"] else None


@merge_concats.rule(ops.Slice)
def slice_of_concat(m: Match) -> Replacement:
    if not (inner := m.producer(0, ops.Concat)) or set(m.attrs["steps"]) != {1}:
        return None
    axis = inner.attrs["axis"]
    begin = range(inner.output.static_dim(axis))[m.inputs[1].ints[axis] :].start
    part = m.cached(_parts_by_start, inner).get(begin)
    return (part,) if part and part.shape == m.output.shape else None


def _parts_by_start(concat: Node) -> dict[int, Value]:
    sizes = (part.static_dim(concat.attrs["axis"]) for part in concat.inputs)
    return dict(zip(accumulate(sizes, initial=0), concat.inputs))


@merge_concats.rule(ops.ScatterND)
def slice_assignment(m: Match) -> Replacement:
    """PyTorch exports `x[:, a:b] = y` as a scatter with a table of every element's coordinates."""
    x, indices, updates = m.inputs
    if m.attrs["combine"] != "replace" or not indices.const or indices.const.size <= SMALL:
        return None
    *block, depth = indices.static_shape
    axes = [axis for axis, (size, whole) in enumerate(zip(block, x.shape)) if size != whole]
    if len(block) != depth or len(axes) > 1:
        return None
    table, axis = indices.array, min(axes, default=0)
    start, expected = int(table.flat[axis]), np.moveaxis(np.indices(block), 0, -1)
    expected[..., axis] += start
    if not 0 <= start <= x.static_dim(axis) - block[axis] or (table != expected).any():
        return None
    before, after = m.b.slice_axis(x, axis, 0, start), m.b.slice_axis(x, axis, start + block[axis])
    return m.b.concat([before, updates, after], axis)
