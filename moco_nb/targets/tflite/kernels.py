"""The legalizer, and what its rules share: fitting a node's dtype and rank to a kernel's."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import wraps
from typing import Any

import numpy as np

from moco_nb.canonical import END, Builder, Size, ops
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.errors import Unsupported
from moco_nb.ir import Op, Shape, TensorType, Value, dims
from moco_nb.ir.dtypes import FLOATS, INTEGERS, numpy_dtype
from moco_nb.rewrite import Legalizer, Match, Replacement, Rule

legalize = Legalizer("legalize", "Turns each op into TFLite's built-in operators.", "tfl")

FLOAT = frozenset({"float32"})
NUMBERS_32 = FLOAT | {"int32"}
NUMBERS = NUMBERS_32 | {"int64"}
"""Arithmetic kernels read narrower integers as quantised, so those are widened."""
MOVABLE = NUMBERS | {"int8", "uint8"}
CASTABLE = (FLOATS | INTEGERS | {"bool", "complex64"}) - {"int4", "uint4", "uint64"}
XNNPACK_RANK = 6
"""Past it, XNNPACK takes some operators and then fails, so that the model cannot be loaded."""
FIRST, ALL = slice(1), slice(None)

_CARRIERS = {
    **dict.fromkeys(
        ["bool", "int4", "uint4", "int8", "uint8", "int16", "uint16"], ("int32", "int64")
    ),
    "int32": ("int64",),
    "uint32": ("int64",),
}
"""The dtypes that hold every value of another."""
_ORDERING = {
    *(ops.Less, ops.LessEqual, ops.Greater, ops.GreaterEqual, ops.Maximum, ops.Minimum),
    *(ops.ReduceMax, ops.ReduceMin, ops.ArgMax, ops.ArgMin, ops.TopK),
}
_COMPUTABLE = FLOATS | INTEGERS | {"bool"}
_ANY_DTYPE_FAMILIES = "shape", "indexing", "quantization", "control"
_SIGN_DEPENDENT = {ops.FloorDiv, ops.TruncDiv, ops.FloorMod, ops.TruncMod}


def kernel(*roots: Op, dtypes: Collection[str], data: slice = FIRST) -> Callable[[Rule], Rule]:
    """Registers a rule for nodes whose `data` operands have one of `dtypes`.

    Other integers are widened to one of them, where one is wide enough.
    """

    def register(rule: Rule) -> Rule:
        @wraps(rule)
        def fitted(m: Match) -> Replacement:
            operands = [value for value in m.inputs[data] if value]
            dtype = operands[0].dtype
            if dtype in dtypes and (dtype in NUMBERS or _are_quantized_alike(m, operands)):
                return rule(m)
            if dtype == "uint64" and "int64" in dtypes and m.node.op not in _SIGN_DEPENDENT:
                return _as_signed(m, data)
            carrier = next((wide for wide in _CARRIERS.get(dtype, ()) if wide in dtypes), None)
            return computed_in(m, carrier, data) if carrier else None

        return legalize.rule(*roots)(fitted)

    return register


def _are_quantized_alike(m: Match, operands: list[Value]) -> bool:
    """Canonical moves stored integers as they are; a kernel would rescale them, or refuse."""
    return len({value.type.quantization for value in (*operands, m.output)}) == 1


def computed_in(m: Match, dtype: str, data: slice = FIRST) -> list[Value]:
    """The same op on operands cast to `dtype`, with its results cast back."""
    results = _on_converted(m, data, lambda value: m.b.cast(value, dtype))
    return [m.b.cast(new, old.dtype) for new, old in zip(results, m.node.outputs)]


def _as_signed(m: Match, data: slice) -> list[Value]:
    """uint64 wraps as int64 does, and is ordered like it once its top bit is flipped."""

    def flip(value: Value) -> Value:
        return value + -(2**63) if m.node.op in _ORDERING else value

    results = _on_converted(m, data, lambda value: flip(m.b.bitcast(value, "int64")))
    return [
        m.b.bitcast(flip(new), "uint64") if old.dtype == "uint64" else new
        for new, old in zip(results, m.node.outputs)
    ]


def _on_converted(m: Match, data: slice, convert: Callable[[Value], Value]) -> Sequence[Value]:
    inputs = list(m.inputs)
    inputs[data] = [value and convert(value) for value in inputs[data]]
    return m.b.emit(m.node.op, inputs, m.attrs)


def emit(
    b: Builder, name: str, *inputs: Value | None, dtype: str, shape: Shape | None, **attrs: Any
) -> Value:
    return b.emit_typed(tfl[name], inputs, attrs, [TensorType.of(dtype, shape)])[0]


def int32(m: Match, sizes: Value) -> Value:
    """A shape or index operand in the dtype that every kernel takes."""
    if (cast := m.producer(sizes, tfl["CAST"])) and cast.inputs[0].dtype == "int32":
        return cast.inputs[0] if sizes.dtype == "int64" else m.b.cast(sizes, "int32")
    return m.b.cast(sizes, "int32")


def ints(b: Builder, numbers: Any) -> Value:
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


def merge_axes(b: Builder, x: Value, groups: Sequence[Sequence[int]]) -> Value:
    """One axis for each run of neighbouring axes."""
    sizes = b.dims(x)
    return b.reshape(x, [b.product(sizes[axis] for axis in group) for group in groups])


def on_middle_axis(b: Builder, x: Value, axis: int, function: Callable[[Value], Value]) -> Value:
    """Applies a function of [before, size, after] that may change `size`, at any rank."""
    sizes: list[Size] = b.dims(x)
    y = function(merge_axes(b, x, [range(axis), [axis], range(axis + 1, x.rank)]))
    sizes[axis] = b.dim(y, 1)
    return b.reshape(y, sizes)


def is_empty(value: Value | None) -> bool:
    return value is not None and 0 in (value.type.shape or ())


@legalize.rule()
def no_arithmetic(m: Match) -> Replacement:
    """Decompositions would lead into each other for ever, on a dtype that no kernel computes in."""
    dtype = m.inputs[0].type.dtype
    if dtype is None or dtype in _COMPUTABLE or m.node.op.family in _ANY_DTYPE_FAMILIES:
        return None
    if m.node.op in (ops.Cast, ops.Bitcast, ops.Equal, ops.NotEqual):
        return None
    raise Unsupported(f"TFLite has no arithmetic in {dtype}")


@legalize.rule()
def empty_tensors(m: Match) -> Replacement:
    """Many kernels fail on a tensor with no elements, but such a tensor is a constant."""
    if all(map(is_empty, m.node.outputs)) and all(v.is_static for v in m.node.outputs):
        return list(map(_empty_constant, m.node.outputs))
    if not any(map(is_empty, m.inputs)) or m.node.regions:
        return None
    if m.node.op is ops.Concat:
        parts = [part for part in m.inputs if part.shape[m.attrs["axis"]] != 0] or m.inputs[:1]
        return m.b.concat(parts, m.attrs["axis"]) if len(parts) < len(m.inputs) else None
    if m.node.op in (ops.ScatterND, ops.UpdateSlice):
        return m.inputs[:1]
    inputs = [_empty_constant(v) if is_empty(v) and v.is_static else v for v in m.inputs]
    results = m.b.emit(m.node.op, inputs, m.attrs)
    return results if all(value.const for value in results) else None


def _empty_constant(value: Value) -> Value:
    array = np.empty(value.static_shape, numpy_dtype(value.dtype))
    return Value.constant(array, quantization=value.type.quantization)
