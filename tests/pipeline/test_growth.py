"""The work of a conversion, counted in function calls, grows in step with the graph."""

import cProfile

import pytest

import moco_nb as mn
from benchmarks import scaling


def calls(model, to):
    with cProfile.Profile() as profile:
        bytes(mn.convert(model, to))
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("make", scaling.GRAPHS, ids=lambda make: make.__name__)
def test_six_times_the_nodes_take_six_times_the_work(make):
    small, large = make(96), make(6 * 96)
    for to in ("tflite", "onnx"):
        mn.convert(small, to)  # The first conversion imports modules.
        assert calls(large, to) < 6.6 * calls(small, to)
