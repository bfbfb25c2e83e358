"""Ops that slice, split and pad."""

from __future__ import annotations

from collections.abc import Sequence

from moco_nb.canonical import Builder
from moco_nb.canonical.lowerings.indexing import (
    dynamic_update_slice,
    mirror_pad,
    slice_by_size,
    split_with_rest,
    strided_slice,
)
from moco_nb.canonical.lowerings.operands import Types
from moco_nb.dialects.tfl.lower.operands import is_quantized, moves
from moco_nb.ir import Value

moves("MIRROR_PAD")(mirror_pad)
moves("SLICE")(slice_by_size)
moves("STRIDED_SLICE")(strided_slice)
moves("SPLIT_V")(split_with_rest)
moves("DYNAMIC_UPDATE_SLICE")(dynamic_update_slice)


@moves("SPLIT")
def split(b: Builder, axis: Value, x: Value, *, output_types: Types) -> Sequence[Value]:
    return b.split(x, axis.item, len(output_types))


@moves("PAD", "PADV2")
def pad(b: Builder, x: Value, pads: Value, fill: Value | None = None) -> Value:
    if fill is None and (quantization := x.type.quantization) and is_quantized(x.type):
        return b.pad(x, pads, quantization.zero_point)
    return b.pad(x, pads, fill)
