"""Bounding boxes: non-maximum suppression."""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import Builder
from moco_nb.canonical.lowerings.control import repeat
from moco_nb.canonical.lowerings.elementwise import clamp
from moco_nb.canonical.lowerings.operands import sizes_of
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.dialects.onnx.lower.operands import unless_empty
from moco_nb.ir import Value

_MOST_UNROLLED_SUPPRESSIONS = 8


@onnx.op("NonMaxSuppression")
def non_max_suppression(
    b: Builder,
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    iou: Value | None = None,
    least_score: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    if center_point_box:
        centres, sizes = b.split(boxes, 2, [2, 2])
        half = sizes * 0.5
        boxes = b.concat([centres - half, centres + half], 2)
    batch, classes, count = b.dims(scores)
    (limit,) = sizes_of(b, unless_empty(most) or b.const(0))
    limit = clamp(b, limit, 0, count)
    thresholds = unless_empty(iou) or 0.0, unless_empty(least_score) or -np.inf

    def rows(b: Builder, i: Value) -> Value:
        image, label = i // classes, i % classes
        own = b.gather(boxes, image), b.gather(b.gather(scores, image), label)
        kept = b.non_max_suppression(*own, limit, *thresholds)
        return b.stack([b.fill(b.shape(kept), image), b.fill(b.shape(kept), label), kept], 1)

    def step(b: Builder, i: Value, found: Value) -> list[Value]:
        return [b.concat([found, rows(b, i)], 0)]

    total = b.product([batch, classes])
    if isinstance(total, int) and 0 < total <= _MOST_UNROLLED_SUPPRESSIONS:
        return b.cast(b.concat([rows(b, b.const(i)) for i in range(total)], 0), "int64")
    return b.cast(repeat(b, total, step, [b.fill([0, 3], 0)])[0], "int64")
