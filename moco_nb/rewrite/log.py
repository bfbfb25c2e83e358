"""What one run of a pass is told, and what it reports."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from moco_nb.ir import Graph, Node, Value
from moco_nb.rewrite.weights import Weights


class Rewrite(NamedTuple):
    """One change that a rule made."""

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
    """Collects one pass's rewrites, its decisions, and its notes to the user.

    A pass that is being replayed stops after `limit` rewrites. `signatures` has the graphs that go
    into the same file, the pass's own included, as they were before the pass.
    """

    def __init__(
        self,
        limit: int | None = None,
        weights: Weights | None = None,
        signatures: Sequence[Graph] = (),
    ) -> None:
        self.rewrites: list[Rewrite] = []
        self.decisions: list[Decision] = []
        self.notes: list[str] = []
        self.analyses: dict[tuple[Any, ...], Any] = {}
        """What `Match.cached` has computed in this run."""
        self._limit, self.weights, self.signatures = limit, weights or Weights(), tuple(signatures)

    @property
    def is_full(self) -> bool:
        """Whether a pass that is being replayed should stop here."""
        return len(self.rewrites) == self._limit
