"""Softmax and the normalising layers."""

from __future__ import annotations

from moco_nb.canonical import Builder
from moco_nb.dialects.tfl.lower.operands import computes
from moco_nb.ir import Value

_SMALLEST_NORM = 1e-6


@computes("SOFTMAX")
def softmax(b: Builder, x: Value, *, beta: float = 1.0) -> Value:
    return b.softmax(x if beta == 1 else x * beta)


@computes("LOG_SOFTMAX")
def log_softmax(b: Builder, x: Value) -> Value:
    return b.log_softmax(x)


@computes("L2_NORMALIZATION")
def l2_normalization(b: Builder, x: Value) -> Value:
    return x / b.maximum(b.sqrt(b.reduce_sum(b.square(x), [-1], True)), _SMALLEST_NORM)


@computes("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(
    b: Builder, x: Value, *, radius: int = 0, bias: float = 0, alpha: float = 0, beta: float = 0
) -> Value:
    return b.local_response_norm(x, radius, bias, alpha, beta)
