import shutil

import numpy as np
import pytest

import moco_nb as mn
from moco_nb import examples
from moco_nb.cli import main
from moco_nb.cli.arguments import parse_shape
from tests.pipeline.models import CUSTOM, TWO_INPUTS
from tests.support import run_onnx


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "two.pbtxt").write_text(TWO_INPUTS, encoding="utf-8")
    (tmp_path / "custom.pbtxt").write_text(CUSTOM)
    shutil.copy(examples.digits_onnx(), "digits.onnx")
    return lambda line: (main(line.split()), *capsys.readouterr())


@pytest.mark.parametrize("text", ["1,-1,3", "[1, None, 3]", " (1, ?, 3,) ", "1x?x3", "1 -1 3"])
def test_shapes_as_people_type_them(text):
    assert parse_shape(text) == [1, None, 3]


def test_convert_takes_each_keyword_as_a_flag(run, tmp_path):
    status, out, _ = run(
        "convert two.pbtxt -o out.onnx --input x=1,3 --const größe=1,2,3 --opset 13"
    )
    assert (status, out.startswith("Wrote out.onnx")) == (0, True)
    got = run_onnx((tmp_path / "out.onnx").read_bytes(), [np.array([[-2, 0, 1]], "float32")])
    assert got[0].tolist() == [[0, 2, 4]]


def test_hints_make_a_custom_operator(run):
    assert run("convert custom.pbtxt -o out.tflite --hint mine=float32[1,2]")[0] == 0
    assert mn.load("out.tflite").nodes[0].op.name == "CUSTOM"


@pytest.mark.parametrize("jobs", [1, 2])
def test_one_failure_does_not_stop_the_rest(run, tmp_path, jobs):
    status, out, _ = run(f"convert two.pbtxt custom.pbtxt digits.onnx -o out --jobs {jobs}")
    assert status == 1
    assert "MyOp at node 'mine'" in out
    assert sorted(p.name for p in (tmp_path / "out").iterdir()) == ["digits.tflite", "two.tflite"]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("convert custom.pbtxt -o out.tflite", "MyOp at node 'mine'"),
        ("convert nowhere -o out.tflite", "No such file"),
        ("convert two.pbtxt -o out.txt", "or give --to"),
        ("convert two.pbtxt -o missing/out.tflite", "Cannot write"),
        ("convert digits.onnx --to onnx", "is a source"),
        ("convert two.pbtxt -o out.tflite --input x=1,2.5", "is not a shape"),
        ("convert two.pbtxt -o out.tflite --const x", "is not like"),
        ("show two.pbtxt -o out.png", ".html or .svg"),
        ("transmogrify", "invalid choice"),
    ],
)
def test_a_users_error_is_one_message_and_nothing_is_written(run, tmp_path, line, complaint):
    status, out, err = run(line)
    assert (bool(status), out) == (True, "")
    assert err.startswith("moco-nb: ")
    assert complaint in err
    assert not list(tmp_path.glob("out*"))


def test_show(run, tmp_path):
    assert "größe" in run("show two.pbtxt")[1]
    for name, start in (("out.svg", "<svg"), ("out.html", "<!doctype html")):
        assert run(f"show two.pbtxt -o {name}")[0] == 0
        assert start in (tmp_path / name).read_text(encoding="utf-8").lower()


def test_verify_tells_a_faithful_file_from_another(run):
    assert run("convert digits.onnx --verify")[0] == 0
    assert run("verify digits.onnx digits.tflite")[0] == 0
    b = mn.Builder()
    graph = mn.load("digits.onnx")
    (y,) = b.inline(graph, [b.input(graph.input_names[0], graph.inputs[0].type)])
    mn.convert(b.graph({graph.output_names[0]: b.mul(y, 0.9)})).save("other.tflite")
    assert run("verify digits.onnx other.tflite")[0] == 1


def test_ops_come_from_the_registries(run):
    out = run("ops")[1]
    assert all(name in out for name in ("Conv2DBackpropInput", "LayerNormalization", "CONV_2D"))
