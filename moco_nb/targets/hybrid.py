"""Which layers run faster in a hybrid kernel than in float.

A hybrid kernel finds the range of its float input and rounds it to 8 bits on every run. A layer for
which that does not pay keeps its int8 weights behind a Dequantize, which XNNPACK applies only once.
"""

from __future__ import annotations

from moco_nb.ir import Node


def pays_in_xnnpack(layer: Node) -> bool:
    """Takes a Canonical layer with its channels last, or the TFLite operator for one."""
    return layer.op.name != "DEPTHWISE_CONV_2D" and layer.attrs.get("groups", 1) == 1
