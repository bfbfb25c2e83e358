"""Layered graph drawing (Sugiyama, Tagawa and Toda, 1981): puts boxes in rows, and finds each x.

Its steps are longest-path layering, crossing reduction by barycentres, and coordinate assignment
after Brandes and Köpf (2001). All the long edges that leave one box share one chain of dummy
vertices, called a lane, which keeps a tensor with many users from becoming a tangle.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from graphlib import TopologicalSorter
from itertools import chain, pairwise, permutations, product
from statistics import fmean
from typing import TypeAlias

_BOX_GAP = 22
_LANE_GAP = 14
_SWEEPS = 4


class Vertex:
    """The box with the index `source`, or a dummy vertex of the lane that leaves that box."""

    def __init__(self, source: int, left: float = 0, right: float = 0, is_lane: bool = False):
        self.source, self.is_lane = source, is_lane
        self.left, self.right = left, right
        """How far it reaches on either side of `x`."""
        self.above: list[Vertex] = []
        self.below: list[Vertex] = []
        self.place, self.x, self.y = 0, 0.0, 0
        """Its index in its row, and the middle of its top edge. The caller chooses `y`."""


Rows: TypeAlias = list[list[Vertex]]
_Segment: TypeAlias = tuple[Vertex, Vertex]
"""The two ends of an edge between neighbouring rows."""


def arrange(boxes: Sequence[Vertex], before: Sequence[Sequence[int]]) -> Rows:
    """Gives the rows from the top down, and sets each vertex's `x`.

    `before` lists the boxes that each box reads from, all of which precede it.
    """
    rows = _reduce_crossings(_assign_layers(boxes, before))
    if rows:
        _assign_coordinates(rows)
    return rows


def successors(before: Sequence[Sequence[int]]) -> list[list[int]]:
    """Turns the indexes that each box reads from into those that read from it."""
    after: list[list[int]] = [[] for _ in before]
    for index, sources in enumerate(before):
        for source in sources:
            after[source].append(index)
    return after


def _assign_layers(boxes: Sequence[Vertex], before: Sequence[Sequence[int]]) -> Rows:
    """Puts each box below all that it reads, and an input just above its first user."""
    ranks, after = list[int](), successors(before)
    for sources in before:
        ranks.append(max((ranks[source] + 1 for source in sources), default=0))
    for index, users in enumerate(after):
        if users and not before[index]:
            ranks[index] = min(ranks[user] for user in users) - 1
    rows: Rows = [[] for _ in range(max(ranks, default=-1) + 1)]
    for rank, box in zip(ranks, boxes):
        rows[rank].append(box)
    for index, users in enumerate(after):
        lane = [boxes[index]]
        for rank in range(ranks[index] + 1, max((ranks[user] for user in users), default=0)):
            lane.append(Vertex(index, is_lane=True))
            rows[rank].append(lane[-1])
        branches = [(lane[ranks[user] - ranks[index] - 1], boxes[user]) for user in users]
        for upper, lower in (*pairwise(lane), *branches):
            upper.below.append(lower)
            lower.above.append(upper)
    return rows


def _number(rows: Rows) -> Rows:
    for row in rows:
        for place, vertex in enumerate(row):
            vertex.place = place
    return rows


def _sweep(rows: Rows, downwards: bool) -> None:
    """Sorts each row by the barycentre of its neighbours in the row that was sorted before it."""

    def centre(vertex: Vertex) -> float:
        others = vertex.above if downwards else vertex.below
        return fmean([other.place for other in others]) if others else vertex.place

    for row in rows[1:] if downwards else rows[-2::-1]:
        if len(row) > 1:
            row.sort(key=centre)
            _number([row])


def _crossings(rows: Rows) -> Iterator[tuple[_Segment, _Segment]]:
    """Each pair of segments that cross, with their upper ends first."""
    for row in rows:
        passed: list[_Segment] = []  # They are sorted by their lower ends.
        for upper in row if len(row) > 1 else ():
            for lower in sorted(upper.below, key=lambda vertex: vertex.place):
                index = len(passed)
                while index and passed[index - 1][1].place > lower.place:
                    index -= 1
                    yield passed[index], (upper, lower)
                passed.insert(index, (upper, lower))


def _reduce_crossings(rows: Rows) -> Rows:
    """Keeps the best of several sweeps. Each ends downwards, after which no two lanes cross."""
    _number(rows)
    tries = []
    for _ in range(_SWEEPS):
        _sweep(rows, downwards=True)
        tries.append((sum(1 for _ in _crossings(rows)), [list(row) for row in rows]))
        if not tries[-1][0]:
            break
        _sweep(rows, downwards=False)
    return _number(min(tries, key=lambda found: found[0])[1])


def _conflicts(rows: Rows) -> set[_Segment]:
    """The segments that must not be made vertical, so that lanes and the main path can be.

    Each is given in both directions.
    """
    crossing = (pair for found in _crossings(rows) for pair in permutations(found))
    slanted = {one for one, other in crossing if all(end.is_lane for end in other)}
    for vertex in chain(*rows):
        for others in (vertex.above, vertex.below):
            unlike = [other for other in others if other.is_lane != vertex.is_lane]
            if len(others) - len(unlike) == 1 and (vertex.is_lane or len(unlike) == 1):
                slanted.update((vertex, other) for other in unlike)
    return slanted | {(other, one) for one, other in slanted}


def _aligned(rows: Rows, slanted: set[_Segment], down: bool, sign: int) -> dict[Vertex, Vertex]:
    """Vertical alignment: lines each vertex up with a median neighbour, to form columns.

    It gives the first vertex of each one's column. `sign` is 1 from the left and -1 from the right.
    """
    first: dict[Vertex, Vertex] = {}
    for row in rows if down else rows[::-1]:
        taken = -float("inf")
        for vertex in row[::sign]:
            first[vertex] = vertex
            others = vertex.above if down else vertex.below
            others = [other for other in others if (vertex, other) not in slanted]
            others.sort(key=lambda other: sign * other.place)
            for other in others[(len(others) - 1) // 2 : len(others) // 2 + 1]:
                if sign * other.place > taken:
                    first[vertex], taken = first[other], sign * other.place
                    break
    return first


def _compacted(rows: Rows, column: dict[Vertex, Vertex], sign: int) -> dict[Vertex, float]:
    """Horizontal compaction: moves the columns as close together as their widths allow."""
    behind: dict[Vertex, dict[Vertex, float]] = {first: {} for first in column.values()}
    ahead: dict[Vertex, dict[Vertex, float]] = {first: {} for first in behind}
    for row in rows:
        for left, right in pairwise(row):
            gap = _LANE_GAP if left.is_lane or right.is_lane else _BOX_GAP
            near, far = (column[left], column[right])[::sign]
            distance = max(left.right + gap + right.left, behind[far].get(near, 0))
            behind[far][near] = ahead[near][far] = distance
    order = list(TopologicalSorter(behind).static_order())
    x: dict[Vertex, float] = {}
    for first in order:
        x[first] = max((x[near] + gap for near, gap in behind[first].items()), default=0)
    for first in reversed(order):
        x[first] = min((x[far] - gap for far, gap in ahead[first].items()), default=x[first])
    return {vertex: sign * x[first] for vertex, first in column.items()}


def _assign_coordinates(rows: Rows) -> None:
    """Takes the median of four placements, each of them biased to one corner."""
    slanted = _conflicts(rows)
    corners = list(product((True, False), (1, -1)))
    tries = [_compacted(rows, _aligned(rows, slanted, *corner), corner[1]) for corner in corners]
    narrowest = min(tries, key=lambda x: max(x.values()) - min(x.values()))
    edges = [min if sign > 0 else max for _, sign in corners]
    shifts = [edge(narrowest.values()) - edge(x.values()) for edge, x in zip(edges, tries)]
    for vertex in narrowest:
        _, low, high, _ = sorted(x[vertex] + shift for x, shift in zip(tries, shifts))
        vertex.x = (low + high) / 2
