"""What keeps calibration quick does not change its results."""

import pickle

import numpy as np
import pytest

import moco_nb as mn
from moco_nb.canonical import interpreter
from moco_nb.quantize.running import FloatRuns
from tests.quantize.networks import between, draws, network, quantized, snr
from tests.support import assert_close

LARGE = network(between(lambda b, x: b.gelu(b.layer(b.relu(x), groups=8))), [1, 360, 350, 4])


@pytest.fixture
def runs(monkeypatch):
    calls, run = [], interpreter.run
    monkeypatch.setattr(interpreter, "run", lambda *given: calls.append(1) or run(*given))
    return calls


def test_onnxruntime_shows_the_same_tensors_as_numpy(runs):
    run, feed, first, second = FloatRuns(LARGE), draws(LARGE, 1, seed=0), {}, {}
    assert_close(run(feed, first.__setitem__), run(feed, second.__setitem__))
    assert len(runs) == 1 and first.keys() == second.keys()
    assert_close([second[value] for value in first], list(first.values()))


def test_a_large_model_is_quantised_well_and_always_alike():
    samples = draws(LARGE, 4, seed=1)
    result = quantized(LARGE, calibration=samples)
    assert snr(result, LARGE, 1) > 25
    assert bytes(result) == bytes(quantized(LARGE, calibration=samples))


def test_the_damage_is_measured_once_when_it_is_first_read(runs):
    result = quantized(network(between(lambda b, x: b.relu(x))))
    runs.clear()
    table = result.damage()
    assert runs and 25 < table.snr.min() < 60
    runs.clear()
    assert table.equals(result.damage()) and not runs
    damage = result.stages["quantized"].calibration.damage
    assert [row.snr for row in pickle.loads(pickle.dumps(damage))] == list(table.snr)


def test_gelu_of_a_large_array_is_as_exact_as_of_a_small_one():
    x = np.concatenate([np.linspace(-14, 14, 70001), [0, 1e-20, 3e38, -3e38]]).astype("float32")
    got, want = (
        interpreter.run(network(lambda b, x: b.gelu(x), x.shape, dtype), [x.astype(dtype)])[0]
        for dtype in ("float32", "float64")
    )
    np.testing.assert_allclose(got, want, rtol=2e-6, atol=1e-7)


def test_a_sample_that_onnxruntime_cannot_run_is_named():
    def body(b, x):
        return b.layer(b.reshape(b.layer(x), [1, 360, -1, 8]))

    samples = [np.ones((1, height, 1001, 4), "float32") for height in (360, 360, 7)]
    with pytest.raises(mn.UsageError, match="calibration sample 2"):
        quantized(network(body, [1, "height", 1001, 4]), calibration=samples)
