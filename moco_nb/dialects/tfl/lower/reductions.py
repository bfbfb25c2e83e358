"""Reductions and running totals, and the layers that normalise by them, such as softmax."""

from __future__ import annotations

from moco_nb.canonical import CANONICAL, Builder
from moco_nb.canonical.lowerings.operands import Types, axes_of
from moco_nb.canonical.lowerings.reductions import arg_extreme, cumsum, reduce_over
from moco_nb.dialects.tfl.lower.operands import computes
from moco_nb.ir import Value

computes("CUMSUM")(cumsum)
computes("SOFTMAX")(lambda b, x, *, beta=1.0: b.softmax(x if beta == 1 else x * beta))
computes("LOG_SOFTMAX")(lambda b, x: b.log_softmax(x))


@computes("MEAN", "SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_ANY", "REDUCE_ALL")
def reduction(b: Builder, x: Value, axes: Value, *, op_name: str, keep_dims: bool = False) -> Value:
    op = CANONICAL["Reduce" + op_name.removeprefix("REDUCE_").title()]
    return reduce_over(b, op, x, axes_of(b, axes, x.rank) if x.rank else (), keep_dims)


@computes("ARG_MAX", "ARG_MIN")
def arg_extreme_(
    b: Builder, x: Value, axis: Value, *, op_name: str, output_type: str = "", output_types: Types
) -> Value:
    dtype = output_types[0].dtype or output_type or "int32"
    return arg_extreme(b, x, axis, op_name == "ARG_MAX", dtype)


_SMALLEST_NORM = 1e-6


@computes("L2_NORMALIZATION")
def l2_normalization(b: Builder, x: Value) -> Value:
    return x / b.maximum(b.sqrt(b.reduce_sum(b.square(x), [-1], True)), _SMALLEST_NORM)


@computes("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(
    b: Builder, x: Value, *, radius: int = 0, bias: float = 0, alpha: float = 0, beta: float = 0
) -> Value:
    return b.local_response_norm(x, radius, bias, alpha, beta)
