"""Ops that combine the elements along axes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from moco_nb.canonical.movement import Movement
from moco_nb.canonical.registry import define, normal_axes, normal_axis, same_shape
from moco_nb.ir import Array, AxisMap, Op, Shape, Value
from moco_nb.ir.dtypes import FLOATS, dtype_name, value_range
from moco_nb.ir.op import Rule

if TYPE_CHECKING:
    from moco_nb.canonical import Builder

Axes = tuple[int, ...]


def _reduced_shape(x: Value, *, axes: Axes, keepdims: bool) -> Shape:
    return tuple(1 if i in axes else d for i, d in enumerate(x.shape) if keepdims or i not in axes)


def _reduction(name: str, function: Rule, decompose: Rule | None = None, **rules: Any) -> Op:
    return define(
        name,
        "reduction",
        shape=_reduced_shape,
        evaluate=lambda x, axes, keepdims: function(x, axis=axes, keepdims=keepdims),
        decompose=decompose,
        axis_map=AxisMap(),
        **rules,
    )


def _on_dims(function: Rule) -> Rule:
    def symbolic(x: Value, *, axes: Axes, keepdims: bool) -> Any:
        if x.elements is None or None in x.elements.flat:
            return None
        return function(x.elements, axis=axes, keepdims=keepdims)

    return symbolic


def _extreme(function: Rule, end: int) -> Rule:
    return lambda x, **how: function(x, initial=value_range(dtype_name(x.dtype))[end], **how)


def _mean(x: Array, **how: Any) -> Any:
    return x.mean(dtype=np.float64, **how)


def _decompose_mean(b: Builder, x: Value, *, axes: Axes, keepdims: bool) -> Value:
    count = b.cast(b.product(b.dim(x, axis) for axis in axes), x.dtype)
    return (b.div if x.dtype in FLOATS else b.trunc_div)(b.reduce_sum(x, axes, keepdims), count)


def _through_integers(op: Op) -> Rule:
    def decompose(b: Builder, x: Value, **how: Any) -> Value:
        return b.greater(b.apply(op, b.cast(x, "int32"), **how), 0)

    return decompose


def _arg_extreme(name: str, function: Callable[..., Any]) -> Op:
    return define(
        name,
        "reduction",
        shape=lambda x, axis, dtype: _reduced_shape(x, axes=(axis,), keepdims=False),
        dtype=lambda x, axis, dtype: dtype,
        evaluate=lambda x, axis, dtype: function(x, axis),
        axis_map=AxisMap(),
    )


def _cumsum(x: Array, *, axis: int, exclusive: bool, reverse: bool) -> Array:
    x = np.moveaxis(x, axis, 0)[:: -1 if reverse else 1]
    sums = np.cumulative_sum(x, axis=0, dtype=x.dtype, include_initial=exclusive)[: len(x)]
    return np.moveaxis(sums[:: -1 if reverse else 1], 0, axis)


ReduceSum = _reduction("ReduceSum", np.sum, symbolic=_on_dims(np.sum))
ReduceProd = _reduction("ReduceProd", np.prod, symbolic=_on_dims(np.prod))
ReduceMean = _reduction("ReduceMean", _mean, _decompose_mean)
"""An integer mean is truncated."""
ReduceMax = _reduction("ReduceMax", _extreme(np.max, 0))
ReduceMin = _reduction("ReduceMin", _extreme(np.min, 1))
ReduceAny = _reduction("ReduceAny", np.any, _through_integers(ReduceMax))
ReduceAll = _reduction("ReduceAll", np.all, _through_integers(ReduceMin))
ArgMax = _arg_extreme("ArgMax", np.argmax)
"""The first of equal elements wins. The axis goes away."""
ArgMin = _arg_extreme("ArgMin", np.argmin)
CumSum = define("CumSum", "reduction", shape=same_shape, evaluate=_cumsum, axis_map=AxisMap())
REDUCTIONS = ReduceSum, ReduceProd, ReduceMean, ReduceMax, ReduceMin, ReduceAny, ReduceAll


def _method(op: Op) -> Callable[..., Value]:
    return lambda b, x, axes=None, keepdims=False: b.reduce(op, x, axes, keepdims)  # type: ignore[no-any-return,unused-ignore]


class Reductions(Movement):
    def reduce(
        self, op: Op, x: Value, axes: Iterable[int] | None = None, keepdims: bool = False
    ) -> Value:
        """None is every axis; no axes leaves `x` as it is."""
        axes = normal_axes(range(x.rank) if axes is None else axes, x.rank)
        return self.apply(op, x, axes=axes, keepdims=bool(keepdims)) if axes else x

    reduce_sum = _method(ReduceSum)
    reduce_prod = _method(ReduceProd)
    reduce_mean = _method(ReduceMean)
    reduce_max = _method(ReduceMax)
    reduce_min = _method(ReduceMin)
    reduce_any = _method(ReduceAny)
    reduce_all = _method(ReduceAll)

    def argmax(self, x: Value, axis: int, dtype: str = "int32") -> Value:
        return self.apply(ArgMax, x, axis=normal_axis(axis, x.rank), dtype=dtype)

    def argmin(self, x: Value, axis: int, dtype: str = "int32") -> Value:
        return self.apply(ArgMin, x, axis=normal_axis(axis, x.rank), dtype=dtype)

    def cumsum(self, x: Value, axis: int, exclusive: bool = False, reverse: bool = False) -> Value:
        axis = normal_axis(axis, x.rank)
        return self.apply(CumSum, x, axis=axis, exclusive=bool(exclusive), reverse=bool(reverse))
