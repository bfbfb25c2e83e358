"""The long mode of tests/generated: random graphs in the real runtimes, and damaged files.

    python scripts/fuzz.py --graphs 20000 --files 100000

Workers are processes of their own, so a crash or a hang is reported with its seed like any fault.
"""

import argparse
import faulthandler
import os
import resource
import sys
import traceback
from collections import Counter
from multiprocessing import get_context
from multiprocessing.connection import wait
from pathlib import Path

SECONDS = 30
MEMORY = 12 * 2**30
GRAPHS = ("onnx", "tensorflow") * 4 + ("stateful",)
FILES = ("graphdef", "onnx", "tflite", "circle") * 2 + (
    "info",
    "customop",
    "checkpoint",
    "saved_model",
)


def work(jobs, targets, pipe):
    sys.path.insert(0, str(Path(__file__).parents[1]))
    os.environ["MOCO_NB_CHECK_PASSES"] = "1"
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    from tests.generated.checking import check_graph
    from tests.generated.mutation import check_mutation
    from tests.generated.stateful import check_stateful_graph

    for mode, kind, seed in jobs:
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        try:
            if mode == "file":
                pipe.send(check_mutation(kind, seed))
            elif kind == "stateful":
                pipe.send(check_stateful_graph(seed, targets))
            else:
                pipe.send(check_graph(kind, seed, targets))
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            pipe.send(f"{error!r:.200} at {Path(place.filename).name}:{place.lineno}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=int, default=0)
    parser.add_argument("--files", type=int, default=0)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--to", nargs="+", default=["tflite", "onnx", "circle"])
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    jobs = [
        (mode, kinds[i % len(kinds)], arguments.first_seed + i)
        for mode, kinds, count in (
            ("graph", GRAPHS, arguments.graphs),
            ("file", FILES, arguments.files),
        )
        for i in range(count)
    ]
    context, running, counts = get_context("spawn"), {}, Counter()

    def start(share):
        if share:
            reader, writer = context.Pipe(duplex=False)
            context.Process(target=work, args=(share, arguments.to, writer), daemon=True).start()
            running[reader] = share[::-1]

    for worker in range(arguments.workers):
        start([job for i, job in enumerate(jobs) if i // len(FILES) % arguments.workers == worker])
    while running:
        for reader in wait(running):
            job = running[reader].pop()
            try:
                outcome = reader.recv()
            except EOFError:
                outcome = "crashed or hung"
                start(running.pop(reader)[::-1])
            if not running.get(reader, True):
                del running[reader]
            if isinstance(outcome, str):
                print(*job, outcome, flush=True)
            counts.update(["FAULT"] if isinstance(outcome, str) else outcome)
    print(f"{arguments.graphs} graphs and {arguments.files} files: {dict(counts)}")
    return bool(counts["FAULT"])


if __name__ == "__main__":
    sys.exit(main())
