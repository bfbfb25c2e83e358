"""Gathers what the trials show of one output, and whether that is enough to judge it by.

Class scores are also measured by what they are used for: the top class, and the distribution.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from moco_nb.canonical import ops
from moco_nb.ir import Array, Graph, Node
from moco_nb.ir.emitter import flattened
from moco_nb.ir.graph import reachable
from moco_nb.ir.state import state_positions
from moco_nb.measures import Error, as_rows, is_float, masked
from moco_nb.verify.dataflow import reached_from_inputs, varying_with
from moco_nb.verify.judging.criteria import channel_axes

Pair = tuple[Array, Array]
"""One output as it should be and as it came, as real numbers in one layout."""
Runs = dict[int, Pair]
"""The pairs of one output, by the number of the trial."""

_AFTER_A_HEAD = ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Where, ops.Cast, ops.ReduceMean, ops.AvgPool
"""Ops that may lie between a classifier's last layer and its logits, as do those that move data."""
_WIDEST_LOGITS = 20
"""Rows with a larger standard deviation than this hold measurements, such as pixels."""
HALF_STEP = 1 / 512
"""An 8-bit softmax rounds smaller probabilities to zero."""


class Head(NamedTuple):
    """What the graph suggests of an output. Its values decide the rest."""

    may_be_logits: bool
    follows_sigmoid: bool
    axes: Callable[[int], tuple[int, ...]]
    """For its rank, the axes that may hold its channels."""

    def is_sigmoid(self, scores: Array) -> bool:
        """Whether each of the scores is a probability of its own."""
        is_possible = self.follows_sigmoid and scores.dtype.kind == "f"
        return is_possible and bool(((scores >= 0) & (scores <= 1)).all())

    def holds_probabilities(self, scores: Array) -> bool:
        """Whether the scores are probabilities, each of its own or in rows that sum to one."""
        return self.is_sigmoid(scores) or _distribution_axis(scores) is not None


def heads(graph: Graph) -> Iterator[Head]:
    """What the graph suggests of each of its outputs, by the last layers that compute it."""
    producers = {v: node for node in flattened(graph.nodes) for v in node.outputs if not v.const}
    moves, axes = ("shape", "quantization"), channel_axes(graph)
    operands = {
        v: n.inputs for v, n in producers.items() if n.op in _AFTER_A_HEAD or n.op.family in moves
    }
    for name, output in zip(graph.output_names, graph.outputs):
        tail = reachable([output], lambda value: operands.get(value, ()))
        layers = {producers[value] for value in tail.keys() - operands if value in producers}
        is_classifier = _is_classifier(layers, len(output.type.shape or ()))
        follows_sigmoid = {node.op for node in layers} == {ops.Sigmoid}
        yield Head("logit" in name.lower() or is_classifier, follows_sigmoid, axes)


def _is_classifier(last_nodes: set[Node], rank: int) -> bool:
    """Whether one layer alone makes the output. The other nodes may only make masks."""
    makers = [node.op for node in last_nodes if str(node.output.type.dtype).startswith("float")]
    is_dense = len(makers) == 1 and makers[0].family == "linear" and rank < 4
    return is_dense or makers == [ops.LogSoftmax] or (makers == [ops.Conv] and rank < 3)


def _distribution_axis(scores: Array) -> int | None:
    """The axis along which the scores are probabilities that sum to one, if there is one."""
    is_real = is_float(scores) and scores.dtype.kind != "c"
    if not (is_real and scores.ndim and scores.size and scores.min() >= 0):
        return None
    for axis in (scores.ndim - 1, min(1, scores.ndim - 1)):
        # An 8-bit softmax over many classes loses the mass that it rounds to zero.
        lost = np.minimum((scores == 0).sum(axis) * HALF_STEP, 0.5)
        sums = scores.sum(axis, dtype=float)
        if scores.shape[axis] > 1 and ((sums < 1.05) & (sums > 0.95 - lost)).all():
            return axis
    return None


def log_softmax(logits: Array) -> Array:
    """The log-probabilities along the last axis, in float64."""
    shifted = logits.astype(float) - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def _log_probabilities(own: Array, other: Array) -> Array:
    """A zero stands for what the other model has there, as far as rounding could hide that."""
    filled = np.where(own > 0, own, np.clip(other.astype(float), 1e-30, HALF_STEP))
    return log_softmax(np.log(filled))


def _spread(logits: Array) -> float:
    """The typical standard deviation within a row, masks apart."""
    is_live = np.isfinite(logits)
    if (is_mask := masked(np.where(is_live, logits, 0))) is not None:
        is_live &= ~is_mask
    return float(np.median(logits.std(axis=-1, dtype=float, where=is_live)[is_live.any(axis=-1)]))


class Agreement:
    """How two models' class scores agree over any number of runs.

    It is about class scores only while every run of the reference looks like them.
    """

    def __init__(self, head: Head) -> None:
        self._head = head
        self._rows = self._agreeing = 0
        self._divergence, self._spreads = 0.0, list[float]()
        self._is_ruled_out = False
        self.holds_probabilities = True

    def add(self, want: Array, got: Array) -> None:
        """Counts one run."""
        if not want.size or np.isnan(want if is_float(want) else 0).any():
            return
        axis = _distribution_axis(want)
        is_sigmoid = self._head.is_sigmoid(want)
        self.holds_probabilities &= axis is not None or is_sigmoid
        with np.errstate(all="ignore"):
            if axis is not None:
                self._add_probabilities(as_rows(want, axis), as_rows(got, axis))
            elif is_sigmoid and want.shape[1:] in ((), (1,)):
                self._add_probabilities(*(np.c_[1 - p.ravel(), p.ravel()] for p in (want, got)))
            elif self._head.may_be_logits and want.dtype.kind == "f" and want.ndim:
                last = self._head.axes(want.ndim)[-1]
                self._add_logits(as_rows(want, last), as_rows(got, last))
            else:
                self._is_ruled_out = True

    def _add_probabilities(self, want: Array, got: Array) -> None:
        self._add_rows(_log_probabilities(want, got), _log_probabilities(got, want), want, got)

    def _add_logits(self, want: Array, got: Array) -> None:
        is_usable = np.isfinite(want.max(axis=-1))
        self._is_ruled_out |= want.shape[-1] < 2
        if is_usable.any() and not self._is_ruled_out:
            want, got = want[is_usable], got[is_usable]
            self._spreads.append(_spread(want))
            self._add_rows(log_softmax(want), log_softmax(got), want, got)

    def _add_rows(self, log_want: Array, log_got: Array, want: Array, got: Array) -> None:
        chosen = np.take_along_axis(want, got.argmax(axis=-1)[:, None], axis=-1)[:, 0]
        self._agreeing += int((chosen == want.max(axis=-1)).sum())
        self._rows += len(want)
        chances = np.exp(log_want)
        divergence = float((chances * (log_want - log_got)).sum(where=chances > 0))
        self._divergence += math.inf if math.isnan(divergence) else max(divergence, 0.0)

    def _mean(self, total: float) -> float:
        """The mean for a row, or NaN if the output is something other than class scores."""
        is_wide = min(self._spreads, default=0) > _WIDEST_LOGITS
        return math.nan if self._is_ruled_out or is_wide or not self._rows else total / self._rows

    @property
    def top1(self) -> float:
        """The share of rows in which the candidate picks a class that the reference ranks first."""
        return self._mean(self._agreeing)

    @property
    def kl(self) -> float:
        """The mean Kullback-Leibler divergence of a row from the reference's, in nats."""
        return self._mean(self._divergence)


class Measures:
    """Every measure of one output, over some runs."""

    def __init__(self, head: Head, pairs: Iterable[Pair] = ()) -> None:
        self.head, self.error, self.classes = head, Error(by_sample=True), Agreement(head)
        self.with_masks = Error(finds_masks=False)
        """The error in runs that seemed to hold a mask, which may be a channel's large offset."""
        for want, got in pairs:
            self.add(want, got)

    def add(self, want: Array, got: Array) -> None:
        """Counts one run."""
        self.error.add(want, got, axes := self.head.axes(want.ndim))
        if want.dtype.kind == "f" and want.size and masked(want) is not None:
            self.with_masks.add(want, got, axes)
        self.classes.add(want, got)


class OutputRecord:
    """What the trials showed of the output at `position`."""

    def __init__(self, graph: Graph, position: int, head: Head, is_fixed: bool) -> None:
        self.name, self.value = graph.output_names[position], graph.outputs[position]
        self.position, self.measures, self._is_fixed = position, Measures(head), is_fixed
        self.mismatch = ""
        """A fault that needs no measuring, such as a wrong shape."""
        self.pairs: list[Pair] = []
        """Every trial in which the shapes agreed."""
        self.runs: Runs = {}
        """Those that were measured, which leaves out any whose error rounding explains."""

    def doubt(self, has_one_feed: bool) -> str:
        """Why a wrong model could have given this output as well, if one could."""
        flaws = [_flaw(want) for want, _ in self.runs.values()]
        if all(flaws):
            flaws += ["too sensitive to rounding"] * (len(self.pairs) - len(self.runs))
            return f"it is {' or '.join(sorted(set(flaws)))}" if flaws else "the source did not run"
        first, *others = (want for (want, _), flaw in zip(self.runs.values(), flaws) if not flaw)
        if self._is_fixed or not all(np.array_equal(want, first) for want in others):
            return ""
        is_flat = (first == first.flat[0]).all() and (first.size > 1 or not first.any())
        return "" if (has_one_feed or not others) and not is_flat else "it is constant"


def _flaw(want: Array) -> str:
    """Why a run shows nothing, if it does not. Minus infinity beside finite elements is a mask."""
    if not (want.size and is_float(want)):
        return "" if want.size else "empty"
    is_finite = np.isfinite(want)
    return "" if is_finite.any() and (is_finite | (want == -np.inf)).all() else "not finite"


def empty_records(graph: Graph) -> Iterator[OutputRecord]:
    """A record for each output, which knows whether the output is constant by design.

    A shape is, and a table of classes, and a state that no input changes. In a model whose inputs
    reach no output at all, something is amiss, and none counts.
    """
    is_reached = not reached_from_inputs(graph).isdisjoint(graph.outputs)
    varying, state = varying_with(graph.inputs, graph), state_positions(graph)
    fed = varying_with((v for i, v in enumerate(graph.inputs) if i not in state), graph)
    for i, (value, head) in enumerate(zip(graph.outputs, heads(graph))):
        is_fixed = is_reached and value not in (fed if i in state.values() else varying)
        yield OutputRecord(graph, i, head, is_fixed)
