"""Gathers and scatters."""

from __future__ import annotations

from moco_nb.canonical import Builder
from moco_nb.canonical.indexing import Combine
from moco_nb.canonical.lowerings.operands import counting, flat, merge_leading, on_axis
from moco_nb.canonical.lowerings.sequences import true_positions
from moco_nb.dialects.tf.dialect import tf
from moco_nb.errors import Unsupported
from moco_nb.ir import Value

_SCATTERS: dict[str, Combine] = {
    "TensorScatterUpdate": "replace",
    "TensorScatterAdd": "add",
    "TensorScatterSub": "add",
    "TensorScatterMax": "max",
    "TensorScatterMin": "min",
    "ScatterNdNonAliasingAdd": "add",
}


def as_indices(b: Builder, indices: Value) -> Value:
    return indices if indices.dtype == "int64" else b.cast(indices, "int32")


@tf.op("Gather")
def gather(b: Builder, x: Value, indices: Value) -> Value:
    return b.gather(x, indices)


@tf.op("GatherV2")
def gather_v2(b: Builder, x: Value, indices: Value, axis: Value, *, batch_dims: int = 0) -> Value:
    indices = as_indices(b, indices)
    batch_dims += indices.rank if batch_dims < 0 else 0
    if batch_dims or axis.const:
        return b.gather(x, indices, axis.item, batch_dims)
    return on_axis(b, axis, x.rank, lambda b, axis: b.gather(x, indices, axis))


def _pointing_inside(b: Builder, x: Value, indices: Value, rank: int) -> tuple[Value, Value]:
    """The indices with zeros for those outside `x`, and which are inside, at this rank."""
    sizes = b.slice_axis(b.shape(x, indices.dtype), 0, 0, indices.static_dim(-1))
    is_inside = b.logical_and(b.greater_equal(indices, 0), b.less(indices, sizes))
    mask = b.reduce_all(is_inside, [-1])
    return b.where(is_inside, indices, 0), b.unsqueeze(mask, range(mask.rank, rank))


@tf.op("GatherNd")
def gather_nd(b: Builder, x: Value, indices: Value, *, bad_indices_policy: str = "") -> Value:
    indices, depth = as_indices(b, indices), indices.static_dim(-1)
    if depth == 0:
        return b.broadcast_to(x, [*b.dims(indices)[:-1], *b.dims(x)])
    if bad_indices_policy != "IGNORE":
        return b.gather_nd(x, indices)
    indices, is_inside = _pointing_inside(b, x, indices, indices.rank - 1 + x.rank - depth)
    return b.where(is_inside, b.gather_nd(x, indices), 0)


@tf.op(*_SCATTERS)
def tensor_scatter(
    b: Builder,
    x: Value,
    indices: Value,
    updates: Value,
    *,
    op_name: str,
    bad_indices_policy: str = "",
) -> Value:
    indices, combine = as_indices(b, indices), _SCATTERS[op_name]
    if indices.rank == 1 and updates.rank != x.rank - indices.static_dim(0):
        indices = b.unsqueeze(indices, [1])
    if bad_indices_policy == "IGNORE":
        if combine != "add":
            raise Unsupported("ignoring bad indices is supported only where updates are added")
        indices, is_inside = _pointing_inside(b, x, indices, updates.rank)
        updates = b.where(is_inside, updates, 0)
    return b.scatter_nd(x, indices, -updates if op_name.endswith("Sub") else updates, combine)


@tf.op("ScatterNd")
def scatter_nd(
    b: Builder, indices: Value, updates: Value, shape: Value, *, bad_indices_policy: str = ""
) -> Value:
    terms = b.cast(updates, "int32") if updates.dtype == "bool" else updates
    zeros = b.fill(shape, 0, terms.dtype)
    total = tensor_scatter(
        b, zeros, indices, terms, op_name="TensorScatterAdd", bad_indices_policy=bad_indices_policy
    )
    return b.cast(total, updates.dtype)


@tf.op("InplaceUpdate", "InplaceAdd", "InplaceSub")
def inplace(b: Builder, x: Value, rows: Value, updates: Value, *, op_name: str) -> Value:
    rows = b.unsqueeze(b.floor_mod(rows, b.dim(x, 0)), [1])
    return tensor_scatter(b, x, rows, updates, op_name=op_name.replace("Inplace", "TensorScatter"))


@tf.op("OneHot")
def one_hot(b: Builder, indices: Value, depth: Value, on: Value, off: Value, *, axis: int) -> Value:
    return b.where(b.one_hot(as_indices(b, indices), b.size(depth), axis), on, off)


@tf.op("Where")
def where(b: Builder, x: Value) -> Value:
    if x.rank == 0:
        return b.slice_axis(b.nonzero(flat(b, x)), 1, 0, 0)
    return b.nonzero(x)


@tf.op("InvertPermutation")
def invert_permutation(b: Builder, x: Value) -> Value:
    return b.scatter_nd(x, b.unsqueeze(x, [1]), counting(b, b.dim(x, 0), x.dtype))


@tf.op("UnravelIndex")
def unravel_index(b: Builder, indices: Value, shape: Value) -> Value:
    sizes = b.unstack(shape, 0)
    coordinates = []
    for size in reversed(sizes):
        coordinates.append(b.floor_mod(indices, size))
        indices = b.floor_div(indices, size)
    return b.stack(coordinates[::-1], 0)


@tf.op("DynamicPartition")
def dynamic_partition(b: Builder, x: Value, labels: Value, *, num_partitions: int) -> list[Value]:
    rows, labels = merge_leading(b, x, labels.rank), flat(b, labels)
    return [b.gather(rows, true_positions(b, b.equal(labels, i))) for i in range(num_partitions)]


@tf.op("DynamicStitch", "ParallelDynamicStitch")
def dynamic_stitch(b: Builder, *operands: Value) -> Value:
    indices, data = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    rows = b.concat([merge_leading(b, x, at.rank) for x, at in zip(data, indices)], 0)
    places = b.concat([flat(b, at) for at in indices], 0)
    count = b.reduce_max(b.pad(places, [(0, 1)], -1)) + 1
    # Scattering row numbers leaves only a gather at run time where the indices are constant.
    numbers = counting(b, b.dim(places, 0))
    return b.gather(rows, b.scatter_nd(b.fill([count], 0), b.unsqueeze(places, [1]), numbers))
