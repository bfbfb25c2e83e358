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
from moco_nb.targets.legalizer import Rules, TargetMatch

rules = Rules()

_ON_ONE_BIT = {ops.BitwiseAnd: ops.And, ops.BitwiseOr: ops.Or, ops.BitwiseXor: ops.Xor}


def _width(dtype: str) -> int:
    return 8 * numpy_dtype(dtype).itemsize


def _unsigned(dtype: str) -> str:
    return f"uint{max(_width(dtype), 32)}"


@rules.rule(*_ON_ONE_BIT)
def bitwise(m: TargetMatch) -> Replacement:
    """Before opset 18, the integers are taken apart into bools, and put together again."""
    b, (x, y) = m.b, m.inputs
    if x.dtype == "bool":
        return b.apply(_ON_ONE_BIT[m.node.op], x, y)
    if m.opset >= 18:
        return m.write(m.node.op.name, x, y)
    wide = _unsigned(x.dtype)
    powers = b.const(1 << np.arange(_width(x.dtype), dtype=wide))
    bits = (
        b.cast(b.floor_mod(b.trunc_div(b.unsqueeze(b.cast(v, wide), [-1]), powers), 2), "bool")
        for v in (x, y)
    )
    return b.cast(b.matmul(b.cast(b.apply(_ON_ONE_BIT[m.node.op], *bits), wide), powers), x.dtype)


@rules.rule(ops.ShiftLeft, ops.ShiftRight)
def shift(m: TargetMatch) -> Replacement:
    """BitShift takes only unsigned integers, so a negative one is inverted around the shift."""
    b, (x, count), wide = m.b, m.inputs, _unsigned(m.output.dtype)
    if x.dtype in (wide, "uint8"):
        return m.write("BitShift", x, count, direction=m.node.op.name.removeprefix("Shift").upper())

    def shifted(value: Value) -> Value:
        return b.cast(b.apply(m.node.op, b.cast(value, wide), b.cast(count, wide)), x.dtype)

    if m.node.op is ops.ShiftLeft or x.dtype in UNSIGNED:
        return shifted(x)
    return b.where(b.less(x, 0), -1 - shifted(-1 - x), shifted(x))


@rules.rule(ops.Bitcast)
def bitcast(m: TargetMatch) -> Replacement:
    """Floats need BitCast. Integers are cast, and split or joined by shifts."""
    (x,), dtype = m.inputs, m.attrs["dtype"]
    b, before, after = m.b, _width(x.dtype), _width(dtype)
    if not {x.dtype, dtype} <= FLOATS | INTEGERS:
        raise Unsupported(f"ONNX cannot read the bits of {x.dtype} as {dtype}")
    if {x.dtype, dtype} & FLOATS:
        if m.opset < 26:
            raise Unsupported("reading the bits of a float needs opset=26 or later")
        if before == after:
            return m.write("BitCast", x, to=DTYPE_CODES[dtype])
        return b.bitcast(b.bitcast(b.bitcast(x, f"uint{before}"), f"uint{after}"), dtype)
    if before == after:
        return b.cast(x, dtype)
    x = b.cast(b.cast(x, f"uint{before}"), f"uint{max(before, after)}")
    if before > after:
        return b.cast(b.shift_right(b.unsqueeze(x, [-1]), list(range(0, before, after))), dtype)
    parts = b.shift_left(x, list(range(0, after, before)))
    return b.cast(reduce(b.add, b.unstack(parts, -1)), dtype)
