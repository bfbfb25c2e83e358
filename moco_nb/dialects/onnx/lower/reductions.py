"""Ops that combine the elements along axes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from moco_nb.canonical import Builder, ops
from moco_nb.canonical.lowerings.operands import Ints, axes_of, widened
from moco_nb.canonical.lowerings.reductions import cumprod, cumsum, reduce_over
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.dialects.onnx.lower.operands import operand, unless_empty
from moco_nb.ir import Op, Value
from moco_nb.ir.dtypes import FLOATS

_Reduce = Callable[[Op, Value], Value]
_PLAIN = {op.name: op for op in (ops.ReduceSum, ops.ReduceProd, ops.ReduceMean)}
_EXTREMES = {
    "ReduceMax": (ops.ReduceMax, ops.ReduceAny),
    "ReduceMin": (ops.ReduceMin, ops.ReduceAll),
}


onnx.op("CumSum")(cumsum)
onnx.op("CumProd")(cumprod)


def _in_floats(b: Builder, function: Callable[[Value], Value], x: Value) -> Value:
    return function(x) if x.dtype in FLOATS else b.cast(function(b.cast(x, "float64")), x.dtype)


def _log_sum_exp(b: Builder, x: Value, reduce: _Reduce, keep: _Reduce) -> Value:
    """`reduce` applies a reduction as the op asks, and `keep` does so with keepdims."""
    peak = keep(ops.ReduceMax, x)
    peak = b.where(b.is_inf(peak), 0, peak)
    total = reduce(ops.ReduceSum, b.exp(x - peak))
    return b.log(total) + b.reshape(peak, b.shape(total))


@onnx.op(
    *_PLAIN, *_EXTREMES, "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum",
    "ReduceLogSumExp",
)  # fmt: skip
def reduction(
    b: Builder,
    x: Value,
    given: Value | None = None,
    *,
    op_name: str,
    axes: Ints | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    if given := unless_empty(operand(b, given, axes)):
        chosen = axes_of(b, given, x.rank)
    else:
        chosen = () if noop_with_empty_axes else tuple(range(x.rank))

    def reduce(op: Op, x: Value, keepdims: int = keepdims) -> Value:
        return reduce_over(b, op, x, chosen, bool(keepdims))

    if op_name in _PLAIN:
        return reduce(_PLAIN[op_name], x)
    if op_name in _EXTREMES:
        return reduce(_EXTREMES[op_name][x.dtype == "bool"], x)
    wide = widened(b, x)
    if op_name == "ReduceLogSumExp":
        y = _in_floats(b, lambda x: _log_sum_exp(b, x, reduce, partial(reduce, keepdims=1)), wide)
    elif op_name == "ReduceLogSum":
        y = _in_floats(b, b.log, reduce(ops.ReduceSum, wide))
    else:
        y = reduce(ops.ReduceSum, abs(wide) if op_name == "ReduceL1" else b.square(wide))
        y = _in_floats(b, b.sqrt, y) if op_name == "ReduceL2" else y
    return b.cast(y, x.dtype)


@onnx.op("ArgMax", "ArgMin")
def arg_extreme(
    b: Builder,
    x: Value,
    *,
    op_name: str,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Value:
    find = b.argmax if op_name == "ArgMax" else b.argmin
    if select_last_index:
        from_end = find(b.reverse(x, [axis]), axis, "int64")
        found = b.cast(b.dim(x, axis) - 1, "int64") - from_end
    else:
        found = find(x, axis, "int64")
    return b.unsqueeze(found, [axis]) if keepdims else found
