"""Branches and loops. Their regions are legalized before they are."""

from __future__ import annotations

from moco_nb.canonical import ops
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.dialects.tfl.legalize.boundary import with_own_outputs
from moco_nb.dialects.tfl.legalize.kernels import legalize
from moco_nb.rewrite import Match, Replacement


@legalize.rule(ops.If)
def branch(m: Match) -> Replacement:
    regions = tuple(map(with_own_outputs, m.node.regions))
    return m.b.emit_typed(tfl["IF"], m.inputs, {}, [v.type for v in m.node.outputs], regions)


@legalize.rule(ops.While)
def loop(m: Match) -> Replacement:
    """WHILE has no invariants, so the body passes them on as state."""
    (condition, body), count = m.node.regions, len(m.node.outputs)
    body = with_own_outputs(body)
    body = body.replace(outputs=body.outputs + body.inputs[count:], output_names=None)
    types = [value.type for value in (*m.node.outputs, *m.inputs[count:])]
    regions = with_own_outputs(condition), body
    return m.b.emit_typed(tfl["WHILE"], m.inputs, {}, types, regions)[:count]
