"""Where a quantised kernel is slower than the float one. The figures are from benchmarks/cliffs.py.

Such an op computes in float on the same rounded weights and tensors, which is no less exact.
"""

from __future__ import annotations

import math

from moco_nb.ir import Node, Value

LARGE = 2**12
"""An op on fewer elements takes microseconds in any kernel."""
_LEFT_OUT = frozenset(
    """ABS AVERAGE_POOL_2D BATCH_MATMUL EXP GELU HARD_SWISH LOG LOG_SOFTMAX PRELU RELU RELU6
    RELU_0_TO_1 RELU_N1_TO_1 RSQRT SOFTMAX SQUARED_DIFFERENCE""".split()  # noqa: SIM905
)
"""XNNPACK takes these only in float, where they are 2 to 70 times as fast as in LiteRT's int8."""
_PRODUCTS = "Conv", "Dense", "CONV_2D", "FULLY_CONNECTED"
_FEW_ROWS, _LANES = 16, 16
_ROW_COST = 2300
"""Rounding a row takes as long as this many products save, and each element `_LANES` more."""


def hybrid_pays(layer: Node) -> bool:
    """Takes a Canonical layer with its channels last, or the TFLite operator for one.

    A hybrid kernel finds the range of its float input and rounds it to 8 bits on every run. None is
    written for groups, and XNNPACK rounds a pointwise layer's input row by row.
    """
    if layer.op.name == "DEPTHWISE_CONV_2D" or layer.attrs.get("groups", 1) > 1:
        return False
    if layer.op.name not in _PRODUCTS or not layer.inputs[1].is_static:
        return True
    outputs, *kernel, inputs = layer.inputs[1].static_shape
    if math.prod(kernel) > 1 or _elements(layer.output) < _FEW_ROWS * outputs:
        return True
    return bool(inputs * (outputs + -outputs % _LANES - _LANES) > _ROW_COST)


def is_slow_in_bytes(operator: Node) -> bool:
    """Whether a TFLite operator on 8-bit tensors is better left between DEQUANTIZE and QUANTIZE."""
    return operator.op.name in _LEFT_OUT and max(map(_elements, operator.inputs)) >= LARGE


def _elements(value: Value) -> float:
    """An open batch counts as 1, and any other open size as large."""
    if (shape := value.type.shape) is None:
        return math.inf
    sizes = enumerate(shape)
    return math.prod(n if isinstance(n, int) else math.inf if axis else 1 for axis, n in sizes)
