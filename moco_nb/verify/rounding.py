"""Tells a fault from rounding that the model itself amplifies, as when large sums cancel."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from moco_nb.ir import Array, Value
from moco_nb.ir.emitter import flattened
from moco_nb.verify.jobs import RunFailed
from moco_nb.verify.measures import Criterion, Error
from moco_nb.verify.models import Feed, Model

_MARGIN = 4
_PER_TERM, _LEAST, _MOST = 3e-8, 1e-6, 3e-5
"""The share by which adding in another order may move a float32 sum."""


class Rounding:
    """Runs the source in the interpreter twice, once with every sum moved by its rounding."""

    def __init__(self, reference: Model, feed: Feed, criterion: Criterion) -> None:
        self._reference, self._feed, self._criterion = reference, feed, criterion

    @cached_property
    def _spreads(self) -> list[Error]:
        sums = {
            node.output: node
            for node in flattened(self._reference.graph.nodes)
            if node.op.family in ("convolution", "linear", "normalization")
            or node.op.name in ("ReduceSum", "ReduceMean", "AvgPool")
        }
        random, sizes = np.random.default_rng(0), {}

        def jitter(value: Value, array: Array) -> Array | None:
            sizes[value] = array.size
            if value not in sums or array.dtype != np.float32:
                return None
            terms = sizes.get(sums[value].inputs[0], 0) / max(array.size, 1)
            share = np.clip(_PER_TERM * terms, _LEAST, _MOST)
            return np.asarray(array * random.uniform(1 - share, 1 + share, array.shape), np.float32)

        try:
            runs = [self._reference.interpret(self._feed, observe) for observe in (None, jitter)]
        except RunFailed:
            return []
        return [Error().add(a, b) if a.shape == b.shape else Error() for a, b in zip(*runs)]

    def explains(self, output: int, error: Error) -> bool:
        if self._criterion.min_snr is not None or not self._spreads:
            return False
        spread = self._spreads[output]
        if not np.isfinite(error.noise):
            return False
        return (
            error.absolute <= _MARGIN * spread.absolute and error.noise <= _MARGIN**2 * spread.noise
        )
