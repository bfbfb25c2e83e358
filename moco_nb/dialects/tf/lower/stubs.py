"""The ops that a TensorFlow graph only stands in for, because their kernels are TFLite's.

Where the attribute `_tflite_op` names a custom operator, the TFLite target may write that operator,
with the other attributes as its options.
"""

from __future__ import annotations

from typing import Any

from moco_nb.canonical import Builder
from moco_nb.canonical.lowerings.control import Regions
from moco_nb.canonical.lowerings.detection import DETECTION, detections
from moco_nb.dialects.tf.dialect import tf
from moco_nb.ir import TensorType, Value

STUB = "_Stub"
tf.typed_only.add(STUB)
tf.op(DETECTION, harmless=["quantized"])(detections)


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
