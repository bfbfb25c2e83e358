"""Custom operators pass through, whatever runs in float is announced, and steps give reasons."""

import gc

import flatbuffers
import onnx
import onnx.parser
import onnxruntime
import pytest
from ai_edge_litert import schema_py_generated as schema

import moco_nb as mn
from moco_nb.quantize.statistics import TensorStatistics
from moco_nb.targets.integer_kernels import IntegerKernel, IntegerKernels
from moco_nb.targets.tflite.quantized.fusion import fusion_rules
from tests.quantize.networks import between, decibels, float_kernels, network, quantized, snr
from tests.quantize.test_networks import ALL_INTEGER
from tests.support import run_onnx, run_tflite, sample

SAMPLES = list(sample([16, 4, 64], low=-1, high=1))


def around(middle):
    """An ONNX model with this node between two layers."""
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18, "mine": 1]> '
        "g (float[4, 64] x) => (float[4, 64] y) <float[4, 64] b> "
        f"{{ a = MatMul(x, u) b = {middle}(a) y = MatMul(b, v) }}"
    )
    for seed, name in enumerate("uv"):
        weights = sample([64, 64], low=-0.2, high=0.2, seed=seed)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model.SerializeToString()


def with_custom(middle, mode, **keywords):
    calibration = SAMPLES if mode.startswith("int") else None
    names = [middle]
    source = around(middle)
    return mn.convert(source, quantize=mode, calibration=calibration, custom_ops=names, **keywords)


def layer_dtypes(result):
    nodes = result.graph.nodes
    return [node.output.dtype for node in nodes if node.op.name == "FULLY_CONNECTED"]


@pytest.mark.parametrize("middle", ["Sin", "mine.Mystery"])
@pytest.mark.parametrize("mode", ["float16", "dynamic", "int8", "int16x8"])
def test_a_custom_operator_passes_through_and_both_layers_shrink(mode, middle):
    result = with_custom(middle, mode)
    (custom,) = [node for node in result.graph.nodes if node.op.name == "CUSTOM"]
    assert [value.dtype for value in (*custom.inputs, *custom.outputs)] == ["float32"] * 2
    assert all(value.dtype != "float32" for value in result.graph.constants if value.rank == 2)


def test_calibration_runs_through_a_custom_operator_whose_meaning_is_known():
    result = with_custom("Sin", "int8", io_dtype="int8")
    assert layer_dtypes(result) == ["int8", "int8"]
    plain = mn.convert(around("Sin"), quantize="int8", calibration=SAMPLES, io_dtype="int8")
    assert result.graph.interface == plain.graph.interface
    assert result.damage().snr.tolist() == plain.damage().snr.tolist()


def test_what_follows_an_unknown_operator_stays_float_and_says_so():
    result = with_custom("mine.Mystery", "int8", io_dtype="int8")
    assert layer_dtypes(result) == ["int8", "float32"]
    assert [v.dtype for v in (*result.graph.inputs, *result.graph.outputs)] == ["int8", "float32"]
    notes = " ".join(result.notes)
    assert "past a custom operator: 1 FULLY_CONNECTED" in notes and "stay float: 'y'" in notes
    assert result.damage().tensor.tolist() == ["x", "a"]
    assert layer_dtypes(with_custom("mine.Mystery", "int8", min_snr=70)) == ["float32"] * 2


def left_in_float(result):
    return " ".join(note for note in result.notes if note.startswith("Left in float"))


@pytest.mark.parametrize(
    ("body", "mode", "operator"),
    [
        (lambda b, x: b.hard_swish(x), "int16x8", "HARD_SWISH"),
        (lambda b, x: b.tile(x, [1, 30, 1, 1]), "int16x8", "TILE"),
        (lambda b, x: b.resize(x, [18, 24], "linear", "half_pixel"), "int16x8", "RESIZE_BILINEAR"),
        (
            lambda b, x: b.squeeze(
                b.layer(b.stack([x] * 3, 1), kernel=(3, 3, 3), padding=[(0, 0)] * 3), [1]
            ),
            "int8",
            "CONV_3D",
        ),
    ],
)
def test_what_the_target_runs_in_float_is_announced(body, mode, operator):
    result = quantized(network(between(body), [1, 6, 8, 4]), mode)
    assert float_kernels(result) == [operator] and f"1 {operator}," in left_in_float(result)
    again = mn.convert(bytes(result), to="onnx")
    assert "the source has it so" in left_in_float(again)


@pytest.mark.parametrize("name", ["relu6", "pools", "excite", "split", "prelu", "resize"])
def test_the_notes_agree_with_what_onnxruntime_fuses(name, tmp_path):
    result = quantized(ALL_INTEGER[name], to="onnx")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(bytes(result), options)
    nodes = onnx.load(options.optimized_model_filepath).graph.node
    floats = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    unfused = {node.op_type for node in nodes if node.input[0] in floats} - {"Transpose"}
    decisions = result.history.records[-1].decisions
    assert {decision.node.op.name for decision in decisions} == unfused


def test_a_runtime_without_the_kernel_gets_no_rounding_between_float_ops():
    graph = network(between(lambda b, x: b.gelu(b.elu(x))), [1, 6, 8, 4])
    in_litert, in_onert = (quantized(graph, to=to) for to in ("tflite", "circle"))
    assert len(in_onert.damage()) < len(in_litert.damage()) and not in_litert.notes
    assert "1 ELU, 1 GELU" in left_in_float(in_onert) and snr(in_onert, graph) > 28


@pytest.mark.parametrize("to", ["tflite", "onnx"])
@pytest.mark.parametrize("mode", ["float16", "dynamic", "int8", "int16x8"])
@pytest.mark.parametrize("block_size", [None, 32])
def test_int4_weights_stay_int4(block_size, mode, to):
    integers = sample([256, 256], "int8", -7, 7).astype("int4")
    scales = sample([256, 8] if block_size else [256], low=0.01, high=0.02).astype("float16")
    stored = mn.Quantization(scales, 0, 1 if block_size else 0, block_size)

    def body(b, x):
        return b.dense(
            b.relu(b.linear(x, 256)), b.dequantize(b.const(integers), stored), b.bias(256)
        )

    graph = network(body, [2, 4])
    result = quantized(graph, mode, to)
    assert result.nbytes < 0.9 * integers.size and snr(result, graph, 1) > 28
    if (block_size, mode, to) == (None, "int8", "tflite"):
        assert not float_kernels(result)


def test_each_step_says_what_it_decided_and_keeps_no_statistics():
    result = quantized(ALL_INTEGER["relu"], min_snr=45)
    records = {record.name: record for record in result.history.records}
    for name, words in {
        "calibrate": "lies between",
        "equalize_channels": "scaled up by",
        "choose_ranges": "which clips",
        "compensate_rounding": "if rounded to nearest",
        "correct_biases": "bias shifts",
        "correct_drift": "bias shifts",
        "reach_min_snr": "Quantising it alone",
        "note_float_operators": "min_snr=45",
    }.items():
        record = records[name]
        assert record.decisions and all(words in each.text for each in record.decisions)
        assert record.pass_.run(record.before, mn.rewrite.Log()).nodes == record.after.nodes
    gc.collect()
    assert not any(type(each) is TensorStatistics for each in gc.get_objects())


def test_state_after_an_unknown_operator_must_be_in_the_samples_and_stays_float():
    graph = mn.load(around("mine.Mystery"))
    graph = graph.replace(state={"x": "y"}, first_state={"x": SAMPLES[0]})
    keywords = {"quantize": "int8", "io_dtype": "int8", "custom_ops": "mine.Mystery"}
    with pytest.raises(mn.UsageError, match="Give the state in every sample"):
        mn.convert(graph, calibration=[{}] * 4, **keywords)
    result = mn.convert(graph, calibration=SAMPLES, **keywords)
    assert [v.dtype for v in (*result.graph.inputs, *result.graph.outputs)] == ["float32"] * 2
    assert layer_dtypes(result) == ["int8", "float32"]


def test_an_int4_table_is_not_stored_again_as_int8():
    integers = sample([40, 1024], "int8", -7, 7).astype("int4")
    stored = mn.Quantization(sample([40], low=0.1, high=0.2), 0, 0)

    def body(b, ids):
        return b.linear(b.gather(b.dequantize(b.const(integers), stored), ids), 2)

    graph = network(body, [20], "int32")
    result = quantized(graph)
    assert result.nbytes < 0.9 * integers.size and snr(result, graph) > 28


@pytest.mark.parametrize("middle", ["Sin", "mine.Mystery"])
@pytest.mark.parametrize("mode", ["float16", "dynamic", "int8", "int16x8"])
def test_the_file_is_right_once_the_custom_operator_has_a_kernel(mode, middle):
    model = schema.ModelT.InitFromPackedBuf(bytes(with_custom(middle, mode)))
    (code,) = [code for code in model.operatorCodes if code.customCode]
    code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.SIN
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    x = [sample([4, 64], low=-1, high=1, seed=99)]
    assert decibels(run_tflite(bytes(builder.Output()), x), run_onnx(around("Sin"), x)) > 24


def test_a_runtime_may_have_no_selecting_kernel_at_all():
    graph = network(lambda b, x: b.add(x, b.tanh(x)), [2, 4])
    unfused = quantized(graph, skip_passes="integer_kernels").graph
    rules = fusion_rules(IntegerKernels({"ADD": IntegerKernel(["int8"])}), hybrid=False)
    dtypes = {
        node.op.name: node.output.dtype for node in rules.run(unfused, mn.rewrite.Log()).nodes
    }
    assert (dtypes["ADD"], dtypes["TANH"]) == ("int8", "float32")
