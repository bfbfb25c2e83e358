"""The quick mode. scripts/fuzz.py runs the same checks on as many seeds as it is asked for."""

import pytest

from tests.generated.checking import GROWERS, check_graph


@pytest.mark.parametrize("framework", GROWERS)
@pytest.mark.parametrize("seed", range(60))
def test_generated_graph_matches_in_every_target(framework, seed):
    assert len(check_graph(framework, seed)) == 3
