"""Matrix products."""

from __future__ import annotations

from moco_nb.canonical import ops
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.rewrite import Match, Replacement
from moco_nb.targets.tflite.broadcasting import at_lower_rank
from moco_nb.targets.tflite.kernels import (
    ALL,
    FLOAT,
    NUMBERS,
    XNNPACK_RANK,
    is_empty,
    kernel,
    merge_axes,
)

_HIGHEST_RANK = 5


@kernel(ops.Dense, dtypes=FLOAT)
def dense(m: Match) -> Replacement:
    b, (x, *parameters) = m.b, m.inputs
    if x.shape[-1] == 0:
        return None
    if x.rank > XNNPACK_RANK:
        y = m.redo(merge_axes(b, x, [range(x.rank - 1), [-1]]), *parameters)
        return b.reshape(y, [*b.dims(x)[:-1], b.dim(y, 1)])
    return m.become(tfl["FULLY_CONNECTED"], *m.inputs, keep_num_dims=m.output.rank != 2)


@kernel(ops.MatMul, dtypes=FLOAT)
def matmul(m: Match) -> Replacement:
    if any(map(is_empty, m.inputs)):
        return None
    if m.output.rank > _HIGHEST_RANK:
        return at_lower_rank(m.b, m.redo, m.inputs, m.output.shape, _HIGHEST_RANK, 2)
    flags = {"adj_x": m.attrs["transpose_x"], "adj_y": m.attrs["transpose_y"]}
    return m.become(tfl["BATCH_MATMUL"], *m.inputs, **flags)


@kernel(ops.MatMul, dtypes=NUMBERS, data=ALL)
def sum_of_products(m: Match) -> Replacement:
    b, (x, y) = m.b, m.inputs
    x = b.move_axis(x, -1, -2) if m.attrs["transpose_x"] else x
    y = y if m.attrs["transpose_y"] else b.move_axis(y, -1, -2)
    return b.reduce_sum(b.unsqueeze(x, [-2]) * b.unsqueeze(y, [-3]), [-1])
