import random

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.ops import list_ops

import moco_nb as mn
from tests.support import sample
from tests.tensorflow.checks import (
    assert_frozen_converts,
    assert_function_converts,
    assert_runs_like,
    assert_v1_converts,
    simplified_ops,
    v1,
    v1_graph,
)

SPECS = [tf.TensorSpec([None, 3]), tf.TensorSpec([], tf.int32)]
TRIALS = [(sample([rows, 3], seed=n), np.int32(n)) for rows, n in ((4, 3), (2, 1), (5, 2))]


def count_to(n, step, *state, **options):
    body = lambda i, *values: (i + 1, *step(i, *values))  # noqa: E731
    return tf.while_loop(lambda i, *_: i < n, body, (0, *state), **options)[1:]


def branch_with_shared_work(x, n):
    def then():
        y = tf.tanh(x)
        return y * 2, y + 1, tf.constant(7)

    return tf.cond(n > 1, then, lambda: (x, -x, n))


def nested_branches(x, n):
    inner = lambda: tf.cond(n > 2, lambda: x * 3, lambda: x - 5)  # noqa: E731
    return tf.cond(n > 1, inner, lambda: tf.abs(x))


def one_predicate_twice(x, n):
    p = n > 1
    y = tf.cond(p, lambda: tf.cond(p, lambda: x + 1, lambda: x * 9), lambda: x - 1)
    return tf.cond(p, lambda: y * y, lambda: -y)


def loop_in_branch_in_loop(x, n):
    def step(i, y):
        inner = lambda: count_to(i + 1, lambda j, z: [z * 0.5 + x], y)[0]  # noqa: E731
        return [tf.cond(tf.equal(i % 2, 0), inner, lambda: y - 1)]

    return count_to(n, step, x)


def growing_state(x, n):
    shapes = (tf.TensorShape([]), tf.TensorShape([None, 3]))
    return count_to(n, lambda i, y: [tf.concat([y, x[:1] * 2], 0)], x, shape_invariants=shapes)


def array_of(dtype=tf.float32, **options):
    def function(x, n):
        items = tf.TensorArray(dtype, 0 if options.get("dynamic_size") else n, **options)
        step = lambda i, items: [items.write(i, tf.cast(x * tf.cast(i + 1, x.dtype), dtype))]  # noqa: E731
        (items,) = count_to(n, step, items)
        return items.stack(), items.size()

    return function


def array_written_in_branch(x, n):
    def step(i, items):
        return [tf.cond(i > 0, lambda: items.write(i, x), lambda: items.write(i, -x))]

    return count_to(n, step, tf.TensorArray(tf.float32, n))[0].concat()


def array_scatter_gather(x, n):
    items = tf.TensorArray(tf.float32, 3, clear_after_read=False).scatter(
        [2, 0, 1], tf.transpose(x)
    )
    return items.gather([1, 2]), items.read(n - 1)


CASES = {
    "cond": branch_with_shared_work,
    "nested conds": nested_branches,
    "one predicate twice": one_predicate_twice,
    "case": lambda x, n: tf.case([(n < 2, lambda: x), (n < 3, lambda: -x)], lambda: x * x),
    "switch_case": lambda x, n: tf.switch_case(n * 3 - 5, [lambda: x, lambda: x * 2, lambda: -x]),
    "while": lambda x, n: count_to(n, lambda i, y, z: [z + x, y * 2], x, x),
    "no steps": lambda x, n: count_to(n - 1, lambda i, y: [y + 1], x),
    "maximum_iterations": lambda x, n: count_to(n, lambda i, y: [y * 2], x, maximum_iterations=2),
    "nested": loop_in_branch_in_loop,
    "growing state": growing_state,
    "array": array_of(),
    "int array": array_of(tf.int32),
    "dynamic array": array_of(dynamic_size=True),
    "array in branch": array_written_in_branch,
    "scatter and gather": array_scatter_gather,
    "map": lambda x, n: tf.map_fn(lambda row: row * tf.reduce_sum(row), x),
    "nested map": lambda x, n: tf.map_fn(lambda row: tf.map_fn(tf.tanh, row), x),
    "scan": lambda x, n: tf.scan(lambda total, row: total * 0.5 + row, x, reverse=True),
}


@pytest.mark.parametrize(
    "check", [assert_v1_converts, assert_function_converts, assert_frozen_converts]
)
@pytest.mark.parametrize("name", CASES)
def test_control_flow_matches_tensorflow(name, check):
    check(CASES[name], SPECS, *TRIALS)


def pushed_and_popped(x, n):
    empty = list_ops.empty_tensor_list(None, tf.float32)
    push = lambda i, items: [list_ops.tensor_list_push_back(items, x + tf.cast(i, x.dtype))]  # noqa: E731
    rest, last = list_ops.tensor_list_pop_back(count_to(n + 1, push, empty)[0], tf.float32)
    return list_ops.tensor_list_stack(rest, tf.float32), last


def written_on_one_side(x, n):
    items = tf.TensorArray(tf.float32, 2)
    items = tf.cond(n > 1, lambda: items.write(0, x), lambda: items)
    return items.write(1, -x).stack()


def resized_and_joined(x, n):
    items = list_ops.tensor_list_resize(list_ops.tensor_list_from_tensor(x, [3]), n + 2)
    items = list_ops.tensor_list_concat_lists(items, items, tf.float32)
    return list_ops.tensor_list_stack(items, tf.float32), list_ops.tensor_list_length(items)


def with_gradient(x, n):
    with tf.GradientTape() as tape:
        tape.watch(x)
        (y,) = count_to(n, lambda i, y: [tf.cond(i > 0, lambda: tf.sin(y), lambda: y * y)], x)
    tape.gradient(y, x)  # leaves lists of intermediates in the loop
    return y


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: tf.function(tf.tanh, jit_compile=True)(x) + tf.function(tf.tanh)(x * 2),
        pushed_and_popped,
        written_on_one_side,
        resized_and_joined,
        with_gradient,
    ],
)
def test_functional_forms_match_tensorflow(function):
    assert_function_converts(function, SPECS, *TRIALS)


def test_the_outputs_of_one_cond_share_one_if():
    graph = assert_v1_converts(branch_with_shared_work, SPECS, TRIALS[0])
    assert [name for name in simplified_ops(graph) if name in ("If", "Tanh")] == ["If", "Tanh"]


def test_a_branch_on_a_constant_folds_and_its_dropout_goes():
    def model(x, training):
        return tf.cond(training, lambda: tf.nn.dropout(x, 0.5), lambda: tf.tanh(x))

    graph_def = v1_graph(model, [SPECS[0], tf.TensorSpec([], tf.bool)])[0].as_graph_def()
    assert simplified_ops(mn.load(graph_def, constants={"x1": False})) == ["Tanh"]
    with pytest.raises(mn.MocoError, match="random"):
        mn.convert(graph_def, constants={"x1": True})


def old_dropout(x, keep):
    return x / keep * tf.floor(keep + (tf.random.uniform(tf.shape(x)) * 1.0 + 0.0))


@pytest.mark.parametrize("dropout", [old_dropout, lambda x, keep: v1.nn.dropout(x, keep)])
def test_dropout_that_keeps_everything_disappears(dropout):
    specs = [SPECS[0], tf.TensorSpec([])]
    graph_def = v1_graph(lambda x, keep: tf.tanh(dropout(x, keep)), specs)[0].as_graph_def()
    x = TRIALS[0][0]
    graph = assert_runs_like(graph_def, [([x], [np.tanh(x)])], constants={"x1": 1.0})
    assert simplified_ops(graph) == ["Tanh"]
    with pytest.raises(mn.MocoError, match="random"):
        mn.convert(graph_def, constants={"x1": 0.5})


def test_unequal_items_are_joined_only_if_a_loop_collects_them():
    def ragged(x):
        items = tf.TensorArray(tf.float32, 2, infer_shape=False)
        return items.write(0, x).write(1, x[:2]).concat()

    def lengthening(x):
        items = tf.TensorArray(tf.float32, 3, infer_shape=False)
        return count_to(3, lambda i, items: [items.write(i, x[: i + 1])], items)[0].concat()

    with pytest.raises(mn.MocoError, match="differ in shape"):
        mn.convert(tf.function(ragged), inputs={"x": [3]})
    x = np.float32([4, 5, 6])
    assert_runs_like(tf.function(lengthening), [([x], [[4.0, 4, 5, 4, 5, 6]])], inputs={"x": [3]})


@pytest.mark.parametrize(
    "keywords",
    [{"outputs": ["while/Tanh"]}, {"inputs": ["while/Tanh", "x0", "x1"], "outputs": ["y0"]}],
)
def test_a_cut_inside_a_loop_is_refused(keywords):
    graph, *_ = v1_graph(lambda x, n: count_to(n, lambda i, y: [tf.tanh(y) + y], x), SPECS)
    with pytest.raises(mn.MocoError, match="inside"):
        mn.load(graph.as_graph_def(), **keywords)


def test_default_outputs_skip_what_control_flow_leaves_unread():
    graph, *_ = v1_graph(loop_in_branch_in_loop, SPECS)
    assert mn.load(graph.as_graph_def()).output_names == ("y0",)


def test_miswired_dataflow_gives_a_graph_or_a_moco_error():
    original = v1_graph(loop_in_branch_in_loop, SPECS)[0].as_graph_def().SerializeToString()
    rng, refused = random.Random(0), 0
    for _ in range(200):
        graph_def = v1.GraphDef.FromString(original)
        node, other = rng.sample([node for node in graph_def.node if node.input], 2)
        node.input[0] = other.name
        try:
            mn.load(graph_def, outputs=["y0"])
        except mn.MocoError:
            refused += 1
    assert 0 < refused < 200


def lstm_loop(*, forget_bias=1.0, activation=tf.tanh, steps=5, peephole=0.0, shift=0):
    kernel, bias = sample([3 + 2, 8], seed=1), sample([8], seed=2)

    def function(x):
        def step(t, h, c, outputs):
            gates = tf.concat([tf.gather(x, t), h], 1) @ kernel + bias
            i, j, f, o = tf.split(gates, 4, 1)
            c = c * tf.sigmoid(f + forget_bias) + tf.sigmoid(i) * activation(j)
            h = tf.tanh(c) * tf.sigmoid(o + c * peephole if peephole else o)
            return h, c, outputs.write(4 - t if shift else t, h)

        zeros = tf.zeros([2, 2])
        h, c, outputs = count_to(steps, step, zeros, zeros + 1, tf.TensorArray(tf.float32, steps))
        return h, c, outputs.stack()

    return function


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "LSTM"),
        ({"activation": tf.nn.relu}, "While"),
        ({"steps": 4}, "While"),
        ({"peephole": 0.5}, "While"),
        ({"shift": 1}, "While"),
    ],
)
def test_only_a_loop_that_is_exactly_an_lstm_becomes_one(options, expected):
    graph = assert_v1_converts(
        lstm_loop(**options), [tf.TensorSpec([5, 2, 3])], [sample([5, 2, 3])]
    )
    assert {"LSTM", "While"} & set(simplified_ops(graph)) == {expected}


def test_the_table_shows_tensorflows_type_for_a_list_and_notes_what_it_holds():
    @tf.function(input_signature=[tf.TensorSpec([4, 3], name="x")])
    def doubled(x):
        return tf.map_fn(lambda row: 2 * row, x)

    row = mn.load(doubled).table().query("op == 'TensorListFromTensor'").iloc[0]
    assert (row["dtype"], row["shape"], row["note"]) == ("variant", (), "holds float32[4, 3]")
