"""The explorers' Python side. tests/browser drives them as a user does."""

import json

import numpy as np
import pytest

import moco_nb as mn
from moco_nb import examples
from moco_nb.ir import Value
from moco_nb.notebook.explorer.pane import Pane, histogram
from moco_nb.notebook.outline import Outline
from tests.notebook import graphs


def test_selection_from_python():
    explorer = mn.load(examples.digits()).explore()
    assert explorer.selected is None and explorer.node is None
    explorer.selected = "conv2/weights:0"
    assert (explorer.selected, explorer.node.op.name) == ("conv2/Conv2D", "Conv2D")
    with pytest.raises(mn.UsageError, match="Did you mean"):
        explorer.selected = "conv2/Rleu"
    explorer.selected = None
    assert explorer.node is None


@pytest.mark.parametrize("source", [examples.digits_onnx, graphs.loop])
def test_the_rewrites_lead_from_the_source_to_the_result(source):
    result = mn.convert(source())
    explorer = result.explore()
    for step, name in enumerate(explorer.steps):
        explorer.step, explorer.rewrite = step, 0
        graph, end = explorer.before, explorer.after
        while name not in result.stages:
            number = explorer.rewrite + 1
            explorer.rewrite = number
            if explorer.rewrite < number:
                assert graph is end
                break
            assert str(explorer.before) == str(graph)
            graph = explorer.after
            json.dumps(explorer.get_state())
    assert str(end) == str(result.graph)


def test_following_a_node_from_python():
    explorer = mn.convert(examples.digits()).explore()
    explorer.selected = "pool1/MaxPool"
    stops = explorer.get_state()["_followed"]["stops"]
    assert [explorer.steps[step] for step, _ in stops] == ["canonicalize", "legalize"]
    explorer.selected = None
    assert explorer.get_state()["_followed"] == {}


def test_a_rewrite_marks_only_what_it_changed():
    explorer = mn.convert(examples.digits()).explore()
    for number in range(1, 10):
        explorer.go("fold_into_layers", rewrite=number)
        removed = len(explorer.before.nodes) - len(explorer.after.nodes)
        caption = explorer.get_state()["_view"]["caption"]
        assert caption.startswith(f"{removed} removed, 0 added, 1 changed")


def test_go():
    explorer = mn.convert(examples.digits()).explore()
    explorer.go("fold_into_layers", rewrite=2)
    assert len(explorer.before.nodes) == len(explorer.after.nodes) + 1
    explorer.step = 0
    assert (explorer.rewrite, explorer.before.dialect) == (0, "tf")
    with pytest.raises(mn.UsageError, match="Did you mean 'canonicalize'"):
        explorer.go("canonicalise")


@pytest.mark.parametrize(
    ("array", "ends", "total", "caption"),
    [
        (np.array([-2, 0, 0, 6], "int8"), ("-2", "6"), 4, "mean 1 · deviation 3"),
        (np.full(5, 1e30, "float32"), ("1e+30", "1e+30"), 5, "deviation 0"),
        (np.array([-1.7e308, 1.7e308]), ("-1.7e+308", "1.7e+308"), 2, "mean 0"),
        (np.array([1, np.nan, np.inf], "float16"), ("1", "1"), 1, "2 not finite"),
        (np.array([np.nan, np.nan]), ("", ""), 0, "2 not finite"),
        (np.broadcast_to(np.float32(3), (2**15, 2**14)), ("3", "3"), 2**17, "sampled"),
    ],
)
def test_histogram(array, ends, total, caption):
    found = histogram(Value.constant(array))
    assert (found["low"], found["high"]) == ends
    assert sum(found["counts"]) == total and caption in found["caption"]


def test_a_long_name_leaves_room_for_the_type():
    sections = dict(Pane(Outline(graphs.named("scope/" * 100 + "n")).top).details(2)["sections"])
    assert sections["inputs"][1][1].endswith("n weights 0 · float32 3×3")


def test_an_operand_links_to_its_producer_and_not_to_a_group():
    pane = Pane(Outline(graphs.residual(20)).top)
    (conv,) = pane.outline.named("net/block_7/conv")
    _, _, link = dict(pane.details(pane.ids[conv])["sections"])["inputs"][0]
    assert pane.items[link].name == "net/block_6/add"
