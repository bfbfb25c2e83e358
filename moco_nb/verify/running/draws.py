"""Gives both models the same random draws: the interpreter's stand-ins.

A source's runtime is fed them, in place of what its random nodes give. A result runs from a copy of
its file in which they are computed where the draws were.
"""

from __future__ import annotations

from moco_nb.canonical import Builder, ops
from moco_nb.canonical.draws import draws_in, live_draws
from moco_nb.ir import Graph, Node, Value
from moco_nb.options import Options
from moco_nb.rewrite import Log
from moco_nb.targets.profile import Profile
from moco_nb.targets.tflite.draws import OPERATORS

NOTE = "Both models were given the same fixed numbers in place of their random draws."
_DRAWS = {operator: op for op, operator in OPERATORS.items()} | {
    op.name + suffix: op for op in (ops.RandomUniform, ops.RandomNormal) for suffix in ("", "Like")
}
"""The Canonical op behind each of the targets' operators."""


def drawing_nodes(graph: Graph) -> list[Node]:
    """The nodes of an imported graph whose draws an output depends on."""
    needed = set(live_draws(graph))
    return [node for node in graph.nodes if needed and needed.intersection(draws_in([node]))]


def with_stand_ins(graph: Graph, profile: Profile, options: Options) -> Graph:
    """A final graph with no random operator. Gives this graph if it has none."""
    if _DRAWS.keys().isdisjoint(op.name for op in graph.ops):
        return graph
    passes = profile.format.passes(profile, options._replace(opset=graph.opset))
    legalize = next(each for each in passes if each.name == "legalize")
    return legalize.run(_with_canonical_stand_ins(graph), Log())


def _with_canonical_stand_ins(graph: Graph) -> Graph:
    nodes: list[Node] = []
    for node in graph.map_regions(_with_canonical_stand_ins).nodes:
        if node.op.name not in _DRAWS:
            nodes.append(node)
            continue
        b = Builder(node.name)
        numbers = b.identity(b.build(Builder.stand_in, _DRAWS[node.op.name], _shape(b, node)))
        nodes += [each for each in b.nodes[:-1] if not each.output.const]
        nodes.append(Node(ops.Identity, b.nodes[-1].inputs, node.outputs, name=numbers.name))
    return graph.replace(nodes=nodes)


def _shape(b: Builder, node: Node) -> Value:
    if node.output.is_static:
        return b.vector(node.output.static_shape)
    return b.shape(node.inputs[0]) if node.op.name.endswith("Like") else b.const(node.inputs[0])
