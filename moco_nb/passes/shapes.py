"""Shape arithmetic that stays open, computed straight from the inputs' shapes."""

from __future__ import annotations

from collections.abc import Container, Sequence
from functools import reduce
from itertools import groupby

from moco_nb.canonical import ops
from moco_nb.ir import Dim, Graph, Sym, Value, dims
from moco_nb.rewrite import GraphPass, Log, Match, Replacement, RulePass


def _fold_shapes(graph: Graph, log: Log) -> Graph:
    """Then no inner tensor is read for its shape alone, which would keep it from being fused."""
    if ops.ShapeOf not in graph.ops:
        return graph
    made: set[Value] = set()
    holders: dict[Graph, dict[Dim, tuple[Value, int]]] = {}
    sweep = RulePass("fold_shapes", "")

    @sweep.rule()
    def read_from_inputs(m: Match) -> Replacement:
        if len(m.node.outputs) != 1 or m.output.elements is None or m.output in made:
            return None
        if m.output.rank > 1 or (m.node.op is ops.ShapeOf and m.inputs[0] in m.graph.inputs):
            return None
        if m.graph not in holders:
            holders[m.graph] = _open_sizes(m.graph)
        holder, sizes, dtype = holders[m.graph], m.output.elements.ravel().tolist(), m.output.dtype
        if not all(isinstance(size, int) or _is_held(size, holder) for size in sizes):
            return None

        def read(run: Sequence[Dim]) -> Value:
            x, axes = holder[run[0]][0], [holder[size][1] for size in run]
            return m.b.gather(m.b.shape(x, dtype), axes if m.output.rank else axes[0])

        def broadcast(size: Sym) -> Value:
            in_order = [part for part in reversed(holder) if part in dims.broadcast_parts(size)]
            read_sizes = [read([part]) for part in in_order]
            return reduce(lambda one, other: m.b.where(m.b.equal(one, 1), other, one), read_sizes)

        def group(size: Dim) -> object:
            return None if isinstance(size, int) else holder.get(size, (size,))[0]

        parts = []
        for source, run in [(source, list(run)) for source, run in groupby(sizes, group)]:
            if isinstance(source, Sym):
                parts += [broadcast(source)] * len(run)
            else:
                parts.append(read(run) if source else m.b.const(run, dtype))
        result = m.b.concat(parts, 0)
        made.update(node.output for node in m.b.nodes)
        return result

    return sweep.run(graph, log)


def _is_held(size: Sym | None, holder: Container[Dim]) -> bool:
    """Whether an input has this size, or inputs have the sizes whose broadcast it is."""
    return size is not None and (
        size in holder or all(part in holder for part in dims.broadcast_parts(size))
    )


def _open_sizes(graph: Graph) -> dict[Dim, tuple[Value, int]]:
    """For each open size of an input, the first input and axis that have it."""
    return {
        dim: (value, axis)
        for value in reversed(graph.inputs)
        for axis, dim in enumerate(value.type.shape or ())
        if not isinstance(dim, int)
    }


fold_shapes = GraphPass("fold_shapes", "Reads open sizes from the inputs' shapes.", _fold_shapes)
