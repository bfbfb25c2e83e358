"""The phase and the logarithm of a spectrum, on signals that lack most frequencies."""

import numpy as np
import pytest

import moco_nb as mn
from tests.numerics.support import assert_like_onnxruntime, onnx_model, results
from tests.support import op_names, run_onnx, sample

PHASE = "tangent = Div(imag, real) y = Atan(tangent)"
POWER = "power = ReduceSumSquare(spectrum, last)"


def spectrogram(ending, signals, length=20):
    parts = "real, imag = Split<axis=3, num_outputs=2>(spectrum)"
    body = f"spectrum = STFT(x, hop, window) {parts} {ending}"
    window = np.sin(np.pi * np.arange(length) / length).astype("float32") ** 2
    return onnx_model(body, {"x": signals}, hop=length // 2, window=window, last=[3], tiny=1e-6)


@pytest.mark.parametrize("length", [12, 16, 20])
@pytest.mark.parametrize("ending", [PHASE, f"{POWER} y = Log(power)"])
def test_steady_signals_stay_finite(ending, length):
    levels = sample([200, 1], low=-0.5, high=0.5)
    signals = np.concatenate(
        [levels * np.ones(60), levels * (-1) ** np.arange(60)], dtype="float32"
    )
    model = spectrogram(ending, signals, length)
    is_finite = np.isfinite(run_onnx(model, [signals])[0])
    assert is_finite.mean() > 0.5
    for runtime, got in results(model, [signals]):
        assert np.isfinite(got[is_finite]).all(), runtime


def test_the_floor_is_below_the_rounding_of_quiet_signals():
    signals = sample([2, 60]) * np.float32([[1], [1e-12]])
    assert_like_onnxruntime(spectrogram(f"{POWER} y = Log(power)", signals), {"x": signals})


def test_silence_gives_exact_zeros():
    signals = np.zeros([1, 60], "float32")
    model = spectrogram(f"{POWER} level = Log(power) y = IsInf(level)", signals)
    for runtime, got in results(model, [signals]):
        assert got.all(), runtime


def test_a_spectrum_with_an_epsilon_costs_nothing_more():
    model = spectrogram(f"{POWER} safe = Add(power, tiny) y = Log(safe)", sample([1, 60]))
    assert "ABS" not in op_names(mn.convert(model).graph)


@pytest.mark.parametrize("length", [12, 20, 400])
def test_real_bins_fall_on_onnxruntimes_side_of_the_branch_cut(length):
    """Their imaginary parts are rounding errors, whose sign makes a phase pi or -pi."""
    signals = sample([30, 4 * length], low=-0.2, high=0.2) + sample([30, 1], seed=1)
    model = spectrogram("y = Sign(imag)", signals, length)
    want = run_onnx(model, [signals])[0][:, :, [0, -1]]
    for runtime, got in results(model, [signals]):
        assert (got[:, :, [0, -1]] == want).mean() > 0.9, runtime
