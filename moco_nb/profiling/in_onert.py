"""Times a Circle file with onert's tracer. Only the child process imports this.

onert takes its settings from the environment, and writes its trace when the session ends.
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
from moco_nb.profiling.records import NEVER_RAN, NO_KERNEL, Recording, seconds_of, warm_up
from moco_nb.profiling.spans import Span, own_times
from moco_nb.verify.running import runtimes
from moco_nb.verify.running.process import Arrays, Job


def open_circle(job: Job) -> Callable[[Arrays, bool], Recording]:
    file = open_file(job.path)
    roots = {
        table["signature_key"]: table["subgraph_index"] for table in file.root["signature_defs"]
    }
    root = roots.get(job.selection.signature, 0)

    def measure(feeds: Arrays, asked: int | None) -> list[float]:
        model = runtimes.open_circle(job)
        model(feeds, False)
        runs = warm_up(lambda: seconds_of(lambda: model(feeds, True)), asked)
        return [seconds_of(lambda: model(feeds, True)) for _ in range(runs)]

    def run(feeds: Arrays, _: bool) -> Recording:
        os.environ["NUM_THREADS"] = str(job.threads)
        latencies = measure(feeds, job.runs)
        with TemporaryDirectory(dir=Path(job.path).parent) as folder:
            os.environ.update(TRACING_MODE="1", WORKSPACE_DIR=folder)
            measure(feeds, len(latencies))
            trace = Path(folder, "trace.chrome.json").read_text()
        times, runs = own_times(_spans(trace, root), len(latencies))
        listed = untimed_operators(file, root)
        for subgraph, operators in listed.items():
            own = [times.get((subgraph, index)) for index in range(len(operators))]
            for index, time in enumerate(own):
                changes = time._asdict() if time else {"note": NO_KERNEL if any(own) else NEVER_RAN}
                operators[index] = operators[index]._replace(**changes)
        return Recording(f"onert {version('onert')}", median(latencies), runs, listed)

    return run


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
