"""What a file holds beside plain operators."""

import io
import zipfile

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import moco_nb as mn
from moco_nb.canonical import interpreter
from moco_nb.dialects.tfl import tfl
from tests.support import RUN, assert_close, op_names, run_tflite, sample
from tests.tflite_import import files
from tests.tflite_import.cases import HYBRID_CASES
from tests.tflite_import.files import File, make, unpacked

each_target = pytest.mark.parametrize("to", ["onnx", "tflite"])


def test_a_type_annotation_gives_a_hand_built_relu_its_dtype():
    b = mn.Builder()
    graph = b.graph({"output": b.apply(tfl["RELU"], b.input("input"))})
    assert mn.infer(graph).outputs[0].type.dtype is None
    once = mn.infer(graph.annotate({"output": mn.TensorType("int64")}))
    assert once.outputs[0].dtype == "int64"
    assert mn.infer(once).outputs[0].type == once.outputs[0].type
    with pytest.raises(mn.UsageError, match="contradicts"):
        mn.load(once, hints={"input": mn.TensorType("float32")})


def test_signatures_name_the_inputs_and_outputs_and_all_survive():
    file, x = bytes(files.two_signatures()), sample([2, 3])
    graph = mn.load(file)
    assert (graph.input_names, graph.output_names, op_names(graph)) == (("x",), ("y",), ["EXP"])
    assert op_names(mn.load(file, signature="decode")) == ["NEG"]
    runtime = Interpreter(model_content=bytes(mn.convert(file)))
    for key, function in (("encode", np.exp), ("decode", np.negative)):
        assert_close([runtime.get_signature_runner(key)(x=x)["y"]], [function(x)])
    with pytest.raises(mn.UsageError, match="'encode', 'decode'"):
        mn.load(file, signature="train")


def test_an_input_may_be_named_as_its_tensor():
    graph = mn.load(bytes(files.two_signatures()), inputs={"encode_x": [5, 3]})
    assert graph.outputs[0].shape == (5, 3)


@each_target
def test_open_sizes_stay_open_and_stale_shapes_are_ignored(to):
    f = File()
    x = f.input("x", [1, 3], shapeSignature=[-1, 3])
    f.operator("CONCATENATION", [x, x], [f.output("y", [7])])
    result = mn.convert(bytes(f), to=to)
    assert str(mn.load(bytes(f)).outputs[0].type) == "float32[2*batch, 3]"
    assert_close(RUN[to](bytes(result), [x := sample([4, 3])]), [np.concatenate([x, x])])


@each_target
@pytest.mark.parametrize("flag", [False, True])
def test_control_flow(to, flag):
    file, inputs = bytes(files.loop()), [np.array(1, "int32"), np.float32([1, -3]), np.array(flag)]
    assert_close(RUN[to](bytes(mn.convert(file, to=to)), inputs), run_tflite(file, inputs))


@each_target
def test_sparse_weights(to):
    file, x = bytes(files.sparse()), sample([3, 4])
    converted = bytes(mn.convert(file, to=to))
    assert_close([*RUN[to](converted, [x]), *run_tflite(file, [x])], [x * files.SPARSE] * 2)
    if to == "tflite":
        assert any(tensor.sparsity for tensor in unpacked(converted).subgraphs[0].tensors)


@each_target
def test_complex_numbers_between_a_transform_and_its_magnitude(to):
    f, x = File(), sample([2, 1, 16])
    spectrum, rows = f.tensor("spectrum", [], "complex64"), f.tensor("rows", [], "complex64")
    f.operator("RFFT2D", [f.input("x", x.shape), f.constant("n", np.int32([1, 16]))], [spectrum])
    f.operator("RESHAPE", [spectrum, f.constant("shape", np.int32([2, 9]))], [rows])
    f.operator("COMPLEX_ABS", [rows], [f.output("y", [2, 9])])
    assert_close(RUN[to](bytes(mn.convert(bytes(f), to=to)), [x]), [abs(np.fft.rfft(x[:, 0]))])


def test_a_quantised_operand_whose_scale_is_zero_is_zeros():
    f, x = File(), sample([3], "int16", -999, 999)
    on, off = (make("QuantizationParameters", scale=[s], zeroPoint=[0]) for s in (0.1, 0))
    zero = f.tensor("zero", [3], "int16", buffer=f.buffer(bytes(6)), quantization=off)
    operands = [zero, f.input("x", [3], "int16", quantization=on)]
    f.operator("SUB", operands, [f.output("y", [3], "int16", quantization=on)])
    assert_close(interpreter.run(mn.load(bytes(f)), [x]), [-x])


def test_int4_weights_are_unpacked():
    f = File()
    grid = make("QuantizationParameters", scale=[0.5], zeroPoint=[0])
    w = f.tensor("w", [3], "int4", buffer=f.buffer(b"\x8f\x07"), quantization=grid)
    f.operator("DEQUANTIZE", [w], [f.output("y", [3])])
    assert_close(interpreter.run(mn.load(bytes(f)), []), [np.float32([-0.5, -4, 3.5])])


def test_weights_after_the_flatbuffer_are_views_of_the_file():
    f, w = File(), sample([4, 3])
    f.operator("MUL", [f.input("x", [3]), f.constant("w", w)], [f.output("y", [4, 3])])
    f.model.buffers[1] = make("Buffer", offset=1024, size=w.nbytes)
    graph = mn.load(bytes(f).ljust(1024, b"\0") + w.tobytes())
    assert_close([graph.value("w").array], [w])
    assert np.shares_memory(graph.value("w").array, np.asarray(graph.provenance.source.data))
    with pytest.raises(mn.InvalidModel, match="cut short"):
        mn.load(bytes(f).ljust(1024, b"\0") + w.tobytes()[:-1])


def test_metadata_and_appended_files_survive_unless_the_graph_is_cut():
    f = files.custom()
    f.model.metadata = [make("Metadata", name="TFLITE_METADATA", buffer=f.buffer(b"about"))]
    file = io.BytesIO(bytes(f))
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("labels.txt", "cat\ndog")
    converted = bytes(mn.convert(file.getvalue()))
    model = unpacked(converted)
    assert {m.name: bytes(model.buffers[m.buffer].data) for m in model.metadata}[
        b"TFLITE_METADATA"
    ] == b"about"
    assert zipfile.ZipFile(io.BytesIO(converted)).read("labels.txt") == b"cat\ndog"
    assert b"labels.txt" not in bytes(mn.convert(file.getvalue(), outputs=["inner"]))


def test_a_custom_op_passes_through_to_tflite_and_blocks_onnx():
    file = bytes(files.custom())
    model = unpacked(bytes(mn.convert(file)))
    operator = model.subgraphs[0].operators[0]
    assert model.operatorCodes[operator.opcodeIndex].customCode == b"Mystery"
    assert bytes(operator.customOptions) == b"\x01\x02\xff"
    with pytest.raises(mn.Unsupported, match=r"'inner'.*Mystery"):
        mn.convert(file, to="onnx")


def test_a_custom_op_takes_the_lowering_registered_under_its_name(monkeypatch):
    monkeypatch.setattr(tfl["Mystery"], "lowering", None)

    @mn.lowering("tfl", "Mystery")
    def mystery(b, x, *, custom_options):
        return b.mul(x, custom_options[1])

    result, x = mn.convert(bytes(files.custom()), to="onnx"), sample([2, 3])
    assert_close(RUN["onnx"](bytes(result), [x]), [np.maximum(2 * x, 0)])


@each_target
def test_a_variable_that_never_changes_is_a_constant(to):
    file, x = bytes(files.variable(accumulates=False)), [sample([2])]
    assert_close(RUN[to](bytes(mn.convert(file, to=to)), x), run_tflite(file, x))


def test_a_hybrid_depthwise_layer_keeps_its_integers_but_computes_in_float():
    case = HYBRID_CASES[2]
    result = mn.convert(case.file(), skip_passes="keep_operators")
    assert result.graph.producers[result.graph.nodes[-1].inputs[1]].inputs[0].dtype == "int8"
    exact = interpreter.run(mn.convert(case.file(), to="onnx").stages["canonical"], case.feeds)
    assert_close(run_tflite(bytes(result), case.feeds), exact)


def test_a_hybrid_model_stays_hybrid_when_it_goes_through_canonical():
    for case in HYBRID_CASES[:2]:
        result = mn.convert(case.file(), skip_passes="keep_operators")
        assert result.graph.nodes[-1].inputs[1].dtype == "int8"
        assert_close(run_tflite(bytes(result), case.feeds), run_tflite(case.file(), case.feeds))
