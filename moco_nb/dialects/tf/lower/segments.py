"""Ops that combine rows by a label, and those that count."""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import Builder, Size
from moco_nb.canonical.indexing import Combine
from moco_nb.canonical.lowerings.elementwise import divide
from moco_nb.canonical.lowerings.operands import arange, flat, merge_leading, widened
from moco_nb.dialects.tf.dialect import tf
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


def combine_segments(b: Builder, kind: str, x: Value, labels: Value, count: Size) -> Value:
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
    return combine_segments(b, "Sum", b.fill(b.shape(labels), 1), labels, count)


@tf.op(*[f"UnsortedSegment{kind}" for kind in _COMBINE], *[f"Segment{k}V2" for k in _COMBINE])
def unsorted_segment(b: Builder, x: Value, labels: Value, count: Value, *, op_name: str) -> Value:
    return combine_segments(b, op_name.split("Segment")[1].removesuffix("V2"), x, labels, count)


def _sorted_segments(b: Builder, kind: str, x: Value, labels: Value, count: Size | None) -> Value:
    """An empty segment is zero, except in a product."""
    if count is None:
        count = b.reduce_max(b.pad(b.cast(labels, "int32"), [(1, 0)], -1)) + 1
    wide = widened(b, x)
    y = combine_segments(b, kind if kind in _COMBINE else "Sum", wide, labels, count)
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
    totals = b.reshape(combine_segments(b, "Sum", given, flat(b, x), b.product(shape)), shape)
    return b.minimum(totals, 1) if binary_output else totals


@tf.op("HistogramFixedWidth")
def histogram(b: Builder, x: Value, limits: Value, bins: Value, *, dtype: str) -> Value:
    low, high = b.unstack(b.cast(limits, "float64"), 0, 2)
    count = b.cast(bins, "float64")
    steps = (b.maximum(b.cast(x, "float64"), low) - low) / ((high - low) / count)
    return b.cast(_sizes(b, b.cast(b.minimum(steps, count - 1), "int32"), bins), dtype)
