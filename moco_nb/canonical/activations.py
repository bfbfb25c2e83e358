"""Activation functions."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from moco_nb.canonical.elementwise import Elementwise, elementwise, method
from moco_nb.ir import Value

if TYPE_CHECKING:
    from moco_nb.canonical import Builder

_activation = partial(elementwise, family="activation")
GELU_CUBIC = 0.044715
GELU_TANH_SCALE = math.sqrt(2 / math.pi)


def _decompose_gelu(b: Builder, x: Value, *, approximate: bool) -> Value:
    if approximate:
        cubic = x + b.square(x) * x * GELU_CUBIC
        gate = b.tanh(cubic * GELU_TANH_SCALE)
    else:
        gate = b.erf(x * math.sqrt(0.5))
    return x * 0.5 * (gate + 1)


def _decompose_prelu(b: Builder, x: Value, alpha: Value | float) -> Value:
    return b.relu(x) + b.minimum(x, 0) * alpha


def _decompose_clip(b: Builder, x: Value, *, low: float, high: float) -> Value:
    x = x if low == -math.inf else b.maximum(x, low)
    return x if high == math.inf else b.minimum(x, high)


Relu = _activation("Relu", lambda x: np.maximum(x, 0), lambda b, x: b.maximum(x, 0))
Clip = _activation("Clip", lambda x, low, high: np.clip(x, low, high), _decompose_clip)
"""Relu6 is Clip from 0 to 6."""
Tanh = _activation("Tanh", np.tanh)
Sigmoid = _activation("Sigmoid", lambda x: 1 / (1 + np.exp(-x)))
LeakyRelu = _activation(
    "LeakyRelu", lambda x, alpha: np.where(x < 0, x * alpha, x), _decompose_prelu
)
PRelu = _activation("PRelu", lambda x, alpha: np.where(x < 0, x * alpha, x), _decompose_prelu)
Elu = _activation(
    "Elu",
    lambda x, alpha: np.where(x < 0, np.expm1(x) * alpha, x),
    lambda b, x, alpha: b.add(b.relu(x), b.mul(b.expm1(b.minimum(x, 0)), alpha)),
)
Softplus = _activation(
    "Softplus",
    lambda x: np.logaddexp(x, 0),
    lambda b, x: b.add(b.relu(x), b.log1p(b.exp(b.neg(b.abs(x))))),
)
HardSwish = _activation(
    "HardSwish",
    lambda x: x * np.clip(x + 3, 0, 6) / 6,
    lambda b, x: b.mul(x, b.mul(b.clip(b.add(x, 3), 0, 6), 1 / 6)),
)
Gelu = _activation("Gelu", None, _decompose_gelu)


class Activations(Elementwise):
    relu = method(Relu)
    tanh = method(Tanh)
    sigmoid = method(Sigmoid)
    prelu = method(PRelu)
    elu = method(Elu, alpha=1.0)
    softplus = method(Softplus)
    hard_swish = method(HardSwish)
    gelu = method(Gelu, approximate=False)

    def clip(self, x: Value, low: float, high: float) -> Value:
        return self.apply(Clip, x, low=low, high=high)

    def leaky_relu(self, x: Value, alpha: float) -> Value:
        return self.apply(LeakyRelu, x, alpha=float(alpha))
