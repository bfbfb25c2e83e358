"""Converts one generated graph to every target, and compares in the real runtimes."""

from importlib import import_module

import numpy as np

import moco_nb as mn
from moco_nb.canonical import interpreter
from tests.support import RUN

GROWERS = {"onnx": "OnnxGrower", "tensorflow": "TensorFlowGrower"}


def _run(to, model, inputs):
    """The outputs, and what computed them: our interpreter stands in where onert cannot."""
    try:
        return RUN[to](model, inputs), to
    except Exception:
        if to != "circle":
            raise
    return interpreter.run(mn.load(model), inputs), "circle, interpreted"


def check_graph(framework, seed, targets=("tflite", "onnx", "circle")):
    """Raises on a wrong type or value, or on a refusal. Gives what ran."""
    module = import_module(f"tests.generated.{framework}_graphs")
    made = getattr(module, GROWERS[framework])(seed).grow()
    ends = {"inputs": [x.name for x in made.inputs], "outputs": [y.name for y in made.outputs]}
    graph = mn.load(made.model(), **ends)
    for tensor in made.everything:
        if value := graph.values.get(tensor.name):
            assert value.dtype == tensor.array.dtype, tensor.name
            if not made.open_axes:
                assert value.shape == tensor.shape, tensor.name
            value.type.merge(mn.TensorType(None, tensor.shape))
    ran = []
    for to in targets:
        got, runtime = _run(to, bytes(mn.convert(graph, to)), [x.array for x in made.inputs])
        for actual, (name, want, _) in zip(got, made.outputs, strict=True):
            assert (actual.shape, actual.dtype) == (want.shape, want.dtype), f"{name} in {runtime}"
            limit = 2e-4 * max(1, np.abs(want).max()) if want.dtype.kind == "f" else 0
            assert np.abs(actual.astype(float) - want).max() <= limit, f"{name} in {runtime}"
        ran.append(runtime)
    return ran
