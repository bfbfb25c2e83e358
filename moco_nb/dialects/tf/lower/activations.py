"""Activation functions, beyond those in `elementwise` that are Canonical ops as they stand."""

from __future__ import annotations

from moco_nb.canonical import Builder
from moco_nb.canonical.lowerings.elementwise import softsign
from moco_nb.dialects.tf.dialect import tf
from moco_nb.ir import Value

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805

tf.op("Softsign")(softsign)


@tf.op("Relu6")
def relu6(b: Builder, x: Value) -> Value:
    return b.clip(x, 0, 6)


@tf.op("LeakyRelu")
def leaky_relu(b: Builder, x: Value, *, alpha: float) -> Value:
    return b.leaky_relu(x, alpha)


@tf.op("Elu")
def elu(b: Builder, x: Value) -> Value:
    return b.elu(x)


@tf.op("Selu")
def selu(b: Builder, x: Value) -> Value:
    return b.elu(x, alpha=SELU_ALPHA) * SELU_SCALE
