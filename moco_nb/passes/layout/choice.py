"""Chooses an axis order for each group of connected ops that work in any order."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

from moco_nb.canonical import ops
from moco_nb.ir import Graph, Node, Value
from moco_nb.passes.layout.axes import SOFTMAXES, axis_map, data_inputs, kept_axes
from moco_nb.passes.matching import LAYERS
from moco_nb.passes.movement import Perm, compose, inverse, moves_only_units

_RESHAPE_COST = 0.3
"""The cost of a transpose that only moves axes of size 1, where any other costs about 1."""
_INNER_SOFTMAX_COST = 2.5
"""Runtimes take a softmax over the last axis, so any other axis costs two transposes."""
_ASSUMED_DYNAMIC_SIZE = 16
_SWEEPS = 3


def output_perm(perm: Perm, kept: list[int]) -> Perm:
    """The order in which a permuted node gives its output's axes."""
    return perm if len(kept) == len(perm) else tuple(kept.index(a) for a in perm if a in kept)


class _Tensor:
    """Data that one node makes, with every transpose of it. Orders are relative to `value`."""

    def __init__(self, value: Value, producer: Node | None) -> None:
        self.value = value
        # Straight after a layer, a transpose would part it from its activation.
        self.price = 1.2 if producer and producer.op in LAYERS else 1.0
        self.made_in: Perm = tuple(range(value.rank))
        self.wanted_in: Counter[Perm] = Counter()

    def cost(self) -> float:
        """About the number of transposes; of equally many, smaller ones are cheaper."""
        shape = tuple(self.value.shape[axis] for axis in self.made_in)
        size = math.prod(dim if isinstance(dim, int) else _ASSUMED_DYNAMIC_SIZE for dim in shape)
        each, undo = self.price + math.log2(size + 1) / 100, inverse(self.made_in)
        return sum(
            each * (_RESHAPE_COST if moves_only_units(shape, compose(undo, order)) else 1)
            for order, count in self.wanted_in.items()
            if count and order != self.made_in
        )


class _View(NamedTuple):
    """A value, as a tensor in some axis order."""

    tensor: _Tensor
    order: Perm


class _Group:
    """Connected nodes that work in any axis order, and all take the same one."""

    def __init__(self, rank: int) -> None:
        self.perm: Perm = tuple(range(rank))
        self.nodes: list[Node] = []
        self.reads: list[_View] = []
        self.makes: list[tuple[_Tensor, list[int]]] = []
        self.softmax_axes: list[int] = []

    def _wanted(self, view: _View) -> Perm:
        """An operand of lower rank broadcasts, so only the order of its own axes matters."""
        missing = len(self.perm) - len(view.order)
        return compose(view.order, [axis - missing for axis in self.perm if axis >= missing])

    def count(self, change: int) -> None:
        """Adds the group's reads to the orders that their tensors are wanted in, or takes them."""
        for view in self.reads:
            view.tensor.wanted_in[self._wanted(view)] += change

    def take(self, perm: Perm) -> None:
        self.count(-1)
        self.perm = perm
        self.count(1)
        for tensor, kept in self.makes:
            tensor.made_in = output_perm(perm, kept)

    def improve(self) -> bool:
        """Takes the cheapest order among those of its neighbours. Says whether that is new."""
        tensors = list(dict.fromkeys(pair[0] for pair in (*self.reads, *self.makes)))
        start, rank = self.perm, len(self.perm)
        candidates = [start]
        for tensor, order in self.reads:
            if len(order) == rank:
                candidates.append(compose(inverse(order), tensor.made_in))
        for tensor, kept in self.makes:
            candidates += tensor.wanted_in if len(kept) == rank else ()
        if len(set(candidates)) == 1:
            return False

        def cost(perm: Perm) -> float:
            self.take(perm)
            inner_softmaxes = sum(perm[-1] != axis for axis in self.softmax_axes)
            transposes = sum(tensor.cost() for tensor in tensors)
            return round(_INNER_SOFTMAX_COST * inner_softmaxes + transposes, 6)

        self.take(min(dict.fromkeys(candidates), key=cost))
        return self.perm != start


def _groups(graph: Graph) -> dict[Node, _Group]:
    """The group of each node, found by union-find over producers and consumers of equal rank."""
    ranks = {node: max(v.rank for v in data) for node in graph.nodes if (data := _data(node))}
    leaders = {node: node for node, rank in ranks.items() if rank > 1}

    def leader(node: Node) -> Node:
        while leaders[node] is not node:
            leaders[node] = leaders[leaders[node]]
            node = leaders[node]
        return node

    for node in leaders:
        for value in _data(node):
            producer = graph.producers.get(value)
            rank = ranks[producer] if producer in leaders else 0
            if producer and rank == ranks[node] == len(kept_axes(producer, rank)):
                leaders[leader(node)] = leader(producer)
    groups = {node: _Group(ranks[node]) for node in leaders if leader(node) is node}
    return {node: groups[leader(node)] for node in leaders}


def _data(node: Node) -> list[Value]:
    mapping = node.op.is_canonical and axis_map(node)
    return data_inputs(node, mapping) if mapping else []


def choose_orders(graph: Graph) -> dict[Value, Perm]:
    """For the first output of each node that should change, the permutation of its data."""
    if ops.Transpose not in graph.ops:
        return {}
    groups = _groups(graph)
    views: dict[Value, _View] = {}

    def view(value: Value) -> _View:
        if value not in views:
            tensor = _Tensor(value, graph.producers.get(value))
            views[value] = _View(tensor, tensor.made_in)
        return views[value]

    def is_tracked(value: Value | None) -> bool:
        return bool(value and not value.const and len(value.type.shape or ()) > 1)

    def want_as_is(value: Value | None) -> None:
        if value and is_tracked(value):
            view(value).tensor.wanted_in[view(value).order] += 1

    for node in graph.nodes:
        if node.op is ops.Transpose and is_tracked(node.inputs[0]):
            tensor, order = view(node.inputs[0])
            views[node.output] = _View(tensor, compose(order, node.attrs["perm"]))
            continue
        group = groups.get(node)
        data = _data(node) if group else []
        for value in node.inputs[len(data) :]:
            want_as_is(value)
        if group:
            group.nodes.append(node)
            group.reads += map(view, filter(is_tracked, data))
            kept = kept_axes(node, len(group.perm))
            group.makes += [(view(v).tensor, kept) for v in node.outputs if is_tracked(v)]
            group.softmax_axes += [node.attrs["axis"]] if node.op in SOFTMAXES else []
    for value in graph.outputs:
        want_as_is(value)

    distinct = list(dict.fromkeys(groups.values()))
    for group in distinct:
        group.count(1)
    for _ in range(_SWEEPS):
        if not sum(group.improve() for group in distinct):
            break
    moved = (group for group in distinct if group.perm != tuple(sorted(group.perm)))
    return {node.output: group.perm for group in moved for node in group.nodes}
