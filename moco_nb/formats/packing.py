"""Constants as files store them: plain, sparse, or packed at under 8 bits an element.

ONNX and TFLite both put the first element of a byte in its lowest bits.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, cast

import numpy as np

from moco_nb import limits
from moco_nb.errors import InvalidModel, LimitExceeded
from moco_nb.ir import Array, Constant, Quantization, Value
from moco_nb.ir.dtypes import bit_width, byte_count, dtype_name, numpy_dtype

GGML_BLOCK = 32
_GGML_Q4_0 = np.dtype([("scale", "<f2"), ("halves", np.uint8, GGML_BLOCK // 2)])
"""A block of Circle's GGML_Q4_0. Byte i holds element i, then element i + 16, each plus 8."""


def checked_shape(sizes: Iterable[int], name: str = "") -> tuple[int, ...]:
    """The shape that a file gives a constant, unless no array could have it."""
    shape, label = tuple(sizes), f"the tensor {name!r}" if name else "a tensor"
    if len(shape) > limits.RANK:
        raise LimitExceeded(f"{label} has {len(shape)} axes; the limit is {limits.RANK}")
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) >> 56:
        raise InvalidModel(f"{label} has the impossible shape {list(shape)}")
    return shape


def check_implied_size(shape: tuple[int, ...], item_size: int, what: str) -> None:
    """A file that does not hold all of a tensor's elements could make it any size."""
    if item_size * math.prod(filter(None, shape)) > limits.SPLAT_BYTES:
        raise LimitExceeded(
            f"{what} has the shape {list(shape)}; the limit is {limits.SPLAT_BYTES} bytes."
        )


def stored(data: Any, dtype: str, shape: tuple[int, ...]) -> Constant:
    """The constant at the start of a buffer, without a copy. Too few bytes raise ValueError."""
    flat = np.frombuffer(data, np.uint8, byte_count(dtype, math.prod(shape)))
    if bit_width(dtype) < 8:
        return unpacked(Constant.of(flat), dtype, shape)
    return Constant.of(flat.view(numpy_dtype(dtype)).reshape(shape))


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


def from_ggml_q4_0(content: memoryview, shape: tuple[int, ...], name: str) -> Value:
    """The blockwise int4 constant that GGML_Q4_0 bytes hold."""
    data, count = np.frombuffer(content, np.uint8), math.prod(checked_shape(shape, name))
    size = count // GGML_BLOCK * _GGML_Q4_0.itemsize
    if not size or shape[-1] % GGML_BLOCK or len(data) != size:
        raise InvalidModel(f"the data of {name!r} is not a ggml_q4_0{list(shape)}")
    scales = data.view(_GGML_Q4_0)["scale"].reshape(*shape[:-1], -1)
    integers = Constant.lazy("int4", shape, _ggml_integers, data, shape)
    return Value.constant(integers, name, Quantization(scales, 0, len(shape) - 1, GGML_BLOCK))


def to_ggml_q4_0(integers: Constant, scales: Array) -> Constant:
    """The GGML_Q4_0 bytes of int4 elements, with a scale for each block of 32."""
    size = scales.size * _GGML_Q4_0.itemsize
    return Constant.lazy("uint8", (size,), _ggml_bytes, integers, scales)


def _ggml_integers(data: Array, shape: tuple[int, ...]) -> Array:
    halves = data.view(_GGML_Q4_0)["halves"] ^ 0x88
    return np.hstack([halves & 15, halves >> 4]).view(numpy_dtype("int4")).reshape(shape)


def _ggml_bytes(integers: Array, scales: Array) -> Array:
    codes = integers.view(np.uint8).reshape(-1, 2, GGML_BLOCK // 2)
    blocks = np.empty(len(codes), _GGML_Q4_0)
    blocks["scale"], blocks["halves"] = scales.ravel(), (codes[:, 0] & 15 | codes[:, 1] << 4) ^ 0x88
    return blocks.view(np.uint8)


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
    words: Array = np.zeros(len(old), np.uint8 if group == 8 else np.uint32)
    for index, column in enumerate(old.T):
        words |= column.astype(words.dtype, copy=False) << index * old_bits
    new = np.empty((len(old), group // new_bits), np.uint8)
    for index, column in enumerate(new.T):
        column[:] = words >> index * new_bits & 2**new_bits - 1
    return new.reshape(-1)[:count]
