"""Compares inner tensors, and separates each node's own error from the one that it inherits."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Literal

import numpy as np

from moco_nb.canonical import ops
from moco_nb.ir import Array, Graph, Node, Value
from moco_nb.measures import Error, is_float, squared_error
from moco_nb.verify.judging.criteria import Criterion, channel_axes
from moco_nb.verify.judging.simulation import Sensitivity
from moco_nb.verify.locating import tensors
from moco_nb.verify.locating.tensors import TensorPair, Window
from moco_nb.verify.report import Fault, NodeRow, quoted
from moco_nb.verify.running.pair import ModelPair, Outputs, Trial, as_stored, dequantized
from moco_nb.verify.running.process import RunFailed
from moco_nb.verify.running.runners import Feed, Runner

_MOST_WINDOWS = 16
_MOST_COVERED = 64
_DWARFED = 0.01
"""An error of a node's own causes nothing if it has under this share of the inherited power."""
_MOST_PASSES = 8
"""Separating errors may compute each node this many times on average, where few tensors pair."""
_Pairs = Mapping[Value, TensorPair]


def gives_new_nan(outputs: Outputs) -> bool:
    """Whether the candidate has NaN where the reference has not, or infinity for a number."""
    return any(
        ((np.isnan(got) & ~np.isnan(want)) | (np.isinf(got) & np.isfinite(want))).any()
        for want, got in outputs
        if got is not None and got.shape == want.shape
        if is_float(got) and not np.isfinite(got).all()
    )


class _Errors:
    """The errors of one tensor, over all runs."""

    def __init__(self, twin: Value) -> None:
        self.twin, self.is_float, self.has_new_nan = twin, True, False
        self.total, self.own, self.inherited = Error(), Error(), Error()
        self.is_rounding = False
        """Whether rounding in the node and in its inputs is enough to explain its own error."""
        self.rounding_noise: float | None = None
        """If we calibrated the tensor, the noise of rounding it in the runtime."""


class NodeComparison:
    """The errors at each node of the reference that has a twin in the candidate."""

    def __init__(self, pair: ModelPair, criterion: Criterion) -> None:
        self._pair, self._criterion, self._graph = pair, criterion, pair.reference.graph
        self._errors: dict[Value, _Errors] = {}
        self._axes = channel_axes(self._graph)
        self._order = {node: i for i, node in enumerate(self._graph.nodes)}
        self._seeks_nan, self._steps_left = False, 0

    def compare(self, trials: Sequence[Trial], failing: Sequence[Value]) -> None:
        """Goes through a large model in windows, and stops at the fault that `failing` shows."""
        self._seeks_nan = gives_new_nan(self._pair.rerun(trials[0]))
        self._steps_left = _MOST_PASSES * len(self._order) * len(trials)
        windows, is_noisy = tensors.windows(self._pair, trials[0].feed), self._criterion.is_noisy
        for count, window in enumerate(windows, 1):
            self._compare_window(window, trials, splits_all=is_noisy or len(windows) == 1)
            fault = not is_noisy and self.first_fault(failing)
            if count < len(windows) and (count == _MOST_WINDOWS or (fault and fault.node)):
                skipped = f"nodes after {quoted(window.ours[-1].name)} were not compared"
                self._pair.notes.append(f"The model is large, so {skipped}.")
                break

    def _compare_window(self, window: Window, trials: Sequence[Trial], splits_all: bool) -> None:
        """Unless it `splits_all`, only errors past the tolerance are split into their parts."""
        # Earlier tensors that the window reads are fetched again, as each run may round otherwise.
        earlier = {v: self._errors[v].twin for v in self._slice(window.ours, self._errors)[1]}
        theirs = list(dict.fromkeys([*earlier.values(), *window.theirs]))
        whole, twins = Window([*earlier, *window.ours], theirs), dict[Value, Value]()
        for feed in (trial.feed for trial in trials):
            known = tensors.paired_tensors(self._pair, feed, whole, twins, self._criterion.min_snr)
            for value in (value for value in known if value not in earlier):
                self._measure(value, known[value])
                if self._steps_left > 0 and (splits_all or self._differs(value)):
                    with suppress(RunFailed), np.errstate(all="ignore"):
                        self._split_error(value, feed, known)
            with suppress(RunFailed):
                self._measure_rounding(feed, known, earlier)
            known.clear()  # The next run needs the memory.

    def _measure(self, value: Value, pair: TensorPair) -> None:
        errors = self._errors.setdefault(value, _Errors(pair.twin))
        want, got = pair.as_held(pair.want), pair.as_held(pair.got)
        errors.is_float = is_float(want)
        errors.has_new_nan |= gives_new_nan([(want, got)])
        errors.total.add(want, got, self._axes(want.ndim))

    def _measure_rounding(self, feed: Feed, known: _Pairs, earlier: Container[Value]) -> None:
        """Measures a calibrated result as `damage()` does, but with the runtime's tensors.

        The source's ops would not do here: the quantiser changes weights and biases on purpose,
        to cancel inherited error, and that would count as the layer's own.
        """
        if not (stage := self._pair.candidate.quantized_stage) or stage.calibration.damage is None:
            return
        named = {value.name: value for value in known}
        rounded = {node.inputs[0] for node in stage.nodes if node.op is ops.Quantize}

        def force(value: Value, exact: Array) -> Array | None:
            if value not in rounded or (own := named.get(value.name)) is None:
                return None
            pair, errors = known[own], self._errors[own]
            if not (arrange := tensors.layout_change(got := pair.as_held(pair.got), exact)):
                return None
            if own not in earlier:
                clipped = exact.clip(*pair.clipped_range or (-np.inf, np.inf))
                noise = squared_error(clipped, arrange(got))
                errors.rounding_noise = (errors.rounding_noise or 0) + noise
            return arrange(got).astype(exact.dtype)

        in_stage = self._pair.against(stage)
        in_stage.candidate.interpret(in_stage.to_candidate(feed), force)

    def _split_error(self, value: Value, feed: Feed, known: _Pairs) -> None:
        """The inherited error is what the source's ops make of the errors in their inputs."""
        nodes, operands = self._slice([value], known)
        pair, errors = known[value], self._errors[value]
        self._steps_left -= len(nodes)
        step = Runner(Graph([*self._graph.inputs, *operands], nodes, [value]))
        right_feed = [*feed, *(as_stored(known[v].want, v) for v in operands)]
        wrong_feed = [*feed, *(as_stored(known[v].got, v) for v in operands)]
        right, wrong = (dequantized(step.interpret(x)[0], value) for x in (right_feed, wrong_feed))
        if not right.shape == wrong.shape == pair.want.shape:
            return
        want, got = pair.as_held(pair.want), pair.as_held(pair.got)
        inherited = pair.as_held(wrong).astype(np.result_type(wrong, float)) - pair.as_held(right)
        errors.inherited.add(want, want + inherited)
        # Where the inherited error is not finite, nothing is left to be the node's own.
        own = np.where(np.isfinite(inherited), got - inherited, want)
        errors.own.add(want, own, self._axes(want.ndim))
        if errors.is_float and self._verdict(value) == "differs":
            sensitivity = Sensitivity(step, right_feed, self._criterion, is_everywhere=True)
            errors.is_rounding = sensitivity.explains(0, errors.own)

    def _differs(self, value: Value) -> bool:
        errors = self._errors[value]
        return errors.has_new_nan or not self._criterion.accepts(errors.total, errors.is_float)

    def _verdict(self, value: Value) -> Literal["match", "differs", "inherited"]:
        """A tensor differs only by its node's doing, and not by inherited error or rounding."""
        if not self._differs(value):
            return "match"
        errors, criterion = self._errors[value], self._criterion
        _, operands = self._slice([value], self._errors, _MOST_COVERED)
        if errors.has_new_nan and not any(self._errors[v].has_new_nan for v in operands):
            return "differs"
        if not errors.own.count:
            return "inherited" if any(map(self._differs, operands)) else "differs"
        is_small = errors.own.relative <= criterion.tolerance * errors.inherited.relative
        is_accepted = criterion.accepts(errors.own, errors.is_float)
        return "inherited" if is_small or is_accepted or errors.is_rounding else "differs"

    def _slice(
        self, values: Iterable[Value], known: Container[Value], most: float = math.inf
    ) -> tuple[list[Node], list[Value]]:
        """Up to `most` nodes that make the values from the nearest known tensors, and those."""
        producers, operands = self._graph.producers, dict[Value, None]()
        nodes = list(dict.fromkeys(producers[value] for value in values))
        seen = set(nodes)
        for node in nodes:
            for operand in filter(None, node.inputs):
                producer = producers.get(operand)
                if operand in known:
                    operands[operand] = None
                elif producer and not (operand.const or producer in seen or len(nodes) >= most):
                    seen.add(producer)
                    nodes.append(producer)
        return sorted(nodes, key=self._order.__getitem__), list(operands)

    def _covers(self, value: Value) -> tuple[str, ...]:
        return tuple(node.name for node in self._slice([value], self._errors, _MOST_COVERED)[0])

    def rows(self) -> dict[Node, NodeRow]:
        """A row for each node that was compared, about its worst output."""
        rows, depths = {}, dict[Value, int]()
        for node in self._graph.nodes:
            depth = 1 + max((depths.get(v, 0) for v in node.inputs if v and not v.const), default=0)
            depths |= dict.fromkeys(node.outputs, depth)
            if values := [value for value in node.outputs if value in self._errors]:
                value = max(values, key=lambda value: self._errors[value].total.relative)
                rows[node] = self._row(node, value, depth)
        return rows

    def _row(self, node: Node, value: Value, depth: int) -> NodeRow:
        errors, total = self._errors[value], self._errors[value].total
        row = NodeRow(node.name, node.op.name, depth, self._verdict(value), total.relative)
        if (own := errors.own).count:
            noise = own.noise if errors.rounding_noise is None else errors.rounding_noise
            row = row._replace(own_error=own.relative, own_snr=total.snr_of(noise))
            row = row._replace(inherited_error=errors.inherited.relative)
        if worst := total.worst_channel():
            row = row._replace(worst_channel=worst.position, channel_snr=worst.snr)
        if errors.is_float:
            row = row._replace(ruined_channels=tuple(c.position for c in total.ruined_channels()))
        return row._replace(snr=total.snr, paired_with=errors.twin.name, covers=self._covers(value))

    def _is_cause(self, value: Value) -> bool:
        errors = self._errors[value]
        is_dwarfed = errors.own.noise < _DWARFED * errors.inherited.noise
        return self._verdict(value) == "differs" and not is_dwarfed

    def _is_damaged(self, value: Value) -> bool:
        if self._seeks_nan:
            return self._errors[value].has_new_nan
        return self._differs(value) or bool(self._errors[value].total.ruined_channels())

    def _suspects(self, failing: Iterable[Value]) -> list[Value]:
        """In order, the damaged tensors whose damage reaches one of these outputs."""
        suspects, reached = [], set(failing)
        for node in reversed(self._graph.nodes):
            values = [value for value in node.outputs if value in reached]
            suspects += [v for v in values if v in self._errors and self._is_damaged(v)]
            if any(value not in self._errors or self._is_damaged(value) for value in values):
                reached.update(node.inputs)
        return suspects[::-1]

    def first_fault(self, failing: Iterable[Value]) -> Fault | None:
        """The earliest node at which a NaN arises, or else the earliest that errs by itself.

        If rounding has merely grown, no node is at fault, and the explanation says so.
        """
        if not (suspects := self._suspects(failing)):
            return None
        cause = suspects[0] if self._seeks_nan else next(filter(self._is_cause, suspects), None)
        node = self._graph.producers[value := cause or suspects[0]]
        if cause or self._criterion.is_noisy or not self._differs(value):
            return Fault(node.name, node.op.name, self._covers(value))
        place = f"past the tolerance at {quoted(node.name)} ({node.op.name})"
        return Fault(explanation=f"small differences that grow {place}; no node errs by itself")
