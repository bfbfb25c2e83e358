"""Splits the inner tensors of two models into windows that fit in memory one at a time."""

from __future__ import annotations

from contextlib import suppress
from itertools import accumulate

from moco_nb.ir import Array, Value
from moco_nb.verify.ends import Ends
from moco_nb.verify.jobs import RunFailed
from moco_nb.verify.models import Feed, Model, inner_values
from moco_nb.verify.pairing import Window, unrounded_name

WINDOW_ELEMENTS = 2**26


def windows(
    reference: Model, candidate: Model, ends: Ends, feed: Feed, is_foreign: bool
) -> list[Window]:
    ours, theirs = inner_values(reference.graph), inner_values(candidate.graph)
    if is_foreign:
        return _by_depth(
            _reach(reference, ours, feed), _reach(candidate, theirs, ends.forward(feed))
        )
    named = {value.name: value for value in ours}
    twins = {(named.get(name), v) for v in theirs for name in (v.name, unrounded_name(v))}
    twins.update(ends.output_pairs())
    paired = {own for own, _ in twins}
    found = []
    for part in _parts(_reach(reference, [value for value in ours if value in paired], feed)):
        others = {other for own, other in twins if own in part}
        found.append(Window(list(part), [value for value in theirs if value in others]))
    return found


def _reach(model: Model, values: list[Value], feed: Feed) -> dict[Value, int]:
    """For each value, how many elements it and those before it have on this feed."""
    sizes = {value: value.type.size or 0 for value in values}

    def count(value: Value, array: Array) -> None:
        sizes[value] = array.size

    if not all(value.is_static for value in values):
        with suppress(RunFailed):
            model.interpret(feed, count)
    return dict(zip(values, accumulate(sizes[value] for value in values)))


def _parts(reach: dict[Value, int]) -> list[dict[Value, int]]:
    parts: dict[int, dict[Value, int]] = {}
    for value, elements in reach.items():
        parts.setdefault(elements // WINDOW_ELEMENTS, {})[value] = elements
    return list(parts.values())


def _by_depth(ours: dict[Value, int], theirs: dict[Value, int]) -> list[Window]:
    """Names say nothing here, so each window takes what lies about as deep in the other model."""
    parts = _parts(ours)
    if len(parts) == 1:
        return [Window(list(ours), list(theirs))]
    scale = max(ours.values(), default=0) / max([*theirs.values(), 1])
    found = []
    for part in parts:
        low, high = min(part.values()) - WINDOW_ELEMENTS, max(part.values()) + WINDOW_ELEMENTS
        near = [value for value, elements in theirs.items() if low <= elements * scale <= high]
        found.append(Window(list(part), near))
    return found
