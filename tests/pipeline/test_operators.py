"""Python's operators on values emit nodes, each into the builder that is at work."""

import numpy as np
import pytest

import moco_nb as mn
from tests.support import RUN, assert_close, sample

FORMULAS = {
    "affine": lambda x, y: x * 2 + y - 0.5,
    "reflected": lambda x, y: 1 - 3 / (2 + abs(x)) + 2 * -y,
    "arrays": lambda x, y: np.float32([1, 2, 3]) * x + np.float32(2) * y,
    "floors": lambda x, y: x // 0.75 + y % 1.25,
    "powers": lambda x, y: x**2 + 2**y,
    "product": lambda x, y: x @ y,
}
X, Y = sample((3, 3)), sample((3, 3), seed=1)


@pytest.mark.parametrize("to", ["tflite", "onnx"])
@pytest.mark.parametrize("name", FORMULAS)
def test_operators_mean_what_they_do_in_numpy(name, to):
    b = mn.Builder()
    x, y = (b.input(input_name, "float32", [3, 3]) for input_name in "xy")
    model = bytes(mn.convert(b.graph({"z": FORMULAS[name](x, y)}), to=to))
    assert_close(RUN[to](model, [X, Y]), [FORMULAS[name](X, Y)])


def test_two_builders_in_turn_each_get_their_own_nodes():
    first, second = mn.Builder(), mn.Builder()
    x, y = first.input("x", "float32", [3]), second.input("y", "float32", [3])
    assert (x + 1) * (x - 1) is first.nodes[-1].output
    assert -y is second.nodes[-1].output
    assert (len(first.nodes), len(second.nodes)) == (3, 1)
    with pytest.raises(mn.UsageError, match=r"values from one moco_nb\.Builder"):
        x + y


def test_in_a_branch_operators_emit_into_the_branch():
    b = mn.Builder()
    x, flag = b.input("x", "float32", [3]), b.input("flag", "bool", [])
    (y,) = b.cond(flag, lambda _: [x * 2], lambda _: [x - 1])
    graph = b.graph({"y": y + 1})
    assert [node.op.name for node in graph.walk()] == ["If", "Mul", "Sub", "Add"]
    assert [node.op.name for node in graph.nodes] == ["If", "Add"]


def test_operators_work_in_a_rule():
    @mn.rule("Exp")
    def cube_instead(m):
        return m.inputs[0] * m.inputs[0] * m.inputs[0]

    try:
        b = mn.Builder()
        result = mn.convert(b.graph({"y": b.exp(b.input("x", "float32", [3, 3]))}))
    finally:
        mn.remove_rule("cube_instead")
    assert_close(RUN["tflite"](bytes(result), [X]), [X**3])
