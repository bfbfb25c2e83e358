"""What the random TensorFlow and ONNX graphs share: a pool of tensors, and choices among them."""

import math
import random
from typing import NamedTuple

import numpy as np

from tests.support import sample


class Tensor(NamedTuple):
    name: str
    array: np.ndarray
    is_exact: bool
    """No rounding went into it, so a step function of it cannot fall either way."""

    @property
    def shape(self):
        return self.array.shape

    @property
    def rank(self):
        return self.array.ndim


class Misfit(Exception):
    """The framework rejects this step on these operands."""


class Grower:
    """A subclass has `add_node`, and steps named `on_float_*`, `on_int_*`, `on_any_*` and so on."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.pick, self.between = self.rng.choice, self.rng.randint
        side = self.pick([None, None, None, 4])
        shape = [
            side or self.pick([1, 2, 3, 4, 5, 6])
            for _ in range(self.pick([1, 2, 3, 3, 4, 4, 4, 4, 5]))
        ]
        dtypes = ["float32", self.pick(["float32", "int32", "int64"])][: self.between(1, 2)]
        self.inputs = [
            Tensor(f"x{i}", sample(shape, dtype, seed=seed + i), True)
            for i, dtype in enumerate(dtypes)
        ]
        self.open_axes = [axis for axis in range(len(shape)) if self.rng.random() < 0.12]
        self.pool, self.everything = list(self.inputs), list(self.inputs)

    def flip(self):
        return self.rng.random() < 0.5

    def data(self, shape, dtype="float32", low=-2, high=2):
        return sample(shape, np.dtype(dtype).name, low, high, self.rng.randrange(10**6))

    def axis(self, x):
        return self.between(-x.rank, x.rank - 1)

    def axes(self, x):
        return [
            a - x.rank * self.flip()
            for a in self.rng.sample(range(x.rank), self.between(1, x.rank))
        ]

    def broadcasting(self, x, low=-2):
        shape = [n if self.flip() else 1 for n in x.shape[self.between(0, x.rank) :]]
        if self.rng.random() < 0.1:
            shape = [2, *[3 if n == 1 else 1 for n in x.shape]]
        return self.data(shape, x.array.dtype, low)

    def partner(self, x, fits=None):
        def broadcasts(y):
            return all(a == b or 1 in (a, b) for a, b in zip(x.shape[::-1], y.shape[::-1]))

        return self.pick(
            [y for y in self.pool if y.array.dtype == x.array.dtype and (fits or broadcasts)(y)]
            or [x]
        )

    def operands(self, x):
        return [x, self.partner(x) if self.flip() else self.broadcasting(x)][:: self.pick([1, -1])]

    def new_shape(self, x):
        sizes, axis = list(x.shape), self.between(0, x.rank - 1)
        if self.flip():
            end = self.between(axis + 1, x.rank)
            sizes[axis:end] = [math.prod(sizes[axis:end])]
        else:
            factor = self.pick([n for n in (1, 2, 3) if sizes[axis] % n == 0])
            sizes[axis : axis + 1] = self.rng.sample([factor, sizes[axis] // factor], 2)
        if self.flip():
            sizes[self.between(0, len(sizes) - 1)] = -1
        return sizes

    def need(self, condition):
        if not condition:
            raise Misfit

    def op(self, op, *operands, exact=None, outputs=1, **attrs):
        """`exact` is True for an op that never rounds, and "needed" for a step function."""
        is_exact = all(x.is_exact for x in operands if isinstance(x, Tensor))
        self.need(is_exact or exact != "needed")
        made = [
            Tensor(name, array, is_exact and (bool(exact) or array.dtype.kind != "f"))
            for name, array in self.add_node(op, operands, outputs, attrs)
        ]
        self.everything += made
        return made[0] if outputs == 1 else made

    def grow(self):
        for _ in range(self.between(3, 22)):
            x = self.pool[-1] if self.rng.random() < 0.7 else self.pick(self.pool)
            kind = {"f": "on_float", "i": "on_int", "b": "on_bool"}[x.array.dtype.kind]
            steps = [name for name in dir(self) if name.startswith((kind, "on_any"))]
            for step in self.rng.choices(steps, k=3):
                try:
                    made = getattr(self, step)(x)
                except Misfit:
                    continue
                self.pool += filter(_is_tame, [made] if isinstance(made, Tensor) else made)
                break
        chosen = [self.pool[-1], *self.rng.choices(self.pool, k=self.between(0, 2))]
        self.outputs = list({tensor.name: tensor for tensor in chosen}.values())
        return self


def _is_tame(x):
    return 0 < x.rank < 7 and 0 < x.array.size < 4000 and bool((np.abs(x.array) < 60).all())
