"""Computes dynamic shapes straight from the shapes of the graph's inputs.

Then no inner tensor is read for its shape alone, which would keep it from being fused.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import reduce
from itertools import groupby

from moco_nb.canonical import Builder, ops
from moco_nb.ir import Dim, Graph, Sym, Value, dims
from moco_nb.rewrite import Match, Replacement, RulePass

fold_shapes = RulePass(
    "fold_shapes", "Reads dynamic sizes from the inputs' shapes.", lambda g: ops.ShapeOf in g.ops
)
Places = dict[Dim, tuple[Value, int]]


def _input_axes(graph: Graph) -> Places:
    """For each dynamic size of an input, the first input and axis that have it."""
    places: Places = {}
    for value in graph.inputs:
        for axis, dim in enumerate(value.type.shape or ()):
            if isinstance(dim, Sym):
                places.setdefault(dim, (value, axis))
    return places


def _can_read(places: Places, size: Dim | None, with_arithmetic: bool) -> bool:
    """Whether it is a number, an input's size, their broadcast, or if allowed their polynomial."""
    if not isinstance(size, Sym):
        return size is not None
    if size in places or places.keys() >= dims.broadcast_parts(size):
        return True
    return with_arithmetic and all(symbol in places for symbol in dims.symbols_in(size))


def _read(b: Builder, places: Places, sizes: Sequence[Dim], like: Value) -> Value:
    """The sizes, with the dtype and the rank of `like`."""

    def source_of(size: Dim) -> object:
        return None if isinstance(size, int) else places.get(size, (size,))[0]

    def gathered(run: Sequence[Dim]) -> Value:
        x, axes = places[run[0]][0], [places[size][1] for size in run]
        return b.gather(b.shape(x, like.dtype), axes if like.rank else axes[0])

    parts = []
    for source, run in [(source, list(run)) for source, run in groupby(sizes, source_of)]:
        if isinstance(source, Sym) and dims.symbols_in(source) != [source]:
            symbols = dims.symbols_in(source)
            known = {size: gathered([size]) for size in places if size in symbols}
            parts += [dims.evaluated(source, known)] * len(run)
        elif isinstance(source, Sym):
            values = [gathered([part]) for part in places if part in dims.broadcast_parts(source)]
            parts += [reduce(lambda x, y: b.where(b.equal(x, 1), y, x), values)] * len(run)
        else:
            parts.append(gathered(run) if source else b.const(run, like.dtype))
    return b.concat(parts, 0)


@fold_shapes.rule()
def read_from_inputs(m: Match) -> Replacement:
    """Replaces shape arithmetic whose every element inference has traced to an input's size."""
    if len(m.node.outputs) != 1 or m.output.elements is None or m.output.rank > 1:
        return None
    if m.node.op is ops.ShapeOf and m.inputs[0] in m.graph.inputs:
        return None
    places, sizes = m.cached(_input_axes, m.graph), m.output.elements.ravel().tolist()
    emitted, results = m.cached(set[Value]), m.cached(dict[Hashable, Value])
    is_shape = m.node.op is ops.ShapeOf  # Other nodes do their own arithmetic on what it gives.
    if m.output in emitted or not all(_can_read(places, size, is_shape) for size in sizes):
        return None
    # Every layer of a transformer asks for the same sizes. A result that nothing uses is gone.
    key = m.graph, m.output.dtype, m.output.rank, *sizes
    if key not in results or not m.uses(results[key]):
        results[key] = _read(m.b, places, sizes, m.output)
        emitted.update(node.output for node in m.b.nodes)
    return results[key]
