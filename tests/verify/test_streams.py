"""A model with state is called several times in a row, and fed its own state."""

import numpy as np
import pytest

import moco_nb as mn
from tests.support import sample

FRAMES = sample((20, 1, 6), low=-1, high=1)
STATE = {"state": {"total": "total_next"}, "first_state": {"total": np.zeros((1, 6), "float32")}}


def accumulator(decay=0.8, grids=None):
    """With `grids`, the state goes in as int8 on the first, and comes out on the second."""
    b = mn.Builder()
    x = b.input("x", "float32", [1, 6])
    total = b.input("total", "int8" if grids else "float32", [1, 6])
    state = STATE
    if grids:
        total.type = mn.TensorType.of("int8", (1, 6), mn.Quantization((grids[0],), (0,)))
        total, state = (
            b.dequantize(total),
            STATE | {"first_state": {"total": np.zeros((1, 6), "int8")}},
        )
    following = b.add(b.mul(total, decay), x)
    y = b.neg(following)
    if grids:
        following = b.quantize(following, "int8", mn.Quantization((grids[1],), (0,)))
    return b.graph({"y": y, "total_next": following}).replace(**state)


@pytest.mark.parametrize("to", ["tflite", "onnx"])
def test_a_fault_that_needs_a_state_shows_from_the_second_call(to):
    sound, wrong = (mn.convert(accumulator(decay), to=to) for decay in (0.8, 0.7))
    for samples in (None, FRAMES):
        assert mn.compare(accumulator(), sound, samples).ok
        assert mn.compare(accumulator(), wrong, samples).verdict == "differs"
    assert "20 consecutive inputs" in str(sound.verify(FRAMES))


def test_integer_state_goes_back_as_it_came_out():
    sound, mismatched = (mn.convert(accumulator(grids=(0.03, out))) for out in (0.03, 0.06))
    assert mn.compare(accumulator(), sound, FRAMES).ok
    assert mn.compare(accumulator(), mismatched, FRAMES).verdict == "differs"


def test_samples_that_bring_their_state_are_separate_calls():
    report = mn.convert(accumulator()).verify({"x": FRAMES, "total": FRAMES[::-1]})
    assert report.ok and report.runs == "20 given inputs"


def test_a_sample_that_fits_as_it_is_keeps_its_batch_with_its_state():
    b = mn.Builder()
    x, total = b.input("x", "float32", ["n", 6]), b.input("total", "float32", [2, "n", 6])
    graph = b.graph({"y": b.tanh(x), "total_next": b.add(total, x)})
    graph = graph.replace(**STATE | {"first_state": {"total": np.zeros((2, 1, 6), "float32")}})
    report = mn.convert(graph).verify({"x": sample([5, 6]), "total": sample([2, 5, 6])})
    assert report.ok and report.runs == "1 given input"


def test_labels_score_a_stream_without_its_state():
    totals = np.zeros((21, 1, 6))
    for i, frame in enumerate(FRAMES):
        totals[i + 1] = 0.8 * totals[i] + frame
    (quality,) = (
        mn.convert(accumulator()).verify(FRAMES, labels=1 - totals[1:], metric="mae").quality
    )
    assert quality.after.value == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("to", ["tflite", "onnx"])
@pytest.mark.parametrize("io_dtype", [None, "int8"])
def test_a_calibrated_state_survives_calls_in_a_row(to, io_dtype):
    result = mn.convert(
        accumulator(), to=to, quantize="int8", calibration=FRAMES, io_dtype=io_dtype
    )
    for report in (result.verify(), result.verify(FRAMES)):
        assert report.ok and report.outputs[0].snr > 25, report
