import random
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format

import moco_nb as mn
from tests.support import sample
from tests.tensorflow.checks import assert_runs_like, v1


def node(name, op, *inputs, **attrs):
    parts = [f'input: "{text}"' for text in inputs]
    parts += [f'attr {{ key: "{key}" value {{ {value} }} }}' for key, value in attrs.items()]
    return f'node {{ name: "{name}" op: "{op}" {" ".join(parts)} }}\n'


def dims(*sizes):
    return " ".join(f"dim {{ size: {size} }}" for size in sizes)


def const(dtype, shape, elements=""):
    value = f"tensor {{ dtype: {dtype} tensor_shape {{ {dims(*shape)} }} {elements} }}"
    return node("c", "Const", dtype=f"type: {dtype}", value=value)


def graph_def(text):
    return text_format.Parse(text, v1.GraphDef())


X = node("x", "Placeholder", dtype="type: DT_FLOAT", shape=f"shape {{ {dims(-1, 4)} }}")
MODEL = X + node("größe", "Tanh", "x") + node("y", "Relu", "größe:0", "^x")


@pytest.mark.parametrize(
    "source",
    [
        MODEL.encode(),
        b"\xef\xbb\xbf# a comment\r\n\r\n" + MODEL.replace("\n", "\r\n").encode(),
        "".join(MODEL.splitlines(True)[::-1]).encode(),
        graph_def(MODEL),
        graph_def(MODEL + "library {}").SerializeToString(),
    ],
)
def test_every_form_gives_the_same_graph(source):
    x = sample([2, 4])
    graph = assert_runs_like(source, [([x], [np.maximum(np.tanh(x), 0)])])
    assert [(n.name, n.op.name) for n in graph.nodes] == [("größe", "Tanh"), ("y", "Relu")]


@pytest.mark.parametrize(
    "text",
    [
        const("DT_FLOAT", [2, 2], "float_val: 1.5"),
        const("DT_FLOAT", [2, 3], "float_val: [1, 2, -3]"),
        const("DT_FLOAT", [0, 3]),
        const("DT_DOUBLE", [], "double_val: 1e-300"),
        const("DT_HALF", [2], "half_val: [15360, 49152]"),
        const("DT_BFLOAT16", [2], "half_val: 16320"),
        const("DT_INT8", [3], "int_val: [-128, 127]"),
        const("DT_UINT16", [2], "int_val: 65535"),
        const("DT_INT32", [2]),
        const("DT_INT32", [2], r'tensor_content: "\001\0\0\0\377\377\377\377"'),
        const("DT_INT64", [1], "int64_val: -9007199254740993"),
        const("DT_UINT64", [1], "uint64_val: 18446744073709551615"),
        const("DT_BOOL", [3], "bool_val: [false, true]"),
        const("DT_COMPLEX64", [2], "scomplex_val: [1, -2]"),
        const("DT_STRING", [2], 'string_val: ["a", "bc"]'),
        const("DT_STRING", [2], r'tensor_content: "\001\002abc"'),
    ],
)
def test_constants_are_what_tensorflow_runs(text):
    (want,) = tf.compat.v1.wrap_function(
        lambda: tf.import_graph_def(graph_def(text), return_elements=["c:0"]), []
    )()
    np.testing.assert_array_equal(mn.load(text.encode()).outputs[0].array, want, strict=True)


def test_weights_are_views_of_the_source_and_splats_take_no_memory():
    with tf.Graph().as_default() as graph:
        tf.constant(sample([64, 64]), name="weights")
    loaded = mn.load(graph.as_graph_def().SerializeToString())
    file = np.frombuffer(loaded.provenance.source.data, np.uint8)
    assert np.shares_memory(loaded.outputs[0].array, file)
    tracemalloc.start()
    for elements in ("float_val: 1", "float_val: [1, 2]"):
        assert mn.load(const("DT_FLOAT", [2**28], elements).encode()).outputs[0].shape == (2**28,)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22


def functions(count, calls):
    """f0 calls f1 `calls` times, and so on; the last calls f0 if `calls` is 0."""
    texts = []
    for i in range(count):
        callee = f"f{i + 1}" if i + 1 < count else "Tanh" if calls else "f0"
        inputs = ["a", *(f"n{j}:y:0" for j in range(max(calls, 1)))]
        body = "".join(node(f"n{j}", callee, text) for j, text in enumerate(inputs[:-1]))
        texts.append(
            f'function {{ signature {{ name: "f{i}" input_arg {{ name: "a" type: DT_FLOAT }} '
            f'output_arg {{ name: "y" type: DT_FLOAT }} }} {body.replace("node {", "node_def {")} '
            f'ret {{ key: "y" value: "{inputs[-1]}" }} }}'
        )
    return X + node("y", "f0", "x") + f"library {{ {' '.join(texts)} }}"


def test_functions_are_inlined_under_distinct_names():
    x = sample([2, 4])
    graph = assert_runs_like(
        functions(2, 2).encode(), [([x], [np.tanh(np.tanh(np.tanh(np.tanh(x))))])]
    )
    assert len({n.name for n in graph.nodes}) == len(graph.nodes)


POOL = {"ksize": "list { i: [1, 1, 1, 1] }", "strides": "list { i: [1, 1, 1, 1] }"}
BAD = {
    "'b' -> 'a' -> 'b'|'a' -> 'b' -> 'a'": node("a", "Tanh", "b") + node("b", "Relu", "a"),
    "'y' has the input 'xx'.*Did you mean 'x'": X + node("y", "Relu", "xx"),
    "'y' has the input 'gone'": X + node("y", "Relu", "x", "^gone"),
    "'x' has no such output": X + node("y", "Relu", "x:1"),
    "Two nodes are named 'x'": X + X,
    r"'y' \(Add\).*takes 2 inputs": X + node("y", "Add", "x"),
    "lacks the attribute padding": X + node("y", "AvgPool", "x", **POOL),
    "padding is 'FULL', not one of": X + node("y", "AvgPool", "x", **POOL, padding='s: "FULL"'),
    "alpha.*kind float": X + node("y", "LeakyRelu", "x", alpha='s: "much"'),
    "num is 2000000000": X + node("y", "Unpack", "x", num="i: 2000000000"),
    "3 bytes are not": const("DT_FLOAT", [1], 'tensor_content: "abc"'),
    "repeats one element": const("DT_FLOAT", [2**20, 2**20], "float_val: 1"),
    "text does not parse": X + "node { nmae: 'y' }",
    "calls itself": functions(2, 0),
    "nested over 32": functions(40, 1),
    "functions inlined": functions(30, 2),
    "Frobnicate at node 'y'": X + node("y", "Frobnicate", "x"),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_graph_is_refused_with_the_cause(message):
    with pytest.raises(mn.MocoError, match=message):
        mn.convert(BAD[message].encode())


def test_only_the_selected_part_needs_to_be_valid():
    text = (node("bad", "Neg", "gone", T="type: DT_FLOAT") + node("y", "Relu", "bad")).encode()
    graph = mn.load(text, inputs={"bad:0": mn.TensorType("float32", [2])})
    assert (graph.input_names, graph.output_names) == (("bad",), ("y",))
    with pytest.raises(mn.MocoError, match="Did you mean 'bad'"):
        mn.load(text, outputs=["bda:0"])


def test_a_cut_without_a_shape_has_the_shape_inferred_there():
    graph = mn.load(MODEL.encode(), inputs=["größe"])
    assert str(graph.outputs[0].type) == "float32[batch, 4]"


def test_an_unknown_op_has_the_outputs_that_are_read_or_hinted():
    text = (
        X
        + node("odd", "Frobnicate", "x", level="i: 3", _hidden="i: 1")
        + node("y", "Relu", "odd:1")
    )
    hints = {"odd:1": mn.TensorType("float32", [5]), "odd:2": mn.TensorType("int64", [])}
    odd, relu = mn.load(text.encode(), hints=hints).nodes
    assert odd.attrs == {"level": 3}
    assert [str(v.type) for v in (*odd.outputs[1:], relu.output)] == [
        "float32[5]",
        "int64[]",
        "float32[5]",
    ]


def test_default_outputs_and_inputs_leave_training_out():
    with tf.Graph().as_default() as graph:
        x, _ = v1.placeholder(tf.float32, [2], "x"), v1.placeholder(tf.int32, [], "unused")
        rate = v1.placeholder_with_default(2.0, [], "rate")
        weights = v1.get_variable("weights", [2])
        v1.summary.histogram("seen", tf.multiply(x * weights, rate, "y"))
        v1.assign(weights, v1.placeholder(tf.float32, [2], "new_weights"))
        tf.nn.top_k(x, name="best")
        v1.global_variables_initializer(), v1.train.Saver(), v1.summary.merge_all()
    loaded = mn.load(graph)
    assert (loaded.input_names, loaded.output_names) == (("x", "unused"), ("y", "best", "best:1"))
    x, keywords = np.float32([1, -3]), {"outputs": ["y"], "constants": {"weights": [2, 5]}}
    assert_runs_like(graph, [([x], [x * [4, 10]])], **keywords)
    assert_runs_like(graph, [([np.float32(1), x], [x * [2, 5]])], inputs=["rate", "x"], **keywords)


def test_a_very_deep_graph_needs_no_recursion():
    chain = graph_def(X)
    for i in range(5000):
        chain.node.add(name=f"n{i}", op="Neg", input=[chain.node[-1].name])
    chain.node.reverse()
    assert len(mn.load(chain).nodes) == 5000


def test_mutated_graphs_give_a_graph_or_a_moco_error():
    original, rng = (
        graph_def(functions(2, 2) + const("DT_HALF", [2], "half_val: 1")),
        random.Random(0),
    )
    refused = 0
    for _ in range(400):
        data = bytearray(original.SerializeToString())
        data[rng.randrange(len(data))] = rng.randrange(128)
        try:
            mn.load(data)
        except mn.MocoError:
            refused += 1
    assert 0 < refused < 400


def test_loading_does_not_import_tensorflow():
    code = (
        f"import sys, moco_nb; moco_nb.load({MODEL.encode()}); print('tensorflow' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
