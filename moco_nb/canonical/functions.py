"""Transcendental and activation functions, and the tests for values that are not finite."""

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

GELU_CUBIC = 0.044715
GELU_TANH_SCALE = math.sqrt(2 / math.pi)
_ERF_SERIES = [1 / 216, -1 / 42, 1 / 10, -1 / 3, 1]
_ERFC_FIT = [0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807]
_ERFC_FIT += [-0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223]
"""A Chebyshev fit whose relative error stays near 1.2e-7 in the tail, where 1 - erf is 0."""
_FEW, _IN_CACHE, _NO_TAIL = 2**12, 2**16, 12


def _error_function(x: Array, complement: bool = False) -> Array:
    """numpy has no erf. Large float32 arrays use a fit, which is faster than `math.erf`."""
    if x.dtype == np.float64 or x.size <= _FEW:
        exact = map(math.erfc if complement else math.erf, x.ravel().tolist())
        return np.fromiter(exact, float, x.size).reshape(x.shape)
    wide = x.astype(np.float64)
    t = 1 / (1 + np.abs(wide) / 2)
    tail = t * np.exp(np.polyval(_ERFC_FIT, t) - wide * wide)
    if complement:
        return np.where(x < 0, 2 - tail, tail)
    series = 2 / math.sqrt(math.pi) * wide * np.polyval(_ERF_SERIES, wide * wide)
    return np.where(np.abs(x) < 0.25, series, np.sign(wide) * (1 - tail))


def polynomial(b: Builder, x: Value, coefficients: list[float]) -> Value:
    """Evaluates a polynomial by Horner's method. The highest power comes first."""
    total = b.const(coefficients[0], x.dtype)
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


def _decompose_erf(b: Builder, x: Value) -> Value:
    """Abramowitz and Stegun 7.1.26 (error under 1.5e-7), and near zero the Taylor series."""
    t = 1 / (b.abs(x) * 0.3275911 + 1)
    tail = polynomial(b, t, [1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592])
    square = b.square(x)
    far = b.sign(x) * (1 - tail * t * b.exp(-square))
    series = [2 / math.sqrt(math.pi) * term for term in _ERF_SERIES]
    return b.where(b.less(square, 0.0625), x * polynomial(b, square, series), far)


def _decompose_erfc(b: Builder, x: Value) -> Value:
    t = 1 / (b.abs(x) * 0.5 + 1)
    tail = t * b.exp(polynomial(b, t, _ERFC_FIT) - b.square(x))
    return b.where(b.less(x, 0), 2 - tail, tail)


def _decompose_log1p(b: Builder, x: Value) -> Value:
    """Uses the Taylor series near zero, where 1 + x would round x away."""
    series = x * polynomial(b, x, [1 / 5, -1 / 4, 1 / 3, -1 / 2, 1])
    return b.where(b.less(b.abs(x), 0.05), series, b.log(x + 1))


def _decompose_expm1(b: Builder, x: Value) -> Value:
    return b.tanh(x * 0.5) * (b.exp(x) + 1)


def _decompose_cosh(b: Builder, x: Value) -> Value:
    return b.exp(x - math.log(2)) + b.exp(-math.log(2) - x)


def _decompose_asinh(b: Builder, x: Value) -> Value:
    size = b.abs(x)
    near = b.log1p(size + b.square(x) / (b.sqrt(b.square(x) + 1) + 1))
    is_large = b.greater(size, 200 if x.dtype == "float16" else 1e8)
    return b.sign(x) * b.where(is_large, b.log(size) + math.log(2), near)


def _decompose_acosh(b: Builder, x: Value) -> Value:
    return b.log(x + b.sqrt(x - 1) * b.sqrt(x + 1))


def _other_side(b: Builder, x: Value) -> Value:
    """sqrt(1 - x * x), in a form that keeps its digits near 1."""
    return b.sqrt((1 - x) * (1 + x))


def _decompose_atanh(b: Builder, x: Value) -> Value:
    return (b.log1p(x) - b.log1p(-x)) * 0.5


def _decompose_atan2(b: Builder, y: Value, x: Value) -> Value:
    """Finds the angle in the first quadrant, and then reflects it."""

    def has_sign_bit(value: Value) -> Value:
        return b.less(value + 1 / value, 0)  # The reciprocal tells the zeros apart.

    height, width = b.abs(y), b.abs(x)
    diagonal = b.sign(height)  # This stands for 0 / 0 and for infinity / infinity.
    angle = b.atan(b.where(b.equal(height, width), diagonal, height / width))
    angle = b.where(has_sign_bit(x), math.pi - angle, angle)
    return b.where(has_sign_bit(y), -angle, angle)


_function = partial(elementwise, dtypes="float")
_monotonic = partial(_function, traits={Trait.MONOTONIC})
_test = partial(elementwise, dtype="bool")

Exp = _monotonic("Exp(x)", "e ** x.", np.exp)
Log = _monotonic("Log(x)", "The natural logarithm.", np.log)
Sqrt = _monotonic("Sqrt(x)", "The square root.", np.sqrt)
Rsqrt = _monotonic("Rsqrt(x)", "1 / sqrt(x).", lambda x: 1 / np.sqrt(x), lambda b, x: 1 / b.sqrt(x))
Log1p = _monotonic("Log1p(x)", "log(1 + x), accurate near zero.", np.log1p, _decompose_log1p)
Expm1 = _function("Expm1(x)", "exp(x) - 1, accurate near zero.", np.expm1, _decompose_expm1)
Erf = _function("Erf(x)", "The error function.", _error_function, _decompose_erf)
Erfc = _function("Erfc(x)", "1 - erf(x).", lambda x: _error_function(x, True), _decompose_erfc)
Sin = _function("Sin(x)", "The sine.", np.sin)
Cos = _function("Cos(x)", "The cosine.", np.cos)
Tan = _function("Tan(x)", "The tangent.", np.tan, lambda b, x: b.sin(x) / b.cos(x))
# A target has Atan or Atan2; each decomposes into the other.
Atan = _function("Atan(x)", "The arctangent.", np.arctan, lambda b, x: b.atan2(x, 1))
Atan2 = _function("Atan2(y, x)", "The angle of the point (x, y).", np.arctan2, _decompose_atan2)
Asin = _function("Asin(x)", "The arcsine.", np.arcsin, lambda b, x: b.atan2(x, _other_side(b, x)))
Acos = _function("Acos(x)", "The arccosine.", np.arccos, lambda b, x: b.atan2(_other_side(b, x), x))
Sinh = _function("Sinh(x)", "The hyperbolic sine.", np.sinh, lambda b, x: b.tanh(x) * b.cosh(x))
Cosh = _function("Cosh(x)", "The hyperbolic cosine.", np.cosh, _decompose_cosh)
Asinh = _function("Asinh(x)", "The inverse of sinh.", np.arcsinh, _decompose_asinh)
Acosh = _function("Acosh(x)", "The inverse of cosh.", np.arccosh, _decompose_acosh)
Atanh = _function("Atanh(x)", "The inverse of tanh.", np.arctanh, _decompose_atanh)
IsNan = _test("IsNan(x)", "True for NaN.", np.isnan, lambda b, x: b.not_equal(x, x))
IsInf = _test("IsInf(x)", "True for inf and -inf.", np.isinf, lambda b, x: b.equal(abs(x), np.inf))


_activation = partial(_function, family="activation")
_rising = partial(_monotonic, family="activation")
_clamp = partial(_activation, dtypes="number", traits={Trait.MONOTONIC, Trait.CLAMP})


def _decompose_gelu(b: Builder, x: Value, *, approximate: bool) -> Value:
    if approximate:
        cubic = x + b.square(x) * x * GELU_CUBIC
        gate = b.tanh(cubic * GELU_TANH_SCALE)
    else:
        gate = b.erf(x * math.sqrt(0.5))
    return x * 0.5 * (gate + 1)


@declare(_activation, decompose=_decompose_gelu)
def Gelu(x: Array, *, approximate: bool) -> Any:
    """x * (1 + erf(x / sqrt(2))) / 2, or its approximation by tanh (Hendrycks and Gimpel 2016)."""
    x = x if x.dtype == np.float64 else x.astype(np.float32, copy=False)
    if approximate:
        return x * 0.5 * (np.tanh((x + x * x * x * GELU_CUBIC) * GELU_TANH_SCALE) + 1)
    if x.dtype == np.float64 or x.size <= _FEW:
        return x * 0.5 * (_error_function(x * math.sqrt(0.5)) + 1)
    pieces = np.array_split(x.ravel(), -(-x.size // _IN_CACHE))
    return np.concatenate(list(map(_gelu_in_float32, pieces))).reshape(x.shape)


def _gelu_in_float32(x: Array) -> Any:
    """relu(x) less |x| times the normal tail, in place, as calibration spends much time here."""
    size = np.minimum(np.abs(x), _NO_TAIL)
    t = 1 / (size * (0.5 * math.sqrt(0.5)) + 1)
    tail = np.full_like(x, _ERFC_FIT[0])
    for coefficient in _ERFC_FIT[1:]:
        tail *= t
        tail += coefficient
    tail -= size * size * 0.5
    return np.maximum(x, 0) - np.exp(tail, out=tail) * t * size * 0.5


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


@declare(_rising, decompose=lambda b, x: b.relu(x) + b.log1p(b.exp(-abs(x))))
def Softplus(x: Array) -> Any:
    """log(1 + exp(x))."""
    return np.logaddexp(x, 0)


@declare(_activation, decompose=lambda b, x: x * (b.clip(x + 3, 0, 6) * (1 / 6)))
def HardSwish(x: Array) -> Any:
    """x * clip(x + 3, 0, 6) / 6."""
    return x * np.clip(x + 3, 0, 6) / 6


@declare(_clamp, decompose=lambda b, x: b.maximum(x, 0))
def Relu(x: Array) -> Any:
    """max(x, 0)."""
    return x.clip(0, np.inf) if x.dtype == np.float32 else np.maximum(x, 0)  # clip is faster.


Tanh = _rising("Tanh(x)", "The hyperbolic tangent.", np.tanh)
Sigmoid = _rising("Sigmoid(x)", "1 / (1 + exp(-x)).", lambda x: 1 / (1 + np.exp(-x)))
_LEAKY = "x * alpha where x is negative, and x elsewhere.", _prelu, _decompose_prelu
LeakyRelu = _rising("LeakyRelu(x, *, alpha)", *_LEAKY, dtypes="number")
PRelu = _activation("PRelu(x, alpha)", *_LEAKY, dtypes="number")


class Functions(Elementwise):
    """The builder's methods for transcendental and activation functions."""

    exp = method(Exp)
    log = method(Log)
    sqrt = method(Sqrt)
    rsqrt = method(Rsqrt)
    log1p = method(Log1p)
    expm1 = method(Expm1)
    erf = method(Erf)
    erfc = method(Erfc)
    sin = method(Sin)
    cos = method(Cos)
    tan = method(Tan)
    atan = method(Atan)
    atan2 = method(Atan2)
    asin = method(Asin)
    acos = method(Acos)
    sinh = method(Sinh)
    cosh = method(Cosh)
    asinh = method(Asinh)
    acosh = method(Acosh)
    atanh = method(Atanh)
    is_nan = method(IsNan)
    is_inf = method(IsInf)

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
