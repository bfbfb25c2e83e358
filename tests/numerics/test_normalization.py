"""Normalisations that onnxruntime cannot run yet, against their definitions."""

import onnx.parser
import pytest

import moco_nb as mn
from tests.support import RUN, assert_close, sample


@pytest.mark.parametrize("to", ["tflite", "onnx"])
def test_mean_variance_normalization_adds_its_epsilon_to_the_deviation(to):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 29]>
        g (float[3, 5] x) => (y) { y = MeanVarianceNormalization<axes = [1], epsilon = 0.5>(x) }
    """)
    x = sample([3, 5])
    want = (x - x.mean(1, keepdims=True)) / (x.std(1, keepdims=True) + 0.5)
    assert_close(RUN[to](bytes(mn.convert(model, to)), [x]), [want])
