"""The quick mode. scripts/fuzz.py runs the same checks on as many seeds as it is asked for."""

import pytest

from tests.generated.checking import GROWERS, check_graph
from tests.generated.mutation import KINDS, check_mutation


@pytest.mark.parametrize("framework", GROWERS)
@pytest.mark.parametrize("seed", range(60))
def test_generated_graph_matches_in_every_target(framework, seed):
    assert len(check_graph(framework, seed)) == 3


@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_file_converts_or_is_refused(kind):
    assert "refused" in {outcome for seed in range(40) for outcome in check_mutation(kind, seed)}
