"""Random draws."""

from __future__ import annotations

import zlib

from moco_nb.canonical import Builder, ops
from moco_nb.canonical.registry import Ints
from moco_nb.ir import Value
from moco_nb.rewrite import Replacement
from moco_nb.targets.legalizer import Rules, TargetMatch

rules = Rules()
_WHOLE_IN_FLOAT32 = 2**24


@rules.rule(ops.RandomUniform, ops.RandomNormal)
def draw(m: TargetMatch, b: Builder, shape: Value, *, seeds: Ints) -> Replacement:
    """A pair of seeds is hashed, since onnxruntime's series from small seeds are correlated."""
    if len(seeds) > 1:
        seeds = (zlib.crc32(repr(seeds).encode()) % _WHOLE_IN_FLOAT32,)
    seeded = {"seed": float(seeds[0])} if seeds else {}
    if m.output.is_static and m.output.rank:
        return m.write(m.node.op.name, shape=m.output.static_shape, **seeded)
    return m.write(f"{m.node.op.name}Like", b.fill(shape, 0.0), **seeded)
