"""The feeds for the reference: the user's samples, or seeded ones that reveal faults.

The seeded ones are random values over several ranges, and edge cases.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from itertools import count, islice
from typing import Any

import numpy as np

from moco_nb.errors import UsageError
from moco_nb.ir import Array, Dim, Graph, TensorType, Value
from moco_nb.ir.dims import Shape, Sym, is_static
from moco_nb.ir.dtypes import INTEGERS, numpy_dtype, value_range
from moco_nb.ir.names import bare
from moco_nb.quantize.samples import calibration_feeds, feeds
from moco_nb.verify import dataflow
from moco_nb.verify.inputs.constraints import Axis
from moco_nb.verify.inputs.sizes import Sizes, SizeSearch
from moco_nb.verify.running.pair import ModelPair, as_stored
from moco_nb.verify.running.process import CannotRun, RunFailed
from moco_nb.verify.running.runners import Feed

Span = tuple[float, float]

_HALVES = -3, 3
"""This range gives whole numbers and halves, to reach zeros, ties and the rounding of halves."""
_RANGES = (-1, 1), (0, 1), (-8, 8), _HALVES
"""One goes past 6, where Relu6 and the hard activations turn."""
_SPARE_RANGES = (0.1, 1), (1, 3), (0, 255), (-0.1, 0.1), (-1, 0), (-100, 100)
_INTEGER_RANGES = (1, 5), (0, 1), (-9, 9), (0, 99), (1, 2)
_SAMPLE_RATES = 16_000, 44_100
_WORDS = "", "one", "Two words", "é"
_LARGEST_BATCH_BYTES = 2**22


def given_feeds(samples: Any, pair: ModelPair) -> tuple[list[Feed], bool]:
    """The feeds, and whether they are calls in a row, as samples that leave out the state are.

    The samples may be in the form that either model takes.
    """
    samples = list(samples) if hasattr(samples, "__next__") else samples
    reference = pair.reference.graph
    try:
        found, count = _read(samples, reference)
    except UsageError as error:
        try:
            found, count = _read(samples, pair.candidate.graph)
            found = list(map(pair.to_reference, found))
        except (UsageError, KeyError):
            raise error from None
    return found, count < len(reference.inputs) and bool(reference.state)


def _read(samples: Any, graph: Graph) -> tuple[list[Feed], int]:
    """The feeds, and how many inputs the samples gave. Any others have their first state."""
    if isinstance(samples, Mapping) or hasattr(samples, "__array__"):
        # Arrays that fit the inputs as they are make one run, unless they are a large stack.
        with suppress(UsageError):
            whole = list(feeds([samples], graph, "verification"))
            if sum(array.nbytes for feed in whole for array in feed) <= _LARGEST_BATCH_BYTES:
                return whole, len(graph.inputs)
    given = list(calibration_feeds(samples, graph, "verification"))
    filled = ({**graph.first_state, **sample} for sample in given)
    return [[sample[name] for name in graph.input_names] for sample in filled], len(given[0])


class SeededInputs:
    """Makes feeds for the reference, at sizes that the candidate declares too."""

    def __init__(self, pair: ModelPair, seed: int) -> None:
        self._reference, self._graph = pair.reference, pair.reference.graph
        self._random, self._turns = np.random.default_rng(seed), count()
        self._first_state, self._rates = self._graph.first_state, dataflow.sample_rates(self._graph)
        ranges = dataflow.calibrated_ranges(pair.candidate.graph)
        self._ranges = {j: ranges[i] for i, j in pair.input_sources.items() if i in ranges}
        self._index_limits, self._can_run = cache(dataflow.index_limits), True
        shapes = list(map(self._shape, self._graph.inputs, pair.input_types()))
        declared = _declared_sizes(self._graph, pair.candidate.graph)
        self._sizes = SizeSearch(
            self._graph, shapes, declared, lambda s: self._takes(self._feed(s))
        )
        self.has_one_size = len(self._sizes.usual) == 1 and not all(map(is_static, shapes))

    def _shape(self, value: Value, type_: TensorType) -> Shape:
        if type_.shape is None or type_.dtype is None:
            raise UsageError(f"The input {value.name!r} is {type_}, so give samples to verify on.")
        first = self._first_state.get(value.name)
        return type_.shape if first is None else np.shape(first)

    def ordinary(self, number: int) -> list[Feed]:
        """The next random feeds. They take the ranges, and the usual sizes, in turn."""
        usual = self._sizes.usual
        turns = islice(self._turns, number if self._graph.inputs else 1)
        return [self._feed(usual[turn % len(usual)], turn) for turn in turns]

    def stream(self, number: int) -> list[Feed]:
        """The next random feeds, all of one size, for calls in a row."""
        return [self._feed(self._sizes.usual[0], turn) for turn in islice(self._turns, number)]

    def spare(self) -> list[Feed]:
        """Feeds from further ranges, for outputs that have shown nothing so far."""
        usual, spans = self._sizes.usual, _SPARE_RANGES if self._graph.inputs else ()
        return [self._feed(usual[i % len(usual)], i, span) for i, span in enumerate(spans)]

    def edge_cases(self) -> list[Feed]:
        """The edge cases that the source takes: zeros, rows of zeros, and unusual sizes."""
        zeroed = (self._zeroed(blank) for blank in (np.ones_like, _first_slices))
        feeds = [feed for feed in zeroed if feed and self._takes(feed)]
        return feeds + list(map(self._feed, self._sizes.unusual()))

    def _takes(self, feed: Feed) -> bool:
        """Whether the source runs on this feed. If it runs on none, it has no say."""
        try:
            if self._can_run:
                self._reference.outputs(feed)
        except CannotRun:
            self._can_run = False
        except RunFailed:
            return False
        return True

    def _zeroed(self, blank: Callable[[Array], Array]) -> Feed | None:
        """A feed with zeros where `blank` marks them, or None if no input can take zeros.

        Masks, positions and state keep their meaning. So does an input that decides when a loop
        ends, as on zeros that loop might never end.
        """
        feed, kept = self._feed(self._sizes.usual[-1]), dataflow.loop_controls(self._graph)
        is_changed = False
        for i, value in enumerate(self._sizes.usual[-1].typed.inputs):
            has_meaning = dataflow.is_padding_mask(value) or dataflow.is_position(value)
            if i in kept or has_meaning or value.name in self._first_state:
                continue
            if value.dtype != "string" and (marked := blank(np.zeros(feed[i].shape, bool))).any():
                zeros = as_stored(np.zeros(feed[i].shape, np.float32), value)
                feed[i], is_changed = np.where(marked, zeros, feed[i]), True
        return feed if is_changed else None

    def _feed(self, sizes: Sizes, turn: int = 0, span: Span | None = None) -> Feed:
        feed, span = [], span or _RANGES[turn % len(_RANGES)]
        for i, (value, shape) in enumerate(zip(sizes.typed.inputs, sizes.shapes)):
            limit = self._index_limits(sizes.typed).get(i)
            if value.name in self._first_state:
                data = self._first_state[value.name]
            elif value.name in self._rates:
                data = np.full(shape, _SAMPLE_RATES[turn % len(_SAMPLE_RATES)])
            elif dataflow.is_padding_mask(value):
                data = self._mask(shape, is_padded=turn % 2 == 1 and not sizes.past)
            elif dataflow.is_position(value) and 0 not in shape:
                positions = sizes.past + np.arange(shape[-1])
                data = np.broadcast_to(positions % limit if limit else positions, shape)
            else:
                data = self._values(value, shape, turn, self._ranges.get(i, span), limit)
            feed.append(np.array(data, numpy_dtype(value.dtype), order="C"))
        return feed

    def _mask(self, shape: tuple[int, ...], is_padded: bool) -> Array:
        """Padding comes at the end of a row, after at least one token."""
        rows, length = shape
        tokens = self._random.integers(1, max(length, 2), (rows, 1)) if is_padded else length
        return np.broadcast_to(np.arange(length) < tokens, shape)

    def _values(
        self, value: Value, shape: tuple[int, ...], turn: int, span: Span, limit: int | None
    ) -> Any:
        random, dtype = self._random, value.dtype
        if dtype == "bool":
            return random.random(shape) < 0.5 if np.prod(shape) > 1 else np.full(shape, turn % 2)
        if dtype == "string":
            return random.choice(_WORDS, shape)
        if limit:
            return random.integers(0, int(min(limit - 1, value_range(dtype)[1])) + 1, shape)
        if dtype in INTEGERS:
            low, high = map(int, value_range(dtype))
            if high > 255 and not value.type.quantization:
                least, high = _INTEGER_RANGES[turn % len(_INTEGER_RANGES)]
                return random.integers(max(low, least), high + 1, shape)
            return np.minimum(np.floor(low + (high + 1 - low) * self._texture(shape, turn)), high)
        data = span[0] + (span[1] - span[0]) * self._texture(shape, turn)
        # Adding zero turns a negative zero into a plain one.
        return np.round(2 * data) / 2 + 0.0 if span == _HALVES else data

    def _texture(self, shape: tuple[int, ...], turn: int) -> Array:
        """Numbers from 0 to 1: plain noise at first, and later patches, dark or bright.

        A trained model gives nearly the same output for all plain noise.
        """
        random = self._random
        noise = np.asarray(random.random(shape))
        if turn < len(_RANGES) or not noise.size:
            return noise
        counts = [random.integers(min(size, 2), min(size, 8) + 1) for size in shape]
        places = [np.arange(size) * patches // size for size, patches in zip(shape, counts)]
        patchwork = np.asarray(random.random(counts))[np.ix_(*places)]
        grain, gamma = random.random() ** 3, np.exp(random.uniform(-1, 2))
        return np.asarray(((1 - grain) * patchwork + grain * noise) ** gamma)


def _first_slices(marked: Array) -> Array:
    """Marks the first slice on each axis, so that there is a row of zeros along every axis."""
    for axis, size in enumerate(marked.shape):
        if size > 1:
            marked.swapaxes(0, axis)[0] = True
    return marked


def _declared_sizes(graph: Graph, other: Graph) -> Mapping[Axis, Dim]:
    """The dynamic sizes that the user named, for either model. A file's labels prove nothing."""
    positions = {bare(name): i for i, name in enumerate(graph.input_names)}
    types = {} if graph.provenance.source else {v.name: v.type for v in graph.inputs}
    for model in (other, graph):
        selection = model.provenance.selection
        types |= {**selection.hints, **(selection.inputs or {})}
    return {
        Axis(positions[bare(name)], axis): dim
        for name, type_ in types.items()
        for axis, dim in enumerate(type_.shape or ())
        if isinstance(dim, Sym) and bare(name) in positions
    }
