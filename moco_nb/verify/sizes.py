"""Chooses sizes for the open axes of a graph's inputs: usual ones, and ones that find faults."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple, cast

from moco_nb.errors import UsageError
from moco_nb.ir import Dim, Graph
from moco_nb.ir.dims import Shape, Sym, is_static
from moco_nb.verify.fitting import Budget, Shapes, fitted
from moco_nb.verify.ties import Axis, TieFinder, Ties, family_of

_USUAL = (5, 1), (12, 2), (32, 3), (64, 2), (128, 1), (224, 2), (256, 1), (320, 2), (1, 1), (1, 2)
"""Pairs of a length and a batch size, tried in this order."""
_LARGE = (
    (160_000, 192_000),
    (100_000, 120_000),
    (16_000, 24_000),
    (2_000, 3_000),
    (480, 640),
    (160, 240),
    (40, 60),
)
"""Round numbers, as real data has: a share of one is often whole, so rounding it goes wrong."""
_USUAL_BUDGET = Budget(elements=2**27)
_LARGE_BUDGET = Budget(work=2e10, elements=2**25, ends=2**24)
_LARGE_BATCH_BUDGET = Budget(work=5e8, elements=2**22, ends=2**21)
_MOST_REFUSALS = 12
_MOST_UNTIED_AXES = 12
_MOST_ENLARGED_SIZES = 3


class Sizes(NamedTuple):
    shapes: Shapes
    typed: Graph
    """The graph as inferred at these shapes."""
    past: int = 0
    """How many positions the model's cache holds, if it has one."""


class _Choice(NamedTuple):
    ties: Ties
    free: Mapping[Sym, int]

    @property
    def shapes(self) -> Shapes:
        return cast(Shapes, self.ties.given(self.free).shapes)

    @property
    def past(self) -> int:
        return self.free[self.ties.cache[0]] if self.ties.cache else 0

    def changed(self, sizes: Mapping[Sym, int]) -> _Choice:
        return self._replace(free={**self.free, **sizes})


def _fixed(graph: Graph, shapes: Shapes) -> Sizes:
    """The sizes may be fixed only by the other model, and then the graph is inferred again."""
    is_open = not all(value.is_static for value in graph.inputs)
    return Sizes(shapes, (is_open and fitted(graph, shapes, Budget())) or graph)


def _batches_and_lengths(ties: Ties) -> tuple[list[Sym], list[Sym]]:
    """A batch size is on the first of several axes of some input, and never twice in one."""
    free = ties.free
    batches = [
        size
        for size, places in free.items()
        if any(place.axis == 0 and len(ties.shapes[place.input]) > 1 for place in places)
        and len({place.input for place in places}) == len(places)
    ]
    return batches, [size for size in free if size not in batches]


def _choices(ties: Ties, length: int, batch: int) -> Iterator[_Choice]:
    """First with all free sizes different, then with more and more of them equal."""
    batches, lengths = _batches_and_lengths(ties)
    step = 32 if length >= 32 else 2
    for first, apart in ((batch, step), (1, step), (batch, 0), (1, 0), (length, 0)):
        free = {size: length + apart * i for i, size in enumerate(lengths)}
        free |= {size: first + i * (apart > 0 and first > 1) for i, size in enumerate(batches)}
        yield _Choice(ties, free)


class SizeSearch:
    """Sizes must pass shape inference, and then `is_taken`, which tries them on the source.

    `shapes` are those of the inputs. Axes with equal symbols in `declared` are always equal.
    """

    def __init__(
        self,
        graph: Graph,
        shapes: Sequence[Shape],
        declared: Mapping[Axis, Dim],
        is_taken: Callable[[Sizes], bool],
    ) -> None:
        self._graph, self._declared, self._is_taken = graph, declared, is_taken
        self._tried: set[Shapes] = set()
        self._choices: list[_Choice] = []
        self.is_open = not all(map(is_static, shapes))
        self.usual = (
            self._find_usual(TieFinder(graph, shapes, declared))
            if self.is_open
            else [_fixed(graph, cast(Shapes, tuple(shapes)))]
        )
        """Two sets of modest sizes, or one if the model takes no other."""

    def _fit(self, shapes: Shapes, past: int, budget: Budget) -> Sizes | None:
        """None for shapes that do not fit, and for those that were tried before."""
        if shapes in self._tried:
            return None
        self._tried.add(shapes)
        typed = fitted(self._graph, shapes, budget)
        return None if typed is None else Sizes(shapes, typed, past)

    def _find_usual(self, finder: TieFinder) -> list[Sizes]:
        taken: list[Sizes] = []
        refused: list[Sizes] = []
        for length, batch in _USUAL:
            guesses = [self._choices[0].ties] if self._choices else finder.guesses()
            for choice in (c for ties in guesses for c in _choices(ties, length, batch)):
                if len(refused) == _MOST_REFUSALS:
                    break
                if sizes := self._fit(choice.shapes, choice.past, _USUAL_BUDGET):
                    if self._is_taken(sizes):
                        taken.append(sizes)
                        self._choices.append(choice)
                        break
                    refused.append(sizes)
            if len(taken) == 2:
                break
        if not (taken or refused):
            raise UsageError(
                "No inputs of a usual size fit the model, so give samples to verify on."
            )
        # A source that refuses every size may be refusing the values, and take other draws.
        return taken or refused[:2]

    def _first_taken(self, options: Iterable[tuple[Shapes, int]], budget: Budget) -> list[Sizes]:
        fitting = filter(None, (self._fit(shapes, past, budget) for shapes, past in options))
        return list(islice(filter(self._is_taken, fitting), 1))

    def unusual(self) -> Iterator[Sizes]:
        """The sizes at which a converter's assumptions about open axes would show."""
        if self._choices:
            yield from self._cache_ends(self._choices[0])
            yield from self._untied(self._choices[-1])
            yield from self._large(self._choices[0])

    def _cache_ends(self, choice: _Choice) -> Iterator[Sizes]:
        """A language model's first call has an empty cache, and each later one has one token."""
        if choice.ties.cache:
            past = choice.ties.cache[0]
            ones = {size: 1 for size in choice.free if size != past}
            for changed in (choice.changed({past: 0}), choice.changed(ones)):
                yield from self._first_taken([(changed.shapes, changed.past)], _USUAL_BUDGET)

    def _untied(self, choice: _Choice) -> Iterator[Sizes]:
        """Gives an axis a size of its own where others have the same, or else 1, which broadcasts.

        Of inputs that are named alike, such as a cache's, the first two stand for all.
        """
        shapes, inputs = choice.shapes, self._graph.inputs
        groups: dict[object, list[Axis]] = {}
        for places in choice.ties.free.values():
            for place in places:
                groups.setdefault(self._declared.get(place, place), []).append(place)
        families: dict[object, list[list[Axis]]] = {}
        for group in groups.values():
            if group not in choice.ties.free.values():
                key = family_of(inputs[group[0].input]), group[0].axis
                families.setdefault(key, []).append(group)
        ranked = [family[i] for i in (0, 1) for family in families.values() if len(family) > i]
        ranked.sort(key=lambda group: group[0].axis == 0)  # Batch sizes come last.
        for group in ranked[:_MOST_UNTIED_AXES]:
            size = shapes[group[0].input][group[0].axis]
            options = ((_resized(shapes, group, other), choice.past) for other in (2 * size, 1))
            yield from self._first_taken(options, _USUAL_BUDGET)

    def _large(self, choice: _Choice) -> Iterator[Sizes]:
        """All lengths together, then each size alone, as large as the budget allows."""
        batches, lengths = _batches_and_lengths(choice.ties)
        groups = [lengths] * (len(lengths) > 1)
        groups += [[size] for size in (*lengths, *batches)[:_MOST_ENLARGED_SIZES]]
        for enlarged in groups:
            ladder = (
                choice.changed({size: pair[i % 2] for i, size in enumerate(enlarged)})
                for pair in _LARGE
            )
            options = (
                (larger.shapes, larger.past)
                for larger in ladder
                if math.prod(larger.free.values()) > math.prod(choice.free.values())
            )
            budget = _LARGE_BATCH_BUDGET if enlarged[0] in batches else _LARGE_BUDGET
            yield from self._first_taken(options, budget)


def _resized(shapes: Shapes, places: Sequence[Axis], size: int) -> Shapes:
    return tuple(
        tuple(size if Axis(i, axis) in places else old for axis, old in enumerate(shape))
        for i, shape in enumerate(shapes)
    )
