"""Weight sharing: which constants are the same."""

from __future__ import annotations

import zlib
from collections.abc import Hashable
from itertools import islice, permutations
from typing import Any

import numpy as np

from moco_nb.ir.constant import Array, Constant, squeezed, unbroadcast

SMALL = 256
"""A constant of up to this many elements takes about as much room as the operator that reads it."""
_SAMPLES, _TILE = 16, 2**16
_MOST_PERMUTATIONS = 120


class ConstantPool:
    """Gives keys to constants. Constants with equal keys are equal, bit for bit.

    Stored constants get equal keys if their data is equal. They are told apart by a few samples,
    and read whole only if those agree. Lazy constants are never evaluated: they get equal keys if
    they are the same computation on the same constants. Keys from different pools do not compare.
    """

    def __init__(self) -> None:
        self._known: dict[Constant, Constant] = {}
        self._by_signature: dict[Hashable, Constant] = {}
        self._weights: dict[Constant, Constant] = {}

    def key(self, const: Constant) -> Hashable:
        """Equal for constants of the same dtype, shape and elements."""
        return self.data_key(const), const.shape

    def data_key(self, const: Constant) -> Constant:
        """Equal for constants of the same dtype and row-major elements, whatever their shapes."""
        if (first := self._known.get(const)) is None:
            first = self._known[const] = self._first_like(const)
        return first

    def weight_key(self, const: Constant) -> Constant:
        """Equal for a constant and its transposes, which a file need not all store."""
        base = const.untransposed()
        if (key := self.data_key(base)) not in self._weights:
            # A source may store both a matrix and its transpose, as for a tied embedding.
            is_matrix = len(base.shape) == 2
            other = self.data_key(base.transposed((1, 0))) if is_matrix else key
            self._weights[key] = self._weights.get(other, key)
        return self._weights[key]

    def permutation(self, source: Constant, const: Constant) -> tuple[int, ...] | None:
        """A `perm` for which `const` is `source.squeeze().transpose(perm).reshape(const.shape)`."""
        source, key = source.reshaped(squeezed(source.shape)), self.data_key(const)
        perms = islice(permutations(range(len(source.shape))), _MOST_PERMUTATIONS)
        return next((p for p in perms if self.data_key(source.transposed(p)) is key), None)

    def _first_like(self, const: Constant) -> Constant:
        if not const.steps:
            return self._first_stored(const, const.numpy())
        if (computation := const.computation) is None:
            return const
        if computation.function is np.reshape:
            return self.data_key(computation.arguments[0])
        arguments = self._argument_key(computation.arguments)
        signature = const.dtype, const.size, computation.function, arguments
        return self._by_signature.setdefault(signature, const)

    def _argument_key(self, argument: Any) -> Hashable:
        if isinstance(argument, Constant):
            return self.key(argument)
        if isinstance(argument, tuple | list):
            return tuple(map(self._argument_key, argument))
        # Python finds 0.0 equal to -0.0, and 1 to 1.0, but a computation may not.
        is_number = isinstance(argument, float | np.generic)
        return (type(argument).__name__, np.array(argument).tobytes()) if is_number else argument

    def _first_stored(self, const: Constant, array: Array) -> Constant:
        first = self._by_signature.setdefault
        if array.dtype.kind in "OSU":
            return first((const.dtype, *array.flat), const) if const.dtype == "string" else const
        if array.size <= SMALL:
            return first((const.dtype, array.tobytes()), const)
        if (compact := unbroadcast(array)).size < array.size:
            return first((array.shape, self.key(Constant.of(compact))), const)
        signature = const.dtype, array.size, array.flat[:: array.size // _SAMPLES | 1].tobytes()
        if (found := first(signature, const)) is const or _has_bits(found, array):
            return found
        # Sparse weights can agree in every sample. A checksum saves comparing each with each.
        checksum = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return found if _has_bits(found := first((*signature, checksum), const), array) else const


def _has_bits(const: Constant, array: Array) -> bool:
    """Whether a stored constant has these elements. Views of the same memory are not read."""
    own = const.numpy()
    if own is array or own.__array_interface__ == array.__array_interface__:
        return True
    bits = f"u{array.itemsize}" if array.itemsize <= 8 else f"V{array.itemsize}"
    # A matrix and a transposed view compare many times faster in tiles that fit in the cache.
    pair, count = (own.view(bits), array.view(bits).reshape(own.shape)), array.size // _TILE + 1
    tiles = (np.array_split(each, count, np.argmax(own.shape)) for each in pair)
    return all(map(np.array_equal, *tiles))
