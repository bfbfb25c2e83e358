"""Rewrites an op in another dtype or at another rank, so that a kernel takes it.

A wider dtype is used only if it gives the same results. To lower a rank, neighbouring axes are
merged, or the op is applied to one axis at a time. The results have at most rank 4, so no kernel's
limit may be below that.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache, partial, reduce
from itertools import chain, groupby, repeat
from operator import indexOf
from typing import Any

import numpy as np

from moco_nb.canonical import END, Builder, Size, Trait, ops, ops_with
from moco_nb.canonical.windows import Window, kernel_of
from moco_nb.errors import Unsupported
from moco_nb.ir import Node, Op, Shape, Value
from moco_nb.rewrite import Match
from moco_nb.targets.profile import ANY_RANK, Kernel

_SMALL_INTEGERS = "bool", "int2", "uint2", "int4", "uint4", "int8", "uint8", "int16", "uint16"
_WIDER = {
    **dict.fromkeys(_SMALL_INTEGERS, ("int32", "int64")),
    **dict.fromkeys(["int32", "uint32"], ("int64",)),
    **dict.fromkeys(["float16", "bfloat16", "float8"], ("float32",)),
}
"""The dtypes that hold every value of another, and in which its arithmetic wraps alike."""
_NEVER_WRAP = ops_with(Trait.MOVES) | ops_with(Trait.MERGES) | {ops.MaxPool, ops.Resize}
"""Their results stay within their operands' range, so float32 will do for small integers."""
_SIGN_DEPENDENT = ops_with(Trait.WHOLE_DIVISION) | {ops.ReduceMean}


def data_dtype(node: Node) -> str:
    """The dtype that a kernel is chosen by, as opposed to those of sizes, indices and masks."""
    if Trait.RANDOM in node.op.traits:
        return node.output.dtype
    dtype: str = node.inputs[_first_data_position(node.op)].dtype
    return dtype


def data_operands(node: Node) -> list[Value]:
    """The operands that have that dtype by their op's declaration."""
    return [value for value, is_data in zip(node.inputs, _data_flags(node.op)) if value and is_data]


def _data_flags(op: Op) -> Iterator[bool]:
    """Whether each operand is data. The last one that is declared may repeat."""
    assert op.declaration
    flags = [operand.is_data for operand in op.declaration.operands]
    return chain(flags, repeat(flags[-1]))


@cache
def _first_data_position(op: Op) -> int:
    return indexOf(_data_flags(op), True)


def widen(m: Match, dtypes: Collection[str]) -> list[Value] | None:
    """The node computed in one of these dtypes, if one gives the same results."""
    dtype = data_dtype(m.node)
    if dtype == "uint64" and "int64" in dtypes and m.node.op not in _SIGN_DEPENDENT:
        return _as_signed(m)
    choices = _WIDER.get(dtype.partition("_")[0], ())
    if dtype in _SMALL_INTEGERS and m.node.op in _NEVER_WRAP:
        choices += ("float32",)
    wider = next((choice for choice in choices if choice in dtypes), None)
    return computed_in(m, wider) if wider else None


def computed_in(m: Match, dtype: str) -> list[Value]:
    """The same op on data that is cast to `dtype`, with its results cast back."""
    return [m.b.cast(*result) for result in _on_converted(m, lambda value: m.b.cast(value, dtype))]


def _as_signed(m: Match) -> list[Value]:
    """uint64 wraps as int64 does, and is ordered like it once its top bit is flipped."""

    def flip(value: Value) -> Value:
        return value + -(2**63) if Trait.ORDERING in m.node.op.traits else value

    results = _on_converted(m, lambda value: flip(m.b.bitcast(value, "int64")))
    return [m.b.bitcast(flip(new), dtype) if dtype == "uint64" else new for new, dtype in results]


def _on_converted(m: Match, convert: Callable[[Value], Value]) -> Iterable[tuple[Value, str]]:
    """The op's results on converted data, each with the dtype that it should have."""
    flags = _data_flags(m.node.op)
    inputs = [convert(x) if x and is_data else x for x, is_data in zip(m.inputs, flags)]
    return zip(m.b.emit(m.node.op, inputs, m.attrs), [old.dtype for old in m.node.outputs])


def rank_limit_exceeded(node: Node, kernel: Kernel) -> int | None:
    """The kernel's highest rank, if the node's first operand or its result has more axes."""
    if kernel.max_rank == kernel.max_broadcast_rank == ANY_RANK:
        return None
    shape = node.output.type.shape or ()
    if len(shape) > kernel.max_broadcast_rank and any(x.shape != shape for x in node.inputs):
        return min(kernel.max_broadcast_rank, kernel.max_rank)
    rank = max(len(shape), len(node.inputs[0].type.shape or ()))
    return kernel.max_rank if rank > kernel.max_rank else None


def lower_rank(m: Match, rank: int) -> Value | None:
    """The matched node as ops of at most this rank, between reshapes. None if no way is known."""
    return _LOWERINGS[m.node.op](m, rank) if m.node.op in _LOWERINGS else None


def merge_axes(b: Builder, x: Value, groups: Sequence[Sequence[int]]) -> Value:
    """Reshapes `x` to have one axis for each group of neighbouring axes."""
    sizes = b.dims(x)
    return b.reshape(x, [b.product(sizes[axis] for axis in group) for group in groups])


def _around(b: Builder, x: Value, axis: int) -> Value:
    return merge_axes(b, x, [range(axis), [axis], range(axis + 1, x.rank)])


def on_middle_axis(b: Builder, x: Value, axis: int, function: Callable[[Value], Value]) -> Value:
    """Applies a function to `x` as [before, size, after]. The function may change `size`."""
    sizes: list[Size] = b.dims(x)
    y = function(_around(b, x, axis))
    sizes[axis] = b.dim(y, 1)
    return b.reshape(y, sizes)


def window_of(m: Match) -> Window:
    """The window of the matched convolution or pool."""
    kernel = m.attrs.get("kernel") or kernel_of(m.inputs[1], m.attrs["channels_last"])
    return Window(kernel, m.attrs["strides"], m.attrs["dilations"])


def with_unit_height(m: Match) -> Value:
    """The matched 1-D convolution or pool as a 2-D one. Channels must be last."""
    by_axis = [key for key, value in m.attrs.items() if isinstance(value, tuple)]
    geometry = {key: ((0, 0) if key == "padding" else 1, *m.attrs[key]) for key in by_axis}
    lifted = [m.b.unsqueeze(value, [1]) for value in m.inputs[:2]]
    return m.b.squeeze(m.redo(*lifted, **geometry), [1])


def gather_mirrored(b: Builder, x: Value, pads: Value, mode: Any) -> Value:
    """A mirror padding by constant amounts, with each static axis gathered by a table."""
    rest = pads.array.copy()
    for axis, (size, pair) in enumerate(zip(x.shape, pads.array)):
        if pair.any() and isinstance(size, int):
            x, rest[axis] = b.gather(x, np.pad(np.arange(size), pair, mode), axis), 0
    return b.pad(x, b.const(rest), mode=mode) if rest.any() else x


def broadcast_sizes(b: Builder, operands: Sequence[Value], shape: Shape) -> list[Size]:
    """The run-time sizes of `shape`, which leads the broadcast of operands of equal rank."""

    def size(axis: int) -> Size:
        if full := [x for x in operands if x.shape[axis] == shape[axis]]:
            return b.dim(full[0], axis)
        sizes = [b.const(b.dim(x, axis)) for x in operands]
        return reduce(lambda one, other: b.where(b.equal(one, 1), other, one), sizes)

    return list(map(size, range(len(shape))))


def _merge_broadcast_axes(m: Match, rank: int, kept: int = 0) -> Value:
    """Merges neighbouring axes that broadcast alike. The last `kept` axes take no part.

    If more than `rank` axes would remain, the operands are broadcast first.
    """
    b, operands = m.b, [m.b.at_rank(x, m.output.rank) for x in m.inputs]
    shape = m.output.shape[: m.output.rank - kept]
    sizes = broadcast_sizes(b, operands, shape)

    def pattern(axis: int) -> object:
        column = [x.shape[axis] for x in operands]
        is_known = all(size in (1, shape[axis]) for size in column)
        return [size == 1 for size in column] if is_known else axis

    axes = [axis for axis, size in enumerate(shape) if size != 1]
    groups = [list(group) for _, group in groupby(axes, pattern)]
    if len(groups) + kept > rank:
        operands = [b.broadcast_to(x, [*sizes, *b.dims(x)[len(shape) :]]) for x in operands]
        groups = [axes]
    tail = [[axis] for axis in range(len(shape), len(shape) + kept)]
    y = m.redo(*[merge_axes(b, x, groups + tail) for x in operands])
    return b.reshape(y, [*sizes, *[b.dim(y, axis) for axis in range(-kept, 0)]])


def _dense(m: Match, _: int) -> Value:
    b, x = m.b, m.inputs[0]
    y = m.redo(merge_axes(b, x, [range(x.rank - 1), [-1]]))
    return b.reshape(y, [*b.dims(x)[:-1], b.dim(y, 1)])


def _softmax(m: Match, _: int) -> Value:
    return on_middle_axis(m.b, m.inputs[0], m.attrs["axis"], partial(m.redo, axis=1))


def _reduce(m: Match, _: int) -> Value:
    x: Value = m.inputs[0]
    for axis in m.attrs["axes"]:
        x = on_middle_axis(m.b, x, axis, partial(m.redo, axes=(1,), keepdims=True))
    return x if m.attrs["keepdims"] else m.b.squeeze(x, m.attrs["axes"])


def _transpose(m: Match, rank: int) -> Value:
    """Axes that stay neighbours move as one. If too many runs remain, they move one by one."""
    b, (x,), perm = m.b, m.inputs, m.attrs["perm"]
    sizes = b.dims(x)
    moving = [axis for axis in perm if sizes[axis] != 1]
    place = sorted(moving).index
    runs = [list(run) for _, run in groupby(moving, lambda axis: place(axis) - moving.index(axis))]
    order = sorted(runs)
    if len(runs) <= rank:
        x = b.transpose(merge_axes(b, x, order), map(order.index, runs))
    else:
        for goal, run in enumerate(runs):
            if (at := order.index(run)) != goal:
                parts = order[:goal], order[goal:at], [run], order[at + 1 :]
                merged = [b.product(sizes[i] for axes in part for i in axes) for part in parts]
                x = b.transpose(b.reshape(x, merged), (0, 2, 1, 3))
                order.insert(goal, order.pop(at))
    return b.reshape(x, [sizes[axis] for axis in perm])


def _concat(m: Match, _: int) -> Value:
    b, axis = m.b, m.attrs["axis"]
    rows = b.concat([_around(b, part, axis) for part in m.inputs], 1)
    sizes = b.dims(m.inputs[0])
    return b.reshape(rows, [*sizes[:axis], b.dim(rows, 1), *sizes[axis + 1 :]])


def _broadcast_to(m: Match, _: int) -> Value:
    b, x = m.b, m.b.at_rank(m.inputs[0], m.output.rank)
    for axis, size in enumerate(target := b.elements(m.inputs[1])):
        if x.shape[axis] != m.output.shape[axis]:
            rest, rows = b.dims(x)[axis + 1 :], _around(b, x, axis)
            rows = b.broadcast_to(rows, [b.dim(rows, 0), size, b.dim(rows, 2)])
            x = b.reshape(rows, [*target[: axis + 1], *rest])
    return x


def _slice(m: Match, _: int) -> Value:
    b, x = m.b, m.inputs[0]
    bounds = zip(b.elements(m.inputs[1]), b.elements(m.inputs[2]), m.attrs["steps"])
    for axis, (begin, end, step) in enumerate(bounds):
        if not ((begin, step) == (0, 1) and isinstance(end, int) and end >= END):
            cut = partial(b.slice_axis, axis=1, begin=begin, end=end, step=step)
            x = on_middle_axis(b, x, axis, cut)
    return b.const(x)


def _pad(m: Match, _: int) -> Value:
    b, (x, pads, fill) = m.b, m.inputs
    amounts = b.elements(pads)
    for axis, pair in enumerate(zip(amounts[::2], amounts[1::2])):
        if pair != (0, 0):
            grow = partial(b.pad, pads=[(0, 0), pair, (0, 0)], fill=fill, mode=m.attrs["mode"])
            x = on_middle_axis(b, x, axis, grow)
    return b.const(x)


def _update_slice(m: Match, rank: int) -> Value:
    """An update that spans the later axes whole, as an item of a list does, lets them be merged."""
    b, (x, update, begin), last = m.b, m.inputs, rank - 1
    if x.shape[last:] != update.shape[last:]:
        raise Unsupported(f"a slice can be updated on only the first {last} of {x.rank} axes")
    groups = [*([axis] for axis in range(last)), range(last, x.rank)]
    target, block = (merge_axes(b, value, groups) for value in (x, update))
    return b.reshape(b.update_slice(target, block, [*b.elements(begin)[:last], 0]), b.shape(x))


_LOWERINGS: dict[Op, Callable[[Match, int], Value]] = {
    ops.MatMul: partial(_merge_broadcast_axes, kept=2),
    ops.Dense: _dense,
    ops.Transpose: _transpose,
    ops.Concat: _concat,
    ops.BroadcastTo: _broadcast_to,
    ops.Slice: _slice,
    ops.Pad: _pad,
    ops.UpdateSlice: _update_slice,
    **dict.fromkeys([ops.Softmax, ops.LogSoftmax], _softmax),
    **dict.fromkeys(ops_with(Trait.REDUCTION), _reduce),
    **dict.fromkeys(ops_with(Trait.ELEMENTWISE), _merge_broadcast_axes),
}
