"""The builder's methods for moving data, and the arithmetic on sizes that they need."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal, TypeAlias

from moco_nb.canonical.arranging import END, Concat, Pad, Reverse, Slice, Split, Tile, Transpose
from moco_nb.canonical.elementwise import Elementwise
from moco_nb.canonical.registry import normal_axes, normal_axis, require
from moco_nb.canonical.reshaping import (
    BroadcastTo,
    Range,
    Reshape,
    ShapeOf,
    Squeeze,
    Unsqueeze,
    check_parts,
)
from moco_nb.ir import Value
from moco_nb.ir.emitter import Operand

Size: TypeAlias = int | Value
"""A number, or a scalar that holds one at run time."""
Sizes: TypeAlias = Value | Sequence[Size]
PadMode: TypeAlias = Literal["constant", "reflect", "symmetric"]


class Movement(Elementwise):
    def shape(self, x: Value, dtype: str = "int32") -> Value:
        """The sizes of `x` as a vector, which is a constant if its shape is static."""
        if x.is_static:
            return self.const(x.shape, dtype)
        return self.apply(ShapeOf, x, dtype=dtype)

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
            return [self.size(size) for size in vector.ints]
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
        return self.apply(Reshape, x, self.vector(shape))

    def squeeze(self, x: Value, axes: Iterable[int]) -> Value:
        """Removes these axes, which have size 1."""
        axes = normal_axes(axes, x.rank)
        return self.apply(Squeeze, x, axes=axes) if axes else x

    def unsqueeze(self, x: Value, axes: Iterable[int]) -> Value:
        """Adds axes of size 1, at these positions in the result."""
        axes = tuple(axes)
        return self.apply(Unsqueeze, x, axes=normal_axes(axes, x.rank + len(axes))) if axes else x

    def at_rank(self, x: Value, rank: int) -> Value:
        """Adds the leading axes that broadcasting to this rank would add."""
        return self.unsqueeze(x, range(rank - x.rank))

    def along(self, vector: Value, axis: int, rank: int) -> Value:
        """A vector shaped so that it broadcasts along one axis of a tensor of this rank."""
        return self.unsqueeze(
            vector, range(1, rank - normal_axis(axis, rank)) if vector.rank else ()
        )

    def broadcast_to(self, x: Value, shape: Sizes) -> Value:
        """Repeats `x` along its axes of size 1, and along new leading axes."""
        return self.apply(BroadcastTo, x, self.vector(shape))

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
        self,
        x: Value,
        pads: Value | Sequence[tuple[Size, Size]],
        fill: Operand | None = None,
        mode: PadMode = "constant",
    ) -> Value:
        """Extends each axis by a pair of amounts, before and after. The default fill is zero."""
        if not isinstance(pads, Value):
            pads = self.reshape(self.vector([n for pair in pads for n in pair]), [len(pads), 2])
        fill = fill if mode == "constant" else None
        value = None if fill is None else self.scalar(self.const(fill, x.dtype))
        if value and value.const and value.item == 0:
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
        return self.apply(Range, *map(self.scalar, self.alike(start, stop, step)))
