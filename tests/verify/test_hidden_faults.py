"""Faults that a large offset, a mask or a large neighbour would hide."""

import numpy as np
import pytest

import moco_nb as mn
from moco_nb import examples
from moco_nb.measures import Noise
from tests.support import run_onnx, run_tflite
from tests.verify.models import as_file, one_op
from tests.verify.test_display import svg_of


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def linear(weights, bias=0.0, then=lambda b, y: y):
    def build(b, x):
        return then(b, b.add(b.dense(x, b.const(weights)), np.asarray(bias, "float32")))

    return one_op(build, ["n", weights.shape[1]])


def rounded_to(step, dtype="int16"):
    return lambda b, y: b.dequantize(b.quantize(y, dtype, mn.Quantization((step,), (0,))))


@pytest.mark.parametrize("mask", [-1e4, -1e9, -3e38, -np.inf])
@pytest.mark.parametrize("is_fixed", [True, False])
def test_a_mask_hides_no_other_logit(mask, is_fixed):
    def model(weights, to):
        def build(b, x):
            is_masked = b.const(np.arange(12) < 8) if is_fixed else b.less(x, 0)
            return b.where(is_masked, np.float32(mask), b.dense(x, b.const(weights)))

        return as_file(one_op(build, ["n", 12]), to)

    weights = normal(12, 12)
    assert mn.compare(model(weights, "onnx"), model(weights, "tflite")).ok
    assert mn.compare(model(weights, "onnx"), model(1.02 * weights, "tflite")).verdict == "differs"


def test_a_lost_mask_of_minus_infinity_is_a_fault():
    weights = normal(6, 8)
    source = linear(weights, [-np.inf] + [0] * 5)
    assert mn.compare(source, linear(weights)).verdict == "differs"


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("factor", [-1, 0, 0.5], ids=["negated", "constant", "halved"])
@pytest.mark.parametrize(
    ("offset", "then"), [(1e6, lambda b, y: y), (300, rounded_to(0.02))], ids=["float", "quantised"]
)
def test_an_offset_hides_no_wrong_regression(offset, then, factor, outputs):
    weights, samples = normal(outputs, 8), normal(40, 8, seed=1)
    source = as_file(linear(weights, offset))
    sound, wrong = (as_file(linear(w, offset, then), "tflite") for w in (weights, factor * weights))
    for given in (None, samples):
        assert mn.compare(source, sound, given).ok
        assert not mn.compare(source, wrong, given).ok


def test_a_fixed_pattern_does_not_pass_for_an_image():
    pattern = 100 * normal(1, 6, 6, 2)
    source, other = (
        one_op(lambda b, x, n=n: rounded_to(0.02)(b, b.add(b.mul(x, n), pattern)), [1, 6, 6, 2])
        for n in (1, 0)
    )
    report = mn.compare(source, other, normal(12, 6, 6, 2))
    assert report.verdict == "differs"
    assert "from sample to sample" in report.outputs[0].detail


@pytest.mark.parametrize("size", [1e-4, 1e-2])
def test_a_small_channel_is_judged_by_its_own_size_and_its_rule_is_named(size):
    scales = np.array([[100], [100], [size]], "float32")
    source = as_file(linear(normal(3, 8) * scales, then=lambda b, y: b.neg(y)))
    assert mn.convert(source).verify().ok

    @mn.rule("Neg")
    def off_in_the_last_channel(m):
        return m.b.mul(m.inputs[0], [-1, -1, -1.05])

    try:
        report = mn.convert(source).verify()
    finally:
        mn.remove_rule("off_in_the_last_channel")
    assert report.outputs[0].error < 1e-4
    assert "channel 2 on axis 1" in report.outputs[0].detail
    assert report.fault.rule == "off_in_the_last_channel"


def test_one_dead_logit_among_thousands_is_found():
    weights = normal(5000, 16)
    dead = weights * (np.arange(5000) != 77)[:, None]
    sound, wrong = (linear(w, then=rounded_to(0.01)) for w in (weights, dead))
    assert mn.compare(linear(weights), sound, normal(32, 16)).ok
    assert "channel 77" in str(mn.compare(linear(weights), wrong, normal(32, 16)))


def shared_offset_logits():
    weights = normal(200, 32) / 6
    weights[:, 0] = 300
    return linear(weights)


def test_logits_that_share_an_offset_fool_neither_verify_nor_damage():
    source, samples = as_file(shared_offset_logits()), normal(128, 32, seed=1)
    with pytest.warns(RuntimeWarning, match="Quantising"):
        result = mn.convert(source, quantize="int8", calibration=normal(128, 32, seed=2))
    (want,), (got,) = run_onnx(source, [samples]), run_tflite(bytes(result), [samples])
    agreement = np.mean(want.argmax(1) == got.argmax(1))
    report = result.verify(samples)
    assert agreement < 0.5 and report.verdict == "differs"
    assert report.outputs[0].top1_agreement == pytest.approx(agreement)
    assert result.damage().snr.iloc[-1] < 10


def test_min_snr_is_reached_in_what_varies():
    source, samples = as_file(shared_offset_logits()), normal(128, 32, seed=1)
    result = mn.convert(source, quantize="int8", calibration=samples, min_snr=20)
    (want,), (got,) = run_onnx(source, [samples]), run_tflite(bytes(result), [samples])
    assert np.mean(want.argmax(1) == got.argmax(1)) > 0.8


@pytest.mark.parametrize("ends_in_softmax", [True, False])
def test_class_scores_show_their_agreement_and_divergence(ends_in_softmax):
    weights, samples = normal(10, 8), normal(50, 8, seed=1)
    others = weights + 0.3 * normal(10, 8, seed=2)
    then = (lambda b, y: b.softmax(y)) if ends_in_softmax else (lambda b, y: y)
    report = mn.compare(linear(weights, then=then), linear(others, then=then), samples)
    p, q = (np.exp(samples.astype(float) @ w.T) for w in (weights, others))
    p, q = p / p.sum(1, keepdims=True), q / q.sum(1, keepdims=True)
    row, agreement = report.table().iloc[0], np.mean(p.argmax(1) == q.argmax(1))
    assert row.top1_agreement == pytest.approx(agreement)
    assert row.kl_divergence == pytest.approx((p * np.log(p / q)).sum(1).mean(), rel=1e-3)
    assert f"top-1 agreement {agreement:.1%}, KL divergence {row.kl_divergence:.2g}" in str(report)


def test_an_output_that_is_no_class_score_shows_neither():
    report = mn.convert(linear(normal(5, 8), then=lambda b, y: b.tanh(y))).verify()
    assert report.ok and "top-1" not in str(report)


def test_sharp_logits_that_pick_other_classes_fail_at_a_fair_ratio():
    def coarse(b, y):
        return rounded_to(6.0, "int8")(b, y)

    weights = normal(300, 16) * 3
    report = mn.compare(linear(weights), linear(weights, then=coarse), normal(200, 16, seed=1))
    assert report.outputs[0].snr > 15
    assert report.verdict == "differs" and "it picks other classes" in str(report)


def test_saturation_is_a_fault_on_real_samples_but_not_on_random_ones():
    """Calibration has one active feature at a time, and random inputs have all of them."""
    weights = np.abs(normal(4, 3)) + np.float32(0.2)
    source = as_file(linear(weights))
    calibration = np.concatenate([np.eye(3) * level for level in np.linspace(0, 1, 20)])
    result = mn.convert(source, quantize="int8", calibration=calibration)
    assert mn.compare(source, bytes(result)).verdict in ("match", "inconclusive")
    report = result.verify(np.random.default_rng(0).random((50, 3)))
    assert report.verdict == "differs" and "past their calibrated ranges" in str(report)


def test_samples_that_use_little_of_the_calibrated_ranges_are_no_fault():
    result = mn.convert(linear(normal(6, 8)), quantize="int8", calibration=normal(200, 8, seed=1))
    report = result.verify(normal(20, 8, seed=2) / 6)
    assert report.ok and report.outputs[0].snr < 25


def test_a_channel_with_a_large_offset_is_not_taken_for_a_mask():
    weights = normal(3, 8)
    negated = weights * np.array([[-1], [1], [1]], "float32")
    source, same, wrong = (linear(w, [4e5, 0, 0]) for w in (weights, weights, negated))
    assert mn.compare(source, as_file(same)).ok
    assert "channel 0" in mn.compare(source, as_file(wrong), normal(20, 8)).outputs[0].detail


def test_an_output_that_is_constant_by_design_can_match():
    def model(table):
        b = mn.Builder()
        x = b.input("x", "float32", [2, 3])
        return b.graph({"y": b.tanh(x), "classes": b.const(table)})

    assert mn.convert(model([4, 5, 6])).verify().ok
    assert mn.compare(model([4, 5, 6]), model([4, 5, 7])).verdict == "differs"


def test_a_runtimes_approximate_sigmoid_is_no_fault():
    source = as_file(linear(normal(1, 8) / 9, -9, lambda b, y: b.sigmoid(y)))
    assert mn.convert(source).verify(list(normal(20, 1, 8))).verdict != "differs"


def test_the_ratio_does_not_depend_on_how_rows_arrive():
    want = 1000 + normal(60, 7)
    got = want + 0.1 * normal(60, 7, seed=1)
    whole, piecemeal = Noise().add(want, got, [1]), Noise()
    for rows in np.split(np.arange(60), [1, 2, 30]):
        piecemeal.add(want[rows], got[rows], [1])
    assert piecemeal.snr == pytest.approx(whole.snr, abs=0.01)
    assert whole.snr == pytest.approx(20, abs=1)
    assert whole.ratios()["whole"].snr == pytest.approx(80, abs=1)


def test_the_headline_says_when_the_import_was_not_checked():
    graph = mn.load(examples.digits_onnx())
    report = mn.compare(graph, mn.convert(graph))
    assert report.ok and not report.is_import_checked
    assert str(report).startswith("The outputs match, but the import was not checked.")
    assert "the import was not checked" in svg_of(report)
    assert "import" not in mn.convert(graph).verify().headline
    assert "import" not in mn.convert(linear(normal(2, 3))).verify().headline
