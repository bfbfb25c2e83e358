"""Ops that reorder, join, cut and pad, and the builder's methods for moving data and for sizes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from moco_nb.canonical import reshaping
from moco_nb.canonical.elementwise import Elementwise
from moco_nb.canonical.registry import (
    Integers,
    Ints,
    normal_axes,
    normal_axis,
    require,
    require_shape,
)
from moco_nb.canonical.reshaping import check_parts, movement, sizes_in
from moco_nb.ir import Array, AxisMap, Dim, Quantization, Shape, Value, dims
from moco_nb.ir.declaration import Trait
from moco_nb.ir.emitter import Operand
from moco_nb.ir.inference import elements_of

if TYPE_CHECKING:
    from moco_nb.canonical import Builder

Size: TypeAlias = int | Value
"""A number, or a scalar that holds one at run time."""
Sizes: TypeAlias = Value | Sequence[Size]
Pairs: TypeAlias = Sequence[tuple[Size, Size]]
PadMode: TypeAlias = Literal["constant", "reflect", "symmetric"]

END = 2**31 - 1
"""As the end of a slice: through the last element. `-END` is the same for a negative step."""
_ROW_PER_AXIS = AxisMap(per_axis=(1,))


def _transposed_quantization(x: Value, *, perm: Ints) -> Quantization | None:
    return x.type.quantization and x.type.quantization.transposed(perm)


def _transpose_shape(x: Value, *, perm: Ints) -> Shape:
    if x.type.shape is None:
        return tuple(dims.unknown() for _ in perm)
    require(sorted(perm) == list(range(x.rank)), "{} does not permute {}", list(perm), x.type)
    return tuple([x.shape[axis] for axis in perm])


@movement(shape=_transpose_shape, quantization=_transposed_quantization, is_view=True)
def Transpose(x: Array, *, perm: Ints) -> Array:
    """Axis i of the result is axis perm[i] of x."""
    return x.transpose(perm)


def _concat_shape(*parts: Value, axis: int) -> Shape:
    shape = list(parts[0].shape)
    for part in parts[1:]:
        require(part.rank == len(shape), "its operands differ in rank")
        for i, dim in enumerate(part.shape):
            shape[i] = shape[i] + dim if i == axis else dims.unify(shape[i], dim)
    return tuple(shape)


@movement(data=None, traits={Trait.MERGES}, shape=_concat_shape, axis_map=AxisMap(data=None))
def Concat(*parts: Array, axis: int) -> Array:
    """Joins the parts along an axis."""
    return np.concatenate(parts, axis)


def _split_dtypes(x: Value, *, axis: int, sizes: Ints) -> list[str | None]:
    return [x.type.dtype] * len(sizes)


def _split_shape(x: Value, *, axis: int, sizes: Ints) -> list[Shape]:
    require(sizes and min(sizes) >= 0, "it cannot split into parts of the sizes {}", list(sizes))
    dims.unify(x.shape[axis], sum(sizes))
    return [(*x.shape[:axis], size, *x.shape[axis + 1 :]) for size in sizes]


def _decompose_split(b: Builder, x: Value, *, axis: int, sizes: Ints) -> list[Value]:
    return [b.slice_axis(x, axis, end - size, end) for size, end in zip(sizes, accumulate(sizes))]


@movement(shape=_split_shape, dtype=_split_dtypes, decompose=_decompose_split, axis_map=AxisMap())
def Split(x: Array, *, axis: int, sizes: Ints) -> list[Array]:
    """Cuts an axis into parts of these sizes, with an output for each."""
    return np.split(x, list(accumulate(sizes[:-1])), axis)


def _slice_length(dim: Dim, begin: Dim | None, end: Dim | None, step: int) -> Dim:
    if begin is None or end is None:
        return dims.unknown()
    if isinstance(dim, int) and isinstance(begin, int) and isinstance(end, int):
        return len(range(dim)[begin:end:step])
    if step < 0:
        starts_last = isinstance(begin, int) and (begin == -1 or begin >= END)
        is_whole = starts_last and isinstance(end, int) and end <= -END
        return (dim - step - 1) // -step if is_whole else dims.unknown()
    if not dims.is_nonnegative(begin) or not dims.is_nonnegative(end):
        return dims.unknown()
    stop = dim if isinstance(end, int) and end >= END else dims.minimum(end, dim)
    length = stop - dims.minimum(begin, stop)
    return (length + step - 1) // step if dims.is_nonnegative(length) else dims.unknown()


def _slice_shape(x: Value, begin: Value, end: Value, *, steps: Ints) -> Shape:
    bounds = elements_of(begin).ravel().tolist(), elements_of(end).ravel().tolist(), steps
    require({*map(len, bounds)} == {x.rank}, "{} needs bounds and a step for each axis", x.type)
    return tuple(map(_slice_length, x.shape, *bounds))


@movement(shape=_slice_shape, axis_map=AxisMap(1, (1, 2)), is_view=True)
def Slice(x: Array, begin: Integers, end: Integers, *, steps: Ints) -> Any:
    """Python's slicing, with an entry for every axis."""
    bounds: Any = (*map(slice, begin.tolist(), end.tolist(), steps), ...)
    return x[bounds]


def _pad_shape(x: Value, pads: Value, fill: Value | None, *, mode: str) -> Shape:
    amounts = sizes_in(pads)
    require(len(amounts) == 2 * x.rank, "{} needs {} pairs of pads", x.type, x.rank)
    require(all(map(dims.is_nonnegative, amounts)), "a pad is negative")
    return tuple(d + amounts[2 * i] + amounts[2 * i + 1] for i, d in enumerate(x.shape))


def _decompose_pad(b: Builder, x: Value, pads: Value, fill: Value | None, *, mode: str) -> Value:
    for axis in range(x.rank):
        before, after = b.elements(b.index(pads, axis))
        if before == after == 0:
            continue
        sizes = b.dims(x)
        if mode == "constant":
            value = fill or b.const(0, x.dtype)
            shapes = ([*sizes[:axis], n, *sizes[axis + 1 :]] for n in (before, after))
            head, tail = (b.fill(shape, value) for shape in shapes)
        else:
            edge = int(mode == "reflect")
            head = b.reverse(b.slice_axis(x, axis, edge, before + edge), [axis])
            tail = b.slice_axis(b.reverse(x, [axis]), axis, edge, after + edge)
        x = b.concat([*[head] * (before != 0), x, *[tail] * (after != 0)], axis)
    return x


@movement(traits={Trait.MERGES}, shape=_pad_shape, decompose=_decompose_pad, axis_map=_ROW_PER_AXIS)
def Pad(x: Array, pads: Integers, fill: Array | None, *, mode: PadMode) -> Any:
    """Extends each axis at both ends. `pads` is [rank, 2] and not negative; no `fill` is zero."""
    extra: Any = {} if fill is None else {"constant_values": fill}
    return np.pad(x, pads, mode, **extra) if x.ndim else x


def _tile_shape(x: Value, repeats: Value) -> Shape:
    require_shape(repeats, (x.rank,), "repeats")
    counts = sizes_in(repeats)
    require(all(map(dims.is_nonnegative, counts)), "a count is negative")
    return tuple(size * count for size, count in zip(x.shape, counts))


def _decompose_tile(b: Builder, x: Value, repeats: Value) -> Value:
    for axis, count in enumerate(b.elements(repeats)):
        if count != 1:
            sizes = b.dims(x)
            before, size, after = sizes[:axis], sizes[axis], sizes[axis + 1 :]
            spread = b.broadcast_to(b.unsqueeze(x, [axis]), [*before, count, size, *after])
            x = b.reshape(spread, [*before, count * size, *after])
    return x


@movement(shape=_tile_shape, decompose=_decompose_tile, axis_map=_ROW_PER_AXIS)
def Tile(x: Array, repeats: Integers) -> Array:
    """Repeats the whole of x along each axis."""
    return np.tile(x, repeats)


def _decompose_reverse(b: Builder, x: Value, *, axes: Ints) -> Value:
    bounds = [(-1, -END, -1) if axis in axes else (0, END, 1) for axis in range(x.rank)]
    return b.slice(x, *zip(*bounds))


@movement(decompose=_decompose_reverse, axis_map=AxisMap(), is_view=True)
def Reverse(x: Array, *, axes: Ints) -> Array:
    """Reverses the order along these axes."""
    return np.flip(x, axes)


class Movement(Elementwise):
    """The builder's methods for moving data, and the arithmetic on sizes that they need."""

    def shape(self, x: Value, dtype: str = "int32") -> Value:
        """The sizes of `x` as a vector, which is a constant if its shape is static."""
        if x.is_static:
            return self.const(x.shape, dtype)
        return self.apply(reshaping.ShapeOf, x, dtype=dtype)

    def dim(self, x: Value, axis: int) -> Size:
        """A size of `x`: a number where it is fixed, else an int32 scalar."""
        size = x.shape[axis := normal_axis(axis, x.rank)]
        return size if isinstance(size, int) else self.index(self.shape(x), axis)

    def dims(self, x: Value) -> list[Size]:
        """Every size of `x`, each as `dim` gives it."""
        return [self.dim(x, axis) for axis in range(x.rank)]

    def size(self, size: Size) -> Size:
        """A number if the value is constant, else an int32 scalar."""
        if not isinstance(size, Value):
            return max(-END, min(int(size), END))
        return self.size(size.item) if size.const else self.cast(self.scalar(size), "int32")

    def product(self, sizes: Iterable[Size]) -> Size:
        """The product of sizes, which is a number if they all are."""
        total: Size = 1
        for size in sizes:
            total = size if total == 1 else self.size(self.mul(total, size))
        return total

    def elements(self, vector: Sizes) -> list[Size]:
        """The entries of an integer vector of fixed length; numbers where they are known."""
        if not isinstance(vector, Value):
            return [self.size(size) for size in vector]
        check_parts(vector.type.size or 0)
        if vector.const:
            return self.elements(vector.ints)
        vector = vector if vector.rank == 1 else self.reshape(vector, [-1])
        return [self.size(self.index(vector, i)) for i in range(vector.static_dim(0))]

    def vector(self, sizes: Sizes) -> Value:
        """Numbers and scalars as one int32 vector. A value is taken as it is."""
        if isinstance(sizes, Value):
            return sizes
        sizes = self.elements(sizes)
        if not any(isinstance(size, Value) for size in sizes):
            return self.const(sizes, "int32")
        return self.stack([self.const(size, "int32") for size in sizes], 0)

    def scalar(self, x: Value) -> Value:
        """A value of one element, at rank 0."""
        return x if x.type.shape == () else self.reshape(x, [])

    def reshape(self, x: Value, shape: Sizes) -> Value:
        """The same elements in another shape. One size may be -1."""
        return self.apply(reshaping.Reshape, x, self.vector(shape))

    def squeeze(self, x: Value, axes: Iterable[int]) -> Value:
        """Removes these axes, which have size 1."""
        axes = normal_axes(axes, x.rank)
        return self.apply(reshaping.Squeeze, x, axes=axes) if axes else x

    def unsqueeze(self, x: Value, axes: Iterable[int]) -> Value:
        """Adds axes of size 1, at these positions in the result."""
        axes = tuple(axes)
        axes = axes and normal_axes(axes, x.rank + len(axes))
        return self.apply(reshaping.Unsqueeze, x, axes=axes) if axes else x

    def at_rank(self, x: Value, rank: int) -> Value:
        """Adds the leading axes that broadcasting to this rank would add."""
        return self.unsqueeze(x, range(rank - x.rank))

    def along(self, vector: Value, axis: int, rank: int) -> Value:
        """A vector shaped so that it broadcasts along one axis of a tensor of this rank."""
        later_axes = range(1, rank - normal_axis(axis, rank)) if vector.rank else ()
        return self.unsqueeze(vector, later_axes)

    def broadcast_to(self, x: Value, shape: Sizes) -> Value:
        """Repeats `x` along its axes of size 1, and along new leading axes."""
        return self.apply(reshaping.BroadcastTo, x, self.vector(shape))

    def fill(self, shape: Sizes, value: Operand, dtype: str | None = None) -> Value:
        """A tensor of this shape, with one value throughout."""
        return self.broadcast_to(self.const(value, dtype), shape)

    def fill_like(self, x: Value, value: float) -> Value:
        """A tensor with the shape and dtype of `x`, and one value throughout."""
        return self.fill(self.shape(x), value, x.dtype)

    def transpose(self, x: Value, perm: Iterable[int]) -> Value:
        """Axis i of the result is axis perm[i] of `x`."""
        perm = tuple(perm)
        perm = tuple([normal_axis(axis, len(perm)) for axis in perm])
        return x if perm == tuple(range(len(perm))) else self.apply(Transpose, x, perm=perm)

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        """Moves one axis, and keeps the others in their order."""
        perm = list(range(x.rank))
        perm.insert(normal_axis(destination, x.rank), perm.pop(normal_axis(source, x.rank)))
        return self.transpose(x, perm)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        """Joins the parts along an axis that they have."""
        require(parts, "it has nothing to join")
        if len(parts) == 1:
            return parts[0]
        return self.apply(Concat, *parts, axis=normal_axis(axis, parts[0].rank))

    def stack(self, parts: Sequence[Value], axis: int) -> Value:
        """Joins the parts along a new axis."""
        return self.concat([self.unsqueeze(part, [axis]) for part in parts], axis)

    def split(self, x: Value, axis: int, sizes: int | Sequence[int]) -> Sequence[Value]:
        """Cuts an axis into parts of these sizes, or into this many equal ones."""
        axis = normal_axis(axis, x.rank)
        check_parts(sizes if isinstance(sizes, int) else len(sizes))
        require(not isinstance(sizes, int) or sizes > 0, "it cannot split into {} parts", sizes)
        if isinstance(sizes, int) and isinstance(length := self.dim(x, axis), Value):
            size = self.floor_div(length, sizes)
            ends = [self.mul(size, i) for i in range(sizes + 1)]
            return [self.slice_axis(x, axis, *ends[i : i + 2]) for i in range(sizes)]  # type: ignore[arg-type]
        sizes = (x.static_dim(axis) // sizes,) * sizes if isinstance(sizes, int) else tuple(sizes)
        return self.emit(Split, [x], {"axis": axis, "sizes": sizes})

    def unstack(self, x: Value, axis: int, count: int | None = None) -> list[Value]:
        """The slices of `x` along an axis, which goes away."""
        count = x.static_dim(axis) if count is None else count
        check_parts(count)
        return [self.squeeze(part, [axis]) for part in self.split(x, axis, [1] * count)]

    def slice(
        self, x: Value, begin: Sizes, end: Sizes, steps: Iterable[int] | None = None
    ) -> Value:
        """Python's slicing, with an entry for every axis. `END` stands for an open end."""
        steps = tuple(steps or (1,) * x.rank)
        require(all(steps), "a step is zero")
        return self.apply(Slice, x, self.vector(begin), self.vector(end), steps=steps)

    def slice_axis(self, x: Value, axis: int, begin: Size, end: Size = END, step: int = 1) -> Value:
        """`x[begin:end:step]` on one axis."""
        bounds: list[tuple[Size, Size, int]] = [(0, END, 1)] * x.rank
        bounds[normal_axis(axis, x.rank)] = begin, end, step
        return self.slice(x, *zip(*bounds))

    def index(self, x: Value, position: int, axis: int = 0) -> Value:
        """`x[position]` on one axis, which goes away."""
        return self.squeeze(self.slice_axis(x, axis, position, position + 1 or END), [axis])

    def pad(
        self, x: Value, pads: Value | Pairs, fill: Operand | None = None, mode: PadMode = "constant"
    ) -> Value:
        """Extends each axis by a pair of amounts, before and after. The default fill is zero."""
        if not isinstance(pads, Value):
            pads = self.reshape(self.vector([n for pair in pads for n in pair]), [len(pads), 2])
        fill = 0 if fill is None and x.type.dtype == "string" else fill
        fill = fill if mode == "constant" else None
        value = None if fill is None else self.scalar(self.const(fill, x.dtype))
        if value and value.const and value.array == 0:
            value = None
        return self.apply(Pad, x, pads, value, mode=mode)

    def tile(self, x: Value, repeats: Sizes) -> Value:
        """Repeats the whole of `x` along each axis."""
        return self.apply(Tile, x, self.vector(repeats))

    def reverse(self, x: Value, axes: Iterable[int]) -> Value:
        """Reverses the order along these axes."""
        axes = normal_axes(axes, x.rank)
        return self.apply(Reverse, x, axes=axes) if axes else x

    def range(self, start: Operand, stop: Operand, step: Operand = 1) -> Value:
        """The vector start, start + step, ... short of `stop`."""
        return self.apply(reshaping.Range, *map(self.scalar, self.alike(start, stop, step)))
