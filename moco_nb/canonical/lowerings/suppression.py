"""The forms of non-maximum suppression that no target has a kernel for, as loops."""

from __future__ import annotations

import math

from moco_nb.canonical import Builder
from moco_nb.canonical.lowerings.operands import arange
from moco_nb.ir import Rule, Value


def _overlaps_with(b: Builder, boxes: Value, index: Value) -> Value:
    """The intersection over union of one box with each."""
    corners = b.split(boxes, 1, 2)
    low, high = b.minimum(*corners), b.maximum(*corners)
    areas = b.reduce_prod(high - low, [1])
    sides = b.minimum(high, b.gather(high, index)) - b.maximum(low, b.gather(low, index))
    shared = b.reduce_prod(b.relu(sides), [1])
    union = areas + b.gather(areas, index) - shared
    return b.where(b.greater(shared, 0), shared / union, 0)


def select_greedily(
    b: Builder, scores: Value, most: Value, least: Value, rescore: Rule
) -> list[Value]:
    """The indices chosen and their last scores, as TensorFlow's queue of candidates gives them.

    `rescore(builder, index, score, is_rival)` is the best candidate's score given the boxes chosen
    since it was last looked at. It is chosen if that changes nothing, and else queued again.
    For each box, `turns` holds its place among the chosen, or -1, and `seen` holds how many had
    been chosen when it was last looked at.
    """
    size = b.dim(scores, 0)
    places = arange(b, size)

    def queue(b: Builder, scores: Value, turns: Value) -> Value:
        return b.where(b.logical_and(b.less(turns, 0), b.greater(scores, least)), scores, -math.inf)

    def has_more(b: Builder, count: Value, scores: Value, turns: Value, _: Value) -> Value:
        is_waiting = b.greater(queue(b, scores, turns), -math.inf)
        return b.logical_and(b.less(count, most), b.reduce_any(is_waiting))

    def visit(b: Builder, count: Value, scores: Value, turns: Value, seen: Value) -> list[Value]:
        best = b.argmax(queue(b, scores, turns), 0)
        old, is_best = b.gather(scores, best), b.equal(places, best)
        new = rescore(b, best, old, b.greater_equal(turns, b.gather(seen, best)))
        is_chosen = b.equal(new, old)
        turns = b.where(b.logical_and(is_best, is_chosen), count, turns)
        scores, seen = b.where(is_best, new, scores), b.where(is_best, count, seen)
        return [count + b.cast(is_chosen, "int32"), scores, turns, seen]

    start = [b.const(0), scores, b.fill([size], -1), b.fill([size], 0)]
    count, scores, turns, _ = b.while_loop(has_more, visit, start)
    chosen = b.top_k(-b.where(b.less(turns, 0), size, turns), count)[1]
    return [chosen, b.gather(scores, chosen)]


def soft_suppression(
    b: Builder,
    boxes: Value,
    scores: Value,
    most: Value,
    least: Value,
    sigma: Value,
    iou: Value | None = None,
) -> list[Value]:
    """Soft-NMS (Bodla et al. 2017). A box whose overlap reaches `iou` is dropped all the same."""

    def decay(b: Builder, index: Value, score: Value, is_rival: Value) -> Value:
        overlaps = _overlaps_with(b, boxes, index)
        squares = b.where(is_rival, b.square(overlaps), 0)
        decayed = score * b.exp(b.reduce_sum(squares) * b.div(-0.5, sigma))
        if iou is None:
            return decayed
        is_close = b.logical_and(is_rival, b.greater_equal(overlaps, iou))
        return b.where(b.reduce_any(is_close), -math.inf, decayed)

    return select_greedily(b, scores, most, least, decay)
