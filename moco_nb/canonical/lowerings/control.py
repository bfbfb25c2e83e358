"""Branches and loops that several lowerings build."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from moco_nb.canonical import Builder, Size, normal_axis
from moco_nb.canonical.lowerings.operands import Values
from moco_nb.errors import InvalidModel
from moco_nb.ir import Graph, Shape, Value

Regions = Sequence[Graph]
_Truth = Callable[[Builder, Value], Value]


def on_axis(b: Builder, axis: Value, rank: int, build: Callable[[Builder, int], Value]) -> Value:
    """Calls `build(b, axis)`. An axis chosen at run time gives a branch for each one that fits."""
    if axis.const:
        return build(b, normal_axis(axis.item, rank))
    chosen = b.floor_mod(b.size(axis), rank)

    def fits(axis: int) -> bool:
        try:
            b.child().build(build, axis)
        except InvalidModel:
            return False
        return True

    def branches(b: Builder, axes: list[int]) -> Values:
        if len(axes) == 1:
            return [build(b, axes[0])]
        first, rest = partial(branches, axes=axes[:1]), partial(branches, axes=axes[1:])
        return b.cond(b.equal(chosen, axes[0]), first, rest)

    return branches(b, list(filter(fits, range(rank))) or [0])[0]


def repeat(b: Builder, count: Size, step: Callable[..., Values], state: Values) -> Values:
    """Runs `step(builder, i, *state)` for each i below `count`."""

    def body(b: Builder, i: Value, *rest: Value) -> Values:
        return [i + 1, *step(b, i, *rest)]

    if count == 0:
        return state
    return b.while_loop(lambda b, i, *_: b.less(i, count), body, [b.const(0), *state])[1:]


def sizes_outside(b: Builder, shape: Shape, outer: Values) -> list[Size] | None:
    """A shape found inside a region, as sizes of `outer` values; None if they do not have one."""
    sources = {dim: (x, axis) for x in outer for axis, dim in enumerate(x.type.shape or ())}
    if all(isinstance(dim, int) or dim in sources for dim in shape):
        return [dim if isinstance(dim, int) else b.dim(*sources[dim]) for dim in shape]
    return None


def replaced(values: Values, places: Iterable[int], new: Iterable[Value]) -> list[Value]:
    """Gives `values` with new ones at these places."""
    changes = dict(zip(places, new))
    return [changes.get(i, value) for i, value in enumerate(values)]


def while_regions(
    b: Builder, regions: Regions, start: Values, changing: Sequence[int], truth: _Truth
) -> Values:
    """Runs a source's condition and body, and gives the last values at the places `changing`.

    The other values are loop invariants, and are left outside so that constants stay constant.
    `truth` turns the condition's result into a bool.
    """
    condition, body = regions

    def goes_on(b: Builder, *state: Value) -> Value:
        return truth(b, b.inline(condition, replaced(start, changing, state))[0])

    def step(b: Builder, *state: Value) -> list[Value]:
        results = b.inline(body, replaced(start, changing, state))
        return [results[i] for i in changing]

    return b.while_loop(goes_on, step, [start[i] for i in changing], body)


def switch(b: Builder, index: Value, branches: Sequence[Callable[[Builder], Values]]) -> Values:
    """Runs the branch of this number, or the last one if there is none such."""
    index = b.where(b.less(index, 0), len(branches) - 1, index)

    def choose(b: Builder, low: int, high: int) -> Values:
        if low == high:
            return branches[low](b)
        middle = (low + high) // 2
        halves = partial(choose, low=low, high=middle), partial(choose, low=middle + 1, high=high)
        return b.cond(b.less_equal(index, middle), *halves)

    return choose(b, 0, len(branches) - 1)
