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
tf.typed_only.update((DETECTION, STUB))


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
