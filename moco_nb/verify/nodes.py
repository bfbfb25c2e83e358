"""Compares inner tensors, and parts each node's own error from what it inherits."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress

import numpy as np

from moco_nb.ir import Array, Graph, Node, Value
from moco_nb.verify.ends import Ends, real, stored
from moco_nb.verify.jobs import RunFailed
from moco_nb.verify.measures import Criterion, Error, channel_axes, is_float
from moco_nb.verify.models import Feed, Model, Tensors
from moco_nb.verify.pairing import nearest_arrangement, pair_by_name, pair_by_value, unrounded_name
from moco_nb.verify.report import Fault, NodeRow


def _real_tensors(model: Model, feed: Feed) -> Tensors:
    gains = model.graph.metadata.get("channel_gains", {})
    tensors = {value: real(array, value) for value, array in model.inner(feed).items()}
    for value, array in tensors.items():
        if (gain := gains.get(unrounded_name(value))) is not None:
            with suppress(ValueError):  # an operand named after its reader has another shape
                tensors[value] = array / np.broadcast_to(gain, array.shape)
    return tensors


def _one_step_on(reference: Model, feed: Feed, tensors: Tensors) -> Tensors:
    """Each of these tensors as the source's ops compute it from the given ones before it."""
    computed = {}

    def force(value: Value, array: Array) -> Array | None:
        if value not in tensors or tensors[value].shape != array.shape:
            return None
        computed[value] = real(array, value)
        return stored(tensors[value], value)

    try:
        with np.errstate(all="ignore"):
            reference.interpret(feed, force)
    except RunFailed:
        pass  # what was computed before the op that the interpreter lacks still holds
    return computed


class _Measured:
    def __init__(self, other: Value) -> None:
        self.other, self.is_float = other, True
        self.total, self.own, self.inherited = Error(), Error(), Error()


class NodeComparison:
    def __init__(
        self, reference: Model, candidate: Model, ends: Ends, criterion: Criterion, is_foreign: bool
    ) -> None:
        self._reference, self._candidate, self._ends = reference, candidate, ends
        self._graph, self._criterion, self._is_foreign = reference.graph, criterion, is_foreign
        self._pairs: dict[Value, Value] | None = None
        self._measured: dict[Value, _Measured] = {}
        self._axes = channel_axes(reference.graph)

    def add(self, feed: Feed) -> None:
        want = _real_tensors(self._reference, feed)
        theirs = _real_tensors(self._candidate, self._ends.forward(feed))
        if self._pairs is None:
            self._pairs = pair_by_name(want, theirs, self._is_foreign)
            if self._is_foreign:
                self._pairs = pair_by_value(want, theirs, self._pairs, self._criterion)
            outputs = self._ends.output_pairs()
            self._pairs |= {own: other for own, other in outputs if own in want and other in theirs}
        got = {}
        for value, other in self._pairs.items():
            if (array := nearest_arrangement(theirs[other], want[value])) is not None:
                got[value] = array
        want = {value: want[value] for value in got}
        from_right, from_wrong = (_one_step_on(self._reference, feed, t) for t in (want, got))
        for value, expected in want.items():
            measured = self._measured.setdefault(value, _Measured(self._pairs[value]))
            measured.is_float = is_float(expected)
            axes = self._axes.get(expected.ndim, [expected.ndim - 1])
            measured.total.add(expected, got[value], axes)
            if value in from_right and value in from_wrong:
                with np.errstate(all="ignore"):
                    inherited = from_wrong[value].astype(float) - from_right[value]
                    # Where the inherited error is not finite, nothing is left to be the node's own.
                    own = np.where(np.isfinite(inherited), got[value] - inherited, expected)
                    measured.inherited.add(expected, expected + inherited)
                measured.own.add(expected, own, axes)

    def _differs(self, value: Value) -> bool:
        measured = self._measured[value]
        return not self._criterion.accepts(measured.total, measured.is_float)

    def _is_own(self, value: Value) -> bool:
        """Whether a difference is the node's doing, and not rounding in a large inherited one."""
        measured = self._measured[value]
        if not measured.own.count:
            return not any(map(self._differs, self._span(value)[1]))
        is_small = measured.own.relative <= self._criterion.tolerance * measured.inherited.relative
        return not (is_small or self._criterion.accepts(measured.own, measured.is_float))

    def _span(self, value: Value) -> tuple[list[Node], list[Value]]:
        """The nodes, up to 64, that make a value from paired tensors, and those tensors."""
        nodes, edge, producers = [self._graph.producers[value]], [], self._graph.producers
        for node in nodes:
            for operand in filter(None, node.inputs):
                if operand in self._measured:
                    edge.append(operand)
                elif not operand.const and len(nodes) < 64 and (producer := producers.get(operand)):
                    nodes += [producer] * (producer not in nodes)
        return nodes[::-1], edge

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
            own.snr if is_parted else math.nan,
            worst and worst.position,
            worst.snr if worst else math.inf,
            tuple(channel.position for channel in total.ruined_channels())
            if measured.is_float
            else (),
            measured.other.name,
            tuple(covered.name for covered in self._span(value)[0]),
        )

    def _is_damaged(self, value: Value) -> bool:
        return self._differs(value) or bool(self._measured[value].total.ruined_channels())

    def first_fault(self, failing: Iterable[Value]) -> Fault | None:
        """The earliest node that errs by itself and whose error reaches one of these outputs."""
        suspects, reached = [], set(failing)
        for node in reversed(self._graph.nodes):
            values = [value for value in node.outputs if value in reached]
            suspects += [v for v in values if v in self._measured and self._is_damaged(v)]
            if any(value not in self._measured or self._is_damaged(value) for value in values):
                reached.update(node.inputs)
        if not suspects:
            return None
        suspects.reverse()
        culprit = next((v for v in suspects if self._differs(v) and self._is_own(v)), suspects[0])
        node = self._graph.producers[culprit]
        return Fault(node.name, node.op.name, tuple(n.name for n in self._span(culprit)[0]))


def _depths(graph: Graph) -> Mapping[Node, int]:
    """The longest path to each node from an input."""
    depths: dict[Node, int] = {}
    for node in graph.nodes:
        before = (graph.producers.get(value) for value in node.inputs if value and not value.const)
        depths[node] = 1 + max((depths[producer] for producer in before if producer), default=0)
    return depths
