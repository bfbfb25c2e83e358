"""Random ops."""

from __future__ import annotations

from typing import Any

from moco_nb.canonical import Builder
from moco_nb.canonical.lowerings.distributions import from_logits, seed_pair
from moco_nb.canonical.lowerings.operands import Types
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.dialects.tfl.lower.elementwise import declared_dtype
from moco_nb.ir import Value, forwards


@tfl.op("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")
@forwards(seed_pair)
def floats(b: Builder, shape: Value, *, op_name: str, **seeds: Any) -> Value:
    draw = b.random_uniform if op_name == "RANDOM_UNIFORM" else b.random_normal
    return draw(shape, seed_pair(**seeds))


@tfl.op("MULTINOMIAL")
@forwards(seed_pair)
def multinomial(b: Builder, x: Value, count: Value, *, output_types: Types, **seeds: Any) -> Value:
    drawn = from_logits(b, x, b.size(count), seed_pair(**seeds))
    return b.cast(drawn, declared_dtype(output_types))
