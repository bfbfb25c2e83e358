"""Rewrites that pay only once the target's layout is known."""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import ops
from moco_nb.passes.layers import with_scaled_inputs
from moco_nb.passes.matching import at_hand, is_finite, is_float, with_constant
from moco_nb.passes.movement import moves_only_units, reshape_to
from moco_nb.passes.windows import absorbed_zeros
from moco_nb.rewrite import Match, Replacement, RulePass
from moco_nb.rewrite.forms import with_unit_height

tune_for_layout = RulePass("tune_for_layout", "Picks the forms that the target runs fastest.")
_SAFE_SCALES = 1e-6, 1e6


@tune_for_layout.rule(ops.Transpose)
def only_unit_axes_move(m: Match) -> Replacement:
    x = m.inputs[0]
    return (
        reshape_to(m.b, x, m.output.shape) if moves_only_units(x.shape, m.attrs["perm"]) else None
    )


@tune_for_layout.rule(ops.Conv, ops.TransposedConv, ops.MaxPool, ops.AvgPool)
def lift_to_two_dimensions(m: Match) -> Replacement:
    """Channels-last runtimes have no 1-D kernels. The reshapes between layers then cancel."""
    return with_unit_height(m) if m.attrs["channels_last"] and m.output.rank == 3 else None


@tune_for_layout.rule(ops.MaxPool)
def zeros_around_rectified_input(m: Match) -> Replacement:
    """Zeros cannot win a maximum of values that are not negative, so they are plain padding."""
    pad = m.sole_producer(0, ops.Pad)
    if m.attrs["channels_last"] or not pad or not m.producer(pad.inputs[0], ops.Relu):
        return None
    padding = absorbed_zeros(m, pad)
    if (
        not padding
        or set(m.attrs["dilations"]) != {1}
        or max(map(max, padding)) >= min(m.attrs["kernel"])
    ):
        return None
    return m.redo(pad.inputs[0], padding=tuple(padding))


@tune_for_layout.rule(ops.Conv)
def scale_before_relu(m: Match) -> Replacement:
    """relu(a * x + b) is a * relu(x + b / a) for positive a, and the weights can take the a.

    This is a batch norm that no earlier layer can absorb, as after a concat. Channels-first
    runtimes have a batch-norm kernel that is faster still.
    """
    relu = m.sole_producer(0, ops.Relu) if m.attrs["channels_last"] and is_float(m.output) else None
    add = relu and m.sole_producer(relu.inputs[0], ops.Add)
    shift = with_constant(add) if add else None
    mul = m.sole_producer(shift[0], ops.Mul) if shift else None
    if not shift or not mul or not (scaled := with_constant(mul)) or m.output.dtype != "float32":
        return None
    x, factor = scaled
    array = at_hand(factor)
    if array is None or not np.array_equal(array, array.clip(*_SAFE_SCALES)):
        return None
    offset = shift[1] / factor
    if not offset.const or not is_finite(offset):
        return None
    return with_scaled_inputs(m, m.b.relu(x + offset), factor)
