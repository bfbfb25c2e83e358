"""What the specifications share."""

import numpy as np
import pandas as pd

import moco_nb as mn

RUNTIMES = {"tflite": "LiteRT", "onnx": "onnxruntime", "circle": "onert"}


def onnx_text(text, **weights):
    """A graph from ONNX's text syntax. Each keyword adds seeded weights of the shape given."""
    from onnx import numpy_helper, parser

    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {text}')
    rng = np.random.default_rng(0)
    for name, shape in weights.items():
        array = rng.uniform(-1, 1, shape).astype("float32")
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return mn.load(model)


def ops(graph):
    return [node.op.name for node in graph.nodes]


def table(graph, *more_columns):
    """Each tensor that is not a constant."""
    rows = graph.table().query("op != 'Const'").reset_index(drop=True)
    return rows[["name", "op", "shape", "dtype", *more_columns]]


def assert_matches(result, source=None, samples=None):
    """Fails too if the file did not run in its real runtime, or the source in the one named."""
    report = result.verify(samples)
    assert report.ok, str(report)
    assert report.runtime == RUNTIMES[result.options.to], str(report)
    assert source in (None, report.reference), str(report)
    return report


def every_target(graph, source="onnxruntime", targets=tuple(RUNTIMES)):
    """Asserts that each target's file matches the source, and tabulates what ran."""
    rows = []
    for target in targets:
        result = mn.convert(graph, to=target)
        report = assert_matches(result, source)
        rows.append((target, report.reference, report.runtime, len(result.graph.nodes)))
    return pd.DataFrame(rows, columns=["target", "source ran in", "file ran in", "operators"])


def fired(result, name):
    """The runs of a pass that changed the graph."""
    return [r for r in result.history.records if r.name == name and r.after is not r.before]


def step(result, name, samples=None):
    """Asserts that the pass did something and that the file matches, and draws what it did."""
    assert fired(result, name), f"{name} changed nothing"
    assert_matches(result, samples=samples)
    first = fired(result, name)[0]
    return mn.diff(first.before, first.after)


def run_tflite(result, **inputs):
    from ai_edge_litert.interpreter import Interpreter

    return Interpreter(model_content=bytes(result)).get_signature_runner()(**inputs)
