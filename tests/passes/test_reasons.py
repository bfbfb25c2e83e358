"""Rules say why they left a node alone, for as long as that is true."""

import pytest

import moco_nb as mn
from tests.passes.support import graph_of, reasons, weights
from tests.passes.test_rules import CASES, IMAGE, ROWS, batch_norm, conv, used_twice


def scaled_dynamic_weights(b, x):
    return b.mul(b.dense(x, b.index(x, 0)), weights(b, 5))


def unstable_softmax(b, x):
    powers = b.exp(x)
    return b.div(powers, b.reduce_sum(powers, [-1], True))


def padded(b, x, pads, **attrs):
    return conv(b, b.pad(x, pads, **attrs))


DECLINED = {
    "has other users": (used_twice, IMAGE),
    "follows Relu": (lambda b, x: batch_norm(b, b.relu(conv(b, x))), IMAGE),
    "for each channel": (lambda b, x: b.add(conv(b, x), weights(b, 4, 1)), IMAGE),
    "computed at run time": (scaled_dynamic_weights, ROWS),
    "could cancel digits": (lambda b, x: conv(b, b.add(x, 100)), IMAGE),
    "does not pad with zeros": CASES["padding with ones"][:2],
    "channels are padded": (lambda b, x: padded(b, x, [(0, 0)] * 3 + [(1, 0)]), IMAGE),
    "not those of GELU": CASES["nearly gelu"][:2],
    "unlike a LayerNorm": CASES["mixed axes"][:2],
    "subtracts the maximum": (unstable_softmax, ROWS),
    "order their axes differently": CASES["transposes"][:2],
}


@pytest.mark.parametrize("to", ["tflite", "onnx"])
@pytest.mark.parametrize("text", DECLINED)
def test_the_reason_is_given_once_for_a_node(text, to):
    decisions = mn.convert(graph_of(*DECLINED[text]), to).history.decisions()
    nodes = [each.node.name for _, each in decisions if text in each.text]
    assert nodes
    assert len(nodes) == len(set(nodes))


@pytest.mark.parametrize("name", ["gelu", "tanh gelu", "torch layer norm", "attention scale"])
def test_what_is_fused_in_the_end_has_no_reason(name):
    given = reasons(mn.convert(graph_of(*CASES[name][:2])))
    assert [reason for reason in given if "order their axes" not in reason] == []


def test_a_reason_goes_when_a_later_round_removes_the_obstacle():
    def function(b, x):
        y = conv(b, x)
        return b.where(b.const(True), b.mul(y, weights(b, 4)), b.mul(b.tanh(y), 2))

    result = mn.convert(graph_of(function, IMAGE), skip_passes="remove_identities")
    assert any("other users" in reason for reason in reasons(result))
    assert reasons(mn.convert(graph_of(function, IMAGE))) == []


def test_a_reason_goes_when_the_target_fuses_the_node():
    mn.rule("Relu", name="mine")(lambda m: m.fail("not mine to fuse"))
    try:
        fused, alone = (
            reasons(mn.convert(graph_of(function, IMAGE)))
            for function in (lambda b, x: b.relu(conv(b, x)), lambda b, x: b.relu(b.tanh(x)))
        )
    finally:
        mn.remove_rule("mine")
    assert "not mine to fuse" not in fused
    assert "not mine to fuse" in alone


def test_a_reason_from_a_run_that_changed_nothing_is_kept():
    """The Relu appears only after the user's rule has first run."""
    mn.rule("Relu", name="mine")(lambda m: m.fail("seen late"))
    try:
        result = mn.convert(graph_of(lambda b, x: b.maximum(x, 0), ROWS))
    finally:
        mn.remove_rule("mine")
    assert reasons(result).count("seen late") == 1
