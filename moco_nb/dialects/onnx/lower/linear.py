"""Matrix products."""

from __future__ import annotations

from moco_nb.canonical import Builder
from moco_nb.canonical.lowerings.linear import determinant
from moco_nb.canonical.lowerings.operands import widened
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.errors import Unsupported
from moco_nb.ir import Value
from moco_nb.ir.dtypes import FLOATS

onnx.op("Det")(determinant)
onnx.op("MatMul")(lambda b, x, y: b.matmul(x, y))
onnx.op("Einsum")(lambda b, *operands, equation: b.einsum(equation, operands))


def scaled(b: Builder, x: Value, factor: float) -> Value:
    """Multiplies by an attribute, which must be whole if `x` holds integers."""
    if x.dtype not in FLOATS and factor % 1:
        raise Unsupported(f"it scales integers by {factor}")
    return x if factor == 1 else x * factor


@onnx.op("Gemm", harmless=["broadcast"])  # This only allowed c to have another shape.
def gemm(
    b: Builder,
    x: Value,
    y: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    dtype = x.dtype
    if alpha != 1 or beta not in (0, 1):  # A 16-bit float may hold neither these nor the product.
        x, y, c = widened(b, x), widened(b, y), c and widened(b, c)
    x = b.move_axis(x, -1, -2) if transA and x.rank > 1 else x
    weights = y if transB else b.transpose(y, (1, 0))
    bias = scaled(b, c, beta) if c and beta else None
    if alpha == 1 and bias and bias.type.shape == weights.shape[:1]:
        return b.cast(b.dense(x, weights, bias), dtype)
    product = scaled(b, b.matmul(x, y, transpose_y=bool(transB)), alpha)
    return b.cast(product + bias if bias else product, dtype)
