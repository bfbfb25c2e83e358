"""Every Canonical op, checked by onnx and run in onnxruntime."""

import onnx
import pytest

import moco_nb as mn
from moco_nb.canonical import interpreter
from tests.canonical.cases import CASES
from tests.narrowing import convert_allowing_float32
from tests.support import assert_close, assert_converts, run_onnx

NEEDS_OPSET = {"bitcast-float": 26}


@pytest.mark.parametrize("opset", [13, None, 28])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case, opset):
    graph, inputs = case.graph(), case.samples()
    if opset and opset < NEEDS_OPSET.get(case.name, 0):
        with pytest.raises(mn.Unsupported, match=f"opset={NEEDS_OPSET[case.name]}"):
            mn.convert(graph, to="onnx", opset=opset)
        return
    model = bytes(convert_allowing_float32(graph, to="onnx", opset=opset))
    onnx.checker.check_model(model, full_check=True)
    got, want = run_onnx(model, inputs), interpreter.run(graph, inputs)
    assert [array.dtype for array in got] == [array.dtype for array in want]
    assert_close(got, want, case.tolerance)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_final_graph_means_what_the_file_does(case):
    """Finding the pass at fault depends on this."""
    mn.dialect("onnx")
    graph, inputs = case.graph(), case.samples()
    final = mn.infer(convert_allowing_float32(graph, to="onnx").graph)
    assert_close(interpreter.run(final, inputs), interpreter.run(graph, inputs), case.tolerance)


def test_a_linear_resize_after_a_transpose_that_onnxruntime_would_move_past_it():
    b = mn.Builder()
    moved = b.transpose(b.input("x", "float32", [2, 6, 3, 5]), (0, 2, 3, 1))
    resized = b.resize(moved, [2, 4], "linear", "asymmetric", channels_last=False)
    assert_converts(b.graph(b.transpose(resized, (0, 3, 1, 2))), "onnx")
