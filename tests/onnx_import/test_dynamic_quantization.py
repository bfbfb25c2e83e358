"""What onnxruntime's `quantize_dynamic` writes keeps an integer kernel, and its exact results."""

import numpy as np
import onnx
import onnx.parser
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import moco_nb as mn
from tests.support import RUN, assert_close, op_names, partitions, run_onnx, sample

LAYER = """g (float[{rows}, {inputs}] x) => (y) {{
    q, s, z = DynamicQuantizeLinear(x) p = MatMulInteger(q, w, z, wz) f = Cast<to=1>(p)
    both = Mul(s, ws) y = Mul(f, both) }}"""
CONVOLUTION = """g (float[1, 64, 6, 5] x) => (y) {
    q, s, z = DynamicQuantizeLinear(x) p = ConvInteger(q, w, z, wz) f = Cast<to=1>(p)
    both = Mul(s, ws) y = Mul(f, both) }"""


def model_of(text, w, zero_point=0):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {text}')
    arrays = {"w": w, "wz": np.array(zero_point, w.dtype), "ws": np.float32(0.01)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in arrays.items())
    return model


def feeds(shape):
    """Rows of very different ranges, which a kernel that rounded each again would show."""
    x = sample(shape) * np.geomspace(0.01, 1, shape[0], dtype="float32").reshape(-1, 1)
    return [x, np.abs(x), -np.abs(x), np.zeros_like(x)]


def exact(x, w, zero_point):
    """In numpy, as onnxruntime's own int8 kernel saturates on some processors."""
    low, high = min(x.min(), np.float32(0)), max(x.max(), np.float32(0))
    scale = (high - low) / np.float32(255) or np.float32(1)
    middle = np.rint(-low / scale)
    steps = np.clip(np.rint(x / scale) + middle, 0, 255) - middle
    return steps.astype(float) @ (w.astype(float) - zero_point) * scale * 0.01


@pytest.mark.parametrize("to", ["tflite", "onnx", "circle"])
@pytest.mark.parametrize("inputs", [96, 1536])
@pytest.mark.parametrize(
    ("dtype", "low", "high", "zero_point", "is_hybrid"),
    [
        ("int8", -127, 127, 0, True),
        ("uint8", 1, 255, 128, True),
        ("int8", -128, 127, 0, False),
        ("uint8", 0, 255, 117, False),
    ],
)
def test_the_product_is_exact_and_taken_once(to, inputs, dtype, low, high, zero_point, is_hybrid):
    w = sample([inputs, 24], dtype, low, high)
    result = mn.convert(model_of(LAYER.format(rows=7, inputs=inputs), w, zero_point), to)
    for x in feeds([7, inputs]):
        assert_close(RUN[to](bytes(result), [x]), [exact(x, w, zero_point)], 2e-6)
    if to == "onnx":
        assert op_names(result.graph)[0] == "DynamicQuantizeLinear"
        assert op_names(result.graph).count("MatMulInteger") == 1
        return
    (layer,) = [node for node in result.graph.nodes if node.op.name == "FULLY_CONNECTED"]
    if to == "tflite":
        assert (layer.inputs[1].dtype == "int8") == is_hybrid
        assert partitions(bytes(result)) == (1, [])


def test_the_hybrid_product_is_exact_without_the_delegate_and_at_open_sizes():
    w = sample([96, 24], "int8", -127, 127)
    runtime = Interpreter(
        model_content=bytes(mn.convert(model_of(LAYER.format(rows="n", inputs=96), w))),
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    ).get_signature_runner()
    for x in *feeds([5, 96]), *feeds([2, 96]):
        assert_close([runtime(x=x)["y"]], [exact(x, w, 0)], 2e-6)


@pytest.mark.parametrize(
    ("largest", "skipped", "dtype"),
    [(63, (), "int8"), (127, (), "uint8"), (127, "unsigned_weights", "int8")],
)
def test_weights_that_could_saturate_are_unsigned_in_onnx(largest, skipped, dtype):
    model = model_of(LAYER.format(rows=7, inputs=96), sample([96, 24], "int8", -largest, largest))
    nodes = mn.convert(model, "onnx", skip_passes=skipped).graph.nodes
    assert [n.inputs[1].dtype for n in nodes if n.op.name == "MatMulInteger"] == [dtype]


@pytest.mark.parametrize(("to", "operator"), [("tflite", "CONV_2D"), ("onnx", "ConvInteger")])
@pytest.mark.parametrize("bias", ["", "k = Constant<value = int32 {-70000}>() total = Add(p, k)"])
def test_an_integer_convolution_is_taken_once(to, operator, bias):
    text = CONVOLUTION.replace("f = Cast<to=1>(p)", f"{bias} f = Cast<to=1>(total)")
    model = model_of(text if bias else CONVOLUTION, sample([8, 64, 3, 3], "uint8", 0, 255), 120)
    result, x = mn.convert(model, to), sample([1, 64, 6, 5])
    assert op_names(result.graph).count(operator) == 1
    assert_close(RUN[to](bytes(result), [x]), run_onnx(model.SerializeToString(), [x]))
