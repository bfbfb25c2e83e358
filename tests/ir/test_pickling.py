import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

import moco_nb as mn
from moco_nb import examples, limits
from moco_nb.canonical import interpreter
from tests.support import sample


def through_pickle(graph):
    return pickle.loads(pickle.dumps(graph))


each_way = pytest.mark.parametrize("copied", [through_pickle, copy.deepcopy])


@each_way
@pytest.mark.parametrize("to", ["tflite", "circle", "onnx"])
@pytest.mark.parametrize("source", [examples.digits(), examples.digits_onnx()], ids=["tf", "onnx"])
def test_every_stage_converts_to_the_same_bytes(copied, source, to):
    samples = {"images": examples.digits_calibration()[:2].reshape(2, 8, 8, 1)}
    options = {"quantize": "int8", "calibration": samples} if source.suffix == ".pb" else {}
    result = mn.convert(source, to, **options)
    for graph in (*result.stages.values(), mn.load(result)):
        twin = copied(graph)
        assert str(twin) == str(graph)
        assert twin.ops == graph.ops
        assert set(twin.nodes).isdisjoint(graph.nodes)
        assert bytes(mn.convert(twin, to)) == bytes(mn.convert(graph, to))


def test_a_copy_is_verified_against_its_source():
    assert mn.convert(through_pickle(mn.load(examples.digits_onnx()))).verify().ok


@each_way
def test_a_long_chain_of_folds_and_fusions(copied):
    b = mn.Builder()
    x, c = b.input("x", "float32", [2, 3]), b.const(sample([3]))
    for i in range(2000):
        b.name = b.origin = f"step{i}"
        x, c = b.reshape(x, [[2, 3], [3, 2]][i % 2]), b.add(c, sample([3], seed=i))
    graph = mn.convert(b.graph({"x2": b.tanh(x), "c": c})).stages["simplified"]
    twin = copied(graph)
    assert [node.sources for node in twin.nodes] == [node.sources for node in graph.nodes]
    assert bytes(mn.convert(twin)) == bytes(mn.convert(graph))


@each_way
def test_regions_nested_to_the_limit(copied):
    def nest(b, x, depth):
        inner = lambda b: [nest(b, x, depth - 1) if depth else b.tanh(x)]  # noqa: E731
        return b.cond(b.less(b.reduce_sum(x), 9), inner, lambda b: [b.neg(x)])[0]

    b = mn.Builder()
    graph = b.graph({"y": nest(b, b.input("x", "float32", [2]), limits.NESTING - 2)})
    for graph in (graph, mn.load(mn.convert(graph))):  # noqa: B020
        x = np.ones(2, "float32")
        np.testing.assert_array_equal(interpreter.run(copied(graph), [x]), [np.tanh(x)])


def test_recipes_are_computed_and_views_stay_small():
    b = mn.Builder()
    weights = b.const(sample([256, 256]))
    views = [b.transpose(weights, (1, 0)), b.reshape(weights, [-1]), b.fill([2**19], 1.5)]
    graph = b.graph([b.mul(weights, 2), *views, b.reverse(b.slice_axis(weights, 1, 3, 9, 2), [0])])
    assert graph.outputs[0].const.steps
    data = pickle.dumps(graph)
    assert len(data) < 2.2 * weights.const.nbytes
    for new, old in zip(pickle.loads(data).outputs, graph.outputs, strict=True):
        np.testing.assert_array_equal(new.array, old.array, strict=True)


def test_another_process_gets_the_lowering_and_fresh_sizes(tmp_path):
    (tmp_path / "own_ops.py").write_text(
        "import moco_nb as mn\nmn.lowering('tf', 'Doubled')(lambda b, x: b.add(x, x))\n"
    )
    make = """
import own_ops, pickle, sys, moco_nb as mn
b = mn.Builder()
y = b.emit(mn.dialect("tf")["Doubled"], [b.input("x", "float32", [None, None])])
graph = b.graph({"y": y[0]})
sys.stdout.buffer.write(pickle.dumps((graph, bytes(mn.convert(graph, "onnx")))))
"""
    use = """
import pickle, sys, moco_nb as mn
graph, model = pickle.load(sys.stdin.buffer)
assert set(mn.TensorType("float32", [None] * 30).shape).isdisjoint(graph.inputs[0].shape)
assert bytes(mn.convert(graph, "onnx")) == model
"""
    start = [sys.executable, "-c"]
    prefix = f"import sys; sys.path.append({str(tmp_path)!r})"
    data = subprocess.run([*start, prefix + make], capture_output=True, check=True).stdout
    subprocess.run([*start, prefix + use], input=data, check=True)


def test_a_result_says_what_to_pickle_instead():
    result = mn.convert(examples.digits())
    with pytest.raises(mn.UsageError, match=r"bytes\(result\)"):
        pickle.dumps(result)
    assert bytes(copy.deepcopy(result)) == bytes(result)
    assert through_pickle(result.stages).keys() == result.stages.keys()


@pytest.mark.parametrize("to", ["tflite", "onnx", "circle"])
def test_a_legalized_graph_converts_in_a_process_that_has_loaded_no_dialect(to):
    b = mn.Builder()
    graph = mn.convert(b.graph({"y": b.softmax(b.input("x", "float32", [2, 3]))}), to).graph
    use = "import pickle, sys, moco_nb as mn; mn.convert(pickle.load(sys.stdin.buffer), 'onnx')"
    subprocess.run([sys.executable, "-c", use], input=pickle.dumps(graph), check=True)


@pytest.mark.parametrize("name", ["tf", "onnx", "tfl", "circle"])
def test_an_op_is_pickled_with_a_module_that_loads_its_dialect(name):
    dialect = mn.dialect(name)
    modules = {dialect[op].module for op in dialect.supported()}
    assert {module.split(".")[2] for module in modules if module.startswith("moco_nb.")} == {name}
