"""Measures what quantisation costs, by running both graphs on some of the samples."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from moco_nb.canonical import interpreter
from moco_nb.ir import Array, Graph, Value
from moco_nb.passes.quantize.assemble import Assembly
from moco_nb.passes.quantize.kernels import is_real
from moco_nb.passes.quantize.plan import Plan


class Damage(NamedTuple):
    """Signal-to-noise ratios in dB at one tensor, against the float graph."""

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


def decibels(signal: Array, noise: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(np.where(noise == 0, np.inf, 10 * np.log10(signal / noise)))


def _power(array: Array, axis: int | None) -> Array:
    """The sum of squares of each channel, where that is finite."""
    array = array[..., None] if axis is None else np.moveaxis(array, axis, -1)
    rows = array.reshape(-1, array.shape[-1] or 1)
    power = np.einsum("ij,ij->j", rows, rows).astype(float)
    return power if np.isfinite(power).all() else _finite_power(rows)


def _finite_power(rows: Array) -> Array:
    return np.asarray(np.square(rows, dtype=float).sum(axis=0, where=np.isfinite(rows)))


def _difference(got: Array, want: Array) -> Array:
    """A result of another shape, such as another number of boxes, is all noise."""
    with np.errstate(all="ignore"):
        return np.asarray(got - want if got.shape == want.shape else want)


def output_snr(plan: Plan, graph: Graph, wanted: Sequence[Sequence[Array]]) -> float:
    """Of the worst float output. `wanted` has the float graph's outputs for each kept sample."""
    real = [index for index, value in enumerate(graph.outputs) if is_real(value)]
    signal, noise = np.zeros((2, len(real)))
    for feed, want in zip(plan.feeds, wanted):
        got = interpreter.run(graph, feed)
        signal += [_power(want[i], None)[0] for i in real]
        noise += [_power(_difference(got[i], want[i]), None)[0] for i in real]
    return float(decibels(signal, noise).min(initial=math.inf))


class _Tally:
    def __init__(self, axis: int | None) -> None:
        self.axis = axis
        self.signal = self.noise = self.own_noise = np.zeros(1)


def measure(plan: Plan, assembly: Assembly) -> dict[Value, Damage]:
    """For each integer tensor and each float output, in the order of the graph."""
    reference = plan.reference
    pairs = assembly.rounded | dict(zip(reference.outputs, assembly.graph.outputs))
    tallies = {v: _Tally(seen.axis) for v, seen in plan.observed.items() if v in pairs}
    tallies |= {v: _Tally(None) for v in pairs if is_real(v) and not v.const and v not in tallies}
    originals = {pairs[value]: value for value in tallies}
    wanted: dict[Value, Array] = {}
    unrounded: dict[Value, Array] = {}

    def visible(value: Value, array: Array) -> Array:
        """Clipping that is meant shows, if it matters, in the tensor that it was meant for."""
        decider = plan.decider(value)
        is_meant = decider is not value or decider in plan.narrowed
        return array.clip(*plan.ranges[decider]) if is_meant and decider in plan.ranges else array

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
            tally.signal = tally.signal + _power(want, tally.axis)
            tally.noise = tally.noise + _power(_difference(got, want), tally.axis)
            own = _difference(got, unrounded.pop(original, got))
            tally.own_noise = tally.own_noise + _power(own, tally.axis)

    for feed in plan.feeds:
        interpreter.run(reference, feed, remember)
        interpreter.run(assembly.graph, feed, compare)
    ordered = [value for value in (*reference.inputs, *reference.producers) if value in tallies]
    return {value: _summary(reference, value, tallies[value]) for value in ordered}


def _summary(graph: Graph, value: Value, tally: _Tally) -> Damage:
    node = graph.producers.get(value)
    channels = np.where(tally.signal > 0, decibels(tally.signal, tally.noise), np.nan)
    worst = int(np.argmin(np.nan_to_num(channels, nan=np.inf)))
    return Damage(
        value.name,
        node.name if node else value.name,
        node.op.name if node else "input",
        float(decibels(tally.signal.sum(), tally.noise.sum())),
        float(decibels(tally.signal.sum(), tally.own_noise.sum())),
        worst,
        float(channels[worst]),
        tuple(channels.tolist()),
    )
