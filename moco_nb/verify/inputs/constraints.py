"""Finds the constraints among the dynamic sizes of a graph's inputs, such as equal batches."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import combinations
from typing import Any, NamedTuple

from moco_nb.canonical import Builder, ops
from moco_nb.errors import MocoError, UnknownType
from moco_nb.ir import Dim, Graph, Node, TensorType, Value, dims
from moco_nb.ir.dims import Shape, Sym
from moco_nb.ir.emitter import flattened
from moco_nb.verify.dataflow import is_mask

_MOST_ROUNDS = 4


class Axis(NamedTuple):
    """An axis of one of the graph's inputs."""

    input: int
    axis: int


Named = Mapping[Axis, Dim]
"""The axes whose sizes the user has named, with those names."""


class Guess(NamedTuple):
    """A guess at the sizes that a graph takes: each input's shape, in terms of free sizes."""

    shapes: tuple[Shape, ...]
    cache: tuple[Sym, Dim] | None = None
    """The free size that is the length of a cache, and that length once the new part is added."""

    @property
    def free(self) -> dict[Sym, list[Axis]]:
        """Each free size, with the axes that have it."""
        found: dict[Sym, list[Axis]] = {}
        for place, dim in _dynamic_axes(self.shapes).items():
            if dims.symbols_in(dim) == [dim]:
                found.setdefault(dim, []).append(place)
        return found

    def given(self, sizes: Mapping[Sym, Dim]) -> Guess:
        """The shapes with these in place of some free sizes."""
        shapes = tuple(tuple(dims.substituted(dim, sizes) for dim in s) for s in self.shapes)
        if self.cache is None or self.cache[0] in sizes:
            return Guess(shapes)
        return Guess(shapes, (self.cache[0], dims.substituted(self.cache[1], sizes)))


def _dynamic_axes(shapes: Sequence[Shape]) -> dict[Axis, Sym]:
    axes = ((i, axis, dim) for i, shape in enumerate(shapes) for axis, dim in enumerate(shape))
    return {Axis(i, axis): dim for i, axis, dim in axes if isinstance(dim, Sym)}


def resized(shapes: Sequence[Shape], sizes: Mapping[Any, Dim]) -> tuple[Shape, ...]:
    """The shapes with another size on each axis that is a key of `sizes`."""
    return tuple(
        tuple(sizes.get(Axis(i, axis), dim) for axis, dim in enumerate(shape))
        for i, shape in enumerate(shapes)
    )


def family_of(value: Value) -> tuple[str, int]:
    """What inputs such as "past.0.key" and "past.1.key" have in common."""
    return re.sub(r"\d+", "", value.name), len(value.type.shape or ())


def guesses(graph: Graph, shapes: Sequence[Shape], declared: Named) -> Iterator[Guess]:
    """Guesses constraints from the labels of sizes, and corrects them by what the graph's ops need.

    `shapes` are those of the inputs. Axes with equal symbols in `declared` are always equal. The
    likeliest guess comes first. Each may cost a few inferences, so they are made on demand.
    """
    inputs, dynamic = graph.inputs, _dynamic_axes(shapes)

    def labels(place: Axis) -> list[Hashable]:
        dim, family = dynamic[place], (family_of(inputs[place.input]), place.axis)
        return [place if dim.is_anonymous else re.sub(r"^batch_\d+$", "batch", str(dim)), family]

    def grouped(keys: Callable[[Axis], list[Hashable]]) -> Guess:
        """Axes that share a key get one free size."""
        groups: list[set[Hashable]] = []
        for place in dynamic:
            joined = {place, declared.get(place, place), *keys(place)}
            touched = [group for group in groups if group & joined]
            groups = [group for group in groups if group not in touched] + [joined.union(*touched)]
        sizes = {key: dims.named(f"free {i}") for i, group in enumerate(groups) for key in group}
        return Guess(resized(shapes, sizes))

    plain = _solved(graph, grouped(labels))
    if plain.cache:  # Some other size is then likely to be the cache's past plus its new part.
        total = plain.cache[1]
        masks = [i for i, v in enumerate(inputs) if is_mask(v) and "encoder" not in v.name]
        lengths = {Axis(i, len(shapes[i]) - 1) for i in masks} & (dynamic.keys() - declared)
        yield plain._replace(shapes=resized(plain.shapes, dict.fromkeys(lengths, total)))
        yield plain
        yield from (plain.given({s: total}) for s in plain.free if s not in dims.symbols_in(total))
    else:
        yield plain
    yield _solved(graph, grouped(lambda place: []))
    yield grouped(lambda place: [place.axis])
    yield grouped(lambda place: ["all"])


def inputs_shaped(graph: Graph, shapes: Iterable[Shape]) -> dict[Value | None, Value]:
    """For each input of the graph, a new one with another shape."""
    return {
        value: Value(TensorType.of(value.dtype, shape, value.type.quantization), value.name)
        for value, shape in zip(graph.inputs, shapes)
    }


def _solved(graph: Graph, guess: Guess) -> Guess:
    """Writes each free size that the graph relates to others in terms of those."""
    for _ in range(_MOST_ROUNDS):
        shapes, free, solved = guess.shapes, set(guess.free), dict[Sym, Dim]()
        with suppress(MocoError):
            for node in flattened(Builder().replay_nodes(graph, inputs_shaped(graph, shapes))):
                with suppress(UnknownType):
                    for a, b in _equal_sizes(node):
                        solved = _with_equation(solved, a - b, free)
                    guess = guess._replace(cache=guess.cache or _cache_of(node, guess, free))
        if (guess := guess.given(solved)).shapes == shapes:
            break
    return guess


def _equal_sizes(node: Node) -> Iterator[tuple[Dim, Dim]]:
    """The pairs of sizes that a node needs to be equal, unless one of them broadcasts."""
    operands = [value for value in node.inputs if value]
    if node.op is ops.Concat:
        for value in operands[1:]:
            pairs = enumerate(zip(operands[0].shape, value.shape))
            yield from (pair for axis, pair in pairs if axis != node.attrs["axis"])
    elif node.op is ops.Dense:
        yield operands[0].shape[-1], operands[1].shape[-1]
    elif node.op is ops.Conv and node.attrs.get("groups", 1) == 1:
        yield operands[0].shape[-1 if node.attrs["channels_last"] else 1], operands[1].shape[-1]
    elif node.op.family == "recurrent":
        yield operands[0].shape[1], operands[1].shape[0]
    elif node.op is ops.Reshape:
        yield dims.product(operands[0].shape), dims.product(node.output.shape)
    elif node.op is ops.MatMul:
        x, y = (value.shape for value in operands)
        yield x[-2 if node.attrs["transpose_x"] else -1], y[-1 if node.attrs["transpose_y"] else -2]
        yield from _broadcast_pairs([x[:-2], y[:-2]])
    elif node.op is ops.Attention:
        query, key, value, *mask = (value.shape for value in operands)
        yield from ((query[0], key[0]), (query[3], key[3]), *zip(key[:3], value[:3]))
        yield from _broadcast_pairs([(*query[:3], key[2]), *mask])
    elif node.op.family == "math":
        yield from _broadcast_pairs([value.shape for value in operands])


def _broadcast_pairs(shapes: Sequence[Shape]) -> Iterator[tuple[Dim, Dim]]:
    for first, second in combinations(shapes, 2):
        yield from (pair for pair in zip(first[::-1], second[::-1]) if 1 not in pair)


def _with_equation(solved: dict[Sym, Dim], zero: Dim, free: set[Sym]) -> dict[Sym, Dim]:
    """Adds what `zero == 0` says of one free size, if it can be solved for one."""
    if isinstance(zero, int) or not free.issuperset(dims.symbols_in(zero)):
        return solved
    zero = dims.substituted(zero, solved)
    for size in dims.symbols_in(zero):
        rest = dims.substituted(zero, {size: 0})
        factor = dims.divide_exactly(zero - rest, size)
        value = dims.divide_exactly(-rest, factor) if isinstance(factor, int) else None
        if value is not None and value != 0 and dims.is_nonnegative(value):
            known = {other: dims.substituted(dim, {size: value}) for other, dim in solved.items()}
            return known | {size: value}
    return solved


def _cache_of(node: Node, guess: Guess, free: set[Sym]) -> tuple[Sym, Dim] | None:
    """A cache is an input of three axes or more to which the graph appends."""
    if node.op is not ops.Concat or node.output.rank < 3:
        return None
    past, total = (value.shape[node.attrs["axis"]] for value in (node.inputs[0], node.output))
    if not isinstance(past, Sym) or past not in free or not free.issuperset(dims.symbols_in(total)):
        return None
    is_appended = past != total and past not in dims.symbols_in(total - past)
    is_cache = all(len(guess.shapes[place.input]) >= 3 for place in guess.free[past])
    return (past, total) if is_appended and is_cache else None
