"""Turns the user's samples into feeds for the reference."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from moco_nb.errors import UsageError
from moco_nb.ir import Graph
from moco_nb.quantize.samples import Feed, calibration_feeds, feeds
from moco_nb.verify.running.pair import ModelPair

_LARGEST_BATCH_BYTES = 2**22


def given_feeds(samples: Any, pair: ModelPair) -> tuple[list[Feed], bool]:
    """The feeds, and whether they are calls in a row, as samples that leave out the state are.

    The samples may be in the form that either model takes.
    """
    samples = list(samples) if hasattr(samples, "__next__") else samples
    reference = pair.reference.graph
    try:
        found, count = _read(samples, reference)
    except UsageError as error:
        try:
            found, count = _read(samples, pair.candidate.graph)
            found = list(map(pair.to_reference, found))
        except (UsageError, KeyError):
            raise error from None
    return found, count < len(reference.inputs) and bool(reference.state)


def _read(samples: Any, graph: Graph) -> tuple[list[Feed], int]:
    """The feeds, and how many inputs the samples gave. Any others have their first state."""
    if isinstance(samples, Mapping) or hasattr(samples, "__array__"):
        # Arrays that fit the inputs as they are make one run, unless they are a large stack.
        with suppress(UsageError):
            whole = list(feeds([samples], graph, "verification"))
            if sum(array.nbytes for feed in whole for array in feed) <= _LARGEST_BATCH_BYTES:
                return whole, len(graph.inputs)
    given = list(calibration_feeds(samples, graph, "verification"))
    filled = ({**graph.first_state, **sample} for sample in given)
    return [[sample[name] for name in graph.input_names] for sample in filled], len(given[0])
