"""Pruned weights stay zero, clustered ones stay clustered, and wide ones fit in memory."""

import tracemalloc

import numpy as np
import pytest

import moco_nb as mn
from moco_nb.passes.clusters import is_clustered
from tests.quantize.networks import network, quantized, snr

SHAPES = {"conv": (16, 3, 3, 32), "depthwise": (128, 3, 3, 1), "dense": (96, 64)}
CLUSTERS = 8


def normal(shape, seed=0):
    return np.random.default_rng(seed).normal(0, 0.1, shape).astype("float32")


def pruned(shape):
    weights = normal(shape)
    return weights * (np.abs(weights) > 0.07)


def clustered(shape, by_channel=False):
    members = np.random.default_rng(0).integers(CLUSTERS, size=shape).reshape(shape[0], -1)
    centres = normal((shape[0] if by_channel else 1, CLUSTERS), seed=1)
    return np.take_along_axis(centres, members, axis=1).reshape(shape)


def around(weights, before=None, after=None):
    """The layer has correlated inputs of uneven sizes, so every method has something to do."""

    def body(b, x):
        groups = len(weights) if weights.shape[-1] == 1 else 1
        x = b.relu(b.layer(x, weights.shape[-1] * groups, kernel=(1, 1)))
        x = x if before is None else b.mul(x, before)
        kernel = b.const(weights)
        x = b.dense(x, kernel) if weights.ndim == 2 else b.conv(x, kernel, groups=groups)
        x = x if after is None else b.add(b.mul(x, after), 0.1)
        return b.layer(b.relu(x), kernel=(1, 1))

    return network(body)


def stored_rows(result, weights):
    """The numbers in the file, with a row for each output, in any order within the row."""
    (found,) = [
        value.array
        for value in mn.load(bytes(result)).constants
        if value.dtype in ("int8", "uint8", "float16")
        and sorted(value.shape) == sorted(weights.shape)
    ]
    axis = found.shape.index(len(weights))
    rows = np.moveaxis(found, axis, 0).reshape(len(weights), -1).astype(float)
    return rows - 128 if found.dtype == "uint8" else rows


MODES = [("int8", "tflite"), ("int8", "onnx"), ("int16x8", "tflite"), ("dynamic", "tflite")]


@pytest.mark.parametrize(("mode", "to"), MODES)
@pytest.mark.parametrize("kind", SHAPES)
def test_zeros_stay_zero(kind, mode, to):
    weights = pruned(SHAPES[kind])
    graph = around(weights, after=normal(len(weights)) + 1)
    result = quantized(graph, mode, to)
    kept = weights if to == "tflite" or kind == "dense" else np.moveaxis(weights, -1, 1)
    assert not stored_rows(result, weights)[kept.reshape(len(kept), -1) == 0].any()
    assert snr(result, graph, 1) > 28


@pytest.mark.parametrize(("mode", "to"), MODES)
@pytest.mark.parametrize("how", ["plain", "by channel", "batch norm after", "scaled before"])
@pytest.mark.parametrize("kind", SHAPES)
def test_clusters_stay_clusters(kind, how, mode, to):
    weights = clustered(SHAPES[kind], how == "by channel")
    channels = max(weights.shape[-1], len(weights) * (kind == "depthwise"))
    before = normal(channels) + 1 if how == "scaled before" else None
    graph = around(weights, before, normal(len(weights)) * 9 if how == "batch norm after" else None)
    result = quantized(graph, mode, to)
    rows = stored_rows(result, weights)
    for row, original in zip(rows, weights):
        assert len(np.unique(row)) <= len(np.unique(original))
    assert how != "plain" or len(np.unique(rows)) <= CLUSTERS
    assert snr(result, graph, 1) > 28


def test_compensation_still_lowers_the_noise_of_pruned_weights():
    graph = network(lambda b, x: b.dense(b.linear(x, 64), b.const(pruned((32, 64)))))
    without = quantized(graph, "int16x8", keep_float=["dense"], skip_passes=["compensate_rounding"])
    assert snr(quantized(graph, "int16x8", keep_float=["dense"]), graph) > snr(without, graph) + 5


@pytest.mark.parametrize("shape", [(64, 4096), (512, 3, 3, 1), (32, 3, 3, 3)])
def test_weights_that_were_once_bfloat16_are_not_taken_for_clusters(shape):
    assert not is_clustered((normal(shape).view("uint32") & 0xFFFF0000).view("float32"))


def test_keeping_a_layer_in_float_does_not_undo_equalisation():
    def body(b, x):
        sizes = np.geomspace(1, 30, 8).astype("float32")
        return b.layer(b.mul(b.relu(b.mul(b.layer(x), 1 / sizes)), sizes))

    graph = network(body)
    assert snr(quantized(graph, keep_float=["y"]), graph) > snr(quantized(graph), graph)


@pytest.mark.parametrize("shape", [(4, 100_000), (100_000, 4)], ids=["inputs", "outputs"])
def test_a_very_wide_layer_takes_little_memory(shape):
    weights = normal(shape)
    graph = network(lambda b, x: b.dense(x, b.const(weights)), [1, shape[1]])
    tracemalloc.start()
    try:
        quantized(graph, calibration=(normal((1, shape[1]), seed) for seed in range(32)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 150e6
