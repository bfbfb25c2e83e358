"""Ops that mean what a TensorFlow op means, and take the same inputs."""

from __future__ import annotations

from typing import Any

from moco_nb.canonical import Builder
from moco_nb.dialects.tfl.lower.operands import moves
from moco_nb.ir import Value

_COUNTERPARTS = {
    "BROADCAST_ARGS": "BroadcastArgs",
    "BUCKETIZE": "Bucketize",
    "COMPLEX_ABS": "ComplexAbs",
    "FAKE_QUANT": "FakeQuantWithMinMaxArgs",
    "IMAG": "Imag",
    "MATRIX_DIAG": "MatrixDiag",
    "MATRIX_SET_DIAG": "MatrixSetDiag",
    "REAL": "Real",
    "RFFT2D": "RFFT2D",
    "SEGMENT_SUM": "SegmentSum",
    "SPARSE_TO_DENSE": "SparseToDense",
    "UNSORTED_SEGMENT_MAX": "UnsortedSegmentMax",
    "UNSORTED_SEGMENT_MIN": "UnsortedSegmentMin",
    "UNSORTED_SEGMENT_PROD": "UnsortedSegmentProd",
    "UNSORTED_SEGMENT_SUM": "UnsortedSegmentSum",
}


@moves(*_COUNTERPARTS)
def as_tensorflow(b: Builder, *inputs: Value, op_name: str, **attrs: Any) -> Any:
    """The options have TensorFlow's names, so that dialect reads and checks them."""
    from moco_nb.dialects.tf import lower, tf  # noqa: F401  (Most models need none of these ops.)

    options = {key: attrs[key] for key in attrs.keys() - {"version", "regions", "output_types"}}
    return tf[_COUNTERPARTS[op_name]].lower(b, inputs, options)
