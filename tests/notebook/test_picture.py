import os
import re
import subprocess
import sys
from itertools import combinations

import pytest

import moco_nb as mn
from moco_nb import examples, notebook
from moco_nb.ir import Constant, Value
from moco_nb.notebook.cards import Mark
from moco_nb.notebook.outline import Level, Outline
from moco_nb.notebook.scene import Scene, draw_level
from tests.notebook import graphs
from tests.notebook.graphs import MARKUP
from tests.notebook.reading import texts


def titles(graph):
    return [item.title for item in Outline(graph).root.children[1:-1]]


def test_the_picture_of_a_converted_model():
    result = mn.convert(examples.digits())
    wanted = {"CONV_2D", "RELU6", "24×3×3×1", "float32 batch×4×4×48", "images", "13.4 K", "232 K"}
    assert wanted | {"TFLite"} <= set(texts(result.graph))
    assert wanted | {"19 → 10", "TensorFlow GraphDef → TFLite"} <= set(texts(result))


def test_the_summary_says_what_the_target_forced():
    b = mn.Builder()
    result = mn.convert(b.graph({"y": b.tanh(b.input("x", "float64", [2]))}), quantize="float32")
    assert "float64" in result.notes[0]
    assert result.notes[0] in repr(result) and result.notes[0] in " ".join(texts(result))


def test_unknown_types_and_unsupported_ops_are_marked():
    assert {"unsupported", "unknown type", "Unsupported: 1 Mystery"} <= set(texts(graphs.opaque()))
    for graph in mn.convert(examples.digits()).stages.values():
        assert not re.search("unsupported|unknown", " ".join(texts(graph)), re.IGNORECASE)


def test_constant_subgraphs_fold_and_no_weight_is_read():
    def unread():
        raise AssertionError("a view read the weights")

    b = mn.Builder()
    stored = Value(
        mn.TensorType("float32", [300, 200]), "w", Constant("float32", (300, 200), unread)
    )
    graph = b.graph(b.dense(b.input("x", "float32", [1, 300]), b.transpose(stored, (1, 0))))
    assert "Transpose" not in texts(graph) and "200×300" in texts(graph)
    assert "Transpose" in texts(graph.show(constants=True))
    assert "Transpose" in texts(graph.show(around="w", depth=0))
    assert graph.summary().set_index("op").parameters.to_dict() == {"Dense": 60_000, "Transpose": 0}


def test_a_region_may_use_a_constant_that_an_outer_node_made():
    b = mn.Builder()
    x, limit = b.input("x", "int32", []), b.neg(b.const(-7))
    graph = b.graph(b.while_loop(lambda b, i: b.less(i, limit), lambda b, i: [b.add(i, 1)], [x]))
    assert "7" in texts(graph.show(inside="condition", constants=True))
    assert "Less" not in texts(graph.show(around="neg"))


def test_regions_can_be_reached():
    graph = graphs.loop()
    assert {"While", "Less", "Dense"} <= set(texts(graph))
    body = set(texts(graph.show(inside="loop/body")))
    assert "Dense" in body and "Less" not in body


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (lambda block, layer: f"net/block_{block}/{layer}", "block_{}"),
        (lambda block, layer: f"/net/layers/layer.{block}/{layer}", "layer.{}"),
        (lambda block, layer: f"stage1_unit{block}_{layer}", "stage1_unit{}"),
        (lambda block, layer: f"{layer}{block}", "conv{0} … add{0}"),
    ],
)
def test_a_large_graph_opens_as_its_blocks(name, expected):
    graph = graphs.residual(20, name)
    assert titles(graph) == [expected.format(block) for block in range(20)]
    assert "Conv" not in texts(graph)
    assert texts(graph.show(inside=titles(graph)[7])).count("Conv") == 1
    hinted = re.search("inside='(.*)'", texts(graph)[-1])[1]
    assert hinted in texts(graph) and "Conv" in texts(graph.show(inside=hinted))
    assert texts(graph.show(groups=False)).count("Conv") == 20


def test_a_part_around_a_node():
    graph = graphs.residual(20)
    ops = [t for t in texts(graph.show("net/block_7/relu", 1)) if t in ("Conv", "Relu", "Add")]
    assert ops == ["Conv", "Relu", "Add"]
    assert texts(graph.show("block_7/relu", 2)).count("Conv") == 2


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"around": "net/block_0/rleu"}, "Did you mean 'net/block_0/relu'"),
        ({"around": 3}, "name of a node"),
        ({"around": "x", "depth": -1}, "whole number"),
        ({"inside": "nothing"}, "no group or region"),
        ({"theme": "blue"}, "'light' or 'dark'"),
        ({"colour": "blue"}, "not a keyword"),
    ],
)
def test_mistakes(keywords, message):
    with pytest.raises(mn.UsageError, match=message):
        graphs.residual(1).show(**keywords)


def test_a_closed_group_shows_its_heaviest_mark():
    graph = graphs.residual(20)
    marks = {node: Mark("red", f"{i} dB", weight=i + 1) for i, node in enumerate(graph.nodes[:3])}
    assert re.findall(r"\d+ dB", draw_level(Outline(graph).top, marks, 900).svg) == ["2 dB"]


@pytest.mark.parametrize("seed", range(12))
def test_every_node_is_drawn_once_and_nothing_overlaps(seed):
    graph = graphs.tangle(seed, [12, 38, 150][seed % 3])
    outline = Outline(graph)
    assert sorted(map(id, outline.root.nodes())) == sorted(map(id, graph.nodes))
    for group in (item for item in outline.root.walk() if item.children):
        layout = Scene(Level(outline, group.children), {}, page_width=900)
        items, places = layout.items, [(box.x, box.y) for box in layout.boxes]
        boxes = [
            (x - card.width / 2, y, x + card.reach, y + card.depth)
            for card, (x, y) in zip(layout.cards, places)
        ]
        for a, b in combinations(boxes, 2):
            assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]
        for left, _, right, bottom in boxes:
            assert left >= -1 and right <= layout.width + 1 and bottom <= layout.height
        for source, path in zip(items, layout.paths):
            for user, (x, y) in zip(items, places):
                is_joined = re.search(rf"[L ]{x} {y - 6}(M|$)", path) is not None
                assert is_joined == bool(set(source.writes) & set(user.reads))


def chain(b, x):
    for _ in range(20_000):
        x = b.neg(x)
    return x


def fan(b, x):
    return b.concat([b.neg(x) for _ in range(3_000)], 0)


def many_ends(b, x):
    return [b.add(x, b.input(f"x{i}", "float32", [2])) for i in range(1_000)]


def many_regions(b, x):
    flag = b.input("flag", "bool", [])
    for _ in range(150):
        (x,) = b.cond(flag, lambda b, x=x: [b.neg(x)], lambda b, x=x: [b.abs(x)])
    return x


def deep_scopes(b, x):
    for depth in range(1_200):
        b.name = "a/" * depth + "n"
        x = b.neg(x)
    return x


def nothing(b, x):
    return [x, b.const(1)]


@pytest.mark.parametrize("build", [chain, fan, many_ends, many_regions, deep_scopes, nothing])
def test_the_output_stays_small(build):
    b = mn.Builder()
    graph = b.graph(build(b, b.input("x", "float32", [2])))
    assert len(graph._repr_html_()) + len(graph._repr_svg_()) + len(repr(graph)) < 300_000
    assert texts(graph)


@pytest.mark.parametrize("text", [MARKUP, "</script>&\"'"])
def test_markup_in_names_stays_text(text):
    graph = graphs.named(text)
    result = mn.convert(graph)
    displays = graph, graph.show(text), result, mn.diff(graph, result.graph), graphs.opaque(text)
    for shown in displays:
        assert text in texts(shown)
        assert text not in shown._repr_html_()
    for html in (graph.table()._repr_html_(), notebook.explorer_page(graphs.named(text, 30))):
        assert text not in html


def test_characters_that_xml_forbids_are_escaped():
    assert r"a\x00\ud800\u202e" in texts(graphs.named("a\0\ud800\u202e"))


def test_displays_are_the_same_in_every_process():
    code = (
        "import sys, moco_nb as mn, moco_nb.examples as e; from moco_nb import notebook\n"
        "r = mn.convert(e.digits()); g = r.stages['canonical']\n"
        "print(r._repr_html_(), g.show(constants=True)._repr_html_(), notebook.table_text(g))\n"
        "print(mn.diff(g, r.graph)._repr_html_(), notebook.explorer_page(g))\n"
        "assert not {'pandas', 'anywidget', 'IPython'} & sys.modules.keys()"
    )
    command = [sys.executable, "-X", "utf8", "-c", code]
    runs = [subprocess.check_output(command, env={**os.environ, "PYTHONHASHSEED": s}) for s in "12"]
    assert runs[0] == runs[1]


def test_save(tmp_path):
    picture = graphs.loop().show(theme="dark")
    assert picture.save(tmp_path / "a.svg").read_bytes().decode() == picture._repr_svg_()
    with pytest.raises(mn.UsageError, match="svg"):
        picture.save(tmp_path / "a.png")


def test_an_output_keeps_the_scope_that_cards_leave_out():
    shown = texts(mn.load(examples.digits(), inputs=["conv1/Relu"], outputs=["block/Relu"]))
    assert {"pointwise/Conv2D", "block/Relu"} <= set(shown)


def test_the_vector_that_a_layer_adds_is_called_its_bias():
    layer = mn.load(examples.digits_onnx()).show(around="dense/Gemm", depth=0)
    assert [text for text in texts(layer) if text in ("weights", "bias")] == ["weights", "bias"]


def test_a_group_of_inputs_counts_them_and_not_its_own_groups():
    b = mn.Builder()
    inputs = [b.input(f"cache_{i // 3}_{'kvq'[i % 3]}", "float32", [2]) for i in range(63)]
    assert "63 items" in texts(b.graph(b.concat(inputs, 0)))
