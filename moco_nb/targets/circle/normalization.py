"""The normalisations that Circle has as one operator, and TFLite does not."""

from __future__ import annotations

from moco_nb.canonical import ops
from moco_nb.dialects.circle.dialect import circle
from moco_nb.ir import Value
from moco_nb.rewrite import Match, Replacement, RulePass
from moco_nb.targets.legalizer import Rules

rules = Rules()
fuse_instance_norm = RulePass("fuse_instance_norm", "Makes INSTANCE_NORM of a spatial LayerNorm.")


@fuse_instance_norm.rule(ops.LayerNorm)
def instance_norm(m: Match) -> Replacement:
    """The scale and the offset may vary only by channel."""
    x, scale, offset = m.inputs
    if x.dtype != "float32" or x.rank != 4 or m.attrs["axes"] != (1, 2):
        return None
    vectors = _by_channel(m, scale, 1.0), _by_channel(m, offset, 0.0)
    if not all(vectors):
        return m.fail("its scale or offset varies by more than the channel")
    return m.become(circle["INSTANCE_NORM"], x, *vectors, epsilon=m.attrs["epsilon"])


@rules.kernel({ops.RMSNorm: "RMS_NORM"})
def rms_normalization(m: Match) -> Replacement:
    """The kernel normalises the last axis, at rank 3 or 4."""
    b, (x, scale) = m.b, m.inputs
    is_last = m.attrs["axes"] == (x.rank - 1,) and x.type.size
    if not is_last or not (vector := _by_channel(m, scale, 1.0)):
        return None
    if x.rank < 3:
        return b.reshape(m.redo(b.at_rank(x, 3), vector, axes=(2,)), x.static_shape)
    return m.become(circle["RMS_NORM"], x, vector, epsilon=m.attrs["epsilon"])


def _by_channel(m: Match, given: Value | None, neutral: float) -> Value | None:
    """A scale or an offset as a vector along the last axis, unless it varies along another."""
    given = given or m.b.const(neutral)
    if any(size != 1 for size in given.shape[:-1]):
        return None
    return m.b.broadcast_to(m.b.reshape(given, [-1]), [m.output.static_dim(-1)])
