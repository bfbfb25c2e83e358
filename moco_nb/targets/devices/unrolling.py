"""Loop unrolling: a loop whose trip count is known becomes its steps, which share its weights.

A loop that its data may end early is unrolled too, if its condition sets a limit. Every step then
runs, and selects keep the results of those that the loop would have taken.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from moco_nb import limits
from moco_nb.canonical import Builder, ops
from moco_nb.canonical.draws import draws_in
from moco_nb.errors import InvalidModel, Unsupported
from moco_nb.ir import Graph, Node, Value
from moco_nb.ir.dtypes import INTEGERS
from moco_nb.ir.graph import needed
from moco_nb.options import Options
from moco_nb.passes.cleanup import inputs_behind, merge_duplicates
from moco_nb.passes.matching import is_all
from moco_nb.rewrite import Log, Match, Pass, Replacement, RulePass
from moco_nb.rewrite.passes import GraphPass, decompose, in_turn
from moco_nb.targets.devices.copying import Copier
from moco_nb.targets.devices.integer_ranges import IntegerRanges
from moco_nb.targets.devices.selects import why_unsafe
from moco_nb.targets.devices.steps import project_in_place, tidy_steps, written_row
from moco_nb.targets.profile import PassMaker, Profile

Keep = Callable[[Node, Options], bool]
"""Says whether a While, an LSTM or a GRU is to be left as it is."""

_NAME, _DESCRIPTION = "unroll_loops", "Unrolls loops of known length over shared weights."
_NODES_PER_CELL = 16
_MOST_UNCERTAIN_STEPS = 1024
"""How far to look for the limit of a loop that its data may end. Most such loops have none."""


def unrolling(keep: Keep = lambda node, options: False) -> PassMaker:
    """The pass for `Rewrites.tuning`, where the bodies have been simplified already."""

    def make(profile: Profile, options: Options) -> Pass:
        expand = RulePass(_NAME, _DESCRIPTION)

        @expand.rule(ops.While, ops.LSTM, ops.GRU)
        def unroll(m: Match) -> Replacement:
            return None if keep(m.node, options) else unrolled(m, bool(options.scheme.activations))

        with_tidying = in_turn(expand, tidy_steps, merge_duplicates, project_in_place)

        def run(graph: Graph, log: Log) -> Graph:
            """Steps that the source has unrolled itself are tidied too."""
            after = with_tidying.run(graph, log)
            return tidy_steps.run(graph, log) if after is graph else after

        return GraphPass(_NAME, _DESCRIPTION, run)

    return make


unroll_loops = unrolling()


class _Budget:
    """How many more nodes unrolling may add to one signature."""

    nodes = limits.UNROLLED_NODES


class _Trips(NamedTuple):
    most: int
    is_exact: bool


def unrolled(m: Match, is_quantized: bool = False) -> Replacement:
    """The steps of a While. A recurrent layer becomes a While, which is matched in its turn."""
    budget = m.cached(_Budget)
    if m.node.op is not ops.While:
        if not isinstance(steps := m.inputs[0].shape[0], int):
            return m.fail("its number of steps is not fixed")
        return decompose(m) if steps * _NODES_PER_CELL <= budget.nodes else _too_long(m)
    inside = [node for region in m.node.regions for node in region.walk()]
    if other := next((node for node in inside if node.blocker or not node.op.is_canonical), None):
        return m.fail(f"it holds {other.op.name}, which is not Canonical")
    if any(draw.attrs["seeds"] for draw in draws_in([m.node])):
        return m.fail("each copy of its seeded random draw would give the same numbers")
    try:
        if not (trips := _trips(m, budget.nodes // (len(inside) + 1))):
            return _too_long(m)
        results = _steps(m, trips)
    except InvalidModel as error:
        return m.fail(f"one of its steps would fail ({error})")
    if not trips.is_exact:
        computed = [node for node in m.b.nodes if not node.output.const]
        if reason := why_unsafe(needed(computed, results), is_quantized):
            return m.fail(f"its data may end it early, and {reason}")
    budget.nodes -= trips.most * len(inside)
    return results


def _too_long(m: Match) -> Replacement:
    reason = f"unrolling it would pass the limit of {limits.UNROLLED_NODES:,} nodes"
    m.note(f"{m.node.name!r} stays a loop: {reason}.")
    return m.fail(reason)


def _trips(m: Match, most: int) -> _Trips | None:
    """Follows just the state that the condition reads, step by step. Gives None past `most`."""
    condition, body = m.node.regions
    tested = [body.inputs[i] for i in inputs_behind(condition, condition.outputs)]
    places = sorted(i for i in inputs_behind(body, tested, is_loop=True) if i < len(body.outputs))
    counting = Graph(body.inputs, body.nodes, [body.outputs[i] for i in places]).pruned()
    copier, operands, is_exact = Copier(Builder(), selects=True), list(m.inputs), True
    for count in range(most + 1):
        (goes_on,) = copier.run(condition, operands)
        if _is_false(m, copier, goes_on):
            return _Trips(count, is_exact)
        is_exact = is_exact and bool(goes_on.const)
        has_counter = any(operands[place].const for place in places)
        if not is_exact and (count > _MOST_UNCERTAIN_STEPS or not has_counter):
            break
        for place, value in zip(places, copier.run(counting, operands)):
            operands[place] = value
    if is_exact:
        return None
    raise Unsupported("its number of steps is known only at run time")


def _is_false(m: Match, copier: Copier, test: Value, depth: int = 4) -> bool:
    """Whether a condition is false whatever the data. Only its last few nodes are looked at."""
    if test.const or not depth or not (node := copier.producers.get(test)):
        return is_all(test, False)
    operands = node.inputs
    if node.op is ops.Less and operands[0].dtype in INTEGERS:
        ranges = m.cached(IntegerRanges, m.graph)
        return ranges.of(operands[0])[0] >= ranges.of(operands[1])[1]
    # TensorFlow's `a and b` is `where(a, b, False)`.
    is_and = node.op is ops.And or (node.op is ops.Where and is_all(operands[2], False))
    return is_and and any(_is_false(m, copier, each, depth - 1) for each in operands[:2])


def _steps(m: Match, trips: _Trips) -> Sequence[Value]:
    b, (condition, body), size = m.b, m.node.regions, len(m.node.outputs)
    copier, invariants = Copier(b, selects=not trips.is_exact), m.inputs[size:]
    results = state = list(m.inputs[:size])
    is_live = b.const(True, "bool")
    for step in range(trips.most):
        operands, suffix = [*state, *invariants], f"/step_{step}"
        if not trips.is_exact:
            (goes_on,) = copier.run(condition, operands, suffix)
            is_live = goes_on if is_live.const else b.logical_and(is_live, goes_on)
        after = copier.run(body, operands, suffix)
        if is_live.const:
            results = after
        else:
            b.name, b.origin = m.node.name, m.node.origin
            changes = zip(results, state, map(copier.producers.get, after), after)
            results = [_if_live(b, is_live, *change) for change in changes]
        state = after
    return results


def _if_live(
    b: Builder, is_live: Value, result: Value, old: Value, change: Node | None, new: Value
) -> Value:
    """A result after a step that may not count. Of a list, only the written row is selected."""
    if not new.is_static or new.shape != result.shape:
        raise Unsupported("its data may end it early, and its state has no fixed shape")
    if change and change.op is ops.UpdateSlice and change.inputs[0] is old:
        _, block, begin = change.inputs
        if (row := written_row(change)) is not None:
            return b.update_slice(result, b.where(is_live, block, b.gather(result, [row])), begin)
    return b.where(is_live, new, result)
