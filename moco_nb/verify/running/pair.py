"""Carries inputs and outputs between two models whose names, order, layout or dtypes differ."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from moco_nb.canonical import ops
from moco_nb.canonical.lowerings.complex import PART
from moco_nb.canonical.windows import to_channels_first, to_channels_last
from moco_nb.errors import UsageError
from moco_nb.ir import Array, Graph, Shape, TensorType, Value, dims
from moco_nb.ir.dtypes import numpy_dtype
from moco_nb.ir.emitter import flattened
from moco_nb.ir.graph import IoPerms, reachable
from moco_nb.ir.state import state_positions
from moco_nb.verify.running.runners import Feed, Runner

Perm = tuple[int, ...]
Outputs = list[tuple[Array, Array | None]]
"""Each output of the reference, with the candidate's if it has one, as reals in one layout."""
_Named = Mapping[int, tuple[str, Value]]
"""Inputs or outputs with their names, by position."""


class Trial(NamedTuple):
    """One call of the reference."""

    feed: Feed
    want: list[Array]
    continues: bool = False
    """Whether its state came from the trial before it."""


def normalized(name: str) -> str:
    """The name without what converters add to it or replace in it."""
    return re.sub(r"[\W_]+", "_", re.sub(r"^serving_default_|:0$", "", name))


def real_numbers(steps: Array, value: Value) -> Array:
    """What these multiples of the scale of `value` stand for, whether or not they are whole."""
    assert ops.Dequantize.evaluate
    return np.asarray(ops.Dequantize.evaluate(steps, quantization=value.type.quantization))


def dequantized(array: Array, value: Value) -> Array:
    """The real numbers that an array of `value` stands for."""
    return array if array.dtype.kind == "f" else real_numbers(array, value)


def as_stored(array: Array, value: Value) -> Array:
    """Real numbers in the dtype and the quantisation of `value`."""
    if array.dtype.kind == "c" and value.dtype not in PART:
        array = np.stack([array.real, array.imag], -1)
    if (quantization := value.type.quantization) and array.dtype.kind == "f":
        assert ops.Quantize.evaluate
        array = ops.Quantize.evaluate(array, dtype=value.dtype, quantization=quantization)
    return np.asarray(array, numpy_dtype(value.dtype), order="C")


def _layouts(rank: int) -> list[Perm]:
    return [tuple(range(rank)), *([to_channels_last(rank), to_channels_first(rank)] * (rank > 2))]


def _is_in_parts(value: Value, other: Value) -> bool:
    """Whether `value` holds the complex `other` as reals, with a last axis of two."""
    return other.type.dtype in PART and value.type.dtype not in PART


def _shape_beside(value: Value, other: Value) -> Shape | None:
    shape = value.type.shape
    return shape[:-1] if shape and _is_in_parts(value, other) else shape


def _perm_between(own: Value, other: Value, likeliest: Perm = ()) -> Perm | None:
    """The transpose that gives `own` the shape of `other`: empty if none is needed."""
    if own.type.shape is None or other.type.shape is None or _is_in_parts(other, own):
        return ()
    layouts = [likeliest] * bool(likeliest) + _layouts(own.rank)
    for perm in layouts if own.rank == other.rank else ():
        pairs = zip((own.shape[axis] for axis in perm), other.shape)
        if all(a == b or not dims.is_static((a, b)) for a, b in pairs):
            return perm if list(perm) != sorted(perm) else ()
    return None


def _partners(own: _Named, others: _Named) -> dict[int, int]:
    """Pairs positions by name, else with the first left whose shape fits, else with any left."""
    found: dict[int, int] = {}
    tests: list[Callable[..., bool]] = [
        lambda a, b: a[0] == b[0],
        lambda a, b: normalized(a[0]) == normalized(b[0]),
        lambda a, b: _perm_between(a[1], b[1]) is not None,
        lambda a, b: True,
    ]
    for matches, i, j in product(tests, own, others):
        if i not in found and j not in found.values() and matches(own[i], others[j]):
            found[i] = j
    return found


def _shared(graph: Graph, other: Graph) -> tuple[_Named, _Named]:
    """The inputs and the outputs of `graph`, without any state that `other` keeps inside."""
    inputs = dict(enumerate(zip(graph.input_names, graph.inputs)))
    outputs = dict(enumerate(zip(graph.output_names, graph.outputs)))
    if len(other.inputs) < len(graph.inputs):
        shown = set(map(normalized, other.input_names))
        for i, j in state_positions(graph).items():
            if normalized(graph.input_names[i]) not in shown:
                del inputs[i], outputs[j]
    return inputs, outputs


def _unchanged_states(graph: Graph) -> Iterator[int]:
    """The positions of the state outputs that are their own inputs."""
    nodes = flattened(graph.nodes if graph.state else ())
    copied = {node.output: node.inputs for node in nodes if node.op is ops.Identity}
    for i, j in state_positions(graph).items():
        if graph.inputs[i] in reachable([graph.outputs[j]], lambda value: copied.get(value, ())):
            yield j


def _carried(feed: Feed, start: Graph, end: Graph, links: Iterable[tuple[int, int, Any]]) -> Feed:
    """A feed of `start` as one of `end`, whose other inputs get their first state.

    Each link has the position of an input in each graph, and the transpose on the way.
    """
    arrays = {}
    for i, j, perm in links:
        array = dequantized(feed[i], start.inputs[i])
        arrays[j] = as_stored(array.transpose(perm) if len(perm) else array, end.inputs[j])
    names = end.input_names
    return [arrays[j] if j in arrays else np.array(end.first_state[n]) for j, n in enumerate(names)]


class ModelPair:
    """A reference and a candidate, with their inputs and outputs paired.

    The candidate is a stage of the reference's conversion, so that they pair in order, unless it
    `is_foreign`. Then they pair by name, by shape and by value.
    """

    def __init__(self, reference: Runner, candidate: Runner, is_foreign: bool = False) -> None:
        self.reference, self.candidate, self.is_foreign = reference, candidate, is_foreign
        self._ours, self._theirs = ours, theirs = reference.graph, candidate.graph
        self.notes: list[str] = []
        (inputs, outputs), their_inputs = _shared(ours, theirs), _shared(theirs, ours)[0]
        self.compared = sorted(outputs.keys() - _unchanged_states(ours))
        """The positions of the outputs to compare. A wrong state that the candidate keeps inside,
        or that the reference never changes, shows in the call after."""
        self.input_sources = dict(zip(their_inputs, inputs))
        """For the position of each input of the candidate, that of the reference's."""
        self._places = {i: place for place, i in enumerate(outputs)}
        """For the position of each output of the reference, that of the candidate's."""
        self._unnamed: list[int] = []
        is_moved = is_foreign and ours.io_perms is not None
        perms = IoPerms() if is_moved else theirs.io_perms or IoPerms()
        self._input_perms = [perms.inputs.get(name, ()) for name in theirs.input_names]
        self._output_perms = [perms.outputs.get(name, ()) for name in theirs.output_names]
        if is_foreign:
            self._pair_inputs(their_inputs, inputs)
            others = dict(enumerate(zip(theirs.output_names, theirs.outputs)))
            self._places = _partners(outputs, others)
            names = ((i, outputs[i][0], others[j][0]) for i, j in self._places.items())
            self._unnamed = [i for i, own, other in names if normalized(own) != normalized(other)]

    def against(self, stage: Graph) -> ModelPair:
        """The same reference, with a stage of the candidate's conversion in the interpreter."""
        return ModelPair(self.reference, Runner(stage), self.is_foreign)

    def _pair_inputs(self, theirs: _Named, ours: _Named) -> None:
        self.input_sources = _partners(theirs, ours)
        for i, (name, value) in theirs.items():
            j = self.input_sources.get(i)
            perm = None if j is None else _perm_between(ours[j][1], value, self._input_perms[i])
            if perm is None:
                listed = ", ".join(f"{n!r} ({other.type})" for n, other in ours.values()) or "none"
                stranger = f"The second model's input {name!r} ({value.type})"
                raise UsageError(f"{stranger} is like none of the first's: {listed}.")
            self._input_perms[i] = perm
            if perm:
                self.notes.append(f"The input {name!r} has its axes in the order {list(perm)}.")

    def pair_outputs_by_value(self, want: list[Array], got: list[Array]) -> None:
        """Pairs the outputs that have no namesake, the nearest first. Only the first call acts."""
        free = set(range(len(got))) - {j for i, j in self._places.items() if i not in self._unnamed}
        costs = [(self._distance(want[i], i, got[j], j), i, j) for i in self._unnamed for j in free]
        for _, i, j in sorted(costs):
            if i in self._unnamed and j in free:
                self._unnamed.remove(i)
                free.remove(j)
                self._places[i] = j
                names = self._ours.output_names[i], self._theirs.output_names[j]
                self.notes.append("The output {!r} is compared with {!r}.".format(*names))

    def _distance(self, want: Array, i: int, got: Array, j: int) -> float:
        want, got = dequantized(want, self._ours.outputs[i]), self._restored(got, j, want.shape)
        if got.shape != want.shape or not {want.dtype.kind, got.dtype.kind} <= set("biuf"):
            return np.inf
        want = want.astype(float)
        return float(np.nansum(np.abs(got - want)) / (np.nansum(np.abs(want)) or 1))

    def input_types(self) -> list[TensorType]:
        """The types of the reference's inputs, with any sizes that only the candidate fixes."""
        types = [value.type for value in self._ours.inputs]
        for i, source in self.input_sources.items():
            shape = _shape_beside(self._theirs.inputs[i], self._ours.inputs[source])
            if shape is not None:
                perm = self._input_perms[i]
                shape = tuple(shape[axis] for axis in np.argsort(perm)) if perm else shape
                types[source] = types[source].merge(TensorType.of(None, shape))
        return types

    def to_candidate(self, feed: Feed) -> Feed:
        """A feed of the reference, in the form that the candidate takes."""
        links = ((j, i, self._input_perms[i]) for i, j in self.input_sources.items())
        return _carried(feed, self._ours, self._theirs, links)

    def to_reference(self, feed: Feed) -> Feed:
        """A feed of the candidate, in the form that the reference takes."""
        links = ((i, j, np.argsort(self._input_perms[i])) for i, j in self.input_sources.items())
        return _carried(feed, self._theirs, self._ours, links)

    def rerun(self, trial: Trial) -> Outputs:
        """Runs the candidate on a trial's inputs."""
        return self.outputs(trial.want, self.candidate.outputs(self.to_candidate(trial.feed)))

    def outputs(self, want: list[Array], got: list[Array]) -> Outputs:
        """Pairs what the reference and the candidate gave for the same inputs."""
        got = list(got)
        for i, j in self._places.items():
            if _is_in_parts(self._theirs.outputs[j], self._ours.outputs[i]):
                got[j] = np.ascontiguousarray(got[j]).view(want[i].dtype)[..., 0]
        restored = {i: self._restored(got[j], j, want[i].shape) for i, j in self._places.items()}
        reals = map(dequantized, want, self._ours.outputs)
        return [(array, restored.get(i)) for i, array in enumerate(reals)]

    def output_values(self) -> list[tuple[Value, Value]]:
        """Each output of the reference that the candidate has too, with the candidate's."""
        return [(self._ours.outputs[i], self._theirs.outputs[j]) for i, j in self._places.items()]

    def _restored(self, got: Array, place: int, shape: tuple[int, ...]) -> Array:
        """One of the candidate's outputs as reals, in the layout that has this shape."""
        got = dequantized(got, self._theirs.outputs[place])
        if perm := self._output_perms[place]:
            back = got.transpose(np.argsort(perm))
            if back.shape == shape or not self.is_foreign:
                return back
        if self.is_foreign and got.shape != shape:
            for moved in (got.transpose(perm) for perm in _layouts(got.ndim)):
                if moved.squeeze().shape == tuple(size for size in shape if size != 1):
                    name = self._theirs.output_names[place]
                    self.notes.append(f"The output {name!r} has another layout.")
                    return moved.reshape(shape)
        return got
