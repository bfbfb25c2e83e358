"""Constants that files store compactly: sparse ones, and those of under 8 bits an element.

The first element in a byte has its lowest bits, in every format.
"""

from __future__ import annotations

import math
from typing import Any, cast

import numpy as np

from moco_nb.ir import Array, Constant
from moco_nb.ir.dtypes import bit_width, byte_count, dtype_name, numpy_dtype


def unpacked(data: Constant, dtype: str, shape: tuple[int, ...]) -> Constant:
    """The elements that some bytes hold. They are unpacked only while they are being read."""
    count = math.prod(shape)
    flat = Constant.lazy(dtype, (count,), _unpack, data.reshaped((data.size,)), dtype, count)
    return flat.reshaped(shape)


def packed(const: Constant) -> Constant:
    """A constant as a file holds it. What was merely unpacked gives back its original bytes."""
    if (bits := bit_width(const.dtype)) >= 8:
        return const
    flat, size = const.reshaped((const.size,)), byte_count(const.dtype, const.size)
    if flat.computation and flat.computation.function is _unpack:
        return cast("Constant", flat.computation.arguments[0])
    return Constant.lazy("uint8", (size,), _repack, flat, bits, 8, size)


class SparseLayout:
    """Where a sparse constant's values go. Called on them, it gives the dense array."""

    def __init__(self, positions: Array, shape: tuple[int, ...], tflite_table: Any = None) -> None:
        self.positions, self.shape = positions, shape
        self.tflite_table = tflite_table
        """The SparsityParameters with which a TFLite file stated the row-major `positions`."""

    def __call__(self, values: Array) -> Array:
        dense = np.zeros(self.shape, values.dtype)
        dense.reshape(-1)[self.positions] = values
        return dense

    def constant(self, values: Array) -> Constant:
        """The constant with these values. It is dense only while it is being read."""
        return Constant.lazy(dtype_name(values.dtype), self.shape, self, values)


def sparse_form(const: Constant | None) -> tuple[SparseLayout, Constant] | None:
    """The layout and the values of a constant that its source stored without the zeros."""
    made = const.computation if const else None
    is_sparse = made and isinstance(made.function, SparseLayout)
    return (cast("SparseLayout", made.function), made.arguments[0]) if made and is_sparse else None


def _unpack(data: Array, dtype: str, count: int) -> Array:
    return _repack(data, 8, bit_width(dtype), count).view(numpy_dtype(dtype))


def _repack(codes: Array, old_bits: int, new_bits: int, count: int) -> Array:
    """Cuts a stream of bits into codes of another width. Each code is held in one byte."""
    group = math.lcm(old_bits, new_bits)
    old = np.pad(codes.view(np.uint8), (0, -codes.size % (group // old_bits)))
    old &= 2**old_bits - 1
    old = old.reshape(-1, group // old_bits)
    words = np.zeros(len(old), np.uint8 if group == 8 else np.uint32)
    for index, column in enumerate(old.T):
        words |= column.astype(words.dtype, copy=False) << index * old_bits
    new = np.empty((len(old), group // new_bits), np.uint8)
    for index, column in enumerate(new.T):
        column[:] = words >> index * new_bits & 2**new_bits - 1
    return new.reshape(-1)[:count]
