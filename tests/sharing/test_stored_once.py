"""Files hold each weight once, and run as their sources do."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import moco_nb as mn
from moco_nb.canonical import interpreter
from tests.passes.support import graph_of, optimised, reasons
from tests.support import assert_close, assert_converts, op_names, sample, samples_for

TARGETS = ["tflite", "onnx", "circle"]
SMALL, LARGE = (sample([n, n], low=-0.1, high=0.1) for n in (60, 160))
KERNEL = sample([32, 3, 3, 32], low=-0.1, high=0.1)
OPERATORS = 9000
"""Room for the operators and the small constants of these graphs."""


def factors(count, seed):
    return sample([count], low=0.5, high=2, seed=seed)


def unrolled(step, matrix):
    def function(b, x):
        for i in range(6):
            x = b.tanh(step(b, x, b.const(matrix.copy()), factors(len(matrix), i)))
        return x

    return graph_of(function, [3, len(matrix)])


STEPS = {
    "plain": lambda b, x, w, s: b.matmul(x, w),
    "one scale": lambda b, x, w, s: b.mul(b.matmul(x, w), 0.5),
    "scaled outputs": lambda b, x, w, s: b.mul(b.matmul(x, w), s),
    "scaled inputs": lambda b, x, w, s: b.matmul(b.mul(x, s), w),
    "scaled weights": lambda b, x, w, s: b.matmul(x, b.mul(s, w)),
    "divided weights": lambda b, x, w, s: b.dense(x, b.transpose(b.div(w, s), (1, 0)), b.const(s)),
    "both ways": lambda b, x, w, s: b.dense(b.tanh(b.matmul(x, w)), w, b.const(s)),
}


@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize("matrix", [SMALL, LARGE], ids=["folded at once", "folded lazily"])
@pytest.mark.parametrize("name", STEPS)
def test_a_matrix_in_every_step(name, matrix, to):
    result = assert_converts(unrolled(STEPS[name], matrix), to)
    assert result.nbytes < matrix.nbytes + OPERATORS


def test_a_scale_is_folded_if_every_use_has_the_same():
    assert "Mul" not in op_names(optimised(unrolled(STEPS["one scale"], LARGE)))
    same_weights = unrolled(lambda b, x, w, s: b.matmul(x, b.mul(w, 0.5)), LARGE)
    assert "Mul" not in op_names(optimised(same_weights))
    result = mn.convert(unrolled(STEPS["scaled outputs"], LARGE))
    assert any("are shared" in text for text in reasons(result))


def conv_net(seed, channels_last=True):
    def function(b, x):
        kernel = KERNEL.copy() if channels_last else KERNEL.transpose(0, 3, 1, 2)
        y = b.conv(x, b.const(kernel), channels_last=channels_last)
        scale, shift = (factors(32, seed + i) for i in range(2))
        shape = [32] if channels_last else [32, 1, 1]
        return {"y": b.relu(b.add(b.mul(y, scale.reshape(shape)), shift.reshape(shape)))}

    return graph_of(function, [1, 5, 6, 32] if channels_last else [1, 32, 5, 6])


@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize(("seed", "multiplications"), [(0, 0), (7, 1)])
def test_signatures_fold_the_batch_norm_that_they_agree_on(seed, multiplications, channels_last):
    graphs = {"a": conv_net(0, channels_last), "b": conv_net(seed, channels_last)}
    result = mn.convert(graphs)
    assert result.nbytes < KERNEL.nbytes + OPERATORS
    runtime = Interpreter(model_content=bytes(result))
    for key, graph in graphs.items():
        assert op_names(result.signatures[key].graph).count("MUL") == multiplications
        (x,) = samples_for(graph)
        assert_close(runtime.get_signature_runner(key)(x0=x).values(), interpreter.run(graph, [x]))


def test_only_the_fold_that_would_copy_is_given_up():
    """Both uses have the first scale. Only one has the second, and a third layer is its own."""

    def function(b, x, y):
        first, second = (b.mul(b.dense(v, b.const(LARGE)), factors(160, 0)) for v in (x, y))
        own = b.mul(b.dense(b.tanh(first), b.const(LARGE + 1)), factors(160, 2))
        return [own, b.mul(second, factors(160, 1))]

    assert op_names(optimised(graph_of(function, [2, 160], [2, 160]))).count("Mul") == 1


def test_the_history_of_a_second_attempt_can_be_replayed():
    graph = unrolled(STEPS["scaled outputs"], LARGE)
    history = mn.convert(graph).history
    for earlier, later in zip(history.records, history.records[1:]):
        assert later.before is earlier.after
    record = next(r for r in history.records if r.name == "fold_into_layers")
    assert op_names(record.graph_after(len(record.rewrites) - 1)).count("Mul") == 6


@pytest.mark.parametrize("to", ["tflite", "onnx"])
def test_a_weight_inside_and_outside_a_loop(to):
    def function(b, x):
        def body(b, i, h):
            return [b.add(i, 1), b.tanh(b.mul(b.matmul(h, b.const(LARGE)), factors(160, 1)))]

        h = b.mul(b.matmul(x, b.const(LARGE)), factors(160, 0))
        return b.while_loop(lambda b, i, h: b.less(i, 3), body, [b.const(0), h])[1]

    assert assert_converts(graph_of(function, [2, 160]), to).nbytes < LARGE.nbytes + OPERATORS


@pytest.mark.parametrize("to", TARGETS)
def test_a_tied_embedding_that_the_source_stores_twice(to):
    table = sample([300, 64])
    b = mn.Builder()
    rows = b.tanh(b.gather(b.const(table), b.input("ids", "int32", [1, 5])))
    graph = b.graph(b.mul(b.matmul(rows, b.const(table.T.copy())), 0.125))
    result = assert_converts(graph, to, [np.array([[0, 299, 7, 7, 1]], np.int32)])
    assert result.nbytes < table.nbytes + OPERATORS


@pytest.mark.parametrize(("perms", "transposes"), [([(0, 2, 1)] * 2, 0), ([(0, 2, 1), None], 1)])
def test_a_permutation_is_folded_if_every_use_has_it(perms, transposes):
    def function(b, *inputs):
        moved = [b.transpose(x, perm) if perm else x for x, perm in zip(inputs, perms)]
        return [b.dense(b.reshape(x, [2, 160]), b.const(LARGE)) for x in moved]

    graph = graph_of(function, [2, 10, 16], [2, 10, 16])
    assert op_names(optimised(graph)).count("Transpose") == transposes
    assert assert_converts(graph, "tflite").nbytes < LARGE.nbytes + OPERATORS


ROW, STEPS_8 = sample([1, 200]), sample([200, 200], "int8", -128, 127)
HALVES = sample([200, 200], "float16")


def triangle(b):
    steps = b.const(np.arange(200, dtype=np.int32))
    return b.where(b.less(b.unsqueeze(steps, [1]), steps), b.const(-9.0), b.const(0.0))


def dequantised(b):
    points = sample([200], "int8").astype(np.float32)
    return b.mul(b.sub(b.cast(b.const(STEPS_8), "float32"), points), factors(200, 0) / 100)


# Each row: a function of x, whose shape is [2, 200, 200], and the bytes that its source stores.
EXPANSIONS = {
    "broadcast": (lambda b, x: b.add(x, b.broadcast_to(b.const(ROW), [200, 200])), 800),
    "scaled tile": (lambda b, x: b.mul(x, b.mul(b.tile(b.const(ROW), [200, 1]), 2)), 800),
    "true tile": (lambda b, x: b.add(x, b.tile(b.const(ROW.reshape(10, 20)), [20, 10])), 800),
    "fill": (lambda b, x: b.concat([x, b.fill([1, 200, 200], 2.0)], 0), 4),
    "outer product": (lambda b, x: b.add(x, b.mul(b.const(ROW), ROW.T)), 800),
    "mask": (lambda b, x: b.add(x, triangle(b)), 800),
    "tiled matrix": (
        lambda b, x: b.matmul(x, b.tile(b.const(HALVES[None], "float32"), [2, 1, 1])), 160_000),
    "float16": (lambda b, x: b.matmul(x, b.cast(b.const(HALVES), "float32")), 80_000),
    "int8": (lambda b, x: b.matmul(x, dequantised(b)), 42_000),
    "uint8": (
        lambda b, x: b.matmul(x, b.mul(b.cast(b.const(STEPS_8.view("uint8")), "float32"), 0.1)),
        40_000),
    "transposed int8": (lambda b, x: b.dense(x, b.transpose(dequantised(b), (1, 0))), 42_000),
}  # fmt: skip


@pytest.mark.parametrize("to", ["tflite", "onnx"])
@pytest.mark.parametrize("name", EXPANSIONS)
def test_folding_does_not_bloat_the_file(name, to):
    function, stored = EXPANSIONS[name]
    assert assert_converts(graph_of(function, [2, 200, 200]), to).nbytes < stored + OPERATORS


def test_a_mask_stays_folded_beside_much_larger_weights():
    def function(b, x):
        return b.dense(b.add(x, triangle(b)), b.const(sample([4000, 200])))

    assert op_names(optimised(graph_of(function, [200, 200]))) == ["Add", "Dense"]


@pytest.mark.parametrize(("sign", "shift"), [(-1, 0), (1, 0.5), (1, 300)])
def test_what_is_no_quantisation_is_folded_as_it_is(sign, shift):
    def function(b, x):
        return b.matmul(x, b.mul(b.sub(b.cast(b.const(STEPS_8), "float32"), shift), sign / 64))

    assert op_names(optimised(graph_of(function, [2, 200]))) == ["Dense"]


@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize(("start", "is_shuffled"), [(0, False), (3, False), (6, False), (3, True)])
def test_a_slice_assignment_needs_no_table(start, is_shuffled, to):
    table = np.stack(np.indices([2, 4, 20]), -1, dtype=np.int32) + np.int32([0, start, 0])
    table = table[:, :, ::-1] if is_shuffled else table
    graph = graph_of(lambda b, x, y: b.scatter_nd(x, b.const(table), y), [2, 10, 20], [2, 4, 20])
    assert ("ScatterND" in op_names(optimised(graph))) == is_shuffled
    assert_converts(graph, to)


def halves(b, *shape, low=-0.1):
    return b.cast(b.const(sample(shape, "float16", low, 0.1)), "float32")


def test_a_float16_bias_still_joins_its_layer():
    graph = graph_of(lambda b, x: b.add(b.matmul(x, halves(b, 8, 1024)), halves(b, 1024)), [2, 8])
    assert op_names(assert_converts(graph, "tflite").graph) == ["DEQUANTIZE", "FULLY_CONNECTED"]


@pytest.mark.parametrize("to", ["tflite", "onnx"])
def test_int8_weights_with_float16_scales_stay_int8(to):
    steps = sample([64, 1024], "int8", -128, 127)

    def function(b, x):
        return b.matmul(x, b.mul(b.cast(b.const(steps), "float32"), halves(b, 1024, low=0.01)))

    assert assert_converts(graph_of(function, [2, 64]), to).nbytes < 1.4 * steps.nbytes


def test_a_batch_norm_still_folds_into_a_float16_kernel():
    def function(b, x):
        return b.relu(b.add(b.mul(b.conv(x, halves(b, 32, 3, 3, 8)), factors(32, 0)), 0.5))

    assert op_names(assert_converts(graph_of(function, [1, 5, 6, 8]), "tflite").graph) == [
        "CONV_2D"
    ]


def test_attempts_end_although_a_rule_makes_new_weights_each_time():
    attempts = []

    @mn.rule("Tanh", name="mine")
    def new_layers(m):
        attempts.append(m.b.const(LARGE + len(attempts)))
        assert len(attempts) < 10
        first, second = (m.b.dense(x, attempts[-1]) for x in (m.inputs[0], -m.inputs[0]))
        return first * factors(160, 0) + second * factors(160, 1)

    try:
        graph = graph_of(lambda b, x: b.tanh(b.dense(b.dense(x, w := b.const(LARGE)), w)), [2, 160])
        assert "TANH" not in op_names(mn.convert(graph).graph)
    finally:
        mn.remove_rule("mine")
    assert len(attempts) > 1
