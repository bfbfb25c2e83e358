"""Ops that are given their types and are then refused.

Random ops are, because no target would draw the same numbers. So are the ops that a TensorFlow
graph only stands in for, because their kernels are TFLite's. Where the attribute `_tflite_op` names
a custom operator, the TFLite target writes that operator, with the other attributes as options.
"""

from __future__ import annotations

from typing import Any

from moco_nb.canonical import Builder
from moco_nb.canonical.lowerings.control import Regions
from moco_nb.canonical.lowerings.operands import Types
from moco_nb.dialects.tf.dialect import tf
from moco_nb.ir import TensorType, Value

DETECTION = "TFLite_Detection_PostProcess"
STUB = "_Stub"
_MANTISSA_BITS = {"bfloat16": 7, "float16": 10, "float32": 23, "float64": 52}
_UNIFORM = "RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2"
_OTHERS = (
    "RandomStandardNormal", "TruncatedNormal", "RandomUniformInt", "ParameterizedTruncatedNormal",
    "StatelessRandomNormal", "StatelessRandomNormalV2", "StatelessTruncatedNormal",
    "StatelessTruncatedNormalV2", "StatelessRandomUniformInt", "StatelessRandomUniformIntV2",
)  # fmt: skip
tf.typed_only.update((DETECTION, STUB), _UNIFORM, _OTHERS)


@tf.op(DETECTION)
def detection(
    b: Builder, *inputs: Value, max_detections: int, max_classes_per_detection: int, **options: Any
) -> list[Value]:
    """Gives boxes, classes, scores and their count, for one image."""
    most = max_detections * max_classes_per_detection
    reason = (
        f"only TFLite has the op {DETECTION}; convert with to='tflite', or name its inputs in "
        "outputs= and decode the boxes in the application"
    )
    shapes = (1, most, 4), (1, most), (1, most), (1,)
    return [b.refused(reason, TensorType("float32", shape)) for shape in shapes]


@tf.op(STUB)
def stub(
    b: Builder, *inputs: Value, op_name: str, regions: Regions, _implements: str, **attrs: Any
) -> Any:
    """The body gives only the results' types. A scalar that it returns is no promise of a shape."""
    if tf[_implements].lowering:
        types = attrs.pop("output_types")
        return tf[_implements].lower(b, inputs, attrs, regions=regions, output_types=types)
    reason = f"its function is a stub for the op {_implements!r}, and does not compute it"
    if "_tflite_op" in attrs:
        reason += "; to='tflite' writes it as a custom operator"
    results = b.child().inline(regions[0], inputs)
    return [b.refused(reason, TensorType(y.type.dtype, y.type.shape or None)) for y in results]


@tf.op(*_UNIFORM, *_OTHERS, harmless=["seed", "seed2"])
def random(b: Builder, shape: Value, *_: Value, op_name: str, output_types: Types) -> Value:
    """The Clip states the range, so that the passes can remove a dropout that keeps everything."""
    reason = "it draws random numbers, which no target would reproduce"
    drawn = b.refused(reason, TensorType(output_types[0].dtype, ()))
    if op_name in _UNIFORM:
        drawn = b.clip(drawn, 0, 1 - 2 ** -_MANTISSA_BITS[drawn.dtype])
    return b.broadcast_to(drawn, shape)
