"""What the random TensorFlow and ONNX graphs share: a pool of tensors, and choices among them.

A graph is grown on several feeds at once, and a step is kept only if the framework takes it on all.
The first feed is plain noise, the second has rows of zeros, and the last is all zeros. Where the
inputs have open sizes, each feed has other ones.
"""

import math
import random
from typing import NamedTuple

import numpy as np

from tests.support import sample

FEEDS = 4
TOLERANCE = 2e-4
FLOAT16_TOLERANCE = 5e-3


class Tensor(NamedTuple):
    name: str
    arrays: tuple
    """Its value on each feed."""
    is_exact: bool
    """No rounding went into it, so a step function of it cannot fall either way."""
    tolerance: float = TOLERANCE

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def shapes(self):
        return [array.shape for array in self.arrays]

    @property
    def shape(self):
        """The least size that each axis has on any feed."""
        return tuple(map(min, zip(*self.shapes)))

    @property
    def open_axes(self):
        return [axis for axis, sizes in enumerate(zip(*self.shapes)) if len(set(sizes)) > 1]

    @property
    def rank(self):
        return self.arrays[0].ndim


class Misfit(Exception):
    """The framework rejects this step on these operands."""


def _input(name, shapes, dtype, seed):
    arrays = [sample(shape, dtype, seed=[seed, feed]) for feed, shape in enumerate(shapes)]
    arrays[1][::2] = 0
    arrays[-1][...] = 0
    return Tensor(name, tuple(arrays), True)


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
        share = self.pick([0, 0, 0.3, 0.7])
        open_axes = [axis for axis in range(len(shape)) if self.rng.random() < share]
        self.inputs = self.make_inputs(shape, open_axes, seed)
        self.pool, self.everything = list(self.inputs), list(self.inputs)
        self.leaves, self.steps_taken, self._drawn = [], set(), {}
        # onert lacks kernels for most leaves, so half of the graphs go without.
        self._has_leaves = self.flip()

    def make_inputs(self, shape, open_axes, seed):
        shapes = self._resized(shape, open_axes)
        first = _input("x0", shapes, "float32", 2 * seed)
        if self.flip():
            return [first]
        # Both inputs are declared alike, which does not promise that they are fed alike.
        shapes = self._resized(shape, open_axes) if self.flip() else shapes
        dtype = self.pick(["float32", "float32", "int32", "int64"])
        return [first, _input("x1", shapes, dtype, 2 * seed + 1)]

    def _resized(self, shape, open_axes):
        """A shape for each feed."""
        columns = [
            [size, *self.rng.sample(range(1, 12 - len(shape)), FEEDS - 1)]
            if axis in open_axes
            else [size] * FEEDS
            for axis, size in enumerate(shape)
        ]
        return list(zip(*columns))

    def flip(self):
        return self.rng.random() < 0.5

    def data(self, shape, dtype="float32", low=-2, high=2):
        """Often the very array that was drawn before, which the graph then shares."""
        key = tuple(shape), np.dtype(dtype).name, low, high
        if key not in self._drawn or self.flip():
            self._drawn[key] = sample(*key, self.rng.randrange(10**6))
        return self._drawn[key]

    def weights(self, shape):
        return self.data(shape, low=-0.7, high=0.7)

    def axis(self, x):
        return self.between(-x.rank, x.rank - 1)

    def axes(self, x):
        return [
            a - x.rank * self.flip()
            for a in self.rng.sample(range(x.rank), self.between(1, x.rank))
        ]

    def broadcasting(self, x, low=-2):
        fixed = [1 if axis in x.open_axes else n for axis, n in enumerate(x.shape)]
        shape = [n if self.flip() else 1 for n in fixed[self.between(0, x.rank) :]]
        if self.rng.random() < 0.1:
            shape = [2, *[3 if n == 1 else 1 for n in x.shape]]
        return self.data(shape, x.dtype, low)

    def partner(self, x, fits=None):
        def broadcasts(y):
            pairs = (zip(a[::-1], b[::-1]) for a, b in zip(x.shapes, y.shapes))
            return all(m == n or 1 in (m, n) for sizes in pairs for m, n in sizes)

        return self.pick(
            [y for y in self.pool if y.dtype == x.dtype and (fits or broadcasts)(y)] or [x]
        )

    def other_input(self, x):
        """An input of the rank of `x` whose sizes differ on some feed, if there is one."""
        alike = [y for y in self.inputs if y.rank == x.rank]
        self.need(alike)
        return self.pick([y for y in alike if y.shapes != x.shapes] or alike)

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
            Tensor(name, arrays, is_exact and (bool(exact) or arrays[0].dtype.kind != "f"))
            for name, arrays in self.add_node(op, operands, outputs, attrs)
        ]
        self.need(all(len(set(map(len, y.shapes))) == 1 for y in made))
        self.everything += made
        return made[0] if outputs == 1 else made

    def leaf(self, x, tolerance=TOLERANCE):
        """Makes `x` an output that no later step reads, which could hide or amplify its error."""
        self.need(self._has_leaves)
        self.need(all(array.size and np.isfinite(array).all() for array in x.arrays))
        self.leaves.append(x._replace(tolerance=tolerance))
        return []

    def grow(self):
        for _ in range(self.between(3, 22)):
            x = self.pool[-1] if self.rng.random() < 0.7 else self.pick(self.pool)
            kind = {"f": "on_float", "i": "on_int", "b": "on_bool"}[x.dtype.kind]
            steps = [name for name in dir(self) if name.startswith((kind, "on_any"))]
            for step in self.rng.choices(steps, k=4):
                try:
                    made = getattr(self, step)(x)
                except Misfit:
                    continue
                self.pool += filter(_is_tame, [made] if isinstance(made, Tensor) else made)
                self.steps_taken.add(step)
                break
        chosen = [self.pool[-1], *self.rng.choices(self.pool, k=self.between(0, 2)), *self.leaves]
        self.outputs = list({tensor.name: tensor for tensor in chosen}.values())
        return self


def _is_tame(x):
    return 0 < x.rank < 7 and all(
        0 < array.size < 4000 and bool((np.abs(array) < 60).all()) for array in x.arrays
    )
