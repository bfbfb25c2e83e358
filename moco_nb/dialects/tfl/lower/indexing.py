"""Ops that read, write or find elements by index."""

from __future__ import annotations

from moco_nb.canonical import Builder
from moco_nb.canonical.lowerings.indexing import (
    gather,
    one_hot,
    reverse_sequence,
    scatter_add,
    unique,
)
from moco_nb.canonical.lowerings.operands import Types, as_indices
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.dialects.tfl.lower.operands import moves
from moco_nb.ir import Value

moves("SCATTER_ND")(scatter_add)
moves("REVERSE_SEQUENCE")(reverse_sequence)
moves("ONE_HOT")(one_hot)
moves("GATHER")(gather)
moves("GATHER_ND")(lambda b, x, indices: b.gather_nd(x, as_indices(b, indices)))
tfl.op("WHERE")(lambda b, x: b.nonzero(x))


@moves("TOPK_V2")
def top_k(b: Builder, x: Value, k: Value, *, output_types: Types) -> list[Value]:
    values, indices = b.top_k(x, k)
    return [values, b.cast(indices, output_types[1].dtype or "int32")]


@moves("UNIQUE")
def unique_(b: Builder, x: Value, *, idx_out_type: str = "int32") -> list[Value]:
    values, _, inverse, _ = unique(b, x)
    return [values, b.cast(inverse, idx_out_type)]
