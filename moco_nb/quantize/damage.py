"""Measures what quantisation costs, by running both graphs on some of the samples."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from moco_nb.canonical import interpreter
from moco_nb.errors import printable
from moco_nb.ir import Array, Graph, Value
from moco_nb.measures import Noise, squared_error
from moco_nb.quantize.calibration import Calibrated
from moco_nb.quantize.operators import is_real
from moco_nb.quantize.outputs import FEWEST_LOST_SHARE, FEWEST_ROWS
from moco_nb.quantize.qdq import Assembly

Outputs = Iterable[list[Array]]
"""The outputs of a graph for each sample."""

_CLEAN_DB = 40.0
"""About what one rounding to 8 bits leaves."""
_RUINED_DB, _ERASED_DB = 10, 1


class Damage(NamedTuple):
    """Signal-to-noise ratios in dB at one tensor. The signal is what varies in the float graph."""

    tensor: str
    node: str
    op: str
    snr: float
    own_snr: float
    """The ratio if rounding this tensor were the only error."""
    worst_channel: int
    worst_channel_snr: float
    channel_snr: tuple[float, ...]
    """The ratio of each channel. It is NaN for one that is always zero."""


def _comparable(got: Array, want: Array) -> Array:
    """A result of another shape, such as another number of boxes, is all noise."""
    return got if got.shape == want.shape else np.zeros_like(want)


def _add(noise: Noise, value: Value, want: Array, got: Array, model: Calibrated) -> None:
    seen = model.tensors.get(value)
    axis = seen.axis if seen and seen.axis is not None else -1
    noise.add(want, _comparable(got, want), (axis,) if want.ndim else ())


def output_snr(model: Calibrated, key: str, got: Outputs, wanted: Outputs) -> float:
    """The ratio of a signature's worst float output."""
    outputs = model.signatures.reference[key].outputs
    noises = {i: Noise(by_sample=True) for i, value in enumerate(outputs) if is_real(value)}
    for arrays, want in zip(got, wanted):
        for i, noise in noises.items():
            _add(noise, outputs[i], want[i], arrays[i], model)
    return min((noise.snr for noise in noises.values()), default=math.inf)


def measure_damage(
    model: Calibrated, key: str, assembly: Assembly, clipped: Mapping[Value, tuple[float, float]]
) -> dict[Value, Damage]:
    """A row for each integer tensor and each float output of a signature, in the graph's order.

    What is `clipped` on purpose does not count: any harm shows in the tensor that it was done for.
    """
    exact, gains = model.signatures.reference[key], model.gains
    quantized = model.signatures.runnable(key, assembly.graph)
    pairs = assembly.rounded | dict(zip(exact.outputs, quantized.outputs))
    noises = {
        value: Noise(by_sample=value in exact.outputs)
        for value in (*exact.inputs, *exact.producers)
        if value in pairs and is_real(value)
    }
    own_noises, originals = dict.fromkeys(noises, 0.0), {pairs[value]: value for value in noises}
    wanted: dict[Value, Array] = {}
    unrounded: dict[Value, Array] = {}

    def visible(value: Value, array: Array) -> Array:
        return array.clip(*clipped[value]) if value in clipped else array

    def remember(value: Value, array: Array) -> None:
        if value in noises:
            wanted[value] = visible(value, array * gains[value] if value in gains else array)

    def compare(value: Value, got: Array) -> None:
        if value in noises:
            unrounded[value] = visible(value, got)
        if original := originals.get(value):
            _add(noises[original], original, wanted.pop(original), got, model)
            before = unrounded.pop(original, got)
            own_noises[original] += squared_error(before, _comparable(got, before))

    for feed in model.samples[key]:
        interpreter.run(exact, feed, remember)
        interpreter.run(quantized, feed, compare)
    return {value: _row(exact, value, noise, own_noises[value]) for value, noise in noises.items()}


def _row(graph: Graph, value: Value, noise: Noise, own_noise: float) -> Damage:
    node, worst = graph.producers.get(value), noise.worst_channel()
    return Damage(
        value.name,
        node.name if node else value.name,
        node.op.name if node else "input",
        noise.snr,
        noise.snr_of(own_noise),
        worst.position if worst else 0,
        worst.snr if worst else math.inf,
        noise.channel_snr(),
    )


def warn_of_ruin(model: Calibrated, key: str, damage: Mapping[Value, Damage]) -> list[str]:
    """Warns of each output that quantisation has ruined, and gives the same texts as notes."""
    graph, notes = model.signatures.reference[key], []
    for name, value in zip(graph.output_names, graph.outputs):
        if not (found := damage.get(value)):
            continue
        # An improbable class or a unit that seldom fires is rightly rounded to zero.
        seen, producer = model.tensors[value], graph.producers.get(value)
        is_dense = seen.count >= FEWEST_ROWS and seen.rows.all()
        keeps_channels = is_dense and producer and not model.target.fixed_output(producer.op)
        erased = sum(snr < _ERASED_DB for snr in found.channel_snr)
        if found.snr < _RUINED_DB:
            harm = f"leaves {name!r} with a signal-to-noise ratio of {found.snr:.0f} dB"
        elif keeps_channels and erased >= FEWEST_LOST_SHARE * len(found.channel_snr):
            harm = f"erases channel {found.worst_channel} of {name!r}"
        else:
            continue
        worst = _steepest_fall(graph, damage)
        notes.append(
            f"Quantising {harm}. The most is lost at {worst.node!r} ({worst.op}). "
            "See result.damage(), and try min_snr=, keep_float= or quantize='int16x8'."
        )
        warnings.warn(printable(notes[-1]), RuntimeWarning, stacklevel=1)
    return notes


def _steepest_fall(graph: Graph, damage: Mapping[Value, Damage]) -> Damage:
    """The tensor whose ratio is furthest below that of the worst tensor it is computed from."""
    inherited: dict[Value, float] = {}
    falls = {value: _CLEAN_DB - damage[value].snr for value in graph.inputs if value in damage}
    for node in graph.nodes:
        before = [
            damage[v].snr if v in damage else inherited.get(v, _CLEAN_DB) for v in node.inputs
        ]
        for value in node.outputs:
            inherited[value] = min([*before, _CLEAN_DB])
            if value in damage:
                falls[value] = inherited[value] - damage[value].snr
    return damage[max(falls, key=falls.__getitem__)]
