"""Converts one generated graph to every target, and compares in the real runtimes."""

from functools import partial
from importlib import import_module

import numpy as np

import moco_nb as mn
from moco_nb.canonical import interpreter
from tests.generated.grower import FEEDS
from tests.support import onnx_runner, run_circle, tflite_runner

GROWERS = {"onnx": "OnnxGrower", "tensorflow": "TensorFlowGrower"}
TARGETS = "tflite", "onnx", "circle"
INTERPRETED = "circle, interpreted"


def grow(framework, seed):
    module = import_module(f"tests.generated.{framework}_graphs")
    return getattr(module, GROWERS[framework])(seed).grow()


class Runner:
    """Calls one converted model again and again, in its real runtime.

    Our interpreter stands in for onert only where the result has said that onert cannot run it.
    """

    def __init__(self, to, result):
        self.runtime, model = to, bytes(result)
        if to != "circle":
            self._run = {"tflite": tflite_runner, "onnx": onnx_runner}[to](model)
        elif any("onert has no CPU kernel" in note for note in result.notes):
            self.runtime, self._run = INTERPRETED, partial(interpreter.run, mn.load(model))
        else:
            self._run = partial(run_circle, model)

    def __call__(self, inputs):
        return self._run(inputs)


def assert_matches(actual, want, tolerance, where):
    assert (actual.shape, actual.dtype) == (want.shape, want.dtype), where
    limit = tolerance * max(1, np.abs(want).max()) if want.dtype.kind == "f" else 0
    assert np.abs(actual.astype(float) - want).max() <= limit, where


def check_graph(framework, seed, targets=TARGETS):
    """Raises on a wrong type or value, or on a refusal. Gives what ran."""
    made = grow(framework, seed)
    ends = {"inputs": [x.name for x in made.inputs], "outputs": [y.name for y in made.outputs]}
    graph = mn.load(made.model(), **ends)
    _check_types(made, graph)
    ran = []
    for to in targets:
        run = Runner(to, mn.convert(graph, to))
        for feed in range(FEEDS):
            got = run([x.arrays[feed] for x in made.inputs])
            for actual, y in zip(got, made.outputs, strict=True):
                where = f"{y.name} in {run.runtime} on feed {feed}"
                assert_matches(actual, y.arrays[feed], y.tolerance, where)
        ran.append(run.runtime)
    return ran


def _check_types(made, graph):
    """Each inferred size is the real one, and sizes inferred to be equal are so on every feed."""
    is_fixed = not any(x.open_axes for x in made.inputs)
    has_loop = "on_float_growing_loop" in made.steps_taken
    real_sizes = {}
    for tensor in made.everything:
        if value := graph.values.get(tensor.name):
            assert value.dtype == tensor.dtype, tensor.name
            assert value.is_static or not is_fixed or has_loop, tensor.name
            for dim, sizes in zip(value.shape, zip(*tensor.shapes), strict=True):
                expected = (dim,) * FEEDS if isinstance(dim, int) else real_sizes.get(dim, sizes)
                assert real_sizes.setdefault(dim, sizes) == sizes == expected, tensor.name
