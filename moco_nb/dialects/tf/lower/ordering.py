"""Ops that rank, search or compare the elements of a tensor with each other."""

from __future__ import annotations

from moco_nb.canonical import Builder, Size
from moco_nb.canonical.lowerings.operands import counting, flat
from moco_nb.canonical.lowerings.sequences import true_positions, unique
from moco_nb.dialects.tf.dialect import tf
from moco_nb.dialects.tf.lower.elementwise import is_finite
from moco_nb.ir import Value


@tf.op("TopK", "TopKV2")
def top_k(
    b: Builder, x: Value, count: Size | None = None, *, k: int = 0, index_type: str = "int32"
) -> list[Value]:
    values, indices = b.top_k(x, count or k)
    return [values, b.cast(indices, index_type)]


@tf.op("NthElement")
def nth_element(b: Builder, x: Value, n: Value, *, reverse: bool) -> Value:
    place = n if reverse else b.dim(x, -1) - 1 - n
    return b.gather(b.top_k(x, place + 1)[0], place, -1)


@tf.op("InTopK", "InTopKV2")
def in_top_k(
    b: Builder, scores: Value, targets: Value, count: Value | None = None, *, k: int = 0
) -> Value:
    """False for a target that is out of range, and in a row that is not finite."""
    is_target = b.one_hot(targets, b.dim(scores, 1))
    own = b.reduce_sum(b.where(is_target, scores, 0), [1], True)
    better = b.reduce_sum(b.cast(b.greater(scores, own), "int32"), [1])
    is_valid = b.logical_and(b.reduce_any(is_target, [1]), b.reduce_all(is_finite(b, scores), [1]))
    return b.logical_and(is_valid, b.less(better, b.size(count or k)))


@tf.op("Unique", "UniqueV2", "UniqueWithCounts", "UniqueWithCountsV2")
def unique_(b: Builder, x: Value, axis: Value | None = None, *, out_idx: str) -> list[Value]:
    found = unique(b, x, axis.ints[0] if axis and axis.ints else 0)
    return [found.values, b.cast(found.inverse, out_idx), b.cast(found.counts, out_idx)]


@tf.op("ListDiff")
def list_diff(b: Builder, x: Value, y: Value, *, out_idx: str) -> list[Value]:
    kept = true_positions(b, b.reduce_all(b.not_equal(b.unsqueeze(x, [1]), y), [1]))
    return [b.gather(x, kept), b.cast(kept, out_idx)]


@tf.op("LowerBound", "UpperBound")
def search_sorted(b: Builder, rows: Value, values: Value, *, op_name: str, out_type: str) -> Value:
    precedes = b.less if op_name == "LowerBound" else b.less_equal
    is_before = precedes(b.unsqueeze(rows, [1]), b.unsqueeze(values, [2]))
    return b.cast(b.reduce_sum(b.cast(is_before, "int32"), [2]), out_type)


@tf.op("Bucketize")
def bucketize(b: Builder, x: Value, *, boundaries: tuple[float, ...]) -> Value:
    column = b.unsqueeze(flat(b, b.cast(x, "float64" if x.dtype == "float64" else "float32")), [1])
    is_past = b.logical_not(b.less(column, boundaries))
    return b.reshape(b.reduce_sum(b.cast(is_past, "int32"), [1]), b.shape(x))


@tf.op("CTCGreedyDecoder")
def ctc_greedy_decoder(
    b: Builder, logits: Value, lengths: Value, *, merge_repeated: bool, blank_index: int = -1
) -> list[Value]:
    """The best class at each step, less blanks, as a sparse tensor; then the negated scores."""
    steps, batch, classes = b.dims(logits)
    logits = b.transpose(logits, (1, 0, 2))
    best, is_live = b.argmax(logits, 2), b.less(counting(b, steps), b.unsqueeze(lengths, [1]))
    is_kept = b.logical_and(is_live, b.not_equal(best, b.floor_mod(blank_index, classes)))
    if merge_repeated:
        before = b.slice_axis(b.pad(best, [(0, 0), (1, 0)], -1), 1, 0, steps)
        is_kept = b.logical_and(is_kept, b.not_equal(best, before))
    ones, found = b.cast(is_kept, "int32"), b.nonzero(is_kept)
    places = b.cast(b.gather_nd(b.cumsum(ones, 1, exclusive=True), found), "int64")
    return [
        b.stack([b.index(found, 0, 1), places], 1),
        b.cast(b.gather_nd(best, found), "int64"),
        b.cast(b.vector([batch, b.reduce_max(b.reduce_sum(ones, [1]))]), "int64"),
        -b.reduce_sum(b.where(is_live, b.reduce_max(logits, [2]), 0), [1], True),
    ]
