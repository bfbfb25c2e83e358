"""The views of several signatures."""

import json

import numpy as np
import pytest

import moco_nb as mn
from moco_nb import notebook
from tests.notebook import graphs
from tests.notebook.reading import texts
from tests.support import sample

SHARED, OWN = 32 * 32, 32 * 5


@pytest.fixture(scope="module")
def model():
    return graphs.two_signatures()


@pytest.fixture(scope="module")
def result(model):
    return mn.convert(model)


def test_a_model_and_a_result_draw_each_signature(model, result):
    assert {"encode", "classify", "Tanh", "Softmax"} <= set(texts(model))
    assert {"encode", "classify", "TANH", "SOFTMAX"} <= set(texts(result))
    assert "Softmax" in model._repr_svg_()
    for shown in (model, result):
        assert "2 signatures" in repr(shown) and "1.18 K parameters" in repr(shown)
        assert "1.02 K parameters (4.1 kB), by 'encode', 'classify'" in texts(shown)


def test_one_signature_of_a_result_names_the_others(result):
    shown = texts(result.signatures["classify"])
    assert "'classify'; the file also has 'encode'" in shown and "TANH" not in shown


def test_a_loaded_graph_names_the_other_signatures_of_its_source(result):
    for graph in (mn.load(bytes(result)), mn.load(bytes(result), signature="encode")):
        for text in (repr(graph), notebook.table_text(graph), repr(mn.diff(graph, graph))):
            assert "'encode'; the source also has 'classify'" in text
    assert "left out  'classify'" in repr(mn.load(bytes(result), signature=["encode"]))


def test_a_shared_weight_counts_once(model, result):
    for shown in (model, result.model, mn.load(bytes(result), signature="*")):
        table = shown.table()
        for counted in (table, shown.summary()):
            sums = counted.groupby("signature").parameters.sum()
            assert sums.to_dict() == {"encode": SHARED, "classify": OWN}
        assert table.query("op == 'Const'").bytes.sum() == 4 * (SHARED + OWN)
        assert shown.signatures["classify"].table().parameters.sum() == SHARED + OWN


def test_a_tied_weight_counts_once_but_equal_initial_values_do_not():
    b, weights = mn.Builder(), sample([6, 4])
    x = b.dense(b.input("x", "float32", [1, 4]), b.const(weights), b.const(np.zeros(6, "float32")))
    x = b.dense(b.add(x, b.const(np.zeros(6, "float32"))), b.const(weights.T.copy()))
    assert b.graph(x).table().parameters.sum() == 24 + 6 + 6


def test_a_part_is_drawn_of_the_signatures_that_have_it(model):
    shown = texts(model.show(around="softmax"))
    assert "Softmax" in shown and "Tanh" not in shown and "'encode'" in shown
    assert texts(model.show(around="x")).count("signature") == 2
    with pytest.raises(mn.UsageError, match="Did you mean 'softmax'"):
        model.show(around="softmux")


def test_the_display_of_many_signatures_stays_small_and_says_so():
    model = mn.Model({f"key{index}": graphs.loop() for index in range(40)})
    assert len(model._repr_html_()) < 300_000
    assert "not drawn" in texts(model) and "key39" not in texts(model)
    assert "key39" in texts(model.show())
    assert "key1 · loop/body" in model._repr_html_()


def test_passes_and_trace_cover_each_signature(result):
    passes = result.passes()
    for key, one in result.signatures.items():
        assert passes[passes.signature == key].rewrites.tolist() == one.passes().rewrites.tolist()
    assert set(result.trace("x").signature) == {"encode", "classify"}
    assert set(result.trace("softmax").signature) == {"classify"}
    with pytest.raises(mn.UsageError, match="No stage has"):
        result.signatures["encode"].trace("softmax")


def test_damage_covers_each_signature(model):
    samples = {key: sample([8, 32]) for key in model.signatures}
    damage = mn.convert(model, quantize="int8", calibration=samples).damage()
    assert set(damage.signature) == {"encode", "classify"} and (damage.snr > 10).all()


def test_diff_pairs_signatures_by_key(model):
    encode, classify = model.signatures.values()
    assert mn.diff(model, mn.Model({"classify": classify, "encode": encode})).table().empty
    diff = mn.diff(model, mn.Model({"encode": encode, "embed": encode}))
    counts = diff.table().groupby(["signature", "change"]).size().to_dict()
    assert counts == {("classify", "removed"): 3, ("embed", "added"): 2}
    assert {"encode", "classify", "embed"} <= set(texts(diff))


def test_check_names_the_signature_that_is_blocked():
    (blocker,) = mn.check({"fine": graphs.loop(), "stuck": graphs.opaque()}).itertuples()
    assert "'stuck'" in blocker.reason


def test_a_report_has_a_section_for_each_signature(result):
    report = result.verify(per_node=True)
    svg = texts(report)
    assert svg.count("signature: match") == svg.count("Error against depth") == 2
    assert report.table().groupby("signature").size().to_dict() == {"encode": 2, "classify": 3}
    assert result.verify().table().signature.tolist() == ["encode", "classify"]
    assert "signature" not in result.signatures["encode"].verify().table()


def test_a_report_names_the_signatures_that_do_not_match_at_its_top(model):
    shown = texts(mn.compare(model, mn.Model({"encode": model.graph, "other": model.graph})))
    assert shown[shown.index("no match") + 1] == "'classify'" and "signature: differs" in shown


def test_the_explorers_move_to_the_signature_that_has_a_name(model, result):
    for explorer in (model.explore(), result.explore()):
        assert explorer.signature == "encode"
        explorer.selected = "softmax"
        assert (explorer.signature, explorer.selected) == ("classify", "softmax")
        explorer.selected = "x"
        assert explorer.signature == "classify"
        explorer.signature = "encode"
        assert explorer.selected is None
        json.dumps(explorer.get_state())
        with pytest.raises(mn.UsageError, match="no signature 'decode'"):
            explorer.signature = "decode"
    explorer.signature = "classify"
    explorer.go("tflite")
    assert explorer.after is result.signatures["classify"].graph


@pytest.mark.parametrize("key", [graphs.MARKUP, "=1+1\x1b[2J</script>"])
def test_a_key_stays_text(key):
    model = mn.Model({key: graphs.loop(), "other": graphs.residual(1)})
    result = mn.convert(model)
    for shown in (model, result, mn.diff(model, result.model), result.signatures["other"]):
        assert texts(shown) and key not in shown._repr_html_() and "\x1b" not in repr(shown)
    assert key not in notebook.explorer_page(model) and "\x1b" not in notebook.table_text(model)
    for table in (model.table(), model.summary(), result.passes()):
        assert table.signature[0].isprintable() and not table.signature[0].startswith("=")


def test_saving_into_a_folder_overwrites_no_signatures_source(model, tmp_path):
    paths = {
        key: mn.convert(graph, to).save(tmp_path / f"towers.{to}")
        for (key, graph), to in zip(model.signatures.items(), ("onnx", "tflite"))
    }
    with pytest.raises(mn.UsageError, match="is the source"):
        mn.convert(paths).save(tmp_path)
