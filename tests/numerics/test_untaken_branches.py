"""A branch that is valid only at the sizes for which it is taken."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import moco_nb as mn
from tests.passes.support import graph_of
from tests.support import assert_close, sample
from tests.tflite.support import RESOLVERS

TABLE = sample([6, 2])
ON_SIX_ROWS = {
    "reshape": (
        lambda b, x: b.reduce_sum(b.reshape(x, [3, 2, 2]), [0]),
        lambda x: x.reshape(3, 2, 2).sum(0),
    ),
    "broadcast": (lambda b, x: b.add(x, TABLE), lambda x: x + TABLE),
    "product": (lambda b, x: b.matmul(b.const(TABLE.T), x), lambda x: TABLE.T @ x),
}


def guarded(function):
    def build(b, x):
        is_six = b.equal(b.dim(x, 0), 6)
        return b.cond(is_six, lambda b: [function(b, x)], lambda b: [b.neg(x)])

    return graph_of(build, ["rows", 2])


@pytest.mark.parametrize("resolver", RESOLVERS)
@pytest.mark.parametrize("name", ON_SIX_ROWS)
def test_each_size_takes_its_branch(name, resolver):
    function, expected = ON_SIX_ROWS[name]
    model = bytes(mn.convert(guarded(function)))
    runtime = Interpreter(model_content=model, experimental_op_resolver_type=resolver)
    for rows in (3, 6, 6, 5, 6):
        x = sample([rows, 2], seed=rows)
        got = runtime.get_signature_runner()(x0=x).values()
        assert_close(got, [expected(x) if rows == 6 else np.negative(x)])


def test_a_branch_for_any_size_gains_no_operator():
    result = mn.convert(guarded(lambda b, x: b.tanh(x)))
    assert "WHERE" not in {op.name for op in result.graph.ops}
