"""Runs passes, and keeps what each did so that a conversion can be stepped through."""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from moco_nb.errors import InvalidModel, UsageError, suggestion
from moco_nb.ir import Graph, Value
from moco_nb.ir.verifier import verify_graph
from moco_nb.rewrite.driver import Decision, Log, Rewrite
from moco_nb.rewrite.passes import Pass
from moco_nb.rewrite.weights import Weights

_MOST_ROUNDS = 16


class PassRecord(NamedTuple):
    """One run of a pass on one signature."""

    pass_: Pass
    stage: str
    before: Graph
    after: Graph
    log: Log
    seconds: float

    @property
    def name(self) -> str:
        """The pass's name."""
        return self.pass_.name

    @property
    def rewrites(self) -> Sequence[Rewrite]:
        """The changes that the pass made, in order."""
        return self.log.rewrites

    @property
    def decisions(self) -> Sequence[Decision]:
        """All that this run decided. `History.decisions` leaves out what no longer holds."""
        return self.log.decisions

    def graph_after(self, count: int) -> Graph:
        """The graph once the first `count` rewrites are made, found by replaying the pass."""
        if count >= len(self.rewrites):
            return self.after
        replay = Log(self.log.weights, self.log.signatures, limit=count)
        return self.pass_.run(self.before, replay) if count else self.before


class History:
    """Runs passes on one signature and records them. `skip` names the passes to leave out."""

    def __init__(self, graph: Graph, skip: Collection[str] = ()) -> None:
        self.graph = graph
        self.stages = {"imported": graph}
        self.records: list[PassRecord] = []
        """The first run of each pass, and each later run that changed the graph."""
        self.notes: list[str] = []
        self.weights = Weights()
        self._skip, self._pass_names = skip, set[str]()
        self._runs: list[tuple[PassRecord, int]] = []
        """Every run, even if it is not among the records, with the number of records before it."""
        self._last_results: dict[Pass, Graph] = {}
        self._checks = bool(os.environ.get("MOCO_NB_CHECK_PASSES"))

    def run(self, stage: str, passes: Iterable[Pass]) -> None:
        """Runs each pass once, and keeps the result as the graph of `stage`."""
        run_together([self], stage, passes)

    def rewind(self, count: int) -> None:
        """Forgets all but the first `count` records, and goes back to the graph after those."""
        stale = {note for record in self.records[count:] for note in record.log.notes}
        self.notes = [note for note in self.notes if note not in stale]
        self.graph, self.records = self.records[count].before, self.records[:count]
        self._runs = [run for run in self._runs if run[1] < count]
        self._last_results = {record.pass_: record.after for record, _ in self._runs}

    def decisions(self) -> Iterator[tuple[PassRecord, Decision]]:
        """What the passes chose, and the reasons for declining that still hold at the end.

        In each stage, only a pass's last run counts. Where a rule has declined a node in several
        stages, the first reason is given, as it is the one in terms of the source's layout.
        """
        for record in self.records:
            yield from ((record, each) for each in record.decisions if not each.is_declined)
        last_runs = {(run[0].pass_, run[0].stage): run for run in self._runs}
        stages: dict[tuple[str, str], str] = {}
        for record, position in last_runs.values():
            declined = [each for each in record.decisions if each.is_declined]
            later = (rewrite for each in self.records[position:] for rewrite in each.rewrites)
            for each in _still_declined(declined, later) if declined else ():
                if stages.setdefault((each.rule, each.node.name), record.stage) == record.stage:
                    yield record, each

    @staticmethod
    def check_skipped_names(histories: Sequence[History]) -> None:
        """Raises UsageError for a name to skip that no pass of any signature has."""
        known = sorted({name for history in histories for name in history._pass_names})
        for name in histories[0]._skip:
            if name not in known:
                raise UsageError(f"No pass is named {name!r}.{suggestion(name, known)}")

    def _run(self, stage: str, pass_: Pass, signatures: Sequence[Graph]) -> bool:
        """Runs a pass unless the graph is its own last result. Says whether the graph changed."""
        before, last_result = self.graph, self._last_results.get(pass_)
        self._pass_names.add(pass_.name)
        if pass_.name in self._skip or last_result is before:
            return False
        log, start = Log(self.weights, signatures), time.perf_counter()
        self.graph = pass_.run(before, log)
        record = PassRecord(pass_, stage, before, self.graph, log, time.perf_counter() - start)
        log.analyses.clear()
        self._last_results[pass_] = self.graph
        self._runs.append((record, len(self.records)))
        self.notes += [note for note in dict.fromkeys(log.notes) if note not in self.notes]
        if last_result is None or self.graph is not before:
            self.records.append(record)
        if self._checks and self.graph is not before:
            try:
                verify_graph(self.graph)
            except InvalidModel as error:
                raise AssertionError(f"{pass_.name} broke the graph: {error}") from error
        return self.graph is not before


def run_together(histories: Sequence[History], stage: str, passes: Iterable[Pass]) -> list[Pass]:
    """Runs each pass on all signatures before the next, so that rules see what they share.

    Gives the passes that changed a graph.
    """
    changing = []
    for pass_ in passes:
        signatures = [history.graph for history in histories]
        if sum(history._run(stage, pass_, signatures) for history in histories):
            changing.append(pass_)
    for history in histories:
        history.stages[stage] = history.graph
    return changing


def settle(histories: Sequence[History], stage: str, passes: Sequence[Pass]) -> None:
    """Repeats the passes until none changes anything, or leaves a note that names those that do."""
    for _ in range(_MOST_ROUNDS):
        before = [history.graph for history in histories]
        if not (changing := run_together(histories, stage, passes)):
            return
    names = ", ".join(pass_.name for pass_ in changing)
    note = f"The passes did not settle in {_MOST_ROUNDS} rounds. Still changing the graph: {names}."
    for history, graph in zip(histories, before):
        if history.graph is not graph and note not in history.notes:
            history.notes.append(note)


def _still_declined(declined: Sequence[Decision], later: Iterable[Rewrite]) -> list[Decision]:
    """Leaves out the reasons about nodes that were later dropped, or fused after all.

    A rule fuses a node with the producers of its inputs. So both sides are followed through the
    rewrites, and a reason is stale once a single rewrite has removed some of each.
    """
    own, earlier = defaultdict[Value, set[int]](set), defaultdict[Value, set[int]](set)
    for index, decision in enumerate(declined):
        for side, values in (own, decision.node.outputs), (earlier, decision.node.inputs):
            for value in values:
                side[value].add(index)
    stale: set[int] = set()
    for rewrite in later:
        if rewrite.replaced:  # A pass on the whole graph does not say which node became which.
            nodes, producers = _follow(own, rewrite), _follow(earlier, rewrite)
            stale |= nodes & producers if rewrite.added else nodes
    return [decision for index, decision in enumerate(declined) if index not in stale]


def _follow(marks: defaultdict[Value, set[int]], rewrite: Rewrite) -> set[int]:
    """Gives the marks of the removed nodes, and hands them on to the nodes in their place."""
    found: set[int] = set()
    for old in rewrite.removed:
        if own := {mark for value in old.outputs for mark in marks.get(value, ())}:
            found |= own
            heirs = [new for new in rewrite.added if new.op is old.op] or rewrite.added
            for value in (value for heir in heirs for value in heir.outputs):
                marks[value] |= own
    return found
