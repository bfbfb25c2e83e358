"""Draws from other distributions and in other dtypes, made of Canonical's two."""

from __future__ import annotations

import math

from moco_nb.canonical import Builder, Size
from moco_nb.canonical.lowerings.operands import Ints
from moco_nb.canonical.movement import Sizes
from moco_nb.ir import Value
from moco_nb.ir.emitter import Operand

MANTISSA_BITS = {"bfloat16": 7, "float16": 10, "float32": 23, "float64": 52}
_BITS_PER_DRAW = 20


def uniform(b: Builder, shape: Sizes, dtype: str, seeds: Ints = ()) -> Value:
    """From 0 up to 1. A 16-bit float is rounded down, as it could otherwise reach 1."""
    drawn, steps = b.random_uniform(shape, seeds), 2 ** MANTISSA_BITS[dtype]
    return b.cast(b.floor(drawn * steps) / steps if dtype.endswith("16") else drawn, dtype)


def exponential(b: Builder, shape: Sizes, seeds: Ints = ()) -> Value:
    """With a mean of 1. It is never zero, so that it can be divided by."""
    return b.maximum(-b.log(1 - b.random_uniform(shape, seeds)), 2.0**-25)


def truncated_normal(b: Builder, shape: Sizes, seeds: Ints = ()) -> Value:
    """The standard normal distribution within 2 of its mean, by inverse transform sampling."""
    from moco_nb.canonical.lowerings.special import inverse_erf  # It is slow to import.

    share = (b.random_uniform(shape, seeds) * 2 - 1) * math.erf(math.sqrt(2))
    return b.clip(inverse_erf(b, share) * math.sqrt(2), -2, 2)


def integers(b: Builder, shape: Sizes, low: Operand, high: Operand, seeds: Ints = ()) -> Value:
    """int64 numbers from `low` up to, but not including, `high`.

    A float32 has too few bits to cover a wide range evenly, so three make each number.
    """
    shape = b.concat([b.const([3]), b.cast(b.vector(shape), "int32")], 0)
    parts = b.cast(b.random_uniform(shape, seeds) * 2**_BITS_PER_DRAW, "int64")
    first, second, third = b.unstack(parts, 0, 3)
    bits = (first * 2**_BITS_PER_DRAW + second) * 2**_BITS_PER_DRAW + third
    start, end = b.cast(low, "int64"), b.cast(high, "int64")
    return b.add(start, bits % (end - start))


def bernoulli(b: Builder, shape: Sizes, chance: Operand, seeds: Ints = ()) -> Value:
    """True with this chance."""
    return b.less(b.random_uniform(shape, seeds), b.cast(chance, "float32"))


def categorical(b: Builder, weights: Value, count: Size, seeds: Ints = ()) -> Value:
    """For each row of weights, `count` int32 indices, each as likely as its weight is large."""
    totals = b.cumsum(b.cast(weights, "float32"), 1)
    marks = b.random_uniform([b.dim(weights, 0), count], seeds) * b.slice_axis(totals, 1, -1)
    is_passed = b.less_equal(b.unsqueeze(totals, [1]), b.unsqueeze(marks, [2]))
    return b.minimum(b.reduce_sum(b.cast(is_passed, "int32"), [2]), b.dim(weights, 1) - 1)


def from_logits(b: Builder, logits: Value, count: Size, seeds: Ints = ()) -> Value:
    """As `categorical`, from the logarithms of the weights."""
    return categorical(b, b.softmax(b.cast(logits, "float32")), count, seeds)


def permutation(b: Builder, count: Size, seeds: Ints = ()) -> Value:
    """The int32 numbers below `count` in a random order."""
    return b.top_k(b.random_uniform([count], seeds), count)[1]


def seed_pair(*, seed: int = 0, seed2: int = 0) -> Ints:
    """Reads the seeds of TensorFlow and TFLite, for which two zeros mean none."""
    return (seed, seed2) if seed or seed2 else ()
