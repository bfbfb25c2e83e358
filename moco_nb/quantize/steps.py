"""Enters in each signature's history a step that has worked on all signatures at once."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from moco_nb.ir import Graph, Value
from moco_nb.rewrite import Decision, GraphPass, History, Log


def record_step(
    histories: Mapping[str, History],
    name: str,
    description: str,
    graphs: Mapping[str, Graph],
    decisions: Mapping[Value, str],
) -> None:
    """The pass only repeats the outcome, so it can be replayed but keeps no statistics alive."""
    for key, history in histories.items():
        repeat = partial(_repeat, name, graphs[key], decisions)
        history.run("quantized", [GraphPass(name, description, repeat)])


def graphs_of(histories: Mapping[str, History]) -> dict[str, Graph]:
    """The latest graph of each signature."""
    return {key: history.graph for key, history in histories.items()}


def _repeat(name: str, after: Graph, decisions: Mapping[Value, str], _: Graph, log: Log) -> Graph:
    """A decision about an input goes to the first node that reads it."""
    for value, text in decisions.items():
        if node := after.producers.get(value) or next(iter(after.consumers.get(value, ())), None):
            log.decisions.append(Decision(name, node, text))
    return after
