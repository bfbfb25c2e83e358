"""Random ops."""

from __future__ import annotations

from moco_nb.canonical import Builder, require
from moco_nb.canonical.lowerings import distributions
from moco_nb.canonical.lowerings.operands import Ints
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.dialects.onnx.lower.operands import dtype_of
from moco_nb.ir import Value
from moco_nb.ir.dtypes import FLOATS


def _seeds(seed: float | None) -> Ints:
    return () if seed is None else (int(seed),)


@onnx.op("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def floats(
    b: Builder,
    like: Value | None = None,
    *,
    op_name: str,
    shape: Ints = (),
    dtype: int = 0,
    seed: float | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    low: float = 0.0,
    high: float = 1.0,
) -> Value:
    name = dtype_of(dtype) if dtype else like.dtype if like else "float32"
    require(name in FLOATS, "it cannot draw {}", name)
    sizes = b.shape(like) if like else b.vector(shape)
    if "Normal" in op_name:
        return b.cast(b.random_normal(sizes, _seeds(seed)) * scale + mean, name)
    return distributions.uniform(b, sizes, name, _seeds(seed)) * (high - low) + low


@onnx.op("Bernoulli")
def bernoulli(b: Builder, chance: Value, *, dtype: int = 0, seed: float | None = None) -> Value:
    drawn = distributions.bernoulli(b, b.shape(chance), chance, _seeds(seed))
    return b.cast(drawn, dtype_of(dtype) if dtype else chance.dtype)


@onnx.op("Multinomial")
def multinomial(
    b: Builder, logits: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Value:
    return b.cast(distributions.from_logits(b, logits, sample_size, _seeds(seed)), dtype_of(dtype))
