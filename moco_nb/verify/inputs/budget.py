"""Shape inference at chosen input sizes: whether a graph takes them, and what a run would cost."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from moco_nb.canonical import Builder, ops
from moco_nb.canonical.cost import multiply_adds
from moco_nb.errors import InvalidModel, MocoError, UnknownType
from moco_nb.ir import Dim, Graph, Node, TensorType, Value
from moco_nb.ir.emitter import flattened

Shapes = tuple[tuple[int, ...], ...]
"""A shape for each input of a graph."""

_WORK_PER_ELEMENT = 100
_WORK_PER_STEP = 10**6
"""Writing an element, and one op's turn in a loop, take about as long as so many multiply-adds."""
_UNKNOWN_GROWTH = 64
"""A size that depends on the data is guessed to be this many times the largest input size."""


class Budget(NamedTuple):
    """What one run may cost."""

    work: float = math.inf
    """In multiply-adds."""
    elements: float = math.inf
    """In the largest tensor with a dynamic shape."""
    io_elements: float = math.inf
    """The elements of all dynamic inputs and outputs, which are kept until the report is made."""


def inputs_shaped(graph: Graph, shapes: Iterable[tuple[Dim, ...]]) -> list[Value]:
    """New inputs for the graph, with these shapes."""
    return [
        Value(TensorType.of(value.dtype, shape, value.type.quantization), value.name)
        for value, shape in zip(graph.inputs, shapes)
    ]


def inferred_at(graph: Graph, shapes: Shapes, budget: Budget) -> Graph | None:
    """The graph's inputs and nodes at these sizes, or None if they do not fit or cost too much.

    Sizes do not fit if inference finds a contradiction, or a tensor shrinks to be empty.
    """
    inputs, nodes = inputs_shaped(graph, shapes), []
    dynamic = [math.prod(s) for s, old in zip(shapes, graph.inputs) if not old.is_static]
    outputs, io_elements = set(graph.outputs), sum(dynamic)
    if max(dynamic, default=0) > budget.elements or io_elements > budget.io_elements:
        return None
    pairs = (pair for s, old in zip(shapes, graph.inputs) for pair in zip(s, old.type.shape or s))
    longest = max((size for size, dim in pairs if size != dim), default=1)
    may_be_empty, work = 0 in dynamic, 0
    try:
        replayed = Builder().replay_nodes(graph, dict(zip(graph.inputs, inputs)))
        for old, node in zip(graph.nodes, replayed):
            nodes.append(node)
            if isinstance(node.blocker, InvalidModel):
                return None
            sizes = [(a.type.size, b.type.size) for a, b in zip(old.outputs, node.outputs)]
            if not may_be_empty and any(after == 0 != before for before, after in sizes):
                return None
            if all(value and value.is_static for value in (*old.inputs, *old.outputs)):
                continue  # It costs the same at every size.
            io_elements += 0 if outputs.isdisjoint(old.outputs) else _largest_output(node, longest)
            if io_elements > budget.io_elements:
                return None
            for part in flattened([node]):
                work += _work(part, longest)
                if work > budget.work or _largest_output(part, longest) > budget.elements:
                    return None
    except MocoError:
        return None
    return Graph(inputs, nodes, ())


def _largest_output(node: Node, longest: int) -> int:
    guess = _UNKNOWN_GROWTH * longest
    shapes = ((guess,) if v.type.shape is None else v.shape for v in node.outputs)
    sizes = (math.prod(dim if isinstance(dim, int) else guess for dim in s) for s in shapes)
    return max(sizes, default=0)


def _work(node: Node, longest: int) -> int:
    """A rough estimate, in which a loop runs once for each step along the longest dynamic axis."""
    inner = [part for region in node.regions for part in flattened(region.nodes)]
    work = sum(_work(part, longest) for part in inner)
    if node.op is ops.While:
        work = (work + _WORK_PER_STEP * len(inner)) * longest
    elif node.op.family == "recurrent":
        work = _WORK_PER_STEP * longest
    with suppress(UnknownType):
        is_known = all(value.is_static for value in node.outputs)
        work += multiply_adds(node) * (1 if is_known else _UNKNOWN_GROWTH * longest)
    return work + _WORK_PER_ELEMENT * _largest_output(node, longest) * (not node.op.is_view)
