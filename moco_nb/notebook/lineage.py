"""Follows a node through a conversion, forwards from the source or back from the result."""

from __future__ import annotations

from collections.abc import Iterator, Set
from typing import NamedTuple

from moco_nb.errors import UsageError, suggestion
from moco_nb.ir import Graph, Node, Op, Value
from moco_nb.ir.dims import plain_shape
from moco_nb.ir.graph import source_names
from moco_nb.notebook.facts import graphs_in
from moco_nb.notebook.outline import spellings
from moco_nb.notebook.rows import ValueNames, input_op
from moco_nb.rewrite import History, Rewrite

_SPARE_PARTS = ("Identity", "Refused")
"""What lowering makes of a node's unused outputs."""


class Trace(NamedTuple):
    stage: str
    name: str
    op: str
    shape: tuple[int | str | None, ...] | None
    dtype: str | None
    change: str
    """One of "source", "kept", "added", "folded" and "removed"."""
    by: str
    """The pass and the rule that made the change."""
    sources: tuple[str, ...]


def _sources_named(graph: Graph, name: str) -> set[str]:
    names = spellings(name)
    found: set[str] = set()
    for _, inner in graphs_in(graph):
        outputs = [v for called, v in zip(inner.output_names, inner.outputs) if called in names]
        for node in inner.nodes:
            if node.name in names or any(v.name in names or v in outputs for v in node.outputs):
                found.update(node.sources)
        for value in inner.constants:
            if value.name in names or value in outputs:
                found.update(source_names(value.origin))
    return found | names.intersection(graph.input_names)


def sources_of(history: History, name: str) -> set[str]:
    """The source nodes behind a name, in the first stage that has it and in the last stage."""
    stages = list(history.stages.values())
    first = next(filter(None, (_sources_named(graph, name) for graph in stages)), None)
    if first is None:
        known = [node.name for graph in (stages[0], stages[-1]) for node in graph.walk()]
        raise UsageError(f"No stage has a node or tensor named {name!r}.{suggestion(name, known)}")
    return first | _sources_named(stages[-1], name)


def descends(node: Node, sources: Set[str]) -> bool:
    return not sources.isdisjoint(node.sources)


def touches(rewrite: Rewrite, sources: Set[str]) -> bool:
    return any(descends(node, sources) for node in (*rewrite.removed, *rewrite.added))


def _key(node: Node) -> tuple[Op, tuple[Value, ...]]:
    """What stays the same when a node is only given new inputs."""
    return node.op, node.outputs


def trace(history: History, name: str) -> Iterator[Trace]:
    sources = sources_of(history, name)
    earlier: set[object] = set()
    for stage, graph in history.stages.items():
        made, dropped = _causes(history, stage, sources)
        names, present = ValueNames(graph), set()
        for key, value, op, origins in _descendants(graph, sources):
            change = "kept" if key in earlier else "folded" if op == "Const" else "added"
            by = "" if key in earlier else made.get(key, "")
            shape, dtype = plain_shape(value.type.shape), value.type.dtype
            change = "source" if stage == "imported" else change
            yield Trace(stage, names[value], op, shape, dtype, change, by, origins)
            present.add(key)
        if earlier and not present:
            yield Trace(stage, name, "", None, None, "removed", dropped, tuple(sorted(sources)))
        earlier = present


def _causes(history: History, stage: str, sources: Set[str]) -> tuple[dict[object, str], str]:
    """The rule that made each node or constant of a stage, and the last to remove a descendant."""
    made: dict[object, str] = {}
    dropped = ""
    for record in history.records:
        for rewrite in record.rewrites if record.stage == stage else ():
            cause = record.name + f": {rewrite.rule}" * (rewrite.rule != record.name)
            for node in rewrite.added:
                made[_key(node)] = cause
                for value in node.inputs:
                    made.setdefault(value, cause)
            for node in rewrite.removed:
                made.update(dict.fromkeys(node.outputs, cause))
            if any(descends(node, sources) for node in rewrite.removed):
                dropped = cause
    return made, dropped


def _descendants(
    graph: Graph, sources: Set[str]
) -> Iterator[tuple[object, Value, str, tuple[str, ...]]]:
    """Each with a key that lasts from stage to stage, its first value, its op and its sources."""
    for value in graph.inputs:
        if value.name in sources:
            yield value.name, value, input_op(graph), (value.name,)
    for _, inner in graphs_in(graph):
        for value in inner.constants:
            if not sources.isdisjoint(origins := source_names(value.origin)):
                yield value, value, "Const", tuple(origins)
        for node in inner.nodes:
            is_spare = node.op.name in _SPARE_PARTS and not inner.use_counts[node.output]
            if node.outputs and not is_spare and descends(node, sources):
                yield _key(node), node.output, node.op.name, tuple(node.sources)
