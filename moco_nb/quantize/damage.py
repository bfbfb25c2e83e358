"""Measures what quantisation costs, by running both graphs on some of the samples.

An output that it would ruin is saved or refused beforehand, or else announced afterwards.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from moco_nb.canonical import interpreter, ops
from moco_nb.errors import Unsupported, printable
from moco_nb.ir import Array, Graph, Node, Value
from moco_nb.measures import Channel, Noise, squared_error
from moco_nb.quantize.operators import ARITHMETIC, WEIGHTED, IntegerTarget, is_real
from moco_nb.quantize.placement import last_nodes
from moco_nb.quantize.plan import Decisions, Plan
from moco_nb.quantize.simulation import Simulation

Outputs = Iterable[list[Array]]
"""The outputs of a graph for each sample."""

_CLEAN_DB = 40.0
"""About what one rounding to 8 bits leaves."""
_RUINED_DB, _ERASED_DB = 10, 1
_FEWEST_ROWS = 16
"""Fewer values of a channel say little about it."""
_FEWEST_LOST_SHARE = 0.1
"""Fewer lost channels than this share are chance: among many logits, some stay near zero."""
_MOST_NOISE = 0.1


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


class Quantized(Protocol):
    """One signature as the interpreter can run it, in any scheme."""

    @property
    def runnable(self) -> Graph:
        """The quantised graph. It also computes each rounded tensor as it is before rounding."""

    @property
    def rounded(self) -> dict[Value, Value]:
        """For each tensor of the float graph that gains noise, the value that has it."""

    def outputs(self, samples: Iterable[list[Array]]) -> Iterator[list[Array]]:
        """Runs the samples."""


def _comparable(got: Array, want: Array) -> Array:
    """A result of another shape, such as another number of boxes, is all noise."""
    return got if got.shape == want.shape else np.zeros_like(want)


def _add(noise: Noise, value: Value, want: Array, got: Array, plan: Plan) -> None:
    axis = plan.channels[value].axis if value in plan.channels else -1
    noise.add(want, _comparable(got, want), (axis,) if want.ndim else ())


def output_snr(plan: Plan, key: str, got: Outputs, wanted: Outputs) -> float:
    """The ratio of a signature's worst float output."""
    outputs = plan.signatures.reference[key].outputs
    noises = {i: Noise(by_sample=True) for i, value in enumerate(outputs) if is_real(value)}
    for arrays, want in zip(got, wanted):
        for i, noise in noises.items():
            _add(noise, outputs[i], want[i], arrays[i], plan)
    return min((noise.snr for noise in noises.values()), default=math.inf)


def measure_damage(
    plan: Plan, key: str, assembly: Quantized, clipped: Mapping[Value, tuple[float, float]]
) -> dict[Value, Damage]:
    """A row for each rounded tensor and each float output of a signature, in the graph's order.

    What is `clipped` on purpose does not count: any harm shows in the tensor that it was done for.
    """
    exact, gains = plan.signatures.reference[key], plan.gains
    pairs = assembly.rounded | dict(zip(exact.outputs, assembly.runnable.outputs))
    measured = [v for v in (*exact.inputs, *exact.producers) if v in pairs and is_real(v)]
    noises = {value: Noise(by_sample=value in exact.outputs) for value in measured}
    own_noises, originals = dict.fromkeys(noises, 0.0), {pairs[value]: value for value in noises}
    wanted, unrounded = dict[Value, Array](), dict[Value, Array]()

    def visible(value: Value, array: Array) -> Array:
        return array.clip(*clipped[value]) if value in clipped else array

    def remember(value: Value, array: Array) -> None:
        if value in noises:
            wanted[value] = visible(value, array * gains[value] if value in gains else array)

    def compare(value: Value, got: Array) -> None:
        if value in noises:
            unrounded[value] = visible(value, got)
        if original := originals.get(value):
            _add(noises[original], original, wanted.pop(original), got, plan)
            before = unrounded.pop(original, got)
            own_noises[original] += squared_error(before, _comparable(got, before))

    for feed in plan.samples[key]:
        interpreter.run(exact, feed, remember)
        interpreter.run(assembly.runnable, feed, compare)
    return {value: _row(exact, value, noise, own_noises[value]) for value, noise in noises.items()}


class DeferredDamage(Sequence[Damage]):
    """The rows of `measure_damage`. It runs the samples twice, so it waits until they are read."""

    def __init__(
        self,
        plan: Plan,
        key: str,
        assembly: Quantized,
        clipped: Mapping[Value, tuple[float, float]],
    ) -> None:
        lean = plan._replace(tensors={}, moments={}, float_runs={}, replayed={})
        runs = Simulation(assembly.runnable, assembly.rounded)
        self._measure = partial(measure_damage, lean, key, runs, clipped)

    @cached_property
    def by_tensor(self) -> dict[Value, Damage]:
        """The rows, by the float graph's tensors."""
        found = self._measure()
        del self._measure  # It holds the float weights.
        return found

    def __len__(self) -> int:
        return len(self.by_tensor)

    def __getitem__(self, index: Any) -> Any:
        return self._rows[index]

    @cached_property
    def _rows(self) -> tuple[Damage, ...]:
        return tuple(self.by_tensor.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (self._rows,)


def _output_damage(plan: Plan, key: str, damage: DeferredDamage) -> Mapping[Value, Damage]:
    """At least the outputs' rows. They need no run if the plan has the outputs at hand."""
    if key not in plan.replayed:
        return damage.by_tensor
    exact, rows = plan.signatures.reference[key], {}
    for i, value in filter(lambda each: is_real(each[1]), enumerate(exact.outputs)):
        noise = Noise(by_sample=True)
        for wanted, got in plan.replayed[key]:
            _add(noise, value, wanted[i], got[i], plan)
        rows[value] = _row(exact, value, noise, 0)
    return rows


def _row(graph: Graph, value: Value, noise: Noise, own_noise: float) -> Damage:
    node, worst = graph.producers.get(value), noise.worst_channel() or Channel(0, 0, math.inf)
    maker = (node.name, node.op.name) if node else (value.name, "input")
    whole = noise.snr, noise.snr_of(own_noise)
    return Damage(value.name, *maker, *whole, worst.position, worst.snr, noise.channel_snr())


def warn_of_ruin(plan: Plan, key: str, damage: DeferredDamage) -> list[str]:
    """Warns of each output that quantisation has ruined, and gives the same texts as notes."""
    graph, notes, ways = plan.signatures.reference[key], [], "min_snr= or keep_float="
    if plan.options.scheme.activations:
        ways = "min_snr=, keep_float=, keep_int16= or quantize='int16x8'"
    at_outputs = _output_damage(plan, key, damage)
    for name, value in zip(graph.output_names, graph.outputs):
        if not (found := at_outputs.get(value)):
            continue
        # An improbable class or a unit that seldom fires is rightly rounded to zero.
        seen, producer = plan.tensors.get(value), graph.producers.get(value)
        is_dense = seen and seen.row_count >= _FEWEST_ROWS and seen.rows.all()
        keeps_channels = is_dense and producer and not plan.target.fixed_output(producer.op)
        erased = sum(snr < _ERASED_DB for snr in found.channel_snr)
        if found.snr < _RUINED_DB:
            harm = f"leaves {name!r} with a signal-to-noise ratio of {found.snr:.0f} dB"
        elif keeps_channels and erased >= _FEWEST_LOST_SHARE * len(found.channel_snr):
            harm = f"erases channel {found.worst_channel} of {name!r}"
        else:
            continue
        worst = _steepest_fall(graph, damage.by_tensor)
        notes.append(
            f"Quantising {harm}. The most is lost at {worst.node!r} ({worst.op}). "
            f"See result.damage(), and try {ways}."
        )
        warnings.warn(printable(notes[-1]), RuntimeWarning, stacklevel=1)
    return notes


def _steepest_fall(graph: Graph, damage: Mapping[Value, Damage]) -> Damage:
    """The tensor whose ratio is furthest below that of the worst tensor it is computed from."""
    levels = {value: row.snr for value, row in damage.items()}
    falls = {value: _CLEAN_DB - levels[value] for value in graph.inputs if value in damage}
    for node in graph.nodes:
        inherited = min([_CLEAN_DB, *(levels.get(value, _CLEAN_DB) for value in node.inputs)])
        falls |= {value: inherited - levels[value] for value in node.outputs if value in damage}
        levels |= {value: inherited for value in node.outputs if value not in damage}
    return damage[max(falls, key=falls.__getitem__)]


def protect_outputs(plan: Plan, decisions: Decisions) -> Plan:
    """Leaves such an output's last op in float. An output that must be integers is refused."""
    graph, dtypes, io_dtype = plan.graph, plan.signatures.output_dtypes, plan.options.io_dtype
    for dtype in dict.fromkeys(dtypes.values()):
        for node in last_nodes(graph, [y for y in dtypes if dtypes[y] == dtype]):
            targets = plan.target.at(dtype), plan.target_of(node.output)
            coarsest = min(targets, key=lambda target: target.steps)
            if loss := _loss(node, plan, coarsest):
                wider = "" if coarsest.dtype == "int16" else ", use int16 for it and for the output"
                raise Unsupported(
                    f"With io_dtype={io_dtype!r}, {node.name!r} ({node.op}) has one scale for its "
                    f"whole result, which would {loss}. Leave io_dtype= out{wider}, or name "
                    "tensors before it as separate outputs=."
                )
    reasons = dict(plan.float_reasons)
    for node in last_nodes(graph, set(graph.outputs) - dtypes.keys()):
        target = plan.target_of(node.output)
        if plan.is_integer(node) and (loss := _loss(node, plan, target)):
            reasons[node.output] = f"{target.dtype} would {loss}"
            decisions[node.output] = f"It stays float: {reasons[node.output]}."
    return plan._replace(float_reasons=reasons)


def _loss(node: Node, plan: Plan, target: IntegerTarget) -> str | None:
    """What rounding the node's result would do, to complete "It would ...", if it is ruinous."""
    if not (seen := plan.tensors.get(node.output)):
        return None
    if fixed := target.fixed_output(node.op):
        error = seen.rows - np.rint(seen.rows / fixed.scale) * fixed.scale
        if np.square(error).sum() <= _MOST_NOISE * np.square(seen.rows).sum():
            return None
        return f"round away values that are at most {seen.magnitudes.max():.2g}"
    if not (quantization := plan.quantization(node.output, target.dtype)):
        return None
    if node.op is ops.Concat:
        joined = [value for value in node.inputs if value in plan.tensors]
        parts = {repr(value.name): plan.tensors[value].magnitudes.max() for value in joined}
        fewest_steps, fewest_parts = 4, 1.0
    elif node.op in WEIGHTED | ARITHMETIC and seen.row_count >= _FEWEST_ROWS:
        parts = {f"channel {index}": size for index, size in enumerate(seen.magnitudes)}
        fewest_steps, fewest_parts = 2, _FEWEST_LOST_SHARE * len(parts)
    else:
        return None
    scale = quantization.scale
    lost = [part for part, size in parts.items() if scale * 1e-6 < size < scale * fewest_steps]
    if len(lost) < max(fewest_parts, 1):
        return None
    return f"erase {lost[0]} (at most {parts[lost[0]]:.2g}, in steps of {scale:.2g})"
