"""What passes, what does not, and what is not known."""

import numpy as np
import pytest

import moco_nb as mn
from moco_nb import examples
from tests.support import sample
from tests.verify.models import as_file, attention, one_op


@pytest.mark.parametrize(
    ("to", "runtime"), [("tflite", "LiteRT"), ("onnx", "onnxruntime"), ("circle", "onert")]
)
def test_a_right_conversion_matches_at_every_node(to, runtime):
    report = mn.convert(examples.digits_onnx(), to=to, io_layout="nhwc").verify(per_node=True)
    assert report and (report.reference, report.runtime) == ("onnxruntime", runtime)
    assert report.fault is None
    assert 0 < report.outputs[0].error < 1e-5
    assert len(report.nodes) > 8
    assert {row.verdict for row in report.nodes.values()} == {"match"}


@pytest.mark.parametrize(
    ("right", "wrong", "shape", "dtype"),
    [
        (lambda b, x: b.relu(x), lambda b, x: b.abs(x), [2, 9], "float32"),
        (lambda b, x: b.relu(x), lambda b, x: b.clip(x, 0, 6), [2, 9], "float32"),
        (lambda b, x: b.sqrt(x), lambda b, x: b.abs(x), [2, 9], "float32"),
        (lambda b, x: b.abs(x), lambda b, x: b.square(b.sqrt(x)), [2, 9], "float32"),
        (lambda b, x: b.floor_div(x, 2), lambda b, x: b.trunc_div(x, 2), [2, 9], "int32"),
        (lambda b, x: b.neg(x), lambda b, x: b.neg(b.reverse(x, [0])), ["n", 3], "float32"),
        (lambda b, x: b.neg(x), lambda b, x: b.neg(b.transpose(x, (1, 0))), [4, 4], "float32"),
        (lambda b, x: b.neg(x), lambda b, x: b.slice_axis(b.neg(x), 1, 0, 5), [1, "t"], "float32"),
        (lambda b, x: b.mul(x, [1e4, 1]), lambda b, x: b.mul(x, [1e4, 0.1]), [9, 2], "float32"),
        (lambda b, x: b.round(x), lambda b, x: b.floor(b.add(x, 0.5)), [2, 9], "float32"),
    ],
    ids=[
        "sign",
        "range",
        "domain",
        "nan",
        "quotient",
        "batch",
        "axes",
        "length",
        "small-channel",
        "halves",
    ],
)
def test_seeded_inputs_reveal(right, wrong, shape, dtype):
    source, other = (as_file(one_op(build, shape, dtype=dtype)) for build in (right, wrong))
    assert mn.compare(source, source).ok
    assert mn.compare(source, other).verdict == "differs"


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda b, x: b.relu(b.neg(b.abs(x))), "constant"),
        (lambda b, x: b.const([1.0, 2.0]), "constant"),
        (lambda b, x: b.slice_axis(x, 0, 0, 0), "empty"),
        (lambda b, x: b.log(b.sub(-1, b.abs(x))), "not finite"),
    ],
)
def test_an_output_that_shows_nothing_is_no_pass(build, reason):
    report = mn.convert(one_op(build, [3, 4]), to="onnx").verify()
    assert (report.ok, report.verdict) == (False, "inconclusive")
    assert f"it is {reason}" in str(report)


def test_other_ranges_are_tried_until_an_output_shows_something():
    assert mn.convert(one_op(lambda b, x: b.relu(b.sub(x, 100)), [3, 4]), to="onnx").verify().ok


@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_indices_are_valid_and_reach_the_end_of_the_table(dtype):
    table = sample((300, 2))
    changed = np.concatenate([table[:250], -table[250:]])
    source, other = (
        as_file(
            one_op(lambda b, i, t=t: b.gather(b.const(t), b.cast(i, "int32")), [4, 9], dtype=dtype),
            "tflite",
        )
        for t in (table, changed)
    )
    assert not mn.compare(source, source).notes
    assert mn.compare(source, other).verdict == "differs"


def test_open_sizes_are_large_enough_for_the_model():
    def build(b, x):
        return b.max_pool(x, (20, 20), strides=(20, 20))

    report = mn.convert(one_op(build, ["n", "h", "w", 2]), to="tflite").verify()
    assert report.ok and not report.notes


def test_rounding_that_the_model_amplifies_is_no_fault():
    def variance(transposed):
        def build(b, x):
            x = b.add(b.mul(b.relu(x), 30), 30)
            x, axis = (b.reverse(x, [0]), 0) if transposed else (x, 0)
            mean = b.reduce_mean(x, [axis])
            return b.sub(b.reduce_mean(b.mul(x, b.add(x, 1e-3)), [axis]), b.square(mean))

        return as_file(one_op(build, [999, 4]))

    samples = [sample((999, 4), low=0, high=high) for high in (0.01, 9, 10)]
    report = mn.compare(variance(False), variance(True), samples)
    assert report.ok
    assert "1 of the inputs are left out" in report.notes[0]


def test_samples_in_every_form(tmp_path):
    result = mn.convert(examples.digits_onnx(), to="tflite", io_layout="nhwc")
    nhwc = examples.digits_samples()[0][:3]
    nchw = nhwc.transpose(0, 3, 1, 2)
    np.savez(tmp_path / "samples.npz", images=nchw)
    for samples in (nchw, nhwc, {"images": nchw}, iter(nchw), tmp_path / "samples.npz"):
        assert result.verify(samples).ok
    assert mn.compare(examples.digits_onnx(), result, inputs={"images": nchw}).ok
    assert mn.compare(bytes(result), result).ok and mn.compare(result, result).ok


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"inputs": np.zeros((5, 5))}, "has shape"),
        ({"inputs": {"z": np.zeros((2, 8, 8))}}, "names 'z'"),
        ({"inputs": []}, "no samples"),
        ({"per_nodes": True}, "Did you mean 'per_node'"),
        ({"draws": 0}, "draws= takes"),
        ({"tolerance": "low"}, "tolerance= takes"),
    ],
)
def test_wrong_arguments(keywords, message):
    with pytest.raises(mn.UsageError, match=message):
        mn.convert(attention(), to="onnx").verify(**keywords)


def test_a_tolerance_of_the_users_own():
    source, other = (as_file(one_op(lambda b, x, n=n: b.mul(x, n), [9])) for n in (2, 2.002))
    assert not mn.compare(source, other).ok
    assert mn.compare(source, other, tolerance=2e-3).ok
    assert mn.compare(source, other, min_snr=55).ok
    assert not mn.compare(source, other, min_snr=65).ok


def test_another_converters_names_order_and_layout():
    def build(names, is_foreign):
        b = mn.Builder()
        x = b.input(names[0], "float32", [1, 4, 5, 3] if is_foreign else [1, 3, 4, 5])
        outputs = [b.tanh(x), b.sigmoid(x)][:: -1 if is_foreign else 1]
        return b.graph(dict(zip(names[1:], outputs)))

    source = as_file(build(["x", "a", "b"], False))
    report = mn.compare(source, as_file(build(["input", "p", "q"], True), "tflite"))
    assert report.ok
    assert "The output 'a' is compared with 'q'." in report.notes
    lacking = mn.compare(source, mn.load(source, outputs=["a"]))
    assert [row.verdict for row in lacking.outputs] == ["match", "differs"]
    with pytest.raises(mn.UsageError, match="like none of"):
        mn.compare(source, attention())


@pytest.mark.parametrize("to", ["tflite", "onnx"])
@pytest.mark.parametrize(
    "keywords",
    [{"quantize": "float16"}, {"quantize": "int8"}, {"quantize": "int8", "io_dtype": "int8"}],
    ids=str,
)
def test_quantised_results_show_their_damage_by_layer(to, keywords):
    if keywords["quantize"] == "int8":
        keywords = {**keywords, "calibration": examples.digits_calibration()[:16, None, ..., 0]}
    report = mn.convert(examples.digits_onnx(), to=to, **keywords).verify(per_node=True)
    assert report.ok
    noisy = [row for row in report.nodes.values() if row.own_error > 1e-5]
    assert len(noisy) >= 4
    assert all(25 < row.own_snr < 100 and row.channel_snr <= row.snr for row in noisy[:4])
    assert "noisiest" in str(report)


def test_a_ruined_channel_fails_although_the_whole_output_is_close():
    def build(b, x):
        return b.mul(b.sigmoid(x), [640, 640, 640, 1])

    def rounded(b, x):
        return b.dequantize(b.quantize(build(b, x), "int8", mn.Quantization((2.51,), (-128,))))

    report = mn.compare(one_op(build, [16, 4]), as_file(one_op(rounded, [16, 4])), per_node=True)
    assert report.outputs[0].snr > 40
    assert not report.ok
    assert "ruined: channel 3 on axis 1" in str(report)
    assert report.fault.node == "y"
    assert report.table().ruined_channels.iloc[-1] == (3,)
