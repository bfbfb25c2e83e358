"""Carries inputs and outputs between two models whose names, order, layout or dtypes differ."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, permutations
from typing import TypeVar

import numpy as np

from moco_nb.canonical import ops
from moco_nb.canonical.windows import to_channels_first, to_channels_last
from moco_nb.errors import UsageError
from moco_nb.ir import Array, Graph, TensorType, Value, dims
from moco_nb.ir.dtypes import numpy_dtype
from moco_nb.ir.emitter import flattened
from moco_nb.ir.graph import IoPerms
from moco_nb.verify.models import Feed
from moco_nb.verify.streams import state_positions

Perm = tuple[int, ...]
_Entry = TypeVar("_Entry")
_MOST_ARRANGEMENTS = 24


def plain(name: str) -> str:
    """Without what converters add to a name or replace in it."""
    return re.sub(r"[\W_]+", "_", re.sub(r"^serving_default_|:0$", "", name))


def real(array: Array, value: Value) -> Array:
    """What a quantised tensor's integers stand for."""
    if (quantization := value.type.quantization) and array.dtype.kind != "f":
        assert ops.Dequantize.evaluate
        return np.asarray(ops.Dequantize.evaluate(array, quantization=quantization))
    return array


def stored(array: Array, value: Value) -> Array:
    """Real numbers in the form in which `value` holds them."""
    if (quantization := value.type.quantization) and array.dtype.kind == "f":
        assert ops.Quantize.evaluate
        array = ops.Quantize.evaluate(array, dtype=value.dtype, quantization=quantization)
    return np.asarray(array, numpy_dtype(value.dtype), order="C")


def arrangements(array: Array, shape: tuple[int, ...]) -> Iterator[Array]:
    """The array in this shape: as it is, then with its axes in each other order that fits."""
    if array.size != np.prod(shape):
        return
    core, sizes = array.squeeze(), tuple(size for size in shape if size != 1)
    if sorted(core.shape) != sorted(sizes) or core.ndim > 6:
        yield array.reshape(shape)
        return
    orders = (p for p in permutations(range(core.ndim)) if tuple(core.shape[i] for i in p) == sizes)
    for order in islice(orders, _MOST_ARRANGEMENTS):
        yield core.transpose(order).reshape(shape)


def _layouts(rank: int) -> list[Perm]:
    return [tuple(range(rank)), *([to_channels_last(rank), to_channels_first(rank)] * (rank > 2))]


def _fitting_layout(own: Value, other: Value, likeliest: Perm = ()) -> Perm | None:
    """How `own` must be transposed to have the shape of `other`."""
    if own.type.shape is None or other.type.shape is None:
        return ()
    layouts = [likeliest] * bool(likeliest) + _layouts(own.rank)
    for perm in layouts if own.rank == other.rank else ():
        pairs = zip((own.shape[axis] for axis in perm), other.shape)
        if all(a == b or not dims.is_static((a, b)) for a, b in pairs):
            return perm if list(perm) != sorted(perm) else ()
    return None


def _pair(
    own: Sequence[tuple[str, Value]], others: Sequence[tuple[str, Value]]
) -> list[int | None]:
    """For each of `own`, a position in `others`: by name, else the first left whose shape fits."""
    found: list[int | None] = [None] * len(own)
    for matches in (
        lambda a, b: a[0] == b[0],
        lambda a, b: plain(a[0]) == plain(b[0]),
        lambda a, b: _fitting_layout(a[1], b[1]) is not None,
        lambda a, b: True,
    ):
        for i, end in enumerate(own):
            if found[i] is None:
                free = (j for j in range(len(others)) if j not in found)
                found[i] = next((j for j in free if matches(end, others[j])), None)
    return found


def _unshared_state(graph: Graph, other: Graph) -> tuple[list[int], list[int]]:
    """The positions of the state inputs and outputs of `graph` that `other` keeps inside."""
    shown = set(map(plain, other.input_names))
    pairs = state_positions(graph).items() if len(other.inputs) < len(graph.inputs) else ()
    lacking = {i: j for i, j in pairs if plain(graph.input_names[i]) not in shown}
    return list(lacking), list(lacking.values())


def _passed_through(graph: Graph) -> Iterator[int]:
    """The positions of the state outputs that are their own inputs."""
    if positions := state_positions(graph):
        copies = {n.output: n.inputs[0] for n in flattened(graph.nodes) if n.op is ops.Identity}
        for i, j in positions.items():
            value = graph.outputs[j]
            while value in copies:
                value = copies[value]
            if value is graph.inputs[i]:
                yield j


def _except(count: int, positions: Sequence[int]) -> list[int]:
    return [i for i in range(count) if i not in positions]


def _first_state(graph: Graph, position: int) -> Array:
    return np.array(graph.first_state[graph.input_names[position]])


class Ends:
    """`candidate` is a stage of the conversion of `reference`, unless it `is_foreign`."""

    def __init__(self, reference: Graph, candidate: Graph, is_foreign: bool = False) -> None:
        self._reference, self._candidate = reference, candidate
        self.notes: list[str] = []
        self.guessed: list[int] = []
        """The outputs that have no namesake, for which `rematch` looks by value."""
        unfed, unshown = _unshared_state(reference, candidate)
        self.hidden = {*unshown, *_passed_through(reference)}
        """The state outputs that are not compared, as the candidate keeps them inside or the
        reference never changes them. A wrong one shows in the call after."""
        self._inputs = _except(len(reference.inputs), unfed)
        extra = _unshared_state(candidate, reference)[0]
        self._sources = dict(zip(_except(len(candidate.inputs), extra), self._inputs))
        """For each input of the candidate but the `extra` state, the reference's position."""
        shown = _except(len(reference.outputs), unshown)
        self._places: list[int | None] = [None] * len(reference.outputs)
        for place, i in enumerate(shown):
            self._places[i] = place
        is_moved = is_foreign and reference.io_perms is not None
        perms = IoPerms() if is_moved else candidate.io_perms or IoPerms()
        self._input_perms = [perms.inputs.get(name, ()) for name in candidate.input_names]
        self._output_perms = [perms.outputs.get(name, ()) for name in candidate.output_names]
        self._is_foreign = is_foreign
        if is_foreign:
            self._pair_inputs(_except(len(candidate.inputs), extra))
            self._pair_outputs(shown)

    def _pair_inputs(self, positions: list[int]) -> None:
        own = [(self._candidate.inputs[i].name, self._candidate.inputs[i]) for i in positions]
        others = [(self._reference.inputs[j].name, self._reference.inputs[j]) for j in self._inputs]
        for i, (name, value), j in zip(positions, own, _pair(own, others)):
            perm = None if j is None else _fitting_layout(others[j][1], value, self._input_perms[i])
            if j is None or perm is None:
                listed = ", ".join(f"{name!r} ({other.type})" for name, other in others) or "none"
                raise UsageError(
                    f"The second model's input {name!r} ({value.type}) is like none of the "
                    f"first's: {listed}."
                )
            self._sources[i], self._input_perms[i] = self._inputs[j], perm
            if perm:
                self.notes.append(f"The input {name!r} has its axes in the order {list(perm)}.")

    def _pair_outputs(self, shown: list[int]) -> None:
        own, others = (
            list(zip(g.output_names, g.outputs)) for g in (self._reference, self._candidate)
        )
        for i, place in zip(shown, _pair([own[i] for i in shown], others)):
            self._places[i] = place
        self.guessed = [
            i
            for i, j in enumerate(self._places)
            if j is not None and plain(own[i][0]) != plain(others[j][0])
        ]

    def rematch(self, want: list[Array], got: list[Array]) -> None:
        """Pairs the outputs that have no namesake by their values in one run."""
        taken = {j for i, j in enumerate(self._places) if i not in self.guessed}
        costs = sorted(
            (self._distance(want[i], i, got[j], j), i, j)
            for i in self.guessed
            for j in set(range(len(got))) - taken
        )
        for _, i, j in costs:
            if i in self.guessed and j not in taken:
                self.guessed.remove(i)
                taken.add(j)
                self._places[i] = j
                names = self._reference.output_names[i], self._candidate.output_names[j]
                self.notes.append("The output {!r} is compared with {!r}.".format(*names))

    def _distance(self, want: Array, i: int, got: Array, j: int) -> float:
        want, got = real(want, self._reference.outputs[i]), self._restored(got, j, want.shape)
        if got.shape != want.shape or want.dtype.kind not in "biuf" or got.dtype.kind not in "biuf":
            return np.inf
        return float(
            np.nansum(np.abs(got.astype(float) - want))
            / (np.nansum(np.abs(want.astype(float))) or 1)
        )

    def input_types(self) -> list[TensorType]:
        """The reference's, with any sizes that only the candidate fixes."""
        types = [value.type for value in self._reference.inputs]
        for i, source in self._sources.items():
            value, perm = self._candidate.inputs[i], self._input_perms[i]
            if (shape := value.type.shape) is not None:
                shape = tuple(shape[axis] for axis in np.argsort(perm)) if perm else shape
                types[source] = types[source].merge(TensorType.of(None, shape))
        return types

    def forward(self, feed: Feed) -> Feed:
        """The reference's inputs, for the candidate."""
        converted = []
        for i, (value, perm) in enumerate(zip(self._candidate.inputs, self._input_perms)):
            if (source := self._sources.get(i)) is None:
                converted.append(_first_state(self._candidate, i))
            else:
                array = real(feed[source], self._reference.inputs[source])
                converted.append(stored(array.transpose(perm) if perm else array, value))
        return converted

    def backward(self, feed: Feed) -> Feed:
        """The candidate's inputs, for the reference."""
        converted = {}
        for i, source in self._sources.items():
            array, perm = real(feed[i], self._candidate.inputs[i]), self._input_perms[i]
            converted[source] = array.transpose(np.argsort(perm)) if perm else array
        return [
            stored(converted[i], value) if i in self._inputs else _first_state(self._reference, i)
            for i, value in enumerate(self._reference.inputs)
        ]

    def outputs(self, want: list[Array], got: list[Array]) -> list[tuple[Array, Array | None]]:
        """Each of the reference's outputs with the candidate's, as real numbers in one layout."""
        return [
            (real(array, value), None if j is None else self._restored(got[j], j, array.shape))
            for array, value, j in zip(want, self._reference.outputs, self._places)
        ]

    def output_pairs(self) -> list[tuple[Value, Value]]:
        places = zip(self._reference.outputs, self._places)
        return [(value, self._candidate.outputs[j]) for value, j in places if j is not None]

    def _restored(self, got: Array, place: int, shape: tuple[int, ...]) -> Array:
        got = real(got, self._candidate.outputs[place])
        if perm := self._output_perms[place]:
            back = got.transpose(np.argsort(perm))
            if back.shape == shape or not self._is_foreign:
                return back
        if self._is_foreign and got.shape != shape:
            for moved in (got.transpose(perm) for perm in _layouts(got.ndim)):
                if moved.squeeze().shape == tuple(size for size in shape if size != 1):
                    note = f"The output {self._candidate.output_names[place]!r} has another layout."
                    self.notes += [note] * (note not in self.notes)
                    return moved.reshape(shape)
        return got

    def of_reference(self, by_input: Mapping[int, _Entry]) -> dict[int, _Entry]:
        """Entries for the candidate's inputs, under the positions of the reference's."""
        return {j: by_input[i] for i, j in self._sources.items() if i in by_input}
