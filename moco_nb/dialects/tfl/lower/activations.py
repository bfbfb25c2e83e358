"""Activation functions, beyond those in `elementwise` that are Canonical ops as they stand."""

from __future__ import annotations

from moco_nb.canonical import Builder
from moco_nb.dialects.tfl.lower.operands import CLIPS, activate, computes
from moco_nb.ir import Value


@computes("RELU", "TANH", *CLIPS)
def activation(b: Builder, x: Value, *, op_name: str) -> Value:
    return activate(b, x, op_name)


@computes("LEAKY_RELU")
def leaky_relu(b: Builder, x: Value, *, alpha: float = 0.0) -> Value:
    return b.leaky_relu(x, alpha)


@computes("ELU")
def elu(b: Builder, x: Value) -> Value:
    return b.elu(x)


@computes("GELU")
def gelu(b: Builder, x: Value, *, approximate: bool = False) -> Value:
    return b.gelu(x, approximate=approximate)
