"""Each builtin, read from a file, means what it means in LiteRT."""

import numpy as np
import pytest

import moco_nb as mn
from moco_nb.canonical import interpreter
from tests.support import assert_close, op_names, run_onnx, run_tflite
from tests.tflite_import.cases import FLOAT_CASES, HYBRID_CASES, QUANTIZED_CASES, case_id


def assert_within_steps(got, want, case):
    """Integer kernels round on the way, and those for 16 bits interpolate in tables."""
    steps = 8 if case.op in ("SOFTMAX", "LOGISTIC", "TANH") and want[0].dtype == "int16" else 1
    for actual, expected in zip(got, want, strict=True):
        assert actual.dtype == expected.dtype
        assert len(np.unique(expected)) > 2
        np.testing.assert_allclose(
            actual, expected, rtol=1e-6, atol=steps * (expected.dtype.kind != "f")
        )


@pytest.mark.parametrize("case", FLOAT_CASES, ids=case_id)
def test_float_operator(case):
    file = case.file()
    want = run_tflite(file, case.feeds)
    graph = mn.load(file, constants=mn.load(file).metadata.get("first_state"))
    assert op_names(graph) == [case.op]
    assert [value.dtype for value in graph.outputs] == [array.dtype.name for array in want]
    assert_close(interpreter.run(graph, case.feeds), want)
    assert_close(run_onnx(bytes(mn.convert(graph, to="onnx")), case.feeds), want)
    assert_close(run_tflite(bytes(mn.convert(file, to="tflite")), case.feeds), want)


@pytest.mark.parametrize("case", QUANTIZED_CASES, ids=case_id)
def test_quantized_operator(case):
    file = case.file()
    want = run_tflite(file, case.feeds)
    assert_within_steps(interpreter.run(mn.load(file), case.feeds), want, case)
    assert_within_steps(run_onnx(bytes(mn.convert(file, to="onnx")), case.feeds), want, case)
    same = mn.convert(file, to="tflite")
    assert op_names(same.graph) == [case.op]
    assert_close(run_tflite(bytes(same), case.feeds), want, 0)


@pytest.mark.parametrize("case", QUANTIZED_CASES, ids=case_id)
def test_quantized_operator_is_an_integer_kernel_again_after_canonical(case):
    file = case.file()
    result = mn.convert(file, to="tflite", skip_passes="keep_operators")
    inner = [
        v.dtype
        for node in result.graph.nodes
        for v in node.outputs
        if v not in result.graph.outputs
    ]
    assert "float32" not in inner
    assert_within_steps(run_tflite(bytes(result), case.feeds), run_tflite(file, case.feeds), case)


@pytest.mark.parametrize("case", HYBRID_CASES, ids=case_id)
def test_hybrid_operator_keeps_int8_weights(case):
    file = case.file()
    want = run_tflite(file, case.feeds)
    result = mn.convert(file, to="onnx")
    assert "int8" in {value.dtype for value in result.graph.constants}
    assert_close(run_onnx(bytes(result), case.feeds), want, 0.02)  # LiteRT rounds the input too
    assert_close(run_tflite(bytes(mn.convert(file, to="tflite")), case.feeds), want, 0)
