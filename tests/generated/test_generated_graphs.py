"""The quick mode. scripts/fuzz.py runs the same checks on as many seeds as it is asked for."""

import pytest

import moco_nb as mn
from tests.generated.checking import GROWERS, Runner, check_graph
from tests.generated.mutation import KINDS, check_mutation
from tests.generated.stateful import check_stateful_graph
from tests.support import assert_close, sample

_SEEDS = range(150)


@pytest.mark.parametrize("framework", GROWERS)
@pytest.mark.parametrize("seed", _SEEDS)
def test_generated_graph_matches_in_every_target(framework, seed):
    assert len(check_graph(framework, seed)) == 3


def test_a_circle_file_that_onert_rejects_fails_unless_the_result_said_so():
    b = mn.Builder()
    graph, x = b.graph(b.cumsum(b.input("x", "float32", [4]), 0)), sample([4])
    assert_close(Runner("circle", mn.convert(graph, "circle"))([x]), [x.cumsum()])
    unannounced = mn.convert(graph, "circle", skip_passes="report_missing_kernels")
    with pytest.raises(Exception, match="NNFW_STATUS_ERROR"):
        Runner("circle", unannounced)([x])


@pytest.mark.parametrize("seed", range(20))
def test_generated_graph_with_state_matches_call_after_call(seed):
    assert len(check_stateful_graph(seed)) == 3


@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_file_converts_or_is_refused(kind):
    assert "refused" in {outcome for seed in range(40) for outcome in check_mutation(kind, seed)}
