"""Finds the norms and the attention of a graph, whether they are single ops or spelt in parts."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from moco_nb.canonical import Trait, ops
from moco_nb.ir import Graph, Node
from moco_nb.ir.graph import reachable
from moco_nb.quantize.operators import MOVES, WEIGHTED, is_real, sole_reader

WHOLE_NORMS = ops.LayerNorm, ops.RMSNorm
SUMS = ops.ReduceMean, ops.ReduceSum
_ROOTS = ops.Sqrt, ops.Rsqrt, ops.Pow, ops.Curve


class Norm(NamedTuple):
    """One normalisation by a standard deviation or a root mean square."""

    nodes: list[Node]
    """All its parts."""
    affine: list[Node]
    """Those that apply its constant gain and shift, in that order."""


def find_norms(graph: Graph) -> list[Norm]:
    """A sum of squares counts only before a layer: at the end it scales an embedding's length."""
    norms = [Norm([node], [node]) for node in graph.nodes if node.op in WHOLE_NORMS]
    for total in (node for node in graph.nodes if node.op in SUMS):
        square = graph.producers.get(total.inputs[0])
        if not square or not is_square(square):
            continue
        factor = _onwards(graph, total, lambda node: not applies_factor(node))
        applying = [node for node in factor if applies_factor(node)]
        if not applying or not any(node.op in _ROOTS for node in factor):
            continue
        if total.op is ops.ReduceMean or _reaches_layer(graph, applying):
            affine = [part for node in applying for part in _gain_and_shift(graph, node)]
            norms.append(Norm([*_centring(graph, square), square, *factor, *affine], affine))
    return norms


def find_attention(graph: Graph) -> list[Node]:
    """Each softmax that weights a product's rows, with the arithmetic that masks its scores."""
    found: list[Node] = []
    for softmax in (node for node in graph.nodes if node.op is ops.Softmax):
        weights = _onwards(graph, softmax, lambda node: True)
        if any(_mixes(reader) for node in weights for reader in readers(graph, node)):
            found += reachable([softmax], lambda node: filter(_is_pointwise, makers(graph, node)))
    return found


def is_square(node: Node) -> bool:
    """Whether the node squares a tensor, or a difference."""
    if node.op is ops.Pow:
        return bool(node.inputs[1].const and (node.inputs[1].array == 2).all())
    is_product = node.op is ops.Mul and node.inputs[0] is node.inputs[1]
    return is_product or node.op in (ops.Square, ops.SquaredDifference)


def applies_factor(node: Node) -> bool:
    """Whether the node multiplies or divides one computed tensor by another."""
    return node.op in (ops.Mul, ops.Div) and not any(x.const for x in node.inputs)


def centres(graph: Graph, node: Node) -> bool:
    """Whether the node subtracts a mean."""
    mean = graph.producers.get(node.inputs[-1])
    return node.op is ops.Sub and bool(mean and mean.op is ops.ReduceMean)


def readers(graph: Graph, node: Node) -> list[Node]:
    """The nodes that make real numbers of the node's results."""
    each = (reader for value in node.outputs for reader in graph.consumers.get(value, ()))
    return [reader for reader in each if is_real(reader.output)]


def makers(graph: Graph, node: Node) -> list[Node]:
    """The nodes that make the node's real operands."""
    return list(filter(None, map(graph.producers.get, filter(is_real, node.inputs))))


def _is_pointwise(node: Node) -> bool:
    return Trait.ELEMENTWISE in node.op.traits


def _mixes(node: Node) -> bool:
    return node.op is ops.MatMul and not any(x.const for x in node.inputs)


def _onwards(graph: Graph, first: Node, goes_on: Callable[[Node], bool]) -> list[Node]:
    """The node, and the pointwise ops and moves that follow from it."""

    def later(node: Node) -> Iterable[Node]:
        each = readers(graph, node) if goes_on(node) else ()
        return (reader for reader in each if _is_pointwise(reader) or reader.op in MOVES)

    return list(reachable([first], later))


def _reaches_layer(graph: Graph, nodes: list[Node]) -> bool:
    return any(node.op in WEIGHTED for node in reachable(nodes, lambda n: readers(graph, n)))


def _centring(graph: Graph, square: Node) -> list[Node]:
    """The nodes that take the mean out of what is squared."""
    differences = [node for node in makers(graph, square) if centres(graph, node)]
    means = (maker for node in (square, *differences) for maker in makers(graph, node))
    return [*differences, *(node for node in means if node.op is ops.ReduceMean)]


def _gain_and_shift(graph: Graph, node: Node) -> list[Node]:
    """The product with a constant after a node, and then the sum with one."""
    found = []
    for op in ops.Mul, ops.Add:
        reader = sole_reader(graph, node.output)
        while reader and Trait.RESHAPE in reader.op.traits:  # A group norm joins its groups first.
            reader = sole_reader(graph, reader.output)
        if not reader or reader.op is not op or not any(x.const for x in reader.inputs):
            break
        found.append(node := reader)
    return found
