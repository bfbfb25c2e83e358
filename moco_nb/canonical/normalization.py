"""Softmax and the normalising layers."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from moco_nb.canonical.functions import Functions
from moco_nb.canonical.movement import Movement
from moco_nb.canonical.registry import Ints, declare, normal_axes, normal_axis, require_shape
from moco_nb.ir import AxisMap, Shape, Value
from moco_nb.ir.dtypes import float_limits

if TYPE_CHECKING:
    from moco_nb.canonical import Builder

Axes = Iterable[int]
_normalization = partial(declare, family="normalization", dtypes="float")
_FARTHEST_NARROW_MEAN = 8
"""A batch norm's mean this many standard deviations from zero cancels three bits."""


@_normalization()
def Softmax(b: Builder, x: Value, *, axis: int) -> Value:
    """exp(x) over its sum along an axis."""
    powers = b.exp(x - b.reduce_max(x, [axis], True))
    return powers / b.reduce_sum(powers, [axis], True)


@_normalization()
def LogSoftmax(b: Builder, x: Value, *, axis: int) -> Value:
    """The logarithm of Softmax."""
    shifted = x - b.reduce_max(x, [axis], True)
    return shifted - b.log(b.reduce_sum(b.exp(shifted), [axis], True))


def _norm_shape(x: Value, *factors: Value | None, **_: Any) -> Shape:
    for factor in factors:
        require_shape(factor, x.shape, "scale or offset", broadcasts=True)
    return x.shape


def _unit_rms(b: Builder, x: Value, scale: Value | None, axes: Ints, epsilon: float) -> Value:
    y = x * b.rsqrt(b.reduce_mean(b.square(x), axes, True) + epsilon)
    return y * scale if scale else y


@_normalization(shape=_norm_shape, axis_map=AxisMap(None))
def RMSNorm(b: Builder, x: Value, scale: Value | None, *, axes: Ints, epsilon: float) -> Value:
    """x / sqrt(mean(x * x) + epsilon) * scale (Zhang and Sennrich 2019). Scale broadcasts to x."""
    return _unit_rms(b, x, scale, axes, epsilon)


@_normalization(shape=_norm_shape, axis_map=AxisMap(None))
def LayerNorm(
    b: Builder, x: Value, scale: Value | None, offset: Value | None, *, axes: Ints, epsilon: float
) -> Value:
    """(x - mean) / sqrt(variance + epsilon) * scale + offset (Ba et al. 2016).

    Scale and offset broadcast to x. Over the spatial axes this is instance normalisation.
    """
    y = _unit_rms(b, x - b.reduce_mean(x, axes, True), scale, axes, epsilon)
    return y + offset if offset else y


@_normalization()
def LocalResponseNorm(
    b: Builder,
    x: Value,
    *,
    radius: int,
    bias: float,
    alpha: float,
    beta: float,
    channels_last: bool,
) -> Value:
    """x / (bias + alpha * the sum of squares within `radius` channels) ** beta."""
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


class Normalization(Movement, Functions):
    """The builder's methods for normalising."""

    def softmax(self, x: Value, axis: int = -1) -> Value:
        """exp(x) over its sum along an axis."""
        return self.apply(Softmax, x, axis=normal_axis(axis, x.rank))

    def log_softmax(self, x: Value, axis: int = -1) -> Value:
        """The logarithm of `softmax`."""
        return self.apply(LogSoftmax, x, axis=normal_axis(axis, x.rank))

    def layer_norm(
        self, x: Value, scale: Value | None, offset: Value | None, axes: Axes, epsilon: float
    ) -> Value:
        """Gives zero mean and unit variance over these axes, and then scales and shifts."""
        axes = normal_axes(axes, x.rank)
        return self.apply(LayerNorm, x, scale, offset, axes=axes, epsilon=float(epsilon))

    def rms_norm(self, x: Value, scale: Value | None, axes: Axes, epsilon: float) -> Value:
        """Divides by the root mean square over these axes, and multiplies by `scale`."""
        return self.apply(RMSNorm, x, scale, axes=normal_axes(axes, x.rank), epsilon=float(epsilon))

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
        """Batch normalisation with given statistics, each a vector along `axis`.

        It is one Mul and one Add, in the statistics' dtype if that of `x` is too narrow for them.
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
        """x / (bias + alpha * the sum of squares within `radius` channels) ** beta."""
        attrs = {"radius": radius, "bias": bias, "alpha": alpha, "beta": beta}
        return self.apply(LocalResponseNorm, x, **attrs, channels_last=channels_last)
