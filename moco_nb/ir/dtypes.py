"""Element types. A dtype is its numpy name; "string", "resource" and "variant" have no size."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np

FLOATS = frozenset({"float16", "bfloat16", "float32", "float64"})
SIGNED = frozenset({"int4", "int8", "int16", "int32", "int64"})
UNSIGNED = frozenset({"uint4", "uint8", "uint16", "uint32", "uint64"})
INTEGERS = SIGNED | UNSIGNED
OPAQUE = frozenset({"string", "resource", "variant"})


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name in OPAQUE:
        return np.dtype(object)
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401  (slow to import; it registers bfloat16, int4 and float8)
    return np.dtype(name)


@cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    return "string" if dtype.kind in "OSU" else dtype.name


class FloatLimits(NamedTuple):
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
    """The identities of maximum and of minimum."""
    if name == "bool":
        return False, True
    if name not in INTEGERS:
        return -np.inf, np.inf
    bits = int(name.removeprefix("u").removeprefix("int"))
    return (0, 2**bits - 1) if name in UNSIGNED else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
