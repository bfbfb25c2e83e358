from tests.passes.support import graph_of, optimised, weights
from tests.support import assert_converts, op_names


def wasteful_loop(b, x):
    def body(b, i, y, feeder, unused, matrix):
        return [b.add(i, 1), b.add(b.matmul(y, matrix), feeder), b.tanh(feeder), b.exp(y), matrix]

    state = [b.const(0), x, x, x, weights(b, 3, 3)]
    return b.while_loop(lambda b, i, *_: b.less(i, 3), body, state)[1]


def wasteful_branch(b, x):
    other = b.exp(x)
    is_positive = b.greater(b.reduce_sum(x), 0)
    return b.cond(is_positive, lambda b: [b.tanh(x), other], lambda b: [b.neg(x), b.sin(other)])[0]


def test_loop_keeps_only_the_state_that_matters_and_sees_its_constants():
    graph = graph_of(wasteful_loop, [2, 3])
    (loop,) = optimised(graph).nodes
    assert len(loop.inputs) == len(loop.outputs) == 3
    assert op_names(loop.regions[1]) == ["Add", "Dense", "Add", "Tanh"]
    assert_converts(graph, "tflite")


def test_branch_drops_an_unused_result_and_what_fed_it():
    graph = graph_of(wasteful_branch, [2, 3])
    assert [n.op.name for n in optimised(graph).walk()] == [
        "ReduceSum",
        "Greater",
        "If",
        "Tanh",
        "Neg",
    ]
    assert_converts(graph, "tflite")
