"""Constant data: a read-only array, or a lazy constant that computes one when it is read."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from moco_nb.ir.dtypes import dtype_name, numpy_dtype

Array: TypeAlias = NDArray[Any]
Sizes: TypeAlias = tuple[int, ...]
_Read: TypeAlias = Callable[[], Array]


class Lineage:
    """The stored data that a constant was folded from, which limits how large it may grow."""

    __slots__ = ("at_least", "may_grow", "parents")

    def __init__(self, at_least: int, parents: tuple[Lineage, ...] = ()) -> None:
        self.at_least, self.parents = at_least, parents
        """A lower bound on the number of stored elements. Without parents, it is exact."""
        self.may_grow: bool = all(parent.may_grow for parent in parents)

    def __reduce__(self) -> tuple[Any, ...]:
        return Lineage, (self.at_least,)  # The parents may nest too deeply to pickle.

    def stores(self, count: int) -> bool:
        """Whether that many elements are stored. Data reached by several routes counts once."""
        seen, pending, total = {self}, [self], 0
        while pending and self.at_least < count:
            lineage = pending.pop()
            total += 0 if lineage.parents else lineage.at_least
            self.at_least = max(self.at_least, total)
            pending += [parent for parent in lineage.parents if parent not in seen]
            seen.update(lineage.parents)
        return self.at_least >= count


class Computation(NamedTuple):
    """A call that is yet to be made. Each Constant among the arguments stands for its array."""

    function: Callable[..., Array]
    arguments: tuple[Any, ...]

    def __call__(self) -> Array:
        return self.function(*[a.numpy() if isinstance(a, Constant) else a for a in self.arguments])


class Constant:
    """Stored data, or a lazy constant.

    A lazy constant is computed each time it is read and never cached, so that a conversion's
    history holds no copies of the weights.
    """

    __slots__ = ("_source", "dtype", "lineage", "shape", "size", "steps")

    def __init__(
        self, dtype: str, shape: Sizes, source: Array | Computation | _Read, steps: int = 1
    ) -> None:
        self.dtype, self.shape, self._source = dtype, shape, source
        self.size = math.prod(shape)
        """The number of elements."""
        self.steps = steps
        """How many computations reading this runs; 0 for stored data."""
        self.lineage: Lineage | None = None
        """What it was folded from. It is None until folding reads or makes this constant."""

    @staticmethod
    def of(array: Array) -> Constant:
        """A constant that is a read-only view of the array."""
        view = array.view()
        view.setflags(write=False)
        return Constant(dtype_name(array.dtype), array.shape, view, 0)

    @staticmethod
    def lazy(dtype: str, shape: Sizes, function: Callable[..., Array], *arguments: Any) -> Constant:
        """`function(*arguments)`, computed whenever it is read.

        A Constant among the arguments is passed as its array. The others must be arrays or
        hashable. The same function on equal arguments counts as one constant, which a file stores
        once, so `function` must not be a lambda or a closure that is made anew for each call.
        """
        arguments = tuple([Constant.of(a) if isinstance(a, np.ndarray) else a for a in arguments])
        steps = 1 + sum([a.steps for a in arguments if isinstance(a, Constant)])
        return Constant(dtype, shape, Computation(function, arguments), steps)

    @property
    def computation(self) -> Computation | None:
        """The call behind a constant that `lazy` made."""
        return self._source if isinstance(self._source, Computation) else None

    def reshaped(self, shape: Sizes) -> Constant:
        """The same elements in another shape, with nothing copied yet."""
        source = self._undo(np.reshape)[0]
        if shape == source.shape:
            return source
        if not source.steps:
            with suppress(ValueError):
                return Constant.of(source.numpy().reshape(shape, copy=False))
        return source._moved(shape, np.reshape, shape)

    def transposed(self, perm: Sequence[int]) -> Constant:
        """The elements with their axes permuted. Transposing back gives the original."""
        if not self.steps:
            return Constant.of(self.numpy().transpose(perm))
        # Only axes longer than 1 are transposed, so that each order of elements has one spelling.
        axes = [axis for axis, size in enumerate(self.shape) if size != 1]
        source, earlier = self.reshaped(squeezed(self.shape))._undo(np.transpose)
        order = tuple([(earlier or range(len(axes)))[axes.index(a)] for a in perm if a in axes])
        if list(order) != sorted(order):
            source = source._moved(tuple([source.shape[a] for a in order]), np.transpose, order)
        return source.reshaped(tuple([self.shape[axis] for axis in perm]))

    def untransposed(self) -> Constant:
        """The elements in the order in which they are stored or computed, without axes of 1."""
        if self.steps:
            return self.reshaped(squeezed(self.shape))._undo(np.transpose)[0]
        array = self.numpy().squeeze()
        if array.flags.c_contiguous and array.ndim == len(self.shape):
            return self
        return Constant.of(array.transpose(_memory_order(array)))

    def without_growth(self) -> Constant:
        """The same constant, on which no op is folded that would give a much larger result."""
        pinned = Constant(self.dtype, self.shape, self._source, self.steps)
        pinned.traced().may_grow = False
        return pinned

    def _moved(self, shape: Sizes, move: Callable[..., Array], how: Sequence[int]) -> Constant:
        return Constant(self.dtype, shape, Computation(move, (self, how)), max(self.steps, 1))

    def _undo(self, move: Callable[..., Array]) -> tuple[Constant, Sequence[int]]:
        """The operand and the argument, if this is a lazy reshape or transpose. Else itself."""
        last = self.computation
        return last.arguments if last and last.function is move else (self, ())

    def numpy(self) -> Array:
        """The data, which may be a strided or broadcast view. Never write to it."""
        return self._source() if callable(self._source) else self._source

    def __deepcopy__(self, memo: dict[int, Any]) -> Constant:
        return self

    def __getstate__(self) -> tuple[Any, ...]:
        """A lazy constant's function may not be picklable, so its result is pickled."""
        return (
            self.dtype,
            self.shape,
            self.steps,
            self.lineage,
            _for_pickling(np.asarray(self.numpy())),
        )

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype, self.shape, self.steps, self.lineage, read = state
        self._source, self.size = read if self.steps else read(), math.prod(self.shape)

    def traced(self) -> Lineage:
        """The lineage. For a constant that was not folded, that is its own stored elements."""
        if self.lineage is None:
            stored = self if callable(self._source) else unbroadcast(self._source)
            self.lineage = Lineage(stored.size)
        return self.lineage

    @property
    def nbytes(self) -> int:
        """The size in bytes, with each element as numpy holds it."""
        return self.size * numpy_dtype(self.dtype).itemsize


def _for_pickling(array: Array) -> _Read:
    """Gives the array back. Broadcasts stay small, and views of one weight share its elements."""
    compact = unbroadcast(array)
    order = _memory_order(compact)
    elements = stored = compact.transpose(order)
    base = array.base
    if isinstance(base, np.ndarray) and (base.dtype, base.size) == (stored.dtype, stored.size):
        elements = base if base.flags.c_contiguous and stored.flags.c_contiguous else stored
    return partial(_unpickled, elements, stored.shape, np.argsort(order).tolist(), array.shape)


def _unpickled(elements: Array, stored: Sizes, axes: list[int], shape: Sizes) -> Array:
    return np.broadcast_to(elements.reshape(stored).transpose(axes), shape)


def squeezed(shape: Sizes) -> Sizes:
    """The shape without its axes of size 1."""
    return tuple([size for size in shape if size != 1])


def _memory_order(array: Array) -> list[int]:
    """The axes, from the one with the longest stride to the one with the shortest."""
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))


def unbroadcast(array: Array) -> Array:
    """The array with size 1 on each axis along which it only repeats."""
    if all(array.strides):
        return array
    return array[tuple([slice(None if stride else 1) for stride in array.strides])]
