"""Softmax and the normalising layers."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial, reduce
from typing import TYPE_CHECKING

import numpy as np

from moco_nb.canonical.elementwise import Elementwise
from moco_nb.canonical.functions import Functions
from moco_nb.canonical.movement import Movement
from moco_nb.canonical.registry import define, normal_axes, normal_axis, same_shape
from moco_nb.ir import AxisMap, Value
from moco_nb.ir.dtypes import float_limits

if TYPE_CHECKING:
    from moco_nb.canonical import Builder

_normalization = partial(define, family="normalization", shape=same_shape)
_FARTHEST_NARROW_MEAN = 8
"""In standard deviations from zero: cancelling that costs three bits."""


def _decompose_softmax(b: Builder, x: Value, *, axis: int) -> Value:
    powers = b.exp(x - b.reduce_max(x, [axis], True))
    return powers / b.reduce_sum(powers, [axis], True)


def _decompose_log_softmax(b: Builder, x: Value, *, axis: int) -> Value:
    shifted = x - b.reduce_max(x, [axis], True)
    return shifted - b.log(b.reduce_sum(b.exp(shifted), [axis], True))


def _decompose_layer_norm(
    b: Builder,
    x: Value,
    scale: Value | None,
    offset: Value | None,
    *,
    axes: tuple[int, ...],
    epsilon: float,
) -> Value:
    centred = x - b.reduce_mean(x, axes, True)
    y = centred * b.rsqrt(b.reduce_mean(b.square(centred), axes, True) + epsilon)
    y = y * scale if scale else y
    return y + offset if offset else y


def _decompose_lrn(
    b: Builder,
    x: Value,
    *,
    radius: int,
    bias: float,
    alpha: float,
    beta: float,
    channels_last: bool,
) -> Value:
    axis = x.rank - 1 if channels_last else 1
    squares = b.pad(b.square(x), [(radius * (i == axis),) * 2 for i in range(x.rank)])
    shifted = (b.slice_axis(squares, axis, n, b.dim(x, axis) + n) for n in range(2 * radius + 1))
    return x * b.pow(reduce(b.add, shifted) * alpha + bias, -beta)


def _fits(dtype: str, factor: Value, standard_mean: Value) -> bool:
    """Whether a batch norm's factors are normal numbers, and its shift cancels few digits."""
    if not factor.const or not standard_mean.const:
        return False
    is_near_zero = bool((np.abs(standard_mean.array) <= _FARTHEST_NARROW_MEAN).all())
    return is_near_zero and float_limits(dtype).hold(factor.array)


Softmax = _normalization("Softmax", decompose=_decompose_softmax)
LogSoftmax = _normalization("LogSoftmax", decompose=_decompose_log_softmax)
LayerNorm = _normalization("LayerNorm", decompose=_decompose_layer_norm, axis_map=AxisMap(None))
"""(x, scale, offset): zero mean and unit variance over any axes. Scale and offset may be absent,
and broadcast to x. Over the spatial axes this is instance normalisation."""
LocalResponseNorm = _normalization("LocalResponseNorm", decompose=_decompose_lrn)
"""x / (bias + alpha * sum of squares within `radius` channels) ** beta."""


class Normalization(Movement, Functions, Elementwise):
    def softmax(self, x: Value, axis: int = -1) -> Value:
        return self.apply(Softmax, x, axis=normal_axis(axis, x.rank))

    def log_softmax(self, x: Value, axis: int = -1) -> Value:
        return self.apply(LogSoftmax, x, axis=normal_axis(axis, x.rank))

    def layer_norm(
        self,
        x: Value,
        scale: Value | None,
        offset: Value | None,
        axes: Iterable[int],
        epsilon: float,
    ) -> Value:
        axes = normal_axes(axes, x.rank)
        return self.apply(LayerNorm, x, scale, offset, axes=axes, epsilon=float(epsilon))

    def batch_norm(
        self,
        x: Value,
        scale: Value,
        offset: Value,
        mean: Value,
        variance: Value,
        epsilon: float,
        axis: int = -1,
    ) -> Value:
        """With given statistics, each a vector along `axis`: one Mul and one Add.

        These are in the statistics' dtype if that of `x` is too narrow for them.
        """
        spread = self.rsqrt(self.add(variance, epsilon))
        factor = self.mul(scale, spread)
        shift = self.sub(offset, self.mul(mean, factor))
        dtype = x.dtype
        if factor.dtype != dtype and not _fits(dtype, factor, self.mul(mean, spread)):
            dtype = factor.dtype
        factor, shift = (self.along(self.cast(v, dtype), axis, x.rank) for v in (factor, shift))
        return self.cast(self.add(self.mul(self.cast(x, dtype), factor), shift), x.dtype)

    def local_response_norm(
        self,
        x: Value,
        radius: int,
        bias: float,
        alpha: float,
        beta: float,
        channels_last: bool = True,
    ) -> Value:
        attrs = {"radius": radius, "bias": bias, "alpha": alpha, "beta": beta}
        return self.apply(LocalResponseNorm, x, **attrs, channels_last=channels_last)
