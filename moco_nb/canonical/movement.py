"""Ops that rearrange elements, and the arithmetic on shapes that they need.

Shape and index operands may be int32 or int64; each target casts them to what it takes.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from moco_nb import limits
from moco_nb.canonical.elementwise import Elementwise
from moco_nb.canonical.registry import (
    common_dtype,
    define,
    normal_axes,
    normal_axis,
    require,
    same_quantization,
    same_shape,
)
from moco_nb.errors import LimitExceeded
from moco_nb.ir import Array, AxisMap, Dim, Op, Quantization, Shape, Value, dims
from moco_nb.ir.dtypes import INTEGERS
from moco_nb.ir.emitter import Operand
from moco_nb.ir.inference import elements_of
from moco_nb.ir.op import Family, Rule

if TYPE_CHECKING:
    from moco_nb.canonical import Builder

Size: TypeAlias = int | Value
"""A number, or a scalar that holds one at run time."""
Sizes: TypeAlias = Value | Sequence[Size]
PadMode: TypeAlias = Literal["constant", "reflect", "symmetric"]
END = 2**31 - 1
"""As the end of a slice: through the last element. `-END` is the same for a negative step."""


def mover(
    name: str, evaluate: Rule, family: Family = "shape", data: int | None = 1, **rules: Any
) -> Op:
    """An op that only moves the elements of its first `data` inputs, so it can move dims too."""

    def symbolic(*values: Value | None, **attrs: Any) -> Any:
        moved = [value for value in values[:data] if value]
        others = [
            value and value.array for value in values[len(moved) :] if not value or value.const
        ]
        if len(moved) + len(others) < len(values):
            return None
        return evaluate(*map(elements_of, moved), *others, **attrs)

    rules = {"symbolic": symbolic, "quantization": same_quantization} | rules
    return define(name, family, evaluate=evaluate, **rules)


def _check_parts(count: int) -> None:
    if count > limits.PARTS:
        raise LimitExceeded(
            f"A tensor would be taken in {count} parts; the limit is {limits.PARTS}."
        )


def sizes_in(vector: Value) -> list[Dim]:
    """The elements of a shape operand. One that might be negative or is unknown is a new symbol."""
    require(vector.dtype in INTEGERS, "a size is not an integer")
    _check_parts(vector.type.size or 0)
    elements = elements_of(vector).ravel().tolist()
    return [
        d if isinstance(d, int) or (d is not None and dims.is_nonnegative(d)) else dims.unknown()
        for d in elements
    ]


def _replace(shape: Shape, axis: int, dim: Dim) -> Shape:
    return (*shape[:axis], dim, *shape[axis + 1 :])


def _reshape_shape(x: Value, shape: Value) -> Shape:
    target = sizes_in(shape)
    total = dims.unknown() if x.type.shape is None else dims.product(x.shape)

    def complaint() -> str:
        return f"{dims.shape_text(x.type.shape)} cannot be reshaped to {dims.shape_text(target)}"

    open_axes = [i for i, d in enumerate(target) if d == -1 or not dims.knowledge(d)]
    if len(open_axes) > 1 and -1 in target:
        open_axes = [target.index(-1)]
    if target.count(-1) > 1 or any(isinstance(d, int) and d < -1 for d in target):
        require(False, complaint())
    if len(open_axes) == 1:
        (axis,) = open_axes
        rest = dims.product(target[:axis] + target[axis + 1 :])
        if (quotient := dims.divide_exactly(total, rest)) is not None:
            target[axis] = quotient
        elif target[axis] == -1:
            target[axis] = total // rest if rest else dims.unknown()
    if dims.is_static([total, *target]) and dims.product(target) != total:
        require(False, complaint())
    return tuple(target)


def _squeeze_shape(x: Value, *, axes: tuple[int, ...]) -> Shape:
    for axis in axes:
        dims.unify(x.shape[axis], 1)
    return tuple(d for axis, d in enumerate(x.shape) if axis not in axes)


def _unsqueeze_shape(x: Value, *, axes: tuple[int, ...]) -> Shape:
    rest = iter(x.shape)
    return tuple(1 if axis in axes else next(rest) for axis in range(x.rank + len(axes)))


def _decompose_squeeze(b: Builder, x: Value, *, axes: tuple[int, ...]) -> Value:
    return b.reshape(x, [d for axis, d in enumerate(b.dims(x)) if axis not in axes])


def _decompose_unsqueeze(b: Builder, x: Value, *, axes: tuple[int, ...]) -> Value:
    rest = iter(b.dims(x))
    return b.reshape(x, [1 if axis in axes else next(rest) for axis in range(x.rank + len(axes))])


def _broadcast_to_shape(x: Value, shape: Value) -> Shape:
    target = sizes_in(shape)
    require(all(map(dims.is_nonnegative, target)), "a size is negative")
    if x.type.shape is not None:
        require(x.rank <= len(target), f"{x.type} does not broadcast to rank {len(target)}")
        for axis, dim in enumerate(x.shape, len(target) - x.rank):
            if isinstance(dim, int) and dim != 1:
                target[axis] = dims.unify(dim, target[axis])
    return tuple(target)


def _transposed_quantization(x: Value, *, perm: tuple[int, ...]) -> Quantization | None:
    q = x.type.quantization
    return q if q is None or q.axis is None else q._replace(axis=perm.index(q.axis))


def _transpose_shape(x: Value, *, perm: tuple[int, ...]) -> Shape:
    if x.type.shape is None:
        return tuple(dims.unknown() for _ in perm)
    require(sorted(perm) == list(range(x.rank)), f"{list(perm)} does not permute {x.type}")
    return tuple([x.shape[axis] for axis in perm])


def _concat_shape(*parts: Value, axis: int) -> Shape:
    shape = list(parts[0].shape)
    for part in parts[1:]:
        require(part.rank == len(shape), "its operands differ in rank")
        for i, dim in enumerate(part.shape):
            shape[i] = shape[i] + dim if i == axis else dims.unify(shape[i], dim)
    return tuple(shape)


def _split_shape(x: Value, *, axis: int, sizes: tuple[int, ...]) -> list[Shape]:
    require(min(sizes) >= 0, "a size is negative")
    dims.unify(x.shape[axis], sum(sizes))
    return [_replace(x.shape, axis, size) for size in sizes]


def _decompose_split(b: Builder, x: Value, *, axis: int, sizes: tuple[int, ...]) -> list[Value]:
    return [b.slice_axis(x, axis, end - size, end) for size, end in zip(sizes, accumulate(sizes))]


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


def _slice_shape(x: Value, begin: Value, end: Value, *, steps: tuple[int, ...]) -> Shape:
    bounds = zip(
        x.shape, elements_of(begin).tolist(), elements_of(end).tolist(), steps, strict=True
    )
    return tuple(_slice_length(*axis) for axis in bounds)


def _slice(x: Array, begin: Array, end: Array, *, steps: tuple[int, ...]) -> Any:
    bounds: Any = (*map(slice, begin.tolist(), end.tolist(), steps), ...)
    return x[bounds]


def _pad_shape(x: Value, pads: Value, fill: Value | None, *, mode: str) -> Shape:
    amounts = sizes_in(pads)
    require(len(amounts) == 2 * x.rank, f"{x.type} needs {x.rank} pairs of pads")
    require(all(map(dims.is_nonnegative, amounts)), "a pad is negative")
    return tuple(d + amounts[2 * i] + amounts[2 * i + 1] for i, d in enumerate(x.shape))


def _pad(x: Array, pads: Array, fill: Array | None, *, mode: Any) -> Any:
    extra: Any = {} if fill is None else {"constant_values": fill}
    return np.pad(x, pads, mode, **extra) if x.ndim else x


def _decompose_pad(b: Builder, x: Value, pads: Value, fill: Value | None, *, mode: str) -> Value:
    for axis in range(x.rank):
        before, after = b.elements(b.index(pads, axis))
        if before == after == 0:
            continue
        sizes = b.dims(x)
        if mode == "constant":
            value = fill or b.const(0, x.dtype)
            head, tail = (
                b.fill([*sizes[:axis], n, *sizes[axis + 1 :]], value) for n in (before, after)
            )
        else:
            edge = int(mode == "reflect")
            head = b.reverse(b.slice_axis(x, axis, edge, b.add(before, edge)), [axis])
            tail = b.slice_axis(b.reverse(x, [axis]), axis, edge, b.add(after, edge))
        x = b.concat([*[head] * (before != 0), x, *[tail] * (after != 0)], axis)
    return x


def _decompose_tile(b: Builder, x: Value, repeats: Value) -> Value:
    for axis, count in enumerate(b.elements(repeats)):
        if count != 1:
            sizes = b.dims(x)
            before, size, after = sizes[:axis], sizes[axis], sizes[axis + 1 :]
            spread = b.broadcast_to(b.unsqueeze(x, [axis]), [*before, count, size, *after])
            x = b.reshape(spread, [*before, b.mul(count, size), *after])
    return x


def _decompose_reverse(b: Builder, x: Value, *, axes: tuple[int, ...]) -> Value:
    bounds = [(-1, -END, -1) if axis in axes else (0, END, 1) for axis in range(x.rank)]
    return b.slice(x, *zip(*bounds))


def _range_shape(start: Value, stop: Value, step: Value) -> Shape:
    if start.const and stop.const and step.const:
        require(step.item, "its step is zero")
        if start.array.dtype.kind == "f":
            return (max(int(np.ceil((stop.array - start.array) / step.array).item()), 0),)
        return (len(range(start.item, stop.item, step.item)),)
    if start.const and step.const and stop.elements is not None and step.item > 0:
        length = stop.elements.item() - start.item
        if dims.is_nonnegative(length):
            return ((length + step.item - 1) // step.item,)
    return (dims.unknown(),)


def _range(start: Array, stop: Array, step: Array) -> Any:
    length: Any = _range_shape(*map(Value.constant, (start, stop, step)))[0]
    return start + np.arange(length, dtype=start.dtype) * step


ShapeOf = define(
    "Shape",
    "shape",
    shape=lambda x, dtype: (dims.unknown() if x.type.shape is None else x.rank,),
    dtype=lambda x, dtype: dtype,
    evaluate=lambda x, dtype: x.shape,
    symbolic=lambda x, dtype: x.shape,
)
Reshape = mover("Reshape", lambda x, shape: x.reshape(shape), shape=_reshape_shape)
"""One size may be -1. A zero means zero."""
Squeeze = mover(
    "Squeeze",
    lambda x, axes: x.squeeze(axes),
    shape=_squeeze_shape,
    decompose=_decompose_squeeze,
    is_view=True,
)
Unsqueeze = mover(
    "Unsqueeze",
    lambda x, axes: np.expand_dims(x, axes),
    shape=_unsqueeze_shape,
    decompose=_decompose_unsqueeze,
    is_view=True,
)
BroadcastTo = mover(
    "BroadcastTo",
    lambda x, shape: np.broadcast_to(x, shape.tolist()),
    shape=_broadcast_to_shape,
    is_view=True,
)
Transpose = mover(
    "Transpose",
    lambda x, perm: x.transpose(perm),
    shape=_transpose_shape,
    quantization=_transposed_quantization,
    is_view=True,
)
Concat = mover(
    "Concat",
    lambda *parts, axis: np.concatenate(parts, axis),
    data=None,
    shape=_concat_shape,
    dtype=common_dtype,
    axis_map=AxisMap(data=None),
)
Split = mover(
    "Split",
    lambda x, axis, sizes: np.split(x, list(accumulate(sizes[:-1])), axis),
    shape=_split_shape,
    dtype=lambda x, axis, sizes: [x.type.dtype] * len(sizes),
    decompose=_decompose_split,
    axis_map=AxisMap(),
)
Slice = mover("Slice", _slice, shape=_slice_shape, axis_map=AxisMap(1, (1, 2)), is_view=True)
"""(x, begin, end): Python's slicing, with an entry for every axis."""
Pad = mover("Pad", _pad, shape=_pad_shape, decompose=_decompose_pad, axis_map=AxisMap(1, (1,)))
"""(x, pads, fill): `pads` is [rank, 2] and not negative; an absent fill is zero."""
Tile = mover(
    "Tile",
    np.tile,
    shape=lambda x, repeats: tuple(d * n for d, n in zip(x.shape, sizes_in(repeats), strict=True)),
    decompose=_decompose_tile,
    axis_map=AxisMap(1, (1,)),
)
Reverse = mover(
    "Reverse",
    lambda x, axes: np.flip(x, axes),
    shape=same_shape,
    decompose=_decompose_reverse,
    axis_map=AxisMap(),
    is_view=True,
)
Range = define("Range", "shape", shape=_range_shape, dtype=common_dtype, evaluate=_range)


class Movement(Elementwise):
    def shape(self, x: Value, dtype: str = "int32") -> Value:
        if x.is_static:
            return self.const(x.shape, dtype)
        return self.apply(ShapeOf, x, dtype=dtype)

    def dim(self, x: Value, axis: int) -> Size:
        """A size of `x`: a number where it is fixed, else an int32 scalar."""
        size = x.shape[axis]
        return size if isinstance(size, int) else self.index(self.shape(x), axis % x.rank)

    def dims(self, x: Value) -> list[Size]:
        return [self.dim(x, axis) for axis in range(x.rank)]

    def size(self, size: Size) -> Size:
        """A number if the value is constant, else an int32 scalar."""
        if not isinstance(size, Value):
            return max(-END, min(int(size), END))
        return self.size(size.item) if size.const else self.cast(self.scalar(size), "int32")

    def product(self, sizes: Iterable[Size]) -> Size:
        total: Size = 1
        for size in sizes:
            total = size if total == 1 else self.size(self.mul(total, size))
        return total

    def elements(self, vector: Sizes) -> list[Size]:
        """The entries of an integer vector of fixed length; numbers where they are known."""
        if not isinstance(vector, Value):
            return [self.size(size) for size in vector]
        _check_parts(vector.type.size or 0)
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
        return self.apply(Reshape, x, self.vector(shape))

    def squeeze(self, x: Value, axes: Iterable[int]) -> Value:
        axes = normal_axes(axes, x.rank)
        return self.apply(Squeeze, x, axes=axes) if axes else x

    def unsqueeze(self, x: Value, axes: Iterable[int]) -> Value:
        """The axes are positions in the result."""
        axes = tuple(axes)
        return self.apply(Unsqueeze, x, axes=normal_axes(axes, x.rank + len(axes))) if axes else x

    def at_rank(self, x: Value, rank: int) -> Value:
        """With the leading axes that broadcasting would add."""
        return self.unsqueeze(x, range(rank - x.rank))

    def along(self, vector: Value, axis: int, rank: int) -> Value:
        """A vector shaped so that it broadcasts along one axis of a tensor of this rank."""
        return (
            self.unsqueeze(vector, range(1, rank - normal_axis(axis, rank)))
            if vector.rank
            else vector
        )

    def broadcast_to(self, x: Value, shape: Sizes) -> Value:
        return self.apply(BroadcastTo, x, self.vector(shape))

    def fill(self, shape: Sizes, value: Operand, dtype: str | None = None) -> Value:
        return self.broadcast_to(self.const(value, dtype), shape)

    def fill_like(self, x: Value, value: float) -> Value:
        return self.fill(self.shape(x), value, x.dtype)

    def transpose(self, x: Value, perm: Iterable[int]) -> Value:
        perm = tuple(perm)
        perm = tuple([normal_axis(axis, len(perm)) for axis in perm])
        return x if perm == tuple(range(len(perm))) else self.apply(Transpose, x, perm=perm)

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        perm = list(range(x.rank))
        perm.insert(normal_axis(destination, x.rank), perm.pop(normal_axis(source, x.rank)))
        return self.transpose(x, perm)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        if len(parts) == 1:
            return parts[0]
        return self.apply(Concat, *parts, axis=normal_axis(axis, parts[0].rank))

    def stack(self, parts: Sequence[Value], axis: int) -> Value:
        return self.concat([self.unsqueeze(part, [axis]) for part in parts], axis)

    def split(self, x: Value, axis: int, sizes: int | Sequence[int]) -> Sequence[Value]:
        """Into pieces of these sizes, or into this many equal ones."""
        axis = normal_axis(axis, x.rank)
        _check_parts(sizes if isinstance(sizes, int) else len(sizes))
        if isinstance(sizes, int) and isinstance(length := self.dim(x, axis), Value):
            size = self.floor_div(length, sizes)
            ends = [self.mul(size, i) for i in range(sizes + 1)]
            return [self.slice_axis(x, axis, *ends[i : i + 2]) for i in range(sizes)]  # type: ignore[arg-type]
        sizes = (x.static_dim(axis) // sizes,) * sizes if isinstance(sizes, int) else tuple(sizes)
        return self.emit(Split, [x], {"axis": axis, "sizes": sizes})

    def unstack(self, x: Value, axis: int, count: int | None = None) -> list[Value]:
        count = x.static_dim(axis) if count is None else count
        _check_parts(count)
        return [self.squeeze(part, [axis]) for part in self.split(x, axis, [1] * count)]

    def slice(
        self, x: Value, begin: Sizes, end: Sizes, steps: Iterable[int] | None = None
    ) -> Value:
        steps = tuple(steps or (1,) * x.rank)
        require(all(steps), "a step is zero")
        return self.apply(Slice, x, self.vector(begin), self.vector(end), steps=steps)

    def slice_axis(self, x: Value, axis: int, begin: Size, end: Size = END, step: int = 1) -> Value:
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
        if not isinstance(pads, Value):
            pads = self.reshape(self.vector([n for pair in pads for n in pair]), [len(pads), 2])
        value = (
            None if fill is None or mode != "constant" else self.scalar(self.const(fill, x.dtype))
        )
        if value and value.const and value.item == 0:
            value = None
        return self.apply(Pad, x, pads, value, mode=mode)

    def tile(self, x: Value, repeats: Sizes) -> Value:
        return self.apply(Tile, x, self.vector(repeats))

    def reverse(self, x: Value, axes: Iterable[int]) -> Value:
        axes = normal_axes(axes, x.rank)
        return self.apply(Reverse, x, axes=axes) if axes else x

    def range(self, start: Operand, stop: Operand, step: Operand = 1) -> Value:
        return self.apply(Range, *map(self.scalar, self.alike(start, stop, step)))
