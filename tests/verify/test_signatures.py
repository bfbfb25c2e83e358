"""Every signature is verified, each against its own source, from the one file that is saved."""

import numpy as np
import pytest

import moco_nb as mn
from tests.support import sample
from tests.verify.models import as_file, one_op

X, Z = sample([12, 6], seed=1), sample([12, 3], seed=2)


def layer(activation, width):
    def build(b, x):
        y = getattr(b, activation)(b.dense(x, b.const(sample([4, width], low=-1, high=1))))
        y.name = activation
        return b.neg(y)

    return one_op(build, [2, width])


@pytest.fixture(scope="module")
def sources():
    """The second has a key in its own file that differs from the one that it is given here."""
    return {"encode": as_file(layer("sin", 6)), "decode": as_file(layer("tanh", 3), "tflite")}


@pytest.fixture
def wrong_tanh():
    @mn.rule("Tanh")
    def wrong_tanh(m):
        return m.b.sigmoid(m.inputs[0])

    yield
    mn.remove_rule("wrong_tanh")


@pytest.mark.parametrize(("to", "runtime"), [("tflite", "LiteRT"), ("circle", "onert")])
def test_each_signature_runs_against_its_own_source(sources, to, runtime, monkeypatch):
    result, saved, save = mn.convert(sources, to=to), [], mn.Result.save
    monkeypatch.setattr(mn.Result, "save", lambda *given: saved.append(1) or save(*given))
    report = result.verify(per_node=True)
    assert report.ok and len(saved) == 1
    assert {row.verdict for row in report.nodes.values()} == {"match"}
    assert [(key, each.reference, each.runtime) for key, each in report.signatures.items()] == [
        ("encode", "onnxruntime", runtime),
        ("decode", "LiteRT", runtime),
    ]
    assert [row.signature for row in report.outputs] == ["encode", "decode"]
    reordered = [note for note in report.notes if "first signature" in note]
    assert [note[:12] for note in reordered] == ["In 'decode':"] * (to == "circle")


@pytest.mark.parametrize("to", ["tflite", "circle"])
def test_a_fault_in_a_later_signature_is_located(sources, to, wrong_tanh):
    result = mn.convert(sources, to=to)
    report = result.verify(per_node=True)
    assert (report.ok, report.signatures["encode"].ok) == (False, True)
    assert (report.fault.signature, report.fault.node) == ("decode", "tanh")
    assert report.fault.rule == "wrong_tanh"
    wrong = [(row.signature, row.node) for row in report.nodes.values() if row.verdict == "differs"]
    assert wrong == [("decode", "tanh")]
    assert "'decode': differs" in str(report)
    assert result.signatures["encode"].verify().ok
    assert result.signatures["decode"].verify().fault.node == "tanh"


@pytest.mark.parametrize("format_name", ["tflite", "circle"])
def test_the_signatures_of_one_file_are_all_sources(sources, format_name, wrong_tanh):
    file = as_file(sources, format_name, skip_passes=["wrong_tanh"])
    assert mn.convert(file, skip_passes=["wrong_tanh"]).verify(per_node=True).ok
    report = mn.convert(file).verify()
    assert [each.verdict for each in report.signatures.values()] == ["match", "differs"]
    assert "interpreter" not in report.reference
    assert not mn.convert(file, to="onnx", signature="decode").verify().ok


def test_samples_and_labels_go_under_the_keys(sources):
    result = mn.convert(sources)
    report = result.verify({"decode": Z}, labels={"decode": np.zeros((12, 4))}, metric="mae")
    assert [each.runs.split()[1] for each in report.signatures.values()] == ["seeded", "given"]
    assert [(each.signature, each.metric) for each in report.quality] == [("decode", "mae")]
    assert result.verify(X).signatures["encode"].runs == "6 given inputs"
    assert mn.compare(sources, result, inputs={"encode": [X], "decode": [Z]}).ok
    with pytest.raises(mn.UsageError, match=r"In the signature 'encode'.*under the keys"):
        result.verify(Z)
    with pytest.raises(mn.UsageError, match="Did you mean 'decode'"):
        result.verify({"encode": X, "decod": Z})


def test_each_signature_runs_on_its_own_calibration_samples(sources):
    result = mn.convert(sources, quantize="int8", calibration={"encode": X, "decode": Z})
    report = result.verify(per_node=True)
    assert report.ok
    assert all("calibration sample" in each.runs for each in report.signatures.values())


def test_compare_takes_every_signature_or_those_asked_for(sources):
    file = as_file(sources, "tflite")
    other = as_file({**sources, "decode": layer("sigmoid", 3)}, "tflite")
    assert list(mn.compare(file, file).signatures) == ["encode", "decode"]
    assert mn.compare(file, other, per_node=True).fault.signature == "decode"
    assert mn.compare(file, other, signature="encode").ok
    assert not mn.compare(file, other, signature=["encode", "decode"]).ok
    assert mn.compare(sources["decode"], file, signature="decode").ok
    assert mn.compare(file, mn.convert(file).signatures["decode"]).ok
    with pytest.raises(mn.UsageError, match="no signature 'other'"):
        mn.compare(file, other, signature="other")


def test_a_signature_that_the_result_lacks_does_not_pass(sources):
    file = as_file(sources, "tflite")
    lacking = as_file(file, "tflite", signature="encode")
    report = mn.compare(file, lacking)
    assert [each.verdict for each in report.signatures.values()] == ["match", "differs"]
    assert "the result has no such signature" in str(report)
    assert "give signature=['encode']" in str(report)
    assert mn.compare(file, lacking, signature=["encode"]).ok
    assert "not compared: 'decode'" in str(mn.compare(lacking, file))


@pytest.mark.parametrize(("kept", "other"), [("encode", "decode"), ("decode", "encode")])
def test_an_onnx_file_is_expected_to_hold_one_signature(kept, other):
    def named(key, activation, width):
        graph = layer(activation, width)
        return graph.replace(output_names=[f"{key}d"])

    file = as_file(
        {"encode": named("encode", "sin", 6), "decode": named("decode", "tanh", 3)}, "tflite"
    )
    one = as_file(file, "onnx", signature=kept)
    report = mn.compare(file, one)
    assert report.ok and list(report.signatures) == [kept]
    assert f"not compared: {other!r}" in str(report)
    assert mn.compare(file, one, signature="*").signatures[other].verdict == "differs"


def test_a_second_key_for_the_same_function_may_be_left_out(sources):
    report = mn.compare({"a": sources["encode"], "b": sources["encode"]}, {"a": sources["encode"]})
    assert report.ok and "lacks 'b', but 'a' is the same" in str(report)


def test_the_signatures_of_a_module_run_in_tensorflow(tmp_path, wrong_tanh):
    import tensorflow as tf

    module, spec = tf.Module(), [tf.TensorSpec([2, 3], name="x")]
    module.w = tf.Variable(sample([3, 3]))
    module.first = tf.function(lambda x: tf.sin(x @ module.w), input_signature=spec)
    module.second = tf.function(lambda x: tf.tanh(x @ module.w), input_signature=spec)
    tf.saved_model.save(module, tmp_path, {"first": module.first, "second": module.second})
    for source in (module, tmp_path):
        result = mn.convert(source, signature="*")
        for report in (result.verify(per_node=True), mn.compare(source, bytes(result))):
            assert (report.reference, report.notes[1:]) == ("TensorFlow", [])
            assert [each.verdict for each in report.signatures.values()] == ["match", "differs"]
        assert result.verify(per_node=True).fault.op == "Tanh"


ACTIVATIONS = {"serving_default": "Sin", "second": "Tanh", "third": "Cos"}


@pytest.fixture(scope="module")
def module():
    """Its signatures have the same inputs and outputs, so only the key tells them apart."""
    import tensorflow as tf

    def method(op):
        spec = [tf.TensorSpec([2, 3], name="x")]
        return tf.function(lambda x: op(x=x @ module.w), input_signature=spec)

    module = tf.Module()
    module.w = tf.Variable(sample([3, 3], low=-0.5, high=0.5))
    for key, name in ACTIVATIONS.items():
        setattr(module, key, method(getattr(tf.raw_ops, name)))
    return module


@pytest.fixture(scope="module")
def forms(module, tmp_path_factory):
    import tensorflow as tf

    methods, folder = (
        {key: getattr(module, key) for key in ACTIVATIONS},
        tmp_path_factory.mktemp("m"),
    )
    tf.saved_model.save(module, folder, methods)
    file = as_file(folder, "tflite", signature="*")
    return {"joined": methods, "saved": folder, "live": module, "file": file}


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("form", ["joined", "saved", "live", "file"])
def test_a_fault_is_blamed_on_its_own_signature_alone(forms, form, quantize):
    calibration = quantize and dict.fromkeys(ACTIVATIONS, Z)
    for wrong, op in ACTIVATIONS.items():

        @mn.rule(op)
        def planted(m):
            return m.b.sigmoid(m.inputs[0])

        try:
            result = mn.convert(
                forms[form], signature="*", quantize=quantize, calibration=calibration
            )
        finally:
            mn.remove_rule("planted")
        # The samples have no key, so they are the first signature's.
        report = result.verify(Z, per_node=True)
        for each in (report, mn.compare(forms[form], bytes(result), dict.fromkeys(ACTIVATIONS, Z))):
            verdicts = {key: part.verdict for key, part in each.signatures.items()}
            assert verdicts == dict.fromkeys(ACTIVATIONS, "match") | {wrong: "differs"}
        assert (report.fault.signature, report.fault.rule) == (wrong, "planted")
        assert report.fault.op.lower() == op.lower()


@pytest.mark.parametrize("to", ["tflite", "onnx"])
def test_a_saved_model_matches_its_default_conversion(forms, to):
    report = mn.compare(forms["saved"], as_file(forms["saved"], to))
    assert report.ok and "not compared: 'second', 'third'" in str(report)
    assert not mn.compare(forms["saved"], as_file(forms["saved"], to), signature="*").ok
    assert not mn.compare(forms["saved"], as_file(forms["saved"], to, signature="second")).ok


@pytest.mark.parametrize("shape", [[2], None])
def test_a_modules_other_methods_need_not_be_in_the_result(shape):
    import tensorflow as tf

    class Network(tf.Module):
        @tf.function(input_signature=[tf.TensorSpec([2])])
        def __call__(self, x):
            return tf.sin(x)

        @tf.function(input_signature=[tf.TensorSpec(shape)])
        def other(self, x):
            return tf.zeros(len(x))  # It cannot be traced without a shape.

    report = mn.compare(network := Network(), as_file(network, "tflite"))
    assert report.ok and "not compared: 'other'" in str(report)
    if shape:
        assert not mn.compare(network, as_file(network, "onnx"), signature="other").ok


def test_a_method_of_a_module_may_be_chosen(module):
    assert mn.compare(module, as_file(module, "onnx", signature="second"), signature="second").ok


def test_a_keyword_that_does_not_fit_the_chosen_signature_picks_no_other(sources):
    with pytest.raises(mn.UsageError, match="no tensor named 'sin'"):
        mn.compare(as_file(sources, "tflite"), sources, signature="decode", outputs=["sin"])
