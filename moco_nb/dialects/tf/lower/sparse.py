"""Segments, and sparse and ragged tensors, all of which are plain tensors of indices and values."""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import Builder, Size
from moco_nb.canonical.indexing import Combine
from moco_nb.canonical.lowerings.elementwise import divide
from moco_nb.canonical.lowerings.indexing import scatter_add, true_positions
from moco_nb.canonical.lowerings.operands import arange, flat, merge_leading, widened
from moco_nb.canonical.registry import normal_axes
from moco_nb.dialects.tf.dialect import tf
from moco_nb.dialects.tf.lower.indexing import unravel_index
from moco_nb.errors import Unsupported
from moco_nb.ir import Value
from moco_nb.ir.dtypes import FLOATS, value_range

_COMBINE: dict[str, Combine] = {"Sum": "add", "Prod": "mul", "Max": "max", "Min": "min"}


def _neutral(kind: str, dtype: str) -> float:
    """What an empty segment holds. For floats, TensorFlow uses the largest finite number."""
    if kind in ("Sum", "Prod"):
        return int(kind == "Prod")
    if dtype not in FLOATS:
        return value_range(dtype)[kind == "Min"]
    largest = float(np.finfo("float32" if dtype == "bfloat16" else dtype).max)
    return largest if kind == "Min" else -largest


def _combined(b: Builder, kind: str, x: Value, labels: Value, count: Size) -> Value:
    """Reduces the rows that share a label, to `count` rows. `kind` is Sum, Prod, Max or Min.

    Rows whose label is negative or too large go to a spare segment, which is cut off.
    """
    rows, labels = merge_leading(b, x, labels.rank), flat(b, b.cast(labels, "int32"))
    count = b.size(count)
    is_kept = b.logical_and(b.greater_equal(labels, 0), b.less(labels, count))
    has_spare = not (is_kept.const and is_kept.array.all())
    places = b.unsqueeze(b.where(is_kept, labels, count), [1])
    start = b.fill([count + int(has_spare), *b.dims(rows)[1:]], _neutral(kind, x.dtype), x.dtype)
    combined = b.scatter_nd(start, places, rows, _COMBINE[kind])
    return b.slice_axis(combined, 0, 0, count) if has_spare else combined


def _sizes(b: Builder, labels: Value, count: Size) -> Value:
    """The number of rows in each segment."""
    return _combined(b, "Sum", b.fill(b.shape(labels), 1), labels, count)


@tf.op(*[f"UnsortedSegment{kind}" for kind in _COMBINE], *[f"Segment{k}V2" for k in _COMBINE])
def unsorted_segment(b: Builder, x: Value, labels: Value, count: Value, *, op_name: str) -> Value:
    return _combined(b, op_name.split("Segment")[1].removesuffix("V2"), x, labels, count)


def _sorted_segments(b: Builder, kind: str, x: Value, labels: Value, count: Size | None) -> Value:
    """An empty segment is zero, except in a product."""
    if count is None:
        count = b.reduce_max(b.pad(b.cast(labels, "int32"), [(1, 0)], -1)) + 1
    wide = widened(b, x)
    y = _combined(b, kind if kind in _COMBINE else "Sum", wide, labels, count)
    sizes = b.along(b.cast(_sizes(b, labels, count), y.dtype), 0, y.rank)
    if kind in ("Max", "Min"):
        y = b.where(b.equal(sizes, 0), 0, y)
    elif kind in ("Mean", "SqrtN"):
        sizes = b.maximum(sizes, 1)
        y = divide(b, y, b.sqrt(sizes) if kind == "SqrtN" else sizes)
    return b.cast(y, x.dtype)


@tf.op(*[f"Segment{kind}" for kind in (*_COMBINE, "Mean")])
def segment(b: Builder, x: Value, labels: Value, *, op_name: str) -> Value:
    return _sorted_segments(b, op_name.removeprefix("Segment"), x, labels, None)


@tf.op("SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN")
@tf.op(*[f"SparseSegment{kind}WithNumSegments" for kind in ("Sum", "Mean", "SqrtN")])
def sparse_segment(
    b: Builder, x: Value, indices: Value, labels: Value, count: Value | None = None, *, op_name: str
) -> Value:
    kind = op_name.removeprefix("SparseSegment").removesuffix("WithNumSegments")
    return _sorted_segments(b, kind, b.gather(x, indices), labels, count)


@tf.op("Bincount", "DenseBincount")
def bincount(
    b: Builder, x: Value, size: Value, weights: Value, *, op_name: str, binary_output: bool = False
) -> Value:
    x, bins = b.cast(x, "int32"), b.size(size)
    # Empty weights mean ones, and whether they are empty may be known only at run time.
    given = flat(b, weights)
    if binary_output or given.shape == (0,):
        given = b.fill([b.product(b.dims(x))], 1, weights.dtype)
    elif not given.is_static:
        given = b.pad(given, [(0, b.product(b.dims(x)) - b.dim(given, 0))], 1)
    shape = [b.dim(x, 0), bins] if op_name == "DenseBincount" and x.rank == 2 else [bins]
    if len(shape) == 2:
        offsets = b.unsqueeze(arange(b, shape[0]) * bins, [1])
        x = b.where(b.less(x, bins), x + offsets, -1)
    totals = b.reshape(_combined(b, "Sum", given, flat(b, x), b.product(shape)), shape)
    return b.minimum(totals, 1) if binary_output else totals


@tf.op("HistogramFixedWidth")
def histogram(b: Builder, x: Value, limits: Value, bins: Value, *, dtype: str) -> Value:
    low, high = b.unstack(b.cast(limits, "float64"), 0, 2)
    count = b.cast(bins, "float64")
    steps = (b.maximum(b.cast(x, "float64"), low) - low) / ((high - low) / count)
    return b.cast(_sizes(b, b.cast(b.minimum(steps, count - 1), "int32"), bins), dtype)


@tf.op("SparseToDense")
def sparse_to_dense(
    b: Builder, indices: Value, shape: Value, values: Value, default: Value
) -> Value:
    indices = indices if indices.rank == 2 else b.reshape(indices, [-1, 1])
    values = b.broadcast_to(values, [b.dim(indices, 0)])
    return b.scatter_nd(b.fill(shape, default), indices, values)


@tf.op("SparseTensorDenseAdd")
def sparse_dense_add(b: Builder, indices: Value, values: Value, _shape: Value, x: Value) -> Value:
    return b.scatter_nd(x, indices, values, "add")


@tf.op("SparseTensorDenseMatMul")
def sparse_dense_matmul(
    b: Builder,
    indices: Value,
    values: Value,
    shape: Value,
    x: Value,
    *,
    adjoint_a: bool,
    adjoint_b: bool,
) -> Value:
    rows, columns = b.unstack(indices, 1, 2)[:: -1 if adjoint_a else 1]
    terms = b.gather(b.transpose(x, (1, 0)) if adjoint_b else x, columns)
    terms = terms * b.unsqueeze(values, [1])
    return _combined(b, "Sum", terms, rows, b.index(shape, int(adjoint_a)))


@tf.op("SparseReshape")
def sparse_reshape(b: Builder, indices: Value, shape: Value, wanted: Value) -> list[Value]:
    rest = b.floor_div(b.reduce_prod(shape), b.maximum(abs(b.reduce_prod(wanted)), 1))
    wanted = b.where(b.less(wanted, 0), rest, wanted)
    places = b.flat_indices(indices, b.elements(shape))
    return [b.transpose(unravel_index(b, places, wanted), (1, 0)), wanted]


@tf.op("SparseFillEmptyRows")
def sparse_fill_empty_rows(
    b: Builder, indices: Value, values: Value, shape: Value, default: Value
) -> list[Value]:
    rows, count = b.cast(b.index(indices, 0, 1), "int32"), b.size(b.index(shape, 0))
    is_empty = b.equal(_sizes(b, rows, count), 0)
    missing = true_positions(b, is_empty)
    added = b.pad(b.unsqueeze(missing, [1]), [(0, 0), (0, indices.static_dim(1) - 1)])
    keys = -b.concat([rows, missing], 0)
    order = b.top_k(keys, b.dim(keys, 0))[1]
    places = b.scatter_nd(order, b.unsqueeze(order, [1]), arange(b, b.dim(order, 0)))
    return [
        b.gather(b.concat([indices, b.cast(added, "int64")], 0), order),
        b.gather(b.concat([values, b.fill(b.shape(missing), default)], 0), order),
        is_empty,
        b.cast(b.gather(places, arange(b, b.dim(rows, 0))), "int64"),
    ]


@tf.op("SparseReorder")
def sparse_reorder(b: Builder, indices: Value, values: Value, shape: Value) -> list[Value]:
    places = b.flat_indices(indices, b.elements(shape))
    order = b.top_k(-places, b.dim(places, 0))[1]
    return [b.gather(indices, order), b.gather(values, order)]


@tf.op("SparseDenseCwiseAdd", "SparseDenseCwiseMul", "SparseDenseCwiseDiv")
def sparse_dense_arithmetic(
    b: Builder, indices: Value, values: Value, shape: Value, x: Value, *, op_name: str
) -> Value:
    others = b.gather_nd(b.broadcast_to(x, shape), indices)
    return b.emit(tf[op_name.removeprefix("SparseDenseCwise")], [values, others])[0]


@tf.op("SparseReduceSum")
def sparse_reduce_sum(
    b: Builder, indices: Value, values: Value, shape: Value, axes: Value, *, keep_dims: bool
) -> Value:
    rank = shape.static_dim(0)
    reduced = normal_axes(axes.ints, rank)
    sizes = [1 if axis in reduced else size for axis, size in enumerate(b.elements(shape))]
    places = indices * [axis not in reduced for axis in range(rank)]
    totals = scatter_add(b, places, values, b.vector(sizes))
    return totals if keep_dims else b.squeeze(totals, reduced)


def _rows_of(b: Builder, splits: Value, count: Size) -> Value:
    """The row of each of `count` values, where row i ends before `splits[i + 1]`."""
    return b.cumsum(_sizes(b, b.slice_axis(splits, 0, 1), count), 0)


@tf.op("RaggedRange")
def ragged_range(b: Builder, *operands: Value, Tsplits: str) -> list[Value]:
    starts, limits, deltas = (flat(b, x) for x in operands)
    span = limits - starts
    is_float = span.dtype in FLOATS
    sizes = b.ceil(span / deltas) if is_float else -b.floor_div(-span, deltas)
    sizes = b.maximum(b.cast(sizes, "int32"), 0)
    splits, total = b.pad(b.cumsum(sizes, 0), [(1, 0)]), b.size(b.reduce_sum(sizes))
    rows = _rows_of(b, splits, total)
    steps = b.cast(arange(b, total) - b.gather(splits, rows), span.dtype)
    starts, deltas = (b.gather(b.broadcast_to(x, b.shape(sizes)), rows) for x in (starts, deltas))
    return [b.cast(splits, Tsplits), starts + steps * deltas]


@tf.op("RaggedGather")
def ragged_gather(b: Builder, *operands: Value) -> list[Value]:
    *levels, values, indices = operands
    if indices.rank != 1:
        raise Unsupported("its indices must be a vector")
    outputs = []
    for splits in levels:
        starts, limits = (b.gather(splits, indices + i) for i in (0, 1))
        one = b.const(1, splits.dtype)
        new_splits, indices = ragged_range(b, starts, limits, one, Tsplits=splits.dtype)
        outputs.append(new_splits)
    return [*outputs, b.gather(values, indices)]


@tf.op("RaggedTensorToTensor")
def ragged_to_tensor(b: Builder, *inputs: Value, row_partition_types: tuple[str, ...]) -> Value:
    shape, values, default, *partitions = inputs
    parts = [b.cast(partition, "int32") for partition in partitions]
    if tuple(row_partition_types) == ("ROW_SPLITS",):
        (splits,) = parts
    elif tuple(row_partition_types) == ("FIRST_DIM_SIZE", "VALUE_ROWIDS"):
        splits = b.pad(b.cumsum(_sizes(b, parts[1], parts[0]), 0), [(1, 0)])
    else:
        raise Unsupported("more than one ragged axis is not supported")
    rows, (length, *inner) = b.dim(splits, 0) - 1, b.dims(values)
    ends = b.slice_axis(splits, 0, 1)
    longest = b.reduce_max(b.pad(ends - b.slice_axis(splits, 0, 0, rows), [(0, 1)]))
    wanted = b.elements(shape)[:2] if shape.rank else [-1, -1]
    height, width = (
        b.size(b.where(b.less(n, 0), found, n) if isinstance(n, Value) or n < 0 else n)
        for n, found in zip(wanted, (rows, longest))
    )
    numbers = b.unsqueeze(arange(b, height), [1])
    starts, stops = (b.gather(splits, b.minimum(numbers + i, rows)) for i in (0, 1))
    places = starts + arange(b, width)
    padded = b.concat([values, b.broadcast_to(default, [1, *inner])], 0)
    return b.gather(padded, b.where(b.less(places, stops), places, length))
