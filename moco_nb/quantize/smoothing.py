"""Gives SmoothQuant's factors (Xiao et al. 2023) a node to carry them, where no norm can.

Equalization chooses the factors, and the layers' weights divide them out. A norm whose result also
joins the residual stream cannot carry them, nor can a GELU, so a product with ones is put before
the layers. It is taken out again if it stays idle.
"""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import Builder, ops
from moco_nb.ir import Graph, Node, Value
from moco_nb.options import Options
from moco_nb.quantize.channels import PINNED, SMOOTHING, is_idle_carrier, trace_channels
from moco_nb.quantize.operators import Layer, has_weights
from moco_nb.quantize.streams import float_stream
from moco_nb.rewrite import GraphPass
from moco_nb.targets.patterns import is_kept_float


def prepare_smoothing(options: Options) -> GraphPass:
    """The pass that puts a product between the float stream and the layers that read a tensor."""
    description = "Gives the factors of SmoothQuant a node to carry them."
    return GraphPass("prepare_smoothing", description, lambda g, _: _with_carriers(g, options))


def _with_carriers(graph: Graph, options: Options) -> Graph:
    is_wanted = options.quantize == "int8" and "equalize_channels" not in options.skip_passes
    if not is_wanted or not (stream := float_stream(graph, options)):
        return graph
    b, channels, carried = Builder(), trace_channels(graph), dict[tuple[Value, int], Value]()
    # Channels that are tied to a layer's could take only the gains that suit that layer too.
    results = (channels.get(node.output) for node in graph.nodes if has_weights(node))
    bound = {PINNED}.union(*(own.labels.tolist() for own in results if own))
    for node in graph.nodes:
        is_layer = node.op in (ops.Conv, ops.Dense) and has_weights(node)
        maker = graph.producers.get(node.inputs[0]) if is_layer else None
        if maker and maker in stream and not is_kept_float(node, options):
            layer = Layer(node)
            own, key = channels.get(layer.data), (layer.data, layer.axis)
            if not own or own.axis != layer.axis or not bound.isdisjoint(own.labels.tolist()):
                carried[key] = carried.get(key) or _carrier(b, maker, layer)
                node = node.with_inputs({layer.data: carried[key]})
        b.nodes.append(node)
    return graph.replace(nodes=b.nodes) if carried else graph


def _carrier(b: Builder, maker: Node, layer: Layer) -> Value:
    b.name, b.origin = layer.node.name + SMOOTHING, maker.origin
    shape = layer.groups * layer.inputs, *[1] * (layer.data.rank - layer.axis - 1)
    smoothed = b.mul(layer.data, b.const(np.ones(shape, np.float32)))
    smoothed.name = f"{layer.node.name}/smoothed"
    return smoothed


def without_idle_carriers(graph: Graph) -> Graph:
    """The graph without the products that equalization had no use for."""
    idle = {node.output: node.inputs[0] for node in graph.nodes if is_idle_carrier(node)}
    if not idle:
        return graph
    return graph.replace(nodes=[node.with_inputs(idle) for node in graph.nodes]).pruned()
