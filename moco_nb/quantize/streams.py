"""Keeps norms, attention and residual streams in float, where a runtime mixes precisions cheaply.

A few tokens and channels of a transformer's residual stream are tens to thousands of times the size
of the rest (Bondarenko et al. 2021), so one 8-bit scale erases the others. These ops do little of
the arithmetic, which is in the layers between them.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from moco_nb.canonical import ops
from moco_nb.ir import Graph, Node, Value
from moco_nb.ir.graph import reachable
from moco_nb.options import Options
from moco_nb.quantize.norms import find_attention, find_norms, makers, readers
from moco_nb.quantize.operators import CLAMPS, MOVES, WEIGHTED, is_matrix, is_real, is_table_lookup
from moco_nb.quantize.plan import Decisions, Plan
from moco_nb.targets import profile_for
from moco_nb.targets.patterns import is_named

_APART = "control", "recurrent", "quantization"
"""The families of ops that have a precision of their own."""


def keep_streams_float(plan: Plan, decisions: Decisions) -> Plan:
    """Only notes the nodes. `calibrate` places them, with the others that stay in float."""
    found = [n for g in plan.signatures.graphs.values() for n in float_stream(g, plan.options)]
    return plan._replace(stream={node.output for node in found if node.output not in plan.wide})


def float_stream(graph: Graph, options: Options) -> Collection[Node]:
    """The norms and the attention. In int8, also all that joins them to each other and to layers.

    int16 has the steps for a residual stream. A model that was trained with FakeQuant has learned
    to live with its ranges.
    """
    is_asked = options.calibration is not None and ops.FakeQuant not in graph.ops
    is_asked &= options.quantize in ("int8", "int16x8")
    is_asked &= keep_streams_float.__name__ not in options.skip_passes
    if not is_asked or not profile_for(options).integer.faster_than_float:
        return ()

    def is_free(node: Node) -> bool:
        return is_real(node.output) and not is_named(node, options.keep_int16)

    def joins(node: Node) -> bool:
        return is_free(node) and _is_between_layers(node)

    fragile = [node for norm in find_norms(graph) for node in norm.nodes] + find_attention(graph)
    fragile = list(filter(is_free, fragile))
    if not fragile or options.scheme.activations != "int8":
        return set(fragile)

    def spread(nodes: Iterable[Node]) -> set[Node]:
        return {*reachable(nodes, lambda n: filter(joins, makers(graph, n) + readers(graph, n)))}

    stream = spread(fragile)
    stream |= spread(filter(joins, _shortcuts(graph, stream)))
    return stream | set(filter(joins, _before_last_layers(graph, stream)))


def borders(graph: Graph, layer: Node, stream: Collection[Value]) -> bool:
    """Whether the layer reads from the stream, or writes to it."""
    return any(node.output in stream for node in makers(graph, layer) + readers(graph, layer))


def _is_between_layers(node: Node) -> bool:
    """A clamp is a part of its layer's kernel, and a classifier's softmax stays integer."""
    is_product = node.op is ops.MatMul and any(map(is_matrix, node.inputs))
    has_weights = node.op in WEIGHTED or is_product or is_table_lookup(node)
    is_last = node.op in CLAMPS or node.op in (ops.Softmax, ops.LogSoftmax)
    return node.op.is_canonical and node.op.family not in _APART and not (has_weights or is_last)


def _writers(graph: Graph, stream: set[Node]) -> set[Node]:
    return {maker for node in stream for maker in makers(graph, node) if maker.op in WEIGHTED}


def _shortcuts(graph: Graph, stream: set[Node]) -> list[Node]:
    """The residual sums that bypass a norm, or a layer before one as in ConvNeXt.

    No later norm need read such a sum, and its shortcut may come from a layer or an input.
    """
    bypassed = (node.inputs[0] for node in stream | _writers(graph, stream))
    beside = (node for x in bypassed for node in graph.consumers.get(x, ()))
    return [node for node in beside if node.op is ops.Add and not any(x.const for x in node.inputs)]


def _before_last_layers(graph: Graph, stream: set[Node]) -> set[Node]:
    """The activation functions and gates from one layer to another that writes to the stream.

    Massive activations start there.
    """
    layers = [node for node in graph.nodes if node.op in WEIGHTED or is_table_lookup(node)]
    ends = _writers(graph, stream)
    for node in reversed(graph.nodes):
        if _is_between_layers(node) and (own := readers(graph, node)) and ends.issuperset(own):
            ends.add(node)
    inner = ends.difference(layers).intersection(reachable(layers, lambda n: readers(graph, n)))
    computing = (node for node in inner if node.op not in MOVES)
    return {*reachable(computing, lambda node: inner.intersection(readers(graph, node)))}
