"""Where a model's time goes: `profile`, and the table and the text of what it measures."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, Never

from moco_nb.errors import UsageError, counted, printable
from moco_nb.formats.files import checked_path, save_atomically
from moco_nb.notebook.formatting import (
    aligned,
    dotted,
    duration,
    limited,
    percentage,
    quoted_keys,
    shortened,
    shortened_name,
    sizes,
)
from moco_nb.notebook.overview import Overview, as_section, figure, kind_of, title_of
from moco_nb.notebook.picture import Picture, view_of
from moco_nb.notebook.profile_picture import draw_times
from moco_nb.notebook.profile_rows import Row, rows_of
from moco_nb.notebook.signatures import UNKEYED
from moco_nb.options import check_keywords
from moco_nb.profiling.measuring import Measurement, measure
from moco_nb.result import Result

if TYPE_CHECKING:
    from pandas import DataFrame

_SUFFIXES = ".csv", ".html", ".svg"
_DELEGATE_COLUMNS = "delegated", "partition", "reason"
_MOST_PRINTED, _MOST_INPUTS, _MOST_REASONS = 10, 4, 5
_NOTABLE_SHARE = 0.02
_CLOSE_RATIOS = 0.8, 1.25
"""The ops' times are expected to add up to between these shares of the latency."""
_PAGE_STYLE = (
    "body{font:13px sans-serif}table{margin-top:16px;border-collapse:collapse}"
    "td,th{padding:2px 8px;text-align:left;white-space:nowrap}"
    "tbody tr:nth-child(odd){background:#f3f5f9}"
)
_DEVICES = {"gpu": "a GPU", "micro": "a microcontroller", "npu": "an NPU"}


class Timings:
    """The measured time of each op of a model. It draws itself as the graph coloured by time.

    The picture, the text and the table cover all its signatures. The attributes are the first's.

    Attributes:
        latency: The median seconds of one whole run, measured with the profiler off.
        partitions: How many partitions the XNNPACK delegate made, or None outside LiteRT.
        runs: How many runs were timed.
    """

    def __init__(self, parts: Mapping[str, Measurement], title: str, device: str) -> None:
        self._parts, self._title, self._device = dict(parts), title, device
        first = next(iter(parts.values()))
        self.latency, self.runs = first.recording.latency, first.recording.runs
        self.partitions = _partitions(first)

    @property
    def signatures(self) -> dict[str, Timings]:
        """By key, the timings of each signature."""
        parts = self._parts.items()
        return {key: Timings({key: part}, self._title, self._device) for key, part in parts}

    @cached_property
    def _shown(self) -> dict[str, tuple[Measurement, list[Row]]]:
        is_keyed = len(self._parts) > 1
        return {k if is_keyed else UNKEYED: (p, rows_of(p)) for k, p in self._parts.items()}

    def table(self) -> DataFrame:
        """A row for each operator of the file, in its order, with those in loops and branches.

        `seconds`, `multiply_adds` and `calls` are for one run of the model, and `share` is of the
        sum of `seconds`. A loop's own time leaves out that of the operators `inside` it. `kernel`
        is what the runtime ran, `note` says why an operator has no time, and `sources` names the
        nodes that it came from. For TFLite, `delegated` and `partition` say where XNNPACK has it,
        and `reason` why XNNPACK left it.
        """
        from moco_nb.notebook.tables import frame

        table = frame({key: rows for key, (_, rows) in self._shown.items()}, Row._fields)
        return table.drop(columns=list(_DELEGATE_COLUMNS) if self.partitions is None else [])

    def show(self, around: str | None = None, depth: int = 2, **options: Any) -> Picture:
        """The picture, or a part of the graph. The keywords are those of `Graph.show`."""
        return draw_times(self._overview, self._shown, view_of(around, depth, options), repr(self))

    @cached_property
    def _picture(self) -> Picture:
        return self.show()

    def _repr_html_(self) -> str:
        return self._picture._repr_html_()

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes the table as .csv, the picture as .svg or both as .html, and returns the path."""
        if (suffix := (path := checked_file(path)).suffix.lower()) == ".svg":
            return self._picture.save(path)
        content = self.table().to_csv(index=False) if suffix == ".csv" else self._web_page()
        save_atomically(path.parent, {path.name: [content.encode()]})
        return path

    def _web_page(self) -> str:
        table = self.table().astype(object)
        table = table.where(table.notna(), "")
        table["seconds"], table["share"] = table.seconds.map(duration), table.share.map(percentage)
        table["sources"] = table.sources.map(", ".join)
        cells = table.rename(columns={"seconds": "time"}).to_html(index=False, border=0)
        head = f'<!DOCTYPE html><meta charset="utf-8"><title>{escape(self._title)}</title>'
        return f"{head}<style>{_PAGE_STYLE}</style>{self._repr_html_()}{cells}"

    def text(self, most: int | None = None) -> str:
        """The header and the operators, slowest first: all, or the `most` of each signature."""
        parts = [str(self._overview)]
        for key, (_, rows) in self._shown.items():
            slowest = sorted(rows, key=lambda row: -row.seconds)[:most]
            lines = [printable(f"Signature {key!r}:")] * bool(key) + [_table_text(slowest)]
            if rest := len(rows) - len(slowest):
                lines.append(f"and {counted(rest, 'more op')}, which table() lists")
            parts.append("\n".join(lines))
        return "\n\n".join(parts)

    def __repr__(self) -> str:
        return self.text(_MOST_PRINTED)

    @cached_property
    def _overview(self) -> Overview:
        first = next(iter(self._parts.values()))
        kind = f"{kind_of(first.graph)} in {first.recording.runtime}"
        sections = {key: _header(self._title, kind, *shown) for key, shown in self._shown.items()}
        if not (whole := sections.get(UNKEYED)):
            figures, lines = (
                [figure(len(sections), "signature")],
                [("keys", quoted_keys([*sections]))],
            )
            sections = {key: as_section(key, section) for key, section in sections.items()}
            whole = Overview(self._title, kind, figures, lines, (), sections)
        if device := _DEVICES.get(self._device):
            warning = f"The file is for {device}, but these times are from this machine's CPU."
            whole = whole._replace(warnings=[warning, *whole.warnings])
        return whole


def profile(
    model: Any,
    inputs: Any = None,
    *,
    signature: Any = None,
    runs: int | None = None,
    threads: int = 1,
    seed: int = 0,
    timeout: float | None = None,
    **unknown: Never,
) -> Timings:
    """Times each op of a TFLite, Circle or ONNX file from any converter, in its own runtime.

    Args:
        model: A path, bytes or a Result.
        inputs: Samples as for `verify`, of which the first is used, or `{input name: shape}` for
            seeded values of those sizes. Either may be under the key of each signature.
        signature: A key or a list of keys. By default every signature is timed.
        runs: How many runs to time after the warm-up. By default, 5 to 100, to fill a second.
        threads: How many threads the runtime may use.
        seed: The seed of the inputs, where no samples are given.
        timeout: The seconds that all the runs of one signature may take.

    Returns:
        The timings, which draw themselves, and whose `table()` has a row for each operator.
    """
    check_keywords(unknown, list(profile.__kwdefaults__ or ()))
    parts = measure(model, inputs, signature, runs, threads, seed=seed, timeout=timeout)
    if isinstance(model, Result):
        return Timings(parts, title_of(model.stages["imported"]), model.options.device)
    return Timings(parts, title_of(next(iter(parts.values())).graph), "cpu")


def checked_file(path: str | os.PathLike[str]) -> Path:
    """The path, if timings can be saved under its suffix."""
    if (file := checked_path(path)).suffix.lower() not in _SUFFIXES:
        raise UsageError(f"Timings are saved as .csv, .html or .svg, not as {file.name!r}.")
    return file


def _partitions(part: Measurement) -> int | None:
    numbers = {entry.operator.partition for entry in part.entries} - {None}
    return len(numbers) if part.recording.has_delegate else None


def _header(title: str, kind: str, part: Measurement, rows: Sequence[Row]) -> Overview:
    recording, graph = part.recording, part.graph
    figures = [(duration(recording.latency), "a run"), figure(len(rows), "op")]
    if (partitions := _partitions(part)) is not None:
        figures.append(figure(partitions, "XNNPACK partition"))
    shapes = [f"{shortened(n, 32)} {sizes(s)}" for n, s in zip(graph.input_names, part.shapes)]
    ratio = (sum(row.seconds for row in rows) + recording.resizing) / recording.latency
    method = f"median of {counted(recording.runs, 'run')}", counted(part.threads, "thread")
    header = Overview(title, kind, figures, [], list(_warnings(part, ratio)))
    header = header.with_line("inputs", ", ".join(limited(shapes, _MOST_INPUTS)))
    header = header.with_line("timed", dotted(*method, f"the parts add up to {ratio:.0%} of a run"))
    if recording.resizing > _NOTABLE_SHARE * recording.latency:
        text = f"XNNPACK spends {duration(recording.resizing)} a run on adapting to open sizes"
        header = header.with_line("resizing", text)
    for position, text in enumerate(_left_out(rows)):
        header = header.with_line("" if position else "left out", text)
    return header


def _warnings(part: Measurement, ratio: float) -> Iterator[str]:
    if ratio < _CLOSE_RATIOS[0]:
        yield "Much of a run passes between the ops: they are very short, or the machine is busy."
    if ratio > _CLOSE_RATIOS[1]:
        yield "Timing has slowed the ops down: they are very short, or the machine is busy."
    if part.has_guessed_sizes:
        yield "The model has open sizes. Choose them with inputs= (--input)."


def _left_out(rows: Sequence[Row]) -> list[str]:
    """A line for each of the reasons that cost the most time."""
    shares, counts = dict[tuple[str, str], float](), Counter[tuple[str, str]]()
    for row in rows:
        if row.reason:
            counts[key := (row.op, row.reason)] += 1
            shares[key] = shares.get(key, 0) + row.share
    lines = [
        shortened(f"{counts[op, reason]} {op}, {percentage(share)}: {reason}", 160)
        for (op, reason), share in sorted(shares.items(), key=lambda item: -item[1])
    ]
    return limited(lines, _MOST_REASONS, "{} kinds".format)


def _table_text(rows: Sequence[Row]) -> str:
    columns = {
        "time": [duration(row.seconds) for row in rows],
        "share": [percentage(row.share) for row in rows],
        "op": [shortened(row.op, 32) for row in rows],
        "node": [shortened_name(row.node, 44) for row in rows],
        "calls": [f"{row.calls:,}" * (row.calls > 1) for row in rows],
        "multiply_adds": [f"{row.multiply_adds:,}" if row.multiply_adds else "" for row in rows],
        "partition": [str(row.partition or "") for row in rows],
        "kernel or reason": [row.reason or row.kernel or row.note for row in rows],
    }
    return aligned(columns, right=("time", "share", "calls", "multiply_adds", "partition"))
