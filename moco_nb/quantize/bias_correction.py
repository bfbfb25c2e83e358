"""Bias correction (Nagel et al. 2019): takes the mean error of a layer's output out of its bias.

Each use of shared weights has a bias of its own, so each is corrected for its own inputs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from moco_nb.canonical import interpreter
from moco_nb.ir import Array, Graph, Value
from moco_nb.measures import as_rows
from moco_nb.quantize.calibration import Calibrated
from moco_nb.quantize.damage import output_snr
from moco_nb.quantize.layer_matrices import Layer
from moco_nb.quantize.qdq import Plan, assemble
from moco_nb.quantize.samples import Feed
from moco_nb.quantize.weight_rounding import scales_of
from moco_nb.rewrite import Decision, Log

Means = dict[Value, Array]
"""By the output of each layer, a mean for each of its channels."""

_FEWEST_SAMPLES = 4


def correct_for_weights(
    model: Calibrated, weights: Mapping[Value, Value], log: Log
) -> dict[Value, Array]:
    """By layer output, the bias plus the weights' rounding error times the mean input."""
    biases = {}
    for node in model.integer_nodes():
        if moments := model.moments.get(node.output):
            layer, integers = Layer(node), weights[node.inputs[1]]
            errors = layer.matrices(integers).astype(np.float32)
            errors *= -scales_of(integers, layer)
            errors += layer.matrices()
            shift = (errors @ moments.mean.mT).ravel()
            biases[node.output] = layer.bias() + shift
            log.decisions.append(_decision("correct_biases", layer, shift, "its weights"))
    return biases


def correct_for_activations(plan: Plan, log: Log) -> Plan:
    """Runs the quantised graph, and corrects each bias for the mean error that reaches its layer.

    Rounding and clipping an activation errs the same way wherever the input is alike, as in the
    flat parts of an image, and no statistic of the float graph shows that.
    """
    model, biases, quantized = plan.model, dict(plan.biases), assemble(plan)
    for key, graph in model.signatures.split(model.graph).items():
        nodes, samples = filter(model.is_integer, graph.nodes), model.samples.get(key, ())
        layers = {node.output: Layer(node) for node in nodes if node.output in model.moments}
        if len(samples) < _FEWEST_SAMPLES or not layers:
            continue
        exact, runnable = (model.signatures.runnable(key, g) for g in (graph, quantized[key].graph))
        means, wanted = zip(*(_run_exactly(exact, feed, layers) for feed in samples))
        errors, got = _mean_errors(runnable, samples, layers, means)
        # Where noise exceeds the signal, a few wild positions set the means, and the shifts can add
        # more noise. Only then is it worth running the uncorrected graph to compare.
        if (snr := output_snr(model, key, got, wanted)) < 0:
            uncorrected = [interpreter.run(runnable, feed) for feed in samples]
            if output_snr(model, key, uncorrected, wanted) > snr:
                text = "Its bias is left alone, as correcting the biases makes the outputs noisier."
                log.decisions += [
                    Decision("correct_drift", each.node, text) for each in layers.values()
                ]
                continue
        for output, error in errors.items():
            biases[output] = biases.get(output, layers[output].bias()) - error
            log.decisions.append(_decision("correct_drift", layers[output], error, "its inputs"))
    return plan._replace(biases=biases)


def _decision(step: str, layer: Layer, shift: Array, cause: str) -> Decision:
    text = f"Its bias shifts by up to {np.abs(shift).max():.2g}, for the mean error of {cause}."
    return Decision(step, layer.node, text)


def _mean_errors(
    quantized: Graph,
    samples: Sequence[Feed],
    layers: Mapping[Value, Layer],
    wanted: Sequence[Means],
) -> tuple[Means, list[list[Array]]]:
    """The error of each layer, and each sample's outputs once those errors are corrected.

    All the samples advance together, so that each layer sees the earlier ones corrected.
    """
    found, count = {}, len(samples)
    uses = quantized.use_counts.copy()
    arrays = dict(zip(quantized.inputs, map(list, zip(*samples))))
    for node in quantized.nodes:
        operands = [arrays[v] if v in arrays else [v and v.array] * count for v in node.inputs]
        if all(v.const for v in node.inputs if v):
            results = [interpreter.run_node(node, [each[0] for each in operands])] * count
        else:
            results = [interpreter.run_node(node, list(each)) for each in zip(*operands)]
        arrays.update(zip(node.outputs, map(list, zip(*results))))
        if layer := layers.get(node.output):
            errors = np.empty((count, layer.outputs), np.float32)
            for error, array, means in zip(errors, arrays[node.output], wanted):
                error[:] = _mean(array, layer.axis) - means.pop(node.output)
            found[node.output] = _common_part(errors)
            for array in arrays[node.output]:
                np.moveaxis(array, layer.axis, -1)[...] -= found[node.output]
        for value in node.inputs:
            uses[value] -= 1
            if not uses[value]:
                arrays.pop(value, None)
    outputs = [arrays.get(value) or [value.array] * count for value in quantized.outputs]
    return found, [[each[index] for each in outputs] for index in range(count)]


def _run_exactly(
    graph: Graph, feed: Feed, layers: Mapping[Value, Layer]
) -> tuple[Means, list[Array]]:
    means = {}

    def observe(value: Value, array: Array) -> None:
        if value in layers:
            means[value] = _mean(array, layers[value].axis)

    return means, interpreter.run(graph, feed, observe)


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
