"""Compares inner tensors, and parts each node's own error from what it inherits."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from moco_nb.canonical import ops
from moco_nb.ir import Array, Graph, Node, Value
from moco_nb.measures import Error, is_float, squared_error
from moco_nb.verify.criteria import Criterion, channel_axes
from moco_nb.verify.ends import Ends, real, stored
from moco_nb.verify.jobs import RunFailed
from moco_nb.verify.models import Feed, Model
from moco_nb.verify.pairing import Pair, Window, arranged_like, paired_tensors
from moco_nb.verify.report import Fault, NodeRow, quoted
from moco_nb.verify.rounding import Rounding
from moco_nb.verify.streams import Trial
from moco_nb.verify.windows import windows

_MOST_WINDOWS = 16
_MOST_COVERED = 64
_DWARFED = 0.01
_MOST_PASSES = 8
"""Parting errors may compute each node this many times on average, where few tensors pair."""


def gives_new_nan(outputs: Iterable[tuple[Array, Array | None]]) -> bool:
    """Whether any of the candidate's outputs has lost numbers that the reference's has."""
    return any(
        got is not None and got.shape == want.shape and _has_new_nan(want, got)
        for want, got in outputs
    )


def _has_new_nan(want: Array, got: Array) -> bool:
    """Whether `got` is NaN where `want` is not, or infinite where `want` is finite."""
    if not is_float(got) or np.isfinite(got).all():
        return False
    return bool(((np.isnan(got) & ~np.isnan(want)) | (np.isinf(got) & np.isfinite(want))).any())


class _Span(NamedTuple):
    """The nodes that make some values from the nearest known tensors, and those tensors."""

    nodes: list[Node]
    edge: list[Value]


class _Measured:
    """The errors of one tensor, over all runs."""

    def __init__(self, other: Value) -> None:
        self.other, self.is_float = other, True
        self.total, self.own, self.inherited = Error(), Error(), Error()
        self.has_new_nan = False
        self.is_rounding = False
        """Whether rounding in the node and in its inputs is enough to explain its own error."""
        self.rounding_noise: float | None = None
        """Where we calibrated the tensor: the noise of rounding it, in the runtime."""

    def add_parts(self, want: Array, got: Array, inherited: Array, axes: Sequence[int]) -> None:
        # Where the inherited error is not finite, nothing is left to be the node's own.
        own = np.where(np.isfinite(inherited), got - inherited, want)
        self.inherited.add(want, want + inherited)
        self.own.add(want, own, axes)

    @property
    def own_snr(self) -> float:
        return self.total.snr_of(
            self.own.noise if self.rounding_noise is None else self.rounding_noise
        )


class NodeComparison:
    def __init__(
        self, reference: Model, candidate: Model, ends: Ends, criterion: Criterion, is_foreign: bool
    ) -> None:
        self._reference, self._candidate, self._ends = reference, candidate, ends
        self._graph, self._criterion, self._is_foreign = reference.graph, criterion, is_foreign
        self._measured: dict[Value, _Measured] = {}
        self._axes = channel_axes(reference.graph)
        self._order = {node: i for i, node in enumerate(self._graph.nodes)}
        self._seeks_nan = False
        self._steps_left = 0
        self.notes: list[str] = []

    def compare(self, trials: Sequence[Trial], failing: Sequence[Value]) -> None:
        """Goes through a large model in windows, and stops at the fault that `failing` shows."""
        models, first = (self._reference, self._candidate, self._ends), trials[0]
        got = self._candidate.outputs(self._ends.forward(first.feed))
        self._seeks_nan = gives_new_nan(self._ends.outputs(first.want, got))
        self._steps_left = _MOST_PASSES * len(self._order) * len(trials)
        planned = windows(*models, first.feed, self._is_foreign)
        for count, window in enumerate(planned, 1):
            self._compare_window(window, trials, is_large=len(planned) > 1)
            fault = self._criterion.min_snr is None and self.first_fault(failing)
            if count < len(planned) and (count == _MOST_WINDOWS or (fault and fault.node)):
                last = quoted(window.ours[-1].name)
                self.notes.append(f"The model is large, so nodes after {last} were not compared.")
                break

    def _compare_window(self, window: Window, trials: Sequence[Trial], is_large: bool) -> None:
        """Earlier tensors that it reads are fetched again, as each run may round differently."""
        earlier = {v: self._measured[v].other for v in self._span(window.ours, self._measured).edge}
        whole = Window(
            [*earlier, *window.ours], list(dict.fromkeys([*earlier.values(), *window.theirs]))
        )
        models, twins = (self._reference, self._candidate, self._ends), dict[Value, Value]()
        for trial in trials:
            known = paired_tensors(
                *models, trial.feed, whole, twins, self._criterion, self._is_foreign
            )
            self._measure(
                trial.feed, {v: known[v] for v in known if v not in earlier}, known, is_large
            )
            known.clear()  # The next run needs the memory.

    def _measure(
        self, feed: Feed, new: Mapping[Value, Pair], known: Mapping[Value, Pair], is_large: bool
    ) -> None:
        for value, pair in new.items():
            measured = self._measured.setdefault(value, _Measured(pair.other))
            want, got = pair.as_held(pair.want), pair.as_held(pair.got)
            measured.is_float = is_float(want)
            measured.has_new_nan |= _has_new_nan(want, got)
            axes = self._axes.get(want.ndim, [want.ndim - 1])
            measured.total.add(want, got, axes)
            is_wanted = not is_large or self._criterion.min_snr is not None or self._differs(value)
            if is_wanted and self._steps_left > 0:
                with suppress(RunFailed), np.errstate(all="ignore"):
                    self._part_error(value, feed, known, axes)
        if stage := self._candidate.calibrated_stage:
            with suppress(RunFailed):
                self._measure_rounding(stage, feed, new, known)

    def _measure_rounding(
        self, stage: Graph, feed: Feed, new: Container[Value], known: Mapping[Value, Pair]
    ) -> None:
        """Measures as `damage()` does, but with the runtime's tensors in place of simulated ones.

        The source's ops would not do here: the quantiser changes weights and biases on purpose,
        to cancel inherited error, and that would count as the layer's own.
        """
        named = {value.name: value for value in known}
        rounded = {node.inputs[0] for node in stage.nodes if node.op is ops.Quantize}

        def force(value: Value, exact: Array) -> Array | None:
            if value not in rounded or (own := named.get(value.name)) is None:
                return None
            pair, measured = known[own], self._measured[own]
            got = arranged_like(pair.as_held(pair.got), exact)
            if got is not None and own in new:
                noise = squared_error(exact.clip(*pair.meant_range or (-np.inf, np.inf)), got)
                measured.rounding_noise = (measured.rounding_noise or 0) + noise
            return None if got is None else got.astype(exact.dtype)

        Model(stage).interpret(Ends(self._graph, stage).forward(feed), force)

    def _part_error(
        self, value: Value, feed: Feed, known: Mapping[Value, Pair], axes: Sequence[int]
    ) -> None:
        """The inherited error is what the source's ops make of the errors in their inputs."""
        nodes, edge = self._span([value], known)
        pair, measured = known[value], self._measured[value]
        self._steps_left -= len(nodes)
        step = Model(Graph([*self._graph.inputs, *edge], nodes, [value]))

        def feed_with(side: Callable[[Pair], Array]) -> Feed:
            return [*feed, *(stored(side(known[operand]), operand) for operand in edge)]

        feeds = feed_with(lambda pair: pair.want), feed_with(lambda pair: pair.got)
        right, wrong = (real(step.interpret(arrays)[0], value) for arrays in feeds)
        if right.shape != pair.want.shape or wrong.shape != right.shape:
            return
        inherited = pair.as_held(wrong).astype(np.result_type(wrong, float)) - pair.as_held(right)
        measured.add_parts(pair.as_held(pair.want), pair.as_held(pair.got), inherited, axes)
        if measured.is_float and self._differs(value) and self._is_own(value):
            rounding = Rounding(step, feeds[0], self._criterion, is_everywhere=True)
            measured.is_rounding = rounding.explains(0, measured.own)

    def _differs(self, value: Value) -> bool:
        measured = self._measured[value]
        return measured.has_new_nan or not self._criterion.accepts(
            measured.total, measured.is_float
        )

    def _is_own(self, value: Value) -> bool:
        """Whether a difference is the node's doing, and not inherited error or rounding, grown."""
        measured, criterion = self._measured[value], self._criterion
        if measured.has_new_nan or not measured.own.count:
            edge = self._span([value], self._measured, _MOST_COVERED).edge
            if measured.has_new_nan and not any(self._measured[v].has_new_nan for v in edge):
                return True
            if not measured.own.count:
                return not any(map(self._differs, edge))
        is_small = measured.own.relative <= criterion.tolerance * measured.inherited.relative
        is_accepted = criterion.accepts(measured.own, measured.is_float)
        return not (is_small or is_accepted or measured.is_rounding)

    def _span(
        self, values: Iterable[Value], known: Container[Value], most: float = math.inf
    ) -> _Span:
        producers, edge = self._graph.producers, dict[Value, None]()
        nodes = list(dict.fromkeys(producers[value] for value in values))
        seen = set(nodes)
        for node in nodes:
            for operand in filter(None, node.inputs):
                producer = producers.get(operand)
                if operand in known:
                    edge[operand] = None
                elif producer and not (operand.const or producer in seen or len(nodes) >= most):
                    seen.add(producer)
                    nodes.append(producer)
        return _Span(sorted(nodes, key=self._order.__getitem__), list(edge))

    def _covered(self, value: Value) -> tuple[str, ...]:
        return tuple(n.name for n in self._span([value], self._measured, _MOST_COVERED).nodes)

    def rows(self) -> dict[Node, NodeRow]:
        rows, depths = {}, _depths(self._graph)
        for node in self._graph.nodes:
            if values := [value for value in node.outputs if value in self._measured]:
                value = max(values, key=lambda value: self._measured[value].total.relative)
                rows[node] = self._row(node, value, depths[node])
        return rows

    def _row(self, node: Node, value: Value, depth: int) -> NodeRow:
        measured = self._measured[value]
        total, own, is_parted = measured.total, measured.own, measured.own.count > 0
        worst = total.worst_channel()
        return NodeRow(
            node.name,
            node.op.name,
            depth,
            "match"
            if not self._differs(value)
            else "differs"
            if self._is_own(value)
            else "inherited",
            total.relative,
            own.relative if is_parted else math.nan,
            measured.inherited.relative if is_parted else math.nan,
            total.snr,
            measured.own_snr if is_parted else math.nan,
            worst and worst.position,
            worst.snr if worst else math.inf,
            tuple(channel.position for channel in total.ruined_channels())
            if measured.is_float
            else (),
            measured.other.name,
            self._covered(value),
        )

    def _is_cause(self, value: Value) -> bool:
        """An error of a node's own causes nothing if the one that it inherits dwarfs it."""
        measured = self._measured[value]
        is_dwarfed = measured.own.noise < _DWARFED * measured.inherited.noise
        return self._differs(value) and self._is_own(value) and not is_dwarfed

    def _is_damaged(self, value: Value) -> bool:
        if self._seeks_nan:
            return self._measured[value].has_new_nan
        return self._differs(value) or bool(self._measured[value].total.ruined_channels())

    def _suspects(self, failing: Iterable[Value]) -> list[Value]:
        """In order, the damaged tensors whose damage reaches one of these outputs."""
        suspects, reached = [], set(failing)
        for node in reversed(self._graph.nodes):
            values = [value for value in node.outputs if value in reached]
            suspects += [v for v in values if v in self._measured and self._is_damaged(v)]
            if any(value not in self._measured or self._is_damaged(value) for value in values):
                reached.update(node.inputs)
        return suspects[::-1]

    def first_fault(self, failing: Iterable[Value]) -> Fault | None:
        """The earliest node at which a NaN arises, or else the earliest that errs by itself.

        If rounding has merely grown, no node is at fault, and the explanation says so.
        """
        if not (suspects := self._suspects(failing)):
            return None
        first = self._graph.producers[suspects[0]]
        erring = filter(self._is_cause, suspects)
        if self._seeks_nan:
            culprit = suspects[0]
        elif (found := next(erring, None)) is not None:
            culprit = found
        elif self._criterion.min_snr is None and self._differs(suspects[0]):
            explanation = (
                f"small differences that grow past the tolerance at {quoted(first.name)} "
                f"({first.op.name}); no node errs by itself"
            )
            return Fault(explanation=explanation)
        else:
            culprit = suspects[0]
        node = self._graph.producers[culprit]
        return Fault(node.name, node.op.name, self._covered(culprit))


def _depths(graph: Graph) -> Mapping[Node, int]:
    """The longest path to each node from an input."""
    depths: dict[Node, int] = {}
    for node in graph.nodes:
        before = (graph.producers.get(value) for value in node.inputs if value and not value.const)
        depths[node] = 1 + max((depths[producer] for producer in before if producer), default=0)
    return depths
