"""Constant data: a read-only array, or a recipe that makes one when it is needed."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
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

    def __reduce__(self) -> tuple[Any, ...]:
        return Lineage, (self.at_least,)  # The parents may nest too deeply to pickle.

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

    def __deepcopy__(self, memo: dict[int, Any]) -> Constant:
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A recipe cannot be pickled, so its result is."""
        _, slots = cast("tuple[None, dict[str, Any]]", super().__getstate__())
        return cast("dict[str, Any]", with_bytes(slots)) | {"_source": _View.of(self.numpy())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for slot, content in state.items():
            setattr(self, slot, content)
        view: _View = state["_source"]
        self._source = view.array if self.steps else view.array()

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


class _View(NamedTuple):
    """An array to pickle. Broadcasts stay small, and views of one weight share its elements."""

    elements: Array
    stored_shape: tuple[int, ...]
    axes: list[int]
    shape: tuple[int, ...]

    @staticmethod
    def of(array: Array) -> _View:
        array = np.asarray(array)
        compact = unbroadcast(array)
        order = np.argsort([-abs(stride) for stride in compact.strides], kind="stable").tolist()
        stored, base = compact.transpose(order), array.base
        elements = stored
        if isinstance(base, np.ndarray) and (base.dtype, base.size) == (stored.dtype, stored.size):
            elements = base if base.flags.c_contiguous and stored.flags.c_contiguous else stored
        return _View(elements, stored.shape, np.argsort(order).tolist(), array.shape)

    def array(self) -> Array:
        compact = self.elements.reshape(self.stored_shape).transpose(self.axes)
        view = compact if compact.shape == self.shape else np.broadcast_to(compact, self.shape)
        view.flags.writeable = False
        return view


def with_bytes(content: Any) -> Any:
    """Nested dicts and lists with bytes for each view of a file, which cannot be pickled."""
    if type(content) is dict:
        return {key: with_bytes(part) for key, part in content.items()}
    if type(content) is list:
        return list(map(with_bytes, content))
    return bytes(content) if isinstance(content, memoryview) else content


def unbroadcast(array: Array) -> Array:
    """The array with size 1 on each axis along which it only repeats."""
    if all(array.strides):
        return array
    return array[tuple([slice(None if stride else 1) for stride in array.strides])]
