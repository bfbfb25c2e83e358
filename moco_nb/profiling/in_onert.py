"""Times a Circle file with onert's tracer. Only the child process imports this.

onert takes its settings from the environment.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from moco_nb.profiling.flatbuffers import open_file, untimed_operators
from moco_nb.profiling.records import (
    NEVER_RAN,
    NO_KERNEL,
    WARM_UP_RUNS,
    Recording,
    seconds_of,
    warm_up,
)
from moco_nb.profiling.spans import Span, own_times
from moco_nb.verify.running import runtimes
from moco_nb.verify.running.process import Arrays, Job, RuntimeProcess

_SECONDS_PER_RUN = 600


def open_circle(job: Job) -> Callable[[Arrays, bool], Recording]:
    file = open_file(job.path)
    roots = {
        table["signature_key"]: table["subgraph_index"] for table in file.root["signature_defs"]
    }
    root = roots.get(job.selection.signature, 0)

    def run(feeds: Arrays, _: bool) -> Recording:
        os.environ["NUM_THREADS"] = str(job.threads)
        latencies = _latencies(job, feeds)
        spans = _spans(_trace(job, feeds, len(latencies)), root)
        times, runs = own_times(sorted(spans, key=_ending), len(latencies))
        listed = untimed_operators(file, root)
        for subgraph, operators in listed.items():
            own = [times.get((subgraph, index)) for index in range(len(operators))]
            for index, time in enumerate(own):
                changes = time._asdict() if time else {"note": NO_KERNEL if any(own) else NEVER_RAN}
                operators[index] = operators[index]._replace(**changes)
        return Recording(f"onert {version('onert')}", median(latencies), runs, listed)

    return run


def _latencies(job: Job, feeds: Arrays) -> list[float]:
    model = runtimes.open_circle(job)
    model(feeds, False)

    def timed_run() -> float:
        return seconds_of(lambda: model(feeds, True))

    return [timed_run() for _ in range(warm_up(timed_run, job.runs))]


def _trace(job: Job, feeds: Arrays, runs: int) -> str:
    """Traces the runs in a further process, as the trace is whole only once that has ended."""
    plain, child = job._replace(runner=""), RuntimeProcess()
    with TemporaryDirectory(dir=Path(job.path).parent) as folder:
        os.environ.update(TRACING_MODE="1", WORKSPACE_DIR=folder)
        for number in range(WARM_UP_RUNS + runs):
            child.run(plain, feeds, number > 0, _SECONDS_PER_RUN)
        child.finish()
        return Path(folder, "trace.chrome.json").read_text()


def _ending(span: Span) -> tuple[int, int, bool]:
    """Sorts spans by their ends, the inner first. The trace has one subgraph after another."""
    return span.start + span.length, span.length, span.kernel is None


def _spans(trace: str, root: int) -> Iterator[Span]:
    """An operator's kernel is its subgraph and its index. onert ran the root as subgraph 0."""
    starts: dict[tuple[str, str], int] = {}
    for event in json.loads(trace)["traceEvents"]:
        if event.get("ph") not in ("B", "E"):
            continue
        key, now = (event["tid"], event["name"]), int(event["ts"])
        if event["ph"] == "B":
            starts[key] = now
            continue
        start, subgraph = starts.pop(key), int(event["args"]["subgraph"])
        if index := re.match(r"@(\d+)", event["name"]):
            in_file = {0: root, root: 0}.get(subgraph, subgraph)
            yield Span(start, now - start, (in_file, int(index[1])))
        elif not subgraph:
            yield Span(start, now - start, None)
