"""Calls in a row, in which a model's state goes from each call to the next."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from moco_nb.ir import Array, Graph
from moco_nb.ir.names import bare
from moco_nb.quantize.samples import feeds
from moco_nb.verify.models import Feed


class Trial(NamedTuple):
    """One call of the reference."""

    feed: Feed
    want: list[Array]
    continues: bool = False
    """Whether its state came from the trial before it."""


def _position(names: tuple[str, ...], name: str) -> int | None:
    plain = [bare(other) for other in names]
    return plain.index(bare(name)) if bare(name) in plain else None


def state_positions(graph: Graph) -> dict[int, int]:
    """For the position of each state input, that of the output which holds its next value."""
    pairs = (
        (_position(graph.input_names, name), _position(graph.output_names, following))
        for name, following in graph.state.items()
    )
    return {i: j for i, j in pairs if i is not None and j is not None}


def carried(graph: Graph, feed: Feed, outputs: list[Array]) -> Feed:
    """The feed with the state that the previous call gave, untouched, as a user would pass it."""
    positions = state_positions(graph)
    return [outputs[positions[i]] if i in positions else array for i, array in enumerate(feed)]


def given_stream(samples: Any, graph: Graph) -> list[Feed]:
    """A feed for each of the samples, which lack the state. Each holds the first state."""
    firsts = {
        _position(graph.input_names, name): np.array(first)
        for name, first in graph.first_state.items()
    }
    others = [value for i, value in enumerate(graph.inputs) if i not in firsts]
    stateless = graph.replace(inputs=others, nodes=[], outputs=[], output_names=[])
    return [
        [firsts[i] if i in firsts else next(arrays) for i in range(len(graph.inputs))]
        for arrays in map(iter, feeds(samples, stateless, "verification"))
    ]
