"""Gathers and scatters of windows, which start at the coordinates in a tensor of indices."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from moco_nb.canonical import Builder, Size, ops, require
from moco_nb.canonical.indexing import Combine
from moco_nb.canonical.lowerings.control import Regions
from moco_nb.canonical.lowerings.elementwise import clamp
from moco_nb.canonical.lowerings.operands import Ints, arange, known_elements
from moco_nb.dialects.stablehlo.dialect import stablehlo
from moco_nb.dialects.stablehlo.lower.movement import moves
from moco_nb.dialects.stablehlo.lower.operands import from_order, others
from moco_nb.dialects.stablehlo.lower.regions import combiner
from moco_nb.errors import Unsupported
from moco_nb.ir import Op, Value

_COMBINES: dict[Op | None, Combine] = {
    ops.Identity: "replace", ops.Add: "add", ops.Mul: "mul", ops.Maximum: "max", ops.Minimum: "min",
    ops.Or: "max", ops.And: "min",
}  # fmt: skip


class _Windows(NamedTuple):
    """Where windows lie in an operand whose `indexed` axes have been moved first and merged."""

    indexed: list[int]
    whole: list[int]
    """The other axes, which every window spans."""
    places: Value
    """For each window, and each of its elements along `indexed`, a row of the merged axes."""
    is_inside: Value
    """Whether the window was inside the operand without being moved."""

    def rows(self, b: Builder, x: Value) -> Value:
        """The operand with its indexed axes merged."""
        count, rest = b.product([b.dim(x, axis) for axis in self.indexed]), self.whole
        return b.reshape(b.transpose(x, self.indexed + rest), [count, *(b.dim(x, i) for i in rest)])


def _starts(
    b: Builder, indices: Value, vector_axis: int, axes: Ints, batching: Sequence[tuple[int, int]]
) -> dict[int, Value]:
    """Where each window starts, by axis. `batching` pairs more axes with those of `indices`."""
    require(0 <= vector_axis <= indices.rank, "its indices have no axis {}", vector_axis)
    indices = b.unsqueeze(indices, [vector_axis]) if vector_axis == indices.rank else indices
    require(indices.shape[vector_axis] == len(axes), "its indices do not have one for each axis")
    if indices.dtype not in ("int32", "int64"):
        indices = b.cast(indices, "int64" if indices.dtype.endswith(("32", "64")) else "int32")
    starts = {axis: b.index(indices, i, vector_axis) for i, axis in enumerate(axes)}
    for axis, own in batching:
        counts = arange(b, b.dim(indices, own), indices.dtype)
        starts[axis] = b.along(counts, own - (own > vector_axis), indices.rank - 1)
    sizes = [n for axis, n in enumerate(b.dims(indices)) if axis != vector_axis]
    return starts if axes else starts | {-1: b.fill(sizes, 0)}


def _windows(b: Builder, x: Value, starts: dict[int, Value], sizes: Sequence[Size]) -> _Windows:
    """A window that would stick out is moved back inside. The start at -1 only gives a shape."""
    require(len(sizes) == x.rank, "it needs the size of its window on each axis")
    lengths = known_elements(b.vector(sizes))
    indexed = [i for i in range(x.rank) if i in starts or lengths[i] != x.shape[i]]
    new_axes = range(-len(indexed), 0)
    terms, checks = [b.unsqueeze(starts[-1], new_axes)] if -1 in starts else [], [b.const(True)]
    for i, axis in enumerate(indexed):
        place = b.along(arange(b, sizes[axis]), i, len(indexed))
        if axis in starts:
            start = b.unsqueeze(starts[axis], new_axes)
            last = b.cast(b.const(b.dim(x, axis)) - sizes[axis], start.dtype)
            inside = clamp(b, start, 0, last)
            checks.append(b.equal(inside, start))
            place = b.cast(inside, "int32") + (0 if lengths[axis] == 1 else place)
        terms.append(place * b.product([b.dim(x, later) for later in indexed[i + 1 :]]))
    whole = others(indexed, x.rank)
    return _Windows(indexed, whole, reduce(b.add, terms), reduce(b.logical_and, checks))


def _layout(windows: _Windows, dropped: Sequence[int], window_axes: Ints) -> tuple[Any, Any]:
    """How the windows become the op's tensor: the axes to squeeze, and where each other goes."""
    axes, count = windows.indexed + windows.whole, windows.places.rank - len(windows.indexed)
    kept = others(dropped, len(axes))
    require(len(kept) == len(window_axes), "it needs a place for each axis of its window")
    places = dict(zip(kept, window_axes))
    order = others(window_axes, count + len(kept)) + [places[i] for i in axes if i in places]
    return [count + i for i, axis in enumerate(axes) if axis in dropped], order


@moves("gather", "dynamic_gather")
def gather(
    b: Builder,
    x: Value,
    indices: Value,
    sizes: Value | None = None,
    *,
    offset_dims: Ints = (),
    collapsed_slice_dims: Ints = (),
    operand_batching_dims: Ints = (),
    start_indices_batching_dims: Ints = (),
    start_index_map: Ints = (),
    index_vector_dim: int = 0,
    slice_sizes: Ints = (),
) -> Value:
    batching = list(zip(operand_batching_dims, start_indices_batching_dims))
    starts = _starts(b, indices, index_vector_dim, start_index_map, batching)
    windows = _windows(b, x, starts, b.elements(sizes) if sizes else slice_sizes)
    ones, order = _layout(windows, collapsed_slice_dims + operand_batching_dims, offset_dims)
    # The indices are squeezed before the gather where they can be, as they are the smaller.
    early = [axis for axis in ones if axis < windows.places.rank]
    y = b.gather(windows.rows(b, x), b.squeeze(windows.places, early))
    return from_order(b, b.squeeze(y, [i - len(early) for i in ones if i not in early]), order)


@stablehlo.op("scatter")
def scatter(
    b: Builder,
    *inputs: Value,
    update_window_dims: Ints = (),
    inserted_window_dims: Ints = (),
    input_batching_dims: Ints = (),
    scatter_indices_batching_dims: Ints = (),
    scatter_dims_to_operand_dims: Ints = (),
    index_vector_dim: int = 0,
    regions: Regions,
) -> Value:
    """A window that sticks out is dropped: it is written to a spare row."""
    if len(inputs) != 3 or not (combine := _COMBINES.get(combiner(regions, inputs[0].dtype))):
        raise Unsupported("its region is not one sum, product, maximum, minimum or replacement")
    (x, indices, updates), dropped = inputs, inserted_window_dims + input_batching_dims
    if (dtype := x.dtype) == "bool":
        x, updates = b.cast(x, "int32"), b.cast(updates, "int32")
    spans = dict(zip(others(dropped, x.rank), update_window_dims))
    sizes = [b.dim(updates, spans[axis]) if axis in spans else 1 for axis in range(x.rank)]
    batching = list(zip(input_batching_dims, scatter_indices_batching_dims))
    starts = _starts(b, indices, index_vector_dim, scatter_dims_to_operand_dims, batching)
    windows = _windows(b, x, starts, sizes)
    ones, order = _layout(windows, dropped, update_window_dims)
    rows, updates = windows.rows(b, x), b.unsqueeze(b.transpose(updates, order), ones)
    count, *rest = b.dims(rows)
    places = b.reshape(b.where(windows.is_inside, windows.places, count), [-1, 1])
    spare = int(not (windows.is_inside.const and windows.is_inside.array.all()))
    rows = b.pad(rows, [(0, spare)] + [(0, 0)] * len(rest))
    rows = b.scatter_nd(rows, places, b.reshape(updates, [b.dim(places, 0), *rest]), combine)
    axes = windows.indexed + windows.whole
    y = b.reshape(b.slice_axis(rows, 0, 0, count), [b.dim(x, axis) for axis in axes])
    return b.cast(from_order(b, y, axes), dtype)
