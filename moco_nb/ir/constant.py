"""Constant data: a read-only array, or a recipe that makes one when it is needed."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from numpy.typing import NDArray

from moco_nb.ir.dtypes import dtype_name, numpy_dtype

Array: TypeAlias = NDArray[Any]


class Constant:
    """Recipes are never cached, so a conversion's history holds no copies of the weights."""

    __slots__ = ("_source", "dtype", "shape", "steps")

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

    @staticmethod
    def of(array: Array) -> Constant:
        view = array.view()
        view.flags.writeable = False
        return Constant(dtype_name(array.dtype), array.shape, view, 0)

    def numpy(self) -> Array:
        """The data, which may be a strided or broadcast view. Never write to it."""
        return self._source() if callable(self._source) else self._source

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * numpy_dtype(self.dtype).itemsize
