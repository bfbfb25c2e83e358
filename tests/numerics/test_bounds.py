"""The interval analysis, on small graphs of one input."""

import pytest

from moco_nb.rewrite.bounds import bounds
from tests.numerics.support import INF, LARGEST
from tests.passes.support import graph_of, weights


def layer(b, x):
    return b.matmul(x, weights(b, 4, 4))


CASES = {
    "input": (lambda b, x: b.identity(x), -INF, INF),
    "layer": (layer, -LARGEST, LARGEST),
    "scaled layer": (lambda b, x: b.div(layer(b, x), 0.5), -LARGEST, LARGEST),
    "quotient": (lambda b, x: b.div(1, layer(b, x)), -INF, INF),
    "sum of squares": (lambda b, x: b.add(b.reduce_sum(b.square(x), [1]), 0.5), 0.5, INF),
    "floor under a maximum": (lambda b, x: b.maximum(layer(b, x), 0.25), 0.25, LARGEST),
    "difference": (lambda b, x: b.sub(1, b.sigmoid(x)), 0, 1),
    "pole inside": (lambda b, x: b.log1p(b.clip(x, -2, 0)), -INF, 0),
    "underflow": (lambda b, x: b.cast(b.clip(x, 1e-12, 1), "float16"), 0, 1),
    "mask": (lambda b, x: b.where(b.less(x, 0), b.tanh(x), -INF), -INF, 1),
    "mixed signs": (lambda b, x: b.mul(b.clip(x, 1, 2), [1, -3, 1, 1]), -6, 2),
}


@pytest.mark.parametrize("name", CASES)
def test_bounds(name):
    function, *want = CASES[name]
    graph = graph_of(function, [2, 4])
    assert list(bounds(graph.producers.get, graph.outputs[0])) == want
