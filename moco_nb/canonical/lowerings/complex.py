"""Complex numbers, which no target computes with.

A complex value keeps its dtype in the source's graph. Each lowering reads it, by a Bitcast, as a
real tensor with a last axis of two, and writes its result likewise. The Bitcasts between two ops
cancel, so only real arithmetic reaches the target.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from moco_nb.canonical import Builder
from moco_nb.canonical.lowerings.fourier import Pair, multiply
from moco_nb.ir import Value

PART = {"complex64": "float32", "complex128": "float64"}
"""For each complex dtype, that of its two parts."""
_WHOLE = {part: whole for whole, part in PART.items()}


def parts(b: Builder, z: Value) -> Pair:
    """The real and imaginary parts of a complex or real tensor."""
    if z.dtype not in PART:
        return z, b.fill_like(z, 0)
    real, imag = b.unstack(b.bitcast(z, PART[z.dtype]), -1, 2)
    return real, imag


def joined(b: Builder, real: Value, imag: Value) -> Value:
    """Makes a complex tensor from its parts."""
    if real.shape != imag.shape:
        real, imag = (b.broadcast_to(x, b.shape(real + imag)) for x in (real, imag))
    return b.bitcast(b.stack([real, imag], -1), _WHOLE[real.dtype])


def squared_magnitude(b: Builder, z: Pair) -> Value:
    """The sum of the squares of both parts."""
    return b.square(z[0]) + b.square(z[1])


def magnitude(b: Builder, z: Value) -> Value:
    """The distance from zero."""
    return b.sqrt(squared_magnitude(b, parts(b, z)))


def angle(b: Builder, z: Value) -> Value:
    """The phase, from -pi to pi."""
    return b.atan2(*parts(b, z)[::-1])


def conjugate(b: Builder, z: Value) -> Value:
    """The complex conjugate. A real tensor is its own."""
    if z.dtype not in PART:
        return z
    real, imag = parts(b, z)
    return joined(b, real, -imag)


def quotient(b: Builder, x: Value, y: Value) -> Value:
    """x / y."""
    real, imag = parts(b, y)
    size = b.maximum(abs(real), abs(imag))  # Without it the squares could leave the range.
    real, imag = real / size, imag / size
    scale = squared_magnitude(b, (real, imag)) * size
    return joined(b, *multiply(parts(b, x), (real / scale, -(imag / scale))))


def exponential(b: Builder, z: Value) -> Value:
    """e ** z."""
    real, imag = parts(b, z)
    size = b.exp(real)
    return joined(b, size * b.cos(imag), size * b.sin(imag))


def by_parts(b: Builder, linear: Callable[..., Any], operands: Sequence[Value | None]) -> Any:
    """Applies a function that moves or adds elements, to each part of any complex operands.

    It gives what the function does: one value, or a list of them.
    """
    is_complex = [bool(x and x.type.dtype in PART) for x in operands]
    if not any(is_complex):
        return linear(*operands)
    pairs = [parts(b, x) if x and flag else (x, x) for x, flag in zip(operands, is_complex)]
    real, imag = (linear(*each) for each in zip(*pairs))
    return (
        joined(b, real, imag) if isinstance(real, Value) else [*map(partial(joined, b), real, imag)]
    )
