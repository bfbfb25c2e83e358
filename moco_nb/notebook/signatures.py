"""Lets one view take a Graph, a Model or a Result, as a dict by the key of each signature."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from moco_nb.errors import UsageError
from moco_nb.ir import Graph, Model, Value
from moco_nb.notebook.facts import Facts, facts_of
from moco_nb.rewrite import History

if TYPE_CHECKING:
    from moco_nb.result import Result

Shown: TypeAlias = "Graph | Model | Result"
_Part = TypeVar("_Part")
_Found = TypeVar("_Found")

UNKEYED = ""
"""Stands for the key of a lone graph, whose views have no sections and no signature column.

It is false, so `any(keys)` tells whether a view names its signatures.
"""


def histories_of(result: Result) -> dict[str, History]:
    """The history of each signature that a result shows."""
    histories = {key: each.history for key, each in result.signatures.items()}
    return histories if len(histories) > 1 else {UNKEYED: result.history}


def graphs_of(shown: Shown) -> Mapping[str, Graph]:
    """The graph of each signature; for a result, the final one."""
    if isinstance(shown, Graph):
        return {UNKEYED: shown}
    if isinstance(shown, Model):
        return shown.signatures
    return {key: history.graph for key, history in histories_of(shown).items()}


def facts_in_turn(shown: Shown) -> Iterator[tuple[str, Graph, Facts]]:
    """The facts of each signature, where a shared weight counts only for the first to use it."""
    counted: list[Value] = []
    for key, graph in graphs_of(shown).items():
        facts = Facts(graph, counted) if counted else facts_of(graph)
        counted = list(facts.weights.values())
        yield key, graph, facts


def where_found(parts: Mapping[str, _Part], find: Callable[[_Part], _Found]) -> dict[str, _Found]:
    """Looks a name up in each signature. `find`'s UsageError is raised only if none has it."""
    found, errors = {}, []
    for key, part in parts.items():
        try:
            found[key] = find(part)
        except UsageError as error:
            errors.append(error)
    if not found:
        raise max(errors, key=lambda error: "Did you mean" in str(error))
    return found
