"""Ops that make, reshape, slice and join tensors. The dynamic ones take sizes as operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from moco_nb.canonical import Builder, Size, require
from moco_nb.canonical.lowerings.complex import by_parts
from moco_nb.canonical.lowerings.indexing import dynamic_update_slice, moved_inside, slice_by_size
from moco_nb.canonical.lowerings.operands import Ints, Types, arange, dilated
from moco_nb.dialects.stablehlo.dialect import stablehlo
from moco_nb.dialects.stablehlo.lower.operands import others, padded, result_dtype, result_shape
from moco_nb.ir import Value, forwards
from moco_nb.ir.lowering import Lowering, Rule


def moves(*names: str) -> Callable[[Rule], Rule]:
    """Registers a lowering that only moves elements, and so takes complex ones part by part."""

    def register(function: Rule) -> Rule:
        inner = Lowering(function)

        @forwards(function)
        @wraps(function)
        def lower(b: Builder, *inputs: Value, **attrs: Any) -> Any:
            return by_parts(b, lambda *xs: function(b, *xs, **inner.arguments(attrs)), inputs)

        stablehlo.op(*names)(lower)
        return function

    return register


def _sizes(b: Builder, shape: Value | None, output_types: Types) -> Sequence[Size]:
    return b.elements(shape) if shape else result_shape(output_types)


moves("transpose")(lambda b, x, *, permutation=(): b.transpose(x, permutation))
moves("reverse")(lambda b, x, *, dimensions=(): b.reverse(x, dimensions))
moves("concatenate")(lambda b, *parts, dimension=0: b.concat(parts, dimension))
stablehlo.op("get_dimension_size")(lambda b, x, *, dimension: b.const(b.dim(x, dimension)))
stablehlo.op("optimization_barrier", "Sharding", "sdy.sharding_constraint", harmless=["sharding"])(
    lambda b, *xs: xs
)


@moves("reshape", "dynamic_reshape")
def reshape(b: Builder, x: Value, shape: Value | None = None, *, output_types: Types) -> Value:
    return b.reshape(x, _sizes(b, shape, output_types))


@moves("broadcast_in_dim", "dynamic_broadcast_in_dim")
def broadcast(
    b: Builder,
    x: Value,
    shape: Value | None = None,
    *,
    broadcast_dimensions: Ints = (),
    output_types: Types,
) -> Value:
    """The new axes that come first are left to the broadcast, so that a bias stays a vector."""
    sizes, axes = _sizes(b, shape, output_types), broadcast_dimensions
    require(len(axes) == x.rank, "it needs a place for each axis")
    x, first = b.transpose(x, map(axes.index, sorted(axes))), min(axes, default=len(sizes))
    new = [axis - first for axis in others(axes, len(sizes)) if axis > first]
    return b.broadcast_to(b.unsqueeze(x, new), sizes)


@stablehlo.op("iota", "dynamic_iota")
def iota(
    b: Builder, shape: Value | None = None, *, iota_dimension: int = 0, output_types: Types
) -> Value:
    sizes = _sizes(b, shape, output_types)
    require(0 <= iota_dimension < len(sizes), "its result has no axis {}", iota_dimension)
    numbers = arange(b, sizes[iota_dimension], result_dtype(output_types))
    return b.broadcast_to(b.along(numbers, iota_dimension, len(sizes)), sizes)


@moves("slice")
def slice_(
    b: Builder, x: Value, *, start_indices: Ints = (), limit_indices: Ints = (), strides: Ints = ()
) -> Value:
    return b.slice(x, start_indices, limit_indices, strides) if x.rank else x


@moves("real_dynamic_slice")
def real_dynamic_slice(b: Builder, x: Value, start: Value, limit: Value, strides: Value) -> Value:
    return b.slice(x, b.elements(start), b.elements(limit), strides.ints)


def _start(b: Builder, indices: Sequence[Value]) -> Value:
    return b.vector([b.size(index) for index in indices])


@moves("dynamic_slice")
def dynamic_slice(b: Builder, x: Value, *start: Value, slice_sizes: Ints = ()) -> Value:
    if not x.rank:
        return x
    size = b.vector(slice_sizes)
    return slice_by_size(b, x, moved_inside(b, x, _start(b, start), size), size)


@moves("dynamic_update_slice")
def update_slice(b: Builder, x: Value, update: Value, *start: Value) -> Value:
    return dynamic_update_slice(b, x, update, _start(b, start)) if x.rank else update


@moves("pad")
def pad(
    b: Builder,
    x: Value,
    fill: Value,
    *,
    edge_padding_low: Sequence[Any] = (),
    edge_padding_high: Sequence[Any] = (),
    interior_padding: Ints = (),
) -> Value:
    x = dilated(b, x, [gap + 1 for gap in interior_padding], b.scalar(fill))
    return padded(b, x, list(zip(edge_padding_low, edge_padding_high)), b.scalar(fill))


@moves("dynamic_pad")
def dynamic_pad(b: Builder, x: Value, fill: Value, low: Value, high: Value, gaps: Value) -> Any:
    edges = {"edge_padding_low": b.elements(low), "edge_padding_high": b.elements(high)}
    return pad(b, x, fill, interior_padding=gaps.ints, **edges)
