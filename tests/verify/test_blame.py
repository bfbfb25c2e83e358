"""The node that is blamed made the error itself, and the layers that are named gain in float."""

import ast
import random

import numpy as np
import onnx
import pytest

import moco_nb as mn
from moco_nb import examples
from moco_nb.measures import Noise
from moco_nb.verify.locating import tensors
from moco_nb.verify.running.runners import SourceRunner
from tests.support import run_onnx, run_tflite
from tests.verify import models
from tests.verify.models import as_file


def vocoder(speed=3e4, leak=1e-30):
    """A sine of a large phase, where rounding grows, and then a ratio that needs `leak` at 0."""
    b = mn.Builder()
    x = b.input("x", "float32", [8, 64])
    values = {"wave": b.sin(b.mul(x, speed))}
    values["real"] = b.add(b.relu(values["wave"]), leak)
    values["ratio"] = b.div(b.relu(b.sub(values["wave"], 0.5)), values["real"])
    for name, value in values.items():
        value.name = name
    return b.graph({"y": b.atan(values["ratio"])})


ROUNDED_SPEED = float(np.nextafter(np.float32(3e4), np.float32(4e4)))


def test_a_nan_is_put_on_the_node_where_it_arises():
    report = mn.compare(as_file(vocoder()), as_file(vocoder(ROUNDED_SPEED, 0)), per_node=True)
    rows = {row.node: row for row in report.nodes.values()}
    assert rows["wave"].error > 1e-3
    assert report.fault.node == "ratio"
    assert [name for name, row in rows.items() if row.verdict == "differs"] == ["ratio"]


def test_the_rule_that_makes_a_nan_is_found_past_one_that_only_rounds():
    source = as_file(vocoder())

    @mn.rule("Sin")
    def round_the_phase(m):
        return m.b.cos(m.b.sub(m.inputs[0], np.pi / 2))

    @mn.rule("Add")
    def drop_the_leak(m):
        return m.inputs[0] if m.node.name == "real" else None

    try:
        fault = mn.convert(source, to="onnx").verify().fault
    finally:
        mn.remove_rule("round_the_phase"), mn.remove_rule("drop_the_leak")
    assert (fault.node, fault.rule) == ("real", "drop_the_leak")


def test_rounding_that_has_grown_is_no_nodes_fault():
    source, other = as_file(vocoder(leak=1)), as_file(vocoder(ROUNDED_SPEED, 1))
    report = mn.compare(source, other, per_node=True)
    assert "differs" not in {row.verdict for row in report.nodes.values()}
    assert report.verdict == "differs" and not report.fault.node
    assert "grow past the tolerance at 'wave'" in report.fault.explanation
    assert max(row.error for row in report.nodes.values()) > 1e-3


def test_a_rule_that_only_rounds_is_not_blamed():
    source = as_file(vocoder(leak=1))

    @mn.rule("Sin")
    def shift_the_phase(m):
        return m.b.cos(m.b.sub(m.inputs[0], np.pi / 2))

    try:
        report = mn.convert(source, to="onnx").verify(per_node=True)
    finally:
        mn.remove_rule("shift_the_phase")
    assert report.verdict == "differs"
    assert not (report.fault.node or report.fault.rule)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("is_foreign", [False, True])
def test_a_large_model_is_compared_in_windows(seed, is_foreign, monkeypatch):
    graph = models.attention()
    broken, name, _ = models.with_wrong_axis(graph, random.Random(seed))
    source, asked, inner = as_file(graph), [], SourceRunner.inner
    monkeypatch.setattr(tensors, "WINDOW_ELEMENTS", 300)
    monkeypatch.setattr(
        SourceRunner, "inner", lambda *given: asked.append(given[2]) or inner(*given)
    )
    if is_foreign:
        report = mn.compare(source, as_file(broken), per_node=True)
    else:
        loaded = mn.load(as_file(broken))
        edited = loaded.replace(provenance=mn.load(source).provenance)
        report = mn.convert(edited, to="onnx").verify(per_node=True)
    assert report.fault.node == name
    assert max(map(len, asked)) <= 8 < len(graph.nodes) / 2
    assert [row.node for row in report.nodes.values() if row.verdict == "differs"] == [name]


def with_outlier(layer, seed, gain=100):
    """The bundled model with one channel made larger, and the weights that read it smaller."""
    model = onnx.load(examples.digits_onnx())
    channel = random.Random(seed).randrange(24)
    changes = {f"{layer}/gamma": (channel, gain), f"{layer}/beta": (channel, gain)}
    if layer == "conv2":
        changes["dense/weights"] = slice(4 * channel, 4 * channel + 4), 1 / gain
    else:
        changes["conv2/weights"] = (slice(None), channel), 1 / gain
    if layer == "conv1":
        changes["block/depthwise/weights"] = channel, 1 / gain
    for tensor in model.graph.initializer:
        if tensor.name in changes:
            array, (place, factor) = onnx.numpy_helper.to_array(tensor).copy(), changes[tensor.name]
            array[place] *= factor
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    return model.SerializeToString()


@pytest.mark.filterwarnings("ignore:Quantising")
@pytest.mark.parametrize(
    ("layer", "seed"), [("conv1", 0), ("block/pointwise", 1), ("conv2", 0), ("conv2", 1)]
)
def test_the_worst_layer_is_the_one_that_damage_names_and_gains_in_float(layer, seed):
    source, images = with_outlier(layer, seed), examples.digits_calibration()[:16, None, ..., 0]
    unseen = examples.digits_samples()[0].transpose(0, 3, 1, 2).copy()
    (want,) = run_onnx(source, [unseen])

    def quantized(keep_float=()):
        return mn.convert(source, quantize="int8", calibration=images, keep_float=keep_float)

    def snr(result):
        return Noise().add(want, run_tflite(bytes(result), [unseen])[0], [1]).snr

    result = quantized()
    report, damage = result.verify(per_node=True), result.damage().sort_values("own_snr")
    worst = report.table().sort_values("own_snr").iloc[0]
    assert worst.node == damage.node.iloc[0]
    assert worst.own_snr == pytest.approx(damage.own_snr.iloc[0], abs=2)
    note = next(note for note in report.notes if note.startswith("keep_float="))
    advised = ast.literal_eval(note[note.index("[") : note.index("]") + 1])
    assert snr(quantized(advised)) > snr(result) + 10
    if layer == "conv2":
        gains = {node: snr(quantized([node])) for node in report.table().node}
        assert max(gains, key=gains.get) == worst.node
