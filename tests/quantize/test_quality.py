"""The methods that lower the noise, and the guards against a ruined output."""

import numpy as np
import pytest

import moco_nb as mn
from moco_nb.canonical import interpreter
from tests.quantize.networks import (
    between,
    decibels,
    draws,
    float_kernels,
    network,
    quantized,
    snr,
)
from tests.support import RUN, run_tflite


def uneven(b, x):
    sizes = np.geomspace(1, 30, 8).astype("float32")
    return b.layer(b.mul(b.relu(b.mul(b.layer(x), 1 / sizes)), sizes))


def saturating(b, x):
    return b.sigmoid(b.mul(b.layer(x), 60.0))


def correlated(b, x):
    return b.linear(b.linear(b.linear(x, 3), 64))


@pytest.mark.parametrize(
    ("skipped", "body", "mode"),
    [
        (["equalize_channels"], uneven, "int8"),
        (["choose_ranges"], saturating, "int8"),
        (["compensate_rounding"], correlated, "int16x8"),
    ],
)
def test_each_method_lowers_the_noise(skipped, body, mode):
    graph = network(body)
    without = quantized(graph, mode, skip_passes=skipped)
    assert snr(quantized(graph, mode), graph) > snr(without, graph) + 2


def test_bias_correction_removes_the_mean_error():
    graph = network(lambda b, x: b.linear(b.add(b.abs(x), 30.0)), [16, 64])
    without = quantized(graph, "int16x8", skip_passes=["correct_biases", "correct_drift"])
    for skipped in ("correct_biases", "correct_drift"):
        alone = quantized(graph, "int16x8", skip_passes=[skipped])
        assert snr(alone, graph) > snr(without, graph) + 10


def boxes_and_scores(b, x):
    boxes, scores = b.mul(b.sigmoid(b.linear(x, 4)), 640.0), b.sigmoid(b.linear(x, 2))
    return b.transpose(b.concat([boxes, scores], 1), (1, 0))


def one_layer_for_both(b, x):
    return b.transpose(b.mul(b.linear(x, 6), np.float32([640] * 4 + [1] * 2)), (1, 0))


@pytest.mark.parametrize("to", ["tflite", "onnx"])
@pytest.mark.parametrize("body", [boxes_and_scores, one_layer_for_both])
def test_scores_survive_beside_coordinates(body, to):
    graph = network(body, [16, 8])
    (x,) = draws(graph, 1, seed=2)
    (got,), (want,) = RUN[to](bytes(quantized(graph, to=to)), [x]), interpreter.run(graph, [x])
    assert decibels(got[4:], want[4:]) > 35
    with pytest.raises(mn.Unsupported, match=r"\((Concat|Dense)\).*erase.*Leave io_dtype= out"):
        quantized(graph, to=to, io_dtype="int8")


def test_a_softmax_too_flat_for_int8_stays_float():
    graph = network(lambda b, x: b.softmax(b.linear(x, 1000)), [1, 8])
    result = quantized(graph)
    assert float_kernels(result) == ["SOFTMAX"] and "would round away" in result.notes[0]
    assert snr(result, graph) > 30


def cancelling(b, x):
    """The last layers need a small difference between two large tensors."""
    x = b.layer(b.relu(b.layer(x)))
    large = b.mul(b.tanh(x), 3000.0)
    return b.linear(b.relu(b.linear(b.sub(b.add(large, x), large))))


def test_a_ruined_output_is_announced_and_the_table_shows_where():
    with pytest.warns(RuntimeWarning, match="signal-to-noise ratio of .*lost at 'relu_1'"):
        result = quantized(network(cancelling))
    assert any("min_snr=" in note for note in result.notes)
    table = result.damage()
    assert list(table[table.snr < 20].node) == ["relu_1", "y"]


def test_erased_channels_are_announced():
    graph = network(lambda b, x: b.abs(b.transpose(boxes_and_scores(b, x), (1, 0))), [16, 8])
    with pytest.warns(RuntimeWarning, match="erases channel [45] of 'y'"):
        quantized(graph)


def test_min_snr_raises_few_layers_and_lists_them():
    graph = network(cancelling)
    result = quantized(graph, min_snr=25)
    assert snr(result, graph) > 24
    raised = float_kernels(result)
    assert "CONV_2D" not in raised and len(raised) <= 3
    assert any("min_snr=25" in note and "'add'" in note for note in result.notes)


def test_min_snr_that_is_met_changes_nothing_and_one_out_of_reach_is_refused():
    graph = network(between(lambda b, x: b.relu(x)))
    assert bytes(quantized(graph, min_snr=10)) == bytes(quantized(graph))
    with pytest.raises(mn.Unsupported, match="out of reach"):
        quantized(graph, min_snr=80, io_dtype="int8")


@pytest.mark.parametrize("bits", [8, 4])
def test_learned_ranges_need_no_calibration(bits):
    def trained(b, x):
        def rounded(x, scale, zero, levels=(0, 2**bits - 1)):
            return b.fake_quant(x, mn.Quantization((scale * 2 ** (8 - bits),), (zero,)), levels)

        top = 2 ** (bits - 1)
        x = rounded(x, 0.02, top)
        for outputs, zero in ((8, 0), (5, top)):
            weights = rounded(b.weights(outputs, 3, 3, x.shape[-1]), 0.004, 0, (1 - top, top - 1))
            x = b.conv(x, weights, b.const(np.zeros(outputs, "float32")))
            x = rounded(x if zero else b.relu(x), 0.0131, zero)
        return x

    graph = network(trained)
    result = mn.convert(graph, quantize="int8")
    assert not float_kernels(result)
    (x,) = draws(graph, 1, seed=2)
    (got,), (want,) = run_tflite(bytes(result), [x]), interpreter.run(graph, [x])
    assert want.std() > 0.1 and np.isclose(got, want, atol=1e-5).mean() > 0.97


def test_dead_channels_and_huge_biases():
    def body(b, x):
        weights = b.weights(4, 8).array * np.float32([[0], [1e-12], [1], [1]])
        return b.linear(b.dense(x, b.const(weights), b.const([0.0, 2.0, 0.0, -1.0])))

    graph = network(body, [16, 8])
    result = quantized(graph)
    assert not float_kernels(result) and snr(result, graph) > 35


def test_samples_that_are_all_zero_still_give_a_file_that_runs():
    graph = network(lambda b, x: b.dense(x, b.weights(4, 8)), [2, 8])
    result = quantized(graph, calibration=[np.zeros((2, 8))])
    assert not run_tflite(bytes(result), [np.zeros((2, 8), "float32")])[0].any()


def test_bias_correction_is_dropped_where_it_would_ruin_the_output_further():
    """The first row is rounded to zero, and its reciprocal makes all of the mean error."""

    def body(b, x):
        spike = b.div(1.0, b.add(b.relu(x), 1e-3))
        return b.sin(b.slice_axis(b.linear(spike), 0, 1, 16))

    graph = network(body, [16, 8])
    samples = [np.random.default_rng(seed).uniform(50, 90, (16, 8)) for seed in range(8)]
    for x in samples:
        x[0] = 1e-3
    with pytest.warns(RuntimeWarning):
        results = [
            quantized(graph, calibration=samples, skip_passes=s) for s in ((), "correct_drift")
        ]
    assert bytes(results[0]) == bytes(results[1])
    assert any("is left alone" in each.text for _, each in results[0].history.decisions())
