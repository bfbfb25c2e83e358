"""TensorFlow's dtypes, shapes and every encoding of a tensor."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np

from moco_nb import limits
from moco_nb.errors import InvalidModel, LimitExceeded, Unsupported
from moco_nb.formats.packing import check_implied_size, checked_shape
from moco_nb.formats.wire import read_varint
from moco_nb.ir import Array, Constant
from moco_nb.ir.dtypes import numpy_dtype

Payload: TypeAlias = Callable[[bytes], bytes | memoryview]
"""Gives the real content of a bytes field; see `wire.Detached`."""

DTYPES = (
    None, "float32", "float64", "int32", "uint8", "int16", "int8", "string", "complex64", "int64",
    "bool", "int8", "uint8", "int32", "bfloat16", "int16", "uint16", "uint16", "complex128",
    "float16", "resource", "variant", "uint32", "uint64", "float8_e5m2", "float8_e4m3fn",
    "float8_e4m3fnuz", "float8_e4m3b11fnuz", "float8_e5m2fnuz", "int4", "uint4", "int2", "uint2",
    "float4_e2m1fn",
)  # fmt: skip
"""The dtype of each DataType number. qint8 and the like are read as their storage type."""
_REFERENCE_OFFSET = 100
"""What the number of a reference to a variable has over that of its dtype."""
_LISTED_IN = {
    "float32": ("float_val", "float32"),
    "float64": ("double_val", "float64"),
    "float16": ("half_val", "uint16"),
    "bfloat16": ("half_val", "uint16"),
    "complex64": ("scomplex_val", "float32"),
    "complex128": ("dcomplex_val", "float64"),
    "int64": ("int64_val", "int64"),
    "uint32": ("uint32_val", "uint32"),
    "uint64": ("uint64_val", "uint64"),
    "bool": ("bool_val", "bool"),
}
"""The field that lists a dtype's elements, and the type whose bits it holds."""


def dtype_of(number: int) -> str | None:
    """The dtype of a DataType number, or None for DT_INVALID."""
    index = number - _REFERENCE_OFFSET if number > _REFERENCE_OFFSET else number
    if not 0 <= index < len(DTYPES):
        raise InvalidModel(f"{number} is not a dtype")
    return DTYPES[index]


def shape_of(proto: Any) -> tuple[int | None, ...] | None:
    """A TensorShapeProto as a tuple with None for each unknown size, or None for any rank."""
    if proto.unknown_rank:
        return None
    if len(proto.dim) > limits.RANK:
        raise LimitExceeded(f"A tensor has {len(proto.dim)} axes; the limit is {limits.RANK}.")
    return tuple([dim.size if dim.size >= 0 else None for dim in proto.dim])


def layout_of(dtype_number: int, shape_proto: Any) -> tuple[str, tuple[int, ...]]:
    """The dtype and shape of stored data, which must both be complete."""
    if (dtype := dtype_of(dtype_number)) is None or shape_proto.unknown_rank:
        raise InvalidModel("a tensor's dtype or shape is missing")
    return dtype, checked_shape(dim.size for dim in shape_proto.dim)


def view(content: bytes | memoryview, dtype: str, shape: tuple[int, ...]) -> Array:
    """Row-major bytes as an array, without a copy."""
    if len(content) != math.prod(shape) * numpy_dtype(dtype).itemsize:
        raise InvalidModel(f"{len(content)} bytes are not a {dtype}{list(shape)}")
    return np.frombuffer(content, numpy_dtype(dtype)).reshape(shape)


def _packed_strings(content: bytes | memoryview, dtype: str, shape: tuple[int, ...]) -> Array:
    """The content holds the length of every string, and then their bytes."""
    try:
        lengths, start = read_varints(memoryview(content), 0, math.prod(shape))
    except IndexError:
        raise InvalidModel("its strings are cut short") from None
    ends = pairwise(accumulate(lengths, initial=start))
    return np.array([bytes(content[at:end]) for at, end in ends], object).reshape(shape)


def read_varints(data: memoryview, at: int, count: int) -> tuple[list[int], int]:
    """Several numbers from this position on, and the position after them."""
    numbers = []
    for _ in range(count):
        number, at = read_varint(data, at)
        numbers.append(number)
    return numbers, at


def constant_of(proto: Any, payload: Payload) -> Constant:
    """A TensorProto as a constant: a view of the file, or lazy if it lists only some elements."""
    dtype, shape = layout_of(proto.dtype, proto.tensor_shape)
    if dtype in ("resource", "variant"):
        raise Unsupported(f"it holds a serialised {dtype}")
    if content := proto.tensor_content:
        read = _packed_strings if dtype == "string" else view
        return Constant.of(read(payload(content), dtype, shape))
    listed, size = _listed_elements(proto, dtype), math.prod(shape)
    if len(listed) >= size:
        return Constant.of(listed[:size].reshape(shape))
    check_implied_size(shape, listed.itemsize, "A constant that repeats one element")
    if len(listed) > 1:
        padding = (0, size - len(listed))  # The last element repeats.
        return Constant.lazy(dtype, (size,), np.pad, listed, padding, "edge").reshaped(shape)
    blank = np.array(b"", object) if dtype == "string" else np.zeros((), listed.dtype)
    return Constant.of(np.broadcast_to(listed.reshape(()) if len(listed) else blank, shape))


def _listed_elements(proto: Any, dtype: str) -> Array:
    if dtype == "string":
        return np.array(list(proto.string_val), object)
    if dtype in _LISTED_IN:
        field, bits = _LISTED_IN[dtype]
        listed = np.array(getattr(proto, field)[:], "int32" if field == "half_val" else bits)
        if dtype.startswith("complex") and len(listed) % 2:
            raise InvalidModel("a complex number has no imaginary part")
        return listed.astype(bits).view(numpy_dtype(dtype))
    if dtype.startswith("float"):
        return np.frombuffer(proto.float8_val, numpy_dtype(dtype))
    return np.array(proto.int_val[:], np.int32).astype(numpy_dtype(dtype))
