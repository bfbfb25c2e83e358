"""Sizes and indices as TFLite's operators take them, which is in int32."""

from __future__ import annotations

from typing import Any

import numpy as np

from moco_nb.canonical import END, Builder
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.errors import Unsupported
from moco_nb.ir import Value, dims
from moco_nb.rewrite import Match


def int32(m: Match, sizes: Value) -> Value:
    """A shape or index operand as int32. A cast that has just widened it is undone."""
    cast = m.producer(sizes, tfl["CAST"])
    if cast and (cast.inputs[0].dtype, sizes.dtype) == ("int32", "int64"):
        sizes = cast.inputs[0]
    return m.b.cast(sizes, "int32")


def ints(b: Builder, numbers: Any) -> Value:
    """Sizes or axes as an int32 constant."""
    try:
        return b.const(np.array(numbers, np.int32))
    except OverflowError:
        raise Unsupported("TFLite's sizes must fit in 31 bits") from None


def holds_sizes(value: Value) -> bool:
    """Whether an int64 is known to fit in an int32."""
    if value.const:
        return bool(((value.array >= -END) & (value.array <= END)).all())
    known = value.elements
    return known is not None and all(d is not None and dims.fits_int32(d) for d in known.flat)


def is_empty(value: Value | None) -> bool:
    """Whether a tensor is known to have no elements."""
    return value is not None and 0 in (value.type.shape or ())
