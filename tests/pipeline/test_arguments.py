import numpy as np
import pytest

import moco_nb as mn
from moco_nb import examples
from moco_nb.ir.dims import plain_shape
from tests.pipeline.models import CONF, CUSTOM, INFO, TWO_INPUTS, node, placeholder
from tests.support import op_names, run_tflite

MODEL = TWO_INPUTS.encode()
X = np.array([[1, -5, 2]], "float32")


@pytest.mark.parametrize("shape", [[1, 3], (1, 3), np.array([1, 3]), [np.int32(1), 3]])
def test_inputs_keep_the_given_order_and_shape(shape):
    graph = mn.load(MODEL, inputs={"größe:0": None, "x": shape})
    assert graph.input_names == ("größe", "x")
    assert graph.outputs[0].shape == (1, 3)


@pytest.mark.parametrize(("size", "name"), [(None, "batch"), (-1, "batch"), ("rows", "rows")])
def test_open_sizes_are_named(size, name):
    graph = mn.load(MODEL, inputs={"x": [size, 3], "größe": [3]})
    assert plain_shape(graph.outputs[0].shape) == (name, 3)


def test_an_inner_tensor_cuts_the_graph():
    result = mn.convert(MODEL, inputs={"sum": [1, 3]})
    assert run_tflite(bytes(result), [X])[0].tolist() == [[1, 0, 2]]


@pytest.mark.parametrize("to", ["onnx", "tflite"])
def test_a_cut_takes_the_type_that_inference_finds(to):
    model = examples.digits_onnx() if to == "onnx" else bytes(mn.convert(examples.digits()))
    cut = mn.load(model, inputs=["conv1/Relu"]).inputs[0]
    assert (cut.dtype, sorted(cut.shape[1:])) == ("float32", [8, 8, 24])


def test_constants_replace_inputs_and_outputs_keep_their_order():
    result = mn.convert(MODEL, constants={"größe:0": 2}, outputs=["y:0", "sum"])
    assert result.graph.output_names == ("y", "sum")
    assert [a.tolist() for a in run_tflite(bytes(result), [X])] == [[[3, 0, 4]], [[3, -3, 4]]]


@pytest.mark.parametrize(
    ("keywords", "complaint"),
    [
        ({"outputs": ["summ"]}, "Did you mean 'sum'"),
        ({"inputs": {"x": [1, 4], "größe": [3]}}, r"'x' is float32\[\?, 3\] in the model"),
        ({"inputs": ["x"]}, "also depend on 'größe'"),
        ({"inputs": ["x", "x:0", "größe"]}, "more than once"),
        ({"constants": {"größe": [1, 2]}}, "is not a float32"),
        ({"constants": ["größe"]}, "takes a dict"),
        ({"hints": {"y": mn.TensorType("int8")}}, "hint for 'y' is wrong"),
        ({"to": "coreml"}, "not one of"),
        ({"quantise": "int8"}, "Did you mean 'quantize'"),
        ({"to": "tflite", "opset": 13}, "opset"),
    ],
)
def test_mistakes_are_explained(keywords, complaint):
    with pytest.raises(mn.UsageError, match=complaint):
        mn.convert(MODEL, **keywords)


def test_a_missing_shape_says_what_to_pass():
    model = (placeholder("image") + node("y", "Softmax", "image")).encode()
    assert mn.load(model).outputs[0].dtype == "float32"
    with pytest.raises(mn.Unsupported, match=r"no shape for 'image'.*inputs="):
        mn.convert(model)


def test_every_unsupported_op_is_listed_with_a_node():
    model = CUSTOM + node("other", "OtherOp", "y") + node("z", "Softmax", "other")
    with pytest.raises(mn.Unsupported) as refusal:
        mn.convert(model.encode())
    assert "MyOp at node 'mine'" in str(refusal.value)
    assert "OtherOp at node 'other'" in str(refusal.value)
    assert "Softmax" not in str(refusal.value)


def test_a_lowering_registered_after_loading_is_used():
    graph = mn.load(CUSTOM.replace("MyOp", "Shifted").encode())
    mn.lowering("tf", "Shifted")(lambda b, x, *, level: b.add(x, level))
    try:
        result = mn.convert(graph)
    finally:
        mn.dialect("tf")["Shifted"].lowering = None
    assert run_tflite(bytes(result), [np.array([[-9, 1]], "float32")])[0].tolist() == [[0, 8]]


@pytest.mark.parametrize(
    "saved",
    [
        str,
        lambda t: t.replace("\n", "\r\n"),
        lambda t: "\ufeff" + t,
        lambda t: t.replace(" ", "\t "),
    ],
)
def test_ones_files_give_the_same_result_however_they_were_saved(tmp_path, saved):
    def convert(saved):
        for name, text in (("test.info", INFO), ("customop.conf", CONF)):
            (tmp_path / name).write_bytes(saved(text).encode())
        files = {"info": tmp_path / "test.info", "customop": tmp_path / "customop.conf"}
        return mn.convert(saved(CUSTOM).encode(), **files)

    assert op_names(convert(str).graph) == ["CUSTOM", "RELU"]
    assert bytes(convert(saved)) == bytes(convert(str))


def test_an_empty_customop_file_is_refused(tmp_path):
    (tmp_path / "customop.conf").touch()
    with pytest.raises(mn.UsageError, match="lists no custom_op"):
        mn.load(MODEL, customop=tmp_path / "customop.conf")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("input x", "line 1"),
        ("input, x, TF_FLOAT, [1, a]", "line 1"),
        ("input, x, TF_FLOAT, [1, 3]", "lists no output"),
        ("input, sum, TF_FLOAT, [1, 3]\noutput, y, TF_FLOAT, [1, 4]", r"it is float32\[1, 3\]"),
    ],
)
def test_a_wrong_info_file_is_explained(tmp_path, text, complaint):
    (tmp_path / "test.info").write_text(text)
    with pytest.raises(mn.UsageError, match=complaint):
        mn.load(MODEL, info=tmp_path / "test.info")
