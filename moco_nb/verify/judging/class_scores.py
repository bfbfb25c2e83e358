"""Judges class scores by what they are used for: the top class, and the distribution."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from moco_nb.canonical import ops
from moco_nb.ir import Array, Graph, Node, Value
from moco_nb.ir.emitter import flattened
from moco_nb.measures import as_rows, is_float, masked

_AFTER_A_HEAD = ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Where, ops.Cast, ops.ReduceMean, ops.AvgPool
"""Ops that may lie between a classifier's last layer and its logits, as do those that move data."""
_WIDEST_LOGITS = 20
"""Rows with a larger standard deviation than this hold measurements, such as pixels."""
_HALF_STEP = 1 / 512
"""An 8-bit softmax rounds smaller probabilities to zero."""


def _last_layers(output: Value, producers: dict[Value, Node]) -> set[Node]:
    """The nodes that compute an output, looking past biases, masks and reshapes."""
    layers, seen, waiting = set(), {output}, [output]
    for node in filter(None, map(producers.get, waiting)):
        if node.op in _AFTER_A_HEAD or node.op.family in ("shape", "quantization"):
            operands = {value for value in node.inputs if value and not value.const} - seen
            waiting += operands
            seen |= operands
        else:
            layers.add(node)
    return layers


class Head(NamedTuple):
    """What the graph suggests of an output. Its values decide the rest."""

    may_be_logits: bool
    follows_sigmoid: bool

    def is_sigmoid(self, scores: Array) -> bool:
        """Whether each of the scores is a probability of its own."""
        is_possible = self.follows_sigmoid and scores.dtype.kind == "f"
        return is_possible and bool(((scores >= 0) & (scores <= 1)).all())

    def holds_probabilities(self, scores: Array) -> bool:
        """Whether the scores are probabilities, each of its own or in rows that sum to one."""
        return self.is_sigmoid(scores) or _distribution_axis(scores) is not None


def heads(graph: Graph) -> list[Head]:
    """What the graph suggests of each of its outputs."""
    producers = {value: node for node in flattened(graph.nodes) for value in node.outputs}
    found = []
    for name, value in zip(graph.output_names, graph.outputs):
        layers, rank = _last_layers(value, producers), len(value.type.shape or ())
        may_be_logits = "logit" in name.lower() or _is_classifier(layers, rank)
        found.append(Head(may_be_logits, {node.op for node in layers} == {ops.Sigmoid}))
    return found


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
        lost = np.minimum((scores == 0).sum(axis) * _HALF_STEP, 0.5)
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
    filled = np.where(own > 0, own, np.clip(other.astype(float), 1e-30, _HALF_STEP))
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

    def __init__(self, head: Head, axes: Callable[[int], tuple[int, ...]]) -> None:
        self._head, self._axes = head, axes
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
                last = self._axes(want.ndim)[-1]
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
