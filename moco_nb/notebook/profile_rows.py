"""The rows of a profile: each operator's time, with what its node in the graph says of it."""

from __future__ import annotations

from typing import NamedTuple

from moco_nb.ir import Node
from moco_nb.notebook.facts import facts_of
from moco_nb.profiling.matching import Entry
from moco_nb.profiling.measuring import Measurement
from moco_nb.verify.inputs.sizes import Budget, inferred_at


class Row(NamedTuple):
    """A row of the table."""

    op: str
    node: str
    seconds: float
    share: float
    calls: int
    multiply_adds: int | None
    delegated: bool
    partition: int | None
    reason: str
    kernel: str
    note: str
    sources: tuple[str, ...]
    inside: str


def rows_of(part: Measurement) -> list[Row]:
    """A row for each entry of the measurement."""
    total, work = sum(entry.operator.seconds for entry in part.entries), _multiply_adds(part)
    rows = []
    for entry in part.entries:
        operator, node = entry.operator, entry.node
        each_call = work.get(node) if node else 0
        # An operator that is fused into another has no calls, though its work is done.
        calls = operator.calls or int(not entry.inside)
        row = Row(
            op=operator.op,
            node=operator.name or (node.name if node else ""),
            seconds=operator.seconds,
            share=operator.seconds / (total or 1),
            calls=operator.calls,
            multiply_adds=each_call and each_call * calls,
            delegated=operator.partition is not None,
            partition=operator.partition,
            reason=operator.reason,
            kernel=" + ".join(operator.kernels),
            note=operator.note,
            sources=_sources(entry, is_file=part.is_file),
            inside=entry.inside,
        )
        rows.append(row)
    return rows


def _multiply_adds(part: Measurement) -> dict[Node, int | None]:
    """Those of one call at the sizes that were timed, or None where a size depends on the data."""
    graph, facts = part.graph, facts_of(part.graph)
    twins = {node: node for node in graph.walk()}
    is_static = all(value.is_static for value in graph.inputs)
    typed = None if is_static else inferred_at(graph, part.shapes, Budget())
    if typed and [node.op for node in typed.walk()] == [node.op for node in graph.walk()]:
        twins, facts = dict(zip(graph.walk(), typed.walk())), facts_of(typed)
    counts: dict[Node, int | None] = {}
    for node, twin in twins.items():
        count = facts.of[twin].multiply_adds
        counts[node] = None if count and not twin.output.is_static else count
    return counts


def _sources(entry: Entry, is_file: bool) -> tuple[str, ...]:
    """A file has only its own names, where TFLiteConverter joins those of fused nodes with ";"."""
    sources = entry.node.sources if entry.node else [entry.operator.name]
    if is_file:
        sources = [part for name in sources for part in name.split(";") if not part.isdecimal()]
    return tuple(dict.fromkeys(filter(None, sources)))
