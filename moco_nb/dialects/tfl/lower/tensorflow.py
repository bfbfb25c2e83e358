"""Ops that mean what a TensorFlow op means, and take the same inputs."""

from __future__ import annotations

from typing import Any

from moco_nb.canonical import Builder
from moco_nb.dialects.tfl.lower.operands import moves
from moco_nb.ir import Value

_SAME_NAME = """BROADCAST_ARGS BUCKETIZE COMPLEX_ABS IMAG MATRIX_DIAG MATRIX_SET_DIAG REAL
    SEGMENT_SUM SPARSE_TO_DENSE UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN UNSORTED_SEGMENT_PROD
    UNSORTED_SEGMENT_SUM"""
_COUNTERPARTS = {name: name.title().replace("_", "") for name in _SAME_NAME.split()}
_COUNTERPARTS |= {"FAKE_QUANT": "FakeQuantWithMinMaxArgs", "RFFT2D": "RFFT2D"}


@moves(*_COUNTERPARTS)
def as_tensorflow(b: Builder, *inputs: Value, op_name: str, **attrs: Any) -> Any:
    """The options have TensorFlow's names, so that dialect reads and checks them."""
    from moco_nb.dialects.tf import lower, tf  # noqa: F401  (Most models need none of these ops.)

    options = {key: attrs[key] for key in attrs.keys() - {"version", "regions", "output_types"}}
    return tf[_COUNTERPARTS[op_name]].lower(b, inputs, options)
