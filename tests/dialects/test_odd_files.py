"""Attributes that other versions and users' ops bring, and operands that are damaged."""

import numpy as np
import pytest
from google.protobuf import text_format
from tensorflow.core.framework import graph_pb2

import moco_nb as mn
from tests.onnx_import.models import image, row
from tests.support import RUN, assert_close, sample
from tests.tflite_import import files

X = sample([2, 3])


def node(name, op, *inputs, **attrs):
    fields = [f'input: "{each}"' for each in inputs]
    fields += [f'attr {{ key: "{key}" value {{ {value} }} }}' for key, value in attrs.items()]
    return f'node {{ name: "{name}" op: "{op}" {" ".join(fields)} }}'


def placeholder(name, *shape):
    sizes = " ".join(f"dim {{ size: {size} }}" for size in shape)
    return node(name, "Placeholder", dtype="type: DT_FLOAT", shape=f"shape {{ {sizes} }}")


def constant(name, dtype, content):
    tensor = f"tensor {{ dtype: {dtype} tensor_shape {{}} {content} }}"
    return node(name, "Const", dtype=f"type: {dtype}", value=tensor)


def convert(*nodes):
    graph = text_format.Parse(" ".join(nodes), graph_pb2.GraphDef())
    return mn.convert(graph.SerializeToString(), to="onnx", outputs=["y"])


def run_unary(op, **attrs):
    result = convert(placeholder("x", 2, 3), node("y", op, "x", T="type: DT_FLOAT", **attrs))
    return RUN["onnx"](bytes(result), [X])


@pytest.fixture
def register(monkeypatch):
    def register(dialect, name, function):
        monkeypatch.setattr(mn.dialect(dialect)[name], "lowering", None)
        mn.lowering(dialect, name)(function)

    return register


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("_output_shapes", "list { shape { dim { size: 2 } dim { size: 3 } } }"),
        ("_XlaCompile", "b: true"),
        ("use_cudnn_on_gpu", "b: false"),
        ("grad_a", "b: true"),
        ("Tshape", "type: DT_INT32"),
        ("Targs", "list { type: DT_FLOAT }"),
        ("newer_policy", 's: ""'),
        ("newer_paddings", "list {}"),
    ],
)
def test_an_attribute_that_says_nothing_about_the_result_is_accepted(name, value):
    assert_close(run_unary("Neg", **{name: value}), [-X])


@pytest.mark.parametrize("value", ['s: "IGNORE"', "list { i: 1 }", "b: false", "i: 0"])
def test_a_newer_attribute_that_may_matter_is_refused(value):
    with pytest.raises(mn.Unsupported, match="attribute 'newer'"):
        run_unary("Neg", newer=value)


def test_an_empty_onnx_attribute_is_harmless_and_a_full_one_is_not():
    is_harmless = mn.dialect("onnx").is_harmless
    assert is_harmless("GlobalMaxPool", "pads", {"pads": ()})
    with pytest.raises(mn.Unsupported, match="attribute 'pads'"):
        mn.convert(
            row("GlobalMaxPool", image(1, 2, 3, 4), pads=[1] * 4).model().SerializeToString()
        )


def test_a_users_tensorflow_lowering_need_not_name_dtypes(register):
    register("tf", "ScaledTanh", lambda b, x, *, scale: b.mul(b.tanh(x), scale))
    found = run_unary("ScaledTanh", scale="f: 2.0", Tout="type: DT_FLOAT")
    assert_close(found, [2 * np.tanh(X)])


def test_a_users_tflite_lowering_need_not_name_the_custom_options(register):
    register("tfl", "Mystery", lambda b, x: b.neg(x))
    result = mn.convert(bytes(files.custom()), to="onnx")
    assert_close(RUN["onnx"](bytes(result), [X]), [np.maximum(-X, 0)])


SUPPRESSIONS = {
    "NonMaxSuppressionV2": ([5, 4], [5], "if"),
    "NonMaxSuppressionV3": ([5, 4], [5], "iff"),
    "NonMaxSuppressionV5": ([5, 4], [5], "ifff"),
    "NonMaxSuppressionWithOverlaps": ([5, 5], [5], "iff"),
    "CombinedNonMaxSuppression": ([1, 5, 1, 4], [1, 5, 2], "iiff"),
}
"""The shapes of the boxes and the scores, and whether each limit is an integer or a float."""
LIMITS = {
    "i": ("DT_INT32", "int_val: 3"),
    "f": ("DT_FLOAT", "float_val: 0.5"),
    "s": ("DT_STRING", 'string_val: "1"'),
}


@pytest.mark.parametrize("op", SUPPRESSIONS)
def test_a_string_as_a_limit_of_suppression_is_the_models_fault(op):
    boxes, scores, valid = SUPPRESSIONS[op]

    def suppress(kinds):
        names = [f"limit{i}" for i in range(len(kinds))]
        limits = [constant(name, *LIMITS[kind]) for name, kind in zip(names, kinds)]
        inputs = placeholder("boxes", *boxes), placeholder("scores", *scores)
        return convert(*inputs, *limits, node("y", op, "boxes", "scores", *names))

    suppress(valid)
    for i in range(len(valid)):
        with pytest.raises(mn.InvalidModel, match="must be numbers"):
            suppress(f"{valid[:i]}s{valid[i + 1 :]}")
