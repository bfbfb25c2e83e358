"""Random ops, which are refused: no target would draw the same numbers."""

from __future__ import annotations

from moco_nb.canonical import Builder
from moco_nb.dialects.tf.dialect import tf
from moco_nb.ir import TensorType, Value

_MANTISSA_BITS = {"bfloat16": 7, "float16": 10, "float32": 23, "float64": 52}
_UNIFORM = "RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2"
_OTHERS = (
    "RandomStandardNormal", "TruncatedNormal", "RandomUniformInt", "ParameterizedTruncatedNormal",
    "StatelessRandomNormal", "StatelessRandomNormalV2", "StatelessTruncatedNormal",
    "StatelessTruncatedNormalV2", "StatelessRandomUniformInt", "StatelessRandomUniformIntV2",
)  # fmt: skip
tf.typed_only.update(_UNIFORM, _OTHERS)


@tf.op(*_UNIFORM, *_OTHERS)
def random(
    b: Builder, shape: Value, *_: Value, op_name: str, output_types: tuple[TensorType, ...]
) -> Value:
    """The Clip states the range, by which a dropout that keeps everything is found and removed."""
    reason = "it draws random numbers, which no target would reproduce"
    drawn = b.refused(reason, TensorType(output_types[0].dtype, ()))
    if op_name in _UNIFORM:
        drawn = b.clip(drawn, 0, 1 - 2 ** -_MANTISSA_BITS[drawn.dtype])
    return b.broadcast_to(drawn, shape)
