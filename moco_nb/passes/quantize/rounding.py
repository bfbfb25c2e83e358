"""Rounds weights so that their errors cancel on real inputs, and corrects biases for the rest."""

from __future__ import annotations

import numpy as np

from moco_nb.ir import Array, Graph, Node
from moco_nb.passes.quantize.grids import WEIGHT_LIMIT, nearest, weight_scales
from moco_nb.passes.quantize.layers import Layer
from moco_nb.passes.quantize.plan import Plan, RoundedWeights
from moco_nb.passes.quantize.statistics import Moments
from moco_nb.rewrite import Log

_DAMPING = 0.01
_COLUMNS_AT_ONCE = 32


def rounded_weights(plan: Plan, node: Node) -> RoundedWeights:
    """As an earlier pass rounded them, or else to nearest."""
    if node.output not in plan.weights:
        matrices = Layer(node).matrices()
        scales = _scales(matrices)
        plan.weights[node.output] = RoundedWeights(nearest(matrices, scales), scales)
    return plan.weights[node.output]


def _scales(matrices: Array) -> Array:
    return weight_scales(matrices.reshape(-1, matrices.shape[2])).reshape(len(matrices), -1, 1)


def compensate_rounding(plan: Plan, graph: Graph, log: Log) -> Graph:
    for node in plan.nodes(graph):
        if moments := plan.moments.get(node.output):
            matrices = Layer(node).matrices()
            scales = _scales(matrices)
            blocks = _round_in_turn(moments.in_blocks((matrices / scales).mT), moments)
            plan.weights[node.output] = RoundedWeights(moments.from_blocks(blocks).mT, scales)
    return graph


def _round_in_turn(wanted: Array, moments: Moments) -> Array:
    """Rounds [blocks, inputs, outputs] an input at a time, the liveliest first.

    With the covariance written as U D U', the output's error is a sum of squares, each of one
    input's error plus a mix of the earlier ones'. Each rounding makes its own square least.
    """
    covariance = moments.covariance.astype(np.float64)
    width = covariance.shape[1]
    block, diagonal = np.arange(len(wanted))[:, None], np.arange(width)
    variance = np.maximum(covariance[:, diagonal, diagonal], 0)
    # Few samples show correlations that are not there, so those are trusted less.
    floor = _DAMPING * variance.mean(axis=1, keepdims=True) + 1e-30
    covariance[:, diagonal, diagonal] = variance * (1 + width / moments.count) + floor
    order = np.argsort(variance, axis=1, kind="stable")
    lower = np.linalg.cholesky(covariance[block[..., None], order[..., None], order[:, None]])
    mixes = (lower / lower[:, None, diagonal, diagonal])[:, ::-1, ::-1].mT.astype(np.float32, "C")
    order = order[:, ::-1]
    wanted = wanted[block, order]
    errors, rounded = np.zeros_like(wanted), np.empty(wanted.shape, np.int8)
    for start in range(0, width, _COLUMNS_AT_ONCE):
        part = slice(start, start + _COLUMNS_AT_ONCE)
        aims = wanted[:, part] + mixes[:, part, :start] @ errors[:, :start]
        for index in range(start, start + aims.shape[1]):
            recent = mixes[:, index, None, start:index] @ errors[:, start:index]
            chosen = np.rint(aims[:, index - start] + recent[:, 0])
            chosen = np.minimum(np.maximum(chosen, -WEIGHT_LIMIT), WEIGHT_LIMIT)
            errors[:, index], rounded[:, index] = wanted[:, index] - chosen, chosen
    restored = np.empty_like(rounded)
    restored[block, order] = rounded
    return restored


def correct_biases(plan: Plan, graph: Graph, log: Log) -> Graph:
    for node in plan.nodes(graph):
        if moments := plan.moments.get(node.output):
            layer, (matrices, scales) = Layer(node), rounded_weights(plan, node)
            lost = (layer.matrices() - matrices * scales) @ moments.mean.mT
            plan.biases[node.output] = layer.bias() + lost.ravel()
    return graph
