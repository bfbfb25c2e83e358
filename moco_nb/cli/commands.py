"""What each command does."""

from __future__ import annotations

import os
import textwrap
from argparse import Namespace
from collections.abc import Sequence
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
    """The keywords of `convert` or `load` that the flags give."""
    flags = vars(arguments)
    given = {key: flags[key] for key in pipeline.KEYWORDS if flags.get(key) is not None}
    if len(given.get("signature", ())) == 1:  # Unlike a list, one key allows --output.
        (given["signature"],) = given["signature"]
    if "calibration" in given:
        given["calibration"] = _files("--calibration", given["calibration"])
    for key in given.keys() & {"inputs", "hints", "constants"}:
        if len({name for name, *_ in given[key]}) < len(given[key]):
            raise UsageError(f"A name is given more than once among the {key}.")
        if key == "constants":
            given[key] = dict(given[key])
        else:
            given[key] = {name: TensorType(*parts) for name, *parts in given[key]}
    return given


def _verify_keywords(arguments: Namespace) -> dict[str, Any]:
    labels = _files("--labels", arguments.labels)
    return {"per_node": arguments.per_node, "labels": labels, "metric": arguments.metric}


def _split_key(word: str) -> tuple[str, str]:
    """Reads [KEY=]PATH. A word that names an existing file is all path, even with "=" in it."""
    key, equals, path = word.partition("=")
    return (key, path) if equals and not os.path.exists(os.path.expanduser(word)) else ("", word)


def _by_key(flag: str, pairs: Sequence[tuple[str, str]]) -> dict[str, str]:
    if len(dict(pairs)) < len(pairs) or not all(key and path for key, path in pairs):
        raise UsageError(f"Give each file of {flag} a different signature, as KEY=PATH.")
    return dict(pairs)


def _files(flag: str, words: Sequence[str] | None) -> str | dict[str, str] | None:
    """The one path that a flag gives, or the path for each signature's key."""
    pairs = list(map(_split_key, words or ()))
    if len(pairs) == 1 and not pairs[0][0]:
        return pairs[0][1]
    return _by_key(flag, pairs) or None


def _one_source(arguments: Namespace) -> Any:
    """The only source, or with --join the dict of them all."""
    if arguments.join:
        pairs = map(_split_key, arguments.sources)
        return _by_key("--join", [(key or Path(path).stem, path) for key, path in pairs])
    if len(arguments.sources) > 1:
        raise UsageError(f"{arguments.command} takes one source, or several with --join.")
    return arguments.sources[0]


def convert(arguments: Namespace) -> Outcome:
    """Converts each source to a file of its own, or with --join all of them to one."""
    to, destinations = _destinations(arguments)
    if len(destinations) == 1:
        return _convert_one(arguments, to, _one_source(arguments), destinations[0])
    jobs = list(zip(arguments.sources, destinations))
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
    """The format, and the files to write. In a folder, each is named after its source."""
    given, sources = arguments.destination, arguments.sources
    out = Path(given or ".").expanduser()
    suffix = out.suffix[1:].lower()
    is_batch = len(sources) > 1 and not arguments.join
    is_folder = out.is_dir() or given.endswith("/") or (is_batch and suffix not in TARGETS)
    if not is_folder:
        if is_batch:
            raise UsageError(
                "With several sources, -o names a folder, and --to the format. To make one file of "
                "them, give --join."
            )
        if not arguments.to and suffix not in TARGETS:
            raise UsageError("End the name after -o with .tflite, .circle or .onnx, or give --to.")
        return arguments.to or suffix, [out]
    if arguments.join:
        raise UsageError("With --join, name the file to write with -o.")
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


def _convert_one(arguments: Namespace, to: str, source: Any, destination: Path) -> Outcome:
    """Converts and saves. If a check is asked for and finds a mismatch, nothing is saved."""
    result = pipeline.convert(source, to, **_keywords(arguments))
    lines = list(map(printable, result.notes))
    ok, samples, checks = True, _files("--samples", arguments.samples), _verify_keywords(arguments)
    if arguments.verify or samples or any(checks.values()):
        report = result.verify(samples, **checks)
        lines.append(str(report))
        ok = report.ok
        if not ok and report.verdict != "inconclusive":
            return Outcome(report, "\n".join([*lines, f"{destination} was not written."]), ok=False)
    result.save(destination)
    parts = result.signatures.values()
    before = sum(len(part.stages["imported"].nodes) for part in parts)
    ops = f"{before} -> {sum(len(part.graph.nodes) for part in parts)} ops"
    if len(parts) > 1:
        ops += f" in {len(parts)} signatures"
    lines.append(f"Wrote {destination}: {result.nbytes:,} bytes, {ops}.")
    return Outcome(result, "\n".join(lines), ok)


def _attempt(arguments: Namespace, to: str, job: tuple[str, Path]) -> Outcome:
    """One of several conversions, whose failure does not stop the rest."""
    try:
        return _convert_one(arguments, to, *job)._replace(value=None)
    except MocoError as error:
        return Outcome(None, f"Failed {job[0]}: {error}", ok=False)


def show(arguments: Namespace) -> Outcome:
    """Prints a model's table, or writes its picture or its explorer."""
    path = Path(arguments.destination).expanduser() if arguments.destination else None
    if path and path.suffix.lower() not in (".html", ".svg"):
        raise UsageError("End the name after -o with .html or .svg.")
    shown, views = load(_one_source(arguments), **_keywords(arguments)), displays.views()
    if path is None:
        return Outcome(shown, views.table_text(shown))
    if path.suffix.lower() == ".svg":
        shown.show().save(path)
    else:
        save_atomically(path.parent, {path.name: [views.explorer_page(shown).encode()]})
    return Outcome(shown, f"Wrote {path}.")


def verify(arguments: Namespace) -> Outcome:
    """Runs two models, each in its own runtime, and compares them."""
    from moco_nb.verify import compare

    keywords = _verify_keywords(arguments) | _keywords(arguments)
    samples = _files("--samples", arguments.samples)
    report = compare(_one_source(arguments), arguments.converted, samples, **keywords)
    return Outcome(report, str(report), report.ok)


def ops(arguments: Namespace) -> Outcome:
    """Lists the ops that can be read."""
    from moco_nb.extensions import DIALECTS, dialect

    names = [arguments.dialect] if arguments.dialect else DIALECTS
    supported = {name: dialect(name).supported() for name in names}
    paragraphs = [
        f"{name} ({len(listed)} ops)\n"
        + textwrap.indent(textwrap.fill(", ".join(listed), 96), "  ")
        for name, listed in supported.items()
    ]
    return Outcome(supported, "\n\n".join(paragraphs))
