"""verify() passes no fault that harms a trained network, and passes the sound results."""

import functools
import random

import pytest

import moco_nb as mn
from tests.verify import planting, trained

NETWORKS = "bundled", "autoencoder", "regressor", "attention"
TARGETS = "tflite", "onnx"
MODES = None, "int8", "int16x8", "dynamic", "float16"
FAULTS_EACH = 5
"""For each network, target and mode, which makes 200."""


@functools.cache
def network_named(name):
    return trained.bundled() if name == "bundled" else getattr(trained, name)(seed=0)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize("name", NETWORKS)
def test_no_fault_that_matters_passes(name, to, mode):
    network = network_named(name)
    calibration = network.calibration if mode in ("int8", "int16x8") else None
    result = mn.convert(network.source, to=to, quantize=mode, calibration=calibration)
    assert network.loss(result) < network.blind_loss / 2
    samples = network.held_out[:64]
    assert result.verify().ok and result.verify(samples).ok
    # Without the result, nothing is known of the samples that calibrated it.
    allowed = {"match"} if calibration is None else {"match", "inconclusive"}
    assert mn.compare(network.source, bytes(result)).verdict in allowed

    faults = planting.faults_that_matter(network, result, random.Random(f"{name} {to} {mode}"))
    for turn in range(FAULTS_EACH):
        description, faulty = next(faults)
        reports = [faulty.verify(), faulty.verify(samples)]
        # Random inputs alone cannot show that a range is too narrow for real ones.
        if turn == 0 and not description.startswith("wrong_activation_scale"):
            reports.append(mn.compare(network.source, bytes(faulty)))
        for report in reports:
            assert not report.ok, f"{description}\n{report}"
