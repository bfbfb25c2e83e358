"""Gathers what the runs show of one output, and whether that is enough to judge it by."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from moco_nb.ir import Array, Graph
from moco_nb.measures import Error, is_float, masked
from moco_nb.verify.classes import Agreement, Head
from moco_nb.verify.replays import Pair, Runs
from moco_nb.verify.rounding import varying_with
from moco_nb.verify.streams import state_positions


class Tally:
    """Every measure of one output, over some runs."""

    def __init__(self, head: Head, axes: dict[int, tuple[int, ...]]) -> None:
        self.error, self.classes = Error(by_sample=True), Agreement(head, axes)
        self.with_masks = Error(finds_masks=False)
        """Of the runs that seemed to hold a mask, which may be a channel with a large offset."""
        self._head, self._axes = head, axes

    def add(self, want: Array, got: Array) -> None:
        axes = self._axes.get(want.ndim, [want.ndim - 1])
        self.error.add(want, got, axes)
        if want.dtype.kind == "f" and want.size and masked(want) is not None:
            self.with_masks.add(want, got, axes)
        self.classes.add(want, got)

    def like(self, pairs: Iterable[Pair]) -> Tally:
        """A new tally of the same output, over these runs."""
        tally = Tally(self._head, self._axes)
        for want, got in pairs:
            tally.add(want, got)
        return tally


class Evidence:
    """An output `is_fixed` if no other values of the inputs could show more of it."""

    def __init__(self, tally: Tally, is_fixed: bool) -> None:
        self.tally, self._is_fixed = tally, is_fixed
        self.mismatch = ""
        """A fault that needs no measuring, such as a wrong shape."""
        self.blanks: dict[str, None] = {}
        """Why runs told nothing."""
        self.runs: Runs = {}
        """The runs that were measured."""
        self.is_float = True
        self._first: Array | None = None
        self._usable_runs, self._has_varied = 0, False

    def add(self, trial: int, want: Array, got: Array) -> None:
        self.runs[trial], self.is_float = (want, got), is_float(want)
        self.tally.add(want, got)
        if not want.size:
            self.blanks["empty"] = None
        elif self.is_float and not _is_finite_or_masked(want):
            self.blanks["not finite"] = None
        else:
            self._usable_runs += 1
            self._first = want if self._first is None else self._first
            self._has_varied |= not np.array_equal(want, self._first)

    def doubt(self, has_one_feed: bool) -> str:
        """Why a wrong model could have given this output as well, if one could."""
        if (first := self._first) is None:
            return f"it is {' or '.join(self.blanks)}" if self.blanks else "the source did not run"
        if self._has_varied or self._is_fixed:
            return ""
        is_flat = (first == first.flat[0]).all() and (first.size > 1 or not first.any())
        return "" if (has_one_feed or self._usable_runs == 1) and not is_flat else "it is constant"


def _is_finite_or_masked(want: Array) -> bool:
    """Minus infinity beside finite elements is a mask, as on the logits of forbidden tokens."""
    is_finite = np.isfinite(want)
    return bool(is_finite.any() and (is_finite | (want == -np.inf)).all())


def fixed_outputs(graph: Graph) -> list[bool]:
    """For each output, whether it is constant by design.

    A shape is, and a table of classes, and a state that no input changes. In a model whose inputs
    reach no output at all, something is amiss, and none counts.
    """
    reached, state = set(graph.inputs), state_positions(graph)
    for node in graph.nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    if reached.isdisjoint(graph.outputs):
        return [False] * len(graph.outputs)
    varying = varying_with(graph.inputs, graph)
    fed = varying_with((v for i, v in enumerate(graph.inputs) if i not in state), graph)
    return [
        value not in (fed if i in state.values() else varying)
        for i, value in enumerate(graph.outputs)
    ]
