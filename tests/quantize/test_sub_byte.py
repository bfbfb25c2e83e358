"""Computed tensors of fewer than 8 bits saturate at their own range, in every target."""

import numpy as np
import onnx.parser
import pytest

import moco_nb as mn
from moco_nb.canonical import interpreter
from moco_nb.formats.onnx import DTYPE_CODES
from tests.support import RUN, run_onnx, run_tflite
from tests.tflite_import.files import File, make

X = np.float32([[0, 1.2, 7, 20], [-300, -3.9, 300, -1]])


def grid(*scales):
    zeros = [1] * len(scales)
    return {"quantization": make("QuantizationParameters", scale=scales, zeroPoint=zeros)}


def quantized_and_moved(dtype):
    f = File()
    narrow, moved = (
        f.tensor("q", [2, 4], dtype, **grid(0.5)),
        f.tensor("t", [4, 2], dtype, **grid(0.5)),
    )
    f.operator("QUANTIZE", [f.input("x", [2, 4])], [narrow])
    f.operator("TRANSPOSE", [narrow, f.constant("order", np.int32([1, 0]))], [moved])
    f.operator("DEQUANTIZE", [moved], [f.output("y", [4, 2])])
    return bytes(f)


@pytest.mark.parametrize("to", RUN)
@pytest.mark.parametrize("dtype", ["int4", "uint4"])
def test_tflite_quantize(dtype, to):
    source = quantized_and_moved(dtype)
    (want,) = run_tflite(source, [X])
    assert np.ptp(want) == 7.5
    np.testing.assert_array_equal(RUN[to](bytes(mn.convert(source, to=to)), [X])[0], want)


@pytest.mark.parametrize("to", ["tflite", "onnx"])
@pytest.mark.parametrize("dtype", ["int4", "uint4", "int2"])
def test_tflite_cast(dtype, to):
    f = File()
    narrow = f.tensor("q", [2, 4], dtype)
    f.operator("CAST", [f.input("x", [2, 4])], [narrow])
    f.operator("CAST", [narrow], [f.output("y", [2, 4])])
    (got,) = RUN[to](bytes(mn.convert(bytes(f), to=to)), [X])
    np.testing.assert_array_equal(got, run_tflite(bytes(f), [X])[0])


@pytest.mark.parametrize("to", RUN)
def test_an_output_is_widened_and_says_so(to):
    f = File()
    f.operator("QUANTIZE", [f.input("x", [2, 4])], [f.output("y", [2, 4], "int4", **grid(0.5))])
    result = mn.convert(bytes(f), to=to)
    np.testing.assert_array_equal(RUN[to](bytes(result), [X])[0], run_tflite(bytes(f), [X])[0])
    assert any("'y' is int8" in note for note in result.notes)


@pytest.mark.parametrize("to", RUN)
def test_an_input_is_widened_and_says_so(to):
    f = File()
    f.operator("DEQUANTIZE", [f.input("x", [4], "int4", **grid(0.5))], [f.output("y", [4])])
    result = mn.convert(bytes(f), to=to)
    assert RUN[to](bytes(result), [np.int8([-8, 0, 1, 7])])[0].tolist() == [-4.5, -0.5, 0, 3]
    assert any("'x' is int8" in note for note in result.notes)


def test_a_packed_constant_joins_a_computed_tensor():
    f = File()
    stored = f.tensor("w", [2], "int4", buffer=f.buffer(bytes([0x78])), **grid(0.5))
    joined = f.tensor("joined", [4], "int4", **grid(0.5))
    operands = [f.input("x", [2], "int4", **grid(0.5)), stored]
    f.operator("CONCATENATION", operands, [joined], "ConcatenationOptions")
    f.operator("DEQUANTIZE", [joined], [f.output("y", [4])])
    (got,) = run_tflite(bytes(mn.convert(bytes(f))), [np.int8([0, 3])])
    assert got.tolist() == [-0.5, 1, -4.5, 3]


def test_arithmetic_into_four_bits_is_refused():
    f = File()
    x = f.input("x", [4], "int4", **grid(0.5))
    f.operator("ADD", [x, x], [f.output("y", [4], "int4", **grid(0.5))])
    with pytest.raises(mn.Unsupported, match=r"'y' \(ADD\) gives int4"):
        mn.convert(bytes(f))


@pytest.mark.parametrize(
    ("scale", "to"),
    [("float s = {0.5}", to) for to in RUN]
    + [("float[4] s = {0.5, 1, 2, 0.25}", to) for to in ("tflite", "onnx")],
)
@pytest.mark.parametrize("dtype", ["int4", "uint4", "int2", "uint2"])
def test_onnx_quantize_linear(dtype, scale, to):
    source = onnx.parser.parse_model(
        f"""<ir_version: 13, opset_import: ["": 25]>
        g (float[2, 4] x) => (float[2, 4] y) <{scale}> {{
            q = QuantizeLinear<output_dtype = {DTYPE_CODES[dtype]}>(x, s)
            y = DequantizeLinear(q, s)
        }}"""
    ).SerializeToString()
    (got,) = RUN[to](bytes(mn.convert(source, to=to)), [X])
    np.testing.assert_array_equal(got, run_onnx(source, [X])[0])


@pytest.mark.parametrize("to", RUN)
@pytest.mark.parametrize("mode", [None, "int8"])
@pytest.mark.parametrize("levels", [(1, 255), (1, 15), (0, 3)])
def test_fake_quant_with_a_narrow_range(levels, mode, to):
    b = mn.Builder()
    middle = mn.Quantization((0.25,), (sum(levels) // 2,))
    graph = b.graph({"y": b.fake_quant(b.input("x", "float32", [2, 4]), middle, levels)})
    (got,) = RUN[to](bytes(mn.convert(graph, to=to, quantize=mode)), [X])
    np.testing.assert_array_equal(got, interpreter.run(graph, [X])[0])
