"""Rounds weights so that their errors cancel on real inputs, and corrects biases for the rest."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from moco_nb.canonical import ops
from moco_nb.ir import Array, Graph, Node
from moco_nb.passes.clusters import is_clustered
from moco_nb.quantize.grids import WEIGHT_LIMIT, nearest
from moco_nb.quantize.kernels import WEIGHTED
from moco_nb.quantize.layers import Layer
from moco_nb.quantize.plan import Plan, RoundedWeights
from moco_nb.quantize.scales import weight_scales
from moco_nb.quantize.statistics import WORKING_ELEMENTS, Moments
from moco_nb.rewrite import Log
from moco_nb.targets.saturation import LARGEST_PAIR_SUM, can_saturate, is_depthwise, pairs

_DAMPING = 0.01
_COLUMNS_AT_ONCE = 32
_PRUNED_SHARE = 0.05
"""With fewer zeros than this, holding them at zero costs compensation nothing worth regaining."""
_SWEEPS = 2


def rounded_weights(plan: Plan, node: Node) -> RoundedWeights:
    """As an earlier pass rounded them, or else to nearest."""
    if node.output not in plan.weights:
        layer = Layer(node)
        matrices = layer.matrices()
        scales = _scales(plan, layer, matrices)
        plan.weights[node.output] = RoundedWeights(nearest(matrices, scales), scales)
    return plan.weights[node.output]


def _spares_pairs(plan: Plan, layer: Layer) -> bool:
    """Whether the weights should suit onnxruntime's fastest kernels, which add them in pairs."""
    if plan.options.to != "onnx" or plan.dtype != "int8" or layer.node.op is ops.TransposedConv:
        return False
    return layer.node.op is ops.Dense or not is_depthwise(layer.outputs, layer.inputs, layer.groups)


def _scales(plan: Plan, layer: Layer, matrices: Array) -> Array:
    is_summed, spares_pairs = plan.dtype == "int8", _spares_pairs(plan, layer)
    scales = weight_scales(layer.rows(matrices), is_summed=is_summed, spares_pairs=spares_pairs)
    return scales.reshape(layer.groups, -1, 1)


def keep_clusters(plan: Plan, graph: Graph, log: Log) -> Graph:
    """Rounds clustered weights first and to nearest. Later passes leave those integers alone."""
    for node in plan.nodes(graph):
        if node.op in WEIGHTED and is_clustered(node.inputs[1].array):
            rounded_weights(plan, node)
    return graph


def compensate_rounding(plan: Plan, graph: Graph, log: Log) -> Graph:
    for node in plan.nodes(graph):
        if (moments := plan.moments.get(node.output)) and node.output not in plan.weights:
            layer = Layer(node)
            matrices = layer.matrices()
            scales = _scales(plan, layer, matrices)
            blocks = _compensated(moments.in_blocks((matrices / scales).mT), moments)
            rounded = moments.from_blocks(blocks).mT
            if _spares_pairs(plan, layer):
                rounded = _with_pairs_spared(layer, rounded, nearest(matrices, scales))
            plan.weights[node.output] = RoundedWeights(rounded, scales)
    return graph


def _with_pairs_spared(layer: Layer, compensated: Array, plain: Array) -> Array:
    """The few pairs that compensation pushed over the limit are rounded to nearest instead."""
    rows = layer.rows(compensated)
    if not can_saturate(rows):
        return compensated
    is_over = np.abs(np.add(*pairs(rows), dtype=np.int16)) > LARGEST_PAIR_SUM
    for own, fallback in zip(pairs(rows), pairs(layer.rows(plain))):
        own[is_over] = fallback[is_over]
    return layer.matrices_from(rows)


def _parts(count: int, elements_each: int) -> Iterator[slice]:
    """Cuts an axis into slices that are small enough to work on."""
    step = max(WORKING_ELEMENTS // elements_each, 1)
    return (slice(start, start + step) for start in range(0, count, step))


def _compensated(wanted: Array, moments: Moments) -> Array:
    """Rounds [blocks, inputs, outputs], given in steps. Weights that are zero stay zero."""
    count, width, outputs = wanted.shape
    rounded = np.empty(wanted.shape, np.int8)
    for blocks in _parts(count, width * width):
        rounder = _Rounder(moments.covariance(blocks), moments.count)
        for part in _parts(outputs, wanted[blocks, :, 0].size):
            rounded[blocks, :, part] = rounder.round(wanted[blocks, :, part])
    return rounded


class _Rounder:
    """GPTQ (Frantar et al. 2022), with the inputs in order of falling variance.

    With the covariance written as U D U', the output's error is a sum of squares, each of one
    input's error plus a mix of the earlier ones'. Each rounding makes its own square least.
    """

    def __init__(self, covariance: Array, samples: int) -> None:
        covariance = covariance.astype(np.float64)
        width = covariance.shape[1]
        block, diagonal = np.arange(len(covariance))[:, None], np.arange(width)
        variance = np.maximum(covariance[:, diagonal, diagonal], 0)
        # Few samples show correlations that are not there, so those are trusted less.
        floor = _DAMPING * variance.mean(axis=1, keepdims=True) + 1e-30
        covariance[:, diagonal, diagonal] = variance * (1 + width / samples) + floor
        order = np.argsort(variance, axis=1, kind="stable")
        lower = np.linalg.cholesky(covariance[block[..., None], order[..., None], order[:, None]])
        mixes = (lower / lower[:, None, diagonal, diagonal])[:, ::-1, ::-1]
        self._mixes = mixes.mT.astype(np.float32, "C")
        self._order = block, order[:, ::-1]
        self._covariance = covariance

    def round(self, wanted: Array) -> Array:
        rounded = np.empty(wanted.shape, np.float32)
        rounded[self._order] = self._in_turn(wanted[self._order])
        if np.count_nonzero(wanted) < (1 - _PRUNED_SHARE) * wanted.size:
            return self._descend(wanted, rounded)
        return rounded

    def _in_turn(self, wanted: Array) -> Array:
        mixes, limits = self._mixes, _limits(wanted)
        errors, rounded = np.zeros((2, *wanted.shape), np.float32)
        for start in range(0, wanted.shape[1], _COLUMNS_AT_ONCE):
            part = slice(start, start + _COLUMNS_AT_ONCE)
            aims = wanted[:, part] + mixes[:, part, :start] @ errors[:, :start]
            for index in range(start, start + aims.shape[1]):
                recent = mixes[:, index, None, start:index] @ errors[:, start:index]
                chosen = _whole(aims[:, index - start] + recent[:, 0], limits[:, index])
                errors[:, index], rounded[:, index] = wanted[:, index] - chosen, chosen
        return np.asarray(rounded)

    def _descend(self, wanted: Array, rounded: Array) -> Array:
        """Coordinate descent: each weight in turn takes its best value, given all the others.

        GPTQ counts on later weights to absorb each error, which pruned weights cannot do.
        """
        variance = np.diagonal(self._covariance, axis1=1, axis2=2)[..., None]
        pulls, limits = (self._covariance / variance).astype(np.float32), _limits(wanted)
        errors = wanted - rounded
        for index in [*range(wanted.shape[1])] * _SWEEPS:
            aim = rounded[:, index] + (pulls[:, index, None] @ errors)[:, 0]
            rounded[:, index] = _whole(aim, limits[:, index])
            errors[:, index] = wanted[:, index] - rounded[:, index]
        return rounded


def _limits(wanted: Array) -> Array:
    """The largest magnitude that each weight may be rounded to."""
    return np.asarray((wanted != 0) * np.float32(WEIGHT_LIMIT))


def _whole(aims: Array, limits: Array) -> Array:
    return np.asarray(np.minimum(np.maximum(np.rint(aims), -limits), limits))


def correct_biases(plan: Plan, graph: Graph, log: Log) -> Graph:
    for node in plan.nodes(graph):
        if moments := plan.moments.get(node.output):
            layer, (matrices, scales) = Layer(node), rounded_weights(plan, node)
            errors = matrices * -scales
            errors += layer.matrices()
            lost = errors @ moments.mean.mT
            plan.biases[node.output] = layer.bias() + lost.ravel()
    return graph
