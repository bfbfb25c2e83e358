"""verify() passes no fault that harms a trained network, and passes the sound results."""

import functools
import random

import pytest

import moco_nb as mn
from tests.verify import planting, trained

NETWORKS = "bundled", "autoencoder", "regressor", "attention"
TARGETS = "tflite", "onnx"
MODES = None, "int8", "int16x8", "dynamic", "float16"
FAULTS_EACH = 6
"""For each network, target and mode, which makes 240."""


@functools.cache
def network_named(name):
    return trained.bundled() if name == "bundled" else getattr(trained, name)(seed=0)


def reports(network, result):
    """With no samples, with real ones, and as a file from an unknown converter."""
    return (
        result.verify(),
        result.verify(network.held_out[:64]),
        mn.compare(network.source, bytes(result)),
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize("name", NETWORKS)
def test_no_fault_that_matters_passes(name, to, mode):
    network = network_named(name)
    calibration = network.calibration if mode in ("int8", "int16x8") else None
    result = mn.convert(network.source, to=to, quantize=mode, calibration=calibration)
    assert network.loss(result) < network.blind_loss / 2
    for report in reports(network, result):
        assert report.ok, report

    faults = planting.faults_that_matter(network, result, random.Random(f"{name} {to} {mode}"))
    for _ in range(FAULTS_EACH):
        description, faulty = next(faults)
        for report in reports(network, faulty):
            assert not report.ok, f"{description}\n{report}"
