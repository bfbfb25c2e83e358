"""Branches, loops, sequences and local functions, against onnxruntime."""

import numpy as np
import pytest

import moco_nb as mn
from tests.onnx_import.models import assert_matches, parse
from tests.support import run_onnx, sample

WIDE, NARROW = sample((4, 3)), sample((2, 3), seed=1)
ROWS = [[WIDE], [NARROW]]
COUNTED = [[WIDE, np.array(3)], [NARROW, np.array(1)]]
CONSTANTS = (
    "int64 zero = {0}, int64 one = {1}, int64 three = {3}, int64[1] first = {0}, bool yes = {1}"
)
MATRIX = "float[n, 3] x"
WITH_COUNT = "float[n, 3] x, int64 k"

MODELS = {
    "an If that captures from two levels": (WITH_COUNT, COUNTED, """
        many = Greater(k, one)
        y = If(many) <then_branch = t () => (r) {
            r = If(many) <then_branch = tt () => (s) { s = Mul(x, x) },
                          else_branch = te () => (s) { s = Neg(x) }>
        }, else_branch = e () => (r) { r = Concat<axis = 0>(x, x) }>"""),
    "a counted Loop with a scan output": (WITH_COUNT, [*COUNTED, [WIDE, np.array(0)]], """
        y, all = Loop(k, yes, x) <body = b (int64 i, bool c, float[n, 3] s)
                                           => (d, t, float[n, 3] u) {
            d = Identity(c)  f = Cast<to = 1>(i)  t = Add(s, f)  u = Mul(t, x)
        }>
        z = ReduceSum(all)"""),
    "a Loop that stops itself and grows": (MATRIX, ROWS, """
        y, z = Loop(, yes, x) <body = b (int64 i, bool c, float[?, 3] s) => (d, t, u) {
            d = Less(i, one)  t = Concat<axis = 0>(s, x)  u = ReduceMax<keepdims = 0>(t, first)
        }>"""),
    "a Loop whose body stops it, with no condition given": (MATRIX, ROWS, """
        y, z = Loop(three, , x) <body = b (int64 i, bool c, float[?, 3] s) => (d, t, u) {
            d = Less(i, one)  t = Add(s, s)  u = Neg(t)
        }>"""),
    "a Loop that stops at a size": ("float[4, 3] x", ROWS[:1], """
        limit = Constant<value_int = 12>()
        y, z = Loop(limit, yes, x) <body = b (int64 i, bool c, float[?, 3] s) => (d, t, u) {
            t = Concat<axis = 0>(s, x)  rows = Shape<end = 1>(t)  d = Less(rows, limit)
            u = ReduceSum<keepdims = 0>(t, first)
        }>"""),
    "a Scan with axes and directions": (MATRIX, ROWS, """
        start = ReduceSum<keepdims = 0>(x, first)
        columns = Transpose(x)
        y, z = Scan(start, x, columns) <num_scan_inputs = 2, scan_input_axes = [0, 1],
            scan_input_directions = [0, 1], scan_output_axes = [-1], scan_output_directions = [1],
            body = b (s, p, q) => (t, u) { t = Sub(p, s)  u = Mul(t, q) }>"""),
    "a sequence of unequal tensors": (MATRIX, ROWS, """
        sizes = Constant<value_ints = [1, 2]>()
        parts = SplitToSequence<axis = 1>(x, sizes)
        longer = SequenceInsert(parts, x, one)
        shorter = SequenceErase(longer, zero)
        y = ConcatFromSequence<axis = 1>(shorter)
        z = SequenceLength(longer)"""),
    "a sequence of open length": (WITH_COUNT, COUNTED, """
        rows = SplitToSequence<keepdims = 0>(x)
        row = SequenceAt(rows, k)
        fewer = SequenceErase(rows, k)
        more = SequenceInsert(fewer, row, zero)
        y = ConcatFromSequence<axis = 1, new_axis = 1>(more)
        z = ConcatFromSequence<axis = 0>(fewer)"""),
    "a Loop that appends to a sequence": (WITH_COUNT, COUNTED, """
        empty = SequenceEmpty()
        filled = Loop(k, yes, empty) <body = b (int64 i, bool c, s) => (d, t) {
            d = Identity(c)  f = Cast<to = 1>(i)  item = Add(x, f)  t = SequenceInsert(s, item)
        }>
        y = ConcatFromSequence<axis = 1>(filled)"""),
    "a fixed Loop that appends unequal tensors": (MATRIX, ROWS, """
        empty = SequenceEmpty()
        filled = Loop(three, yes, empty) <body = b (int64 i, bool c, s) => (d, t) {
            d = Identity(c)  end = Unsqueeze(i, first)  item = Slice(x, first, end)
            t = SequenceInsert(s, item)
        }>
        y = ConcatFromSequence<axis = 0>(filled)"""),
    "sequences through If and SequenceMap": (WITH_COUNT, COUNTED, """
        many = Greater(k, one)
        pair = If(many) <then_branch = t () => (r) { r = SequenceConstruct(x, x) },
                         else_branch = e () => (r) { m = Neg(x)  r = SequenceConstruct(m, x) }>
        mapped = SequenceMap(pair, x) <body = b (float[n, 3] p, float[n, 3] q) => (float[n, 3] w) {
            w = Max(p, q)
        }>
        y = ConcatFromSequence<axis = 1>(mapped)"""),
    "an optional": (MATRIX, ROWS, """
        maybe = Optional(x)  y = OptionalGetElement(maybe)  z = OptionalHasElement(maybe)"""),
}  # fmt: skip


def model_of(inputs, body, rest=""):
    outputs = "y, z" if "z = " in body else "y"
    return parse(f"g ({inputs}) => ({outputs}) <{CONSTANTS}> {{ {body} }} {rest}")


@pytest.mark.parametrize("name", MODELS)
def test_matches_onnxruntime(name):
    inputs, feeds, body = MODELS[name]
    assert_matches(model_of(inputs, body), *feeds)


def test_local_functions_take_attributes_defaults_and_other_functions():
    header = '<domain: "my", opset_import: ["": 18, "my": 1]>'
    functions = f"""
        {header} Leak <slope: float = 0.25> (a) => (r) {{ r = LeakyRelu<alpha: float = @slope>(a) }}
        {header} Both <by> (a, low) => (r, s) {{
            t = my.Leak<slope: float = @by>(a)  r = Clip(t, low)  s = my.Leak(a)
        }}"""
    assert_matches(model_of(MATRIX, "y, z = my.Both<by = 0.5>(x)", functions), *ROWS)


SQUEEZE_IF_ONE = """
    size = Shape<end = 1>(x)  is_one = Equal(size, one)
    row = If(is_one) <then_branch = t () => (r) { r = Squeeze(x, first) },
                      else_branch = e () => (r) { r = Identity(x) }>"""


def test_a_branch_after_which_the_model_fails_is_ruled_out():
    model = model_of(MATRIX, SQUEEZE_IF_ONE + 'y = Einsum<equation = "i,j->ij">(row, row)')
    assert_matches(model, [WIDE[:1]])
    assert "keeps its then branch" in mn.load(model).provenance.notes[0]


def test_two_possible_ranks_are_refused_until_the_shape_is_given():
    model = model_of(MATRIX, SQUEEZE_IF_ONE + "y = Softmax<axis = 0>(row)")
    with pytest.raises(mn.MocoError, match="Fix the sizes of 'x'"):
        mn.convert(model)
    assert_matches(model, [WIDE], inputs={"x": [4, 3]})


def test_a_constant_given_for_a_weight_reaches_the_branches():
    body = """many = Greater(k, zero)
        y = If(many) <then_branch = t () => (r) { r = Add(k, three) },
                      else_branch = e () => (r) { r = Neg(k) }>"""
    result = mn.convert(model_of("int64 k", body), to="onnx", constants={"three": 40})
    assert run_onnx(bytes(result), [np.array(2)])[0] == 42


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("y = SequenceConstruct(x, x)", "cannot be an output"),
        ("r = Constant<value_float = 0.5>()  y = Dropout(x, r, yes)", "at random"),
        ("y = Squeeze(x)", "open sizes decide its rank"),
        (
            """y = Loop(three, yes, x) <body = b (i, c, s) => (d, t) {
                d = Identity(c)  t = my.Unheard(s) }>""",
            "my.Unheard",
        ),
    ],
)
def test_what_is_not_exact_is_refused(body, complaint):
    graph = mn.load(model_of(MATRIX, body))
    with pytest.raises(mn.MocoError, match=complaint):
        mn.convert(graph)
