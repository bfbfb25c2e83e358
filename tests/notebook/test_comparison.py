import numpy as np
import pytest

import moco_nb as mn
from moco_nb import examples
from tests.notebook import graphs
from tests.notebook.reading import texts


def changes(before, after):
    table = mn.diff(before, after).table()
    return list(zip(table.change, table.op_before, table.op_after, table.what))


def layer(weights=1.0, axis=0, last="relu"):
    b = mn.Builder()
    y = b.dense(b.input("x", "float32", [2, 3]), b.const(np.full([3, 3], weights, "float32")))
    y = b.softmax(y, axis)
    return b.graph(getattr(b, last)(y) if last else y)


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({}, []),
        ({"weights": 2}, [("changed", "Dense", "Dense", "constants")]),
        ({"axis": 1}, [("changed", "Softmax", "Softmax", "axis")]),
        ({"last": None}, [("removed", "Relu", "", "")]),
        ({"last": "tanh"}, [("removed", "Relu", "", ""), ("added", "", "Tanh", "")]),
    ],
)
def test_graphs_built_apart(keywords, expected):
    assert changes(layer(), layer(**keywords)) == expected


def test_two_loads_of_a_file_are_the_same():
    assert changes(mn.load(examples.digits()), mn.load(examples.digits())) == []


def test_two_conversions_of_a_file_are_the_same():
    assert changes(mn.convert(examples.digits()).graph, mn.convert(examples.digits()).graph) == []


def test_a_layer_lasts_through_its_fusions():
    result = mn.convert(examples.digits())
    found = changes(result.stages["imported"], result.graph)
    assert found.count(("changed", "tf.Conv2D", "tfl.CONV_2D", "op")) == 3
    assert found.count(("removed", "tf.FusedBatchNormV3", "", "")) == 4


def test_a_small_change_in_a_large_graph_is_shown_closely():
    graph = graphs.residual(30)
    nodes = list(graph.nodes)
    nodes[40] = nodes[40].replace(op=mn.ops.Tanh)
    shown = texts(mn.diff(graph, graph.replace(nodes=nodes)))
    assert [shown.count(op) for op in ("Conv", "Relu", "Tanh", "Add")] == [2, 1, 1, 2]


def test_one_group_of_a_large_change():
    graph = graphs.residual(25)
    final = mn.convert(graph).graph
    assert "CONV_2D" not in texts(mn.diff(graph, final))
    shown = texts(mn.diff(graph, final, around="block_3", depth=0))
    assert [shown.count(op) for op in ("Conv", "Relu", "CONV_2D", "ADD")] == [1, 1, 1, 1]


def test_a_layer_is_paired_with_its_kernel_and_not_with_the_transposes_around_it():
    b = mn.Builder()
    x, weights = b.input("x", "float32", [1, 3, 5, 6]), b.const(np.ones([4, 3, 2, 2], "float32"))
    graph = b.graph({"y": b.conv(x, weights, channels_last=False)})
    assert changes(graph, mn.convert(graph).graph) == [
        ("added", "", "tfl.TRANSPOSE", ""),
        ("added", "", "tfl.TRANSPOSE", ""),
        ("changed", "Conv", "tfl.CONV_2D", "op"),
    ]


def test_a_name_scope_selects_its_nodes_in_a_graph_too_small_for_groups():
    result = mn.convert(examples.digits())
    graph = result.stages["imported"]
    for view in (
        graph.show(inside="block"),
        graph.show(around="block", depth=0),
        mn.diff(graph, result.graph, around="block", depth=0),
    ):
        assert {"DepthwiseConv2dNative", "AddV2"} <= set(texts(view))
        assert "Softmax" not in texts(view)
