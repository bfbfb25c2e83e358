"""Random graphs that share tensors between views, in-place operators, branches and loops."""

import random

import pytest

import moco_nb as mn
from tests.tflite.support import assert_runs


def step(rng, b, values, depth):
    x = rng.choice(values[-4:])
    y = rng.choice([value for value in values if value.shape == x.shape])
    axis = rng.randrange(x.rank)

    def inner(b, *state, seed=rng.random()):  # noqa: B008  (a body is traced more than once)
        local, known = random.Random(seed), [*values[-2:], *state]
        for _ in range(3):
            known.append(step(local, b, known, depth + 1))
        return [[value for value in known if value.shape == s.shape][-1] for s in state]

    def branch():
        flag = b.greater(b.reduce_max(values[0]), rng.choice([-9, 9]))
        return b.sub(*b.cond(flag, lambda b: inner(b, x, y), lambda b: inner(b, y, x)))

    def loop():
        def body(b, i, *state):
            return [b.add(i, 1), *inner(b, *state)]

        return b.sub(*b.while_loop(lambda b, i, *_: b.less(i, 2), body, [b.const(0), x, y])[1:])

    choices = [
        lambda: b.add(x, y),
        lambda: b.mul(x, -2),
        lambda: b.cumsum(x, axis),
        lambda: b.reshape(x, [-1]),
        lambda: b.reshape(x, [1, -1]),
        lambda: b.concat([x, y], axis),
        lambda: b.transpose(x, rng.sample(range(x.rank), x.rank)),
        lambda: b.fill(b.shape(x), b.cast(b.dim(x, axis), x.dtype)),
        lambda: b.update_slice(x, b.fill([1] * x.rank, 5, x.dtype), [0] * x.rank),
    ]
    return rng.choice(choices + [branch, loop] * (depth < 2))()


@pytest.mark.parametrize("seed", range(150))
def test_litert_agrees(seed):
    rng, b = random.Random(seed), mn.Builder()
    values = [b.input("x", rng.choice(["float32", "int32"]), rng.choice([(2, 3), ("n", "t", 2)]))]
    for _ in range(12):
        values.append(step(rng, b, values, 0))
    everything = b.concat([b.reshape(value, [-1]) for value in rng.sample(values, 5)], 0)
    assert_runs(b.graph({"last": values[-1], "some": rng.choice(values), "more": everything}))
