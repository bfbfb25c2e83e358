"""What the passes decided, and why a rule declined, in the views of a result."""

import pytest

import moco_nb as mn
from moco_nb import examples
from tests.notebook import graphs


@pytest.fixture(scope="module")
def quantized():
    samples = examples.digits_calibration()[:16]
    return mn.convert(examples.digits(), quantize="int8", calibration=samples)


@pytest.mark.parametrize("name", ["layer", "scale"])
def test_the_trace_of_either_node_says_why_they_were_not_fused(name):
    trace = mn.convert(graphs.unfused()).trace(name)
    (row,) = trace.query("change == 'declined'").itertuples()
    assert (row.stage, row.op) == ("simplified", "Mul") and row.by.startswith("fold_into_layers")
    assert "'layer' has other users" in row.reason and row.reason in repr(trace)


def test_passes_count_declines_and_decisions(quantized):
    declined = mn.convert(graphs.unfused()).passes().query("declined > 0")
    assert declined[["name", "declined"]].values.tolist() == [["fold_into_layers", 1]]
    decided = quantized.passes().query("decisions > 0").name.tolist()
    assert {"calibrate", "choose_ranges", "compensate_rounding"} <= set(decided)
    assert set(decided) <= set(quantized.explore().steps)


def test_the_trace_has_only_the_decisions_about_its_own_node(quantized):
    decided = quantized.trace("conv2/Conv2D").query("change == 'decided'")
    assert {"calibrate", "compensate_rounding"} <= set(decided.by)
    assert all("conv2/Conv2D" in sources for sources in decided.sources)


def test_the_explorer_shows_decisions_for_the_step_and_the_followed_node():
    explorer = mn.convert(graphs.unfused()).explore()
    assert explorer.get_state()["_view"]["decisions"] == []
    explorer.go("fold_into_layers")
    ((name, text, _),) = explorer.get_state()["_view"]["decisions"]
    assert name == "scale" and "declined" in text and "has other users" in text
    explorer.selected = "layer"
    followed = explorer.get_state()["_followed"]
    assert followed["decisions"] == [(name, text, None)] and (explorer.step, 0) in followed["stops"]
