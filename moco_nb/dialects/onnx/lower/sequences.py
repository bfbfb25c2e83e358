"""Sequences and optionals, which are resolved to the tensors that they hold."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from moco_nb.canonical import Builder, Size
from moco_nb.canonical.lowerings.indexing import split_by_sizes
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.errors import Unsupported
from moco_nb.ir import Node, Op, Shape, TensorType, Value, dims

_Holding = Op("moco", "Sequence")
_MOST_ITEMS = 4096


onnx.op("SequenceLength")(lambda b, sequence: b.cast(_length(b, sequence), "int64"))


class TensorSequence(Value):
    """A sequence or an optional. Ops take its tensors directly, so no output should need it.

    `items` is a list, or, where the length is open, one tensor that has them on its first axis.
    """

    __slots__ = ("is_optional", "items")

    def __init__(self, items: Iterable[Value] | Value, is_optional: bool) -> None:
        super().__init__(TensorType.of("variant", None), basis="inferred")
        self.items = items if isinstance(items, Value) else list(items)
        self.is_optional = is_optional


def hold(b: Builder, items: Iterable[Value] | Value, is_optional: bool = False) -> Value:
    """Emits a sequence or an optional, as a node that blocks only an output that needs it."""
    held = TensorSequence(items, is_optional)
    inputs = (held.items,) if isinstance(held.items, Value) else tuple(held.items)
    blocker = Unsupported("a sequence or an optional cannot be an output")
    b.nodes.append(Node(_Holding, inputs, (held,), {}, (), b.name, b.origin, blocker=blocker))
    return held


def items_of(sequence: Value) -> list[Value] | Value:
    """The `items` of a value that must be a TensorSequence."""
    if not isinstance(sequence, TensorSequence):
        raise Unsupported("its sequence or optional is not made in the graph from known tensors")
    return sequence.items


def listed(b: Builder, sequence: Value) -> list[Value]:
    """The items as separate tensors, which needs a fixed length."""
    items = items_of(sequence)
    return b.unstack(items, 0) if isinstance(items, Value) else list(items)


def stacked(b: Builder, sequence: Value) -> Value:
    """The items as one tensor, which needs them to have one shape."""
    items = items_of(sequence)
    if isinstance(items, Value):
        return items
    _require_alike([item.shape for item in items])
    return b.stack(items, 0)


def _require_alike(shapes: list[Shape]) -> None:
    """Checks that tensors can be stacked. Sizes that only share a label are checked when run."""
    if not shapes or not all(
        len(shape) == len(shapes[0]) and all(map(dims.look_alike, shape, shapes[0]))
        for shape in shapes
    ):
        raise Unsupported("a sequence that changes at run time needs tensors of one known shape")


def _length(b: Builder, sequence: Value) -> Size:
    items = items_of(sequence)
    return b.dim(items, 0) if isinstance(items, Value) else len(items)


def _position(b: Builder, position: Value, sequence: Value) -> Value:
    return b.wrap_indices(b.const(b.size(position)), _length(b, sequence))


@onnx.op("Identity")
def identity(b: Builder, x: Value) -> Value:
    if x.type.dtype != "variant":
        return x
    return hold(b, items_of(x), isinstance(x, TensorSequence) and x.is_optional)


@onnx.op("SequenceConstruct", "SequenceEmpty", "Optional", harmless=["type", "dtype"])
def construct(b: Builder, *items: Value, op_name: str) -> Value:
    """The attributes restate the type of the tensors that will be put in."""
    return hold(b, items, op_name == "Optional")


@onnx.op("SequenceAt")
def at(b: Builder, sequence: Value, position: Value) -> Value:
    items = items_of(sequence)
    if isinstance(items, list) and position.const:
        return items[position.ints[0]]
    return b.gather(stacked(b, sequence), _position(b, position, sequence))


@onnx.op("SequenceInsert")
def insert(b: Builder, sequence: Value, item: Value, position: Value | None = None) -> Value:
    items = items_of(sequence)
    if isinstance(items, list) and (position is None or position.const):
        index = position.ints[0] if position else len(items)
        return hold(b, [*items[:index], item, *items[index:]])
    whole, new = stacked(b, sequence), b.unsqueeze(item, [0])
    _require_alike([whole.shape[1:], item.shape])
    if position is None:
        return hold(b, b.concat([whole, new], 0))
    cut = _position(b, position, sequence)
    return hold(b, b.concat([b.slice_axis(whole, 0, 0, cut), new, b.slice_axis(whole, 0, cut)], 0))


@onnx.op("SequenceErase")
def erase(b: Builder, sequence: Value, position: Value | None = None) -> Value:
    items, position = items_of(sequence), position or b.const(-1)
    if isinstance(items, list) and position.const:
        items = list(items)
        del items[position.ints[0]]
        return hold(b, items)
    whole, cut = stacked(b, sequence), _position(b, position, sequence)
    return hold(b, b.concat([b.slice_axis(whole, 0, 0, cut), b.slice_axis(whole, 0, cut + 1)], 0))


@onnx.op("SplitToSequence")
def split_to_sequence(
    b: Builder, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> Value:
    if split and split.rank:
        return hold(b, split_by_sizes(b, x, axis, split))
    size, total = split.item if split else 1, x.shape[axis]
    keeps_axis = split or keepdims
    if size == 1 and (not isinstance(total, int) or total > _MOST_ITEMS):
        rows = b.move_axis(x, axis, 0)
        return hold(b, b.unsqueeze(rows, [axis % x.rank + 1]) if keeps_axis else rows)
    starts = range(0, x.static_dim(axis), size)
    if len(starts) > _MOST_ITEMS:
        raise Unsupported(f"it makes more than {_MOST_ITEMS} tensors")
    parts = b.split(x, axis, [min(size, starts.stop - start) for start in starts])
    return hold(b, parts if keeps_axis else [b.squeeze(part, [axis]) for part in parts])


@onnx.op("ConcatFromSequence")
def concat_from_sequence(b: Builder, sequence: Value, *, axis: int, new_axis: int = 0) -> Value:
    items = items_of(sequence)
    if isinstance(items, list):
        return b.stack(items, axis) if new_axis else b.concat(items, axis)
    if new_axis:
        return b.move_axis(items, 0, axis)
    count, *sizes = b.dims(items)
    sizes[axis] = count * sizes[axis]
    return b.reshape(b.move_axis(items, 0, axis % len(sizes)), sizes)


def _is_bare(x: Value) -> bool:
    """Whether a tensor or a sequence is standing in for an optional that holds it."""
    return not x.is_optional if isinstance(x, TensorSequence) else x.dtype != "variant"


@onnx.op("OptionalHasElement")
def has_element(b: Builder, x: Value | None = None) -> Value:
    return b.const(np.array(x is not None and (_is_bare(x) or bool(items_of(x)))))


@onnx.op("OptionalGetElement")
def get_element(b: Builder, x: Value) -> Value:
    (item,) = [x] if _is_bare(x) else listed(b, x)
    return identity(b, item)
