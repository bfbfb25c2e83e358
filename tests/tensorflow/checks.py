"""Compares conversions with TensorFlow itself."""

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import moco_nb as mn
from tests.support import RUN, assert_close

v1 = tf.compat.v1


def assert_runs_like(source, trials, **keywords):
    """On both targets, each trial's inputs give its outputs. Returns the imported graph."""
    graph = mn.load(source, **keywords)
    for to in ("tflite", "onnx"):
        model = bytes(mn.convert(graph, to=to))
        for inputs, expected in trials:
            assert_close(RUN[to](model, [np.asarray(x) for x in inputs]), expected)
    return graph


def assert_function_converts(function, specs, *input_sets):
    concrete = tf.function(function).get_concrete_function(*specs)
    trials = [(xs, tf.nest.flatten(concrete(*map(tf.constant, xs)))) for xs in input_sets]
    return assert_runs_like(concrete, trials)


def assert_frozen_converts(function, specs, *input_sets):
    """Freezing a function lowers its If, Case and While to dataflow, and inlines its calls."""
    concrete = tf.function(function).get_concrete_function(*specs)
    trials = [(xs, tf.nest.flatten(concrete(*map(tf.constant, xs)))) for xs in input_sets]
    frozen = convert_variables_to_constants_v2(concrete)
    names = {"inputs": [x.name for x in frozen.inputs], "outputs": [y.name for y in frozen.outputs]}
    return assert_runs_like(frozen.graph.as_graph_def(), trials, **names)


def v1_graph(function, specs):
    """The graph with TF1's dataflow control, its placeholders and its outputs."""
    with tf.Graph().as_default() as graph:
        v1.disable_control_flow_v2()
        try:
            xs = [v1.placeholder(s.dtype, s.shape, f"x{i}") for i, s in enumerate(specs)]
            ys = [tf.identity(y, f"y{i}") for i, y in enumerate(tf.nest.flatten(function(*xs)))]
        finally:
            v1.enable_control_flow_v2()
    return graph, xs, ys


def assert_v1_converts(function, specs, *input_sets):
    graph, xs, ys = v1_graph(function, specs)
    with v1.Session(graph=graph) as session:
        trials = [(inputs, session.run(ys, dict(zip(xs, inputs)))) for inputs in input_sets]
    names = {"inputs": [x.name for x in xs], "outputs": [y.name for y in ys]}
    return assert_runs_like(graph.as_graph_def(), trials, **names)


def simplified_ops(graph):
    return [node.op.name for node in mn.convert(graph, to="onnx").stages["simplified"].walk()]
