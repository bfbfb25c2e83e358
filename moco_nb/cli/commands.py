"""What each command does."""

from __future__ import annotations

import os
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import starmap
from pathlib import Path
from textwrap import fill, indent
from typing import Any, NamedTuple

from moco_nb import displays, pipeline
from moco_nb.errors import MocoError, UsageError, printable
from moco_nb.formats.files import make_folder, result_name, save_atomically
from moco_nb.ir import TensorType
from moco_nb.loading import load
from moco_nb.options import FIRMWARE_SUFFIXES, TARGETS
from moco_nb.progress import progress
from moco_nb.result import Result

_CHECKS = "per_node", "labels", "metric"
"""The keywords of `verify` that have flags of their own."""


class Outcome(NamedTuple):
    """What a command gives to the terminal or to %moco."""

    value: Any
    """The Graph, Model, Result, Report, Timings or list, for a notebook to show."""
    text: str
    """What a terminal prints."""
    ok: bool = True
    remarks: Sequence[str] = ()
    """The part of the text that a notebook must print too, since the value does not show it."""


def run(arguments: Namespace) -> Outcome:
    """Runs a command, without printing its outcome."""
    flags = {name: given and _keyword(name, given) for name, given in vars(arguments).items()}
    commands = {each.__name__: each for each in (convert, check, show, verify, profile, ops)}
    return commands[arguments.command](Namespace(**flags))


def _keyword(name: str, given: Any) -> Any:
    """What a repeatable flag has collected, in the form that its Python keyword takes."""
    if name == "signature" and len(given) == 1:
        return given[0]  # Unlike a list, one key allows --output.
    if name in ("inputs", "hints"):
        given = [(tensor, TensorType(*parts)) for tensor, *parts in given]
    if name in ("inputs", "hints", "constants", "feedback"):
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
    if arguments.config:
        return _run_config(arguments)
    if _is_firmware(arguments.out):
        arguments.to, arguments.device = arguments.to or "tflite", arguments.device or "micro"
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


def _is_firmware(out: str) -> bool:
    return Path(out).suffix.lower() in FIRMWARE_SUFFIXES


def _destinations(arguments: Namespace) -> tuple[str, list[Path]]:
    """The format, and the files to write. In a folder, each is named after its source."""
    out = Path(arguments.out).expanduser()
    suffix, is_batch = out.suffix[1:].lower(), len(arguments.sources) > 1 and not arguments.join
    is_file = suffix in TARGETS or _is_firmware(arguments.out)
    if not (out.is_dir() or arguments.out.endswith("/") or (is_batch and not is_file)):
        if is_batch:
            folder = "With several sources, -o names a folder, and --to the format."
            raise UsageError(f"{folder} To make one file of them, give --join.")
        if not arguments.to and suffix not in TARGETS:
            raise UsageError(
                "End the name after -o with .tflite, .circle, .onnx or .cc, or give --to."
            )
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
    return _saved(arguments, {destination: result}, partial(_save, result, destination))


def _save(result: Result, destination: Path) -> list[str]:
    """Gives a line for any further file."""
    result.save(destination)
    return [f"Wrote {destination.with_suffix('.h')}."] * _is_firmware(str(destination))


def _run_config(arguments: Namespace) -> Outcome:
    """Runs the steps of a onecc.cfg."""
    from moco_nb.cli.onecc import Flow

    if arguments.sources or arguments.out or arguments.join or arguments.to not in (None, "circle"):
        raise UsageError("With -C, the file names the source and the Circle files to write.")
    flow = Flow(arguments.config, _keywords(arguments))

    def save() -> list[str]:
        return [f"Wrote the nnpackage {folder}."] if (folder := flow.save()) else []

    return _saved(arguments, flow.results, save, flow.notes)._replace(remarks=flow.notes)


def _saved(
    arguments: Namespace,
    results: Mapping[Path, Result],
    save: Callable[[], list[str]],
    notes: Sequence[str] = (),
) -> Outcome:
    """Saves the results, unless a check of the last is asked for and finds a mismatch."""
    last = next(reversed([*results.values()]), None)
    checks, ok = _keywords(arguments, _CHECKS), True
    lines = list(map(printable, [*notes, *(last.notes if last else ())]))
    if arguments.verify or arguments.samples is not None or any(checks.values()):
        if last is None:
            raise UsageError("No step converts a model, so there is nothing to verify.")
        report = last.verify(arguments.samples, **checks)
        lines.append(str(report))
        ok = report.ok
        if not ok and report.verdict != "inconclusive":
            lines += [printable(f"{path} was not written.") for path in results]
            return Outcome(report, "\n".join(lines), ok=False)
    more = save()
    written = [*starmap(_written, results.items()), *(_for_firmware(last) if last else ()), *more]
    return Outcome(last, "\n".join([*lines, *map(printable, written)]), ok)


def _written(path: Path, result: Result) -> str:
    parts = result.signatures.values()
    before = sum(len(part.stages["imported"].nodes) for part in parts)
    ops = f"{before} -> {sum(len(part.graph.nodes) for part in parts)} ops"
    if len(parts) > 1:
        ops += f" in {len(parts)} signatures"
    return f"Wrote {path}: {result.nbytes:,} bytes, {ops}."


def _for_firmware(result: Result) -> Iterator[str]:
    """What an application must know to run the file: its arena, and how to read its integers."""
    if result.options.device == "micro":
        from moco_nb.targets.memory.arena import arena_of

        yield f"  arena: {arena_of(result.model).size:,} bytes"
    for key, graph in result.model.signatures.items():
        where = f" of {key!r}" * (len(result.model.signatures) > 1)
        # An ONNX tensor's own type has no scale, but the quantiser's graph has it.
        typed = result.signatures[key].stages.get("quantized", graph)
        typed = typed if result.options.to == "onnx" else graph
        ends = {
            "input": zip(typed.input_names, typed.inputs),
            "output": zip(typed.output_names, typed.outputs),
        }
        for end, ports in ends.items():
            for name, value in ports:
                if (own := value.type.quantization) and own.axis is None:
                    numbers = f"scale {own.scales[0]!s}, zero point {own.zero_point}"
                    yield f"  {end} {name!r}{where}: {value.dtype}, {numbers}"


def _attempt(arguments: Namespace, to: str, job: tuple[str, Path]) -> Outcome:
    """One of several conversions, whose failure does not stop the rest."""
    try:
        return _convert_one(arguments, to, *job)._replace(value=None)
    except MocoError as error:
        return Outcome(None, f"Failed {printable(job[0])}: {error}", ok=False)


def check(arguments: Namespace) -> Outcome:
    """Prints a line for each node that is refused or that a device leaves to the CPU."""
    from moco_nb.notebook import tables

    table = tables.check(_one_source(arguments), arguments.to, **_keywords(arguments))
    rows = table.to_dict("records")
    outcomes = [row.get("outcome", "refused") for row in rows]
    lines = [
        printable(f"{outcome}: {row['op']} at node {row['node']!r}: {row['reason']}")
        for outcome, row in zip(outcomes, rows)
    ]
    lines += map(printable, dict.fromkeys(row["way_out"] for row in rows if row["way_out"]))
    ok = "refused" not in outcomes
    return Outcome(table, "\n".join([*lines, *["Nothing blocks the conversion."] * ok]), ok)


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


def profile(arguments: Namespace) -> Outcome:
    """Prints the time of each op of a file, or writes the table or the picture."""
    from moco_nb.notebook import profile_view

    if arguments.inputs and arguments.samples:
        raise UsageError("The samples have their own sizes, so give --samples or --input.")
    path = arguments.out and profile_view.checked_file(arguments.out)
    keywords = _keywords(arguments, ("signature", "runs", "threads"))
    timings = profile_view.profile(
        arguments.file, arguments.inputs or arguments.samples, **keywords
    )
    return Outcome(timings, printable(f"Wrote {timings.save(path)}.") if path else timings.text())


def ops(arguments: Namespace) -> Outcome:
    """Lists the ops that can be read."""
    from moco_nb.extensions import DIALECTS, dialect

    names = [arguments.dialect] if arguments.dialect else DIALECTS
    supported = {name: dialect(name).supported() for name in names}
    lists = {name: indent(fill(", ".join(listed), 96), "  ") for name, listed in supported.items()}
    paragraphs = [f"{name} ({len(supported[name])} ops)\n{lists[name]}" for name in names]
    return Outcome(supported, "\n\n".join(paragraphs))
