"""Converts between signed and unsigned integers of up to 8 bits, such as int8 and uint8.

Adding half the range to the integers and to their zero point changes no real number.
"""

from __future__ import annotations

import numpy as np

from moco_nb.ir.constant import Array, Constant
from moco_nb.ir.dtypes import UNSIGNED, bit_width, numpy_dtype
from moco_nb.ir.graph import Value
from moco_nb.ir.types import Quantization, TensorType


def shifted(quantization: Quantization, to: str) -> Quantization:
    """The parameters with which the dtype `to` holds the same reals as that of the other sign."""
    half = 2 ** (bit_width(to) - 1)
    shift = half if to in UNSIGNED else -half
    return quantization.replace(zero_points=quantization.zero_points + shift)


def with_other_sign(type_: TensorType) -> TensorType:
    """The type that holds the same real numbers in uint8 instead of int8, or the reverse."""
    assert type_.dtype
    dtype = type_.dtype[1:] if type_.dtype in UNSIGNED else f"u{type_.dtype}"
    return TensorType.of(
        dtype, type_.shape, type_.quantization and shifted(type_.quantization, dtype)
    )


def constant_with_other_sign(value: Value) -> Value:
    """The constant in the type that `with_other_sign` gives."""
    type_ = with_other_sign(value.type)
    assert type_.dtype
    const = Constant.lazy(type_.dtype, value.static_shape, _flip_top_bit, value.const, type_.dtype)
    result = Value(type_, value.name, const)
    result.origin = value.origin
    return result


def _flip_top_bit(array: Array, dtype: str) -> Array:
    return np.asarray(array.view(np.uint8) ^ 2 ** (bit_width(dtype) - 1)).view(numpy_dtype(dtype))
