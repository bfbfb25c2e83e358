"""Random draws. The interpreter takes fixed stand-ins, so that two runs can be compared."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np

from moco_nb.canonical.indexing import Indexing
from moco_nb.canonical.movement import Sizes
from moco_nb.canonical.registry import Ints, define
from moco_nb.canonical.reshaping import sizes_in
from moco_nb.ir import Array, Graph, Node, Op, Value
from moco_nb.ir.declaration import Trait
from moco_nb.ir.emitter import flattened

_POOL_SIZE, _STEP_PER_TURN = 4099, 1531
turn: ContextVar[int] = ContextVar("turn", default=0)
"""Chooses among the stand-ins. Calibration changes it for each sample, to see their whole range."""


@cache
def _pool(op: Op) -> Array:
    random = np.random.default_rng(0)
    draw: Any = random.random if op is RandomUniform else random.standard_normal
    return np.asarray(draw(_POOL_SIZE, np.float32))


def _draw(name: str, distribution: str) -> Op:
    def stand_in(shape: Array, *, seeds: Ints) -> Array:
        count = math.prod(shape.tolist())
        places = np.arange(count) + (count + turn.get() * _STEP_PER_TURN)
        return np.asarray(_pool(op)[places % _POOL_SIZE].reshape(shape))

    op = define(
        f"{name}(shape: integer, *, seeds)",
        f"New float32 numbers {distribution} on every call. With any `seeds`, a runtime gives the "
        "same series each time that it loads the model.",
        "math",
        traits={Trait.RANDOM},
        shape=lambda shape, seeds: tuple(sizes_in(shape)),
        dtype="float32",
        evaluate=stand_in,
        folds=False,
    )
    return op


RandomUniform = _draw("RandomUniform", "from 0 up to, but not including, 1")
RandomNormal = _draw("RandomNormal", "from the standard normal distribution")


def draws_in(nodes: Iterable[Node]) -> list[Node]:
    """The Canonical nodes that draw random numbers, among these nodes and in their regions."""
    found = []
    for node in flattened(nodes):
        found += [node] * (Trait.RANDOM in node.op.traits)
        found += [draw for region in node.regions for draw in draws_in(region.nodes)]
    return found


def live_draws(graph: Graph) -> list[Node]:
    """The draws that an output depends on."""
    return draws_in(graph.replace(nodes=flattened(graph.nodes)).pruned().nodes)


class Drawing(Indexing):
    """The builder's methods for random draws."""

    def random_uniform(self, shape: Sizes, seeds: Iterable[int] = ()) -> Value:
        """float32 numbers from 0 up to, but not including, 1."""
        return self.apply(RandomUniform, self.vector(shape), seeds=tuple(seeds))

    def random_normal(self, shape: Sizes, seeds: Iterable[int] = ()) -> Value:
        """float32 numbers from the standard normal distribution."""
        return self.apply(RandomNormal, self.vector(shape), seeds=tuple(seeds))

    def stand_in(self, draw: Op, shape: Value) -> Value:
        """The numbers that the interpreter takes for a draw of this shape, computed by ops."""
        count = self.product(self.elements(shape))
        places = self.floor_mod(self.range(0, count) + count, _POOL_SIZE)
        return self.reshape(self.gather(self.const(_pool(draw)), places), shape)
