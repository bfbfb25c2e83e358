"""The rules for nodes that need no operator of their own, in any format."""

from __future__ import annotations

from moco_nb.canonical import Trait, ops, ops_with
from moco_nb.ir.dtypes import FLOATS
from moco_nb.rewrite import Match, Replacement
from moco_nb.targets.legalizer import Rules

rules = Rules()


@rules.rule(ops.Identity, *ops_with(Trait.ROUNDING))
def identity(m: Match) -> Replacement:
    """Rounding does not change an integer either."""
    return m.inputs if m.node.op is ops.Identity or m.output.dtype not in FLOATS else None


@rules.rule(ops.NonZero)
def nonzero_of_scalar(m: Match) -> Replacement:
    """The operators need an axis. A scalar's result has one row or none, and no columns."""
    b, (x,) = m.b, m.inputs
    return b.slice_axis(m.redo(b.reshape(x, [1])), 1, 0, 0) if x.type.shape == () else None
