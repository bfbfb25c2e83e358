"""Exact float64 in TFLite, which can store and cast it but has next to no kernels for it.

Arithmetic is done in integers where that provably gives the same numbers. Ops that move, compare
or round are done on the bits. Whatever is left is refused.
"""

from __future__ import annotations

from collections.abc import Sequence

from moco_nb.canonical import CANONICAL, Builder, ops
from moco_nb.errors import NeedsFloat64
from moco_nb.ir import Graph, Node, Op, Value
from moco_nb.options import Options
from moco_nb.passes.narrowing import TAKE_ANY_FLOAT, dependence, is_float64
from moco_nb.rewrite import Log, Match, Replacement, RulePass
from moco_nb.targets.profile import Profile
from moco_nb.targets.tflite.float64.bits import AS_THEY_ARE, on_bits
from moco_nb.targets.tflite.float64.fixed_point import FixedPoint
from moco_nb.targets.tflite.float64.soft_float import SoftFloat

_REFUSED = Op("moco", "Refused")
_refusals = RulePass("refusals", "Marks the float64 ops that are left as blockers.")


@_refusals.rule(*set(CANONICAL.values()).difference(AS_THEY_ARE, TAKE_ANY_FLOAT, [ops.Cast]))
def refuse_float64(m: Match) -> Replacement:
    """The op is set aside, or the legalizer would decompose it and blame its parts."""
    if not any(map(is_float64, m.inputs)):
        return None
    results = m.become(_REFUSED, *m.inputs)
    m.b.nodes[-1].blocker = NeedsFloat64(f"the target cannot compute {m.node.op.name} in float64")
    return results


def _in_integers(graph: Graph, fixed_point: FixedPoint, soft_float: SoftFloat) -> Graph:
    """Rewrites float64 arithmetic node by node, in fixed point or else in soft float.

    A rewrite may emit nodes that only later ones turn out to use, which a RulePass would drop. The
    graph's values stay the same objects, so that facts about them can be kept in a dict.
    """

    def with_regions_rewritten(node: Node) -> Node:
        """Nothing bounds a loop's state, so only its invariants bring their facts along."""
        unchanging = node.inputs[1 if node.op is ops.If else len(node.outputs) :]
        for region in node.regions:
            for outer, inner in zip(reversed(unchanging), reversed(region.inputs)):
                soft_float.carry([outer], inner)
        new = node.map_regions(lambda region: _in_integers(region, fixed_point, soft_float))
        if node.op is ops.If:
            for result, *choices in zip(node.outputs, *[r.outputs for r in node.regions]):
                soft_float.carry(choices, result)
        return new

    def rewritten(b: Builder, node: Node) -> Sequence[Value] | None:
        return fixed_point.rewrite(b, node) or soft_float.rewrite(b, node)

    b = Builder()
    for node in graph.nodes:
        b.name, b.origin = node.name, node.origin
        if node.op in (ops.If, ops.While):
            b.nodes.append(with_regions_rewritten(node))
        elif node.op.is_canonical and (results := b.build(rewritten, node)):
            for new, old in zip(results, node.outputs, strict=True):
                b.nodes.append(Node(ops.Identity, (new,), (old,), name=b.name, origin=b.origin))
        else:
            b.nodes.append(node)
    computed = [node for node in b.nodes if not all(value.const for value in node.outputs)]
    return graph.replace(nodes=computed).pruned()


def in_other_dtypes(graph: Graph, profile: Profile, options: Options) -> Graph:
    """The graph with its float64 ops computed exactly in other dtypes, or marked as refused."""
    fixed = FixedPoint()
    graph = _in_integers(graph, fixed, SoftFloat(dependence(graph).on_data, fixed.exact))
    return _refusals.run(on_bits(profile, options).run(graph, Log()), Log())
