import subprocess
import sys

import numpy as np
import pytest

import moco_nb as mn
from moco_nb import examples
from tests.quantize.networks import float_kernels
from tests.support import RUN, run_onnx, run_tflite

IMAGES, LABELS = examples.digits_samples()
CALIBRATION = examples.digits_calibration()
ONE_IMAGE = {"images": [1, 8, 8, 1]}


def accuracy(scores):
    return np.mean(np.reshape(scores, (-1, 10)).argmax(axis=1) == LABELS)


def int8(to="tflite", **keywords):
    return mn.convert(examples.digits(), to, quantize="int8", calibration=CALIBRATION, **keywords)


@pytest.fixture(scope="module")
def float_scores():
    return run_onnx(examples.digits_onnx().read_bytes(), [IMAGES.transpose(0, 3, 1, 2)])[0]


def test_both_files_hold_one_accurate_network(float_scores):
    (scores,) = run_tflite(bytes(mn.convert(examples.digits())), [IMAGES])
    np.testing.assert_allclose(scores, float_scores, atol=1e-5)
    assert accuracy(scores) > 0.98
    assert not {image.tobytes() for image in IMAGES} & {image.tobytes() for image in CALIBRATION}


def test_the_demonstration_converts_and_verifies(tmp_path):
    command = [sys.executable, "-m", "moco_nb.examples"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    (scores,) = run_tflite((tmp_path / "digits.tflite").read_bytes(), [IMAGES])
    assert f"{accuracy(scores):.1%}" in done.stdout


@pytest.mark.parametrize("to", ["tflite", "onnx"])
@pytest.mark.parametrize("mode", ["float16", "dynamic", "int8", "int16x8"])
def test_accuracy_holds(mode, to, float_scores):
    calibration = CALIBRATION if mode.startswith("int") else None
    result = mn.convert(examples.digits(), to, quantize=mode, calibration=calibration)
    assert accuracy(RUN[to](bytes(result), [IMAGES])) > accuracy(float_scores) - 0.005


def test_int8_runs_in_onert(float_scores):
    pytest.importorskip("onert")
    result = int8("circle", inputs={"images": [50, 8, 8, 1]})
    assert not float_kernels(result)
    scores = [RUN["circle"](bytes(result), [batch]) for batch in np.split(IMAGES, 10)]
    assert accuracy(scores) > accuracy(float_scores) - 0.005


def test_int8_runs_on_a_microcontroller_runtime(float_scores):
    micro = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    runtime = micro.Interpreter.from_bytes(bytes(int8(inputs=ONE_IMAGE)))
    scores = []
    for image in IMAGES:
        runtime.set_input(image[None], 0)
        runtime.invoke()
        scores.append(runtime.get_output(0))
    assert accuracy(scores) > accuracy(float_scores) - 0.005


@pytest.mark.parametrize("to", ["tflite", "onnx"])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_integer_inputs_and_outputs(dtype, to, float_scores):
    mode = "int16x8" if dtype == "int16" else "int8"
    result = mn.convert(
        examples.digits(), to, quantize=mode, calibration=CALIBRATION, io_dtype=dtype
    )
    graph = result.stages["quantized"]
    x, y = (value.type.quantization for value in (*graph.inputs, *graph.outputs))
    limits = np.iinfo(dtype)
    given = np.clip(np.rint(IMAGES / x.scale) + x.zero_point, limits.min, limits.max).astype(dtype)
    (scores,) = RUN[to](bytes(result), [given])
    assert scores.dtype == dtype
    assert np.abs((scores.astype(float) - y.zero_point) * y.scale - float_scores).max() < 0.05


def test_samples_may_have_the_source_layout_or_the_new_one():
    keywords = {"quantize": "int8", "io_layout": "nhwc"}
    files = {
        bytes(mn.convert(examples.digits_onnx(), calibration=samples, **keywords))
        for samples in (CALIBRATION, CALIBRATION.transpose(0, 3, 1, 2))
    }
    (model,) = files
    assert accuracy(run_tflite(model, [IMAGES])) > 0.98
