"""Task quality on labelled samples, checked against figures computed here."""

import numpy as np
import pytest

import moco_nb as mn
from moco_nb import examples
from tests.support import run_tflite
from tests.verify.models import one_op
from tests.verify.test_display import svg_of

RANDOM = np.random.default_rng(0)
IMAGES, DIGITS = examples.digits_samples()
SCORES = RANDOM.normal(size=(60, 8)).astype("float32")
CLASSES = np.where(RANDOM.random(60) < 0.7, SCORES.argmax(1), RANDOM.integers(8, size=60))


def scaled(factor, *shape):
    return one_op(lambda b, x: b.mul(x, np.asarray(factor, "float32")), shape or ["n", 8])


def quality(samples, labels, metric=None, models=None):
    (found,) = mn.compare(*models or [scaled(2)] * 2, samples, labels=labels, metric=metric).quality
    return found


def test_accuracy_before_and_after_quantising():
    calibration = examples.digits_calibration()
    result = mn.convert(
        examples.digits_onnx(), io_layout="nhwc", quantize="int8", calibration=calibration
    )
    report = result.verify(IMAGES, labels=DIGITS)
    (found,) = report.quality
    accuracy = np.mean(run_tflite(bytes(result), [IMAGES])[0].argmax(1) == DIGITS)
    assert report.ok and (found.metric, found.samples) == ("accuracy", 500)
    assert found.after.value == pytest.approx(accuracy)
    assert found.after.low < accuracy < found.after.high <= 1
    assert found.change.low < 0 < found.change.high
    for text in (str(report), svg_of(report)):
        assert f"{accuracy:.1%} ({found.after.low:.1%} to" in text and "top-1 agreement" in text
    assert report.table().after[0] == found.after.value


def test_the_intervals_of_a_proportion_are_the_published_ones():
    """Newcombe (1998) gives 0.2553 to 0.3662 as Wilson's interval for 81 of 263."""
    scores = np.tile(np.eye(8, dtype="float32")[0], (263, 1))
    found = quality(scores, np.arange(263) >= 81)
    assert found.before == pytest.approx((81 / 263, 0.2553, 0.3662), abs=1e-4)


def test_each_named_metric():
    logits = 2 * SCORES.astype(float)
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(60), CLASSES]
    is_in_top5 = (np.argsort(-logits)[:, :5] == CLASSES[:, None]).any(1)
    for metric, labels, expected in [
        (None, CLASSES, np.mean(SCORES.argmax(1) == CLASSES)),
        (None, np.eye(8)[CLASSES], np.mean(SCORES.argmax(1) == CLASSES)),
        ("top5", CLASSES, is_in_top5.mean()),
        ("cross_entropy", CLASSES, losses.mean()),
        ("perplexity", CLASSES, np.exp(losses.mean())),
        (None, SCORES, np.mean(SCORES**2)),
        ("rmse", SCORES, np.mean(SCORES**2) ** 0.5),
        ("mean_absolute_error", SCORES, np.abs(SCORES).mean()),
    ]:
        found = quality(SCORES, labels, metric)
        assert found.before.value == found.after.value == pytest.approx(expected)
        assert found.before.low < found.before.value < found.before.high


def test_probabilities_and_their_logits_have_one_perplexity():
    models = [one_op(lambda b, x: b.softmax(b.mul(x, 2)), ["n", 8])] * 2
    expected = quality(SCORES, CLASSES, "perplexity").before
    assert quality(SCORES, CLASSES, "perplexity", models).before == pytest.approx(
        expected, rel=1e-4
    )


@pytest.mark.parametrize("build", [lambda b, x: b.sigmoid(x), lambda b, x: b.mul(x, 3)])
def test_a_single_score_is_a_binary_classifier(build):
    labels = (SCORES[:, 0] > 0.3).astype(int)
    found = quality(SCORES[:, :1], labels, models=[one_op(build, ["n", 1])] * 2)
    assert found.before.value == np.mean((SCORES[:, 0] > 0) == labels)


def test_labels_in_every_form(tmp_path):
    np.save(tmp_path / "labels.npy", CLASSES)
    np.savez(tmp_path / "labels.npz", CLASSES)
    expected, batches = quality(SCORES, CLASSES), [10, 25, 26]
    for samples, labels in [
        (list(SCORES), CLASSES.tolist()),
        (iter(SCORES), iter(CLASSES)),
        (np.split(SCORES, batches), np.split(CLASSES, batches)),
        (np.split(SCORES, batches), CLASSES[:, None]),
        (SCORES, {"y": CLASSES}),
        (SCORES, tmp_path / "labels.npy"),
        (SCORES, str(tmp_path / "labels.npz")),
    ]:
        assert quality(samples, labels) == expected
    assert quality(SCORES, CLASSES, models=[scaled(2, 1, 8)] * 2) == expected
    assert quality(SCORES, CLASSES, models=[scaled(2, 8)] * 2) == expected
    assert quality(SCORES, CLASSES, models=[scaled(2, 7, 8)] * 2).samples == 56


def test_sequences_of_unequal_length_leave_out_negative_labels():
    tokens = np.where(np.arange(60) % 4, CLASSES, -100)
    samples, labels = (np.split(x, [9, 30]) for x in (SCORES, tokens))
    found = quality(samples, labels, "perplexity", [scaled(2, 1, "t", 8)] * 2)
    expected = quality(SCORES[tokens >= 0], tokens[tokens >= 0], "perplexity")
    assert found.samples == 3
    assert found.before.value == pytest.approx(expected.before.value)


def test_several_outputs_and_several_metrics():
    b = mn.Builder()
    x = b.input("x", "float32", ["n", 8])
    graph = b.graph({"class": b.softmax(x), "size": b.reduce_sum(x, [1]), "other": b.neg(x)})
    result, labels = mn.convert(graph), {"class": CLASSES, "size": SCORES.sum(1) + 1}
    report = result.verify(SCORES, labels=labels, metric={"class": ["accuracy", "top5"]})
    assert list(report.table().metric) == ["accuracy", "top5", "mse", ""]
    assert report.quality[2].after.value == pytest.approx(1)
    with pytest.raises(mn.UsageError, match="output name: labels"):
        result.verify(SCORES, labels=CLASSES)


def mean_error(labels, outputs):
    return np.abs(outputs - labels).mean()


def closeness(labels, outputs):
    return 1 / (1 + np.abs(outputs - labels))


@pytest.mark.parametrize("metric", ["mae", mean_error, closeness])
def test_a_significant_loss_fails_and_a_gain_does_not(metric):
    def report(factor, **keywords):
        models = scaled(1.1), scaled(factor)
        return mn.compare(*models, SCORES, labels=SCORES, metric=metric, min_snr=15, **keywords)

    assert report(1.2).verdict == "differs" and "significantly worse" in str(report(1.2))
    assert report(1.2, max_drop=2).ok
    assert report(1.1001).ok and report(1.0).ok


def test_a_loss_that_may_be_chance_does_not_fail():
    labels = SCORES.argmax(1)
    models = scaled(1), scaled([1] * 7 + [1.3])
    report = mn.compare(*models, SCORES, labels=labels, min_snr=5)
    assert report.ok and report.quality[0].change.value < -0.01


@pytest.mark.parametrize(
    ("samples", "keywords", "message"),
    [
        (None, {"labels": CLASSES}, "needs the samples"),
        (SCORES, {"metric": "mse"}, "needs labels="),
        (SCORES, {"labels": CLASSES[:50]}, "50 labels for 60 samples"),
        (SCORES, {"labels": CLASSES + 1}, "classes end at 7"),
        (SCORES, {"labels": CLASSES + 0.5}, "whole class numbers"),
        (SCORES, {"labels": ["cat"] * 60}, "class numbers"),
        (SCORES, {"labels": CLASSES * 0 - 1}, "every label is negative"),
        (SCORES, {"labels": CLASSES, "metric": "mse"}, "does not fit"),
        (SCORES, {"labels": SCORES, "metric": "accuracy"}, "not one-hot"),
        (SCORES, {"labels": CLASSES, "metric": "acuracy"}, "Did you mean 'accuracy'"),
        (SCORES, {"labels": CLASSES, "metric": lambda a, b: "good"}, "gave a str"),
        (SCORES, {"labels": {"z": CLASSES}}, "the outputs are"),
        (SCORES, {"labels": "absent.npy"}, "Cannot read"),
        (SCORES, {"labels": CLASSES, "max_drop": -1}, "max_drop= takes"),
    ],
)
def test_wrong_arguments(samples, keywords, message):
    with pytest.raises(mn.UsageError, match=message):
        mn.compare(scaled(2), scaled(2), samples, **keywords)


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_an_outputs_labels_may_be_a_file(save, tmp_path):
    result, x = mn.convert(one_op(lambda b, x: b.neg(x), ["n", 3])), np.eye(3, dtype="float32")
    save(tmp_path / "labels", -x)
    (path,) = tmp_path.iterdir()
    (error,) = result.verify(x, labels={"y": str(path)}, metric="mae").quality
    assert (error.samples, error.after.value) == (3, 0)
