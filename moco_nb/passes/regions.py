"""Trims what branches and loops take and give."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from moco_nb.canonical import Builder, ops
from moco_nb.ir import Graph, Node, Value
from moco_nb.ir.graph import reachable
from moco_nb.rewrite import Match, Replacement, RulePass

trim_regions = RulePass(
    "trim_regions", "Drops unused loop state and branch results, and moves constants inside."
)


def _inputs_behind(region: Graph, values: Iterable[Value], is_loop: bool = False) -> set[int]:
    """The positions of the inputs that these values depend on, in any iteration of a loop."""
    sources = {value: node.inputs for value, node in region.producers.items()}
    sources |= zip(region.inputs, zip(region.outputs)) if is_loop else ()
    found = reachable(values, lambda value: sources.get(value, ()))
    return {i for i, value in enumerate(region.inputs) if value in found}


def _part(
    region: Graph, outputs: Sequence[int], arguments: Sequence[Value], state: Sequence[int] = ()
) -> Callable[..., list[Value]]:
    """Some of a region's outputs, as a function of a builder and of the inputs at `state`."""
    part = Graph(region.inputs, region.nodes, [region.outputs[i] for i in outputs]).pruned()

    def build(b: Builder, *values: Value) -> list[Value]:
        given = dict(zip(state, values))
        return b.inline(part, [given.get(i, value) for i, value in enumerate(arguments)])

    return build


def _has_kept_nodes(node: Node) -> bool:
    """Whether a region has nodes that a target keeps as they are, which inlining would lower."""
    inside = (inner for region in node.regions for inner in region.walk())
    return any(not inner.op.is_canonical and not inner.blocker for inner in inside)


@trim_regions.rule(ops.If)
def unused_by_branches(m: Match) -> Replacement:
    """Rebuilds an If without its unused results and arguments, and with its constants inside."""
    condition, *arguments = m.inputs
    used = [i for i, value in enumerate(m.node.outputs) if m.uses(value)]
    first, second = (_inputs_behind(r, [r.outputs[i] for i in used]) for r in m.node.regions)
    is_trim = len(used) == len(m.node.outputs) and len(first | second) == len(arguments)
    if (is_trim and not any(value.const for value in arguments)) or _has_kept_nodes(m.node):
        return None
    then, otherwise = (_part(branch, used, arguments) for branch in m.node.regions)
    results = dict(zip(used, m.b.cond(condition, then, otherwise)))
    return [results.get(i, value) for i, value in enumerate(m.node.outputs)]


@trim_regions.rule(ops.While)
def unused_by_loop(m: Match) -> Replacement:
    """Rebuilds a While with only the state that changes and is needed, and its constants inside."""
    (condition, body), outputs = m.node.regions, m.node.outputs
    changing = {i for i, value in enumerate(body.outputs) if value is not body.inputs[i]}
    wanted = _inputs_behind(condition, condition.outputs)
    wanted |= {i for i in changing if m.uses(outputs[i])}
    read = _inputs_behind(body, [body.inputs[i] for i in wanted], is_loop=True)
    state = sorted(read & changing)
    is_trim = len(state) == len(outputs) and len(read) == len(m.inputs)
    has_constants = any(value.const for value in m.inputs[len(outputs) :])
    if (is_trim and not has_constants) or _has_kept_nodes(m.node):
        return None
    test, step = _part(condition, [0], m.inputs, state), _part(body, state, m.inputs, state)
    last = m.b.while_loop(lambda *given: test(*given)[0], step, [m.inputs[i] for i in state])
    results = dict(zip(state, last))
    return [results.get(i, old) if i in changing else m.inputs[i] for i, old in enumerate(outputs)]
