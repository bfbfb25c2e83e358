"""Decides which nodes are to run on integers, and why each of the others stays in float."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from moco_nb.canonical import Trait, ops, ops_with
from moco_nb.ir import Graph, Node, Value
from moco_nb.ir.dtypes import INTEGERS
from moco_nb.options import Options
from moco_nb.quantize.operators import (
    MOVES,
    WEIGHTED,
    IntegerTarget,
    data_inputs,
    has_weights,
    is_real,
    is_table_lookup,
)
from moco_nb.quantize.prepare import is_kept_float
from moco_nb.quantize.signatures import Signatures
from moco_nb.quantize.weight_only import MATRIX_READERS
from moco_nb.targets.integer_notes import NO_KERNEL

_ROUNDING = ops_with(Trait.ROUNDING) | ops_with(Trait.WHOLE_DIVISION)
_RECURRENT = ops.LSTM, ops.GRU


class Placement(NamedTuple):
    """Where each node computes."""

    float_reasons: Mapping[Value, str]
    """For the first output of each float node, what completes "It runs in float, as ..."."""

    def is_integer(self, node: Node | None) -> bool:
        """Whether the node is to be quantised."""
        return node is not None and node.output not in self.float_reasons

    def integer_nodes(self, graph: Graph) -> Iterator[Node]:
        """The nodes to quantise, in their order."""
        return filter(self.is_integer, graph.nodes)

    def layers_by_weights(self, graph: Graph) -> dict[Value, list[Node]]:
        """The layers to quantise, by the weights that they read."""
        layers: dict[Value, list[Node]] = {}
        for node in self.integer_nodes(graph):
            if node.op in WEIGHTED:
                layers.setdefault(node.inputs[1], []).append(node)
        return layers

    def with_float(self, nodes: Iterable[Node], reason: str) -> Placement:
        """A placement in which these nodes stay in float too. Earlier reasons hold."""
        return Placement({node.output: reason for node in nodes} | dict(self.float_reasons))


def place_nodes(signatures: Signatures, target: IntegerTarget, options: Options) -> Placement:
    """Places every node, before anything is known of the samples."""
    graph, uncalibrated = signatures.joined, uncalibrated_nodes(signatures, options)
    kept = [node for node in graph.walk() if is_kept_float(node, options)]
    kept_weights = {value for node in kept for value in node.inputs if value and value.const}
    float_outputs = set(graph.outputs) - signatures.integer_io
    concats = (node for node in last_nodes(graph, float_outputs) if node.op is ops.Concat)
    recurrent = (node for node in graph.nodes if node.regions or node.op in _RECURRENT)
    groups = {
        "keep_float= asks for that": kept,
        "keep_float= names another user of the same weights": (
            node for node in graph.nodes if weights_of(node) in kept_weights
        ),
        "custom operators are left as they are": (n for n in graph.nodes if not n.op.is_canonical),
        "loops, branches and recurrent layers are not calibrated": recurrent,
        "the samples cannot be run past a custom operator": uncalibrated,
        "sizes and coordinates must be exact": _exact_nodes(graph),
        NO_KERNEL: (node for node in graph.nodes if not _can_be_integer(node, target)),
        "rounding gains nothing before a float operator": _only_read_in_float(graph, target),
        "the parts of an output keep their own scales": concats,
    }
    placement = Placement({})
    for reason, nodes in groups.items():
        placement = placement.with_float(nodes, reason)
    stored = {node.inputs[1] for node in graph.nodes if has_weights(node)}
    for node in (node for node in uncalibrated if node.op in MATRIX_READERS):
        stored.update(
            value for value in filter(is_real, node.inputs) if value.const and value.rank > 1
        )
    tied = (node for node in graph.nodes if not stored.isdisjoint(data_inputs(node)))
    return placement.with_float(tied, "tied weights are stored once, in the form for a layer")


def weights_of(node: Node) -> Value | None:
    """The weights of a layer, or the table of a lookup."""
    if node.op in WEIGHTED or is_table_lookup(node):
        weights: Value = node.inputs[node.op in WEIGHTED]
        return weights
    return None


def uncalibrated_nodes(signatures: Signatures, options: Options) -> list[Node]:
    """The nodes whose tensors calibration does not see, those inside loops and branches too."""
    unreachable = signatures.unreachable if options.calibration is not None else ()
    graph = signatures.joined
    inner = [part for node in graph.nodes for region in node.regions for part in region.walk()]
    return [n for n in graph.nodes if n.op in _RECURRENT or n.output in unreachable] + inner


def last_nodes(graph: Graph, outputs: Iterable[Value]) -> Iterator[Node]:
    """The nodes whose results reach these outputs with nothing but data movement on the way."""
    wanted = set(outputs)
    for node in reversed(graph.nodes):
        if not wanted.isdisjoint(node.outputs):
            yield node
            if node.op in MOVES or node.op is ops.Concat:
                wanted.update(data_inputs(node))


def _can_be_integer(node: Node, target: IntegerTarget) -> bool:
    return target.has_kernel(node) and all(map(is_real, (*node.outputs, *data_inputs(node))))


def _only_read_in_float(graph: Graph, target: IntegerTarget) -> set[Node]:
    """The light arithmetic that only ops without an integer kernel read, as in log(1 + exp(x))."""
    floating: set[Node] = set()
    for node in reversed(graph.nodes):
        readers = graph.consumers.get(node.output, ())
        is_light = target.is_light(node.op) and graph.use_counts[node.output] == len(readers)
        is_float = not target.has_kernel(node) or (is_light and floating.issuperset(readers))
        if is_float and all(map(is_real, node.outputs)):
            floating.add(node)
    return floating


def _exact_nodes(graph: Graph) -> set[Node]:
    """The arithmetic on sizes and coordinates, where a small error would become a whole step."""
    exact: set[Node] = set()
    sizes: set[Value] = set()
    for node in graph.nodes:
        if node.op is ops.ShapeOf or all(v.const or v in sizes for v in node.inputs if v):
            exact.add(node)
            sizes.update(node.outputs)
    rounding = {node for node in graph.nodes if _makes_whole(node)} - exact
    source_ops = {node.name for node in rounding if node.op is not ops.Cast}
    before_rounding: set[Value] = set()
    for node in reversed(graph.nodes):
        if node.op.family in ("convolution", "linear"):
            continue
        if node in rounding or not before_rounding.isdisjoint(node.outputs):
            exact.add(node)
            before_rounding.update(filter(is_real, node.inputs))
        elif node.name in source_ops:
            exact.add(node)
    return exact


def _makes_whole(node: Node) -> bool:
    rounds = node.op in _ROUNDING or (node.op is ops.Cast and node.output.dtype in INTEGERS)
    return rounds and is_real(node.inputs[0])
