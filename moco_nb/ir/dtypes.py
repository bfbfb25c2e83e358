"""Element types. A dtype is its numpy name; "string", "resource" and "variant" have no size."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

FLOATS = frozenset({"float16", "bfloat16", "float32", "float64"})
SIGNED = frozenset({"int2", "int4", "int8", "int16", "int32", "int64"})
UNSIGNED = frozenset({"uint2", "uint4", "uint8", "uint16", "uint32", "uint64"})
INTEGERS = SIGNED | UNSIGNED
OPAQUE = frozenset({"string", "resource", "variant"})
SUB_BYTE = frozenset({"int2", "uint2", "int4", "uint4"})
"""The integers that files pack several to a byte. In numpy, each element takes a whole byte."""
_PACKED_FLOAT_BITS = {"float4_e2m1fn": 4, "float6_e2m3fn": 6, "float6_e3m2fn": 6}


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """The numpy dtype of this name, which is `object` for those that have no size."""
    if name in OPAQUE:
        return np.dtype(object)
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401  (slow to import; it registers bfloat16, int4 and float8)
    return np.dtype(name)


@cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    """The name of a numpy dtype. Objects, bytes and text are all "string"."""
    return "string" if dtype.kind in "OSU" else dtype.name


@cache
def bit_width(name: str) -> int:
    """How many bits an element takes in a file."""
    if name in INTEGERS:
        return int(name.partition("int")[2])
    return _PACKED_FLOAT_BITS.get(name) or 8 * numpy_dtype(name).itemsize


def in_bytes(name: str) -> str:
    """int8 or uint8 for a sub-byte integer dtype. Any other dtype stays as it is."""
    return f"{name[:-1]}8" if name in SUB_BYTE else name


def byte_count(name: str, elements: int) -> int:
    """How many bytes this many elements take in a file."""
    return -(-elements * bit_width(name) // 8)


def narrowed(numbers: NDArray[Any], name: str) -> NDArray[Any]:
    """The numbers in this dtype if it holds every one exactly, and else the same array."""
    with np.errstate(all="ignore"):
        narrow = numbers.astype(numpy_dtype(name))
    return narrow if np.array_equal(narrow.astype(numbers.dtype), numbers) else numbers


class FloatLimits(NamedTuple):
    """The magnitudes that a float dtype holds at its full precision."""

    smallest_normal: float
    """Below it, numbers lose digits, and some runtimes read them as zero."""
    largest: float

    def hold(self, numbers: Any) -> bool:
        """Whether each number would keep all of the dtype's digits."""
        sizes = np.abs(np.asarray(numbers, np.float64))
        return bool(np.all((sizes == 0) | (sizes == sizes.clip(*self))))


@cache
def float_limits(name: str) -> FloatLimits:
    if name == "bfloat16":
        return FloatLimits(2.0**-126, (2 - 2.0**-7) * 2.0**127)
    facts = np.finfo(name)
    return FloatLimits(float(facts.smallest_normal), float(facts.max))


def value_range(name: str) -> tuple[float, float]:
    """The lowest and the highest value of a dtype, which for floats are the infinities."""
    if name == "bool":
        return False, True
    if name not in INTEGERS:
        return -np.inf, np.inf
    bits = bit_width(name)
    return (0, 2**bits - 1) if name in UNSIGNED else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
