"""Exact float64 in TFLite, which can store and cast it but has next to no kernels for it.

Arithmetic is done in integers where that provably gives the same numbers. Ops that move, compare
or round are done on the bits. Whatever is left is refused.
"""

from __future__ import annotations

from collections.abc import Sequence

from moco_nb.canonical import Builder, ops
from moco_nb.errors import NeedsFloat64
from moco_nb.ir import Graph, Node, Op, Value
from moco_nb.passes.narrowing import TAKE_ANY_FLOAT, dependence, is_float64
from moco_nb.rewrite import Log, Match, Replacement, RulePass
from moco_nb.targets.tflite.float64.fixed_point import FixedPoint
from moco_nb.targets.tflite.float64.selection import AS_THEY_ARE, selections
from moco_nb.targets.tflite.float64.soft_float import SoftFloat

_REFUSED = Op("moco", "Refused")
_refusals = RulePass("refusals", "Marks the float64 ops that are left as blockers.")


@_refusals.rule()
def refuse_float64(m: Match) -> Replacement:
    """The op is set aside, or the legalizer would decompose it and blame its parts."""
    op = m.node.op
    if not op.is_canonical or op in AS_THEY_ARE or op in TAKE_ANY_FLOAT or op is ops.Cast:
        return None
    if not any(map(is_float64, m.inputs)):
        return None
    results = m.become(_REFUSED, *m.inputs)
    m.b.nodes[-1].blocker = NeedsFloat64(f"the target cannot compute {op.name} in float64")
    return results


class _InIntegers:
    """Rewrites float64 arithmetic node by node, in fixed point or else in soft float.

    A rewrite may emit nodes that only later ones turn out to use, which a RulePass would drop. The
    graph's values stay the same objects, so that facts about them can be kept in a dict.
    """

    def __init__(self, on_data: set[Value]) -> None:
        self._fixed_point = FixedPoint()
        self._soft_float = SoftFloat(on_data, self._fixed_point.exact)

    def rewritten(self, graph: Graph) -> Graph:
        """The graph with every node rewritten that can be, in regions too."""
        b = Builder()
        for node in graph.nodes:
            b.name, b.origin = node.name, node.origin
            if node.op in (ops.If, ops.While):
                b.nodes.append(self._with_regions_rewritten(node))
            elif node.op.is_canonical and (results := b.build(self._rewrite, node)):
                b.nodes += [
                    Node(ops.Identity, (new,), (old,), name=node.name, origin=node.origin)
                    for new, old in zip(results, node.outputs, strict=True)
                ]
            else:
                b.nodes.append(node)
        computed = [node for node in b.nodes if not all(value.const for value in node.outputs)]
        return graph.replace(nodes=computed).pruned()

    def _rewrite(self, b: Builder, node: Node) -> Sequence[Value] | None:
        return self._fixed_point.rewrite(b, node) or self._soft_float.rewrite(b, node)

    def _with_regions_rewritten(self, node: Node) -> Node:
        """Nothing bounds a loop's state, so only its invariants bring their facts along."""
        is_branch = node.op is ops.If
        unchanging = node.inputs[1 if is_branch else len(node.outputs) :]
        for region in node.regions:
            for outer, inner in zip(reversed(unchanging), reversed(region.inputs)):
                self._soft_float.carry([outer], inner)
        regions = tuple(map(self.rewritten, node.regions))
        if is_branch:
            for result, *choices in zip(node.outputs, *[r.outputs for r in node.regions]):
                self._soft_float.carry(choices, result)
        return node.replace(regions=regions)


def in_other_dtypes(graph: Graph) -> Graph:
    """The graph with its float64 ops computed exactly in other dtypes, or marked as refused."""
    graph = _InIntegers(dependence(graph).on_data).rewritten(graph)
    return _refusals.run(selections.run(graph, Log()), Log())
