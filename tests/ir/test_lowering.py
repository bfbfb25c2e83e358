"""A node's faults are the model's, and a lowering's bugs are the code's."""

import traceback
from functools import wraps

import numpy as np
import pytest
from onnx import parser

import moco_nb as mn
from moco_nb.canonical import interpreter
from moco_nb.ir import Dialect
from moco_nb.ir.lowering import forwards


def onnx_model(body):
    header = '<ir_version: 10, opset_import: ["": 18, "my": 1]>'
    return parser.parse_model(f"{header} g (float[2] x, bool c) => (float[2] y) {{ {body} }}")


@pytest.fixture
def register(monkeypatch):
    """Registers a user's lowering of an ONNX op, for one test."""

    def register(name, function, **keywords):
        op = mn.dialect("onnx")[name]
        monkeypatch.setattr(op, "lowering", op.lowering)
        monkeypatch.setattr(op, "harmless", set(op.harmless))
        mn.lowering("onnx", name, **keywords)(function)

    return register


def ours(function):
    """The function, as if it were one of the package's own."""
    function.__module__ = "moco_nb.dialects.onnx.lower"
    return function


BUGS = [
    (AttributeError, lambda b, x: b.dvi(x, 2)),
    (TypeError, lambda b, x: b.softmax(x, axes=0)),
    (TypeError, lambda b, x: b.add(x, x, x)),
    (TypeError, lambda b, x: None),
    (KeyError, lambda b, x: {}["alpha"]),
    (NameError, lambda b, x: undefined),  # noqa: F821
]
BODIES = [
    "[here] y = Softsign(x)",
    """y = If(c) <then_branch = a () => (float[2] t) { [here] t = Softsign(x) },
                 else_branch = b () => (float[2] e) { e = Neg(x) }>""",
]


@pytest.mark.parametrize("body", BODIES, ids=["top", "region"])
@pytest.mark.parametrize(
    ("kind", "function", "whose"),
    [
        *[(*bug, whose) for bug in BUGS for whose in ("ours", "a user's")],
        (IndexError, lambda b, x: x.shape[3], "a user's"),
        (ValueError, lambda b, x: int("x"), "a user's"),
    ],
)
def test_a_bug_in_a_lowering_surfaces_as_itself(register, body, kind, function, whose):
    def buggy(b, x):
        return function(b, x)

    register("Softsign", ours(buggy) if whose == "ours" else buggy)
    with pytest.raises(kind) as caught:
        mn.convert(onnx_model(body))
    (note,) = caught.value.__notes__
    assert "here" in note and "Softsign" in note
    frames = [frame.name for frame in traceback.extract_tb(caught.tb)]
    assert "buggy" in frames or "must return" in str(caught.value)


@pytest.mark.parametrize("kind", [AttributeError, TypeError, KeyError, ValueError])
def test_a_bug_in_a_rule_surfaces_as_itself(kind):
    @mn.rule("Neg")
    def buggy(m):
        raise kind("a slip")

    try:
        with pytest.raises(kind, match="a slip") as caught:
            mn.convert(onnx_model("[here] y = Neg(x)"))
    finally:
        mn.remove_rule("buggy")
    assert "here" in caught.value.__notes__[0]


def test_a_rule_runs_though_it_has_the_name_of_a_built_in_pass():
    @mn.rule("Abs")
    def remove_identities(m):
        return m.b.neg(m.inputs[0])

    try:
        graph = mn.convert(onnx_model("t = Abs(x) y = Identity(t)")).stages["simplified"]
    finally:
        mn.remove_rule("remove_identities")
    assert [node.op for node in graph.nodes] == [mn.ops.Neg]


def blocker_of(op, inputs, attrs):
    b = mn.Builder()
    b.emit(op, [b.input("x", "float32", [2]) if present else None for present in inputs], attrs)
    return b.nodes[-1].blocker


@pytest.mark.parametrize(
    ("inputs", "attrs", "message"),
    [
        ([1], {"axis": 0}, "it lacks its input 1 (y)"),
        ([1, 0], {"axis": 0}, "it lacks its input 1 (y)"),
        ([1, 1, 1], {"axis": 0}, "it has 3 inputs, but takes at most 2"),
        ([1, 1], {}, "it lacks the attribute axis"),
        ([1, 1], {"axis": (0,)}, "its attribute axis cannot be of type tuple"),
    ],
)
@pytest.mark.parametrize(
    ("owner", "kind"), [(ours, mn.InvalidModel), (lambda f: f, mn.Unsupported)]
)
def test_a_node_that_contradicts_its_lowering_is_refused(inputs, attrs, message, owner, kind):
    def join(b, x: "Value", y: "Value", *, axis: "int"):  # noqa: F821
        return b.concat([x, y], axis)

    @wraps(join)
    def wrapper(*arguments, axis=None, **_):
        return join(*arguments, **{} if axis is None else {"axis": axis})

    dialect = Dialect("test")
    dialect.op("Join")(owner(wrapper))
    blocker = blocker_of(dialect["Join"], inputs, attrs)
    assert type(blocker) is kind and message in str(blocker)


def test_forwarded_attributes_are_read_and_no_others():
    def scaled(b, x, *, scale):
        return x * scale

    dialect = Dialect("test", lambda op, name, attrs: name == "T")

    @dialect.op("Affine", harmless=["debug"])
    @forwards(scaled)
    def affine(b, x, *, shift, **attrs):
        return scaled(b, x, **attrs) + shift

    attrs = {"scale": 2, "shift": 1, "T": "float32", "debug": 1}
    assert blocker_of(dialect["Affine"], [1], attrs) is None
    blocker = blocker_of(dialect["Affine"], [1], attrs | {"power": 3})
    assert type(blocker) is mn.Unsupported and "'power'" in str(blocker)


def test_a_users_lowering_must_read_what_may_matter(register):
    def run(body):
        graph = mn.convert(onnx_model(body)).stages["simplified"]
        return interpreter.run(graph, [np.float32([1, -2]), np.True_])[0].tolist()

    custom = 'y = my.Scale <scale = 3.0, label = "first"> (x)'
    register("my.Scale", lambda b, x, *, scale: x * scale)
    with pytest.raises(mn.Unsupported, match="attribute 'label'"):
        run(custom)
    register("my.Scale", lambda b, x, *, scale: x * scale, harmless=["label"])
    assert run(custom) == [3, -6]
    register("Elu", lambda b, x: b.elu(x))
    assert run("y = Elu <alpha = 1.0> (x)") == run("y = Elu(x)")
    with pytest.raises(mn.Unsupported, match="attribute 'alpha'"):
        run("y = Elu <alpha = 2.0> (x)")


def test_a_built_in_lowering_refuses_an_attribute_from_the_future():
    with pytest.raises(mn.Unsupported, match="attribute 'saturate'"):
        mn.convert(onnx_model("y = Neg <saturate = 1> (x)"))


@pytest.mark.parametrize("name", ["onnx", "tfl", "circle"])
def test_no_set_of_operands_shows_as_a_bug(name):
    """TensorFlow's importer counts a node's operands itself. These formats' files can hold any."""
    dialect, bugs = mn.dialect(name), {}
    for op in dialect.supported():
        for inputs in ([], [0], [1], [1, 0], [0, 1], [1, 1], [1, 0, 0], [1] * 3, [1] * 5, [1] * 30):
            try:
                blocker_of(dialect[op], inputs, {"opset": 21} if name == "onnx" else {})
            except Exception as error:
                bugs[op] = inputs, error
    assert bugs == {}
