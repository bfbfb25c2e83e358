"""The float64 ops whose decompositions would not keep float64's digits."""

from __future__ import annotations

import math

from moco_nb.canonical import ops
from moco_nb.errors import NeedsFloat64
from moco_nb.rewrite import Match, Replacement
from moco_nb.targets.legalizer import Rules, TargetMatch

rules = Rules()


@rules.rule(ops.Conv, ops.TransposedConv, ops.NonMaxSuppression)
@rules.rule(ops.Erf, ops.Erfc, ops.Atan, ops.Asin, ops.Acos)
def refuse_float64(m: TargetMatch) -> Replacement:
    """These have no float64 kernel, and no decomposition that is as exact as one."""
    if m.inputs[0].dtype == "float64":
        raise NeedsFloat64(f"{m.profile.runtime} cannot compute {m.node.op.name} in float64")
    return None


@rules.rule(ops.Log1p)
def log1p_in_float64(m: Match) -> Replacement:
    """The decomposition's series has float32's digits. This is Goldberg's (1991) Theorem 4."""
    b, (x,) = m.b, m.inputs
    if x.dtype != "float64":
        return None
    rounded = x + 1
    corrected = b.log(rounded) * (x / (rounded - 1))
    return b.where(b.logical_or(b.equal(rounded, 1), b.equal(x, math.inf)), x, corrected)
