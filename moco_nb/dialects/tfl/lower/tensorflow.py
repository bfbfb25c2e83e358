"""Ops that mean what a TensorFlow op means, and take the same inputs."""

from __future__ import annotations

from typing import Any

from moco_nb.canonical import Builder
from moco_nb.dialects.tfl.lower.operands import moves
from moco_nb.errors import Unsupported
from moco_nb.ir import Value

_MASKS = "begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"
_COUNTERPARTS = {
    "BROADCAST_ARGS": "BroadcastArgs",
    "BUCKETIZE": "Bucketize",
    "COMPLEX_ABS": "ComplexAbs",
    "FAKE_QUANT": "FakeQuantWithMinMaxArgs",
    "IMAG": "Imag",
    "MATRIX_DIAG": "MatrixDiag",
    "MATRIX_SET_DIAG": "MatrixSetDiag",
    "REAL": "Real",
    "REVERSE_SEQUENCE": "ReverseSequence",
    "RFFT2D": "RFFT2D",
    "SEGMENT_SUM": "SegmentSum",
    "SLICE": "Slice",
    "SPARSE_TO_DENSE": "SparseToDense",
    "SPLIT_V": "SplitV",
    "STRIDED_SLICE": "StridedSlice",
    "UNIQUE": "Unique",
    "UNSORTED_SEGMENT_MAX": "UnsortedSegmentMax",
    "UNSORTED_SEGMENT_MIN": "UnsortedSegmentMin",
    "UNSORTED_SEGMENT_PROD": "UnsortedSegmentProd",
    "UNSORTED_SEGMENT_SUM": "UnsortedSegmentSum",
}
_DEFAULTS = dict.fromkeys((*_MASKS, "seq_dim", "batch_dim"), 0)


@moves(*_COUNTERPARTS)
def as_tensorflow(b: Builder, *inputs: Value, op_name: str, **attrs: Any) -> Any:
    from moco_nb.dialects.tf.lower import tf  # most models need none of these ops

    name = _COUNTERPARTS[op_name]
    if (lowering := tf[name].lowering) is None:
        raise Unsupported("there is no lowering for this op")
    if attrs.get("offset"):
        x, begin, length, strides = inputs
        inputs = x, begin, begin + length, strides
    attrs = _DEFAULTS | {"out_idx": attrs.get("idx_out_type", "int32")} | attrs
    return lowering.function(b, *inputs, **lowering.arguments(attrs, op_name=name))
