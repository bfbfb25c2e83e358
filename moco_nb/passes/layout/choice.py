"""Which ops work in any axis order, and the order that each connected group of them takes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from typing import TypeAlias

from moco_nb.canonical import Trait, ops, ops_with
from moco_nb.ir import AxisMap, Graph, Node, Value
from moco_nb.ir.graph import reachable
from moco_nb.passes.matching import LAYERS
from moco_nb.passes.movement import Perm, compose, inverse, moves_only_units

SPATIAL = ops_with(Trait.SPATIAL)
_SOFTMAXES = ops.Softmax, ops.LogSoftmax
_RESHAPE_COST = 0.3
"""The cost of a transpose that only moves axes of size 1, where any other costs about 1."""
_INNER_SOFTMAX_COST = 2.5
"""Runtimes take a softmax over the last axis, so any other axis costs two transposes."""
_ASSUMED_DYNAMIC_SIZE = 16
_SWEEPS = 3


def axis_map(node: Node) -> AxisMap | None:
    """How the node can be given another axis order, if it can."""
    values = *node.inputs, *node.outputs
    if not node.op.is_canonical or any(value and value.type.shape is None for value in values):
        return None
    if node.op is ops.Gather:
        return AxisMap() if node.inputs[1].rank <= 1 and not node.attrs["batch_dims"] else None
    return AxisMap() if node.op in _SOFTMAXES or node.op is ops.ShapeOf else node.op.axis_map


def data_inputs(node: Node) -> list[Value]:
    """The operands that are transposed when the node takes another axis order, if it can."""
    mapping = axis_map(node)
    return [value for value in node.inputs[: mapping.data] if value] if mapping else []


def _kept_axes(node: Node, rank: int) -> list[int]:
    """The data's axes that the outputs still have."""
    if node.op is ops.ShapeOf:
        return []
    dropped = node.attrs.get("axes") or [node.attrs.get("axis")] if node.output.rank < rank else []
    return [axis for axis in range(rank) if axis not in dropped]


def result_perm(node: Node, perm: Perm) -> Perm:
    """The order in which a permuted node gives its output's axes."""
    kept = _kept_axes(node, len(perm))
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


_View: TypeAlias = tuple[_Tensor, Perm]
"""A value, as a tensor in some axis order."""


class _Group:
    """Connected nodes that work in any axis order, and all take the same one."""

    def __init__(self, rank: int) -> None:
        self.perm: Perm = tuple(range(rank))
        self.reads: list[_View] = []
        self.makes: list[tuple[_Tensor, Node]] = []
        self.softmax_axes: list[int] = []

    def count(self, change: int) -> None:
        """Adds the group's reads to the orders that their tensors are wanted in, or takes them."""
        for tensor, order in self.reads:
            # An operand of lower rank broadcasts, so only the order of its own axes matters.
            missing = len(self.perm) - len(order)
            own = [axis - missing for axis in self.perm if axis >= missing]
            tensor.wanted_in[compose(order, own)] += change

    def take(self, perm: Perm) -> None:
        self.count(-1)
        self.perm = perm
        self.count(1)
        for tensor, node in self.makes:
            tensor.made_in = result_perm(node, perm)

    def improve(self) -> bool:
        """Takes the cheapest order among those of its neighbours. Says whether that is new."""
        tensors = list(dict.fromkeys(pair[0] for pair in (*self.reads, *self.makes)))
        start, rank = self.perm, len(self.perm)
        reads = [(tensor, order) for tensor, order in self.reads if len(order) == rank]
        candidates = [start, *(compose(inverse(order), tensor.made_in) for tensor, order in reads)]
        candidates += [p for made, _ in self.makes for p in made.wanted_in if len(p) == rank]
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
    """The group of each node: its connected component among the nodes of equal rank."""
    ranks = {node: max(v.rank for v in data) for node in graph.nodes if (data := data_inputs(node))}
    neighbours: dict[Node, list[Node]] = {node: [] for node, rank in ranks.items() if rank > 1}
    for node in neighbours:
        for producer in filter(None, map(graph.producers.get, data_inputs(node))):
            if ranks.get(producer) == ranks[node] == len(_kept_axes(producer, ranks[node])):
                neighbours[node].append(producer)
                neighbours[producer].append(node)
    groups: dict[Node, _Group] = {}
    for node in neighbours:
        if node not in groups:
            groups |= dict.fromkeys(reachable([node], neighbours.__getitem__), _Group(ranks[node]))
    return groups


def choose_orders(graph: Graph) -> dict[Value, Perm]:
    """For the first output of each node that should change, the permutation of its data."""
    groups = _groups(graph) if ops.Transpose in graph.ops else {}
    views: dict[Value, _View] = {}

    def views_of(values: Iterable[Value | None]) -> list[_View]:
        """Constants and vectors are left out, as they cost nothing to transpose."""
        tracked = [v for v in values if v and not v.const and len(v.type.shape or ()) > 1]
        for value in tracked:
            if value not in views:
                tensor = _Tensor(value, graph.producers.get(value))
                views[value] = tensor, tensor.made_in
        return [views[value] for value in tracked]

    fixed_reads = []
    for node in graph.nodes if groups else ():
        if node.op is ops.Transpose:
            for tensor, order in views_of(node.inputs):
                views[node.output] = tensor, compose(order, node.attrs["perm"])
        elif group := groups.get(node):
            data = data_inputs(node)
            fixed_reads += views_of(node.inputs[len(data) :])
            group.reads += views_of(data)
            group.makes += [(tensor, node) for tensor, _ in views_of(node.outputs)]
            group.softmax_axes += [node.attrs["axis"]] if node.op in _SOFTMAXES else []
        else:
            fixed_reads += views_of(node.inputs)
    for tensor, order in fixed_reads + views_of(graph.outputs):
        tensor.wanted_in[order] += 1

    distinct = list(dict.fromkeys(groups.values()))
    for group in distinct:
        group.count(1)
    for _ in range(_SWEEPS):
        if not sum(group.improve() for group in distinct):
            break
    return {n.output: g.perm for n, g in groups.items() if list(g.perm) != sorted(g.perm)}
