"""Tells apart the random ops that a graph alone does not: fresh draws, and those of dropout.

A stateless op whose seed comes from a generator gives new numbers on every call. It becomes the op
that does so by itself, and the generator's variable is then not needed.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from moco_nb.dialects.tf import tf
from moco_nb.ir import Graph, Node, Value
from moco_nb.ir.graph import reachable

_STATEFUL = {
    "StatelessRandomUniform": "RandomUniform",
    "StatelessRandomNormal": "RandomStandardNormal",
    "StatelessTruncatedNormal": "TruncatedNormal",
    "StatelessRandomUniformInt": "RandomUniformInt",
    "StatelessMultinomial": "Multinomial",
    "StatelessShuffle": "RandomShuffle",
}
_FLOAT_DRAWS = "RandomUniform", "RandomStandardNormal"
_ON_THE_WAY_TO_A_MASK = "Add", "AddV2", "Mul", "Cast", "Floor", "GreaterEqual"


def with_draws_told_apart(graph: Graph, variables: Iterable[Value]) -> Graph:
    """`variables` are those of the graph. Keras names the ones that its generators advance."""
    if not any("Random" in op.name or op.name.startswith(tuple(_STATEFUL)) for op in graph.ops):
        return graph
    return _rewritten(graph, {value for value in variables if "seed_generator" in value.name})


def _rewritten(graph: Graph, generated: Collection[Value]) -> Graph:
    """`generated` holds the values that change from call to call, whatever the inputs."""
    generated, nodes = set(generated), []
    for node in graph.nodes:
        name = node.op.name.removesuffix("V2")
        if name in _STATEFUL:
            fresh = _as_stateful(node, _STATEFUL[name])
            is_fresh = not generated.isdisjoint(set(node.inputs) - set(fresh.inputs))
            node = fresh if is_fresh or _is_of_dropout(fresh, graph) else node
        if node.regions:
            given = node.inputs[-len(node.regions[0].inputs) :]
            regions = [
                _rewritten(region, [p for p, x in zip(region.inputs, given) if x in generated])
                for region in node.regions
            ]
            node = node.replace(regions=tuple(regions))
        is_source = node.op.name in ("RngReadAndSkip", *_STATEFUL.values())
        if is_source or not generated.isdisjoint(node.inputs):
            generated.update(node.outputs)
        if _is_of_dropout(node, graph):
            attrs = {"dtype": node.attrs["dtype"], "is_uniform": node.op.name == "RandomUniform"}
            node = node.replace(op=tf["_DropoutDraw"], attrs=attrs)
        nodes.append(node)
    return graph.replace(nodes=nodes)


def _as_stateful(node: Node, op: str) -> Node:
    """The node without its seed, which comes after the shape or the data."""
    inputs = node.inputs[: 2 if op == "Multinomial" else 1]
    inputs += node.inputs[-2:] if op == "RandomUniformInt" else ()
    attrs = {key: node.attrs[key] for key in ("dtype", "output_dtype") if key in node.attrs}
    return node.replace(op=tf[op], inputs=inputs, attrs=attrs)


def _is_of_dropout(node: Node, graph: Graph) -> bool:
    """Whether it is named so, or is in one scope with a mask that drops from rescaled data."""
    if node.op.name not in _FLOAT_DRAWS:
        return False
    if "dropout" in node.name.lower():
        return True
    scope = node.name.rpartition("random_uniform")[0].removesuffix("stateless_")

    def readers(value: Value) -> list[Node]:
        return [n for n in graph.consumers.get(value, ()) if n.name.startswith(scope)]

    def onwards(value: Value) -> list[Value]:
        return [n.output for n in readers(value) if n.op.name in _ON_THE_WAY_TO_A_MASK]

    behind = reachable(node.outputs, onwards)
    masks = [value for value in behind if _is_mask(graph.producers[value])]
    others = [x for v in reachable(masks, onwards) for n in readers(v) for x in n.inputs]
    scalings = filter(None, [graph.producers.get(x) for x in others if x not in behind])
    return any(n.op.name in ("Mul", "RealDiv") and n.name.startswith(scope) for n in scalings)


def _is_mask(node: Node) -> bool:
    """A Floor is one only if a keep probability was added after the draw."""
    is_floored_sum = node.op.name == "Floor" and "random_uniform" not in node.inputs[0].name
    return is_floored_sum or node.op.name == "GreaterEqual"
