"""Reductions and running totals."""

from __future__ import annotations

from moco_nb.canonical import Builder, ops
from moco_nb.canonical.lowerings.operands import Types, axes_of
from moco_nb.canonical.lowerings.reductions import arg_extreme, cumsum, reduce_over
from moco_nb.dialects.tfl.lower.operands import computes
from moco_nb.ir import Value

_REDUCTIONS = {
    "MEAN": ops.ReduceMean,
    "SUM": ops.ReduceSum,
    "REDUCE_PROD": ops.ReduceProd,
    "REDUCE_MAX": ops.ReduceMax,
    "REDUCE_MIN": ops.ReduceMin,
    "REDUCE_ANY": ops.ReduceAny,
    "REDUCE_ALL": ops.ReduceAll,
}


computes("CUMSUM")(cumsum)


@computes(*_REDUCTIONS)
def reduction(b: Builder, x: Value, axes: Value, *, op_name: str, keep_dims: bool = False) -> Value:
    chosen = axes_of(b, axes, x.rank) if x.rank else ()
    return reduce_over(b, _REDUCTIONS[op_name], x, chosen, keep_dims)


@computes("ARG_MAX", "ARG_MIN")
def arg_extreme_(
    b: Builder, x: Value, axis: Value, *, op_name: str, output_type: str = "", output_types: Types
) -> Value:
    dtype = output_types[0].dtype or output_type or "int32"
    return arg_extreme(b, x, axis, op_name == "ARG_MAX", dtype)
