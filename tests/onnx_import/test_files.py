"""How models are stored: encodings, external data, stale declarations, and damage."""

import contextlib
import os
import random
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import moco_nb as mn
from moco_nb.errors import InvalidModel, LimitExceeded
from moco_nb.formats.onnx import DTYPES
from tests.onnx_import import test_control, test_layers, test_tensor_ops
from tests.onnx_import.models import assert_matches, parse
from tests.support import assert_close, run_tflite, sample

X, WEIGHTS = sample((2, 40)), sample((40, 30), seed=1)
MUTATIONS = int(os.environ.get("MOCO_MUTATIONS", "600"))


def dense():
    model = parse("g (float[2, 40] x) => (float[2, 30] y) { p = MatMul(x, w)  y = Relu(p) }")
    model.graph.initializer.append(numpy_helper.from_array(WEIGHTS, "w"))
    return model


def assert_is_dense(source):
    assert_close(run_tflite(bytes(mn.convert(source)), [X]), [np.maximum(X @ WEIGHTS, 0)])


@pytest.mark.parametrize("code", [code for code, name in DTYPES.items() if name != "string"])
@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
def test_every_element_type_is_decoded(code, raw):
    array = np.array([[1, -2, 3, 0.5, 1]]).astype(helper.tensor_dtype_to_np_dtype(code))
    tensor = numpy_helper.from_array(array) if raw else helper.make_tensor("", code, [1, 5], array)
    tensor.name = "y"
    model = parse("g () => (y) {}")
    model.graph.initializer.append(tensor)
    got, want = mn.load(model).outputs[0].array, numpy_helper.to_array(tensor)
    assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes())


def test_weights_are_views_of_the_file():
    graph = mn.load(dense().SerializeToString())
    assert np.shares_memory(graph.value("w").array, np.asarray(graph.provenance.source.data))


def test_the_onnx_package_is_not_imported(tmp_path):
    onnx.save(dense(), tmp_path / "m.onnx")
    code = "import sys, moco_nb; moco_nb.convert('m.onnx')\n"
    code += "print({'onnx', 'ml_dtypes'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path).strip() == b"set()"


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers(indices):
    model = parse("g (float[2, 3] x) => (y) { y = Add(x, w) }")
    values = numpy_helper.from_array(np.float32([7, -9]), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [2, 3])
    model.graph.sparse_initializer.append(sparse)
    assert_matches(model, [sample((2, 3))])
    model.graph.sparse_initializer[0].dims[:] = [2**20, 2**20]
    with pytest.raises(LimitExceeded):
        mn.load(model)


def test_an_initializer_listed_as_an_input_is_a_weight_unless_asked_for():
    model = dense()
    model.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, [40, 30]))
    assert mn.load(model).input_names == ("x",)
    assert mn.load(model, inputs=["w", "x"]).input_names == ("w", "x")


def test_nodes_may_come_in_any_order():
    model = dense()
    model.graph.node.reverse()
    assert_is_dense(model)


def test_stale_shapes_are_ignored():
    model = dense()
    model.graph.value_info.append(helper.make_tensor_value_info("p", TensorProto.FLOAT, [1, 7, 7]))
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_value = 1
    assert_is_dense(model)


def test_declared_types_serve_unknown_ops_and_cuts():
    model = parse("g (float[2] x) => (y) <int32[5] p> { p = my.Odd(x)  q = Abs(p)  y = Neg(q) }")
    assert mn.load(model).outputs[0].type == mn.TensorType("int32", [5])
    assert mn.load(model, inputs=["p"]).inputs[0].type == mn.TensorType("int32", [5])


def test_labels_are_kept_but_only_the_user_makes_sizes_equal():
    model = parse("g (float[n, m, m, None] a, float[n, None] b) => (a, b) {}")
    a, b = (value.shape for value in mn.load(model).inputs)
    assert str(a[0]) == str(b[0]) == "n"
    assert len({*a, *b}) == 6
    given = mn.load(model, inputs={"a": ["k", 2, 2, 2], "b": ["k", 2]})
    assert given.inputs[0].shape[0] == given.inputs[1].shape[0]


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "model" / "m.onnx"
    path.parent.mkdir()
    onnx.save(dense(), path, save_as_external_data=True, location="w.bin")
    return path


def edit_entry(path, key, value):
    model = onnx.load(path, load_external_data=False)
    next(e for e in model.graph.initializer[0].external_data if e.key == key).value = value
    path.write_bytes(model.SerializeToString())


def test_external_data_may_change_after_loading(external):
    graph = mn.load(external)
    external.with_name("w.bin").write_bytes(b"")
    assert_is_dense(graph)


def test_a_model_and_its_data_may_be_linked_into_one_folder(external, tmp_path):
    (links := tmp_path / "links").mkdir()
    for name in ("m.onnx", "w.bin"):
        (links / name).symlink_to(external.with_name(name))
    assert_is_dense(links / "m.onnx")


@pytest.mark.parametrize(
    ("key", "value", "complaint"),
    [
        ("location", "../other.bin", "outside the model's folder"),
        ("location", "{tmp}/other.bin", "outside the model's folder"),
        ("location", "link.bin", "outside the model's folder"),
        ("location", "gone.bin", "'gone.bin' is missing"),
        ("location", "a\0b", "cannot be opened"),
        ("offset", "4", "lies outside"),
        ("offset", "-4", "lies outside"),
        ("offset", "four", "no number"),
        ("length", "8", "does not fit its shape"),
    ],
)
def test_bad_external_data(external, tmp_path, key, value, complaint):
    (tmp_path / "other.bin").write_bytes(WEIGHTS.tobytes())
    external.with_name("link.bin").symlink_to(tmp_path / "other.bin")
    edit_entry(external, key, value.format(tmp=tmp_path))
    with pytest.raises(InvalidModel, match=complaint):
        mn.load(external)


def test_external_data_needs_a_path(external):
    with pytest.raises(mn.MocoError, match="Give the model's path"):
        mn.load(external.read_bytes())


def doubling(depth):
    header = '<domain: "my", opset_import: ["": 18, "my": 1]>'
    calls = (
        f"{header} F{i} (a) => (r) {{ t = my.F{i + 1}(a)  r = my.F{i + 1}(t) }}"
        for i in range(depth)
    )
    return "y = my.F0(x) }" + "\n".join(calls)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[a] y = Add(x, t)  [b] t = Neg(y) }", "cycle through 'a', 'b'"),
        ("y = Add(x, lost) }", "'lost', which nothing defines"),
        ("y = Neg(x)  y = Abs(x) }", "'y' is defined twice"),
        ("y = Elu<alpha = [1, 2]>(x) }", "attribute 'alpha' of the Elu node 'y'"),
        ("y = Concat<axis = 3>(x, x) }", "axis 3 does not exist"),
        ("i = Constant<value_int = 2>()  y = Gather(x, i) }", "out of range"),
        (
            'y = my.F(x) } <domain: "my", opset_import: ["my": 1]> F (a) => (r) { r = my.F(a) }',
            "nested",
        ),
        (doubling(30), "the limit is"),
    ],
    ids=range(8),
)
def test_invalid_graphs_get_a_clear_message(text, complaint):
    with pytest.raises(mn.MocoError, match=complaint):
        mn.load(parse("g (float[2] x) => (y) { " + text))


def test_a_huge_declared_tensor_allocates_nothing():
    model = dense()
    model.graph.initializer[0].dims[:] = [2**20, 2**20]
    with pytest.raises(InvalidModel, match="does not fit its shape"):
        mn.load(model)


def test_a_future_opset_is_refused():
    with pytest.raises(mn.MocoError, match="opset 99"):
        mn.load(parse("g (float[2] x) => (y) { y = Neg(x) }", opset=99))


def test_a_damaged_file_gives_a_model_or_a_moco_error():
    rows = [v for m in (test_layers, test_tensor_ops) for v in vars(m).values() if type(v) is list]
    models = [case.model() for cases in rows for case in cases if hasattr(case, "model")]
    models += [test_control.model_of(x, body) for x, _, body in test_control.MODELS.values()] * 8
    files, rng, converted = [model.SerializeToString() for model in models], random.Random(0), 0
    for _ in range(MUTATIONS):
        data = bytearray(rng.choice(files))
        for _ in range(rng.choice([1, 1, 2])):
            at = rng.randrange(len(data))
            data[at] = rng.choice([0, 1, 2, 127, data[at] ^ 1 << rng.randrange(8)])
        with contextlib.suppress(mn.MocoError):
            converted += bool(bytes(mn.convert(data, to=rng.choice(["tflite", "onnx"]))))
    assert 0 < converted < MUTATIONS
