"""Faults planted at seeded random places are traced to their node, and to their pass."""

import random

import numpy as np
import pytest

import moco_nb as mn
from moco_nb import examples
from moco_nb.ir import Value
from moco_nb.targets.onnx import elementwise
from tests.verify import models
from tests.verify.models import as_file

each_model = pytest.mark.parametrize("build", [models.residual, models.attention])
each_seed = pytest.mark.parametrize("seed", range(4))


@each_model
@each_seed
@pytest.mark.parametrize("plant", [models.with_changed_weight, models.with_wrong_axis])
def test_a_broken_layer_is_named_between_two_files(build, plant, seed):
    graph = build()
    broken, name, channel = plant(graph, random.Random(seed))
    formats = ("onnx", "tflite")[:: 1 if seed % 2 else -1]
    report = mn.compare(as_file(graph, formats[0]), as_file(broken, formats[1]), per_node=True)
    assert report.verdict == "differs"
    assert report.fault.node == name or (name, report.fault.node) == ("y", "dense")
    rows = {row.node: row for row in report.nodes.values()}
    assert [row.node for row in rows.values() if row.verdict == "differs"] == [report.fault.node]
    culprit = rows[report.fault.node]
    assert culprit.inherited_error < 1e-4 < culprit.own_error
    assert channel in (None, culprit.worst_channel)


def test_two_faults_each_have_an_error_of_their_own():
    graph = broken = models.attention()
    planted = set()
    for seed in (1, 5):
        broken, name, _ = models.with_wrong_axis(broken, random.Random(seed))
        planted.add(name)
    report = mn.compare(graph, mn.convert(broken, to="onnx"), per_node=True)
    table = report.table()
    assert len(planted) == 2
    assert set(table.node[table.verdict == "differs"]) == planted
    assert report.fault.node == min(planted)
    assert table.verdict.iloc[-1] == "inherited"


@pytest.fixture
def bad_rule():
    """Registers a rule that rewrites each Tanh, and one of them wrongly."""

    def register(victim):
        @mn.rule("Tanh")
        def tanh_by_sigmoid(m):
            scale = 2.1 if m.node.name == victim else 2
            return m.b.sub(m.b.mul(m.b.sigmoid(m.b.mul(m.inputs[0], scale)), 2), 1)

    yield register
    mn.remove_rule("tanh_by_sigmoid")


@each_model
@each_seed
def test_a_bad_rule_is_named_with_its_node(build, seed, bad_rule):
    victim = f"tanh{random.Random(seed).randrange(4)}"
    source = as_file(build())
    bad_rule(victim)
    layout = "nchw" if seed == 2 else None
    report = mn.convert(source, to=("onnx", "tflite")[seed % 2], io_layout=layout).verify()
    assert not report.ok
    assert report.fault[3:5] == ("tanh_by_sigmoid", "tanh_by_sigmoid")
    assert report.fault.node == victim
    assert victim in str(report) and "tanh_by_sigmoid" in str(report)


def test_a_right_rule_passes(bad_rule):
    bad_rule("no such node")
    assert mn.convert(models.attention(), to="tflite").verify(per_node=True).ok


def test_the_noise_of_quantisation_does_not_hide_a_bad_rule(bad_rule):
    bad_rule("tanh1")
    report = mn.convert(models.attention(), to="tflite", quantize="dynamic").verify()
    assert report.outputs[0].snr > 15
    assert not report.ok
    assert (report.fault.node, report.fault.rule) == ("tanh1", "tanh_by_sigmoid")


def test_a_bad_lowering_is_named(monkeypatch):
    source = as_file(models.attention())
    monkeypatch.setattr(mn.dialect("onnx")["Tanh"], "lowering", None)
    mn.lowering("onnx", "Tanh")(lambda b, x: b.sigmoid(x))
    report = mn.convert(source, to="tflite").verify(per_node=True)
    assert report.fault[:2] == ("tanh0", "Tanh")
    assert report.fault.pass_name == "canonicalize"
    assert {row.op for row in report.nodes.values() if row.verdict == "differs"} == {"Tanh"}


def test_a_bad_target_rule_is_named(monkeypatch):
    monkeypatch.setitem(elementwise._OP_TYPES, mn.ops.Tanh, "Sigmoid")
    fault = mn.convert(models.attention(), to="onnx").verify().fault
    assert (fault.node, fault.pass_name) == ("tanh0", "legalize")


def test_a_fault_in_the_file_alone_is_not_put_on_a_pass(monkeypatch):
    monkeypatch.setattr("moco_nb.targets.onnx.writer._attribute", lambda _: {"type": "INT", "i": 0})
    graph = models.one_op(lambda b, x: b.softmax(x), [4, 4])
    assert mn.convert(graph, to="onnx").verify().fault.pass_name == "export"


@pytest.mark.parametrize("to", ["tflite", "onnx", "circle"])
def test_a_weight_changed_after_loading_is_found_against_tensorflow(to):
    graph = mn.load(examples.digits())
    convolutions = [node for node in graph.nodes if node.op.name == "Conv2D"]
    node = random.Random(to).choice(convolutions)
    changed = node.replace(inputs=(node.inputs[0], Value.constant(np.flip(node.inputs[1].array))))
    graph = graph.replace(nodes=[changed if other is node else other for other in graph.nodes])
    report = mn.convert(graph, to=to).verify()
    assert (report.reference, report.fault.node) == ("TensorFlow", node.name)


@each_seed
def test_tensors_without_names_in_common_are_paired_by_value(seed):
    graph = models.residual()
    broken, name, _ = models.with_changed_weight(graph, random.Random(seed))
    source = as_file(graph, "tflite")
    for i, value in enumerate(broken.producers):
        value.name = f"t{i}"
    other = as_file(broken.replace(output_names=["out"]))
    report = mn.compare(source, other, per_node=True)
    assert len(report.nodes) >= 16
    assert report.fault.node == name or (name, report.fault.node) == ("y", "dense")
