import pytest

import moco_nb as mn
from moco_nb.canonical import interpreter
from tests.passes.random_graphs import random_graph
from tests.support import RUN, assert_close, samples_for


@pytest.mark.parametrize("to", ["tflite", "onnx"])
@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_random_graphs_keep_their_meaning(first_seed, to):
    for seed in range(first_seed, first_seed + 50):
        graph = random_graph(seed)
        inputs = samples_for(graph, open_size=6)
        want = interpreter.run(graph, inputs)
        if all(array.size for array in want):
            assert_close(RUN[to](bytes(mn.convert(graph, to)), inputs), want, 2e-4)
