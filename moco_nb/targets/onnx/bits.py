"""Ops on the bits of integers, which ONNX gained late and in parts."""

from __future__ import annotations

from functools import reduce

import numpy as np

from moco_nb.canonical import ops
from moco_nb.errors import Unsupported
from moco_nb.formats.onnx import DTYPE_CODES
from moco_nb.ir import Value
from moco_nb.ir.dtypes import FLOATS, INTEGERS, UNSIGNED, numpy_dtype
from moco_nb.rewrite import Replacement
from moco_nb.targets.onnx.site import Site, writes

_ON_ONE_BIT = {ops.BitwiseAnd: ops.And, ops.BitwiseOr: ops.Or, ops.BitwiseXor: ops.Xor}


def _width(dtype: str) -> int:
    return 8 * numpy_dtype(dtype).itemsize


def _unsigned(dtype: str) -> str:
    return f"uint{max(_width(dtype), 32)}"


@writes(*_ON_ONE_BIT)
def bitwise(t: Site, x: Value, y: Value) -> Replacement:
    b = t.b
    if x.dtype == "bool":
        return b.apply(_ON_ONE_BIT[t.op], x, y)
    if t.opset >= 18:
        return t.become(t.op.name, x, y)
    wide = _unsigned(x.dtype)
    powers = b.const(1 << np.arange(_width(x.dtype), dtype=wide))
    bits = (
        b.cast(b.floor_mod(b.trunc_div(b.unsqueeze(b.cast(v, wide), [-1]), powers), 2), "bool")
        for v in (x, y)
    )
    return b.cast(b.matmul(b.cast(b.apply(_ON_ONE_BIT[t.op], *bits), wide), powers), x.dtype)


@writes(ops.ShiftLeft, ops.ShiftRight)
def shift(t: Site, x: Value, count: Value) -> Replacement:
    b, wide = t.b, _unsigned(x.dtype)
    if x.dtype in (wide, "uint8"):
        return t.become("BitShift", x, count, direction=t.op.name.removeprefix("Shift").upper())

    def shifted(value: Value) -> Value:
        return b.cast(b.apply(t.op, b.cast(value, wide), b.cast(count, wide)), x.dtype)

    if t.op is ops.ShiftLeft or x.dtype in UNSIGNED:
        return shifted(x)
    return b.where(b.less(x, 0), -1 - shifted(-1 - x), shifted(x))


@writes(ops.Bitcast)
def bitcast(t: Site, x: Value, *, dtype: str) -> Replacement:
    b, before, after = t.b, _width(x.dtype), _width(dtype)
    if not {x.dtype, dtype} <= FLOATS | INTEGERS:
        raise Unsupported(f"ONNX cannot read the bits of {x.dtype} as {dtype}")
    if {x.dtype, dtype} & FLOATS:
        if t.opset < 26:
            raise Unsupported("reading the bits of a float needs opset=26 or later")
        if before == after:
            return t.become("BitCast", x, to=DTYPE_CODES[dtype])
        return b.bitcast(b.bitcast(b.bitcast(x, f"uint{before}"), f"uint{after}"), dtype)
    if before == after:
        return b.cast(x, dtype)
    x = b.cast(b.cast(x, f"uint{before}"), f"uint{max(before, after)}")
    if before > after:
        return b.cast(b.shift_right(b.unsqueeze(x, [-1]), list(range(0, before, after))), dtype)
    parts = b.shift_left(x, list(range(0, after, before)))
    return b.cast(reduce(b.add, b.unstack(parts, -1)), dtype)
