"""Ops that read or change a shape and leave the elements in their order.

Shape and index operands may be int32 or int64; each target casts them to what it takes.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from moco_nb import limits
from moco_nb.canonical.registry import Integers, Ints, declare, define, require, same_quantization
from moco_nb.errors import InvalidModel, LimitExceeded
from moco_nb.ir import Array, AxisMap, Dim, Op, Shape, Value, dims
from moco_nb.ir.declaration import Trait
from moco_nb.ir.dtypes import INTEGERS
from moco_nb.ir.inference import elements_of
from moco_nb.ir.lowering import Rule

if TYPE_CHECKING:
    from moco_nb.canonical import Builder


def define_movement(
    signature: str, description: str, evaluate: Rule, data: int | None = 1, **rules: Any
) -> Op:
    """Defines an op that only moves the elements of its first `data` inputs.

    Its evaluation then also works on the symbolic elements of a dynamic shape.
    """

    def symbolic(*values: Value | None, **attrs: Any) -> Any:
        moved = [value for value in values[:data] if value]
        if not all(value.const for value in values[len(moved) :] if value):
            return None
        others = [value and value.array for value in values[len(moved) :]]
        try:
            return evaluate(*map(elements_of, moved), *others, **attrs)
        except IndexError as error:
            raise InvalidModel(f"an index is out of range ({error})") from None

    how: dict[str, Any] = {"family": "shape", "traits": {Trait.MOVES}, "symbolic": symbolic}
    how |= {"quantization": same_quantization} | rules
    return define(signature, description, evaluate=evaluate, **how)


movement = partial(declare, define_movement)
_reshaping = partial(movement, traits={Trait.MOVES, Trait.RESHAPE})


def check_parts(count: int) -> None:
    """Raises LimitExceeded if so many parts of one tensor would each need a node."""
    if count > limits.PARTS:
        raise LimitExceeded(f"A tensor would be cut in {count} parts; the limit is {limits.PARTS}.")


def sizes_in(vector: Value) -> list[Dim]:
    """The elements of a shape operand. One that might be negative or is unknown is a new symbol."""
    require(vector.dtype in INTEGERS, "a size is not an integer")
    check_parts(vector.type.size or 0)
    elements = elements_of(vector).ravel().tolist()
    return [
        d if isinstance(d, int) or (d is not None and dims.is_nonnegative(d)) else dims.unknown()
        for d in elements
    ]


def _reshape_shape(x: Value, shape: Value) -> Shape:
    target = sizes_in(shape)
    total = dims.unknown() if x.type.shape is None else dims.product(x.shape)
    complaint = "{} cannot be reshaped to {}"
    open_axes = [i for i, d in enumerate(target) if d == -1 or not dims.knowledge(d)]
    if len(open_axes) > 1 and -1 in target:
        open_axes = [target.index(-1)]
    is_valid = target.count(-1) < 2 and not any(isinstance(d, int) and d < -1 for d in target)
    require(is_valid, complaint, x.type, target)
    if len(open_axes) == 1:
        (axis,) = open_axes
        rest = dims.product(target[:axis] + target[axis + 1 :])
        if (quotient := dims.divide_exactly(total, rest)) is not None:
            target[axis] = quotient
        elif target[axis] == -1:
            target[axis] = total // rest if rest else dims.unknown()
    if dims.is_static([total, *target]):
        require(dims.product(target) == total, complaint, x.type, target)
    return tuple(target)


@_reshaping(shape=_reshape_shape)
def Reshape(x: Array, shape: Integers) -> Array:
    """The same elements in another shape. One size may be -1, and a zero means zero."""
    return x.reshape(shape)


def _squeeze_shape(x: Value, *, axes: Ints) -> Shape:
    for axis in axes:
        dims.unify(x.shape[axis], 1)
    return tuple(d for axis, d in enumerate(x.shape) if axis not in axes)


def _decompose_squeeze(b: Builder, x: Value, *, axes: Ints) -> Value:
    return b.reshape(x, [d for axis, d in enumerate(b.dims(x)) if axis not in axes])


@_reshaping(shape=_squeeze_shape, decompose=_decompose_squeeze, is_view=True)
def Squeeze(x: Array, *, axes: Ints) -> Array:
    """Removes these axes, which have size 1."""
    return x.squeeze(axes)


def _unsqueeze_shape(x: Value, *, axes: Ints) -> Shape:
    rest = iter(x.shape)
    return tuple(1 if axis in axes else next(rest) for axis in range(x.rank + len(axes)))


def _decompose_unsqueeze(b: Builder, x: Value, *, axes: Ints) -> Value:
    rest = iter(b.dims(x))
    return b.reshape(x, [1 if axis in axes else next(rest) for axis in range(x.rank + len(axes))])


@_reshaping(shape=_unsqueeze_shape, decompose=_decompose_unsqueeze, is_view=True)
def Unsqueeze(x: Array, *, axes: Ints) -> Array:
    """Adds axes of size 1, at these positions in the result."""
    return np.expand_dims(x, axes)


def _broadcast_to_shape(x: Value, shape: Value) -> Shape:
    target = sizes_in(shape)
    require(all(map(dims.is_nonnegative, target)), "a size is negative")
    if x.type.shape is not None:
        require(x.rank <= len(target), "{} does not broadcast to rank {}", x.type, len(target))
        for axis, dim in enumerate(x.shape, len(target) - x.rank):
            if isinstance(dim, int) and dim != 1:
                target[axis] = dims.unify(dim, target[axis])
    return tuple(target)


@movement(shape=_broadcast_to_shape, is_view=True)
def BroadcastTo(x: Array, shape: Integers) -> Array:
    """Repeats x along its axes of size 1, and along new leading axes."""
    return np.broadcast_to(x, shape.tolist())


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


@declare(family="shape", dtypes="number", shape=_range_shape)
def Range(start: Array, stop: Array, step: Array) -> Any:
    """start, start + step, ... short of stop, from three scalars."""
    length: Any = _range_shape(*map(Value.constant, (start, stop, step)))[0]
    return start + np.arange(length, dtype=start.dtype) * step


@_reshaping(quantization=lambda x: x.type.quantization, axis_map=AxisMap(), is_view=True)
def Identity(x: Array) -> Array:
    """x itself, as a value with a name of its own."""
    return x


ShapeOf = define(
    "Shape(x, *, dtype)",
    "The sizes of x, as a vector.",
    "shape",
    shape=lambda x, dtype: (dims.unknown() if x.type.shape is None else x.rank,),
    evaluate=lambda x, dtype: x.shape,
    symbolic=lambda x, dtype: x.shape,
)
