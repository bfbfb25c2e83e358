import numpy as np

import moco_nb as mn
from moco_nb.canonical import interpreter
from moco_nb.options import Options
from moco_nb.passes import optimise
from moco_nb.rewrite import History
from moco_nb.targets import profile_for
from moco_nb.targets.tuning import tuning_passes
from tests.support import assert_close, sample, samples_for


def weights(b, *shape, low=-1, high=1):
    return b.const(sample(shape, low=low, high=high, seed=len(b.nodes) + sum(shape)))


def optimised(graph, channels_last=True, io_layout=None, kept_whole=()):
    """The graph after every Canonical pass, checked to compute the same."""
    history = History(mn.infer(graph))
    options = Options("tflite" if channels_last else "onnx", io_layout=io_layout)
    tuning = tuning_passes(profile_for(options), options)
    optimise([history], options, channels_last, tuning, kept_whole)
    if io_layout is None:
        inputs = samples_for(graph)
        want = interpreter.run(graph, inputs)
        assert all(np.size(array) < 2 or np.ptp(array.astype(float)) for array in want)
        assert_close(interpreter.run(history.graph, inputs), want)
    return history.graph


def graph_of(function, *shapes):
    b = mn.Builder()
    inputs = [b.input(f"x{i}", "float32", shape) for i, shape in enumerate(shapes)]
    return b.graph(function(b, *inputs))


def reasons(result):
    """The texts of the rules that declined."""
    return [each.text for _, each in result.history.decisions() if each.is_declined]
