"""What each pass did, kept so that a conversion can be stepped through."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from moco_nb.errors import InvalidModel, UsageError, suggestion
from moco_nb.ir import Graph, Node, Value
from moco_nb.ir.verifier import verify_graph

if TYPE_CHECKING:
    from moco_nb.rewrite.passes import Pass

_MOST_ROUNDS = 8


class Rewrite(NamedTuple):
    rule: str
    removed: tuple[Node, ...]
    added: tuple[Node, ...]
    replaced: tuple[tuple[Value, Value], ...] = ()
    """Each old value with the one that now stands for it."""


class Decision(NamedTuple):
    """What a step chose for a node without rewriting it, or why a rule left the node alone."""

    rule: str
    node: Node
    text: str
    is_declined: bool = False


class Log:
    """Collects one pass's rewrites, and its notes on changes that the target forced."""

    def __init__(self, limit: int | None = None) -> None:
        self.rewrites: list[Rewrite] = []
        self.decisions: list[Decision] = []
        self.notes: list[str] = []
        self._limit = limit

    @property
    def is_full(self) -> bool:
        """Whether a pass that is being replayed should stop here."""
        return len(self.rewrites) == self._limit


class PassRecord(NamedTuple):
    pass_: Pass
    stage: str
    before: Graph
    after: Graph
    rewrites: Sequence[Rewrite]
    seconds: float
    decisions: Sequence[Decision] = ()

    @property
    def name(self) -> str:
        return self.pass_.name

    def graph_after(self, count: int) -> Graph:
        """The graph once the first `count` rewrites are made."""
        if count >= len(self.rewrites):
            return self.after
        return self.pass_.run(self.before, Log(count)) if count else self.before


class History:
    """Runs passes on a graph and records them."""

    def __init__(self, graph: Graph, skip: Collection[str] = ()) -> None:
        self.graph = graph
        self.stages = {"imported": graph}
        self.records: list[PassRecord] = []
        self.notes: list[str] = []
        self._skip = skip
        self._last_results: dict[str, Graph] = {}
        self._checks = bool(os.environ.get("MOCO_NB_CHECK_PASSES"))

    def run(self, stage: str, passes: Iterable[Pass]) -> None:
        for pass_ in passes:
            self._run(stage, pass_)
        self.stages[stage] = self.graph

    def settle(self, stage: str, passes: Sequence[Pass]) -> None:
        """Runs the passes in turn until none changes anything."""
        for _ in range(_MOST_ROUNDS):
            for pass_ in passes:
                self._run(stage, pass_)
        self.stages[stage] = self.graph

    @staticmethod
    def check_skipped_names(histories: Sequence[History]) -> None:
        """Raises UsageError for a name to skip that no pass of any signature has."""
        known = [name for history in histories for name in history._last_results]
        for name in histories[0]._skip:
            if name not in known:
                raise UsageError(f"No pass is named {name!r}.{suggestion(name, known)}")

    def _run(self, stage: str, pass_: Pass) -> None:
        """A pass that has run before is recorded again only if it changes something."""
        last_result = self._last_results.get(pass_.name)
        if pass_.name in self._skip or last_result is self.graph:
            self._last_results[pass_.name] = self.graph
            return
        before, log, start = self.graph, Log(), time.perf_counter()
        self.graph = pass_.run(before, log)
        seconds = time.perf_counter() - start
        self.notes += [note for note in dict.fromkeys(log.notes) if note not in self.notes]
        self._last_results[pass_.name] = self.graph
        if last_result is None or self.graph is not before:
            self.records.append(
                PassRecord(pass_, stage, before, self.graph, log.rewrites, seconds, log.decisions)
            )
        if self._checks and self.graph is not before:
            try:
                verify_graph(self.graph)
            except InvalidModel as error:
                raise AssertionError(f"{pass_.name} broke the graph: {error}") from error
