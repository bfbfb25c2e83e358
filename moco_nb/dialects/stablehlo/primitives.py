"""Finds again the functions that JAX spells out, so that each can have one kernel.

Names and op types suggest which nodes compute one. That proves nothing, so they are also run.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import groupby

import numpy as np

from moco_nb.canonical import Builder, interpreter
from moco_nb.dialects.stablehlo.dialect import stablehlo
from moco_nb.ir import Graph, Node, Value
from moco_nb.ir.constant import unbroadcast

_ERFC = re.compile(r"((?:.*/)?erfc)(?:_\d+)?")
_LOGISTIC = "divide", "add", "exponential", "negate"
"""The ops of 1 / (1 + exp(-x)), from the last."""
_POINTS = np.linspace(-9, 9, 145, dtype=np.float32)


def with_whole_functions(graph: Graph) -> Graph:
    """The graph with one node for each such function. Regions are left as they are."""
    new = {}
    for function, parts in _candidates(graph):
        if x := _argument(parts, function, graph):
            last = parts[-1]
            new[last] = Node(stablehlo[function], (x,), last.outputs, name=last.name)
    return graph.replace(nodes=[new.get(n, n) for n in graph.nodes]).pruned() if new else graph


def _candidates(graph: Graph) -> Iterator[tuple[str, list[Node]]]:
    """Yields a function's op with the nodes, in order, that may compute it."""
    runs = groupby(graph.nodes, lambda node: (found := _ERFC.fullmatch(node.name)) and found[1])
    yield from (("chlo.erfc", list(nodes)) for name, nodes in runs if name)
    for node in graph.nodes:
        chain = [node] * (node.op.name == _LOGISTIC[0])
        while 0 < len(chain) < len(_LOGISTIC):
            earlier = filter(None, map(graph.producers.get, chain[0].inputs))
            found = [each for each in earlier if each.op.name == _LOGISTIC[len(chain)]]
            chain = found[:1] + chain if found else []
        if chain:
            yield "logistic", chain


def _argument(parts: list[Node], function: str, graph: Graph) -> Value | None:
    """The one value of which the nodes compute this function in float32, if they do."""
    scalars = {}
    for x in [x for node in parts for x in node.inputs]:
        is_spread = (spread := graph.producers.get(x)) and "broadcast" in spread.op.name
        if (source := spread.inputs[0] if spread and is_spread else x).const:
            scalars[x] = Value.constant(unbroadcast(source.array).squeeze())
    part = Graph((), [node.with_inputs(scalars) for node in parts], parts[-1].outputs).pruned()
    outer = [x for x in part.use_counts if not x.const and x not in part.producers]
    is_plain = len(outer) == 1 and not any(x.rank for x in scalars.values())
    if not is_plain or parts[-1].output.type.dtype != "float32":
        return None
    b = Builder()
    x = b.input("x", "float32", _POINTS.shape)
    results = [*b.inline(part.replace(inputs=outer), [x]), *b.emit(stablehlo[function], [x])]
    if any(node.blocker for node in b.nodes):
        return None
    got, want = interpreter.run(Graph([x], b.nodes, results), [_POINTS])
    return outer[0] if got.shape == want.shape and np.allclose(got, want, 1e-4, 1e-30) else None
