"""Chooses the sizes that a file states for a dynamic shape."""

from __future__ import annotations

import operator
from collections.abc import Iterator

from moco_nb.canonical import Builder, ops
from moco_nb.errors import MALFORMED, MocoError
from moco_nb.ir import Dim, Graph, Node, Sym, TensorType, Value
from moco_nb.rewrite import Log
from moco_nb.rewrite.passes import graph_pass
from moco_nb.targets.tflite.movement import mirrors_twice

_LIKELY_SIZES = (2, 4, 8, 16, 32, 64, 128, 224, 256, 512, 3, 6, 12, 28, 96, 299, 1024, 16384)


@graph_pass("Finds small values of the open sizes at which every op can run.")
def choose_placeholder_sizes(graph: Graph, log: Log) -> Graph:
    """The runtime prepares every operator at the sizes in the file, before any is resized."""
    open_sizes = {d for value in graph.inputs for d in value.type.shape or () if isinstance(d, Sym)}
    if not open_sizes or _has_only_open_batches(graph):
        return graph
    for chosen in _candidates(graph, open_sizes):
        if (sizes := _resulting_sizes(graph, chosen)) is not None:
            return graph if set(sizes.values()) == {1} else graph.replace(placeholder_sizes=sizes)
    return graph


def _has_only_open_batches(graph: Graph) -> bool:
    """Whether only batch sizes are dynamic and no other size follows from them. Then 1 will do."""
    batches = {value.shape[0] for value in graph.inputs if len(value.type.shape or ()) > 1}
    return graph.ops.isdisjoint([ops.UpdateSlice, ops.TopK]) and all(
        isinstance(size, int) or (size in batches and axis == 0)
        for value in (*graph.inputs, *graph.producers)
        for axis, size in enumerate(value.type.shape or ())
    )


def _candidates(graph: Graph, open_sizes: set[Sym]) -> Iterator[dict[Dim, int]]:
    batches = {value.shape[0] for value in graph.inputs if value.type.shape}
    yield dict.fromkeys(open_sizes, 1)
    for kept_at_one in (batches, set()):
        for size in _LIKELY_SIZES if open_sizes - kept_at_one else ():
            yield {dim: 1 if dim in kept_at_one else size for dim in open_sizes}


def _resulting_sizes(graph: Graph, chosen: dict[Dim, int]) -> dict[Dim, int] | None:
    """Every open size that follows from the inputs', or None if the graph cannot run at them."""

    def fixed(type_: TensorType) -> TensorType:
        shape = type_.shape and tuple([chosen.get(dim, dim) for dim in type_.shape])
        return TensorType.of(type_.dtype, shape, type_.quantization)

    try:
        trial = Builder().replay(graph, [Value(fixed(value.type)) for value in graph.inputs])
    except (MocoError, *MALFORMED):
        return None
    sizes = dict(chosen)
    for node, twin in zip(graph.nodes, trial.nodes):
        if _needs_more_room(twin):
            return None
        for value, other in zip(node.outputs, twin.outputs):
            pairs = zip(value.type.shape or (), other.type.shape or ())
            sizes |= {dim: n for dim, n in pairs if isinstance(dim, Sym) and isinstance(n, int)}
    return None if 0 in sizes.values() else sizes


def _needs_more_room(node: Node) -> bool:
    """Whether a kernel would reject these sizes as it is prepared, though inference does not."""
    if node.op not in (ops.Pad, ops.UpdateSlice, ops.TopK):
        return False
    x, second = node.inputs[:2]
    if not (x.is_static and second.is_static and node.output.is_static):
        return False
    if node.op is ops.Pad:
        return bool(second.const) and mirrors_twice(x, second, node.attrs["mode"])
    inner = second if node.op is ops.UpdateSlice else node.output
    return any(map(operator.gt, inner.static_shape, x.static_shape))
