"""Constant data: a read-only array, or a recipe that makes one when it is needed."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

from moco_nb.ir.dtypes import dtype_name, numpy_dtype

Array: TypeAlias = NDArray[Any]


class Lineage:
    """The stored data behind a folded constant, against which its growth is measured."""

    __slots__ = ("at_least", "parents")

    def __init__(self, at_least: int, parents: tuple[Lineage, ...] = ()) -> None:
        self.at_least, self.parents = at_least, parents
        """A count of stored elements that is exact where there are no parents."""

    @staticmethod
    def joining(parents: Sequence[Lineage]) -> Lineage:
        distinct = tuple(dict.fromkeys(parents))
        if len(distinct) == 1:
            return distinct[0]
        return Lineage(max((parent.at_least for parent in distinct), default=0), distinct)

    def stores(self, count: int) -> bool:
        """Whether that many elements are stored. Data reached by several routes counts once."""
        seen, pending, total = {self}, [self], 0
        while pending and self.at_least < count:
            lineage = pending.pop()
            if not lineage.parents:
                total += lineage.at_least
                self.at_least = max(self.at_least, total)
            pending += [parent for parent in lineage.parents if parent not in seen]
            seen.update(lineage.parents)
        return self.at_least >= count


class Constant:
    """Recipes are never cached, so a conversion's history holds no copies of the weights."""

    __slots__ = ("_source", "dtype", "lineage", "shape", "steps")

    def __init__(
        self,
        dtype: str,
        shape: tuple[int, ...],
        source: Array | Callable[[], Array],
        steps: int = 1,
    ) -> None:
        self.dtype, self.shape, self._source = dtype, shape, source
        self.steps = steps
        """How many recipes reading this runs; 0 for an array."""
        self.lineage: Lineage | None = None
        """What it was folded from. It is None until folding reads or makes this constant."""

    @staticmethod
    def of(array: Array) -> Constant:
        view = array.view()
        view.flags.writeable = False
        return Constant(dtype_name(array.dtype), array.shape, view, 0)

    def numpy(self) -> Array:
        """The data, which may be a strided or broadcast view. Never write to it."""
        return self._source() if callable(self._source) else self._source

    def traced(self) -> Lineage:
        """Its lineage. One that was not folded stores its own elements, each broadcast one once."""
        if self.lineage is None:
            stored = self if callable(self._source) else unbroadcast(self._source)
            self.lineage = Lineage(stored.size)
        return self.lineage

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * numpy_dtype(self.dtype).itemsize


def unbroadcast(array: Array) -> Array:
    """The array with size 1 on each axis along which it only repeats."""
    if all(array.strides):
        return array
    return array[tuple([slice(None if stride else 1) for stride in array.strides])]
