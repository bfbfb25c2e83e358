"""Activation functions."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from moco_nb.canonical.elementwise import Elementwise, elementwise, method
from moco_nb.canonical.registry import declare
from moco_nb.ir import Array, Value
from moco_nb.ir.declaration import Trait

if TYPE_CHECKING:
    from moco_nb.canonical import Builder

_activation = partial(elementwise, family="activation", dtypes="float")
_monotonic = partial(_activation, traits={Trait.MONOTONIC})
_clamp = partial(_activation, dtypes="number", traits={Trait.MONOTONIC, Trait.CLAMP})
GELU_CUBIC = 0.044715
GELU_TANH_SCALE = math.sqrt(2 / math.pi)


@declare(_activation)
def Gelu(b: Builder, x: Value, *, approximate: bool) -> Value:
    """x * (1 + erf(x / sqrt(2))) / 2, or its approximation by tanh (Hendrycks and Gimpel 2016)."""
    if approximate:
        cubic = x + b.square(x) * x * GELU_CUBIC
        gate = b.tanh(cubic * GELU_TANH_SCALE)
    else:
        gate = b.erf(x * math.sqrt(0.5))
    return x * 0.5 * (gate + 1)


def _prelu(x: Array, alpha: Array | float) -> Array:
    return np.where(x < 0, x * alpha, x)


def _decompose_prelu(b: Builder, x: Value, alpha: Value | float) -> Value:
    return b.relu(x) + b.minimum(x, 0) * alpha


def _decompose_clip(b: Builder, x: Value, *, low: float, high: float) -> Value:
    x = x if low == -math.inf else b.maximum(x, low)
    return x if high == math.inf else b.minimum(x, high)


@declare(_clamp, decompose=_decompose_clip)
def Clip(x: Array, *, low: float, high: float) -> Array:
    """min(max(x, low), high). Relu6 is Clip from 0 to 6."""
    return np.clip(x, low, high)


@declare(_activation, decompose=lambda b, x, alpha: b.relu(x) + b.expm1(b.minimum(x, 0)) * alpha)
def Elu(x: Array, *, alpha: float) -> Array:
    """(exp(x) - 1) * alpha where x is negative, and x elsewhere."""
    return np.where(x < 0, np.expm1(x) * alpha, x)


@declare(_monotonic, decompose=lambda b, x: b.relu(x) + b.log1p(b.exp(-abs(x))))
def Softplus(x: Array) -> Any:
    """log(1 + exp(x))."""
    return np.logaddexp(x, 0)


@declare(_activation, decompose=lambda b, x: x * (b.clip(x + 3, 0, 6) * (1 / 6)))
def HardSwish(x: Array) -> Any:
    """x * clip(x + 3, 0, 6) / 6."""
    return x * np.clip(x + 3, 0, 6) / 6


Relu = _clamp("Relu(x)", "max(x, 0).", lambda x: np.maximum(x, 0), lambda b, x: b.maximum(x, 0))
Tanh = _monotonic("Tanh(x)", "The hyperbolic tangent.", np.tanh)
Sigmoid = _monotonic("Sigmoid(x)", "1 / (1 + exp(-x)).", lambda x: 1 / (1 + np.exp(-x)))
_LEAKY = "x * alpha where x is negative, and x elsewhere.", _prelu, _decompose_prelu
LeakyRelu = _monotonic("LeakyRelu(x, *, alpha)", *_LEAKY, dtypes="number")
PRelu = _activation("PRelu(x, alpha)", *_LEAKY, dtypes="number")


class Activations(Elementwise):
    """The builder's methods for activation functions."""

    relu = method(Relu)
    tanh = method(Tanh)
    sigmoid = method(Sigmoid)
    prelu = method(PRelu)
    elu = method(Elu, alpha=1.0)
    softplus = method(Softplus)
    hard_swish = method(HardSwish)
    gelu = method(Gelu, approximate=False)

    def clip(self, x: Value, low: float, high: float) -> Value:
        """min(max(x, low), high), for two numbers."""
        return self.apply(Clip, x, low=low, high=high)

    def leaky_relu(self, x: Value, alpha: float) -> Value:
        """x * alpha where x is negative, and x elsewhere."""
        return self.apply(LeakyRelu, x, alpha=float(alpha))
