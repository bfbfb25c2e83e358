"""Rewrites on Canonical that pick the forms which a profile lists as fast."""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import ops
from moco_nb.canonical.registry import Ints
from moco_nb.ir import Op, Value
from moco_nb.ir.dtypes import float_limits
from moco_nb.options import Options
from moco_nb.passes.attention import are_plain_scores
from moco_nb.passes.layer_fusion import with_scaled_inputs
from moco_nb.passes.matching import at_hand, is_finite, scalar, with_constant
from moco_nb.passes.movement import moves_only_units, reshape_to
from moco_nb.passes.pointwise import move_pointwise
from moco_nb.passes.windows import absorbed_zeros
from moco_nb.rewrite import Match, Pass, Replacement
from moco_nb.targets.fitting import with_unit_height
from moco_nb.targets.legalizer import Rules
from moco_nb.targets.profile import Profile

rules = Rules()
_tune = rules.as_pass("tune_for_layout", "Picks the forms that the target runs fastest.")
_SAFE_SCALES = 1e-6, 1e6


def kept_whole(profile: Profile, options: Options) -> list[Op]:
    """The composites that have a fast kernel. Integer kernels exist only for their parts."""
    is_fast = {
        ops.RMSNorm: profile.wants("rms_normalization"),
        ops.DynamicQuantize: profile.wants("dynamic_quantization"),
    }
    return [] if options.scheme.activations else [op for op in is_fast if is_fast[op]]


def tuning_passes(profile: Profile, options: Options) -> list[Pass]:
    """The passes that run once the layout is chosen."""
    own = [make(profile, options) for make in profile.rewrites.tuning]
    return [_tune(profile, options), *own, move_pointwise(profile.wants("explicit_padding"))]


@rules.rule(ops.Transpose)
def only_unit_axes_move(m: Match, x: Value, *, perm: Ints) -> Replacement:
    """A transpose that moves only axes of size 1 is a reshape."""
    return reshape_to(m.b, x, m.output.shape) if moves_only_units(x.shape, perm) else None


@rules.optional(ops.Conv, ops.TransposedConv, ops.MaxPool, ops.AvgPool)
def lift_to_two_dimensions(m: Match) -> Replacement:
    """Gives a 1-D layer a height of 1 now, so that the reshapes between layers cancel."""
    return with_unit_height(m) if m.attrs["channels_last"] and m.output.rank == 3 else None


@rules.optional(ops.MaxPool)
def zeros_around_rectified_input(m: Match, *, kernel: Ints, dilations: Ints) -> Replacement:
    """Zeros cannot win a maximum of values that are not negative, so they are plain padding."""
    pad = m.sole_producer(0, ops.Pad)
    if not pad or not m.producer(pad.inputs[0], ops.Relu) or max(dilations) > 1:
        return None
    padding = absorbed_zeros(m, pad)
    if not padding or max(map(max, padding)) >= min(kernel):
        return None
    return m.redo(pad.inputs[0], padding=tuple(padding))


@rules.rule(ops.MaxPool)
def unabsorbed_padding(m: Match) -> Replacement:
    """Changes nothing. It says why a Pad before a pool stays an operator of its own."""
    return m.fail("a pool ignores only its own padding") if m.producer(0, ops.Pad) else None


@rules.optional(ops.Softmax, only=["float32"])
def additive_mask(m: Match) -> Replacement:
    """Attention's masked_fill becomes arithmetic, and only the smaller mask is selected.

    Anywhere but before a softmax, a selection may be there to hide NaN.
    """
    if not (choice := m.sole_producer(0, ops.Where)):
        return None
    is_first, first, second = choice.inputs
    scores, fill = (second, first) if first.const else (first, second)
    is_smaller = scores.shape == m.output.shape != is_first.shape
    if (number := scalar(fill)) is None or not is_smaller or not are_plain_scores(m, scores):
        return None

    def chosen(kept: float, hidden: float) -> Value:
        pair = (hidden, kept) if first.const else (kept, hidden)
        return m.b.where(is_first, *map(m.b.const, pair))

    absorbs_scores = number <= -float_limits("float32").largest
    return m.redo((scores if absorbs_scores else scores * chosen(1.0, 0.0)) + chosen(0.0, number))


@rules.optional(ops.Conv)
def scale_before_relu(m: Match) -> Replacement:
    """relu(a * x + b) is a * relu(x + b / a) for positive a, and the weights can take the a.

    This is a batch norm that no earlier layer can absorb, as after a concat.
    """
    relu = m.sole_producer(0, ops.Relu)
    add = relu and m.sole_producer(relu.inputs[0], ops.Add)
    shift = with_constant(add) if add else None
    mul = m.sole_producer(shift[0], ops.Mul) if shift else None
    if not shift or not mul or not (scaled := with_constant(mul)) or m.output.dtype != "float32":
        return None
    x, factor = scaled
    if (array := at_hand(factor)) is None or not np.array_equal(array, array.clip(*_SAFE_SCALES)):
        return None
    offset = shift[1] / factor
    is_safe = offset.const and is_finite(offset)
    return with_scaled_inputs(m, m.b.relu(x + offset), factor) if is_safe else None
