"""Open sizes are never taken to be equal, unchanged or small without proof."""

import itertools

import onnx.parser
import pytest
import tensorflow as tf

import moco_nb as mn
from moco_nb.ir import dims
from moco_nb.ir.emitter import Emitter
from tests.support import RUN, assert_close, run_onnx, sample

both_targets = pytest.mark.parametrize("to", ["tflite", "onnx"])


def parse(text):
    header = '<ir_version: 10, opset_import: ["": 19]>'
    return onnx.parser.parse_model(header + text).SerializeToString()


def assert_as_onnxruntime(source, to, *shapes_of_each_run):
    converted = bytes(mn.convert(source, to))
    for shapes in shapes_of_each_run:
        inputs = [sample(shape, seed=seed) for seed, shape in enumerate(shapes)]
        assert_close(RUN[to](converted, inputs), run_onnx(source, inputs))


def traced(function, *shapes):
    specs = [tf.TensorSpec(shape, name=f"x{i}") for i, shape in enumerate(shapes)]
    return tf.function(function, input_signature=specs, autograph=False)


def assert_as_tensorflow(function, to, *shapes_of_each_run):
    converted = bytes(mn.convert(function, to))
    for shapes in shapes_of_each_run:
        inputs = [sample(shape, seed=seed) for seed, shape in enumerate(shapes)]
        assert_close(RUN[to](converted, inputs), tf.nest.flatten(function(*inputs)))


def loop(turns, step, state):
    """Repeats `step`, which may change any size of the state."""
    shapes = [tf.TensorShape([]), *(tf.TensorShape([None] * x.shape.rank) for x in state)]
    return tf.while_loop(
        lambda i, *_: i < turns, lambda i, *xs: [i + 1, *step(*xs)], [0, *state], shapes
    )[1:]


@both_targets
def test_decoding_loop_gives_the_tokens_after_a_prompt_of_unnamed_length(to):
    def decode(x):
        prompt = x[-3:]
        (tokens,) = loop(4, lambda t: [tf.concat([t, tf.sin(t[-1:])], 0)], [prompt])
        return tokens[tf.shape(prompt)[0] :]

    assert_as_tensorflow(traced(decode, [None]), to, [[2]], [[9]])


@both_targets
def test_loop_that_grows_one_axis_of_a_cache_of_two_unnamed_sizes(to):
    def grow(x):
        start = x[-2:, -3:]
        (cache,) = loop(2, lambda c: [tf.concat([c, c[:, :1]], 1)], [start])
        return tf.shape(cache) - tf.shape(start), cache

    assert_as_tensorflow(traced(grow, [None, None]), to, [[1, 2]], [[4, 5]])


@both_targets
def test_loop_that_swaps_two_states_of_unnamed_lengths(to):
    def swap(x):
        first, second = x[-2:], x[-5:]
        a, b = loop(3, lambda a, b: [b, a], [first, second])
        return tf.size(a) - tf.size(first), a, b

    assert_as_tensorflow(traced(swap, [None]), to, [[7]], [[3]])


@both_targets
def test_growth_that_reaches_a_state_only_in_a_later_turn(to):
    def relay(x):
        start = x[-2:]
        _, _, c = loop(4, lambda a, b, c: [tf.concat([a, a[:1]], 0), a, b], [start] * 3)
        return c[tf.size(start) :]

    assert_as_tensorflow(traced(relay, [None]), to, [[5]])


def _nested_maps(x, depth):
    return tf.map_fn(lambda row: _nested_maps(row, depth - 1), x) if depth else tf.tanh(x)


def _nested_growth(x, depth):
    if not depth:
        return tf.concat([x, x[:1]], 0)
    return loop(1, lambda x: [_nested_growth(x, depth - 1)], [x])[0]


@both_targets
@pytest.mark.parametrize("is_open", [False, True])
def test_maps_nested_past_the_rank_of_any_kernel(to, is_open):
    shape = [2, 1, 1, 3, 1, 1, 1, 2, 1, 2]
    declared = [None, *shape[1:-1], None] if is_open else shape
    assert_as_tensorflow(traced(lambda x: _nested_maps(x, 9), declared), to, [shape])


@pytest.mark.parametrize(
    ("nest", "shape"), [(_nested_maps, [None] * 13), (_nested_growth, [None])], ids=["map", "grow"]
)
def test_nested_loops_are_not_traced_an_exponential_number_of_times(nest, shape, monkeypatch):
    depth, regions, inline = 12, [], Emitter.inline
    monkeypatch.setattr(Emitter, "inline", lambda *a: regions.append(a[1]) or inline(*a))
    mn.load(traced(lambda x: nest(x, depth), shape))
    assert depth < len(regions) < 2 * depth**2


_TO_THE_OTHERS_SIZE = {
    "resize": """shape = Shape(b)  y = Resize<mode = "linear">(a, "", "", shape)""",
    "expand": "shape = Shape(b)  y = Expand(a, shape)",
    "sum": "z = Add(a, b)  y = Shape(z)",
    "difference": "p = Shape(a)  q = Shape(b)  y = Sub(q, p)",
    "sum of three": "z = Add(a, b)  w = Mul(z, a)  s = Shape(w)  y = Reshape(w, s)",
    "comparison": "p = Shape(a)  q = Shape(b)  y = Equal(q, p)",
    "crop": "p = Shape(a)  zeros = Sub(p, p)  z = Slice(b, zeros, p)  w = Relu(z)  y = Neg(w)",
}


@both_targets
@pytest.mark.parametrize("body", _TO_THE_OTHERS_SIZE.values(), ids=_TO_THE_OTHERS_SIZE)
def test_inputs_whose_sizes_share_a_label_may_differ(to, body):
    source = parse(f"g (float[n, 1, h, w] a, float[n, 1, h, w] b) => (y) {{ {body} }}")
    runs = [[2, 1, 1, 4], [2, 1, 3, 4]], [[1, 1, 3, 4], [1, 1, 3, 4]]
    assert_as_onnxruntime(source, to, *runs)


def test_a_mask_added_again_and_again_gives_one_size_with_the_shared_label():
    source = parse(
        "g (float[n, 4] x, float[n, 4] mask) => (a, b) { a = Add(x, mask)  b = Mul(a, mask) }"
    )
    graph = mn.load(source)
    once, twice = (value.shape for value in graph.outputs)
    assert once == twice != graph.inputs[0].shape
    assert str(graph.outputs[1].type) == "float32[n, 4]"


def test_a_label_that_looks_like_a_formula_is_not_that_formula():
    n = dims.named("n")
    assert str((n + 1) // 2) == "(n+1)//2"
    assert (n + 1) // 2 == (n + 1) // 2 != dims.named("(n+1)//2")


_LARGE_SIZE_ARITHMETIC = {
    "rate": "product = Mul(n, new_rate)  y = Div(product, old_rate)",
    "square": "product = Mul(n, n)  y = Div(product, old_rate)",
    "remainder": "product = Mul(n, new_rate)  y = Mod(product, old_rate)",
    "divisor": "p = Mul(n, new_rate)  q = Mul(p, old_rate)  r = Add(p, n)  y = Div(q, r)",
    "slice": "end = Mul(n, new_rate)  z = Slice(x, old_rate, end)  y = Shape(z)",
    "resampled": """p = Mul(n, new_rate)  size = Div(p, old_rate)
        z = ConstantOfShape(size)  y = Shape(z)""",
}


@both_targets
@pytest.mark.parametrize("body", _LARGE_SIZE_ARITHMETIC.values(), ids=_LARGE_SIZE_ARITHMETIC)
def test_int64_arithmetic_on_a_size_does_not_overflow(to, body):
    source = parse(
        "g (float[k] x) => (y) <int64[1] new_rate = {22050}, int64[1] old_rate = {16000}>"
        f"{{ n = Shape(x)  {body} }}"
    )
    assert_as_onnxruntime(source, to, [[160_001]], [[16_001]])


@both_targets
def test_tensorflows_int64_size_does_not_overflow(to):
    function = traced(lambda x: tf.size(x, tf.int64) * 48_000 // 44_100, [None])
    assert_as_tensorflow(function, to, [[441_001]])


_FILTERS = [
    f'mode = "{mode}", coordinate_transformation_mode = "{coordinates}"{more}'
    for (mode, more), coordinates in itertools.product(
        [
            ("linear", ""),
            ("linear", ", antialias = 1"),
            ("cubic", ""),
            ("nearest", ', nearest_mode = "floor"'),
        ],
        ["half_pixel", "asymmetric", "align_corners", "half_pixel_symmetric"],
    )
]


@both_targets
@pytest.mark.parametrize("attributes", _FILTERS)
@pytest.mark.parametrize("scales", ["1.1, 1.1", "1, 1.25", "1.1, 0.9"])
def test_resize_by_a_fraction_at_open_sizes(to, attributes, scales):
    source = parse(
        f"g (float[1, 1, h, w] x) => (y) <float[4] scales = {{1, 1, {scales}}}>"
        f'{{ y = Resize<{attributes}>(x, "", scales) }}'
    )
    assert_as_onnxruntime(source, to, *([[1, 1, h, w]] for h, w in [(8, 3), (8, 13), (21, 25)]))
