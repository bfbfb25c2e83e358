"""The operands and attributes that many ops share: types, axes and sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from moco_nb import limits
from moco_nb.canonical import END, Builder, Size
from moco_nb.canonical.registry import normal_axes, require
from moco_nb.formats.onnx import DTYPES
from moco_nb.ir import Dim, TensorType, Value, dims
from moco_nb.ir.inference import elements_of

Ints: TypeAlias = tuple[int, ...]
Types: TypeAlias = tuple[TensorType, ...]
Axes: TypeAlias = Ints | Value
"""Axes that are not negative, or an int32 vector of them that is known only at run time."""


def dtype_of(code: int) -> str:
    require(code in DTYPES, f"{code} is not an element type")
    return DTYPES[code]


def one_of(name: str, given: str, *choices: str) -> None:
    require(given in choices, f"its {name} is {given!r}, not one of {', '.join(choices)}")


def unless_empty(x: Value | None) -> Value | None:
    """Older exporters give an empty tensor for an absent operand."""
    return None if x is None or x.type.size == 0 else x


def operand(b: Builder, given: Value | None, attr: Any, dtype: str = "int64") -> Value | None:
    """An input that older opsets have as an attribute."""
    return given or (None if attr is None else b.const(attr, dtype))


def known_elements(vector: Value) -> list[Dim | None]:
    if vector.const or vector.elements is not None:
        return list(elements_of(vector).ravel())
    length = vector.static_dim(0) if vector.rank else 1
    require(length <= 2 * limits.RANK, f"{length} sizes are too many for one tensor")
    return [None] * length


def sizes_of(b: Builder, vector: Value) -> list[Size]:
    """The elements as int32. The huge numbers that stand for "all" saturate, at run time too."""
    known = known_elements(vector)
    plain = b.elements(vector)
    fits = [isinstance(k, int) or (k is not None and dims.fits_int32(k)) for k in known]
    if all(fits) or vector.dtype != "int64":
        return plain
    clamped = b.elements(b.maximum(b.minimum(vector, END), -END))
    return [p if is_safe else c for is_safe, p, c in zip(fits, plain, clamped)]


def axes_of(b: Builder, axes: Value, rank: int) -> Axes:
    if axes.const or axes.type.size == 0:
        return normal_axes(axes.ints if axes.const else (), rank)
    return b.wrap_indices(b.vector(b.elements(axes)), rank)


def axis_flags(b: Builder, axes: Value, rank: int) -> Value:
    """For each axis, whether it is one of `axes`."""
    return b.reduce_any(b.one_hot(axes, rank), [0])


def without_axes(b: Builder, x: Value, axes: Axes) -> Value:
    """Drops axes of size 1."""
    if not isinstance(axes, Value):
        return b.squeeze(x, axes)
    if not (rank := x.rank - axes.static_dim(0)):
        return b.reshape(x, [])
    _, kept = b.top_k(b.where(axis_flags(b, axes, x.rank), 0, 1), rank)
    return b.reshape(x, b.gather(b.shape(x), kept))


def per_axis(
    b: Builder, axes: Value | None, given: Sequence[Size], rank: int, default: int
) -> list[Size]:
    """An entry for every axis, from those for `axes`, which by default are the leading ones."""
    entries: list[Size] = [default] * rank
    listed = range(len(given)) if axes is None else b.elements(axes)
    for axis, size in zip(listed, given, strict=True):
        if isinstance(axis, int):
            entries[axis] = size
        else:
            position = b.wrap_indices(axis, rank)
            entries = [b.where(b.equal(position, i), size, old) for i, old in enumerate(entries)]
    return entries


def flat_around(b: Builder, x: Value, axis: int) -> Value:
    """As a matrix whose columns are the axes from `axis` on."""
    sizes = b.dims(x)
    return b.reshape(x, [b.product(sizes[:axis]), b.product(sizes[axis:])])


def floats(b: Builder, *operands: Value | Size | float) -> list[Value]:
    return [b.cast(x, "float32") for x in operands]
