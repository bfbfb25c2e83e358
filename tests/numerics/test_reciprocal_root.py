"""1 / sqrt(x) at zero, where XNNPACK's kernel gives NaN."""

import numpy as np
import pytest

import moco_nb as mn
from tests.numerics.support import INF, assert_like_onnxruntime, floats, onnx_model, results
from tests.passes.support import graph_of
from tests.support import op_names


@pytest.mark.parametrize(
    "inverse",
    [
        "root = Sqrt(total) inverse = Reciprocal(root)",
        "root = Sqrt(total) inverse = Div(one, root)",
        "inverse = Pow(total, exponent)",
        "shifted = Add(total, zero) root = Sqrt(shifted) inverse = Reciprocal(root)",
    ],
)
def test_clipping_by_norm_keeps_a_row_of_zeros(inverse):
    inputs = {"x": floats([5, -12], [0, 0], [0.1, 0.2])}
    body = f"total = ReduceSumSquare(x, axes) {inverse} gain = Min(inverse, one) y = Mul(x, gain)"
    model = onnx_model(body, inputs, axes=[1], one=1.0, zero=0.0, exponent=-0.5)
    assert_like_onnxruntime(model, inputs)


def test_a_sources_own_reciprocal_root():
    graph = graph_of(lambda b, x: b.rsqrt(x), [5])
    for runtime, got in results(graph, [floats(0, INF, 4, 1e-36, -1)]):
        np.testing.assert_allclose(got, [INF, 0, 0.5, 1e18, np.nan], 1e-6, err_msg=runtime)


POSITIVE = {
    "layer norm": lambda b, x: b.layer_norm(x, None, None, [1], 1e-12),
    "RMS norm": lambda b, x: b.rsqrt(b.add(b.reduce_mean(b.square(x), [1]), 1e-6)),
    "L2 norm": lambda b, x: b.rsqrt(b.maximum(b.reduce_sum(b.mul(x, x), [1]), 1e-12)),
    "clipped": lambda b, x: b.div(1, b.sqrt(b.reshape(b.clip(x, 1e-3, 7), [-1]))),
}


@pytest.mark.parametrize("name", POSITIVE)
def test_a_positive_operand_keeps_the_single_kernel(name):
    names = op_names(mn.convert(graph_of(POSITIVE[name], [2, 4])).graph)
    assert "RSQRT" in names
    assert "SQRT" not in names
