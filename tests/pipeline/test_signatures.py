"""Several signatures in one file: choosing them, joining sources, and naming those left out."""

import copy
import inspect
import pickle

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import moco_nb as mn
from tests.support import assert_close, run_onnx, sample

WEIGHTS = sample((96, 128), low=-0.2, high=0.2)
X = sample((2, 128), seed=1)
WANTED = {"encode": np.tanh(X @ WEIGHTS.T), "score": np.abs(X @ WEIGHTS.T)}


def head(activation, input_name="x"):
    b = mn.Builder()
    x = b.input(input_name, "float32", ["batch", 128])
    return b.graph({"y": getattr(b, activation)(b.dense(x, b.const(WEIGHTS.copy())))})


@pytest.fixture(scope="module")
def file():
    return bytes(mn.convert({"encode": head("tanh"), "score": head("abs")}))


def keys(model):
    return list(mn.load(bytes(model), signature="*").signatures)


def run(model, key, **feeds):
    return Interpreter(model_content=bytes(model)).get_signature_runner(key)(**feeds)["y"]


def assert_holds(model, wanted):
    assert set(Interpreter(model_content=bytes(model)).get_signature_list()) == set(wanted)
    for key in wanted:
        assert_close([run(model, key, x=X)], [WANTED[key]])


def left_out(result):
    return [note for note in result.notes if "left out" in note]


def test_sources_of_different_formats_join_in_one_file_that_stores_their_weights_once():
    sources = {"encode": mn.convert(head("tanh"), to="onnx"), "score": mn.convert(head("abs"))}
    result = mn.convert(sources)
    assert_holds(result, WANTED)
    assert result.nbytes < 1.1 * WEIGHTS.nbytes and not result.notes


@pytest.mark.parametrize("signature", [None, "*", ["encode", "score"], ("score", "encode")])
@pytest.mark.parametrize("through", [bytes, mn.load, lambda file: mn.load(file, signature="*")])
def test_all_signatures_are_kept_in_the_order_asked_for(file, signature, through):
    result = mn.convert(through(file), signature=signature)
    assert_holds(result, WANTED)
    order = list(signature) if isinstance(signature, tuple) else list(WANTED)
    assert list(result.signatures) == keys(result) == order
    assert result.nbytes < 1.1 * WEIGHTS.nbytes and not left_out(result)


@pytest.mark.parametrize(
    "keywords",
    [
        {"signature": "encode"},
        {"signature": ["encode"]},
        {"inputs": {"x": [2, 128]}},
        {"outputs": ["y"]},
    ],
    ids=str,
)
@pytest.mark.parametrize("through", [bytes, mn.load])
def test_a_signature_that_is_left_out_is_named(file, keywords, through):
    result = mn.convert(through(file), **keywords)
    assert_holds(result, ["encode"])
    (note,) = left_out(result)
    assert "'score'" in note and "'encode'" not in note and "signature='*'" in note


def test_onnx_holds_one_signature_and_names_the_others(file):
    result = mn.convert(file, to="onnx")
    assert_close(run_onnx(bytes(result), [X]), [WANTED["encode"]])
    assert "'score'" in left_out(result)[0]
    chosen = mn.convert(file, to="onnx", signature="score")
    assert_close(run_onnx(bytes(chosen), [X]), [WANTED["score"]])
    with pytest.raises(mn.UsageError, match=r"one signature.*'encode', 'score'"):
        mn.convert(file, to="onnx", signature="*")


def test_signatures_loaded_apart_and_joined_again_leave_none_out(file):
    parts = {key: mn.load(file, signature=key, inputs={"x": [2, 128]}) for key in WANTED}
    assert not left_out(mn.convert(parts))
    assert "'score'" in left_out(mn.convert({"first": file, "second": head("relu")}))[0]


def test_shapes_and_constants_go_to_each_signature_that_has_the_input(file):
    fixed = mn.load(file, signature="*", inputs={"x": [2, 128]})
    assert [g.inputs[0].shape for g in fixed.signatures.values()] == [(2, 128)] * 2
    assert_holds(mn.convert(fixed), WANTED)

    sources = {"encode": head("tanh"), "score": head("abs", "z")}
    model = mn.load(sources, inputs={"x": [2, 128]}, constants={"z": X})
    assert [g.input_names for g in model.signatures.values()] == [("x",), ()]
    assert_close([run(mn.convert(model), "encode", x=X)], [WANTED["encode"]])
    assert_close([model.signatures["score"].outputs[0].array], [WANTED["score"]])


def test_a_signature_keeps_the_key_that_it_was_joined_under():
    model = mn.load({"encode": head("tanh"), "score": head("abs")})
    assert_holds(mn.convert(model, signature="score"), ["score"])
    assert_holds(mn.convert(model.signatures["score"]), ["score"])


def test_each_signature_has_its_own_stages_and_notes():
    b = mn.Builder()
    half = b.graph({"y": b.exp(b.input("x", "float16", [3]))})
    result = mn.convert({"encode": head("tanh"), "half": half})
    encode, narrow = result.signatures.values()
    assert (encode.signature, narrow.signature) == ("encode", "half")
    assert "TANH" in {op.name for op in encode.graph.ops - narrow.graph.ops}
    assert narrow.stages["imported"].inputs[0].dtype == "float16"
    assert not encode.notes and narrow.notes
    assert result.notes == [f"In 'half': {note}" for note in narrow.notes]
    assert bytes(narrow) == bytes(result)


def test_a_refusal_names_the_signature():
    b = mn.Builder()
    (y,) = b.emit(mn.dialect("onnx")["Mystery"], [b.input("x", "float32", [1])])
    with pytest.raises(mn.Unsupported, match=r"Mystery.*signature 'odd'"):
        mn.convert({"encode": head("tanh"), "odd": b.graph({"y": y})})


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("signature", [None, "*"])
def test_a_copy_converts_to_the_same_file(file, clone, signature):
    loaded = mn.load(file, signature=signature)
    assert bytes(mn.convert(clone(loaded))) == bytes(mn.convert(loaded))


@pytest.mark.parametrize(
    ("keywords", "complaint"),
    [
        ({"signature": ["encode", "scor"]}, "no signature 'scor'.*Did you mean 'score'"),
        ({"signature": []}, "signature= takes"),
        ({"signature": ["score", "score"]}, "different keys"),
        ({"signature": ["*", "score"]}, "signature= takes"),
        ({"signature": 3}, "signature= takes"),
        ({"signature": "*", "outputs": ["y"]}, "outputs= is for one signature"),
        ({"signature": "*", "inputs": {"w": [1]}}, "None of the signatures.*an input named 'w'"),
        ({"signature": "*", "inputs": {"x": [1, 5]}}, "contradicts"),
        ({"quantize": "int8", "calibration": X}, "calibration={'encode': samples, 'score'"),
    ],
)
def test_wrong_arguments(file, keywords, complaint):
    with pytest.raises(mn.UsageError, match=complaint):
        mn.convert(file, **keywords)


@pytest.mark.parametrize("key", ["", "*", 1])
def test_a_dict_of_sources_needs_names(key):
    with pytest.raises(mn.UsageError, match="a name for each signature"):
        mn.convert({key: head("tanh")})


def test_convert_names_every_keyword_of_load():
    keywords = inspect.signature(mn.convert).parameters
    for name, parameter in inspect.signature(mn.load).parameters.items():
        assert keywords[name].default == parameter.default
