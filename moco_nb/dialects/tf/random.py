"""Random ops, which are refused: no target would draw the same numbers."""

from __future__ import annotations

from moco_nb.canonical import Builder
from moco_nb.dialects.tf.dialect import tf
from moco_nb.ir import TensorType, Value

_REASON = "it draws random numbers, which no target would reproduce"
_MANTISSA_BITS = {"bfloat16": 7, "float16": 10, "float32": 23, "float64": 52}
Types = tuple[TensorType, ...]


def _drawn(b: Builder, output_types: Types) -> Value:
    return b.refused(_REASON, TensorType(output_types[0].dtype, ()))


@tf.op("RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2")
def random_uniform(b: Builder, shape: Value, *_: Value, output_types: Types) -> Value:
    """The Clip states the range, by which a dropout that keeps everything is found and removed."""
    drawn = _drawn(b, output_types)
    return b.broadcast_to(b.clip(drawn, 0, 1 - 2 ** -_MANTISSA_BITS[drawn.dtype]), shape)


@tf.op("RandomStandardNormal", "TruncatedNormal", "RandomUniformInt")
@tf.op("ParameterizedTruncatedNormal", "StatelessRandomNormal", "StatelessRandomNormalV2")
@tf.op("StatelessTruncatedNormal", "StatelessTruncatedNormalV2")
@tf.op("StatelessRandomUniformInt", "StatelessRandomUniformIntV2")
def random(b: Builder, shape: Value, *_: Value, output_types: Types) -> Value:
    return b.broadcast_to(_drawn(b, output_types), shape)
