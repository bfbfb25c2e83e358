"""Files with int4, int2 and blockwise weights raise no false alarm, and hide no wrong block."""

import random

import numpy as np
import pytest

import moco_nb as mn
from moco_nb.ir import Value
from tests.lowbit import models as lowbit
from tests.verify.models import as_file, one_op
from tests.verify.planting import planted

SHAPE = 96, 256
SOURCES = {
    "MatMulNBits": lambda dtype: lowbit.matmul_n_bits(lowbit.weights(f"u{dtype}", SHAPE)),
    "MatMulNBits on int8": lambda dtype: lowbit.matmul_n_bits(
        lowbit.weights(f"u{dtype}", SHAPE, zeros="int"), level=4
    ),
    "QDQ": lambda dtype: lowbit.blocked_qdq(
        lowbit.weights(dtype, SHAPE), "y = Gemm<transB=1>(x, v)", "float[3, 256] x"
    ),
}


def with_one_wrong_scale(weights):
    """One block of 768 is 5% too large, which is far less than a hybrid kernel's noise."""
    scales = weights.scales.copy()
    scales[5, 2] *= 1.05
    return weights._replace(scales=scales)


@pytest.mark.parametrize("to", ["tflite", "onnx"])
@pytest.mark.parametrize("dtype", ["int4", "int2"])
@pytest.mark.parametrize("form", SOURCES)
def test_kept_weights_match(form, dtype, to):
    source = SOURCES[form](dtype)
    result = mn.convert(source, to=to)
    assert result.verify().ok and mn.compare(source, bytes(result)).ok


@pytest.mark.parametrize("to", ["tflite", "onnx"])
def test_the_noise_of_hybrid_kernels_hides_no_wrong_block(to):
    weights = lowbit.weights("int4", SHAPE, scales="float16")
    source, wrong = (
        bytes(lowbit.fully_connected(w)) for w in (weights, with_one_wrong_scale(weights))
    )
    assert mn.convert(source, to=to).verify().ok
    assert mn.compare(source, as_file(wrong, to), min_snr=35).ok
    report = mn.compare(source, as_file(wrong, to), per_node=True)
    assert (report.verdict, report.outputs[0].worst_channel) == ("differs", 5)


@pytest.mark.parametrize("to", ["tflite", "onnx"])
def test_a_rule_that_errs_by_less_than_a_hybrid_kernel_is_named(to):
    source = lowbit.blocked_qdq(
        lowbit.weights("int4", SHAPE), "h = Gemm<transB=1>(x, v) y = Sin(h)", "float[3, 256] x"
    )

    @mn.rule("Sin")
    def late_cosine(m):
        return m.b.cos(m.inputs[0] - 1.569)

    try:
        report = mn.convert(source, to=to).verify()
    finally:
        mn.remove_rule("late_cosine")
    assert report.outputs[0].snr > 45
    assert (report.verdict, report.fault.rule) == ("differs", "late_cosine")


def test_a_hybrid_kernels_noise_is_no_fault_where_the_model_amplifies_it():
    report = mn.convert(amplified(lowbit.weights("uint4", SHAPE))).verify()
    assert report.outputs[0].snr < 10
    assert (report.verdict, report.fault) == ("inconclusive", None)


def rounded_to_blocks(matrix, bits, block=32):
    blocks = matrix.reshape(len(matrix), -1, block)
    scales = np.abs(blocks).max(-1) / (2 ** (bits - 1) - 1)
    integers = np.round(blocks / scales[..., None]).reshape(matrix.shape) + 2 ** (bits - 1)
    return lowbit.Weights(f"uint{bits}", integers.astype(int), scales, None, block)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_float_model_is_held_to_the_noise_of_its_blocks(is_transposed):
    """One large weight would make rounding with a single scale erase all the others."""
    matrix = np.random.default_rng(0).normal(0, 1 / 16, SHAPE).astype("float32")
    matrix[0, 0] = 2.5

    def build(b, x):
        return b.matmul(x, b.const(matrix.T)) if is_transposed else b.dense(x, b.const(matrix))

    source, weights = one_op(build, [2, "n", 256]), rounded_to_blocks(matrix, 4)
    assert mn.compare(source, lowbit.matmul_n_bits(weights)).ok
    wrong = lowbit.matmul_n_bits(weights._replace(scales=weights.scales * np.float32(1.25)))
    report = mn.compare(source, wrong)
    assert report.outputs[0].snr > 10 and "noisier than rounding explains" in str(report)


def amplified(weights, last="Sin"):
    node = lowbit.matmul_n_bits_node(weights, level=4)
    text = f"(float[3, 256] x) => (y) {{ h = {node} phase = Mul(h, speed) y = {last}(phase) }}"
    return lowbit.onnx_file(text, speed=np.float32(100), **lowbit.packed_operands(weights))


@pytest.mark.parametrize("to", ["tflite", "onnx"])
def test_amplified_noise_hides_no_fault(to):
    weights = lowbit.weights("uint4", SHAPE)
    for wrong in (amplified(with_one_wrong_scale(weights)), amplified(weights, last="Cos")):
        assert mn.compare(amplified(weights), as_file(wrong, to)).verdict == "differs"


def test_noise_is_not_called_amplified_unless_a_simulation_shows_that():
    """The interpreter cannot run Det, so only the runtimes can tell these models apart."""
    weights = lowbit.weights("uint4", SHAPE)

    def model(last):
        nodes = (
            f"h = {lowbit.matmul_n_bits_node(weights)} t = {last}(h) m = Reshape(t, to) y = Det(m)"
        )
        operands = lowbit.packed_operands(weights) | {"to": np.array([72, 2, 2])}
        return lowbit.onnx_file(f"(float[3, 256] x) => (float[72] y) {{ {nodes} }}", **operands)

    assert mn.compare(model("Sin"), model("Cos")).verdict == "differs"


def test_a_result_whose_only_quantised_op_is_matmulnbits_has_its_weights_checked():
    source = bytes(lowbit.fully_connected(lowbit.weights("int4", SHAPE, scales="float16")))
    result = mn.convert(source, to="onnx")
    (layer,) = (node for node in result.graph.nodes if node.op.name.endswith("MatMulNBits"))
    node = result.graph.producers[layer.inputs[2]]  # It widens the float16 scales.
    scales = node.inputs[0].array.copy()
    scales.flat[42] *= 1.05
    wrong = node.replace(inputs=(Value.constant(scales),))
    faulty, _ = planted(result, lambda each, _: each is node and wrong, random.Random(0))
    assert (result.verify().verdict, faulty.verify().verdict) == ("match", "differs")
