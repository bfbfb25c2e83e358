"""Normalisation over an image's height and width is one Circle operator."""

from __future__ import annotations

from moco_nb.canonical import ops
from moco_nb.dialects.circle.dialect import circle
from moco_nb.rewrite import Match, Replacement, RulePass

fuse_instance_norm = RulePass("fuse_instance_norm", "Makes INSTANCE_NORM of a spatial LayerNorm.")


@fuse_instance_norm.rule(ops.LayerNorm)
def instance_norm(m: Match) -> Replacement:
    """The scale and the offset may vary only by channel."""
    b, (x, scale, offset) = m.b, m.inputs
    if x.dtype != "float32" or x.rank != 4 or m.attrs["axes"] != (1, 2):
        return None
    channels, vectors = x.static_dim(3), []
    for given, neutral in ((scale, 1.0), (offset, 0.0)):
        vector = given or b.const(neutral)
        if any(size != 1 for size in vector.shape[:-1]):
            return None
        vectors.append(b.broadcast_to(b.reshape(vector, [-1]), [channels]))
    return m.become(circle["INSTANCE_NORM"], x, *vectors, epsilon=m.attrs["epsilon"])
