"""Full-integer post-training quantisation: runs the steps in order, and records each."""

from __future__ import annotations

import time
from collections.abc import Mapping

from moco_nb.ir.graph import Calibration
from moco_nb.options import Options
from moco_nb.quantize.bias_correction import correct_biases, correct_drift
from moco_nb.quantize.calibration import calibrate
from moco_nb.quantize.damage import DeferredDamage, protect_outputs, warn_of_ruin
from moco_nb.quantize.equalization import equalize_channels
from moco_nb.quantize.feedback import hidden_cell_states, leave_headroom, widen_recurrence
from moco_nb.quantize.fused_lstm import fuse_lstms
from moco_nb.quantize.indices import keep_indices_whole
from moco_nb.quantize.layer_kernels import choose_kernels, scale_table_rows, spare_biases
from moco_nb.quantize.mixed_precision import reach_min_snr
from moco_nb.quantize.operators import IntegerTarget
from moco_nb.quantize.plan import Decisions, Plan
from moco_nb.quantize.qdq import assemble
from moco_nb.quantize.ranges import choose_ranges, clipped_on_purpose, share_state_grids
from moco_nb.quantize.recurrence import prepare_recurrence
from moco_nb.quantize.samples import SAMPLES_TO_VERIFY
from moco_nb.quantize.signatures import Signatures, with_weights_read
from moco_nb.quantize.smoothing import prepare_smoothing
from moco_nb.quantize.spreads import widen_variances
from moco_nb.quantize.steps import record_step
from moco_nb.quantize.streams import keep_streams_float
from moco_nb.quantize.weight_rounding import compensate_rounding, keep_clusters, round_weights
from moco_nb.quantize.widths import choose_widths
from moco_nb.rewrite import History
from moco_nb.rewrite.history import run_together
from moco_nb.targets import profile_for


def quantize_graph(plan: Plan, decisions: Decisions) -> Plan:
    """Makes the QDQ graphs, each with its `calibration`, and the notes on their outputs."""
    graphs, notes = {}, {}
    for key, assembly in assemble(plan).items():
        found = Calibration(float_reasons=assembly.reasons)
        notes[key] = plan.signatures.float_io_notes(key) + _speed_notes(plan)
        if key in plan.samples:
            clipped = clipped_on_purpose(plan, plan.signatures.graphs[key])
            damage = DeferredDamage(plan, key, assembly, clipped)
            notes[key] += warn_of_ruin(plan, key, damage)
            found = found._replace(
                samples=plan.samples[key][:SAMPLES_TO_VERIFY],
                damage=damage,
                clipped_ranges={value.name: limits for value, limits in clipped.items()},
            )
        graphs[key] = assembly.with_integer_io().replace(calibration=found)
    return plan._replace(recorded=plan.signatures.as_recorded(graphs, plan.gains), notes=notes)


def _speed_notes(plan: Plan) -> list[str]:
    fast, dtype = plan.target.kernels.faster_than_float, plan.target.dtype
    note = (
        f"quantize={plan.options.quantize!r} runs slower than float in "
        f"{profile_for(plan.options).runtime} on a CPU, which has no fast {dtype} kernels. It is "
        "meant for NPUs and DSPs. For speed on a CPU, use quantize='int8' or 'dynamic'."
    )
    return [note] if fast and dtype not in fast else []


_STEPS = {
    choose_widths: "Picks the tensors of an 8-bit model that are held in int16.",
    widen_recurrence: "Holds in int16 the tensors whose errors a recurrent layer feeds back.",
    keep_streams_float: "Keeps norms, attention and residual streams in float, on a CPU.",
    calibrate: "Runs the samples, and records what each tensor holds.",
    keep_clusters: "Rounds clustered weights so that they still share a few values.",
    equalize_channels: "Cross-layer equalization: rescales channels to fill their range.",
    choose_kernels: "Gives a hybrid kernel to a layer whose outliers one scale cannot hold.",
    scale_table_rows: "Gives a scale to each row of an embedding that a float stream reads.",
    choose_ranges: "Picks the ranges that give the least error.",
    leave_headroom: "Widens the ranges in recurrent layers, for sequences unlike the samples.",
    widen_variances: "Holds in int16 a normalisation whose rows differ too much for 8 bits.",
    keep_indices_whole: "Gives a scale of 1 to an input that holds indices.",
    protect_outputs: "Keeps in float a last op whose result one scale would erase.",
    share_state_grids: "Gives each state and its next value the same scale and zero point.",
    compensate_rounding: "GPTQ: rounds weights so that their errors cancel.",
    round_weights: "Rounds to nearest the weights that no earlier step has rounded.",
    correct_biases: "Bias correction for the mean error of the rounded weights.",
    fuse_lstms: "Gives LSTM layers the fused int8 kernel, where that is accurate enough.",
    spare_biases: "Leaves out of the next step the layers that read massive activations.",
    correct_drift: "Bias correction for the mean error of the rounded activations.",
    reach_min_snr: "Mixed precision: keeps in float the fewest layers that reach min_snr.",
    quantize_graph: "Puts integer tensors between the ops, and measures the damage.",
}
"""In their order. Each works on all signatures at once, but users see it as a pass of its name."""


def quantize_activations(histories: Mapping[str, History], options: Options) -> None:
    """Enters each step in every signature's history, as a pass that only repeats its outcome.

    So a history can be replayed, but keeps none of the statistics alive.
    """
    preparing = prepare_recurrence(options), prepare_smoothing(options)
    run_together(list(histories.values()), "quantized", preparing)
    start, pool = time.perf_counter(), next(iter(histories.values())).weights.pool
    graphs, weights = with_weights_read({key: h.graph for key, h in histories.items()}, pool)
    imported = {key: history.stages["imported"] for key, history in histories.items()}
    wide_states = hidden_cell_states(graphs.values(), options)
    signatures = Signatures(graphs, imported, options.io_dtype, wide_states)
    plan = Plan(options, IntegerTarget(options), signatures, signatures.joined, graphs, weights)
    for step, description in _STEPS.items():
        name, decisions = step.__name__, Decisions()
        plan = plan if name in options.skip_passes else step(plan, decisions)
        seconds = (time.perf_counter() - start) / len(histories)
        record_step(histories, name, description, plan.recorded, decisions)
        for key, history in histories.items():
            history.notes += plan.notes.get(key, ())
            if name not in options.skip_passes:
                history.records[-1] = history.records[-1]._replace(seconds=seconds)
        start = time.perf_counter()
