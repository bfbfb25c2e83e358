"""Branches and loops. Their regions are legalized before they are."""

from __future__ import annotations

from moco_nb.canonical import Builder, ops
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.dialects.tfl.legalize.boundary import copy_when_run, shape_of, with_own_outputs
from moco_nb.dialects.tfl.legalize.kernels import legalize
from moco_nb.ir import Graph, Value
from moco_nb.rewrite import Match, Replacement


@legalize.rule(ops.If)
def branch(m: Match) -> Replacement:
    """IF redirects a branch's outputs as it runs, and so would miss one that was computed early."""
    regions = tuple([with_own_outputs(r, copy_when_run, _known_early(r)) for r in m.node.regions])
    return m.b.emit_typed(tfl["IF"], m.inputs, {}, [v.type for v in m.node.outputs], regions)


def _known_early(region: Graph) -> set[Value]:
    """What depends only on shapes and constants, which LiteRT may compute as it prepares."""
    early: set[Value] = set()
    for node in region.nodes:
        if node.op is tfl["SHAPE"] or all(v.const or v in early for v in node.inputs if v):
            early.update(node.outputs)
    return early


@legalize.rule(ops.While)
def loop(m: Match) -> Replacement:
    """WHILE has no invariants, so the body passes them on as state."""
    condition, body = (with_own_outputs(region, copy_when_run) for region in m.node.regions)
    b, count = Builder(m.node.name, m.node.origin), len(body.outputs)
    state = [_visibly_resized(b, *pair) for pair in zip(body.inputs, body.outputs)]
    body = Graph(body.inputs, [*body.nodes, *b.nodes], [*state, *body.inputs[count:]])
    types = [value.type for value in (*m.node.outputs, *m.inputs[count:])]
    return m.b.emit_typed(tfl["WHILE"], m.inputs, {}, types, (condition, body))[:count]


def _visibly_resized(b: Builder, before: Value, after: Value) -> Value:
    """WHILE overlooks a first size that goes from 0 to 1 or back, unless its body is dynamic."""
    old, new = before.type.shape, after.type.shape
    if old is not None and new is not None and old[:1] == new[:1]:
        return after
    sizes = copy_when_run(b, shape_of(b, after))
    return b.emit_typed(tfl["RESHAPE"], [after, sizes], {}, [after.type])[0]
