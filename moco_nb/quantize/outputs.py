"""Finds the outputs that per-tensor quantisation would ruin, and saves them or refuses."""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import ops
from moco_nb.errors import Unsupported
from moco_nb.ir import Node
from moco_nb.quantize.calibration import Calibrated
from moco_nb.quantize.operators import ARITHMETIC, WEIGHTED
from moco_nb.quantize.placement import last_nodes
from moco_nb.quantize.ranges import Ranges
from moco_nb.rewrite import Decision, Log

FEWEST_ROWS = 16
"""Fewer values of a channel say little about it."""
FEWEST_LOST_SHARE = 0.1
"""Fewer lost channels than this share are chance: among many logits, some stay near zero."""
_MOST_NOISE = 0.1
_CAN_MIX_RANGES = WEIGHTED | ARITHMETIC


def protect_outputs(model: Calibrated, ranges: Ranges, log: Log) -> Calibrated:
    """Leaves such an output's last op in float. An output that must be integers is refused."""
    graph, signatures, io_dtype = model.graph, model.signatures, model.signatures.io_dtype
    for node in last_nodes(graph, signatures.integer_io.intersection(graph.outputs)):
        if loss := _loss(node, model, ranges):
            wider = "" if io_dtype == "int16" else ", use quantize='int16x8'"
            raise Unsupported(
                f"With io_dtype={io_dtype!r}, {node.name!r} ({node.op}) has one scale for its "
                f"whole result, which would {loss}. Leave io_dtype= out{wider}, or name tensors "
                "before it as separate outputs=."
            )
    for node in last_nodes(graph, set(graph.outputs) - signatures.integer_io):
        if model.is_integer(node) and (loss := _loss(node, model, ranges)):
            reason = f"{model.target.dtype} would {loss}"
            model = model.with_float([node], reason)
            log.decisions.append(Decision("protect_outputs", node, f"It stays float: {reason}."))
    return model


def _loss(node: Node, model: Calibrated, ranges: Ranges) -> str | None:
    """What rounding the node's result would do, to complete "It would ...", if it is ruinous."""
    if not (seen := model.bounded(node.output)):
        return None
    if fixed := model.target.fixed_output(node.op):
        error = seen.rows - np.rint(seen.rows / fixed.scale) * fixed.scale
        if np.square(error).sum() <= _MOST_NOISE * np.square(seen.rows).sum():
            return None
        return f"round away values that are at most {seen.magnitudes.max():.2g}"
    if not (quantization := ranges.quantization(node.output)):
        return None
    if node.op is ops.Concat:
        parts = {
            repr(value.name): part.magnitudes.max()
            for value in node.inputs
            if (part := model.bounded(value))
        }
        fewest_steps, fewest_parts = 4, 1.0
    elif node.op in _CAN_MIX_RANGES and seen.count >= FEWEST_ROWS:
        parts = {f"channel {index}": size for index, size in enumerate(seen.magnitudes)}
        fewest_steps, fewest_parts = 2, FEWEST_LOST_SHARE * len(parts)
    else:
        return None
    step = quantization.scale
    lost = [part for part, size in parts.items() if step * 1e-6 < size < step * fewest_steps]
    if len(lost) < max(fewest_parts, 1):
        return None
    return f"erase {lost[0]} (at most {parts[lost[0]]:.2g}, in steps of {step:.2g})"
