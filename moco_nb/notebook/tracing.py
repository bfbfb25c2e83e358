"""Follows a node through a conversion, forwards from the source or back from the result."""

from __future__ import annotations

from collections.abc import Iterator, Set

from moco_nb.errors import UsageError, suggestion
from moco_nb.ir import Graph, Node, Op, Value
from moco_nb.ir.dims import plain_shape
from moco_nb.ir.graph import source_names
from moco_nb.notebook.facts import graphs_in
from moco_nb.notebook.outline import checked_spellings
from moco_nb.notebook.rows import ValueNames, input_op
from moco_nb.rewrite import Decision, History, PassRecord

_UNUSED_OUTPUT_OPS = ("Identity", "Refused")
"""Lowering leaves a node of one of these ops for each output that nothing uses."""
TRACE_COLUMNS = "stage", "name", "op", "shape", "dtype", "change", "by", "reason", "sources"


def _sources_named(graph: Graph, name: str) -> set[str]:
    """The source nodes behind whatever has this name in one graph."""
    names = checked_spellings(name)
    found = names.intersection(graph.input_names)
    for _, inner in graphs_in(graph):
        outputs = [v for called, v in zip(inner.output_names, inner.outputs) if called in names]
        for node in inner.nodes:
            if node.name in names or any(v.name in names or v in outputs for v in node.outputs):
                found.update(node.sources)
        for value in inner.constants:
            if value.name in names or value in outputs:
                found.update(source_names(value.origin))
    return found


def sources_of(history: History, name: str) -> set[str]:
    """The source nodes behind a name, in the first stage that has it and in the last stage."""
    stages = list(history.stages.values())
    first = next(filter(None, (_sources_named(graph, name) for graph in stages)), None)
    if first is None:
        known = [node.name for graph in (stages[0], stages[-1]) for node in graph.walk()]
        raise UsageError(f"No stage has a node or tensor named {name!r}.{suggestion(name, known)}")
    return first | _sources_named(stages[-1], name)


def descends(node: Node, sources: Set[str]) -> bool:
    """Whether the node was made from any of these source nodes."""
    return not sources.isdisjoint(node.sources)


def lasting_key(node: Node) -> tuple[Op, tuple[Value, ...]]:
    """Identifies a node from pass to pass, although it is rebuilt whenever its inputs change."""
    return node.op, node.outputs


def decisions_by_record(history: History) -> list[tuple[PassRecord, list[Decision]]]:
    """Each recorded run of a pass, with its decisions.

    A repeated run that changed nothing has no record, so its decisions go to the pass's last one.
    """
    found = {id(record): (record, list[Decision]()) for record in history.records}
    last_records = {record.pass_: record for record in history.records}
    for run, decision in history.decisions():
        found[id(run if id(run) in found else last_records[run.pass_])][1].append(decision)
    return list(found.values())


def decisions_about(history: History, sources: Set[str]) -> list[tuple[PassRecord, Decision]]:
    """The decisions about the descendants of these source nodes, each with its pass.

    A rule that fuses two nodes declines at the second, so its reason concerns the first too.
    """
    decided = list(history.decisions())
    graphs = {graph for run, _ in decided for graph in (run.before, run.after)}
    nodes = {node for graph in graphs for node in graph.walk()}
    written = {value for node in nodes if descends(node, sources) for value in node.outputs}
    nearby = {each for _, each in decided if each.is_declined and written & {*each.node.inputs}}
    return [(run, each) for run, each in decided if descends(each.node, sources) or each in nearby]


def cause(pass_name: str, rule: str) -> str:
    """The name of a pass, followed by its rule's if that is another."""
    return pass_name if rule == pass_name else f"{pass_name}: {rule}"


def trace_rows(history: History, name: str) -> Iterator[tuple[object, ...]]:
    """For each stage, the decisions that were made in it, and then the descendants that it has.

    A row's `change` is "source", "kept", "added", "folded", "removed", "decided" or "declined", and
    `by` names the pass and the rule that made it.
    """
    sources = sources_of(history, name)
    decided, earlier = decisions_about(history, sources), set[object]()
    for stage, graph in history.stages.items():
        yield from (_decided(run, decision) for run, decision in decided if run.stage == stage)
        made, dropped = _causes(history, stage, sources)
        names, present = ValueNames(graph), set()
        for key, value, op, origins in _descendants(graph, sources):
            change = "kept" if key in earlier else "folded" if op == "Const" else "added"
            change = "source" if stage == "imported" else change
            by = "" if key in earlier else made.get(key, "")
            yield stage, names[value], op, *_type(value), change, by, "", tuple(origins)
            present.add(key)
        if earlier and not present:
            yield stage, name, "", None, None, "removed", dropped, "", tuple(sorted(sources))
        earlier = present


def _type(value: Value) -> tuple[object, object]:
    return plain_shape(value.type.shape), value.type.dtype


def _decided(run: PassRecord, decision: Decision) -> tuple[object, ...]:
    node, value = decision.node, next(iter(decision.node.outputs), Value())
    what = "declined" if decision.is_declined else "decided", cause(run.name, decision.rule)
    tensor = value.name or node.name, node.op.name, *_type(value)
    return run.stage, *tensor, *what, decision.text, tuple(node.sources)


def _causes(history: History, stage: str, sources: Set[str]) -> tuple[dict[object, str], str]:
    """The rule that made each node or constant of a stage, and the last to remove a descendant."""
    made: dict[object, str] = {}
    dropped = ""
    for record in history.records:
        for rewrite in record.rewrites if record.stage == stage else ():
            by = cause(record.name, rewrite.rule)
            for node in rewrite.added:
                made[lasting_key(node)] = by
                for value in node.inputs:
                    made.setdefault(value, by)
            for node in rewrite.removed:
                made.update(dict.fromkeys(node.outputs, by))
            if any(descends(node, sources) for node in rewrite.removed):
                dropped = by
    return made, dropped


def _descendants(graph: Graph, sources: Set[str]) -> Iterator[tuple[object, Value, str, list[str]]]:
    """For each descendant: a key that lasts between stages, its value, its op and its sources."""
    for value in graph.inputs:
        if value.name in sources:
            yield value.name, value, input_op(graph), [value.name]
    for _, inner in graphs_in(graph):
        for value in inner.constants:
            if not sources.isdisjoint(origins := source_names(value.origin)):
                yield value, value, "Const", origins
        for node in inner.nodes:
            is_spare = node.op.name in _UNUSED_OUTPUT_OPS and not inner.use_counts[node.output]
            if node.outputs and not is_spare and descends(node, sources):
                yield lasting_key(node), node.output, node.op.name, node.sources
