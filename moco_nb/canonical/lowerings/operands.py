"""Ways to read operands that several families of ops share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from moco_nb.canonical import Builder, Size
from moco_nb.canonical.registry import normal_axis
from moco_nb.errors import InvalidModel
from moco_nb.ir import Value

Ints = tuple[int, ...]


def on_axis(b: Builder, axis: Value, rank: int, build: Callable[[Builder, int], Value]) -> Value:
    """`build(b, axis)`. An axis that is chosen at run time gives a branch for each that fits."""
    if axis.const:
        return build(b, normal_axis(axis.item, rank))
    chosen = b.floor_mod(b.size(axis), rank)

    def fits(axis: int) -> bool:
        try:
            b.child().build(build, axis)
        except InvalidModel:
            return False
        return True

    def branches(b: Builder, axes: list[int]) -> Sequence[Value]:
        if len(axes) == 1:
            return [build(b, axes[0])]
        first, rest = partial(branches, axes=axes[:1]), partial(branches, axes=axes[1:])
        return b.cond(b.equal(chosen, axes[0]), first, rest)

    return branches(b, list(filter(fits, range(rank))) or [0])[0]


def counting(b: Builder, count: Size, dtype: str = "int32") -> Value:
    """0, 1, ... up to `count`."""
    return b.cast(b.range(0, count), dtype)


def flat(b: Builder, x: Value) -> Value:
    return x if x.rank == 1 else b.reshape(x, [-1])


def merge_leading(b: Builder, x: Value, count: int) -> Value:
    """With the first `count` axes, which may be none, as one."""
    sizes = b.dims(x)
    return x if count == 1 else b.reshape(x, [b.product(sizes[:count]), *sizes[count:]])


def widened(b: Builder, x: Value) -> Value:
    """Kernels for 16-bit floats work in float32 and round once."""
    return b.cast(x, "float32") if x.dtype in ("float16", "bfloat16") else x


def repeat(
    b: Builder, count: Size, step: Callable[..., Sequence[Value]], state: Sequence[Value]
) -> Sequence[Value]:
    """Runs `step(builder, i, *state)` for each i below `count`."""
    return b.while_loop(
        lambda b, i, *_: b.less(i, count),
        lambda b, i, *rest: [b.add(i, 1), *step(b, i, *rest)],
        [b.const(0), *state],
    )[1:]
