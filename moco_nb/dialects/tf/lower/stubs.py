"""Ops that a TensorFlow graph only stands in for, because their kernels are TFLite's.

They are given their types and are then refused. Where the attribute `_tflite_op` names a custom
operator, the TFLite target writes that operator, with the other attributes as options.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from moco_nb.canonical import Builder
from moco_nb.dialects.tf.dialect import tf
from moco_nb.ir import Graph, TensorType, Value

DETECTION = "TFLite_Detection_PostProcess"
STUB = "_Stub"
tf.typed_only.update((DETECTION, STUB))


@tf.op(DETECTION)
def detection(b: Builder, *inputs: Value, **attrs: Any) -> list[Value]:
    """Gives boxes, classes, scores and their count, for one image."""
    most = attrs["max_detections"] * attrs["max_classes_per_detection"]
    reason = (
        f"only TFLite has the op {DETECTION}; convert with to='tflite', or name its inputs in "
        "outputs= and decode the boxes in the application"
    )
    shapes = (1, most, 4), (1, most), (1, most), (1,)
    return [b.refused(reason, TensorType("float32", shape)) for shape in shapes]


@tf.op(STUB)
def stub(
    b: Builder, *inputs: Value, regions: Sequence[Graph], _implements: str, **attrs: Any
) -> Any:
    """The body gives only the results' types. A scalar that it returns is no promise of a shape."""
    if lowering := tf[_implements].lowering:
        return lowering.function(b, *inputs, **lowering.arguments(attrs))
    reason = f"its function is a stub for the op {_implements!r}, and does not compute it"
    if "_tflite_op" in attrs:
        reason += "; to='tflite' writes it as a custom operator"
    results = b.child().inline(regions[0], inputs)
    return [b.refused(reason, TensorType(y.type.dtype, y.type.shape or None)) for y in results]
