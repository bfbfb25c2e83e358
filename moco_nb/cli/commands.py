"""What each command does."""

from __future__ import annotations

import textwrap
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from moco_nb import displays, pipeline
from moco_nb.cli import Outcome
from moco_nb.errors import MocoError, UsageError, printable
from moco_nb.formats.files import make_folder, result_name, save_atomically
from moco_nb.ir import TensorType
from moco_nb.loading import load
from moco_nb.options import TARGETS
from moco_nb.progress import progress


def _keywords(arguments: Namespace) -> dict[str, Any]:
    known = pipeline.KEYWORDS
    given = {
        key: value for key, value in vars(arguments).items() if key in known and value is not None
    }
    for key in given.keys() & {"inputs", "hints", "constants"}:
        if len({name for name, *_ in given[key]}) < len(given[key]):
            raise UsageError(f"A name is given more than once among the {key}.")
        if key == "constants":
            given[key] = dict(given[key])
        else:
            given[key] = {name: TensorType(*parts) for name, *parts in given[key]}
    return given


def _verify_keywords(arguments: Namespace) -> dict[str, Any]:
    return {key: getattr(arguments, key) for key in ("per_node", "labels", "metric")}


def convert(arguments: Namespace) -> Outcome:
    to, destinations = _destinations(arguments)
    jobs = list(zip(arguments.sources, destinations))
    if len(jobs) == 1:
        return _convert_one(arguments, to, *jobs[0])
    attempt = partial(_attempt, arguments, to)
    if arguments.jobs > 1:
        from concurrent.futures import ProcessPoolExecutor
        from multiprocessing import get_context

        with ProcessPoolExecutor(arguments.jobs, get_context("spawn")) as pool:
            outcomes = list(progress(pool.map(attempt, jobs), "Converting", len(jobs)))
    else:
        outcomes = list(map(attempt, progress(jobs, "Converting")))
    written = [path for path, outcome in zip(destinations, outcomes) if outcome.ok]
    lines = [*(outcome.text for outcome in outcomes), f"Converted {len(written)} of {len(jobs)}."]
    return Outcome(written, "\n".join(lines), len(written) == len(jobs))


def _destinations(arguments: Namespace) -> tuple[str, list[Path]]:
    """Without -o, or with a folder, each result is named after its source."""
    given, sources = arguments.destination, arguments.sources
    out = Path(given or ".").expanduser()
    suffix = out.suffix[1:].lower()
    is_folder = out.is_dir() or given.endswith("/") or (len(sources) > 1 and suffix not in TARGETS)
    if not is_folder:
        if len(sources) > 1:
            raise UsageError("With several sources, -o names a folder, and --to the format.")
        if not arguments.to and suffix not in TARGETS:
            raise UsageError("End the name after -o with .tflite, .circle or .onnx, or give --to.")
        return arguments.to or suffix, [out]
    to = arguments.to or "tflite"
    paths = [Path(source).expanduser().resolve() for source in sources]
    destinations = [out / result_name(path, to) for path in paths]
    taken = set(paths)
    for destination in destinations:
        if destination.resolve() in taken:
            raise UsageError(
                f"{destination} is a source, or another one's result; name it with -o."
            )
        taken.add(destination.resolve())
    make_folder(out)
    return to, destinations


def _convert_one(arguments: Namespace, to: str, source: str, destination: Path) -> Outcome:
    result = pipeline.convert(source, to, **_keywords(arguments))
    lines = list(map(printable, result.notes))
    ok = True
    if arguments.verify or arguments.samples or any(_verify_keywords(arguments).values()):
        report = result.verify(arguments.samples, **_verify_keywords(arguments))
        lines.append(str(report))
        ok = report.ok
        if not ok and report.verdict != "inconclusive":
            return Outcome(report, "\n".join([*lines, f"{destination} was not written."]), ok=False)
    result.save(destination)
    before, after = (len(graph.nodes) for graph in (result.stages["imported"], result.graph))
    lines.append(f"Wrote {destination}: {result.nbytes:,} bytes, {before} -> {after} ops.")
    return Outcome(result, "\n".join(lines), ok)


def _attempt(arguments: Namespace, to: str, job: tuple[str, Path]) -> Outcome:
    """One of several conversions, whose failure does not stop the rest."""
    try:
        return _convert_one(arguments, to, *job)._replace(value=None)
    except MocoError as error:
        return Outcome(None, f"Failed {job[0]}: {error}", ok=False)


def show(arguments: Namespace) -> Outcome:
    path = Path(arguments.destination).expanduser() if arguments.destination else None
    if path and path.suffix.lower() not in (".html", ".svg"):
        raise UsageError("End the name after -o with .html or .svg.")
    graph = load(arguments.source, **_keywords(arguments))
    if path is None:
        return Outcome(graph, displays.views().table_text(graph))
    draw = displays.views().svg if path.suffix.lower() == ".svg" else displays.views().explorer_page
    save_atomically(path.parent, {path.name: [draw(graph).encode()]})
    return Outcome(graph, f"Wrote {path}.")


def verify(arguments: Namespace) -> Outcome:
    from moco_nb.verify import compare

    keywords = _verify_keywords(arguments) | _keywords(arguments)
    report = compare(arguments.source, arguments.converted, arguments.samples, **keywords)
    return Outcome(report, str(report), report.ok)


def ops(arguments: Namespace) -> Outcome:
    from moco_nb.extensions import DIALECTS, dialect

    names = [arguments.dialect] if arguments.dialect else DIALECTS
    supported = {name: dialect(name).supported() for name in names}
    paragraphs = [
        f"{name} ({len(listed)} ops)\n"
        + textwrap.indent(textwrap.fill(", ".join(listed), 96), "  ")
        for name, listed in supported.items()
    ]
    return Outcome(supported, "\n\n".join(paragraphs))
