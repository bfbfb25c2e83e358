"""Exact float64 in TFLite, which can store and cast it but has next to no kernels for it.

Arithmetic is done in integers where that provably gives the same numbers. Ops that move, compare
or round are done on the bits. Whatever is left is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from moco_nb.canonical import Builder, ops
from moco_nb.dialects.common.narrowing import TAKE_ANY_FLOAT, dependence, has_float64, is_float64
from moco_nb.dialects.tfl.legalize.float64.fixed_point import FixedPoint
from moco_nb.dialects.tfl.legalize.float64.selection import AS_THEY_ARE, selections
from moco_nb.dialects.tfl.legalize.float64.soft_float import SoftFloat
from moco_nb.errors import NeedsFloat64
from moco_nb.ir import Graph, Node, Op, Value
from moco_nb.rewrite import GraphPass, Log, Match, Replacement, RulePass

_REFUSED = Op("moco", "Refused")
_refusals = RulePass("refusals", "")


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


def _keep_exact(graph: Graph, _: Log) -> Graph:
    if not has_float64(graph):
        return graph
    fixed_point = FixedPoint()
    soft_float = SoftFloat(dependence(graph).on_data, fixed_point.exact)

    def in_integers(b: Builder, node: Node) -> Sequence[Value] | None:
        return fixed_point.rewrite(b, node) or soft_float.rewrite(b, node)

    # These steps are logged together, as one rewrite of the whole graph.
    return _refusals.run(selections.run(_recomputed(graph, in_integers), Log()), Log())


def _recomputed(graph: Graph, rewrite: Callable[[Builder, Node], Sequence[Value] | None]) -> Graph:
    """Offers each node to `rewrite`, which may emit nodes that only later rewrites turn out to use.

    The graph's values stay the same objects, so that facts about them can be kept in a dict.
    """
    b = Builder()
    for node in graph.nodes:
        b.name, b.origin = node.name, node.origin
        if node.regions and node.op.is_canonical:
            b.nodes.append(
                node.replace(regions=tuple([_recomputed(r, rewrite) for r in node.regions]))
            )
        elif node.op.is_canonical and (results := rewrite(b, node)):
            b.nodes += [
                Node(ops.Identity, (new,), (old,), name=node.name, origin=node.origin)
                for new, old in zip(results, node.outputs, strict=True)
            ]
        else:
            b.nodes.append(node)
    computed = [node for node in b.nodes if not all(value.const for value in node.outputs)]
    return graph.replace(nodes=computed).pruned()


keep_float64_exact = GraphPass(
    "keep_float64_exact", "Computes float64 exactly in other dtypes, or refuses it.", _keep_exact
)
