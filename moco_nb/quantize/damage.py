"""Measures what quantisation costs, by running both graphs on some of the samples."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from moco_nb.canonical import interpreter
from moco_nb.ir import Array, Graph, Value
from moco_nb.measures import Noise, squared_error
from moco_nb.quantize.assemble import Assembly
from moco_nb.quantize.kernels import is_real
from moco_nb.quantize.plan import Plan


class Damage(NamedTuple):
    """Signal-to-noise ratios in dB at one tensor. The signal is what varies in the float graph."""

    tensor: str
    node: str
    op: str
    snr: float
    own_snr: float
    """If rounding this tensor were the only error."""
    worst_channel: int
    worst_channel_snr: float
    channel_snr: tuple[float, ...]
    """NaN for a channel that is always zero."""


def _comparable(got: Array, want: Array) -> Array:
    """A result of another shape, such as another number of boxes, is all noise."""
    return got if got.shape == want.shape else np.zeros_like(want)


def _channel_axes(plan: Plan, value: Value, array: Array) -> tuple[int, ...]:
    seen = plan.observed.get(value)
    if seen and seen.axis is not None:
        return (seen.axis,)
    return (-1,) if array.ndim else ()


def output_snr(plan: Plan, graph: Graph, wanted: Sequence[Sequence[Array]]) -> float:
    """The ratio of the worst float output. `wanted` has the float outputs for each kept sample."""
    noises = {i: Noise(by_sample=True) for i, value in enumerate(graph.outputs) if is_real(value)}
    for feed, want in zip(plan.feeds, wanted):
        got = interpreter.run(graph, feed)
        for i, noise in noises.items():
            axes = _channel_axes(plan, plan.reference.outputs[i], want[i])
            noise.add(want[i], _comparable(got[i], want[i]), axes)
    return min((noise.snr for noise in noises.values()), default=math.inf)


class _Tally:
    def __init__(self, is_output: bool) -> None:
        self.total, self.own_noise = Noise(by_sample=is_output), 0.0


def measure(plan: Plan, assembly: Assembly) -> dict[Value, Damage]:
    """For each integer tensor and each float output, in the order of the graph."""
    reference = plan.reference
    pairs = assembly.rounded | dict(zip(reference.outputs, assembly.graph.outputs))
    tallies = {
        value: _Tally(value in reference.outputs)
        for value in pairs
        if value in plan.observed or (is_real(value) and not value.const)
    }
    originals = {pairs[value]: value for value in tallies}
    meant = plan.meant_ranges()
    wanted: dict[Value, Array] = {}
    unrounded: dict[Value, Array] = {}

    def visible(value: Value, array: Array) -> Array:
        """Clipping that is meant shows, if it matters, in the tensor that it was meant for."""
        return array.clip(*meant[value]) if value in meant else array

    def remember(value: Value, array: Array) -> None:
        if value in tallies:
            wanted[value] = visible(
                value, array * plan.gains[value] if value in plan.gains else array
            )

    def compare(value: Value, got: Array) -> None:
        if value in tallies:
            unrounded[value] = visible(value, got)
        if original := originals.get(value):
            tally, want = tallies[original], wanted.pop(original)
            tally.total.add(want, _comparable(got, want), _channel_axes(plan, original, want))
            exact = unrounded.pop(original, got)
            tally.own_noise += squared_error(exact, _comparable(got, exact))

    for feed in plan.feeds:
        interpreter.run(reference, feed, remember)
        interpreter.run(assembly.graph, feed, compare)
    ordered = [value for value in (*reference.inputs, *reference.producers) if value in tallies]
    return {value: _summary(reference, value, tallies[value]) for value in ordered}


def _summary(graph: Graph, value: Value, tally: _Tally) -> Damage:
    node, worst = graph.producers.get(value), tally.total.worst_channel()
    return Damage(
        value.name,
        node.name if node else value.name,
        node.op.name if node else "input",
        tally.total.snr,
        tally.total.snr_of(tally.own_noise),
        worst.position if worst else 0,
        worst.snr if worst else math.inf,
        tally.total.channel_snr(),
    )
