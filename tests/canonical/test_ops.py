"""Each op's three descriptions agree: its types, its evaluation and its decomposition."""

import pytest

from moco_nb.canonical import CANONICAL, Trait, interpreter, ops_with
from moco_nb.ir.verifier import verify_graph
from moco_nb.rewrite import Log, RulePass
from tests.canonical.cases import CASES, OPEN_SIZES
from tests.support import assert_close

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def checked_run(graph, inputs):
    def check(value, array):
        assert array.dtype == value.dtype
        assert array.ndim == value.rank
        for dim, size in zip(value.shape, array.shape):
            if isinstance(dim, int) or not dim.is_anonymous:
                assert eval(str(dim), {**OPEN_SIZES}) == size, f"{value} is {array.shape}"

    verify_graph(graph)
    return interpreter.run(graph, inputs, check)


def decomposed_once(graph):
    once, original = RulePass("decompose", ""), set(graph.producers)

    @once.rule()
    def decompose(m):
        is_primitive = m.node.op.name == "Gather" and not m.attrs["batch_dims"]
        if m.node.op.decompose and m.output in original and not is_primitive:
            return m.node.op.decompose(m.b, *m.inputs, **m.attrs)
        return None

    return once.run(graph, Log())


def test_the_cases_cover_every_op_under_distinct_names():
    draws = ops_with(Trait.RANDOM)  # Their results are judged by distribution, in tests/reach.
    assert {op for case in CASES for op in case.graph().ops} == set(CANONICAL.values()) - draws
    assert len({case.name for case in CASES}) == len(CASES)


@each_case
def test_types_and_decompositions_agree_with_evaluation(case):
    graph = case.graph()
    want = checked_run(graph, case.samples())
    assert_close(checked_run(decomposed_once(graph), case.samples()), want, case.tolerance)
