"""Gathers what the trials show of one output, and whether that is enough to judge it by."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from moco_nb.ir import Array, Graph
from moco_nb.ir.state import state_positions
from moco_nb.measures import Error, is_float, masked
from moco_nb.verify.dataflow import reached_from_inputs, varying_with
from moco_nb.verify.judging.class_scores import Agreement, Head, heads
from moco_nb.verify.judging.criteria import channel_axes

Pair = tuple[Array, Array]
"""One output as it should be and as it came, as real numbers in one layout."""
Runs = dict[int, Pair]
"""The pairs of one output, by the number of the trial."""


class Measures:
    """Every measure of one output, over some runs."""

    def __init__(self, head: Head, axes: Callable[[int], tuple[int, ...]]) -> None:
        self.error, self.classes = Error(by_sample=True), Agreement(head, axes)
        self.with_masks = Error(finds_masks=False)
        """The error in runs that seemed to hold a mask, which may be a channel's large offset."""
        self._head, self._axes = head, axes

    def add(self, want: Array, got: Array) -> None:
        """Counts one run."""
        self.error.add(want, got, self._axes(want.ndim))
        if want.dtype.kind == "f" and want.size and masked(want) is not None:
            self.with_masks.add(want, got, self._axes(want.ndim))
        self.classes.add(want, got)

    def over(self, pairs: Iterable[Pair]) -> Measures:
        """New measures of the same output, over these runs."""
        measures = Measures(self._head, self._axes)
        for want, got in pairs:
            measures.add(want, got)
        return measures


class OutputRecord:
    """What the trials showed of the output at `position`."""

    def __init__(self, graph: Graph, position: int, measures: Measures, is_fixed: bool) -> None:
        self.name, self.value = graph.output_names[position], graph.outputs[position]
        self.position, self.measures, self._is_fixed = position, measures, is_fixed
        self.mismatch = ""
        """A fault that needs no measuring, such as a wrong shape."""
        self.useless: dict[str, None] = {}
        """The reasons for which some trials showed nothing."""
        self.runs: Runs = {}
        """The trials that were measured."""
        self.pairs: list[Pair] = []
        """Every trial in which the shapes agreed, measured or not."""
        self.is_float = True
        self._usable: list[Array] = []

    def add(self, trial: int, want: Array, got: Array) -> None:
        """Measures one trial."""
        self.runs[trial], self.is_float = (want, got), is_float(want)
        self.measures.add(want, got)
        if not want.size:
            self.useless["empty"] = None
        elif self.is_float and not _is_finite_or_masked(want):
            self.useless["not finite"] = None
        else:
            self._usable.append(want)

    def doubt(self, has_one_feed: bool) -> str:
        """Why a wrong model could have given this output as well, if one could."""
        if not self._usable:
            reasons = " or ".join(self.useless)
            return f"it is {reasons}" if reasons else "the source did not run"
        first, *others = self._usable
        if self._is_fixed or not all(np.array_equal(want, first) for want in others):
            return ""
        is_flat = (first == first.flat[0]).all() and (first.size > 1 or not first.any())
        return "" if (has_one_feed or not others) and not is_flat else "it is constant"


def _is_finite_or_masked(want: Array) -> bool:
    """Minus infinity beside finite elements is a mask, as on the logits of forbidden tokens."""
    is_finite = np.isfinite(want)
    return bool(is_finite.any() and (is_finite | (want == -np.inf)).all())


def empty_records(graph: Graph) -> list[OutputRecord]:
    """A record for each output, which knows whether the output is constant by design.

    A shape is, and a table of classes, and a state that no input changes. In a model whose inputs
    reach no output at all, something is amiss, and none counts.
    """
    is_reached = not reached_from_inputs(graph).isdisjoint(graph.outputs)
    varying, state = varying_with(graph.inputs, graph), state_positions(graph)
    fed = varying_with((v for i, v in enumerate(graph.inputs) if i not in state), graph)
    axes, records = channel_axes(graph), []
    for i, (value, head) in enumerate(zip(graph.outputs, heads(graph))):
        is_fixed = is_reached and value not in (fed if i in state.values() else varying)
        records.append(OutputRecord(graph, i, Measures(head, axes), is_fixed))
    return records
