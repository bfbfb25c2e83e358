"""Profiles in the real runtimes. No test depends on how long anything takes."""

import csv
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import moco_nb as mn
from moco_nb import examples
from moco_nb.cli import main
from moco_nb.profiling import measuring
from moco_nb.profiling.records import NEVER_RAN, NO_KERNEL
from tests.notebook import graphs
from tests.notebook.reading import texts
from tests.support import sample

FORMATS = "tflite", "onnx", "circle"


def split():
    """A cumulative sum, which XNNPACK lacks, between two layers."""
    b = mn.Builder()
    x = b.input("x", "float32", [2, 8])
    b.name = b.origin = "first"
    x = b.dense(x, b.const(sample([6, 8])), b.const(sample([6])))
    b.name = b.origin = "activation"
    x = b.relu(x)
    b.name = b.origin = "sum"
    x = b.cumsum(x, axis=1)
    b.name = b.origin = "second"
    return b.graph({"y": b.dense(x, b.const(sample([3, 6])))}, "split")


@cache
def split_timings():
    return mn.convert(split()).profile(runs=3)


def test_each_op_has_its_time_its_work_its_place_and_its_sources():
    timings = split_timings()
    table = timings.table()
    assert list(table.op) == ["FULLY_CONNECTED", "CUMSUM", "FULLY_CONNECTED"]
    assert list(table.delegated) == [True, False, True]
    assert list(table.partition.fillna(0)) == [1, 0, 2]
    assert list(table.reason) == ["", "XNNPACK has no CUMSUM", ""]
    assert list(table.multiply_adds) == [2 * 8 * 6, 0, 2 * 6 * 3]
    assert list(table.sources) == [("first", "activation"), ("sum",), ("second",)]
    assert ["Fully Connected" in kernel for kernel in table.kernel] == [True, False, True]
    assert list(table.calls) == [1, 1, 1]
    assert table.share.sum() == pytest.approx(1)
    assert (timings.partitions, timings.runs) == (2, 3)


def test_the_partitions_are_those_of_a_plain_interpreter():
    result = mn.convert(examples.digits(), quantize="dynamic", batch=1)
    plain = Interpreter(model_content=bytes(result))
    plain.allocate_tensors()
    steps = [step["op_name"] for step in plain._get_ops_details()]
    timings = mn.profile(bytes(result), runs=1, threads=2)
    assert timings.partitions == steps.count("DELEGATE") > 0
    assert list(timings.table().op) == [op for op in steps if op != "DELEGATE"]
    assert "2 threads" in repr(timings)


def test_unpacked_weights_take_no_time_in_the_delegate():
    table = mn.convert(examples.digits(), quantize="float16").profile(runs=1).table()
    unpacking = table[table.op == "DEQUANTIZE"]
    assert len(unpacking) and unpacking.delegated.all()
    assert set(unpacking.note) == {NO_KERNEL}
    assert all(table[table.op.str.contains("CONV_2D")].kernel)


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize("is_file", [False, True])
def test_a_loop_counts_the_calls_of_its_body(to, is_file):
    result = mn.convert(graphs.loop(), to)
    inputs = {"x": np.ones((1, 2), "float32"), "count": np.array(7, "int32")}
    timings = mn.profile(bytes(result) if is_file else result, inputs, runs=2)
    table = timings.table()
    (layer,) = table[table.op.isin(["FULLY_CONNECTED", "Gemm", "MatMul"])].itertuples()
    (loop,) = table[table.op.isin(["WHILE", "Loop"])].itertuples()
    assert (layer.calls, layer.multiply_adds, layer.inside) == (7, 7 * 4, loop.node)
    assert loop.calls == 1
    assert ("partition" in table) == (to == "tflite")
    assert "<details" in timings._repr_html_()


@pytest.mark.parametrize("to", FORMATS)
def test_a_branch_that_is_not_taken_says_so(to):
    b = mn.Builder()
    x, flag = b.input("x", "float32", [4]), b.input("flag", "bool", [])
    (y,) = b.cond(flag, lambda b: [b.tanh(x)], lambda b: [b.exp(x)])
    inputs = {"x": np.ones(4, "float32"), "flag": np.array(False)}
    table = mn.convert(b.graph({"y": y}), to).profile(inputs, runs=1).table()
    rows = {row.op.lower(): row for row in table.itertuples()}
    assert (rows["tanh"].calls, rows["tanh"].seconds, rows["tanh"].note) == (0, 0, NEVER_RAN)
    assert (rows["exp"].calls, rows["exp"].note) == (1, "")
    assert to != "tflite" or rows["tanh"].delegated


@pytest.mark.parametrize("to", ["tflite", "circle"])
def test_every_signature_is_timed_at_the_sizes_given(to):
    result = mn.convert(graphs.two_signatures(), to, batch=3 if to == "circle" else None)
    timings = result.profile({"x": [3, 32]}, runs=1)
    table = timings.table()
    work = table.groupby("signature").multiply_adds.sum().to_dict()
    assert work == {"encode": 3 * 32 * 32, "classify": 3 * 32 * 37}
    assert table[table.op == "SOFTMAX"].calls.tolist() == [1]
    assert {"encode", "classify"} <= set(texts(timings))
    assert "open sizes. Choose" not in repr(timings)
    assert "signature" not in timings.signatures["classify"].table()


def test_one_signature_of_a_file_with_an_open_size():
    timings = mn.profile(bytes(mn.convert(graphs.two_signatures())), signature="classify", runs=1)
    assert list(timings.table().op) == ["FULLY_CONNECTED", "FULLY_CONNECTED", "SOFTMAX"]
    assert "open sizes. Choose" in repr(timings)


def test_variables_have_rows_though_the_graph_has_no_nodes_for_them():
    b = mn.Builder()
    x, total = b.input("x", "float32", [1, 4]), b.input("total", "float32", [1, 4])
    graph = b.graph({"y": b.tanh(added := b.add(x, total)), "next": added})
    result = mn.convert(graph, feedback={"total": "next"}, state="variables")
    for model in (result, bytes(result)):
        table = mn.profile(model, runs=1).table()
        assert {"READ_VARIABLE", "ADD", "ASSIGN_VARIABLE"} <= set(table.op)
        assert not table.reason.str.contains("not known").any()


def test_onnxruntime_charges_a_fused_kernel_to_its_layer():
    table = mn.profile(examples.digits_onnx(), runs=1).table()
    assert all("Conv" in kernel for kernel in table[table.op == "Conv"].kernel)
    assert NO_KERNEL in set(table[table.op == "Relu"].note)


def test_onnxruntime_s_own_reshapes_go_with_the_layer_that_they_serve():
    b = mn.Builder()
    x = b.matmul(b.input("x", "float32", [2, 5, 8]), b.const(sample([8, 6])))
    table = mn.convert(b.graph(b.add(x, b.const(sample([6])))), "onnx").profile(runs=1).table()
    (layer,) = table[table.multiply_adds > 0].itertuples()
    assert "Gemm" in layer.kernel or "MatMul" in layer.kernel


def test_a_result_takes_samples_in_the_form_of_its_source():
    samples = examples.digits_calibration()
    keywords = {"quantize": "int8", "io_dtype": "int8", "calibration": samples, "device": "micro"}
    timings = mn.convert(examples.digits(), **keywords).profile(samples[:1], runs=1)
    assert "for a microcontroller, but these times are from this machine's CPU" in repr(timings)
    assert "not int8" in timings.table().set_index("op").reason["SOFTMAX"]


def test_the_picture_marks_what_is_left_out_and_adds_up_groups():
    assert "outside XNNPACK" in texts(split_timings().show("sum", 0))
    timings = mn.convert(graphs.residual(30)).profile(runs=1)
    assert {"Time by op", "30 CONV_2D", "block_7"} <= set(texts(timings))
    inner = texts(timings.show(inside="block_7"))
    assert "CONV_2D" in inner and "Time by op" not in inner


def test_text_from_the_model_stays_text(tmp_path):
    name = "=<script>alert(1)</script>\x1b[2J"
    timings = mn.profile(bytes(mn.convert(graphs.named(name))), runs=1)
    assert "\x1b" not in timings.text() and "\\x1b" in timings.text()
    assert any("script>" in text for text in texts(timings))
    for suffix in (".html", ".svg"):
        assert "<script" not in timings.save(tmp_path / f"times{suffix}").read_text()
    with timings.save(tmp_path / "times.csv").open() as file:
        cells = [cell for row in csv.reader(file) for cell in row if "script" in cell]
    assert cells and not any(cell.startswith("=") or "\x1b" in cell for cell in cells)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"runs": 0}, "runs= takes a whole number"),
        ({"threads": "all"}, "threads= takes a whole number"),
        ({"signature": "other"}, "'other'"),
        ({"inputs": {"z": [2, 8]}}, "no input 'z'"),
        ({"inputs": {"x": [2, 9]}}, "cannot be"),
        ({"run": 3}, "Did you mean 'runs'"),
    ],
)
def test_wrong_arguments(keywords, words):
    with pytest.raises(mn.UsageError, match=words):
        mn.convert(split()).profile(**keywords)


@pytest.mark.parametrize("model", [examples.digits(), split()])
def test_a_model_that_is_no_runtime_s_file_must_be_converted(model):
    with pytest.raises(mn.UsageError, match=r"convert\(model\).profile"):
        mn.profile(model)


def test_a_runtime_that_is_not_installed(monkeypatch):
    monkeypatch.setattr(measuring, "find_spec", lambda _: None)
    with pytest.raises(mn.Unsupported, match="pip install ai-edge-litert"):
        mn.convert(split()).profile()


def test_a_runtime_that_fails_or_dies_gives_an_error():
    b = mn.Builder()
    rows = b.gather(b.const(sample([4, 3])), b.input("i", "int32", [1]), axis=0)
    with pytest.raises(mn.Unsupported, match=r"LiteRT cannot time the model: .*out of bounds"):
        mn.convert(b.graph(rows)).profile(np.array([9], "int32"))
    endless = {"x": np.ones((1, 2), "float32"), "count": np.array(2**31 - 1, "int32")}
    with pytest.raises(mn.Unsupported, match="past timeout"):
        mn.convert(graphs.loop()).profile(endless, timeout=0.2)


def test_the_command(tmp_path, capsys):
    path = str(mn.convert(split()).save(tmp_path / "split.tflite"))
    assert main(["profile", path, "--runs", "2", "--input", "x=2,8"]) == 0
    assert "XNNPACK has no CUMSUM" in capsys.readouterr().out
    np.savez(samples := tmp_path / "x.npz", x=sample([2, 8]))
    assert main(["profile", path, "--samples", str(samples), "-o", str(tmp_path / "t.csv")]) == 0
    assert (tmp_path / "t.csv").read_text().startswith("op,node,seconds,share")
    assert main(["profile", path, "-o", "times.png"]) == 2
    assert main(["profile", path, "--samples", str(samples), "--input", "x=2,8"]) == 2


def test_a_conversion_imports_none_of_it():
    code = (
        "import sys, moco_nb, moco_nb.examples as e; bytes(moco_nb.convert(e.digits()));"
        "print([name for name in sys.modules if 'moco_nb.profiling' in name or 'profile_' in name])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
