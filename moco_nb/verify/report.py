"""What a verification found."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from moco_nb import displays
from moco_nb.errors import printable
from moco_nb.ir import Graph, Node
from moco_nb.measures import Channel
from moco_nb.verify.criteria import Criterion

if TYPE_CHECKING:
    from pandas import DataFrame

Verdict = Literal["match", "differs", "inconclusive", "failed"]
ROUNDING = 1e-5
"""Below this an error depends on the processor, so notebook displays leave its digits out."""
_MOST_LISTED = 8


class OutputRow(NamedTuple):
    output: str
    verdict: Verdict
    error: float = math.nan
    """The largest, as a share of the largest magnitude."""
    absolute_error: float = math.nan
    snr: float = math.nan
    """In dB, of the part of the output that varies."""
    worst_channel: int | None = None
    channel_snr: float = math.nan
    detail: str = ""
    top1_agreement: float = math.nan
    """For class scores, the share of rows in which both models rank the same class first."""
    kl_divergence: float = math.nan
    """For class scores, the mean Kullback-Leibler divergence of a row, in nats."""


class Estimate(NamedTuple):
    """A figure with its 95% interval, whose ends are NaN if there was only one sample."""

    value: float
    low: float
    high: float

    def text(self, style: str) -> str:
        interval = f" ({self.low:{style}} to {self.high:{style}})"
        return f"{self.value:{style}}" + interval * (not math.isnan(self.low))


class Quality(NamedTuple):
    """How well each model does its task, by one metric on one labelled output."""

    output: str
    metric: str
    samples: int
    before: Estimate
    after: Estimate
    change: Estimate
    """Its interval is paired: both models were scored on the same samples."""
    is_worse: bool
    """Whether all of that interval is a loss of more than `max_drop`."""

    @property
    def style(self) -> str:
        """The format in which the figures are shown."""
        return ".1%" if self.metric in ("accuracy", "top5") else ".4g"

    def lines(self, is_exact: bool) -> list[tuple[str, str]]:
        is_rounding = not is_exact and abs(self.change.value) < ROUNDING * abs(self.before.value)
        change = self.change.text("+" + self.style.replace("4", "2"))
        if is_rounding and "%" not in self.style:
            change = "< 1e-5 of the figure"
        samples = f"{self.samples:,} sample{'s' * (self.samples != 1)}"
        return [
            ("quality", f"{self.metric} of {quoted(self.output)} on {samples}, with 95% intervals"),
            ("  before", self.before.text(self.style)),
            ("  after", self.after.text(self.style)),
            ("  change", change + "; a significant loss" * self.is_worse),
        ]


class NodeRow(NamedTuple):
    """A source node whose output has a counterpart in the result."""

    node: str
    op: str
    depth: int
    verdict: Literal["match", "differs", "inherited"]
    error: float
    own_error: float
    """What would remain if the node's inputs were right; NaN where the interpreter cannot tell."""
    inherited_error: float
    snr: float
    own_snr: float
    worst_channel: int | None
    channel_snr: float
    ruined_channels: tuple[int, ...]
    paired_with: str
    covers: tuple[str, ...]
    """This node and those before it that have no counterpart, having been fused into it."""


class Fault(NamedTuple):
    """Where a difference starts. Whatever was not found is empty."""

    node: str = ""
    op: str = ""
    covers: tuple[str, ...] = ()
    pass_name: str = ""
    rule: str = ""
    explanation: str = ""

    def at(self, place: Fault) -> Fault:
        return self._replace(node=place.node, op=place.op, covers=place.covers)


def error_text(error: float, is_exact: bool = False) -> str:
    if math.isnan(error):
        return "unknown"
    if error < ROUNDING and not is_exact:
        return "< 1e-5"
    return f"{error:.2g}".replace("e-0", "e-").replace("e+0", "e")


def channels_text(channels: Sequence[Channel]) -> str:
    positions = [channel.position for channel in channels if channel.axis == channels[0].axis]
    noun = "channels" if len(positions) > 1 else "channel"
    return f"{noun} {listed(map(str, positions))} on axis {channels[0].axis}"


def quoted(name: str) -> str:
    """Converters join the names of fused nodes into very long ones."""
    return repr(name if len(name) <= 80 else f"{name[:79]}…")


def listed(texts: Iterable[str], most: int = _MOST_LISTED) -> str:
    texts = list(texts)
    return ", ".join(texts[:most]) + f" and {len(texts) - most} more" * (len(texts) > most)


class Report:
    """True if every output matches. An output that shows nothing either way does not."""

    def __init__(
        self,
        graph: Graph,
        *,
        reference: str,
        runtime: str,
        criterion: Criterion,
        runs: str,
        outputs: Sequence[OutputRow],
        nodes: dict[Node, NodeRow],
        fault: Fault | None,
        notes: Sequence[str],
        quality: Sequence[Quality] = (),
        is_import_checked: bool = True,
    ) -> None:
        self.quality = quality
        self.is_import_checked = is_import_checked
        """False if the interpreter stood in for the runtime of a source that was imported."""
        self.graph, self.criterion, self.runs = graph, criterion, runs
        self.reference, self.runtime = reference, runtime
        """What ran the source, and what ran the result."""
        self.outputs, self.nodes, self.fault, self.notes = outputs, nodes, fault, notes

    @property
    def verdict(self) -> Verdict:
        verdicts = {row.verdict for row in self.outputs}
        worst_first: tuple[Verdict, ...] = "failed", "differs", "inconclusive"
        return next((verdict for verdict in worst_first if verdict in verdicts), "match")

    @property
    def ok(self) -> bool:
        return self.verdict == "match"

    def __bool__(self) -> bool:
        return self.ok

    def table(self) -> DataFrame:
        """A row for each paired node after `per_node=True`, else for each output."""
        return displays.views().report_table(self)  # type: ignore[no-any-return]

    @property
    def headline(self) -> str:
        finding = {
            "match": "The outputs match",
            "differs": "The outputs differ",
            "inconclusive": "Inconclusive",
            "failed": "The result does not run",
        }[self.verdict]
        if self.is_import_checked:
            return finding
        return f"{finding}, {'but' if self.ok else 'and'} the import was not checked"

    def lines(self, is_exact: bool = False) -> list[tuple[str, str]]:
        """Each finding under a label. Unless `is_exact`, they read alike on every machine."""
        ran = f"the source in {self.reference}, the result in {self.runtime}, on {self.runs}"
        lines = [("ran", ran), ("needs", str(self.criterion))]
        rows = sorted(self.outputs, key=lambda row: row.verdict == "match")
        for row in rows[:_MOST_LISTED]:
            lines.append(("output", self._output_text(row, is_exact)))
            if not math.isnan(row.top1_agreement):
                divergence = error_text(row.kl_divergence, is_exact)
                text = f"top-1 agreement {row.top1_agreement:.1%}, KL divergence {divergence}"
                lines.append(("", text))
        if len(rows) > _MOST_LISTED:
            lines.append(("", f"and {len(rows) - _MOST_LISTED} more"))
        lines += [line for quality in self.quality for line in quality.lines(is_exact)]
        if self.nodes:
            differing = sum(row.verdict != "match" for row in self.nodes.values())
            lines.append(("nodes", f"{len(self.nodes):,} compared, {differing:,} differ"))
        if self.nodes and self.criterion.min_snr is not None:
            noisy = sorted(
                (r for r in self.nodes.values() if r.own_error >= ROUNDING), key=lambda r: r.own_snr
            )
            texts = (f"{quoted(row.node)} ({row.own_snr:.0f} dB)" for row in noisy[:3])
            lines += [("noisiest", listed(texts))] * bool(noisy)
        if fault := self.fault:
            fused = listed(map(quoted, fault.covers[:-1]))
            node = f"{fault.node!r} ({fault.op})" + f", computed with {fused}" * bool(fused)
            lines += [("first node", node)] * bool(fault.node)
            lines += [("cause", fault.explanation)] * bool(fault.explanation)
        return [(label, printable(text)) for label, text in lines]

    def _output_text(self, row: OutputRow, is_exact: bool) -> str:
        parts = [f"{quoted(row.output)}: {row.verdict}"]
        if row.verdict in ("match", "differs") and not math.isnan(row.error):
            parts.append(f"error {error_text(row.error, is_exact)}")
            if row.error >= ROUNDING and math.isfinite(row.snr):
                parts.append(f"{row.snr:.0f} dB")
        return ", ".join(parts) + f"; {row.detail}" * bool(row.detail)

    def _text(self, is_exact: bool) -> str:
        lines = [*self.lines(is_exact), *(("note", printable(note)) for note in self.notes)]
        width = max(len(label) for label, _ in lines)
        return "\n".join(
            [f"{self.headline}.", *(f"  {label:{width}}  {text}" for label, text in lines)]
        )

    def __str__(self) -> str:
        return self._text(is_exact=True)

    def __repr__(self) -> str:
        return self._text(is_exact=False)

    def _repr_html_(self) -> str:
        return str(displays.views().report_html(self))
