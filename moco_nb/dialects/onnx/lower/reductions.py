"""Ops that combine the elements along axes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from moco_nb.canonical import Builder, ops
from moco_nb.canonical.lowerings.operands import on_axis, widened
from moco_nb.canonical.lowerings.sequences import cumprod
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.dialects.onnx.lower.operands import (
    Axes,
    Ints,
    axes_of,
    axis_flags,
    operand,
    unless_empty,
    without_axes,
)
from moco_nb.ir import Op, Value
from moco_nb.ir.dtypes import FLOATS

_Reduce = Callable[[Op, Value], Value]


def _in_floats(b: Builder, function: Callable[[Value], Value], x: Value) -> Value:
    return function(x) if x.dtype in FLOATS else b.cast(function(b.cast(x, "float64")), x.dtype)


def _log_sum_exp(b: Builder, x: Value, reduce: _Reduce, keep: _Reduce) -> Value:
    peak = keep(ops.ReduceMax, x)
    peak = b.where(b.is_inf(peak), 0, peak)
    total = reduce(ops.ReduceSum, b.exp(x - peak))
    return b.log(total) + b.reshape(peak, b.shape(total))


_PLAIN = {op.name: op for op in (ops.ReduceSum, ops.ReduceProd, ops.ReduceMean)}
_EXTREMES = {
    "ReduceMax": (ops.ReduceMax, ops.ReduceAny),
    "ReduceMin": (ops.ReduceMin, ops.ReduceAll),
}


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
        return _reduced(b, op, x, chosen, bool(keepdims))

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
        y = reduce(ops.ReduceSum, b.abs(wide) if op_name == "ReduceL1" else b.square(wide))
        y = _in_floats(b, b.sqrt, y) if op_name == "ReduceL2" else y
    return b.cast(y, x.dtype)


def _reduced(b: Builder, op: Op, x: Value, axes: Axes, keepdims: bool) -> Value:
    if not isinstance(axes, Value):
        return b.reduce(op, x, axes, keepdims)
    # Each axis in turn becomes a kept part and a reduced part, one of which has size 1.
    flags = axis_flags(b, axes, x.rank)
    sizes, shape = b.dims(x), b.shape(x)
    kept, lost = b.elements(b.where(flags, 1, shape)), b.elements(b.where(flags, shape, 1))
    for axis in range(len(sizes)):
        parts = [b.product(kept[: axis + 1]), lost[axis], b.product(sizes[axis + 1 :])]
        x = b.reduce(op, b.reshape(x, parts), [1])
    x = b.reshape(x, kept)
    return x if keepdims else without_axes(b, x, axes)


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


@onnx.op("CumSum", "CumProd")
def running_total(
    b: Builder, x: Value, axis: Value, *, op_name: str, exclusive: int = 0, reverse: int = 0
) -> Value:
    function = Builder.cumsum if op_name == "CumSum" else cumprod
    return on_axis(b, axis, x.rank, lambda b, i: function(b, x, i, bool(exclusive), bool(reverse)))
