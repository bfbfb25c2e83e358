import tracemalloc

import numpy as np
import pytest

import moco_nb as mn
from tests.quantize.networks import Net, between, float_kernels, network, quantized, snr
from tests.support import RUN

GRAPH = network(between(lambda b, x: b.relu(x)))
STACK = np.random.default_rng(0).uniform(-2, 3, (6, 6, 8, 4)).astype("float32")


def saved(path, save, *arrays, **named):
    save(path, *arrays, **named)
    return path


FORMS = {
    "array": lambda _: STACK,
    "array of batches": lambda _: STACK[:, None],
    "float64": lambda _: STACK.astype(float),
    "dict of stacks": lambda _: {"x:0": STACK},
    "generator": lambda _: (x[None] for x in STACK),
    "items without a batch axis": lambda _: list(STACK),
    "dicts": lambda _: ({"x": x[None]} for x in STACK),
    "lists": lambda _: ([x[None]] for x in STACK),
    "npz": lambda folder: saved(folder / "a.npz", np.savez, x=STACK),
    "unnamed npz": lambda folder: str(saved(folder / "a.npz", np.savez, STACK)),
    "npy": lambda folder: saved(folder / "a.npy", np.save, STACK),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_the_same_samples_gives_the_same_file(form, tmp_path):
    want = quantized(GRAPH, calibration=[x[None] for x in STACK])
    assert bytes(quantized(GRAPH, calibration=FORMS[form](tmp_path))) == bytes(want)


def two_inputs():
    b = Net()
    x, gain = b.input("x", "float32", [2, 5]), b.input("gain", "int32", [])
    return b.graph({"y": b.mul(b.linear(x), b.cast(gain, "float32"))})


def test_rows_are_cut_into_fixed_batches_and_a_lone_value_serves_them_all():
    rows = STACK.reshape(-1, 4, 6)[:9, 0, :5]
    result = quantized(two_inputs(), calibration={"x": rows, "gain": 3})
    samples = result.stages["quantized"].calibration.samples
    np.testing.assert_array_equal([x for x, _ in samples], rows[:8].reshape(4, 2, 5))
    assert [gain for _, gain in samples] == [3] * 4


@pytest.mark.parametrize(
    ("calibration", "complaint"),
    [
        ([np.ones((2, 5))], "must be a dict"),
        ([{"x": np.ones((2, 5))}], "nothing for the input 'gain'"),
        ([{"x": np.ones((2, 5)), "gain": 0.5}], "not int32"),
        ({"x": np.ones((3, 2, 5)), "gain": [1, 2]}, "3 for 'x', 2 for 'gain'"),
    ],
)
def test_bad_samples_for_several_inputs(calibration, complaint):
    with pytest.raises(mn.UsageError, match=complaint):
        quantized(two_inputs(), calibration=calibration)


@pytest.mark.parametrize(
    ("keywords", "complaint"),
    [
        ({"calibration": None}, "needs calibration="),
        ({"calibration": []}, "no samples"),
        ({"calibration": STACK[:0]}, "no samples"),
        ({"calibration": 5}, "must be an iterable"),
        ({"calibration": "missing.npz"}, "No such file"),
        ({"calibration": __file__}, "not an .npz"),
        ({"calibration": [{"xx": STACK}]}, "Did you mean 'x'"),
        ({"calibration": [STACK, STACK.transpose(0, 3, 1, 2)]}, r"sample 1 has shape \[6, 4, 6, 8"),
        ({"calibration": [STACK, STACK * np.nan]}, "sample 1 holds NaN"),
        ({"calibration": [STACK.astype(float) * 1e300]}, "infinity"),
        ({"calibration": ["cat.png"]}, "not float32"),
        ({"calibration": [(STACK, 3)]}, "labels"),
        ({"keep_float": "conb*"}, "no node matches 'conb"),
        ({"min_snr": "high"}, "decibels"),
        ({"io_dtype": "int7"}, "is not one of"),
        ({"mode": "float32", "calibration": STACK}, "calibration= needs"),
        ({"mode": "dynamic", "io_dtype": "int8"}, "io_dtype= needs"),
        ({"mode": "dynamic", "min_snr": 30}, "min_snr= needs"),
    ],
)
def test_a_wrong_request_is_explained(keywords, complaint):
    with pytest.raises(mn.UsageError, match=complaint):
        quantized(GRAPH, **keywords)


def test_an_integer_model_is_not_quantised_twice():
    with pytest.raises(mn.UsageError, match="quantised already"):
        mn.convert(bytes(quantized(GRAPH)), quantize="int8", calibration=STACK)


def test_an_integer_model_keeps_its_integer_kernels_in_the_dynamic_range_scheme():
    assert not float_kernels(mn.convert(bytes(quantized(GRAPH)), quantize="dynamic"))


def test_a_float16_file_can_go_on_to_int8():
    result = mn.convert(bytes(quantized(GRAPH, "float16")), quantize="int8", calibration=STACK)
    assert not float_kernels(result) and snr(result, GRAPH) > 30


def test_keep_float_spares_just_the_nodes_named():
    result = quantized(GRAPH, keep_float=["con?"])
    convs = [node for node in result.graph.nodes if node.op.name == "CONV_2D"]
    assert [node.inputs[1].dtype for node in convs] == ["float32", "int8"]
    assert snr(quantized(GRAPH, "float16", keep_float=["*"]), GRAPH) > 120


def test_memory_does_not_grow_with_the_samples():
    graph = network(between(lambda b, x: b.relu(x)), [1, 32, 32, 4])

    def peak(count):
        rng = np.random.default_rng(0)
        tracemalloc.start()
        quantized(graph, calibration=(rng.normal(size=(32, 32, 4)) for _ in range(count)))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(130) * 1.25 > peak(520)


def test_a_mode_that_changes_nothing_says_so():
    assert "Nothing was quantised" in quantized(GRAPH, "dynamic").notes[0]
    assert not quantized(GRAPH, "float16").notes


@pytest.mark.parametrize("to", ["tflite", "onnx"])
@pytest.mark.parametrize("io_dtype", [None, "int8", "uint8"])
def test_unusual_inputs_and_outputs_keep_their_places(io_dtype, to):
    b = Net()
    x, _ = b.input("x", "float32", [2, 5]), b.input("unused", "float32", [3])
    y = b.linear(x)
    outputs = {"y": y, "label": b.argmax(y, 1), "same": x, "again": y, "fixed": b.bias(4)}
    samples = {"x": STACK[:, :2, :5, 0], "unused": np.ones(3)}
    result = quantized(b.graph(outputs), to=to, calibration=samples, io_dtype=io_dtype)
    dtype = io_dtype or "float32"
    got = RUN[to](bytes(result), [np.full((2, 5), 2, dtype), np.ones(3, dtype)])
    assert [array.dtype for array in got] == [dtype, "int32", dtype, dtype, dtype]
    assert np.array_equal(got[0], got[3]) and np.array_equal(got[0].argmax(1), got[1])
    assert (got[2] == 2).all()
