"""Maximum, average and norm over a sliding window."""

from __future__ import annotations

from moco_nb.canonical import Builder
from moco_nb.dialects.tfl.lower.operands import selects
from moco_nb.ir import Value


@selects("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")
def pool(
    b: Builder,
    x: Value,
    *,
    op_name: str,
    filter_height: int,
    filter_width: int,
    stride_h: int = 1,
    stride_w: int = 1,
    padding: str = "SAME",
) -> Value:
    kernel = filter_height, filter_width
    geometry = {"strides": (stride_h, stride_w), "padding": padding.lower()}
    if op_name == "L2_POOL_2D":
        return b.sqrt(b.avg_pool(b.square(x), kernel, **geometry))
    return (b.max_pool if op_name == "MAX_POOL_2D" else b.avg_pool)(x, kernel, **geometry)
