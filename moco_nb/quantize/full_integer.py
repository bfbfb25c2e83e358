"""Full-integer post-training quantisation: the steps in order, with what each takes and gives.

No step changes its arguments. Steps replace a node's constants but never its outputs, so a node's
first output stands for the node in everything that they hand on.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from moco_nb.ir import Graph, Value
from moco_nb.ir.dtypes import SUB_BYTE
from moco_nb.ir.graph import Calibration
from moco_nb.ir.sharing import ConstantPool
from moco_nb.options import Options
from moco_nb.quantize.bias_correction import correct_for_activations, correct_for_weights
from moco_nb.quantize.calibration import Calibrated, calibrate
from moco_nb.quantize.damage import measure_damage, warn_of_ruin
from moco_nb.quantize.equalization import equalize_channels
from moco_nb.quantize.gptq import round_with_gptq
from moco_nb.quantize.mixed_precision import reach_min_snr
from moco_nb.quantize.operators import has_weights
from moco_nb.quantize.outputs import protect_outputs
from moco_nb.quantize.placement import uncalibrated_nodes
from moco_nb.quantize.qdq import Plan, assemble, with_integer_io
from moco_nb.quantize.ranges import choose_ranges, min_max_ranges
from moco_nb.quantize.signatures import Signatures, with_weights_read
from moco_nb.quantize.state import share_state_scales
from moco_nb.quantize.weight_only import small_weights
from moco_nb.quantize.weight_rounding import round_clusters, round_the_rest
from moco_nb.rewrite import Decision, GraphPass, History, Log

_SAMPLES_TO_VERIFY = 16
_DESCRIPTIONS = {
    "calibrate": "Runs the samples, and records what each tensor holds.",
    "keep_clusters": "Rounds clustered weights so that they still share a few values.",
    "equalize_channels": "Cross-layer equalization: rescales channels to fill their range.",
    "choose_ranges": "Picks the ranges that give the least error.",
    "protect_outputs": "Keeps in float a last op whose result one scale would erase.",
    "share_state_grids": "Gives each state and its next value the same scale and zero point.",
    "compensate_rounding": "GPTQ: rounds weights so that their errors cancel.",
    "correct_biases": "Bias correction for the mean error of the rounded weights.",
    "correct_drift": "Bias correction for the mean error of the rounded activations.",
    "reach_min_snr": "Mixed precision: keeps in float the fewest layers that reach min_snr.",
    "quantize_graph": "Puts integer tensors between the ops, and measures the damage.",
}


def quantize_activations(
    histories: Mapping[str, History], samples: Mapping[str, Any], options: Options
) -> None:
    """Quantises weights and activations. `samples` has each signature's calibration data."""
    recorder = _Recorder(histories, options.skip_passes)
    pool = next(iter(histories.values())).weights.pool
    imported = {key: history.stages["imported"] for key, history in histories.items()}

    with recorder.step("calibrate") as log:
        assert log, "This step cannot be skipped."
        recorder.graphs, weights = with_weights_read(recorder.graphs, pool)
        signatures = Signatures(recorder.graphs, imported, options.io_dtype)
        model = calibrate(signatures, samples, options, log)

    with recorder.step("keep_clusters") as log:
        weights = round_clusters(model, weights, log) if log else weights

    with recorder.step("equalize_channels") as log:
        if log and model.samples:
            model, weights = equalize_channels(model, weights, log)
            recorder.graphs = signatures.as_recorded(signatures.split(model.graph), model.gains)

    with recorder.step("choose_ranges") as log:
        ranges = min_max_ranges(model)
        ranges = choose_ranges(model, ranges, log) if log else ranges

    with recorder.step("protect_outputs") as log:
        model = protect_outputs(model, ranges, log) if log else model

    with recorder.step("share_state_grids") as log:
        ranges = share_state_scales(model, ranges, log) if log else ranges

    with recorder.step("compensate_rounding") as log:
        weights = round_the_rest(model, round_with_gptq(model, weights, log) if log else weights)

    with recorder.step("correct_biases") as log:
        biases = correct_for_weights(model, weights, log) if log else {}

    with recorder.step("correct_drift") as log:
        plain = Plan(model, ranges, weights, _for_float_nodes(model, weights, options), biases)
        plan = correct_for_activations(plain, log) if log else plain

    with recorder.step("reach_min_snr") as log:
        if log and options.min_snr is not None:
            plan = reach_min_snr(plain, plan, options.min_snr, log)

    with recorder.step("quantize_graph") as log:
        if log:
            recorder.graphs = _final_graphs(plan, histories)


def _for_float_nodes(
    model: Calibrated, rounded: Mapping[Value, Value], options: Options
) -> dict[Value, Value]:
    """The weights to store as integers even if no integer layer reads them.

    They are the source's sub-byte weights, those of uncalibrated nodes, and tied ones.
    """
    graph, readers = model.graph, []
    if options.min_snr is None:
        layers = (n for n in graph.nodes if has_weights(n) and n.inputs[1] not in rounded)
        tied = [node for node in layers if graph.use_counts[node.inputs[1]] > 1]
        readers = tied + uncalibrated_nodes(model.signatures, options)
    given = {weights: own for weights, own in rounded.items() if own.dtype in SUB_BYTE}
    return small_weights([graph], options, readers, ConstantPool()) | given


def _final_graphs(plan: Plan, histories: Mapping[str, History]) -> dict[str, Graph]:
    """The QDQ graphs, each with its `calibration`. The histories get the notes on their outputs."""
    model, signatures, graphs = plan.model, plan.model.signatures, {}
    for key, assembly in assemble(plan).items():
        source, found = signatures.graphs[key], Calibration(float_reasons=assembly.reasons)
        if key in model.samples:
            clipped = plan.ranges.clipped_on_purpose([*source.inputs, *source.producers])
            damage = measure_damage(model, key, assembly, clipped)
            histories[key].notes += warn_of_ruin(model, key, damage)
            found = found._replace(
                samples=model.samples[key][:_SAMPLES_TO_VERIFY],
                damage=tuple(damage.values()),
                clipped_ranges={value.name: limits for value, limits in clipped.items()},
            )
        histories[key].notes += signatures.float_io_notes(key)
        graphs[key] = with_integer_io(assembly.graph, source, signatures).replace(calibration=found)
    return signatures.as_recorded(graphs, model.gains)


class _Recorder:
    """Enters each step in every signature's history, as a pass that only repeats its outcome.

    So a history can be replayed, but keeps none of the statistics alive.
    """

    def __init__(self, histories: Mapping[str, History], skipped: Sequence[str]) -> None:
        self._histories, self._skipped = histories, skipped
        self.graphs = {key: history.graph for key, history in histories.items()}
        """What the histories are to hold after the step that is running."""

    @contextmanager
    def step(self, name: str) -> Iterator[Log | None]:
        """Gives the log for the step's decisions, or None if `skip_passes=` names the step."""
        log, start = Log(), time.perf_counter()
        yield None if name in self._skipped else log
        seconds = (time.perf_counter() - start) / len(self._histories)
        for key, history in self._histories.items():
            own = [each for each in log.decisions if each.node.output in history.graph.producers]
            repeat = partial(_repeat, self.graphs[key], own)
            history.run("quantized", [GraphPass(name, _DESCRIPTIONS[name], repeat)])
            if name not in self._skipped:
                history.records[-1] = history.records[-1]._replace(seconds=seconds)


def _repeat(after: Graph, decisions: Sequence[Decision], before: Graph, log: Log) -> Graph:
    log.decisions += decisions
    return after
