"""GPTQ (Frantar et al. 2022): rounds weights so that their errors cancel on real inputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from moco_nb.ir import Array, Value
from moco_nb.measures import decibels
from moco_nb.quantize.calibration import Calibrated
from moco_nb.quantize.layer_matrices import Layer
from moco_nb.quantize.statistics import WORKING_ELEMENTS, InputMoments
from moco_nb.quantize.weight_rounding import layer_scales, limits_pairs, per_channel
from moco_nb.quantize.weight_scales import WEIGHT_LIMIT, nearest
from moco_nb.rewrite import Decision, Log
from moco_nb.targets.saturation import LARGEST_PAIR_SUM, can_saturate, pairs

_DAMPING = 0.01
_COLUMNS_AT_ONCE = 32
_PRUNED_SHARE = 0.05
"""With fewer zeros than this, holding them at zero costs compensation nothing worth regaining."""
_SWEEPS = 2
_OUTPUTS_TO_MEASURE = 8


def round_with_gptq(
    model: Calibrated, rounded: Mapping[Value, Value], log: Log
) -> dict[Value, Value]:
    """Adds to `rounded` the weights whose inputs were calibrated, each once for all its users."""
    rounded, target = dict(rounded), model.target
    uses = Counter(value for node in model.graph.walk() for value in node.inputs)
    for weights, layers in model.layers_by_weights().items():
        observed = [layer for layer in layers if layer.node.output in model.moments]
        if weights in rounded or not observed:
            continue
        layer = observed[0]
        pooled = [model.moments[own.node.output] for own in observed if own.groups == layer.groups]
        scales = layer_scales(layer, matrices := layer.matrices(), target)
        wanted = pooled[0].in_blocks((matrices / scales).mT)
        blocks, (signal, before, after) = _compensated(wanted, pooled, uses[weights] - len(pooled))
        integers = pooled[0].from_blocks(blocks).mT
        if limits_pairs(layer, target):
            integers = _with_pairs_limited(layer, integers, nearest(matrices, scales))
        rounded[weights] = per_channel(weights, layer.weights_from(integers), scales)
        users = f", once for their {uses[weights]} users" if uses[weights] > 1 else ""
        with_gptq, without = decibels(signal, after), decibels(signal, before)
        text = (
            f"GPTQ rounds its weights{users}. Their error leaves an estimated {with_gptq:.0f} dB, "
            f"against {without:.0f} dB if rounded to nearest."
        )
        log.decisions += [Decision("compensate_rounding", each.node, text) for each in layers]
    return rounded


def _with_pairs_limited(layer: Layer, compensated: Array, plain: Array) -> Array:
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


def _compensated(
    wanted: Array, pooled: Sequence[InputMoments], unobserved: int
) -> tuple[Array, Array]:
    """Rounds [blocks, inputs, outputs], given in steps. Weights that are zero stay zero.

    Every user of the weights has an equal say, whatever the size of its inputs. The `unobserved`
    users, such as an embedding lookup, count as having inputs that do not correlate. The second
    result has the power of a few outputs, and of their errors without and with GPTQ.
    """
    count, width, outputs = wanted.shape
    rounded, powers = np.empty(wanted.shape, np.int8), np.zeros(3)
    sizes = [float(each.variance.mean() + 1e-6 * (each.mean**2).mean()) + 1e-30 for each in pooled]
    few = slice(None, None, -(-outputs // _OUTPUTS_TO_MEASURE))
    for blocks in _parts(count, width * width):
        covariance = pooled[0].covariance(blocks).astype(np.float64)
        for each, size in zip(pooled[1:], sizes[1:]):
            covariance += each.covariance(blocks).astype(np.float64) * (sizes[0] / size)
        covariance[:, range(width), range(width)] += unobserved * sizes[0]
        rounder = _Rounder(covariance, sum(each.count for each in pooled))
        for part in _parts(outputs, wanted[blocks, :, 0].size):
            rounded[blocks, :, part] = rounder.round(wanted[blocks, :, part])
        exact = wanted[blocks, :, few]
        compared = exact, exact - np.rint(exact), exact - rounded[blocks, :, few]
        powers += [rounder.power(each) for each in compared]
    return rounded, powers


class _Rounder:
    """GPTQ on blocks of columns, taken in order of falling variance ("activation order").

    With the covariance written as U D U', the output's error is a sum of squares, each of one
    input's error plus a mix of the earlier ones'. Each rounding makes its own square least.
    """

    def __init__(self, covariance: Array, samples: int) -> None:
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

    def power(self, weights: Array) -> float:
        """The summed variance of the outputs that these weights give."""
        return float((weights * (self._covariance @ weights)).sum())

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
