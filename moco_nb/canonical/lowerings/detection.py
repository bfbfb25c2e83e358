"""The last step of an SSD detector (Liu et al. 2016), as TFLite_Detection_PostProcess takes it."""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import Builder, require
from moco_nb.canonical.lowerings.control import repeat
from moco_nb.canonical.lowerings.operands import cut_or_padded, flat
from moco_nb.ir import Value
from moco_nb.ir.dtypes import float_limits

DETECTION = "TFLite_Detection_PostProcess"


def detections(
    b: Builder,
    offsets: Value,
    scores: Value,
    anchors: Value,
    *,
    max_detections: int = 0,
    max_classes_per_detection: int = 0,
    num_classes: int = 0,
    nms_score_threshold: float = 0,
    nms_iou_threshold: float = 0,
    y_scale: float = 0,
    x_scale: float = 0,
    h_scale: float = 0,
    w_scale: float = 0,
    use_regular_nms: bool = False,
    detections_per_class: int = 100,
) -> list[Value]:
    """Gives boxes, classes, scores and their count, for one image. Unused rows are zeros."""
    rows, most = max_detections * max_classes_per_detection, max_detections
    require(0 < most <= rows < 2**20 and num_classes > 0, "its counts are out of range")
    require(offsets.rank == scores.rank == 3, "its boxes and scores must have rank 3")
    require(scores.static_dim(2) >= num_classes, "it has fewer scores than classes")
    offsets, scores = (b.reshape(x, b.dims(x)[1:]) for x in (offsets, scores))
    scores = b.slice_axis(scores, 1, -num_classes)  # A first column more is the background's.
    shift, growth = b.split(b.slice_axis(offsets, 1, 0, 4), 1, 2)
    centre, size = b.split(anchors, 1, 2)
    centre = shift / [y_scale, x_scale] * size + centre
    half = b.exp(growth / [h_scale, w_scale]) * (size * 0.5)
    boxes = b.concat([centre - half, centre + half], 1)
    limits = nms_iou_threshold, _just_below(nms_score_threshold)

    if use_regular_nms:
        chosen, classes, best, count = _by_class(
            b, boxes, scores, most, detections_per_class, limits
        )
        columns, used = [b.gather(boxes, chosen), classes, best], count
    else:
        chosen = b.non_max_suppression(boxes, b.reduce_max(scores, [1]), most, *limits)
        count, chosen = b.const(b.dim(chosen, 0)), cut_or_padded(b, chosen, most)
        per_box = min(max_classes_per_detection, num_classes)
        best, classes = b.top_k(b.gather(scores, chosen), per_box)
        repeated = b.tile(b.unsqueeze(b.gather(boxes, chosen), [1]), [1, per_box, 1])
        wide = (cut_or_padded(b, x, rows // most, 1) for x in (repeated, classes, best))
        columns, used = [b.reshape(x, [rows, *b.dims(x)[2:]]) for x in wide], count * (rows // most)
    is_used, results = b.less(b.range(0, rows), used), []
    for x in columns:
        whole = cut_or_padded(b, b.cast(x, "float32"), rows, 0)
        results.append(b.unsqueeze(b.where(b.along(is_used, 0, x.rank), whole, 0), [0]))
    return [*results, flat(b, b.cast(count, "float32"))]


def _just_below(threshold: float) -> float:
    """The kernel keeps a score that equals its threshold. Runtimes may read subnormals as zero."""
    below = float(np.nextafter(np.float32(threshold), np.float32(-np.inf)))
    return below if threshold else -float_limits("float32").smallest_normal


def _by_class(
    b: Builder, boxes: Value, scores: Value, most: int, each: int, limits: tuple[float, float]
) -> list[Value]:
    """Suppresses within each class, and gives the best of all: boxes, classes, scores, count."""
    require(each > 0, "it keeps no box of any class")
    each = min(each, most)
    lowest, columns = -float_limits("float32").largest, b.transpose(scores, (1, 0))

    def add_class(b: Builder, label: Value, best: Value, places: Value) -> list[Value]:
        own = b.gather(columns, label)
        chosen = b.non_max_suppression(boxes, own, each, *limits)
        kept, is_used = cut_or_padded(b, chosen, each), b.less(b.range(0, each), b.dim(chosen, 0))
        best, order = b.top_k(
            b.concat([best, b.where(is_used, b.gather(own, kept), lowest)], 0), most
        )
        return [best, b.gather(b.concat([places, kept * count + label], 0), order)]

    count = scores.static_dim(1)
    best, places = repeat(b, count, add_class, [b.fill([most], lowest), b.fill([most], 0)])
    found = b.reduce_sum(b.cast(b.greater(best, lowest), "int32"))
    return [places // count, places % count, best, found]
