"""Finds out which known function the small region of a reduction, a scatter or a sort computes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from moco_nb.canonical import Builder, Trait, interpreter, ops, ops_with
from moco_nb.canonical.lowerings.control import Regions
from moco_nb.errors import Unsupported
from moco_nb.ir import Array, Graph, Op, Value
from moco_nb.ir.dtypes import FLOATS, numpy_dtype
from moco_nb.ir.emitter import flattened

REDUCTIONS = {
    ops.Add: ops.ReduceSum, ops.Mul: ops.ReduceProd, ops.Maximum: ops.ReduceMax,
    ops.Minimum: ops.ReduceMin, ops.And: ops.ReduceAll, ops.Or: ops.ReduceAny,
}  # fmt: skip
_ON_ORDER_ALONE = {ops.Identity, ops.Where, ops.And, ops.Or, ops.Not, *ops_with(Trait.COMPARISON)}
_MOST_PROBED = 6


def on_scalars(regions: Regions, dtypes: Sequence[str]) -> Graph:
    """The node's one region in Canonical, for scalars of these dtypes."""
    if len(regions) != 1 or len(regions[0].inputs) != len(dtypes):
        raise Unsupported("its region uses other values than its arguments")
    b = Builder()
    results = b.inline(regions[0], [b.input("", dtype, []) for dtype in dtypes])
    nodes = [node for node in flattened(b.nodes) if not all(y.const for y in node.outputs)]
    graph = Graph(b.inputs, nodes, results).pruned()
    if blocker := next((node.blocker for node in graph.nodes if node.blocker), None):
        raise Unsupported(f"in its region, {blocker}")
    return graph


def combiner(regions: Regions, dtype: str) -> Op | None:
    """The one op that the region applies to its two arguments. Identity stands for the second."""
    graph = on_scalars(regions, [dtype] * 2)

    def source(value: Value) -> Value:
        while (node := graph.producers.get(value)) and node.op is ops.Identity:
            value = node.inputs[0]
        return value

    if len(graph.outputs) != 1 or not (node := graph.producers.get(source(graph.outputs[0]))):
        return ops.Identity if [*map(source, graph.outputs)] == [graph.inputs[1]] else None
    is_plain = node.op in REDUCTIONS and set(map(source, node.inputs)) == set(graph.inputs)
    return node.op if is_plain else None


def behaves_like(graph: Graph, model: Callable[..., Sequence[Array]]) -> bool:
    """Whether a region that only compares and selects gives what `model` does on numbers.

    Such a region depends only on how its arguments are ordered among themselves and against its
    constants, so a few numbers for each try every case.
    """
    constants = [value.array for value in graph.constants if value.dtype != "bool"]
    is_simple = graph.ops <= _ON_ORDER_ALONE and not any(abs(x) > 0 for x in constants)
    read = [value for value in graph.inputs if graph.use_counts[value]]
    if not is_simple or len(read) > _MOST_PROBED:
        return False
    numbers = [_probes(value) if value in read else [0] for value in graph.inputs]
    columns = zip(*itertools.product(*numbers))
    feed = [np.array(x).astype(numpy_dtype(v.dtype)) for x, v in zip(columns, graph.inputs)]
    pairs = zip(interpreter.run(graph, feed), model(*feed), strict=True)
    return all(np.array_equal(*pair) for pair in pairs)


def _probes(value: Value) -> range:
    return range(-2, 3) if value.dtype in FLOATS or value.dtype.startswith("int") else range(3)
