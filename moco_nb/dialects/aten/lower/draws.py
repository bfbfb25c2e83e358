"""Random ops. Those named after a distribution fill a tensor, of which only the shape counts."""

from __future__ import annotations

import math

from moco_nb.canonical import Builder, Size
from moco_nb.canonical.lowerings import distributions
from moco_nb.dialects.aten.dialect import aten
from moco_nb.dialects.aten.lower.operands import Number, Sizes
from moco_nb.errors import Unsupported
from moco_nb.ir import Value
from moco_nb.ir.dtypes import FLOATS


def _real(b: Builder, x: Number) -> Value:
    return b.cast(x, "float32")


@aten.op("rand", "randn", "rand_like", "randn_like")
def standard(b: Builder, size: Sizes | Value, *, op_name: str, dtype: str) -> Value:
    if dtype not in FLOATS:
        raise Unsupported(f"it draws {dtype} numbers")
    shape = b.shape(size) if isinstance(size, Value) else size
    return b.random_normal(shape) if "randn" in op_name else distributions.uniform(b, shape, dtype)


@aten.op("randint", "randint_like")
def randint(
    b: Builder, like: Value | None = None, *, high: Number, low: Number = 0, size: Sizes = ()
) -> Value:
    return distributions.integers(b, b.shape(like) if like else size, low, high)


aten.op("randperm")(lambda b, count: distributions.permutation(b, b.size(count)))


@aten.op("uniform")
def uniform(b: Builder, x: Value, low: float = 0, high: float = 1) -> Value:
    return distributions.uniform(b, b.shape(x), x.dtype) * (high - low) + low


@aten.op("normal", "normal_functional")
def normal(
    b: Builder, like: Value | None = None, *, mean: Number = 0, std: Number = 1, size: Sizes = ()
) -> Value:
    mean, std = _real(b, mean), _real(b, std)
    shape = b.shape(like) if like else size or b.shape(mean + std)
    return b.random_normal(shape) * std + mean


@aten.op("bernoulli")
def bernoulli(b: Builder, x: Value, chance: Number | None = None) -> Value:
    return distributions.bernoulli(b, b.shape(x), x if chance is None else chance)


@aten.op("exponential")
def exponential(b: Builder, x: Value, rate: float = 1) -> Value:
    return distributions.exponential(b, b.shape(x)) / rate


@aten.op("geometric")
def geometric(b: Builder, x: Value, chance: float) -> Value:
    return b.ceil(distributions.exponential(b, b.shape(x)) / -math.log1p(-chance))


@aten.op("log_normal")
def log_normal(b: Builder, x: Value, mean: float = 1, std: float = 2) -> Value:
    return b.exp(b.random_normal(b.shape(x)) * std + mean)


@aten.op("cauchy")
def cauchy(b: Builder, x: Value, median: float = 0, sigma: float = 1) -> Value:
    return b.tan((b.random_uniform(b.shape(x)) - 0.5) * math.pi) * sigma + median


@aten.op("multinomial")
def multinomial(b: Builder, weights: Value, count: Size, replacement: bool = False) -> Value:
    """Without replacement, the winners of a race are taken (Efraimidis and Spirakis 2006)."""
    count = b.size(count)
    if not replacement and count != 1:
        times = distributions.exponential(b, b.shape(weights))
        return b.top_k(_real(b, weights) / times, count)[1]
    drawn = distributions.categorical(b, b.at_rank(weights, 2), count)
    return drawn if weights.rank == 2 else b.squeeze(drawn, [0])
