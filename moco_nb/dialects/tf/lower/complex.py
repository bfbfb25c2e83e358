"""Complex numbers, which no target computes with.

A complex value keeps its dtype in TensorFlow's graph. Each lowering reads it, by a Bitcast, as a
real tensor with a last axis of two, and writes its result likewise. The Bitcasts between two ops
cancel, so only real arithmetic reaches the target.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

from moco_nb.canonical import Builder
from moco_nb.canonical.lowerings.fourier import Pair, multiply
from moco_nb.dialects.tf.dialect import tf

# These register the real forms, which are extended below.
from moco_nb.dialects.tf.lower import elementwise, indexing, linear, movement, reductions  # noqa: F401
from moco_nb.errors import Unsupported
from moco_nb.ir import Rule, TensorType, Value
from moco_nb.ir.dtypes import FLOATS

_PART = {"complex64": "float32", "complex128": "float64"}
_WHOLE = {part: whole for whole, part in _PART.items()}
_LINEAR = """Add AddN AddV2 BroadcastTo Concat ConcatV2 Cumsum ExpandDims Fill Gather GatherNd
    GatherV2 Mean MirrorPad Neg Pack Pad PadV2 Reshape ReverseV2 Roll Select SelectV2 Slice Split
    SplitV Squeeze StridedSlice Sub Sum Tile Transpose Unpack ZerosLike"""


def parts(b: Builder, z: Value) -> Pair:
    """The real and imaginary parts of a complex or real tensor."""
    if z.dtype not in _PART:
        return z, b.fill_like(z, 0)
    real, imag = b.unstack(b.bitcast(z, _PART[z.dtype]), -1, 2)
    return real, imag


@tf.op("Complex")
def joined(b: Builder, real: Value, imag: Value) -> Value:
    """Makes a complex tensor from its parts."""
    if real.shape != imag.shape:
        real, imag = (b.broadcast_to(x, b.shape(real + imag)) for x in (real, imag))
    return b.bitcast(b.stack([real, imag], -1), _WHOLE[real.dtype])


tf.op("Real", "Imag")(lambda b, z, *, op_name: parts(b, z)[op_name == "Imag"])


def squared_magnitude(b: Builder, z: Pair) -> Value:
    """The sum of the squares of both parts."""
    return b.square(z[0]) + b.square(z[1])


@tf.op("ComplexAbs")
def magnitude(b: Builder, z: Value) -> Value:
    return b.sqrt(squared_magnitude(b, parts(b, z)))


@tf.op("Angle")
def angle(b: Builder, z: Value) -> Value:
    return b.atan2(*parts(b, z)[::-1])


@tf.op("Conj")
def conjugate(b: Builder, z: Value) -> Value:
    if z.dtype not in _PART:
        return z
    real, imag = parts(b, z)
    return joined(b, real, -imag)


tf.op("ConjugateTranspose")(lambda b, z, perm: conjugate(b, b.emit(tf["Transpose"], [z, perm])[0]))


def _extends(*names: str) -> Callable[[Rule], None]:
    """Makes `function(real_form, builder, *inputs, **attrs)` lower these ops on complex inputs."""

    def either(function: Rule, real_form: Rule) -> Rule:
        @wraps(real_form)
        def lower(b: Builder, *inputs: Value, **attrs: Any) -> Any:
            for value in inputs:
                if value.type.dtype in _PART:
                    return function(real_form, b, *inputs, **attrs)
            return real_form(b, *inputs, **attrs)

        return lower

    def register(function: Rule) -> None:
        for lowering in filter(None, [tf[name].lowering for name in names]):
            lowering.function = either(function, lowering.function)

    return register


@_extends(*_LINEAR.split())
def _part_by_part(real_form: Rule, b: Builder, *inputs: Value, **attrs: Any) -> list[Value]:
    """Lowers an op that is linear, or only moves elements, on each part by itself."""
    sides = zip(*[parts(b, x) if x.dtype in _PART else (x, x) for x in inputs])
    real, imag = (real_form(b, *side, **attrs) for side in sides)
    pairs = [(real, imag)] if isinstance(real, Value) else zip(real, imag)
    return [joined(b, *pair) for pair in pairs]


@_extends("Shape", "ShapeN", "Size", "Rank")
def _of_real_part(real_form: Rule, b: Builder, *inputs: Value, **attrs: Any) -> Any:
    return real_form(b, *[parts(b, x)[0] for x in inputs], **attrs)


@_extends("Mul", "Square")
def _product(_: Rule, b: Builder, *factors: Value, op_name: str) -> Value:
    return joined(b, *multiply(parts(b, factors[0]), parts(b, factors[-1])))


@_extends("Div", "RealDiv")
def _quotient(_: Rule, b: Builder, x: Value, y: Value) -> Value:
    real, imag = parts(b, y)
    size = b.maximum(abs(real), abs(imag))  # Without it the squares could leave the range.
    real, imag = real / size, imag / size
    scale = squared_magnitude(b, (real, imag)) * size
    return joined(b, *multiply(parts(b, x), (real / scale, -(imag / scale))))


@_extends("Exp")
def _exp(_: Rule, b: Builder, z: Value, *, op_name: str) -> Value:
    real, imag = parts(b, z)
    size = b.exp(real)
    return joined(b, size * b.cos(imag), size * b.sin(imag))


@_extends("Log")
def _log(_: Rule, b: Builder, z: Value, *, op_name: str) -> Value:
    return joined(b, b.log(magnitude(b, z)), angle(b, z))


@_extends("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def _matrix_product(real_form: Rule, b: Builder, x: Value, y: Value, **attrs: Any) -> Value:
    if "output_types" in attrs:
        attrs["output_types"] = (TensorType(),)
    left = parts(b, conjugate(b, x) if attrs.get("adj_x") else x)
    right = parts(b, conjugate(b, y) if attrs.get("adj_y") else y)
    products = [real_form(b, first, second, **attrs) for first in left for second in right]
    return joined(b, products[0] - products[3], products[1] + products[2])


@tf.op("Cast")
def cast(b: Builder, x: Value, *, DstT: str, Truncate: bool = False) -> Value:
    if DstT in _PART:
        return joined(b, *(b.cast(half, _PART[DstT]) for half in parts(b, x)))
    if x.type.dtype in _PART:
        x = parts(b, x)[0]
    if Truncate and {x.dtype, DstT} <= FLOATS and DstT not in (x.dtype, "float64"):
        raise Unsupported("a cast that truncates the mantissa is not supported")
    return b.cast(x, DstT)
