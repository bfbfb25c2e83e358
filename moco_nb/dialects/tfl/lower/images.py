"""Ops on images and their bounding boxes: resizing and non-maximum suppression."""

from __future__ import annotations

from moco_nb.canonical import Builder
from moco_nb.canonical.lowerings.resize import resize_image
from moco_nb.canonical.lowerings.suppression import soft_suppression
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.dialects.tfl.lower.operands import selects
from moco_nb.ir import Value


@tfl.op("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def non_max_suppression(
    b: Builder,
    boxes: Value,
    scores: Value,
    most: Value,
    iou: Value,
    least_score: Value,
    *sigma: Value,
) -> list[Value]:
    """The results are padded with zeros to the length `most`, and the last one counts them."""
    if any(x.item for x in sigma):
        limits = (b.scalar(x) for x in (most, least_score, *sigma, iou))
        results = soft_suppression(b, boxes, scores, *limits)
    else:
        chosen = b.non_max_suppression(boxes, scores, most, iou, least_score)
        results = [chosen, b.gather(scores, chosen)] if sigma else [chosen]
    count, length = b.const(b.dim(results[0], 0)), b.size(most)
    return [*[b.reshape(b.pad(y, [(0, length - count)]), [length]) for y in results], count]


selects("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")(resize_image)
