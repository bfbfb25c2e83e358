"""What each command does."""

from __future__ import annotations

import os
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from textwrap import fill, indent
from typing import Any, NamedTuple

from moco_nb import displays, pipeline
from moco_nb.errors import MocoError, UsageError, printable
from moco_nb.formats.files import make_folder, result_name, save_atomically
from moco_nb.ir import TensorType
from moco_nb.loading import load
from moco_nb.options import TARGETS
from moco_nb.progress import progress

_CHECKS = "per_node", "labels", "metric"
"""The keywords of `verify` that have flags of their own."""


class Outcome(NamedTuple):
    """What a command gives to the terminal or to %moco."""

    value: Any
    """The Graph, Model, Result, Report or list, for a notebook to show."""
    text: str
    """What a terminal prints."""
    ok: bool = True


def run(arguments: Namespace) -> Outcome:
    """Runs a command, without printing its outcome."""
    flags = {name: given and _keyword(name, given) for name, given in vars(arguments).items()}
    command = {"convert": convert, "show": show, "verify": verify, "ops": ops}[arguments.command]
    return command(Namespace(**flags))


def _keyword(name: str, given: Any) -> Any:
    """What a repeatable flag has collected, in the form that its Python keyword takes."""
    if name == "signature" and len(given) == 1:
        return given[0]  # Unlike a list, one key allows --output.
    if name in ("inputs", "hints"):
        given = [(tensor, TensorType(*parts)) for tensor, *parts in given]
    if name in ("inputs", "hints", "constants"):
        if len(dict(given)) < len(given):
            raise UsageError(f"A name is given more than once among the {name}.")
        return dict(given)
    if name in ("calibration", "samples", "labels"):
        pairs = list(map(_split_key, given))
        return given[0] if pairs == [("", given[0])] else _by_key(f"--{name}", pairs)
    return given


def _keywords(arguments: Namespace, names: Sequence[str] = pipeline.KEYWORDS) -> dict[str, Any]:
    """Those of these keywords that the flags give."""
    return {name: x for name, x in vars(arguments).items() if name in names and x is not None}


def _split_key(word: str) -> tuple[str, str]:
    """Reads [KEY=]PATH. A word that names an existing file is all path, even with "=" in it."""
    key, equals, path = word.partition("=")
    if not equals or os.path.exists(os.path.expanduser(word)):
        return "", word
    if not os.path.exists(os.path.expanduser(path)):
        raise UsageError(f"There is no file {word!r}, nor {path!r} for the signature {key!r}.")
    return key, path


def _by_key(flag: str, pairs: Sequence[tuple[str, str]]) -> dict[str, str]:
    if len(dict(pairs)) < len(pairs) or "" in dict(pairs):
        raise UsageError(f"Give each file of {flag} a different signature, as KEY=PATH.")
    return dict(pairs)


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
    attempt, jobs = partial(_attempt, arguments, to), list(zip(arguments.sources, destinations))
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
    out = Path(arguments.out).expanduser()
    suffix, is_batch = out.suffix[1:].lower(), len(arguments.sources) > 1 and not arguments.join
    if not (out.is_dir() or arguments.out.endswith("/") or (is_batch and suffix not in TARGETS)):
        if is_batch:
            folder = "With several sources, -o names a folder, and --to the format."
            raise UsageError(f"{folder} To make one file of them, give --join.")
        if not arguments.to and suffix not in TARGETS:
            raise UsageError("End the name after -o with .tflite, .circle or .onnx, or give --to.")
        return arguments.to or suffix, [out]
    if arguments.join:
        raise UsageError("With --join, name the file to write with -o.")
    to = arguments.to or "tflite"
    sources = [Path(source).expanduser().resolve() for source in arguments.sources]
    destinations = [out / result_name(source, to) for source in sources]
    taken = Counter([*sources, *map(Path.resolve, destinations)])
    if clash := next((path for path in destinations if taken[path.resolve()] > 1), None):
        raise UsageError(f"{clash} is a source, or another one's result; name it with -o.")
    make_folder(out)
    return to, destinations


def _convert_one(arguments: Namespace, to: str, source: Any, destination: Path) -> Outcome:
    """Converts and saves. If a check is asked for and finds a mismatch, nothing is saved."""
    result = pipeline.convert(source, to, **_keywords(arguments))
    lines, shown = list(map(printable, result.notes)), printable(str(destination))
    ok, checks = True, _keywords(arguments, _CHECKS)
    if arguments.verify or arguments.samples is not None or any(checks.values()):
        report = result.verify(arguments.samples, **checks)
        lines.append(str(report))
        ok = report.ok
        if not ok and report.verdict != "inconclusive":
            return Outcome(report, "\n".join([*lines, f"{shown} was not written."]), ok=False)
    result.save(destination)
    parts = result.signatures.values()
    before = sum(len(part.stages["imported"].nodes) for part in parts)
    ops = f"{before} -> {sum(len(part.graph.nodes) for part in parts)} ops"
    if len(parts) > 1:
        ops += f" in {len(parts)} signatures"
    lines.append(f"Wrote {shown}: {result.nbytes:,} bytes, {ops}.")
    return Outcome(result, "\n".join(lines), ok)


def _attempt(arguments: Namespace, to: str, job: tuple[str, Path]) -> Outcome:
    """One of several conversions, whose failure does not stop the rest."""
    try:
        return _convert_one(arguments, to, *job)._replace(value=None)
    except MocoError as error:
        return Outcome(None, f"Failed {printable(job[0])}: {error}", ok=False)


def show(arguments: Namespace) -> Outcome:
    """Prints a model's table, or writes its picture or its explorer."""
    path = Path(arguments.out).expanduser()
    if arguments.out and path.suffix.lower() not in (".html", ".svg"):
        raise UsageError("End the name after -o with .html or .svg.")
    shown, views = load(_one_source(arguments), **_keywords(arguments)), displays.views()
    if not arguments.out:
        return Outcome(shown, views.table_text(shown))
    is_svg = path.suffix.lower() == ".svg"
    content = shown.show()._repr_svg_() if is_svg else views.explorer_page(shown)
    save_atomically(path.parent, {path.name: [content.encode()]})
    return Outcome(shown, printable(f"Wrote {path}."))


def verify(arguments: Namespace) -> Outcome:
    """Runs two models, each in its own runtime, and compares them."""
    from moco_nb.verify import compare

    keywords = _keywords(arguments, (*pipeline.KEYWORDS, *_CHECKS))
    report = compare(_one_source(arguments), arguments.converted, arguments.samples, **keywords)
    return Outcome(report, str(report), report.ok)


def ops(arguments: Namespace) -> Outcome:
    """Lists the ops that can be read."""
    from moco_nb.extensions import DIALECTS, dialect

    names = [arguments.dialect] if arguments.dialect else DIALECTS
    supported = {name: dialect(name).supported() for name in names}
    lists = {name: indent(fill(", ".join(listed), 96), "  ") for name, listed in supported.items()}
    paragraphs = [f"{name} ({len(supported[name])} ops)\n{lists[name]}" for name in names]
    return Outcome(supported, "\n\n".join(paragraphs))
