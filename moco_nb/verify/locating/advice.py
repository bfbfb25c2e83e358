"""Finds the layers that are worth keeping in float, by quantising again without them."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable
from functools import cache

from moco_nb.canonical import Trait
from moco_nb.canonical.cost import multiply_adds
from moco_nb.errors import MocoError
from moco_nb.ir import Graph, Node, Value
from moco_nb.ir.graph import reachable
from moco_nb.quantize import quantize
from moco_nb.quantize.operators import fused_activation
from moco_nb.result import Result
from moco_nb.rewrite import History
from moco_nb.targets import profile_for
from moco_nb.verify.report import NodeRow

Layer = tuple[Node, ...]
"""A node, with the activation that its kernel applies."""

_SUSPECTS = 3
_MOST_TRIES, _MOST_WORK = 32, 2e10
_WORK_PER_WEIGHT = 1000
"""Rounding one weight takes about as long as so many multiply-adds."""
_WORTHWHILE_DB, _ALIKE_DB = 3, 1


def keep_float_advice(result: Result, rows: Iterable[NodeRow]) -> list[str]:
    """A note with the names for `keep_float=` that gain most near the noisiest rows.

    There is none if nothing gains much, or if the model is too large to quantise many times.
    """
    if not (samples := result.graph.calibration.samples):
        return []
    graph = next(record.before for record in result.history.records if record.stage == "quantized")
    weights = sum(value.type.size or 0 for value in graph.constants)
    work = len(samples) * sum(map(multiply_adds, graph.nodes)) + _WORK_PER_WEIGHT * weights
    tries = min(_MOST_TRIES, _MOST_WORK // max(work, 1))
    if tries <= 2 * _SUSPECTS:
        return []
    feeds = [dict(zip(graph.input_names, feed)) for feed in samples]
    options = result.options._replace(calibration=feeds, min_snr=None)
    outputs = {value.name for value in graph.outputs}

    @cache
    def snr(in_float: tuple[Layer, ...]) -> float:
        history = History(graph, options.skip_passes)
        kept = options._replace(keep_float=(*options.keep_float, *_names(in_float)))
        try:
            with warnings.catch_warnings(action="ignore"):
                quantize({result.signature: history}, kept)
        except MocoError:
            return float("-inf")
        damage = history.graph.calibration.damage or ()
        return float(min((row.snr for row in damage if row.tensor in outputs), default=0))

    measured = [row for row in rows if row.own_snr < float("inf")]
    noisiest = sorted(measured, key=lambda row: row.own_snr)[: _SUSPECTS - 1]
    # Badly rounded weights show only in `own_error`.
    noisiest += sorted(measured, key=lambda row: row.own_error)[-1:]
    makers = {value.name: node for value, node in graph.producers.items()}
    makers |= {node.name: node for node in graph.nodes}
    suspects = [makers[row.node] for row in noisiest if row.node in makers]
    kernels = profile_for(options).integer
    fused = {node: fused_activation(graph, node, kernels) for node in graph.nodes}
    activations = set(fused.values())
    layers = [(n, last) if last else (n,) for n, last in fused.items() if n not in activations]

    def holding(nodes: Collection[Node]) -> tuple[Layer, ...]:
        return tuple(layer for layer in layers if any(node in nodes for node in layer))

    best = max((holding(_between_weights(graph, node)) for node in suspects), key=snr, default=())
    single = max(((layer,) for layer in holding(suspects)), key=snr, default=())
    best = single if snr(single) >= snr(best) - _ALIKE_DB else best
    if not snr(best) - snr(()) >= _WORTHWHILE_DB:
        return []
    goal = max(snr(best) - _ALIKE_DB, snr(()) + _WORTHWHILE_DB)
    for layer in best:
        fewer = tuple(other for other in best if other != layer)
        if snr.cache_info().currsize < tries and snr(fewer) >= goal:
            best = fewer
    gain = snr(best) - snr(())
    return [f"keep_float={list(_names(best))} gains {gain:.0f} dB on the calibration samples."]


def _names(layers: Iterable[Layer]) -> tuple[str, ...]:
    nodes = (node for layer in layers for node in layer if node.sources)
    return tuple(dict.fromkeys(n.name if n.name in n.sources else n.sources[-1] for n in nodes))


def _between_weights(graph: Graph, start: Node) -> set[Node]:
    """The nodes that make, carry or read the channels of a node's output.

    A channel that is too large for its tensor's scale stays so until the next weights mix it.
    """

    def touching(value: Value) -> Iterable[Node]:
        return filter(None, [graph.producers.get(value), *graph.consumers.get(value, ())])

    def linked(value: Value) -> list[Value]:
        carriers = [node for node in touching(value) if Trait.WEIGHTED not in node.op.traits]
        values = (other for node in carriers for other in (*node.inputs, *node.outputs))
        return [other for other in values if other and not other.const and "float" in other.dtype]

    return {node for value in reachable(start.outputs, linked) for node in touching(value)}
