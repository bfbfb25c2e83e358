"""Bias correction (Nagel et al. 2019): takes the mean error of a layer's output out of its bias.

Each use of shared weights has a bias of its own, so each is corrected for its own inputs.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from moco_nb.canonical import interpreter
from moco_nb.ir import Array, Graph, Value
from moco_nb.measures import as_rows
from moco_nb.quantize.damage import output_snr
from moco_nb.quantize.operators import Layer
from moco_nb.quantize.plan import Decisions, Plan
from moco_nb.quantize.qdq import assemble
from moco_nb.quantize.samples import FEWEST_REPLAYED
from moco_nb.quantize.weights_alone import SHIFT, bias_shift

Means = dict[Value, Array]
"""By the output of each layer, a mean for each of its channels."""
Axes = dict[Value, int]
"""By the output of each layer, the axis of its channels."""


def correct_biases(plan: Plan, decisions: Decisions) -> Plan:
    """Adds to each bias the weights' rounding error times the mean input."""
    biases = {}
    for node in plan.integer_nodes():
        if moments := plan.moments.get(node.output):
            layer = Layer(node)
            shift = bias_shift(layer, plan.weights[layer.weights], moments.mean)
            biases[node.output] = layer.bias() + shift
            decisions[node.output] = SHIFT.format(np.abs(shift).max(), "its weights")
    return plan._replace(biases=biases)


def correct_drift(plan: Plan, decisions: Decisions) -> Plan:
    """Runs the quantised graph, and corrects each bias for the mean error that reaches its layer.

    Rounding and clipping an activation errs the same way wherever the input is alike, as in the
    flat parts of an image, and no statistic of the float graph shows that.
    """
    drift, replayed = Means(), {}
    for key, assembly in assemble(plan).items():
        nodes, samples = filter(plan.is_integer, assembly.source.nodes), plan.samples.get(key, ())
        axes = {node.output: Layer(node).axis for node in nodes if node.output in plan.moments}
        if len(samples) < FEWEST_REPLAYED or not axes:
            continue
        means, wanted = zip(*(_run_exactly(plan, key, feed, axes) for feed in samples))
        errors, got = _mean_errors(assembly.runnable, samples, axes, means)
        # Where noise exceeds the signal, a few wild positions set the means, and the shifts can add
        # more noise. Only then is it worth running the uncorrected graph to compare.
        snr, uncorrected = output_snr(plan, key, got, wanted), assembly.outputs(samples)
        if snr < 0 and output_snr(plan, key, uncorrected, wanted) > snr:
            text = "Its bias is left alone, as correcting the biases makes the outputs noisier."
            decisions |= dict.fromkeys(errors, text)
        else:
            drift |= errors
            replayed[key] = list(zip(wanted, got))
            decisions |= {y: SHIFT.format(np.abs(drift[y]).max(), "its inputs") for y in errors}
    return plan._replace(drift=drift, replayed=replayed)


def _mean_errors(
    quantized: Graph, samples: Sequence[list[Array]], axes: Axes, wanted: Sequence[Means]
) -> tuple[Means, list[list[Array]]]:
    """The error of each layer, and each sample's outputs once those errors are corrected.

    All the samples advance together, so that each layer sees the earlier ones corrected.
    """
    found, count = {}, len(samples)
    last_use = {value: node for node in quantized.nodes for value in node.inputs}
    arrays = dict(zip(quantized.inputs, map(list, zip(*samples))))
    for node in quantized.nodes:
        operands = [arrays[v] if v in arrays else [v and v.array] * count for v in node.inputs]
        if all(v.const for v in node.inputs if v):
            results = [interpreter.run_node(node, [each[0] for each in operands])] * count
        else:
            results = [interpreter.run_node(node, list(each)) for each in zip(*operands)]
        arrays.update(zip(node.outputs, map(list, zip(*results))))
        if (y := node.output) in axes:
            errors = [_mean(got, axes[y]) - means.pop(y) for got, means in zip(arrays[y], wanted)]
            found[y] = _common_part(np.array(errors))
            for array in arrays[y]:
                np.moveaxis(array, axes[y], -1)[...] -= found[y]
        for value in node.inputs:
            if last_use[value] is node and value not in quantized.outputs:
                arrays.pop(value, None)
    outputs = [arrays.get(value) or [value.array] * count for value in quantized.outputs]
    return found, [[each[index] for each in outputs] for index in range(count)]


def _run_exactly(plan: Plan, key: str, feed: list[Array], axes: Axes) -> tuple[Means, list[Array]]:
    means = {}

    def observe(value: Value, array: Array) -> None:
        if value in axes:
            means[value] = _mean(array, axes[value]) * np.ravel(plan.gains.get(value, 1))

    return means, plan.float_runs[key](feed, observe)


def _mean(array: Array, axis: int) -> Array:
    rows = as_rows(array, axis)
    return np.asarray(rows.sum(axis=0, dtype=float) / max(len(rows), 1), np.float32)


def _common_part(errors: Array) -> Array:
    """The mean of [samples, channels], shrunk by the share of it that chance would explain."""
    errors[~np.isfinite(errors)] = 0
    mean = errors.mean(axis=0, dtype=float)
    chance = sum(np.square(error - mean) for error in errors) / (len(errors) * (len(errors) - 1))
    trust = np.maximum(1 - 2 * chance / np.maximum(mean**2, 1e-60), 0)
    return np.asarray(mean * trust, np.float32)
