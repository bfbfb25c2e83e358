"""The form of the files: names, types, native ops, quantisation and external data."""

import numpy as np
import onnx
import onnxruntime
import pytest

import moco_nb as mn
from moco_nb import examples
from moco_nb.canonical import interpreter
from moco_nb.targets.onnx import writer
from moco_nb.targets.onnx.opsets import OPSETS
from tests.canonical.cases import CASES
from tests.support import assert_close, assert_converts, op_names, run_onnx, sample

BY_NAME = {case.name: case for case in CASES}


def proto(source, **keywords):
    return onnx.load_from_string(bytes(mn.convert(source, to="onnx", **keywords)))


def optimised_ops(result, folder):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    onnxruntime.InferenceSession(bytes(result), options)
    return [node.op_type for node in onnx.load(folder / "optimised.onnx").graph.node]


@pytest.mark.parametrize("opset", OPSETS)
def test_every_opset(opset):
    images = examples.digits_samples()[0][:4]
    model = proto(examples.digits(), opset=opset)
    onnx.checker.check_model(model, full_check=True)
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", opset)]
    want = interpreter.run(mn.load(examples.digits()), [images])
    assert_close(run_onnx(model.SerializeToString(), [images]), want)


@pytest.mark.parametrize("opset", [12, 29, "18", 18.5, 0])
def test_other_opsets_are_refused(opset):
    with pytest.raises(mn.UsageError, match="from 13 to 28"):
        mn.convert(examples.digits(), to="onnx", opset=opset)


def test_every_tensor_is_described_and_open_sizes_have_names():
    model = proto(examples.digits())
    graph = model.graph
    assert model.opset_import[0].version == 18
    assert [value.name for value in (*graph.input, *graph.output)] == ["images", "probabilities"]
    described = {value.name: value for value in (*graph.value_info, *graph.output)}
    assert described.keys() == {name for node in graph.node for name in node.output}
    assert {v.type.tensor_type.shape.dim[0].dim_param for v in described.values()} == {"batch"}
    assert model == proto(examples.digits())


def test_an_output_may_have_the_name_of_an_input():
    b = mn.Builder()
    x, y = (b.input(name, "float32", [2]) for name in "xy")
    result = assert_converts(b.graph({"x": b.neg(x), "y": y, "again": y}), "onnx")
    names = [value.name for value in onnx.load_from_string(bytes(result)).graph.output]
    assert names == ["x:0", "y", "again"]
    assert "'x:0'" in result.notes[0]


def test_properties_go_from_onnx_to_onnx():
    source = onnx.load(examples.digits_onnx())
    onnx.helper.set_model_props(source, {"labels": "0,1,2"})
    assert proto(source).metadata_props == source.metadata_props


@pytest.mark.parametrize(
    ("case", "opset", "expected"),
    [
        ("layer_norm-last", 17, ["LayerNormalization"]),
        ("layer_norm-instance-first", 13, ["InstanceNormalization"]),
        ("gelu-float32", 20, ["Gelu"]),
        ("gelu-tanh", 20, ["Gelu"]),
        ("hard_swish-float32", 14, ["HardSwish"]),
        ("hard-sigmoid", 13, ["HardSigmoid"]),
        ("lstm-5-steps-from-zero", 13, ["LSTM", "Squeeze"]),
        ("reduce_mean-planes-True", 13, ["GlobalAveragePool"]),
        ("dense-('n', 4)", 13, ["Gemm"]),
        ("index", 13, ["Gather"]),
        ("reshape-open", 13, ["Reshape"]),
        ("reshape-open-merged", 13, ["Reshape"]),
        ("conv-open-first", 13, ["Conv"]),
        ("transposed_conv-extended-first", 13, ["ConvTranspose"]),
        ("resize-nearest-half_pixel-doubled-first", 13, ["Resize"]),
        ("if-True", 13, ["If"]),
        ("while-4", 13, ["Less", "Loop"]),
    ],
)
def test_native_ops(case, opset, expected):
    assert op_names(mn.convert(BY_NAME[case].graph(), to="onnx", opset=opset).graph) == expected


def test_a_scale_and_shift_by_channel_is_one_op():
    b = mn.Builder()
    x = b.input("x", "float32", ["n", 3, 4, 5])
    graph = b.graph(b.add(b.mul(x, sample((3, 1, 1))), sample((3, 1, 1), seed=1)))
    assert op_names(assert_converts(graph, "onnx").graph) == ["BatchNormalization"]


@pytest.mark.parametrize(("approximate", "fused"), [(False, "Gelu"), (True, "FastGelu")])
def test_onnxruntime_fuses_gelu_before_opset_20(approximate, fused, tmp_path):
    b = mn.Builder()
    graph = b.graph(b.neg(b.gelu(b.input("x", "float32", [3, 7]), approximate=approximate)))
    assert optimised_ops(mn.convert(graph, to="onnx"), tmp_path) == [fused, "Neg"]


@pytest.mark.parametrize(
    ("keywords", "float_layers"),
    [({}, 0), ({"io_dtype": "int8", "opset": 21}, 0), ({"keep_float": ["conv2/*"]}, 1)],
    ids=str,
)
def test_onnxruntime_runs_just_the_quantised_layers_on_integers(keywords, float_layers, tmp_path):
    samples = examples.digits_calibration()[:8]
    result = mn.convert(
        examples.digits(), to="onnx", quantize="int8", calibration=samples, **keywords
    )
    onnx.checker.check_model(bytes(result), full_check=True)
    ops = optimised_ops(result, tmp_path)
    assert ops.count("QLinearConv") == 4 - float_layers
    assert {"QLinearAdd", "QGemm"} <= set(ops)


def test_stored_weights_do_not_make_onnxruntime_round_the_activations():
    b = mn.Builder()
    grid = mn.Quantization((0.01,) * 32, (0,) * 32, axis=0)
    weights = b.dequantize(b.const(sample((32, 64), "int8", -127, 127)), grid)
    result = assert_converts(b.graph(b.dense(b.input("x", "float32", [2, 3, 64]), weights)), "onnx")
    assert result.nbytes < 2 * 32 * 64


def test_four_bit_weights_are_packed_and_raise_the_opset():
    b = mn.Builder()
    weights = b.dequantize(
        b.const(sample((3, 5), "int8", -8, 7), "int4"), mn.Quantization((0.5,), (1,))
    )
    result = assert_converts(b.graph(b.add(b.input("x", "float32", [3, 5]), weights)), "onnx")
    assert "opset is 21" in result.notes[0]


def test_a_forced_loss_of_precision_is_noted():
    narrowed = mn.convert(BY_NAME["conv-float64-first"].graph(), to="onnx", quantize="float32")
    assert "float32" in narrowed.notes[0]
    assert not mn.convert(BY_NAME["elu-float64"].graph(), to="onnx").notes


def test_what_has_no_kernel_is_refused_by_node():
    b = mn.Builder()
    graph = b.graph({"y": b.conv(b.input("x", "int32", [1, 4, 4, 1]), b.const([[[[2]]]]))})
    with pytest.raises(mn.Unsupported, match=r"Conv at node 'y'.*int32"):
        mn.convert(graph, to="onnx")


def test_string_constants():
    b = mn.Builder()
    words = b.const(np.array([b"one", "två"], object))
    model = proto(b.graph(b.gather(words, b.input("i", "int32", [3]))))
    assert run_onnx(model.SerializeToString(), [np.int32([1, 0, 1])])[0].tolist() == [
        "två",
        "one",
        "två",
    ]


def test_past_the_limit_weights_go_beside_the_model(tmp_path, monkeypatch):
    images = examples.digits_samples()[0][:4]
    want = run_onnx(bytes(mn.convert(examples.digits(), to="onnx")), [images])
    monkeypatch.setattr(writer, "LARGEST_FILE", 20_000)
    result = mn.convert(examples.digits(), to="onnx")
    path = result.save(tmp_path / "large.onnx")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["large.onnx", "large.onnx.data"]
    assert path.stat().st_size < 20_000
    onnx.checker.check_model(path, full_check=True)
    assert_close(run_onnx(str(path), [images]), want, 0)
    assert mn.compare(path, result, per_node=True).ok


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_shared_weights_are_written_once(dtype):
    b = mn.Builder()
    x, stored = b.input("x", "float32", [2, 3, 96]), sample((96, 96), dtype)
    grid = mn.Quantization((0.5,), (0,)) if dtype == "int8" else None
    weights = b.const(stored) if dtype == "float32" else b.dequantize(b.const(stored), grid)
    for _ in range(3):
        x = b.relu(b.dense(x, weights))
    assert assert_converts(b.graph(x), "onnx").nbytes < 1.5 * stored.nbytes
