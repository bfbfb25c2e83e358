"""Seeded random Canonical graphs, dense in the patterns that the passes rewrite."""

import math
import random

import moco_nb as mn
from tests.support import sample


class Grower:
    def __init__(self, seed):
        self.rng, self.b = random.Random(seed), mn.Builder()
        size = self.rng.choice([None, None, 2, 4])
        shape = [
            size or self.rng.choice([1, 2, 3, 4, 6])
            for _ in range(self.rng.choice([2, 3, 4, 4, 4]))
        ]
        if self.rng.random() < 0.3:
            shape[0] = "batch"
        self.values = [self.b.input("x", "float32", shape)]

    def constant(self, shape, low=-1.5):
        return self.b.const(sample(shape, low=low, high=1.5, seed=self.rng.randrange(10**6)))

    def broadcasting(self, x, low=-1.5):
        sizes = x.shape[self.rng.randint(0, x.rank) :]
        shape = [n if isinstance(n, int) and self.rng.random() < 0.5 else 1 for n in sizes]
        return self.constant(shape, low)

    def axis(self, x):
        return self.rng.randrange(x.rank)

    def arithmetic(self, x):
        name = self.rng.choice(["add", "sub", "mul", "mul", "div", "maximum", "minimum", "prelu"])
        if name == "div":
            return self.b.div(x, self.broadcasting(x, 0.5))
        operands = [x, self.broadcasting(x)]
        return getattr(self.b, name)(
            *operands[:: 1 if name == "prelu" else self.rng.choice([1, -1])]
        )

    def join(self, x):
        other = self.rng.choice([v for v in self.values if v.shape == x.shape[-v.rank :]] or [x])
        return getattr(self.b, self.rng.choice(["add", "sub", "mul", "maximum"]))(x, other)

    def unary(self, x):
        return getattr(self.b, self.rng.choice(["relu", "relu", "tanh", "neg", "abs", "identity"]))(
            x
        )

    def transpose(self, x):
        return self.b.transpose(x, self.rng.sample(range(x.rank), x.rank))

    def reshape(self, x):
        sizes, axis = [n if isinstance(n, int) else -1 for n in x.shape], self.axis(x)
        if self.rng.random() < 0.5 and x.rank > 1:
            end = self.rng.randint(axis + 1, x.rank)
            sizes[axis:end] = [max(math.prod(sizes[axis:end]), -1)]
        elif x.rank < 5:
            factor = self.rng.choice([n for n in (1, 2, 3) if sizes[axis] % n == 0])
            sizes[axis : axis + 1] = self.rng.sample([factor, sizes[axis] // factor], 2)
        return self.b.reshape(x, sizes)

    def geometry(self, x):
        count = x.rank - 2
        padding = [(self.rng.randint(0, 1), self.rng.randint(0, 1)) for _ in range(count)]
        return [self.rng.randint(1, 3) for _ in range(count)], {
            "strides": [self.rng.choice([1, 1, 2]) for _ in range(count)],
            "padding": self.rng.choice(["valid", padding]),
            "channels_last": self.rng.random() < 0.5,
        }

    def conv(self, x):
        kernel, attrs = self.geometry(x)
        channels = x.static_dim(-1 if attrs["channels_last"] else 1)
        groups = self.rng.choice([1, 1, channels])
        shape = (
            [*kernel, channels // groups]
            if attrs["channels_last"]
            else [channels // groups, *kernel]
        )
        weights = self.constant([groups * self.rng.randint(1, 3), *shape])
        return self.b.conv(x, weights, groups=groups, transposed=self.rng.random() < 0.2, **attrs)

    def pool(self, x):
        kernel, attrs = self.geometry(x)
        pool = self.rng.choice([self.b.max_pool, self.b.avg_pool])
        return pool(x, kernel, **attrs | {"padding": self.rng.choice(["same", "valid"])})

    def dense(self, x):
        return self.b.matmul(x, self.constant([x.static_dim(-1), self.rng.randint(1, 4)]))

    def pad(self, x):
        pads = [self.rng.choice([(0, 0), (0, 0), (1, 0), (1, 2)]) for _ in x.shape]
        return self.b.pad(x, pads, self.rng.choice([None, None, 0.5]))

    def slice(self, x):
        bounds = self.rng.choice([(1, 99, 1), (0, -1, 1), (0, 99, 2), (-1, -99, -1), (0, 2, 1)])
        return self.b.slice_axis(x, self.axis(x), *bounds)

    def concat(self, x):
        return self.b.concat(
            [x, self.rng.choice([v for v in self.values if v.shape == x.shape])], self.axis(x)
        )

    def split(self, x):
        axis = self.axis(x)
        first, second = self.b.split(x, axis, [1, x.static_dim(axis) - 1])
        self.values.append(first)
        return second

    def reduce(self, x):
        reduce = self.rng.choice([self.b.reduce_mean, self.b.reduce_max, self.b.reduce_sum])
        return reduce(x, {self.axis(x), self.axis(x)}, self.rng.random() < 0.6)

    def softmax(self, x):
        return self.b.softmax(self.b.tanh(x), self.axis(x))

    def gather(self, x):
        axis = self.axis(x)
        return self.b.gather(x, self.rng.choice([0, [x.static_dim(axis) - 1, 0]]), axis)

    def grow(self):
        steps = [self.arithmetic, self.conv, self.transpose, self.reshape] * 3
        steps += [self.unary, self.join, self.dense] * 2
        steps += [self.pool, self.pad, self.slice, self.concat, self.split, self.reduce]
        steps += [self.softmax, self.gather]
        x = self.values[-1] if self.rng.random() < 0.8 else self.rng.choice(self.values)
        try:
            y = self.rng.choice(steps)(x)
        except (mn.MocoError, ValueError, IndexError):  # this step does not fit this shape
            return
        sizes = [n for n in y.shape if isinstance(n, int)]
        if (
            y.rank
            and 0 < math.prod(sizes) < 3000
            and all(n.__class__ is int or str(n) != "?" for n in y.shape)
        ):
            self.values.append(y)


def random_graph(seed):
    grower = Grower(seed)
    for _ in range(grower.rng.randint(4, 24)):
        grower.grow()
    outputs = [grower.values[-1], *grower.rng.choices(grower.values, k=grower.rng.randint(0, 2))]
    return grower.b.graph({f"y{i}": value for i, value in enumerate(outputs)}).pruned()
