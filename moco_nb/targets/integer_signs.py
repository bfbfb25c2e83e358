"""Converts between int8 and uint8, whose integers and zero points differ by 128."""

from __future__ import annotations

import numpy as np

from moco_nb.ir import Constant, Quantization, TensorType, Value

_OTHER_SIGN = {"int8": "uint8", "uint8": "int8"}


def shifted(quantization: Quantization, to: str) -> Quantization:
    """The parameters with which the dtype `to` holds the same reals as the other 8-bit dtype."""
    shift = 128 if to == "uint8" else -128
    return quantization.replace(zero_points=quantization.zero_points + shift)


def with_other_sign(type_: TensorType) -> TensorType:
    """The type that holds the same real numbers in uint8 instead of int8, or the reverse."""
    dtype, quantization = _OTHER_SIGN[type_.dtype or ""], type_.quantization
    return TensorType.of(dtype, type_.shape, quantization and shifted(quantization, dtype))


def constant_with_other_sign(value: Value) -> Value:
    """The constant in the type that `with_other_sign` gives. Flipping the top bit shifts by 128."""
    const, dtype = value.const, _OTHER_SIGN[value.dtype]
    assert const
    flipped = Constant(
        dtype,
        const.shape,
        lambda: np.asarray(const.numpy().view(np.uint8) ^ 128).view(dtype),
        const.steps + 1,
    )
    result = Value(with_other_sign(value.type), value.name, flipped)
    result.origin = value.origin
    return result
