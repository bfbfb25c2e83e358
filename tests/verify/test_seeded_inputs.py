"""The drawn inputs reach faults that show only on zeros, or at certain sizes."""

import numpy as np
import pytest

import moco_nb as mn
from moco_nb.verify.inputs import sizes
from moco_nb.verify.inputs.feeds import SeededInputs
from moco_nb.verify.running.pair import ModelPair
from moco_nb.verify.running.runners import SourceRunner, Workspace
from tests.onnx_import.models import parse
from tests.support import sample
from tests.verify.models import as_file, one_op


def drawn(source, **keywords):
    """The ordinary feeds and the edge cases, each as {input name: array}."""
    graph = mn.load(source, **keywords)
    with (workspace := Workspace(60)):
        runner = SourceRunner(graph, workspace)
        seeded = SeededInputs(ModelPair(runner, runner), 0)
        groups = seeded.ordinary(4), seeded.edge_cases()
    return [[dict(zip(graph.input_names, feed)) for feed in feeds] for feeds in groups]


def assert_only_edge_cases_tell(right, wrong):
    assert mn.compare(right, right).ok
    assert mn.compare(right, wrong, drawn(right)[0]).ok
    assert mn.compare(right, wrong).verdict == "differs"


def norms(b, x, axes):
    return b.sqrt(b.reduce_sum(b.square(x), axes, keepdims=True))


@pytest.mark.parametrize("axes", [[0], [1], [2], [0, 1, 2]], ids=str)
def test_a_nan_on_a_row_of_zeros_is_found(axes):
    def guarded(b, x):
        return b.div(x, b.maximum(norms(b, x, axes), 1e-9))

    builds = guarded, lambda b, x: b.div(x, norms(b, x, axes))
    assert_only_edge_cases_tell(*(as_file(one_op(build, [6, 7, 8])) for build in builds))


def test_a_row_of_zeros_comes_among_other_rows():
    zeros, mixed = (feed["x0"] for feed in drawn(as_file(one_op(lambda b, x: b.neg(x), [3, 4])))[1])
    assert not zeros.any()
    assert mixed.any(axis=1).tolist() == [False, True, True]


def test_an_input_that_ends_a_loop_is_never_zeroed():
    def build(b, x, y):
        def is_small(b, x, y):
            return b.less(b.reduce_max(b.abs(x), [0]), 100)

        return b.while_loop(is_small, lambda b, x, y: [b.mul(x, 2), b.add(y, 1)], [x, y])[1]

    zeros = drawn(as_file(one_op(build, [9], [9])))[1][0]
    assert zeros["x0"].all() and not zeros["x1"].any()


def test_arithmetic_that_overflows_on_long_audio_is_found():
    def resampled_length(dtype):
        def build(b, x):
            length = b.cast(b.shape(x), dtype)
            return b.cast(b.trunc_div(b.mul(length, 22050), 16000), "float32")

        return as_file(one_op(build, ["samples"]))

    assert_only_edge_cases_tell(resampled_length("int64"), resampled_length("int32"))


def test_a_share_of_a_size_that_rounds_the_other_way_is_found():
    def margin(dtype):
        return parse(f"""g (float[h, w] x) => (int64[2] y)
        <float asked = {{0.8}}, {dtype} one = {{1}}> {{
            shape = Shape(x)  size = CastLike(shape, one)  share = CastLike(asked, one)
            kept = Mul(size, share)
            rest = Sub(size, kept)  y = Cast<to = 7>(rest)
        }}""")

    assert mn.compare(margin("double"), margin("float")).verdict == "differs"


def test_large_sizes_stop_where_attention_would_be_too_costly():
    def longest(build):
        edge_cases = drawn(as_file(one_op(build, [1, "t", 4])))[1]
        return max(feed["x0"].shape[1] for feed in edge_cases)

    assert longest(lambda b, x: b.reduce_max(b.dense(x, b.const(sample([64, 4]))), [2])) == 160_000
    assert longest(lambda b, x: b.matmul(b.softmax(b.matmul(x, x, False, True)), x)) == 2_000


CROP = "g (float[n] a, float[n] b) => (float[?] y) <int64[1] zero = {{0}}> {{ {} }}"


def test_sizes_that_share_only_a_label_are_drawn_apart():
    right = parse(CROP.format("end = Shape(b)  part = Slice(a, zero, end)  y = Neg(part)"))
    assert_only_edge_cases_tell(right, parse(CROP.format("y = Neg(a)")))


def test_sizes_that_the_user_names_alike_stay_equal():
    source = parse(CROP.format("y = Concat<axis = 0>(a, b)"))
    ordinary, edge_cases = drawn(source, inputs={"a": ["k"], "b": ["k"]})
    assert all(feed["a"].shape == feed["b"].shape for feed in ordinary + edge_cases)
    assert any(feed["a"].shape != feed["b"].shape for feed in drawn(source)[1])


def test_a_size_that_may_only_broadcast_is_drawn_as_one():
    edge_cases = drawn(parse(CROP.format("y = Add(a, b)")))[1]
    assert {(len(feed["a"]) == 1, len(feed["b"]) == 1) for feed in edge_cases} == {
        (False, False),
        (True, False),
        (False, True),
    }


@pytest.mark.parametrize(
    ("build", "shapes"),
    [
        (lambda b, x, y: b.add(b.concat([x, x], 1), y), ([1, "a"], [1, "b"])),
        (lambda b, x, y: b.matmul(x, y), (["a", "b"], ["c", "d"])),
        (lambda b, x: b.dense(x, b.const(sample([3, 77]))), (["n", "features"],)),
    ],
    ids=["double", "product", "fixed"],
)
def test_sizes_that_the_graph_ties_are_found(build, shapes):
    report = mn.convert(one_op(build, *shapes), to="onnx").verify()
    assert report.ok and not report.notes


def language_model(layers, mask_label="total"):
    """Attention over a cache. The mask is sliced, so one that is too long would run as well."""
    caches = "".join(f", float[batch, past, 4] past_{i}" for i in range(layers))
    steps = "".join(
        f"""k{i} = Concat<axis = 1>(past_{i}, x{i})  t{i} = Transpose<perm = [0, 2, 1]>(k{i})
        s{i} = MatMul(x{i}, t{i})  n{i} = Shape<start = 2>(s{i})
        m{i} = Slice(mask, zero, n{i}, two)
        b{i} = Mul(s{i}, m{i})  p{i} = Softmax(b{i})  x{i + 1} = MatMul(p{i}, k{i})
        """
        for i in range(layers)
    )
    table = ", ".join(map(str, sample([24])))
    return parse(f"""g (int64[batch, new] input_ids, int64[batch, {mask_label}] attention_mask,
        int64[batch, new] position_ids{caches}) => (float[batch, new, 4] x{layers})
        <float[6, 4] table = {{{table}}}, int64[1] zero = {{0}}, int64[1] one = {{1}},
        int64[1] two = {{2}}> {{
            words = Gather(table, input_ids)  where = Cast<to = 1>(position_ids)
            column = Unsqueeze(where, two)  wave = Sin(column)  x0 = Add(words, wave)
            flags = Cast<to = 1>(attention_mask)  mask = Unsqueeze(flags, one)
            {steps}
        }}""")


@pytest.mark.parametrize("mask_label", ["total", "?"])
def test_a_caches_mask_is_past_plus_new(mask_label):
    source = language_model(2, mask_label)
    ordinary, edge_cases = drawn(source)
    first_call = next(feed for feed in edge_cases if not feed["past_0"].size)
    for feed in (*ordinary, first_call):
        past, new = feed["past_1"].shape[1], feed["input_ids"].shape[1]
        assert feed["attention_mask"].shape[1] == past + new
        assert feed["attention_mask"].all()
        assert feed["position_ids"][0].tolist() == list(range(past, past + new))
    assert mn.convert(source, to="tflite").verify().ok


def test_more_caches_take_no_more_tries(monkeypatch):
    tries, inferred_at = [], sizes.inferred_at
    monkeypatch.setattr(sizes, "inferred_at", lambda *given: tries.append(1) or inferred_at(*given))
    drawn(language_model(3))
    few = len(tries)
    drawn(language_model(30))
    assert len(tries) - few <= few + 4


def test_padding_comes_after_at_least_one_token():
    source = parse(
        "g (int64[n, t] attention_mask) => (float[n, t] y) { y = Cast<to = 1>(attention_mask) }"
    )
    masks = [feed["attention_mask"] for feeds in drawn(source) for feed in feeds]
    assert all(mask[:, 0].all() and (np.diff(mask) <= 0).all() for mask in masks)
    assert not all(mask.all() for mask in masks)
