"""Chooses sizes for the inputs with dynamic shapes: usual ones, and ones that find faults.

Shape inference tells whether the graph takes them, and what a run would cost.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, cycle, islice, tee
from typing import NamedTuple, cast

from moco_nb.canonical import Builder, ops
from moco_nb.canonical.cost import multiply_adds
from moco_nb.errors import InvalidModel, MocoError, UnknownType, UsageError
from moco_nb.ir import Graph, Node
from moco_nb.ir.dims import Shape, Sym, is_static
from moco_nb.ir.emitter import flattened
from moco_nb.ir.empty import EMPTY
from moco_nb.verify.inputs import constraints
from moco_nb.verify.inputs.constraints import Axis, Guess, Named, family_of, inputs_shaped, resized

Shapes = tuple[tuple[int, ...], ...]
"""A shape for each input of a graph."""

_USUAL = (5, 1), (12, 2), (32, 3), (64, 2), (128, 1), (224, 2), (256, 1), (320, 2), (1, 1), (1, 2)
"""Pairs of a length and a batch size, tried in this order."""
_LARGE = 160_000, 100_000, 16_000, 2_000, 480, 160, 40
_LARGE_OTHER = 192_000, 120_000, 24_000, 3_000, 640, 240, 60
"""Round numbers, as real data has: a share of one is often whole, so rounding it goes wrong."""
_MOST_REFUSALS = 12
_MOST_UNEQUAL_AXES = 12
_MOST_ENLARGED_SIZES = 3
_WORK_PER_ELEMENT = 100
_WORK_PER_STEP = 10**6
"""Writing an element, and one op's turn in a loop, take about as long as so many multiply-adds."""
_UNKNOWN_GROWTH = 64
"""A size that depends on the data is guessed to be this many times the largest input size."""


class Budget(NamedTuple):
    """What one run may cost."""

    work: float = math.inf
    """In multiply-adds."""
    elements: float = math.inf
    """In the largest tensor with a dynamic shape."""
    io_elements: float = math.inf
    """The elements of all dynamic inputs and outputs, which are kept until the report is made."""


_USUAL_BUDGET = Budget(elements=2**27)
_LARGE_BUDGET = Budget(work=2e10, elements=2**25, io_elements=2**24)
_LARGE_BATCH_BUDGET = Budget(work=5e8, elements=2**22, io_elements=2**21)


def inferred_at(graph: Graph, shapes: Shapes, budget: Budget) -> Graph | None:
    """The graph's inputs and nodes at these sizes, or None if they do not fit or cost too much.

    Sizes do not fit if inference finds a contradiction, or a tensor shrinks to be empty.
    """
    new, nodes = inputs_shaped(graph, shapes), []
    dynamic = [math.prod(s) for s, old in zip(shapes, graph.inputs) if not old.is_static]
    outputs, io_elements, work = set(graph.outputs), sum(dynamic), 0
    if max(dynamic, default=0) > budget.elements or io_elements > budget.io_elements:
        return None
    pairs = (pair for s, old in zip(shapes, graph.inputs) for pair in zip(s, old.type.shape or s))
    longest = max((size for size, dim in pairs if size != dim), default=1)
    try:
        for old, node in zip(graph.nodes, Builder().replay_nodes(graph, new)):
            nodes.append(node)
            sizes = [(a.type.size, b.type.size) for a, b in zip(old.outputs, node.outputs)]
            has_vanished = 0 not in dynamic and any(now == 0 != before for before, now in sizes)
            if has_vanished or isinstance(node.blocker, InvalidModel):
                return None
            if all(value and value.is_static for value in (*old.inputs, *old.outputs)):
                continue  # It costs the same at every size.
            io_elements += 0 if outputs.isdisjoint(old.outputs) else _largest_output(node, longest)
            work += sum(_work(part, longest) for part in flattened([node]))
            largest = max((_largest_output(part, longest) for part in flattened([node])), default=0)
            if work > budget.work or largest > budget.elements or io_elements > budget.io_elements:
                return None
    except MocoError:
        return None
    return Graph([new[value] for value in graph.inputs], nodes, ())


def _largest_output(node: Node, longest: int) -> int:
    guess = _UNKNOWN_GROWTH * longest
    shapes = ((guess,) if v.type.shape is None else v.shape for v in node.outputs)
    sizes = (math.prod(dim if isinstance(dim, int) else guess for dim in s) for s in shapes)
    return max(sizes, default=0)


def _work(node: Node, longest: int) -> int:
    """A rough estimate, in which a loop runs once for each step along the longest dynamic axis."""
    inner = [part for region in node.regions for part in flattened(region.nodes)]
    work = sum(_work(part, longest) for part in inner)
    if node.op is ops.While:
        work = (work + _WORK_PER_STEP * len(inner)) * longest
    elif node.op.family == "recurrent":
        work = _WORK_PER_STEP * longest
    with suppress(UnknownType):
        is_known = all(value.is_static for value in node.outputs)
        work += multiply_adds(node) * (1 if is_known else _UNKNOWN_GROWTH * longest)
    return work + _WORK_PER_ELEMENT * _largest_output(node, longest) * (not node.op.is_view)


class Sizes(NamedTuple):
    """A static shape for each input."""

    shapes: Shapes
    typed: Graph
    """The graph as inferred at these shapes."""
    past: int = 0
    """How many positions the model's cache holds, if it has one."""


Test = Callable[[Sizes], bool]


class _Choice(NamedTuple):
    """A number for each free size of a guess, and for any axes that break its constraints."""

    guess: Guess
    free: Mapping[Sym, int]
    apart: Mapping[Axis, int] = EMPTY

    @property
    def shapes(self) -> Shapes:
        return cast(Shapes, resized(self.guess.given(self.free).shapes, self.apart))

    def changed(self, sizes: Mapping[Sym, int]) -> _Choice:
        return self._replace(free={**self.free, **sizes})


def _batches_and_lengths(guess: Guess) -> tuple[list[Sym], list[Sym]]:
    """A batch size is on the first of several axes of some input, and never twice in one."""
    firsts = {shape[0] for shape in guess.shapes if len(shape) > 1}
    batches = [s for s in guess.free if s in firsts and all(x.count(s) < 2 for x in guess.shapes)]
    return batches, [size for size in guess.free if size not in batches]


def _choices(guess: Guess, length: int, batch: int) -> Iterator[_Choice]:
    """Yields a choice with all free sizes different, and then with more and more of them equal."""
    batches, lengths = _batches_and_lengths(guess)
    step = 32 if length >= 32 else 2
    for first, apart in ((batch, step), (1, step), (batch, 0), (1, 0), (length, 0)):
        free = {size: length + apart * i for i, size in enumerate(lengths)}
        free |= {size: first + i * (apart > 0 and first > 1) for i, size in enumerate(batches)}
        yield _Choice(guess, free)


class SizeSearch:
    """Finds sizes that pass shape inference, and then `is_taken`, which tries them on the source.

    `shapes` are those of the inputs. Axes with equal symbols in `declared` are always equal.
    """

    def __init__(self, graph: Graph, shapes: list[Shape], declared: Named, is_taken: Test) -> None:
        self._graph, self._declared, self._is_taken = graph, declared, is_taken
        self._tried: set[Shapes] = set()
        self._choices: list[_Choice] = []
        if all(map(is_static, shapes)):
            # If only the other model makes them static, this graph must be inferred again.
            static, is_typed = cast(Shapes, tuple(shapes)), all(v.is_static for v in graph.inputs)
            typed = graph if is_typed else inferred_at(graph, static, Budget()) or graph
            self.usual = [Sizes(static, typed)]
            """Two sets of modest sizes, or one if the model takes no other."""
        else:
            self.usual = self._find_usual(constraints.guesses(graph, shapes, declared))

    def _fit(self, choice: _Choice, budget: Budget) -> Sizes | None:
        """Gives None for shapes that do not fit, and for those that were tried before."""
        if (shapes := choice.shapes) in self._tried:
            return None
        self._tried.add(shapes)
        typed, cache = inferred_at(self._graph, shapes, budget), choice.guess.cache
        return Sizes(shapes, typed, choice.free[cache[0]] if cache else 0) if typed else None

    def _find_usual(self, likeliest: Iterator[Guess]) -> list[Sizes]:
        taken, refused = list[Sizes](), list[Sizes]()
        for length, batch in _USUAL:
            likeliest, again = tee(likeliest)
            candidates = [self._choices[0].guess] if self._choices else again
            for choice in (c for guess in candidates for c in _choices(guess, length, batch)):
                if len(refused) == _MOST_REFUSALS:
                    break
                if sizes := self._fit(choice, _USUAL_BUDGET):
                    if self._is_taken(sizes):
                        taken.append(sizes)
                        self._choices.append(choice)
                        break
                    refused.append(sizes)
            if len(taken) == 2:
                break
        if not (taken or refused):
            raise UsageError("No usual input size fits the model, so give samples to verify on.")
        # A source that refuses every size may be refusing the values, and take other ones.
        return taken or refused[:2]

    def _first_taken(self, choices: Iterable[_Choice], budget: Budget) -> Iterator[Sizes]:
        fitting = filter(None, (self._fit(choice, budget) for choice in choices))
        return islice(filter(self._is_taken, fitting), 1)

    def unusual(self) -> Iterator[Sizes]:
        """The sizes at which a converter's assumptions about dynamic shapes would show."""
        if self._choices:
            yield from self._cache_extremes(self._choices[0])
            yield from self._unequal(self._choices[-1])
            yield from self._large(self._choices[0])

    def _cache_extremes(self, choice: _Choice) -> Iterator[Sizes]:
        """A language model's first call has an empty cache, and each later one has one token."""
        if choice.guess.cache:
            past = choice.guess.cache[0]
            for sizes in ({past: 0}, {size: 1 for size in choice.free if size != past}):
                yield from self._first_taken([choice.changed(sizes)], _USUAL_BUDGET)

    def _unequal(self, choice: _Choice) -> Iterator[Sizes]:
        """Gives an axis a size of its own where others have the same, or else 1, which broadcasts.

        Of inputs that are named alike, such as a cache's, the first two stand for all.
        """
        shapes, sharing = choice.shapes, choice.guess.free.values()
        groups: dict[object, list[Axis]] = {}
        for place in chain.from_iterable(sharing):
            groups.setdefault(self._declared.get(place, place), []).append(place)
        families: dict[object, list[list[Axis]]] = {}
        for group in groups.values():
            if group not in sharing:
                key = family_of(self._graph.inputs[group[0].input]), group[0].axis
                families.setdefault(key, []).append(group)
        ranked = [family[i] for i in (0, 1) for family in families.values() if len(family) > i]
        ranked.sort(key=lambda group: group[0].axis == 0)  # Batch sizes come last.
        for group in ranked[:_MOST_UNEQUAL_AXES]:
            size = shapes[group[0].input][group[0].axis]
            choices = (choice._replace(apart=dict.fromkeys(group, n)) for n in (2 * size, 1))
            yield from self._first_taken(choices, _USUAL_BUDGET)

    def _large(self, choice: _Choice) -> Iterator[Sizes]:
        """Makes all lengths together, and then each size alone, as large as the budget allows."""
        batches, lengths = _batches_and_lengths(choice.guess)
        groups = [lengths] * (len(lengths) > 1)
        groups += [[size] for size in (*lengths, *batches)[:_MOST_ENLARGED_SIZES]]
        usual = math.prod(choice.free.values())
        for enlarged in groups:
            pairs = zip(_LARGE, _LARGE_OTHER)  # Lengths take the two in turn, as height and width.
            ladder = (choice.changed(dict(zip(enlarged, cycle(pair)))) for pair in pairs)
            larger = (each for each in ladder if math.prod(each.free.values()) > usual)
            budget = _LARGE_BATCH_BUDGET if enlarged[0] in batches else _LARGE_BUDGET
            yield from self._first_taken(larger, budget)
