"""A mirror padding that is longer than its axis, which no runtime's own operator takes."""

import pytest

import moco_nb as mn
from moco_nb.options import TARGETS
from tests.support import assert_converts, sample


@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize("mode", ["reflect", "symmetric"])
@pytest.mark.parametrize("on_dynamic_axis", [(0, 0), (1, 2)])
def test_a_long_mirror_beside_a_dynamic_axis(to, mode, on_dynamic_axis):
    b = mn.Builder()
    x = b.input("x", "float32", ["rows", 3])
    graph = b.graph({"y": b.pad(x, [on_dynamic_axis, (7, 4)], mode=mode)})
    assert_converts(graph, to, [sample((4, 3))])
