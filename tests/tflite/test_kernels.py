"""Every Canonical op, and the places where a LiteRT kernel's limits lie."""

import numpy as np
import pytest

import moco_nb as mn
from moco_nb.canonical import END
from moco_nb.ir.dtypes import numpy_dtype, value_range
from tests.canonical.cases import CASES, Case, Input, calling, drawn, given, weights
from tests.support import op_names, sample
from tests.tflite.support import assert_runs

OWN = []


def case(name, build, *inputs):
    OWN.append(Case(name, build, inputs))


def any_of(dtype, *shape, seed=0):
    """From the whole range of the dtype."""
    rng = np.random.default_rng(seed)
    return Input(shape, rng.integers(*value_range(dtype), shape, dtype, endpoint=True))


for t in ("int8", "uint16", "int32", "uint32", "int64", "uint64"):
    bits = np.dtype(t).itemsize * 8
    for op in ("add", "mul", "less", "maximum", "bitwise_and", "bitwise_or", "bitwise_xor"):
        case(f"{op}-any-{t}", calling(op), any_of(t, 4, 9), any_of(t, 9, seed=1))
    for op in ("floor_div", "floor_mod", "trunc_div", "trunc_mod"):
        divisors = np.array([1, 2, 7, 127, -3, -128, 2 ** (bits - 2) + 1]).astype(t)
        case(f"{op}-any-{t}", calling(op), any_of(t, 30, 1), given(divisors, t))
    for op in ("shift_left", "shift_right"):
        case(f"{op}-any-{t}", calling(op), any_of(t, 9, 1), given(range(bits), t))
    case(f"argmax-any-{t}", calling("argmax", 0), any_of(t, 5, 4))
    case(f"top_k-any-{t}", calling("top_k", 3), any_of(t, 2, 6))
    case(f"cast-any-{t}", calling("cast", "float32"), any_of(t, 9))

DEEP = 2, 1, 2, "n", 2, 3, 2, "t", 2
for name, build in {
    "transpose": calling("transpose", (8, 0, 6, 2, 4, 7, 1, 5, 3)),
    "softmax": calling("softmax", 5),
    "mean": calling("reduce_mean", [0, 3, 8]),
    "concat": lambda b, x: b.concat([x, b.neg(x)], 3),
    "dense": lambda b, x: b.dense(x, weights(b, 3, 2), weights(b, 3)),
    "matmul": lambda b, x: b.matmul(x, weights(b, 2, 1, 1, 3, 1, 2, 4), False),
    "split": calling("split", 4, 2),
    "unstack": calling("unstack", 5),
    "reverse": calling("reverse", [0, 7]),
    "pad": calling("pad", [(1, 0), *[(0, 0)] * 6, (0, 2), (1, 1)], 0.5),
    "where": lambda b, x: b.where(b.less(x, weights(b, 2, 1, 2, 1, 2)), x, weights(b, 3, 1, 1, 1)),
    "broadcast": lambda b, x: b.broadcast_to(x, [2, 2, 3, *b.dims(x)[2:]]),
}.items():
    case(f"{name}-rank9", build, drawn(*DEEP))

for bounds in ((0, 0), (2, 0), (9, END), (-9, 2), (3, 1), (1, -9), (-1, -END, -2)):
    case(
        f"slice-open-{bounds}",
        lambda b, x, bounds=bounds: b.concat([b.neg(b.slice_axis(b.abs(x), 1, *bounds)), x], 1),
        drawn("n", "t", 2),
    )
case("reverse-nothing", calling("reverse", [0]), Input((3, None), sample([3, 0])))
case(
    "dense-of-nothing",
    lambda b, x, bias: b.dense(x, weights(b, 4, 0), bias),
    *(drawn("n", 0), drawn(4)),
)
case(
    "scatter-keeps-infinities",
    lambda b, x, at, new: b.scatter_nd(x, at, new, "max"),
    *(given([-np.inf] * 3, "float32"), given([[1], [1]]), drawn(2)),
)
case(
    "suppression-ties-and-equal-overlap",
    calling("non_max_suppression", 9, 0.5, 0.0),
    given([[0, 0, 1, 2], [0, 0, 1, 1], *[[5, 5, 6, 6]] * 5], "float32"),
    given([0.5] * 7, "float32"),
)
for overlap in (0.0, 0.5, 1.0):
    case(
        f"suppression-of-flat-boxes-{overlap}",
        calling("non_max_suppression", 9, overlap, 0.0),
        given([[0, 0, 0, 2], [0, 0, 1, 1], [0, 0, 1, 1], [0, 0, 0, 0], [3, 3, 2, 2]], "float32"),
        given([0.9, 0.8, 0.7, 0.6, 0.5], "float32"),
    )
case("matmul-by-itself", lambda b, x: b.matmul(*[b.move_axis(x, 0, 1)] * 2), drawn(3, 3, 3))
case("nonzero-of-none", calling("nonzero"), given([False, False], "bool"))
case("range-of-nothing", calling("range"), given(5), given(0), given(1))
case(
    "per-axis-quantize-open",
    lambda b, x: b.dequantize(b.quantize(x, "int8", mn.Quantization((0.1, 0.3), (0, 0), 0))),
    drawn("n", 3),
)

for kernel, stride, pads in [
    (2, 2, (0, 0)),
    (3, 2, (0, 1)),
    (4, 2, (1, 1)),
    (5, 3, (-2, 4)),
    (3, 2, (4, -1)),
]:
    for name, options in {"subpixel": {}, "grouped": {"groups": 2}}.items():
        case(
            f"transposed-{name}-{kernel}-{stride}-{pads}",
            lambda b, x, k=kernel, s=stride, p=pads, o=options: b.relu(
                b.conv(
                    x,
                    weights(b, 6, k, k, 4 // o.get("groups", 1)),
                    weights(b, 6),
                    strides=[s, s],
                    padding=[p, p[::-1]],
                    transposed=True,
                    **o,
                )
            ),
            drawn("n", "h", "w", 4),
        )
case(
    "conv-4d",
    lambda b, x: b.conv(x, weights(b, 3, 2, 1, 2, 2, 2), strides=[1, 2, 1, 2], padding="same"),
    drawn(1, 3, 3, "t", 4, 2),
)

for name, overwrite in {
    "mul": lambda b, x: b.mul(x, 3),
    "softmax": lambda b, x: b.softmax(x),
    "update": lambda b, x: b.update_slice(x, weights(b, 1, 2), [1, 0]),
}.items():

    def shared(b, x, overwrite=overwrite):
        kept = b.add(b.cumsum(x, 0), x)
        changed = b.cumsum(overwrite(b, b.reshape(kept, [4, 2])), 0)
        return b.concat([b.reshape(changed, [2, 4]), kept], 0)

    case(f"{name}-leaves-shared-memory", shared, drawn(2, 4))


def sizes_and_repeats(b, flag, x):
    return b.cond(
        flag,
        lambda b: [b.shape(x), b.const(1), x, x],
        lambda b: [b.mul(b.shape(x), 2), b.dim(x, 0), b.neg(x), x],
    )


def resizing(change, start):
    def build(b, count, x):
        def body(b, i, rows):
            return [b.add(i, 1), change(b, rows, x)]

        return b.while_loop(lambda b, i, _: b.less(i, count), body, [b.const(0), start(b, x)])[1]

    return build


for flag in (True, False):
    case(f"if-gives-sizes-{flag}", sizes_and_repeats, given(flag, "bool"), drawn("n", 3))
appending = resizing(lambda b, rows, x: b.concat([rows, x], 0), lambda b, _: weights(b, 0, 3))
dropping = resizing(lambda b, rows, _: b.slice_axis(rows, 0, 1), lambda _, x: x)
case("while-grows-from-nothing", appending, given(3), drawn(1, 3))
case("while-shrinks-to-nothing", dropping, given(1), drawn(1, 3))


@pytest.mark.parametrize("case", [*CASES, *OWN], ids=lambda case: case.name)
def test_litert_agrees(case):
    assert_runs(case.graph(), case.samples(), case.tolerance)


def convolving(shape, **options):
    return lambda b, x: b.clip(b.conv(x, weights(b, *shape), **options), 0, 6)


@pytest.mark.parametrize(
    ("build", "shape", "expected"),
    [
        (convolving((2, 3, 3, 4), strides=[2, 2], padding=[(0, 1)] * 2), (1, 8, 8, 4), "CONV_2D"),
        (convolving((2, 3, 3, 4), padding=[(2, 0)] * 2), (1, 8, 8, 4), "PAD CONV_2D"),
        (convolving((8, 3, 3, 1), groups=4), ("n", 8, 8, 4), "DEPTHWISE_CONV_2D"),
        (convolving((2, 3, 4)), ("n", 8, 4), "RESHAPE CONV_2D RESHAPE"),
        (convolving((2, 2, 2, 4), strides=[2, 2], transposed=True), (1, 3, 3, 4), "TRANSPOSE_CONV"),
        (
            convolving((2, 2, 2, 4), strides=[2, 2], transposed=True),
            (1, 16, 16, 4),
            "CONV_2D DEPTH_TO_SPACE",
        ),
        (
            lambda b, x: b.max_pool(b.relu(x), [3, 3], strides=[2, 2], padding=[(1, 1)] * 2),
            (1, 8, 8, 2),
            "RELU PAD MAX_POOL_2D",
        ),
        (lambda b, x: b.stack([x, b.neg(x)], 1), ("n", 3), "NEG PACK"),
        (lambda b, x: b.unstack(x, 1), ("n", 3), "UNPACK"),
    ],
)
def test_the_fewest_operators(build, shape, expected):
    graph = Case("", build, (drawn(*shape),)).graph()
    assert op_names(assert_runs(graph).graph) == expected.split()


@pytest.mark.parametrize(
    ("size", "stride", "is_subpixel"), [(12, 2, True), (2, 2, False), (12, 4, False)]
)
def test_a_shared_transposed_kernel_is_stored_in_one_form(size, stride, is_subpixel):
    b, kernel = mn.Builder(), sample([16, 4, 4, 16], low=-0.2, high=0.2)
    outputs = [
        b.conv(
            b.input(name, "float32", [1, n, n, 16]),
            b.const(kernel),
            strides=(s, s),
            transposed=True,
        )
        for name, n, s in (("x", 16, 2), ("y", size, stride))
    ]
    result = assert_runs(b.graph(outputs))
    assert ("DEPTH_TO_SPACE" in op_names(result.graph)) == is_subpixel
    assert len(bytes(result)) < 1.3 * kernel.nbytes


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda b, x, conv: {"y": b.relu(conv), "conv": conv}, "has other users"),
        (lambda b, x, conv: {"y": b.sigmoid(conv)}, "can absorb only RELU"),
        (lambda b, x, conv: {"y": b.clip(conv, 1, 3)}, "can absorb only RELU"),
        (lambda b, x, conv: {"y": b.relu(b.sin(x))}, "SIN has no option"),
        (lambda b, x, conv: {"y": b.max_pool(x, (3, 3), padding=[(2, 0), (0, 1)])}, "neither SAME"),
        (
            lambda b, x, conv: {
                "y": b.conv(x, b.const(sample([2, 3, 3, 2])), padding=[(2, 0), (0, 3)])
            },
            "neither SAME",
        ),
    ],
)
def test_trace_says_why_an_operator_was_not_fused(build, reason):
    b = mn.Builder()
    x = b.input("x", "float32", [1, 6, 6, 2])
    result = mn.convert(b.graph(build(b, x, b.conv(x, b.const(sample([2, 3, 3, 2], seed=1))))))
    assert reason in result.trace("y").to_csv()


def test_a_loop_records_only_what_is_read():
    b = mn.Builder()
    x = b.input("x", "float32", [300, 1, 2])
    state = weights(b, 1, 4), weights(b, 1, 4)
    every, last, _ = b.lstm(x, *state, weights(b, 16, 2), weights(b, 16, 4), weights(b, 16))
    for output, is_recorded in ((every, True), (last, False)):
        result = assert_runs(b.graph({"y": output}))
        names = {node.op.name for node in result.graph.walk()}
        assert ({"FILL", "DYNAMIC_UPDATE_SLICE"} <= names) == is_recorded


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_other_floats_are_cast_only_at_the_ends(dtype):
    b = mn.Builder()
    y = b.exp(b.tanh(b.input("x", dtype, [4])))
    result = assert_runs(b.graph({"y": y}), tolerance=2e-3)
    assert op_names(result.graph) == ["CAST", "TANH", "EXP", "CAST"]
    assert any(dtype in note for note in result.notes)


@pytest.mark.parametrize(
    ("dtype", "size", "stored"),
    [("int4", 6, "int4"), ("uint2", 6, "int2"), ("int16", 2**21 + 9, None)],
)
def test_weights_are_stored_in_a_dtype_that_is_dequantised(dtype, size, stored):
    b = mn.Builder()
    data = b.const(sample([size], "int32", 0, 3).astype(numpy_dtype(dtype)))
    y = b.add(b.input("x", "float32", [1]), b.dequantize(data, mn.Quantization((0.5,), (3,))))
    result = assert_runs(b.graph({"y": y}))
    assert [value.dtype for value in result.graph.constants] == [stored or "float32"]


@pytest.mark.parametrize(
    ("dtype", "shape", "build", "reason"),
    [
        ("complex64", [3], calling("reduce_mean"), "no arithmetic in complex64"),
        ("float8_e4m3fn", [3], calling("atan"), "no arithmetic in float8_e4m3fn"),
        ("float32", [2**32], calling("unsqueeze", [0]), "31 bits"),
    ],
)
def test_what_has_no_kernel_is_refused_by_name(dtype, shape, build, reason):
    b = mn.Builder()
    graph = b.graph({"y": build(b, b.input("x", dtype, shape))})
    with pytest.raises(mn.MocoError, match=f"at node 'y': .*{reason}"):
        mn.convert(graph)
