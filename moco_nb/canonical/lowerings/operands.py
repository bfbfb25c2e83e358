"""Ways to read and shape operands that many lowerings share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from moco_nb import limits
from moco_nb.canonical import END, Builder, Size, require
from moco_nb.canonical.registry import normal_axes
from moco_nb.errors import UnknownType
from moco_nb.ir import Dim, TensorType, Value, dims
from moco_nb.ir.inference import elements_of

Ints: TypeAlias = tuple[int, ...]
Values: TypeAlias = Sequence[Value]
Types: TypeAlias = tuple[TensorType, ...]
Axes: TypeAlias = Ints | Value
"""Axes that are not negative, or an int32 vector of them that is known only at run time."""


def arange(b: Builder, count: Size, dtype: str = "int32") -> Value:
    """The numbers from 0 up to, but not including, `count`."""
    return b.cast(b.range(0, count), dtype)


def flat(b: Builder, x: Value) -> Value:
    """Gives the elements as a vector."""
    return x if x.rank == 1 else b.reshape(x, [-1])


def merge_leading(b: Builder, x: Value, count: int) -> Value:
    """Merges the first `count` axes, which may be none, into one."""
    sizes = b.dims(x)
    return x if count == 1 else b.reshape(x, [b.product(sizes[:count]), *sizes[count:]])


def widened(b: Builder, x: Value) -> Value:
    """Casts 16-bit floats to float32, as kernels do so that their result is rounded only once."""
    return b.cast(x, "float32") if x.dtype in ("float16", "bfloat16") else x


def diagonal_offsets(b: Builder, rows: Size, columns: Size) -> Value:
    """A matrix of each element's column less its row: zero on the diagonal, positive above it."""
    return arange(b, columns) - b.unsqueeze(arange(b, rows), [1])


def as_indices(b: Builder, indices: Value) -> Value:
    """Casts indices to int32, unless they are int64."""
    return indices if indices.dtype == "int64" else b.cast(indices, "int32")


def cut_or_padded(b: Builder, x: Value, length: Size, axis: int = -1) -> Value:
    """Cuts one axis, or pads it with zeros, to this length."""
    if x.shape[axis] == length:
        return x
    sizes, pads = b.dims(x), list[tuple[Size, Size]]([(0, 0)] * x.rank)
    pads[axis] = 0, b.maximum(length - sizes[axis], 0)
    sizes[axis] = length
    return b.reshape(b.slice_axis(b.pad(x, pads), axis, 0, length), sizes)


def known_elements(vector: Value) -> list[Dim | None]:
    """What is known of each element of a vector of sizes or axes: a Dim, or None."""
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
    """Reads an operand that lists axes, which may count from the end."""
    if axes.const or axes.type.size == 0:
        return normal_axes(axes.ints if axes.const else (), rank)
    return b.wrap_indices(b.cast(flat(b, axes), "int32"), rank)


def axis_flags(b: Builder, axes: Value, rank: int) -> Value:
    """A bool vector that says for each axis whether it is one of `axes`."""
    return b.reduce_any(b.one_hot(axes, rank), [0])


def without_axes(b: Builder, x: Value, axes: Axes) -> Value:
    """Drops these axes, which have size 1."""
    if not isinstance(axes, Value):
        return b.squeeze(x, axes)
    if not (rank := x.rank - axes.static_dim(0)):
        return b.reshape(x, [])
    _, kept = b.top_k(b.where(axis_flags(b, axes, x.rank), 0, 1), rank)
    return b.reshape(x, b.gather(b.shape(x), kept))


def squeeze(b: Builder, x: Value, axes: Axes) -> Value:
    """As `without_axes`, but an empty list means every axis of size 1."""
    if not axes and not x.is_static:
        raise UnknownType("without axes, the open sizes decide its rank")
    return without_axes(b, x, axes or tuple(i for i, size in enumerate(x.shape) if size == 1))


def unsqueeze(b: Builder, x: Value, axes: Value) -> Value:
    """Inserts axes of size 1 at these positions in the result."""
    rank = x.rank + len(known_elements(axes))
    new = axes_of(b, axes, rank)
    if not isinstance(new, Value):
        require(len(new) + x.rank == rank, "an axis is repeated")
        return b.unsqueeze(x, new)
    is_old = b.where(axis_flags(b, new, rank), 0, 1)
    return b.reshape(x, b.gather(b.vector([1, *b.dims(x)]), b.cumsum(is_old, 0) * is_old))


def dilated(b: Builder, x: Value, steps: Sequence[int], fill: Value | None = None) -> Value:
    """Spreads the elements this many steps apart on each axis, and fills the gaps between."""
    for axis, step in enumerate(steps):
        if step > 1:
            sizes = b.dims(x)
            gaps = [(0, (step - 1) * (i == axis + 1)) for i in range(x.rank + 1)]
            sizes[axis] = sizes[axis] * step
            x = b.reshape(b.pad(b.unsqueeze(x, [axis + 1]), gaps, fill), sizes)
            x = b.slice_axis(x, axis, 0, sizes[axis] - (step - 1))
    return x
