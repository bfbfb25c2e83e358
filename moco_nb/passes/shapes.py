"""Computes dynamic shapes straight from the shapes of the graph's inputs.

Then no inner tensor is read for its shape alone, which would keep it from being fused.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import groupby

from moco_nb.canonical import Builder, ops
from moco_nb.ir import Dim, Graph, Sym, Value, dims
from moco_nb.rewrite import Match, Replacement, RulePass

fold_shapes = RulePass(
    "fold_shapes", "Reads dynamic sizes from the inputs' shapes.", lambda g: ops.ShapeOf in g.ops
)


class _InputSizes:
    """Reads dynamic sizes from the shapes of one graph's inputs."""

    def __init__(self, graph: Graph) -> None:
        self._places: dict[Dim, tuple[Value, int]] = {}
        """For each dynamic size of an input, the first input and axis that have it."""
        self.results: dict[tuple[object, ...], Value] = {}
        """The sizes that have been read, by their dtype, rank and elements."""
        self.emitted: set[Value] = set()
        for value in graph.inputs:
            for axis, dim in enumerate(value.type.shape or ()):
                if isinstance(dim, Sym):
                    self._places.setdefault(dim, (value, axis))

    def can_read(self, size: Dim | None) -> bool:
        """Whether it is a number, an input's size, or the broadcast of inputs' sizes."""
        if not isinstance(size, Sym):
            return size is not None
        return size in self._places or self._places.keys() >= dims.broadcast_parts(size)

    def read(self, b: Builder, sizes: Sequence[Dim], like: Value) -> Value:
        """The sizes, with the dtype and the rank of `like`."""

        def source_of(size: Dim) -> object:
            return None if isinstance(size, int) else self._places.get(size, (size,))[0]

        parts = []
        for source, run in [(source, list(run)) for source, run in groupby(sizes, source_of)]:
            if isinstance(source, Sym):
                parts += [self._broadcast(b, source, like)] * len(run)
            else:
                parts.append(self._gathered(b, run, like) if source else b.const(run, like.dtype))
        return b.concat(parts, 0)

    def _gathered(self, b: Builder, sizes: Sequence[Dim], like: Value) -> Value:
        x, axes = self._places[sizes[0]][0], [self._places[size][1] for size in sizes]
        return b.gather(b.shape(x, like.dtype), axes if like.rank else axes[0])

    def _broadcast(self, b: Builder, size: Sym, like: Value) -> Value:
        parts = dims.broadcast_parts(size)
        values = [self._gathered(b, [part], like) for part in self._places if part in parts]
        return reduce(lambda one, other: b.where(b.equal(one, 1), other, one), values)


@fold_shapes.rule()
def read_from_inputs(m: Match) -> Replacement:
    """Replaces shape arithmetic whose every element inference has traced to an input's size."""
    if len(m.node.outputs) != 1 or m.output.elements is None or m.output.rank > 1:
        return None
    if m.node.op is ops.ShapeOf and m.inputs[0] in m.graph.inputs:
        return None
    reader, sizes = m.cached(_InputSizes, m.graph), m.output.elements.ravel().tolist()
    if m.output in reader.emitted or not all(map(reader.can_read, sizes)):
        return None
    # Every layer of a transformer asks for the same sizes. A result that nothing uses is gone.
    key = m.output.dtype, m.output.rank, *sizes
    if key not in reader.results or not m.uses(reader.results[key]):
        reader.results[key] = reader.read(m.b, sizes, m.output)
        reader.emitted.update(node.output for node in m.b.nodes)
    return reader.results[key]
