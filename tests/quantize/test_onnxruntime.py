"""Every route to an 8-bit ONNX file is right on x86 without VNNI, and keeps its integer kernels.

valgrind offers its child AVX2 and nothing later, so the files run under it where it is installed.
"""

import pickle
import platform
import shutil
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import onnx
import onnx.numpy_helper
import onnx.parser
import pytest

import moco_nb as mn
from moco_nb.canonical import interpreter
from tests.support import run_onnx, run_tflite, sample

VALGRIND = shutil.which("valgrind")
CHILD = """
import pickle, sys
import onnxruntime

results = {}
for name, (model, x) in pickle.load(sys.stdin.buffer).items():
    for precision in "01":
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.add_session_config_entry("session.x64quantprecision", precision)
        try:
            session = onnxruntime.InferenceSession(model, options)
            results[name, precision] = session.run(None, {"x": x})[0]
        except Exception as error:
            results[name, precision] = str(error)
pickle.dump(results, sys.stdout.buffer)
"""
IMAGE = [1, 8, 8, 3]


class Case(NamedTuple):
    model: bytes
    x: np.ndarray
    want: np.ndarray
    kernels: tuple[str, ...] = ()


def layers(rounded=lambda b, x, span=1: x, stored=lambda b, w: w):
    """Each kind of layer, side by side. Large weights meet large activations, which saturates."""
    b, seeds = mn.Builder(), iter(range(99))

    def weights(*shape):
        return stored(b, b.const(sample(shape, low=-1, high=1, seed=next(seeds))))

    odd = rounded(b, b.input("x", "float32", IMAGE))
    x = rounded(b, b.concat([odd] * 8, 3))
    rows, shared = b.reshape(x, [64, 24]), weights(48, 24)
    parts = [
        b.conv(odd, weights(8, 3, 3, 3)),
        b.conv(x, weights(16, 3, 3, 24)),
        b.conv(x, weights(48, 1, 1, 24)),
        b.conv(x, weights(8, 2, 3, 3), groups=8),
        b.conv(x, weights(24, 3, 3, 1), groups=24),
        b.conv(x, weights(24, 3, 3, 1), groups=24, strides=(2, 2)),
        b.conv(x, weights(48, 3, 3, 1), groups=24),
        b.conv(x, weights(12, 2, 2, 24), transposed=True),
        b.dense(rows, weights(48, 24)),
        b.dense(b.reshape(x, [2, 32, 24]), weights(48, 24)),
        b.dense(rows, shared),
        b.dense(b.reshape(x, [64, 1, 24]), shared),
    ]
    parts = [b.reshape(rounded(b, part, 32), [-1]) for part in parts]
    return b.graph({"y": b.concat(parts, 0)})


def fake_quant(b, x, span=1):
    grid = mn.Quantization((span / 255,), (0 if span == 1 else 128,))
    return b.fake_quant(x, grid, (0, 255))


def onnx_source(body, **constants):
    text = f"g (float[16, 64] x) => (float[16, 64] y) {{ {body} }}"
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 18]>' + text)
    constants |= {
        "w": sample([64, 64], "int8", -127, 127),
        "xs": np.float32(1 / 255),
        "ws": np.float32(1 / 127),
        "ys": np.float32(0.1),
        "xz": np.uint8(0),
        "wz": np.int8(0),
        "yz": np.uint8(128),
    }
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()
    )
    return model.SerializeToString()


ROUND = "q = QuantizeLinear(x, xs, xz) "
WIDEN = " y = DequantizeLinear(r, ys, yz)"
ONNX_SOURCES = {
    "QDQ": ROUND + "a = DequantizeLinear(q, xs, xz) b = DequantizeLinear(w, ws, wz) "
    "p = MatMul(a, b) r = QuantizeLinear(p, ys, yz)" + WIDEN,
    "QLinearMatMul": ROUND + "r = QLinearMatMul(q, xs, xz, w, ws, wz, ys, yz)" + WIDEN,
    "MatMulInteger": ROUND + "p = MatMulInteger(q, w, xz, wz) y = Cast<to = 1>(p)",
    "weights first": ROUND + "a = DequantizeLinear(q, xs, xz) b = DequantizeLinear(w, ws, wz) "
    "t = Transpose(a) p = MatMul(b, t) u = QuantizeLinear(p, ys, yz) r = Transpose(u)" + WIDEN,
}
FUSED = ("QLinearConv",) * 7 + ("QGemm",) * 4


def make_cases():
    x, rows = sample(IMAGE, low=0.6, high=1), sample([16, 64], low=0.6, high=1)
    calibration = [sample(IMAGE, low=0.6, high=1, seed=seed) for seed in range(4)]
    graph = layers()
    trained = layers(
        fake_quant, lambda b, w: b.fake_quant(w, mn.Quantization((1 / 127,), (0,)), (-127, 127))
    )

    def quantized(source, kernels, **keywords):
        result = mn.convert(source, to="onnx", **keywords)
        return Case(bytes(result), x, interpreter.run(result.stages["quantized"], [x])[0], kernels)

    tflite = bytes(mn.convert(graph, quantize="int8", calibration=calibration))
    (in_litert,) = run_tflite(tflite, [x])
    unprotected = mn.convert(tflite, to="onnx", skip_passes=["unsigned_weights"])
    cases = {
        "int8": quantized(graph, FUSED, quantize="int8", calibration=calibration),
        "dynamic": quantized(graph, (), quantize="dynamic"),
        "FakeQuant": quantized(trained, FUSED, quantize="int8"),
        "TFLite": Case(bytes(mn.convert(tflite, to="onnx")), x, in_litert, FUSED),
        "unprotected": Case(bytes(unprotected), x, in_litert),
    }
    for name, body in ONNX_SOURCES.items():
        source = onnx_source(body)
        (want,) = interpreter.run(mn.load(source), [rows])
        kernels = ("QGemm",) if name in ("QDQ", "QLinearMatMul") else ()
        cases[name] = Case(bytes(mn.convert(source, to="onnx")), rows, want, kernels)
    return cases


NAMES = ["int8", "dynamic", "FakeQuant", "TFLite", *ONNX_SOURCES]


@pytest.fixture(scope="module")
def cases():
    return make_cases()


@pytest.fixture(scope="module")
def results(cases):
    prefix = [VALGRIND, "-q", "--tool=none"] if VALGRIND else []
    jobs = pickle.dumps({name: (case.model, case.x) for name, case in cases.items()})
    child = subprocess.run(
        [*prefix, sys.executable, "-c", CHILD], input=jobs, stdout=subprocess.PIPE, check=True
    )
    return pickle.loads(child.stdout)


def steps_apart(got, want):
    assert not isinstance(got, str), got
    return np.abs(got - want).max() / (np.ptp(want) / 255)


@pytest.mark.parametrize("precision", "01", ids=["default", "x64quantprecision"])
@pytest.mark.parametrize("name", NAMES)
def test_products_do_not_saturate(name, precision, cases, results):
    assert steps_apart(results[name, precision], cases[name].want) < 2


@pytest.mark.skipif(not VALGRIND or platform.machine() != "x86_64", reason="needs AVX2 alone")
def test_these_layers_would_saturate_with_int8_weights(cases, results):
    assert steps_apart(results["unprotected", "0"], cases["unprotected"].want) > 10


@pytest.mark.parametrize("name", NAMES)
def test_layers_still_fuse(name, cases, tmp_path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    case = cases[name]
    onnxruntime.InferenceSession(case.model, options)
    fused = [node.op_type for node in onnx.load(tmp_path / "optimised.onnx").graph.node]
    assert all(fused.count(kernel) >= case.kernels.count(kernel) for kernel in case.kernels)
    assert steps_apart(run_onnx(case.model, [case.x])[0], case.want) < 2


def test_our_own_weights_stay_int8_which_is_faster(cases):
    tensors = onnx.load_from_string(cases["int8"].model).graph.initializer
    assert {t.data_type for t in tensors if len(t.dims) > 1} == {onnx.TensorProto.INT8}
