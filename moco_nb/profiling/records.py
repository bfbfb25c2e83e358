"""What a runtime's profiler sends back from the child process, and how many runs it times."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 1.0, 5, 100
WARM_UP_RUNS = 2
"""The first allocates memory and may pack weights, so only the second says how long a run takes."""

NEVER_RAN = "it did not run on these inputs"
NO_KERNEL = "it ran no kernel of its own: the runtime fused, folded or dropped it"


class TimedOperator(NamedTuple):
    """One operator of the file."""

    op: str
    name: str
    """The name of its first output."""
    subgraphs: tuple[int, ...] = ()
    """Those that it calls, by their keys in the recording."""
    seconds: float = 0.0
    """The median over runs of the time of all its calls, without that of the subgraphs."""
    calls: int = 0
    """How often one run reaches it."""
    kernels: tuple[str, ...] = ()
    """The runtime's own names for what ran."""
    partition: int | None = None
    """The delegate's partition that holds it, counted from 1."""
    reason: str = ""
    """Why the delegate did not take it."""
    note: str = ""
    """Why it has no time."""


class Recording(NamedTuple):
    """The times of one signature."""

    runtime: str
    latency: float
    """The median seconds of a whole run, with the profiler off."""
    runs: int
    subgraphs: dict[int, list[TimedOperator]]
    """The operators of the signature's own subgraph, and then of each that it can reach."""
    has_delegate: bool = False
    resizing: float = 0.0
    """The seconds of each run in which the delegate adapts to sizes that are known only then."""


def seconds_of(action: Callable[[], object]) -> float:
    """How long the action takes."""
    start = perf_counter()
    action()
    return perf_counter() - start


def warm_up(timed_run: Callable[[], float], asked: int | None) -> int:
    """Runs the model until it is warm, and gives the number of runs to time."""
    *_, seconds = (timed_run() for _ in range(WARM_UP_RUNS))
    return asked or min(max(int(_SECONDS / max(seconds, 1e-6)), _FEWEST_RUNS), _MOST_RUNS)
