"""Inputs that reveal faults: seeded draws over several ranges and sizes, or the user's samples."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import cycle
from typing import Any

import numpy as np

from moco_nb.canonical import infer, ops
from moco_nb.errors import InvalidModel, MocoError, UsageError
from moco_nb.ir import Array, Dim, Graph, TensorType, Value
from moco_nb.ir.dtypes import INTEGERS, numpy_dtype, value_range
from moco_nb.ir.emitter import flattened
from moco_nb.passes.quantize.samples import feeds
from moco_nb.verify.models import Feed

Shapes = list[tuple[int, ...]]

_HALVES = -3, 3
"""Drawn as whole numbers and halves, to reach zeros, ties and the rounding of halves."""
RANGES = (-1, 1), (0, 1), (-8, 8), _HALVES
"""One goes past 6, where Relu6 and the hard activations turn."""
SPARE_RANGES = (0.1, 1), (1, 3), (0, 255), (-0.1, 0.1), (-1, 0), (-100, 100)
"""Tried only while some output has shown nothing."""
_INTEGER_RANGES = (1, 5), (0, 1), (-9, 9), (0, 99), (1, 2)
_SIZES = (5, 1), (12, 2), (32, 3), (64, 2), (128, 1), (224, 2), (256, 1), (320, 2), (1, 1), (1, 2)
"""For open sizes: one for the later axes, and one for the first."""
_MOST_ELEMENTS = 2**27
_LARGEST_BATCH_BYTES = 2**22
_CARRIERS = ops.Cast, ops.Identity, ops.Reshape, ops.Squeeze, ops.Unsqueeze
"""Through these, floats may be indices too, as for a Keras embedding."""
_WORDS = "", "one", "Two words", "é"


def given_feeds(samples: Any, graph: Graph) -> list[Feed]:
    """Arrays that fit the inputs as they are make one run, unless they are a large stack."""
    if isinstance(samples, Mapping) or hasattr(samples, "__array__"):
        with suppress(UsageError):
            whole = list(feeds([samples], graph, "verification"))
            if sum(array.nbytes for feed in whole for array in feed) <= _LARGEST_BATCH_BYTES:
                return whole
    return list(feeds(samples, graph, "verification"))


def _sized(types: Sequence[TensorType], size: int, batch: int, step: int) -> Shapes:
    """Open sizes on one axis are equal, as they often must be. Axes differ by `step`."""
    chosen: dict[Dim, int] = {}
    return [
        tuple(
            dim
            if isinstance(dim, int)
            else chosen.setdefault(dim, size + step * (axis - 1) if axis else batch)
            for axis, dim in enumerate(type_.shape or ())
        )
        for type_ in types
    ]


def _is_valid(graph: Graph, shapes: Shapes) -> bool:
    """Whether inference finds no contradiction, and nothing shrinks to be empty."""
    fixed = {
        old: Value(TensorType.of(old.dtype, shape, old.type.quantization), old.name)
        for old, shape in zip(graph.inputs, shapes)
    }
    nodes = [n.replace(inputs=tuple(fixed.get(v, v) for v in n.inputs)) for n in graph.nodes]
    try:
        typed = infer(graph.replace(inputs=fixed.values(), nodes=nodes))
    except MocoError:
        return False
    return not any(isinstance(node.blocker, InvalidModel) for node in typed.nodes) and not any(
        new.type.size == 0 != old.type.size for old, new in zip(graph.producers, typed.producers)
    )


def _shapes(graph: Graph, types: Sequence[TensorType]) -> list[Shapes]:
    """Two sets of sizes that the model takes, if there are so many."""
    for value, type_ in zip(graph.inputs, types):
        if type_.shape is None or type_.dtype is None:
            raise UsageError(f"The input {value.name!r} is {type_}, so give samples to verify on.")
    found: list[Shapes] = []
    tried: list[Shapes] = []
    for size, batch in _SIZES:
        step = 32 if size >= 32 else 2
        for sizes in ((size, batch, step), (size, batch, 0), (size, 1, 0), (size, size, 0)):
            if (shapes := _sized(types, *sizes)) in tried:
                continue
            tried.append(shapes)
            is_fixed = all(type_.size is not None for type_ in types)
            fits = all(np.prod(shape, dtype=float) <= _MOST_ELEMENTS for shape in shapes)
            if fits and (is_fixed or _is_valid(graph, shapes)):
                found.append(shapes)
                break
        if len(found) == 2:
            break
    if not found:
        raise UsageError("No inputs of a usual size fit the model, so give samples to verify on.")
    return found


def _index_limits(graph: Graph, shapes: Shapes) -> dict[Value, int]:
    """For each tensor that ends up as an index, the length of the shortest axis it indexes."""
    sizes = {
        d: n for v, shape in zip(graph.inputs, shapes) for d, n in zip(v.type.shape or (), shape)
    }
    limits: dict[Value, int] = {}

    def limit(value: Value | None, length: int) -> None:
        if value and (value.type.dtype in INTEGERS or node.op in _CARRIERS):
            limits[value] = min(length, limits.get(value, length))

    for node in reversed(list(flattened(graph.nodes))):
        if node.op in (ops.Gather, ops.GatherElements, ops.GatherND, ops.ScatterND):
            data, indices = node.inputs[:2]
            if data.type.shape and indices.type.shape is not None:
                axes = [node.attrs["axis"]] if "axis" in node.attrs else range(_depth(indices))
                for dim in (data.shape[axis] for axis in axes):
                    limit(indices, dim if isinstance(dim, int) else sizes.get(dim, 1))
        elif node.op is ops.ShapeOf:
            continue
        for length in [limits[value] for value in node.outputs if value in limits]:
            for value in node.inputs:
                limit(value, length)
    return limits


def _depth(indices: Value) -> int:
    return depth if isinstance(depth := indices.shape[-1], int) else 0


class Draws:
    """`types` are those of the graph's inputs, with any sizes that the other model fixes."""

    def __init__(self, graph: Graph, types: Sequence[TensorType], seed: int) -> None:
        self._graph, self._random = graph, np.random.default_rng(seed)
        self._sizes = [(shapes, _index_limits(graph, shapes)) for shapes in _shapes(graph, types)]
        self.has_one_size = len(self._sizes) == 1 and any(type_.size is None for type_ in types)

    def feeds(self, ranges: Sequence[Sequence[tuple[float, float]]]) -> Iterator[Feed]:
        """A feed for each entry, which has a range for each input."""
        first_state = self._graph.metadata.get("first_state", {})
        for turn, (bounds, (shapes, limits)) in enumerate(zip(ranges, cycle(self._sizes))):
            yield [
                np.array(first_state[value.name])
                if value.name in first_state
                else self._draw(
                    value.dtype, shape, turn, span, limits.get(value), bool(value.type.quantization)
                )
                for value, shape, span in zip(self._graph.inputs, shapes, bounds)
            ]

    def _draw(
        self,
        dtype: str,
        shape: tuple[int, ...],
        turn: int,
        span: tuple[float, float],
        limit: int | None,
        is_quantized: bool,
    ) -> Array:
        random = self._random
        data: Any
        if dtype == "bool":
            data = (
                random.uniform(size=shape) < 0.5 if np.prod(shape) > 1 else np.full(shape, turn % 2)
            )
        elif dtype == "string":
            data = random.choice(_WORDS, shape)
        elif limit:
            data = random.integers(
                0, int(min(limit - 1, value_range(dtype)[1])), shape, endpoint=True
            )
        elif dtype in INTEGERS:
            low, high = map(int, value_range(dtype))
            if high > 255 and not is_quantized:
                least, high = _INTEGER_RANGES[turn % len(_INTEGER_RANGES)]
                low = max(low, least)
            data = random.integers(low, high, shape, endpoint=True)
        else:
            data = random.uniform(*span, shape)
            data = np.round(2 * data) / 2 + 0.0 if span == _HALVES else data  # no negative zeros
        return np.asarray(data).astype(numpy_dtype(dtype))
