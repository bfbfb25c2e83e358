"""Ops that combine the elements along axes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from moco_nb.canonical.movement import Movement
from moco_nb.canonical.registry import Ints, declare, define, normal_axes, normal_axis
from moco_nb.ir import Array, AxisMap, Op, Shape, Value
from moco_nb.ir.declaration import Trait
from moco_nb.ir.dtypes import dtype_name, value_range
from moco_nb.ir.lowering import Rule

if TYPE_CHECKING:
    from moco_nb.canonical import Builder

_define = partial(define, family="reduction", dtypes="ordered", axis_map=AxisMap())


def _reduced_shape(x: Value, *, axes: Ints, keepdims: bool) -> Shape:
    return tuple(1 if i in axes else d for i, d in enumerate(x.shape) if keepdims or i not in axes)


def _reduction(name: str, description: str, function: Rule, *traits: Trait, **rules: Any) -> Op:
    def evaluate(x: Array, *, axes: Ints, keepdims: bool) -> Any:
        return function(x, axis=axes, keepdims=keepdims)

    rules |= {"traits": {Trait.REDUCTION, *traits}, "shape": _reduced_shape, "evaluate": evaluate}
    return _define(f"{name}(x, *, axes, keepdims)", description, **rules)


def _on_dims(function: Rule) -> Rule:
    def symbolic(x: Value, *, axes: Ints, keepdims: bool) -> Any:
        if x.elements is None or None in x.elements.flat:
            return None
        return function(x.elements, axis=axes, keepdims=keepdims)

    return symbolic


def _extreme(name: str, description: str, function: Rule, end: int) -> Op:
    """Defines a maximum or a minimum. Of no elements, it gives that `end` of the dtype's range."""

    def evaluate(x: Array, **how: Any) -> Any:
        return function(x, initial=value_range(dtype_name(x.dtype))[end], **how)

    return _reduction(name, description, evaluate, Trait.ORDERING)


def _mean(x: Array, **how: Any) -> Any:
    return x.mean(dtype=np.float64, **how)


def _mean_by_sum(b: Builder, x: Value, *, axes: Ints, keepdims: bool) -> Value:
    count = b.cast(b.product(b.dim(x, axis) for axis in axes), x.dtype)
    return b.reduce_sum(x, axes, keepdims) / count


def _logical(name: str, description: str, function: Rule, on_integers: Op) -> Op:
    def decompose(b: Builder, x: Value, **how: Any) -> Value:
        return b.greater(b.apply(on_integers, b.cast(x, "int32"), **how), 0)

    return _reduction(name, description, function, dtypes="bool", decompose=decompose)


def _arg_extreme(name: str, which: str, function: Rule) -> Op:
    return _define(
        f"{name}(x, *, axis, dtype)",
        f"The index of the first {which} element along an axis, which goes away.",
        dtypes="any",
        traits={Trait.ORDERING},
        shape=lambda x, axis, dtype: _reduced_shape(x, axes=(axis,), keepdims=False),
        evaluate=lambda x, axis, dtype: function(x, axis),
    )


@declare(_define)
def CumSum(x: Array, *, axis: int, exclusive: bool, reverse: bool) -> Array:
    """The running sums along an axis. An `exclusive` sum leaves its own element out."""
    x = np.moveaxis(x, axis, 0)[:: -1 if reverse else 1]
    sums = np.cumulative_sum(x, axis=0, dtype=x.dtype, include_initial=exclusive)[: len(x)]
    return np.moveaxis(sums[:: -1 if reverse else 1], 0, axis)


ReduceSum = _reduction("ReduceSum", "The sum.", np.sum, symbolic=_on_dims(np.sum))
ReduceProd = _reduction("ReduceProd", "The product.", np.prod, symbolic=_on_dims(np.prod))
ReduceMean = _reduction(
    "ReduceMean", "The mean; integers truncate.", _mean, dtypes="number", decompose=_mean_by_sum
)
ReduceMax = _extreme("ReduceMax", "The largest element.", np.max, 0)
ReduceMin = _extreme("ReduceMin", "The smallest element.", np.min, 1)
ReduceAny = _logical("ReduceAny", "Whether any element is true.", np.any, ReduceMax)
ReduceAll = _logical("ReduceAll", "Whether every element is true.", np.all, ReduceMin)
ArgMax = _arg_extreme("ArgMax", "largest", np.argmax)
ArgMin = _arg_extreme("ArgMin", "smallest", np.argmin)


def _method(op: Op) -> Callable[..., Value]:
    def reduce(b: Builder, x: Value, axes: Any = None, keepdims: bool = False) -> Value:
        return b.reduce(op, x, axes, keepdims)

    reduce.__doc__ = f"{op.description} It is taken over `axes`, by default all of them."
    return reduce


class Reductions(Movement):
    """The builder's methods that combine elements along axes."""

    def reduce(
        self, op: Op, x: Value, axes: Iterable[int] | None = None, keepdims: bool = False
    ) -> Value:
        """Emits a reduction. None stands for every axis, and no axes leaves `x` as it is."""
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
        """The index of the first largest element along an axis, which goes away."""
        return self.apply(ArgMax, x, axis=normal_axis(axis, x.rank), dtype=dtype)

    def argmin(self, x: Value, axis: int, dtype: str = "int32") -> Value:
        """The index of the first smallest element along an axis, which goes away."""
        return self.apply(ArgMin, x, axis=normal_axis(axis, x.rank), dtype=dtype)

    def cumsum(self, x: Value, axis: int, exclusive: bool = False, reverse: bool = False) -> Value:
        """The running sums along an axis. An `exclusive` sum leaves its own element out."""
        axis = normal_axis(axis, x.rank)
        return self.apply(CumSum, x, axis=axis, exclusive=bool(exclusive), reverse=bool(reverse))
