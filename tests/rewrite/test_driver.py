import pytest

import moco_nb as mn
from moco_nb.canonical import interpreter
from moco_nb.ir.verifier import verify_graph
from tests.passes.support import graph_of, weights
from tests.support import assert_close, assert_converts, op_names, samples_for


def block(b, x):
    y = b.conv(x, weights(b, 4, 3, 3, 3), channels_last=False)
    return b.relu(b.add(b.mul(b.identity(y), weights(b, 4, 1, 1)), weights(b, 4, 1, 1)))


@pytest.fixture
def scratch_rule():
    yield lambda *roots: mn.rule(*roots, name="mine")
    mn.remove_rule("mine")


def test_a_fused_node_remembers_every_source():
    conv = next(
        n for n in mn.convert(graph_of(block, [1, 3, 5, 6])).graph.nodes if "CONV" in n.op.name
    )
    assert {"conv", "mul", "add", "relu"} <= set(conv.sources)


def test_the_graph_after_each_single_rewrite_is_whole_and_right():
    graph = graph_of(block, [1, 3, 5, 6])
    inputs = samples_for(graph)
    want, steps = interpreter.run(graph, inputs), 0
    for record in mn.convert(graph).history.records:
        for count in range(1, len(record.rewrites) + 1) if record.stage != "tflite" else ():
            step = record.graph_after(count)
            verify_graph(step)
            assert_close(interpreter.run(step, inputs), want)
            steps += 1
    assert steps >= 5


def test_a_deep_chain_needs_no_recursion():
    b = mn.Builder()
    x = b.input("x", "float32", [2])
    for _ in range(5000):
        x = b.neg(b.neg(b.identity(x)))
    assert op_names(mn.convert(b.graph(b.tanh(x))).graph) == ["TANH"]


def test_users_rule_shows_as_a_pass_and_is_replaced_when_registered_again(scratch_rule):
    graph = graph_of(lambda b, x: b.exp(b.log(b.add(b.abs(x), 1))), [3])
    scratch_rule("Exp")(lambda m: None)
    assert "EXP" in op_names(mn.convert(graph).graph)

    @scratch_rule("Exp")
    def exp_of_log(m):
        return (log := m.producer(0, mn.ops.Log)) and log.inputs[0]

    result = assert_converts(graph, "tflite")
    assert op_names(result.graph) == ["ABS", "ADD"]
    assert [len(r.rewrites) for r in result.history.records if r.name == "mine"] == [1]
    assert "EXP" in op_names(mn.convert(graph, skip_passes="mine").graph)


def test_a_rule_that_changes_the_type_is_named(scratch_rule):
    @scratch_rule("Relu")
    def shrink(m):
        return m.b.slice_axis(m.inputs[0], 0, 1)

    with pytest.raises(mn.MocoError, match="shrink"):
        mn.convert(graph_of(lambda b, x: b.relu(x), [3]))


def test_a_rule_that_never_settles_is_stopped(scratch_rule):
    @scratch_rule("Relu")
    def again(m):
        return m.b.relu(m.inputs[0])

    with pytest.raises(mn.LimitExceeded, match="again"):
        mn.convert(graph_of(lambda b, x: b.relu(x), [3]))


def test_a_misspelt_pass_is_refused():
    with pytest.raises(mn.UsageError, match="Did you mean 'fold_padding'"):
        mn.convert(graph_of(lambda b, x: b.relu(x), [3]), skip_passes=["fold_paddin"])


def test_a_rule_named_like_a_built_in_pass_runs_beside_it_and_is_skipped_with_it():
    graph = graph_of(lambda b, x: b.exp(b.mul(x, 1)), [3])
    mn.rule("Exp", name="remove_identities")(lambda m: -m.inputs[0])
    try:
        assert op_names(mn.convert(graph).graph) == ["NEG"]
        assert op_names(mn.convert(graph, skip_passes="remove_identities").graph) == ["MUL", "EXP"]
    finally:
        mn.remove_rule("remove_identities")


def test_passes_that_undo_each_other_are_named_in_a_note(scratch_rule):
    graph = graph_of(lambda b, x: b.square(x), [3])
    assert not mn.convert(graph).notes
    scratch_rule("Square")(lambda m: m.inputs[0] * m.inputs[0])
    (note,) = assert_converts(graph, "tflite").notes
    assert "did not settle" in note
    assert note.endswith("mine, recognise_functions.")


@pytest.mark.parametrize(
    ("rule", "error"),
    [
        (lambda m: m.b.tnah(m.inputs[0]), AttributeError),
        (lambda m: len(m.output), TypeError),
        (lambda m: m.inputs[1], IndexError),
    ],
)
def test_a_bug_in_a_rule_is_not_blamed_on_the_model(scratch_rule, rule, error):
    scratch_rule("Relu")(rule)
    with pytest.raises(error) as caught:
        mn.convert(graph_of(lambda b, x: b.relu(x), [3]))
    assert "'relu'" in caught.value.__notes__[0]


def test_a_rule_can_ask_whether_another_signature_has_its_weight(scratch_rule):
    answers = set()
    scratch_rule("Conv")(lambda m: answers.add(m.is_shared(m.inputs[1])))
    mn.convert(graph_of(block, [1, 3, 5, 6]))
    assert answers == {False}
    answers.clear()
    mn.convert({key: graph_of(block, [1, 3, 5, 6]) for key in "ab"})
    assert answers == {True}
