"""Finds where a gain on each channel can move from the constants that make it to later weights.

Only the graphs' structure is read, since this runs in every dynamic-range conversion.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from moco_nb.canonical import ops
from moco_nb.ir import Graph, Node, Value
from moco_nb.quantize.expectations import carried_axis, sole_axis
from moco_nb.quantize.norms import WHOLE_NORMS
from moco_nb.quantize.operators import Layer, has_weights, is_real


class Span(NamedTuple):
    """Where some channels lie in a tensor."""

    value: Value
    axis: int
    start: int = 0


class Site(NamedTuple):
    """A node whose constants set the size of each of its channels, and all that reads those."""

    source: Node
    axis: int
    layers: list[tuple[Node, Span]]
    """The layers that mix the channels, each with its input."""
    carriers: list[Span]
    """The tensors that the gains would change. Without any, other ops need the result as it is, and
    the layers need a Mul of their own."""
    absorbers: Sequence[tuple[Node, Span]] = ()
    """The Mul nodes on the way whose constants undo the gains, each with its input."""

    @property
    def width(self) -> int:
        """The number of channels."""
        return self.source.output.static_dim(self.axis)


def site_at(graph: Graph, source: Node) -> Site | None:
    """The node's site, if it is a layer, a norm or a gain, and layers read its channels."""
    if not is_real(source.output) or (axis := _own_axis(source)) is None:
        return None
    first = Span(source.output, axis)
    carriers, layers, absorbers, is_closed = [first], [], [], True
    for span in carriers:
        readers = graph.consumers.get(span.value, ())
        is_closed &= len(set(readers)) == graph.use_counts[span.value]
        for reader in readers:
            if _mixes(reader, span):
                layers.append((reader, span))
            elif reader.op is ops.Mul and _is_by_channel(reader, span):
                absorbers.append((reader, span))
            elif after := _carried(reader, span):
                carriers.append(after)
            else:
                is_closed &= reader.op is ops.ShapeOf
    # Where two paths from the source meet again, a channel would take its gain twice.
    if is_closed and len({span.value for span in carriers}) == len(carriers):
        return Site(source, axis, layers, carriers, absorbers) if layers else None
    direct = [(layer, span) for layer, span in layers if span is first]
    return Site(source, axis, direct, []) if direct and not has_weights(source) else None


def own_constants(source: Node) -> Iterator[Value]:
    """The constants of a source or a shift, each of which is proportional to its channels."""
    operands = source.inputs if source.op in (ops.Mul, ops.Add) else source.inputs[1:]
    return (value for value in operands if value and value.const)


def _own_axis(node: Node) -> int | None:
    if node.op in (ops.Conv, ops.Dense):
        return Layer(node).axis if has_weights(node) else None
    if node.op in WHOLE_NORMS:
        is_fixed = node.inputs[1] and all(value.const for value in node.inputs[1:] if value)
    else:
        is_fixed = node.op is ops.Mul and sum(bool(value.const) for value in node.inputs) == 1
    axes = {sole_axis(value, node.output.rank) for value in own_constants(node) if is_fixed}
    return axes.pop() if len(axes) == 1 else None


def _mixes(node: Node, span: Span) -> bool:
    if node.op not in (ops.Conv, ops.Dense) or not has_weights(node):
        return False
    return (layer := Layer(node)).groups == 1 and layer.axis == span.axis


def _is_by_channel(node: Node, span: Span) -> bool:
    """Whether the node's other operand is a constant with a number for each channel."""
    axes = [sole_axis(x, span.value.rank) for x in node.inputs if x.const]
    return axes == [span.axis] and node.output.type.shape == span.value.shape


def _carried(node: Node, span: Span) -> Span | None:
    """The channels in the node's result, if it commutes with gains once its shift has them too."""
    if not is_real(y := node.output):
        return None
    if node.op is ops.Concat and node.attrs["axis"] == span.axis:
        if not isinstance(y.shape[span.axis], int):
            return None
        earlier = node.inputs[: node.inputs.index(span.value)]
        return Span(y, span.axis, span.start + sum(x.static_dim(span.axis) for x in earlier))
    if node.op is ops.Add:
        return span._replace(value=y) if _is_by_channel(node, span) else None
    is_first = node.inputs[0] is span.value
    if node.op is ops.Mul or (is_first and node.op in (ops.Relu, ops.LeakyRelu, ops.PRelu)):
        return span._replace(value=y) if y.shape == span.value.shape else None
    axis = carried_axis(node, span.axis) if is_first else None
    return None if axis is None else Span(y, axis, span.start)
