"""Old Keras files, ONNX as text, and what is said of files that cannot be read."""

import io
import json
import os
import tarfile

import h5py
import numpy as np
import onnx
import pytest
import tf_keras
from tf_keras import layers

import moco_nb as mn
from tests.onnx_import.models import parse
from tests.support import op_names, sample
from tests.tensorflow.checks import assert_runs_like


def saved_as_if_old(model, path, version, backend, edit):
    """`edit` changes the list of the layers' configurations."""
    model.save(path)
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        edit(config["config"]["layers"])
        file.attrs.update(model_config=json.dumps(config), keras_version=version, backend=backend)
    return path


def test_a_gru_from_before_reset_after(tmp_path):
    def forget(listed):
        del listed[1]["config"]["layer"]["config"]["reset_after"]
        del listed[2]["config"]["cell"]["config"]["reset_after"]

    both_ways = layers.Bidirectional(layers.GRU(4, reset_after=False, return_sequences=True))
    cell = layers.RNN(layers.GRUCell(2, reset_after=False))
    model, x = tf_keras.Sequential([layers.Input([5, 3]), both_ways, cell]), sample([2, 5, 3])
    path = saved_as_if_old(model, tmp_path / "old.h5", "2.1.4", "tensorflow", forget)
    assert_runs_like(path, [([x], [model(x)])])


def convolution(**how):
    return tf_keras.Sequential([layers.Input([6, 5, 3]), layers.Conv2D(2, (3, 2), **how)])


def test_theano_flips_its_kernels(tmp_path):
    model, x = convolution(), sample([1, 6, 5, 3])
    path = saved_as_if_old(model, tmp_path / "old.h5", "2.2.4", "theano", list)
    assert_runs_like(path, [([x], [model(x[:, ::-1, ::-1])[:, ::-1, ::-1]])])
    saved_as_if_old(convolution(padding="same"), path, "2.2.4", "theano", list)
    with pytest.raises(mn.Unsupported, match="Theano, whose padding"):
        mn.load(path)


def test_keras_1(tmp_path):
    def reword(listed):
        settings = {"nb_filter": 2, "nb_row": 3, "nb_col": 2, "subsample": [2, 1], "bias": True}
        settings |= {"border_mode": "same", "dim_ordering": "tf", "init": "uniform"}
        name = listed[1]["config"]["name"]
        listed[1] = {"class_name": "Convolution2D", "config": {"name": name, **settings}}

    model, x = convolution(strides=(2, 1), padding="same"), sample([1, 6, 5, 3])
    path = saved_as_if_old(model, tmp_path / "old.h5", "1.2.2", "", reword)
    assert_runs_like(path, [([x], [model(x)])])


RELU = parse("g (float[2] x) => (float[2] y) { y = Relu(x) }")


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf\r\n"])
@pytest.mark.parametrize("form", ["onnxtxt", "textproto", "json"])
def test_onnx_as_text(form, start):
    text = start + onnx.serialization.registry.get(form).serialize_proto(RELU)
    result = mn.convert(text)
    assert (op_names(result.graph), result.verify().reference) == (["RELU"], "onnxruntime")
    with pytest.raises(mn.InvalidModel, match="ONNX text that does not parse"):
        mn.load(text[: text.index(b"Relu") + 5])


def test_a_pipe():
    reading, writing = os.pipe()
    os.write(writing, RELU.SerializeToString())
    os.close(writing)
    assert op_names(mn.load(f"/dev/fd/{reading}")) == ["Relu"]
    os.close(reading)


def archive():
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        tar.addfile(tarfile.TarInfo("model/saved_model.pb"))
    return file.getvalue()


def safetensors(length):
    header = b'{"w":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}'.ljust(length)
    return length.to_bytes(8, "little") + header + bytes(4)


def array_file():
    np.save(file := io.BytesIO(), np.zeros(3))
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (archive(), "is a tar archive"),
        (safetensors(64), "is a safetensors file"),
        (safetensors(0x108), "is a safetensors file"),
        (array_file(), "is a numpy array"),
        (b"# Testing\n[net]\nbatch=1\n", "is a Darknet configuration"),
        (b"[onecc]\none-import-tf=True\n", "moco-nb convert -C"),
        (b"[metadata]\nname = x\n", "is a configuration file"),
        (b'{"architectures": ["BertModel"]}', "is JSON, but not an ONNX model"),
        (b'name: "LeNet"\nlayer {\n}', "is a Caffe network"),
        (b"\nA cat\nA dog\n", "is text, but not"),
        (b"GGUF\x03\0\0\0", "is a GGUF file"),
        (b"\xde\xad\0\0", "is not in a format that can be read"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_another_kind_of_file_is_named(content, kind):
    with pytest.raises(mn.InvalidModel, match=kind):
        mn.load(content)


def test_a_graph_of_one_op_is_not_to_be_cut():
    alone = mn.check(parse("g (float[2] x) => (float[2] y) { y = my.Op(x) }"), to="onnx")
    among = mn.check(parse("g (float[2] x) => (y) { z = my.Op(x) y = Neg(z) }"), to="onnx")
    assert alone.way_out[0].startswith("That op is the whole model, so register a lowering")
    assert among.way_out[0].startswith("Cut the graph")


def test_no_shape_is_made_up_for_an_input():
    node = 'node { name: "%s" op: "Placeholder" attr { key: "dtype" value { type: %s } } }'
    nodes = node % ("x", "DT_FLOAT"), node % ("axis", "DT_INT32")
    source = ("".join(nodes) + 'node { name: "y" op: "Sum" input: "x" input: "axis" }').encode()
    with pytest.raises(mn.Unsupported, match=r"no shape for 'axis'.* \[\] is a scalar") as caught:
        mn.convert(source, inputs={"x": [2, 3], "axis": None})
    assert "224" not in str(caught.value)
    mn.convert(source, inputs={"x": [2, 3], "axis": []})


def test_a_missing_input_is_the_models_fault():
    with pytest.raises(mn.InvalidModel, match=r"\(Add of .* it cannot have 1 input\.$"):
        mn.load(parse("g (float[2] x) => (float[2] y) { y = Add(x) }"))
