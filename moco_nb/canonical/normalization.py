"""Softmax and the normalising layers."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from moco_nb.canonical.functions import Functions
from moco_nb.canonical.movement import Movement
from moco_nb.canonical.registry import (
    define,
    normal_axes,
    normal_axis,
    require_broadcast,
    same_shape,
)
from moco_nb.ir import AxisMap, Shape, Value
from moco_nb.ir.declaration import Trait
from moco_nb.ir.dtypes import float_limits

if TYPE_CHECKING:
    from moco_nb.canonical import Builder

_normalization = partial(define, family="normalization", dtypes="float", shape=same_shape)
_FARTHEST_NARROW_MEAN = 8
"""A batch norm's mean this many standard deviations from zero cancels three bits."""


def _decompose_softmax(b: Builder, x: Value, *, axis: int) -> Value:
    powers = b.exp(x - b.reduce_max(x, [axis], True))
    return powers / b.reduce_sum(powers, [axis], True)


def _decompose_log_softmax(b: Builder, x: Value, *, axis: int) -> Value:
    shifted = x - b.reduce_max(x, [axis], True)
    return shifted - b.log(b.reduce_sum(b.exp(shifted), [axis], True))


def _norm_shape(x: Value, *factors: Value | None, **_: Any) -> Shape:
    for factor in factors:
        require_broadcast(factor, x.shape)
    return x.shape


def _decompose_rms_norm(
    b: Builder, x: Value, scale: Value | None, *, axes: tuple[int, ...], epsilon: float
) -> Value:
    y = x * b.rsqrt(b.reduce_mean(b.square(x), axes, True) + epsilon)
    return y * scale if scale else y


def _decompose_layer_norm(
    b: Builder, x: Value, scale: Value | None, offset: Value | None, **attrs: Any
) -> Value:
    y = _decompose_rms_norm(b, x - b.reduce_mean(x, attrs["axes"], True), scale, **attrs)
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


Softmax = _normalization(
    "Softmax(x, *, axis)", "exp(x) over its sum along an axis.", decompose=_decompose_softmax
)
LogSoftmax = _normalization(
    "LogSoftmax(x, *, axis)", "The logarithm of Softmax.", decompose=_decompose_log_softmax
)
LayerNorm = _normalization(
    "LayerNorm(x, scale?, offset?, *, axes, epsilon)",
    "(x - mean) / sqrt(variance + epsilon) * scale + offset (Ba et al. 2016). Scale and offset "
    "broadcast to x. Over the spatial axes this is instance normalisation.",
    shape=_norm_shape,
    decompose=_decompose_layer_norm,
    axis_map=AxisMap(None),
)
RMSNorm = _normalization(
    "RMSNorm(x, scale?, *, axes, epsilon)",
    "x / sqrt(mean(x * x) + epsilon) * scale (Zhang and Sennrich 2019). Scale broadcasts to x.",
    shape=_norm_shape,
    decompose=_decompose_rms_norm,
    axis_map=AxisMap(None),
)
LocalResponseNorm = _normalization(
    "LocalResponseNorm(x, *, radius, bias, alpha, beta, channels_last)",
    "x / (bias + alpha * the sum of squares within `radius` channels) ** beta.",
    traits={Trait.SPATIAL},
    decompose=_decompose_lrn,
)


class Normalization(Movement, Functions):
    def softmax(self, x: Value, axis: int = -1) -> Value:
        """exp(x) over its sum along an axis."""
        return self.apply(Softmax, x, axis=normal_axis(axis, x.rank))

    def log_softmax(self, x: Value, axis: int = -1) -> Value:
        """The logarithm of `softmax`."""
        return self.apply(LogSoftmax, x, axis=normal_axis(axis, x.rank))

    def layer_norm(
        self,
        x: Value,
        scale: Value | None,
        offset: Value | None,
        axes: Iterable[int],
        epsilon: float,
    ) -> Value:
        """Gives zero mean and unit variance over these axes, and then scales and shifts."""
        axes = normal_axes(axes, x.rank)
        return self.apply(LayerNorm, x, scale, offset, axes=axes, epsilon=float(epsilon))

    def rms_norm(self, x: Value, scale: Value | None, axes: Iterable[int], epsilon: float) -> Value:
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
