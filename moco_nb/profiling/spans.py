"""Turns a trace of nested spans of time into each kernel's own time in a typical run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from statistics import median
from typing import NamedTuple

from moco_nb.verify.running.process import CannotRun

_TICK = 1e-6


class Span(NamedTuple):
    """A whole run, or one call of a kernel. Its times are in microseconds."""

    start: int
    length: int
    kernel: Hashable
    """None for a run."""


class KernelTime(NamedTuple):
    """What one kernel takes in a run, without the kernels inside it."""

    seconds: float
    calls: int


def own_times(spans: Iterable[Span], runs: int) -> tuple[dict[Hashable, KernelTime], int]:
    """The medians over the last `runs` runs, and how many of those the trace holds.

    The spans come in the order in which they end, so a span follows all that is inside it.
    """
    done: list[tuple[Counter[Hashable], Counter[Hashable]]] = []
    ticks, calls, outermost = Counter[Hashable](), Counter[Hashable](), list[Span]()
    for span in spans:
        if span.kernel is None:
            done.append((ticks, calls))
            ticks, calls, outermost = Counter(), Counter(), []
            continue
        inside = 0
        while outermost and outermost[-1].start >= span.start:
            inside += outermost.pop().length
        outermost.append(span)
        ticks[span.kernel] += max(span.length - inside, 0)
        calls[span.kernel] += 1
    if not (done := done[-runs:]):
        raise CannotRun("one run has more steps than its profiler can record")
    kernels = dict.fromkeys(kernel for _, calls in done for kernel in calls)
    return {
        kernel: KernelTime(
            _TICK * median(ticks[kernel] for ticks, _ in done),
            round(median(calls[kernel] for _, calls in done)),
        )
        for kernel in kernels
    }, len(done)
