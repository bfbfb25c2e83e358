"""Quantisation, as passes on Canonical. They give float ops between Dequantize and Quantize."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from numbers import Real
from typing import Any

from moco_nb.errors import UsageError
from moco_nb.ir.names import bare
from moco_nb.options import Options, one_of
from moco_nb.quantize.calibrate import calibrate
from moco_nb.quantize.drift import correct_drift
from moco_nb.quantize.equalize import equalize_channels
from moco_nb.quantize.finish import quantize_graph
from moco_nb.quantize.goal import reach_min_snr
from moco_nb.quantize.outputs import protect_outputs
from moco_nb.quantize.plan import Plan
from moco_nb.quantize.prepare import check_request, prepare_for_integers, widen_weights
from moco_nb.quantize.ranges import choose_ranges
from moco_nb.quantize.rounding import compensate_rounding, correct_biases, keep_clusters
from moco_nb.quantize.state import share_state_grids
from moco_nb.quantize.storage import check_savings, shrink_weights
from moco_nb.rewrite import GraphPass, History, Pass

_IO_DTYPES = {"int8": ("int8", "uint8"), "int16x8": ("int16",)}
_INTEGER_STEPS = (
    (calibrate, "Runs the samples, and records what each tensor holds."),
    (keep_clusters, "Rounds clustered weights so that they still share a few values."),
    (equalize_channels, "Rescales channels between layers to fill their tensor's range."),
    (choose_ranges, "Picks the ranges that give the least error."),
    (protect_outputs, "Keeps in float a last op whose result one scale would erase."),
    (share_state_grids, "Gives each state and its next value the same scale."),
    (compensate_rounding, "Rounds weights so that their errors cancel."),
    (correct_biases, "Takes the mean error of the rounded weights out of each bias."),
    (correct_drift, "Takes the mean error of the rounded activations out too."),
    (reach_min_snr, "Keeps in float the fewest layers that reach min_snr."),
    (quantize_graph, "Puts integer tensors between the ops, and measures the damage."),
)


def quantize(histories: Mapping[str, History], options: Options) -> None:
    """Takes each signature through the stage "quantized", on its own samples."""
    for key, samples in _samples_by_signature(histories, options.calibration).items():
        histories[key].run("quantized", quantization_passes(options._replace(calibration=samples)))


def _samples_by_signature(histories: Mapping[str, History], given: Any) -> dict[str, Any]:
    if isinstance(given, Mapping) and given.keys() == histories.keys():
        (first, *others) = histories.values()
        if others or set(map(bare, first.graph.input_names)).isdisjoint(given):
            return {key: given[key] for key in histories}
    if given is not None and len(histories) > 1:
        each = ", ".join(f"{key!r}: samples" for key in histories)
        raise UsageError(
            f"The model has several signatures, so give calibration={{{each}}}, or choose one with "
            "signature= (--signature)."
        )
    return dict.fromkeys(histories, given)


def quantization_passes(options: Options) -> list[Pass]:
    options = _checked(options)
    description = "Checks that the model can be quantised as asked."
    first: list[Pass] = [
        GraphPass("check_request", description, partial(check_request, options)),
        widen_weights,
    ]
    if not options.quantize:
        return []
    if options.quantize not in _IO_DTYPES:
        last = GraphPass("check_savings", "Says so if no weight was made smaller.", check_savings)
        return [*first, shrink_weights(options), last]
    plan = Plan(options)
    steps = [GraphPass(step.__name__, text, partial(step, plan)) for step, text in _INTEGER_STEPS]
    return [*first, prepare_for_integers(options), *steps]


def _checked(options: Options) -> Options:
    mode, calibration, goal = options.quantize, options.calibration, options.min_snr
    io_dtype = one_of("io_dtype", options.io_dtype, ("float32", "int8", "uint8", "int16"))
    io_dtype = None if io_dtype == "float32" else io_dtype
    if options.keep_float and not mode:
        raise UsageError("keep_float= has no effect without quantize=.")
    if mode not in _IO_DTYPES:
        given = {"calibration": calibration, "min_snr": goal, "io_dtype": io_dtype}
        for keyword, value in given.items():
            if value is not None:
                raise UsageError(f"{keyword}= needs quantize='int8' or 'int16x8'.")
    elif io_dtype and io_dtype not in _IO_DTYPES[mode]:
        raise UsageError(f"quantize={mode!r} takes io_dtype={_IO_DTYPES[mode][0]!r}.")
    if goal is not None and not (isinstance(goal, Real) and math.isfinite(goal)):
        raise UsageError(f"min_snr= takes a number of decibels, such as 30, not {goal!r}.")
    if "calibrate" in options.skip_passes:
        raise UsageError("The pass 'calibrate' cannot be skipped. Leave quantize= out instead.")
    return options._replace(io_dtype=io_dtype)
