"""Small graphs that cover every Canonical op. Each back end runs them all in its own runtime."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import moco_nb as mn
from moco_nb.canonical import END
from moco_nb.canonical.curves import Step
from moco_nb.canonical.windows import to_channels_first
from tests.support import sample

OPEN_SIZES = {"n": 2, "t": 5, "h": 7, "w": 6}


class Input(NamedTuple):
    shape: tuple
    data: np.ndarray
    quantization: mn.Quantization | None = None


class Case(NamedTuple):
    name: str
    build: Callable
    inputs: tuple[Input, ...]

    def graph(self):
        b = mn.Builder()
        values = [
            b.input(f"x{i}", mn.TensorType(x.data.dtype, x.shape, x.quantization))
            for i, x in enumerate(self.inputs)
        ]
        results = self.build(b, *values)
        results = results if isinstance(results, list | tuple) else [results]
        return b.graph({f"y{i}": value for i, value in enumerate(results)})

    def samples(self):
        return [x.data for x in self.inputs]

    @property
    def tolerance(self):
        """For `assert_close`."""
        return 4e-3 if "float16" in self.name else 2e-5


CASES: list[Case] = []


def case(name, build, *inputs):
    CASES.append(Case(name, build, inputs))


def drawn(*shape, dtype="float32", low=-3, high=3, seed=0):
    sizes = [OPEN_SIZES.get(size, size) for size in shape]
    return Input(shape, sample(sizes, dtype, 0 if dtype.startswith("u") else low, high, seed))


def given(data, dtype="int32"):
    """An input with exactly this value."""
    array = np.array(data, dtype)
    return Input(array.shape, array)


def weights(b, *shape, dtype="float32", seed=7):
    return b.const(sample(shape, dtype, -1, 1, seed))


def calling(method, *arguments, **keywords):
    return lambda b, *values: getattr(b, method)(*values, *arguments, **keywords)


FLOATS = "float32", "float16", "float64"
SIGNED = "int8", "int16", "int32", "int64"
NUMBERS = *FLOATS, *SIGNED, "uint8", "uint32"
MOVED = "float32", "float16", "int8", "uint8", "int16", "int32", "int64", "bool"

# Arithmetic, comparison and logic
COMPARISONS = "equal", "not_equal", "less", "less_equal", "greater", "greater_equal"
for op in ("add", "sub", "mul", "maximum", "minimum", "squared_difference", *COMPARISONS):
    for t in NUMBERS:
        case(f"{op}-{t}", calling(op), drawn(2, 3, 4, dtype=t), drawn(3, 1, dtype=t, seed=1))
for op in ("add", "sub", "mul", "div", "maximum", "less"):
    case(f"{op}-rank0", calling(op), drawn(), drawn(seed=1))
    case(f"{op}-rank7", calling(op), drawn(2, 1, 2, 1, 2, 1, 3), drawn(3, 1, 2, 1, 2, 1, seed=1))
    case(f"{op}-open", calling(op), drawn("n", "t", 1), drawn("t", 4, seed=1))
    case(f"{op}-constant-first", lambda b, x, op=op: getattr(b, op)(1.5, x), drawn(2, 3))
for op in ("floor_div", "trunc_div", "floor_mod", "trunc_mod"):
    for t in ("float32", "float64", *SIGNED):
        case(f"{op}-{t}", calling(op), given([[7], [-7], [6], [0]], t), given([2, -2, 3, -9], t))
    case(f"{op}-uint8", calling(op), given([[7], [200]], "uint8"), given([2, 9], "uint8"))
    case(f"{op}-fractions", calling(op), drawn(3, 4), given([0.7, -0.7, 2.5, -1.3], "float32"))
    case(f"{op}-large", calling(op), given([2**31 - 9, 2**24 + 1, -(2**30) - 1]), given([7, 2, 5]))
for t in FLOATS:
    case(f"div-{t}", calling("div"), drawn(2, 3, dtype=t), drawn(3, dtype=t, low=0.5, seed=1))
    case(f"pow-{t}", calling("pow"), drawn(2, 3, dtype=t, low=0.1), drawn(3, dtype=t, seed=1))
for t in ("int32", "int64"):
    case(f"pow-{t}", calling("pow"), drawn(2, 3, dtype=t), given([0, 2, 5], t))
case("pow-negative-base", calling("pow", 3), drawn(2, 3))
for op in ("abs", "neg", "sign", "square", "relu"):
    for t in (*FLOATS, *SIGNED):
        case(f"{op}-{t}", calling(op), given([-3.5, -1, 0, 0.25, 2], t))
for op in ("floor", "ceil", "round"):
    for t in FLOATS:
        case(f"{op}-{t}", calling(op), given([-2.5, -1.5, -0.5, -0.2, 0.5, 1.5, 2.5, 2.7, 3], t))
TRUTHS = given([[True], [False]], "bool"), given([True, False], "bool")
for op in ("logical_and", "logical_or", "logical_xor", "equal", "not_equal"):
    case(f"{op}-bool", calling(op), *TRUTHS)
case("logical_not", calling("logical_not"), TRUTHS[0])
for t in ("int8", "uint8", "int16", "int32", "uint32", "int64"):
    bits = drawn(3, 4, dtype=t, low=-100, high=100)
    for op in ("bitwise_and", "bitwise_or", "bitwise_xor"):
        case(f"{op}-{t}", calling(op), bits, drawn(4, dtype=t, low=-100, high=100, seed=1))
    for op in ("shift_left", "shift_right"):
        case(f"{op}-{t}", calling(op), bits, given([0, 1, 3, 7], t))
case("bitwise_and-mask", calling("bitwise_and", 15), drawn(9, dtype="int32", low=-99, high=99))
for t in MOVED:
    sides = drawn(2, 3, dtype=t), drawn(3, dtype=t, seed=1)
    case(f"where-{t}", calling("where"), TRUTHS[0], *sides)
    for to in MOVED:
        if to != t:
            low = 0 if to == "uint8" else -3
            case(f"cast-{t}-{to}", calling("cast", to), drawn(3, 4, dtype=t, low=low))
case("where-not-finite", lambda b, x: b.where(b.greater(x, 0), b.log(x), x), drawn(3, 4))
case("cast-wraps", calling("cast", "int8"), given([127, 128, 300, -129]))
case("bitcast-signs", calling("bitcast", "uint8"), drawn(6, dtype="int8", low=-100))
case("bitcast-narrower", calling("bitcast", "uint8"), given([1, -2, 70000]))
case("bitcast-wider", calling("bitcast", "int32"), drawn(3, 4, dtype="uint8", high=255))
case("bitcast-float", calling("bitcast", "int32"), drawn(2, 3))

# Functions and activations
DOMAINS = {"log": (0.1, 9), "sqrt": (0, 9), "rsqrt": (0.1, 9), "log1p": (-0.9, 3), "acosh": (1, 9)}
DOMAINS |= dict.fromkeys(["asin", "acos", "atanh", "tan"], (-0.95, 0.95))
DOMAINS |= dict.fromkeys(["exp", "expm1", "erf", "sin", "cos", "atan", "sinh", "cosh"], (-4, 4))
DOMAINS |= dict.fromkeys(["asinh", "tanh", "sigmoid", "elu", "softplus", "gelu"], (-6, 6))
DOMAINS |= dict.fromkeys(["hard_swish", "erfc"], (-6, 6))
for op, (low, high) in DOMAINS.items():
    for t in FLOATS:
        case(f"{op}-{t}", calling(op), drawn(3, 7, dtype=t, low=low, high=high))
for op in ("log1p", "expm1", "erf", "sinh", "asinh", "atanh"):
    case(f"{op}-small", calling(op), drawn(9, low=-0.01, high=0.01))
for op in ("softplus", "sigmoid", "tanh", "elu", "gelu", "asinh", "erf"):
    case(f"{op}-extreme", calling(op), given([-1e4, -100, -20, 0, 20, 100, 1e4], "float32"))
QUADRANTS = given([[-2], [0], [1.5]], "float32"), given([-1, 0, 3], "float32")
case("atan2", calling("atan2"), *QUADRANTS)
for op in ("is_nan", "is_inf"):
    for t in FLOATS:
        case(f"{op}-{t}", calling(op), given([0, -1, np.nan, np.inf, -np.inf], t))
for low, high in ((0, 6), (-1, 1), (-0.5, 2.25), (-math.inf, 1), (1, math.inf)):
    case(f"clip-{low}-{high}", calling("clip", low, high), drawn(3, 7, low=-8, high=8))
for t in ("int8", "int32", "int64", "float16"):
    case(f"clip-{t}", calling("clip", -1, 2), drawn(3, 7, dtype=t))
case("clip-int32-open-end", calling("clip", 1, math.inf), drawn(3, 7, dtype="int32"))
for alpha in (0.2, 1.5, -0.5):
    case(f"leaky_relu-{alpha}", calling("leaky_relu", alpha), drawn(3, 7))
case("elu-alpha", calling("elu", alpha=0.6), drawn(3, 7))
case("gelu-tanh", calling("gelu", approximate=True), drawn(3, 7))
SWISH = Step("Sigmoid", (0,)), Step("Mul", (0, 1))
case("curve", lambda b, x: b.apply(mn.ops.Curve, x, steps=SWISH), drawn(3, 7))
case("prelu-last", lambda b, x: b.prelu(x, weights(b, 4)), drawn(1, 2, 3, 4))
case("prelu-first", lambda b, x: b.prelu(x, weights(b, 2, 1, 1)), drawn(1, 2, 3, 4))
case("prelu-run-time", calling("prelu"), drawn(3, 4), drawn(4, seed=1))
case("prelu-widens", calling("prelu"), drawn(3, 1), drawn(2, 1, 4, seed=1))
case("swish", lambda b, x: b.mul(x, b.sigmoid(x)), drawn(3, 7))
case("hard-sigmoid", lambda b, x: b.mul(b.clip(b.add(x, 3), 0, 6), 1 / 6), drawn(3, 7, high=6))

# Reductions
for op in ("sum", "prod", "mean", "max", "min", "any", "all"):
    method, kind = f"reduce_{op}", "bool" if op in ("any", "all") else "float32"
    for axes, keep in (([1], False), ([0, 2], True), (None, False), ([-1], True)):
        case(f"{method}-{axes}-{keep}", calling(method, axes, keep), drawn(2, 3, 4, dtype=kind))
    case(f"{method}-open", calling(method, [1]), drawn("n", "t", 3, dtype=kind))
    case(f"{method}-rank7", calling(method, [1, 4]), drawn(2, 2, 1, 2, 3, 1, 2, dtype=kind))
    for t in ("float16", "float64", "int8", "uint8", "int32", "int64") * (kind != "bool"):
        case(f"{method}-{t}", calling(method, [1]), drawn(5, 3, dtype=t))
for op in ("sum", "max", "min"):
    large = given([[2**30 + 1, 2], [-(2**24) - 1, -4]])
    case(f"reduce_{op}-large", calling(f"reduce_{op}", [1]), large)
for keep in (True, False):
    case(f"reduce_mean-image-{keep}", calling("reduce_mean", [1, 2], keep), drawn(2, 3, 4, 5))
    case(f"reduce_mean-planes-{keep}", calling("reduce_mean", [2, 3], keep), drawn("n", 3, 4, 5))
for op in ("argmax", "argmin"):
    for t in ("float32", "int8", "uint8", "int32", "int64"):
        case(f"{op}-{t}", calling(op, -1), drawn(4, 9, dtype=t))
    case(f"{op}-first-axis", calling(op, 0, "int64"), drawn(4, "n", 3))
for exclusive in (False, True):
    for reverse in (False, True):
        case(
            f"cumsum-{exclusive}-{reverse}",
            calling("cumsum", 1, exclusive, reverse),
            drawn(2, 4, 3),
        )
for t in ("int8", "int32", "int64", "float64"):
    case(f"cumsum-{t}", calling("cumsum", 0), drawn("t", 2, dtype=t))

# Movement
for t in MOVED:
    block = drawn(2, 3, 4, dtype=t)
    case(f"reshape-{t}", calling("reshape", [4, -1]), block)
    case(f"transpose-{t}", calling("transpose", (2, 0, 1)), block)
    case(f"concat-{t}", lambda b, *xs: b.concat(xs, 1), block, drawn(2, 1, 4, dtype=t, seed=1))
    case(f"split-{t}", calling("split", 2, [1, 3]), block)
    case(f"slice-{t}", calling("slice", [0, 1, 1], [END, 3, -1]), block)
    case(f"pad-{t}", calling("pad", [(0, 0), (1, 2), (0, 1)], 1), block)
    case(f"pad-reflect-{t}", calling("pad", [(0, 0), (1, 2), (3, 0)], mode="reflect"), block)
    case(f"tile-{t}", calling("tile", [2, 1, 3]), block)
    case(f"reverse-{t}", calling("reverse", [1]), block)
    case(f"broadcast_to-{t}", calling("broadcast_to", [2, 3, 4]), drawn(3, 1, dtype=t))
    case(f"gather-{t}", calling("gather", [[2, 0], [1, 1]], 1), block)
    case(f"gather_nd-{t}", calling("gather_nd"), block, given([[1, 2], [0, 1]]))
    case(
        f"update_slice-{t}",
        calling("update_slice", [1, 1, 2]),
        block,
        drawn(1, 2, 2, dtype=t, seed=1),
    )
    rows = given([[1, 2], [0, 1]]), drawn(2, 4, dtype=t, seed=1)
    case(f"scatter_nd-{t}", calling("scatter_nd"), block, *rows)
case("abs-uint8", calling("abs"), drawn(5, dtype="uint8"))
case("broadcast_to-empty", calling("broadcast_to", [0, 3]), drawn(1, 3))
case("identity", calling("identity"), drawn(2, 3))
for t in ("int32", "int64"):
    case(f"shape-{t}", calling("shape", t), drawn("n", 3, "t"))
    case(f"reshape-run-time-{t}", calling("reshape"), drawn(2, 3, 4), given([6, -1, 2], t))
    case(f"broadcast_to-run-time-{t}", calling("broadcast_to"), drawn(3, 1), given([2, 3, 4], t))
    case(f"tile-run-time-{t}", calling("tile"), drawn(2, 3), given([2, 3], t))
    case(f"pad-run-time-{t}", calling("pad"), drawn(2, 3), given([[1, 0], [2, 3]], t))
    case(f"slice-run-time-{t}", calling("slice"), drawn(4, 5), given([1, -3], t), given([3, 99], t))
    case(f"gather-run-time-{t}", calling("gather", 1), drawn("n", 4, 3), given([3, 0, 3], t))
    case(f"range-{t}", calling("range"), given(7, t), given(-3, t), given(-3, t))
case("reshape-to-scalar", calling("reshape", []), drawn(1, 1))
case("reshape-open", lambda b, x: b.reshape(x, [*b.dims(x)[:2], 2, 3]), drawn("n", "t", 6))
case("reshape-open-swapped", lambda b, x: b.reshape(x, [*b.dims(x)[1::-1], 6]), drawn("n", "t", 6))
case(
    "reshape-open-merged",
    lambda b, x: b.reshape(x, [b.product(b.dims(x)[:2]), 6]),
    drawn("n", "t", 6),
)
case("reshape-empty", calling("reshape", [0, 6]), drawn(3, 0, 2))
case("squeeze", calling("squeeze", [0, 2]), drawn(1, "n", 1, "t"))
case("unsqueeze", calling("unsqueeze", [0, -1]), drawn("n", "t"))
case("transpose-rank7", calling("transpose", (6, 1, 0, 3, 5, 2, 4)), drawn(2, 3, 2, 2, 3, 2, 2))
case("transpose-open", calling("transpose", (1, 2, 0)), drawn("n", "t", 3))
case("concat-open", lambda b, x, y: b.concat([x, y, x], 0), drawn("n", 3), drawn("t", 3, seed=1))
case("concat-empty", lambda b, *xs: b.concat(xs, 0), drawn(0, 3), drawn(2, 3))
case("stack", lambda b, *xs: b.stack(xs, 1), drawn(2, 3), drawn(2, 3, seed=1))
case("unstack", calling("unstack", 1), drawn("n", 3, 2))
case("split-equal", calling("split", 0, 3), drawn(6, "n"))
case("split-open", calling("split", 0, 3), drawn("w", 2))
case("split-unused-part", lambda b, x: b.split(x, 1, [2, 1, 3])[::2], drawn(2, 6))
for begin, end, step in (
    (1, 6, 2), (-1, -END, -1), (5, 1, -2), (-3, END, 1), (0, -2, 3), (END, -END, -3), (4, 2, 1),
    (-99, 99, 1), (-99, -END, -1), (3, END, -1), (5, -1, -1),
):  # fmt: skip
    for size in (7, "h"):
        cut = calling("slice_axis", 1, begin, end, step)
        case(f"slice-{begin}:{end}:{step}-of-{size}", cut, drawn(2, size))
case(
    "slice-rank7",
    calling("slice", [0, 1] * 3 + [1], [END] * 7, [1] * 6 + [2]),
    drawn(2, 3, 2, 2, 1, 3, 4),
)
case(
    "slice-run-time-backwards",
    calling("slice", [-1, -2]),
    drawn(4, 5),
    given([2, -1]),
    given([0, -99]),
)
case("index", calling("index", -1, 1), drawn("n", "t", 3))
case("pad-zeros", calling("pad", [(0, 0), (1, 1), (2, 0), (0, 0)]), drawn("n", 3, "w", 2))
case("pad-run-time-fill", lambda b, x, v: b.pad(x, [(1, 0), (0, 2)], v), drawn(2, 3), drawn(seed=1))
case("pad-symmetric", calling("pad", [(2, 1), (0, 3)], mode="symmetric"), drawn(2, 3))
case("pad-symmetric-one", calling("pad", [(1, 1), (0, 1)], mode="symmetric"), drawn("n", 3))
case("pad-symmetric-open", calling("pad", [(0, 0), (2, 3)], mode="symmetric"), drawn(2, "t"))
for mode in ("reflect", "symmetric"):
    case(f"pad-{mode}-run-time", calling("pad", mode=mode), drawn(3, 4), given([[2, 0], [1, 3]]))
case("pad-rank6", calling("pad", [(0, 1), (1, 0)] * 3), drawn(1, 2, 2, 1, 2, 3))
case("reverse-two-axes", calling("reverse", [0, 2]), drawn("n", 3, 4))
case("fill", lambda b, x: b.fill_like(x, 2.5), drawn("n", 3))
case("range-float", calling("range"), *(given(n, "float32") for n in (-1, 2, 0.4)))
case("range-of-a-size", lambda b, x: b.range(0, b.dim(x, 0)), drawn("t", 2))
case("depth_to_space", calling("depth_to_space", 2), drawn(2, 3, 4, 12))
case("depth_to_space-open", calling("depth_to_space", 3), drawn("n", "h", 2, 18))
case("depth_to_space-int32", calling("depth_to_space", 2), drawn(1, 3, 4, 8, dtype="int32"))
case("space_to_depth", calling("space_to_depth", 2), drawn(2, 4, 6, 3))
case("space_to_depth-open", calling("space_to_depth", 3), drawn("n", 3, "w", 2))
for name, shape, blocks, amounts in (
    ("1d", (2, 5, 3), [2], [[1, 2]]),
    ("2d", (2, 5, 4, 3), [2, 3], [[1, 0], [0, 2]]),
    ("3d", (1, 2, 4, 3, 2), [2, 1, 3], [[0, 0], [0, 1], [1, 2]]),
    ("open", ("n", "w", 4, 3), [2, 2], [[0, 0], [1, 1]]),
):
    for op, batch in (("space_to_batch", shape[0]), ("batch_to_space", math.prod(blocks))):
        case(
            f"{op}-{name}",
            lambda b, x, op=op, blocks=blocks, pads=amounts: getattr(b, op)(
                x, blocks, b.const(pads)
            ),
            drawn(batch, *shape[1:]),
        )

# Indexing
case("gather-scalar", calling("gather"), drawn(4, 3), given(2))
case(
    "gather-table",
    lambda b, i: b.gather(weights(b, 9, 4), i),
    drawn("n", "t", dtype="int32", low=0, high=8),
)
for axis, batch_dims in ((1, 1), (2, 1), (2, 2)):
    picks = drawn(2, 3, 2, dtype="int32", low=0, high=2)
    case(
        f"gather-batch-{axis}-{batch_dims}",
        calling("gather", axis, batch_dims),
        drawn(2, 3, 4, 2),
        picks,
    )
case(
    "gather_nd-elements", calling("gather_nd"), drawn("n", 3), given([[[1, 2]], [[0, 1]]], "int64")
)
for axis in (0, 2):
    picks = drawn(2, 2, 3, dtype="int64", low=0, high=1)
    case(f"gather_elements-{axis}", calling("gather_elements", axis), drawn(2, 3, 4), picks)
for combine in ("replace", "add", "mul", "max", "min"):
    for t in ("float32", "int32"):
        twice = drawn(4, 3, dtype=t), given([[2], [0], [2]]), drawn(3, 3, dtype=t, seed=1)
        case(f"scatter_nd-{combine}-repeated-{t}", calling("scatter_nd", combine), *twice)
case(
    "scatter_nd-into-zeros",
    lambda b, *xs: b.scatter_nd(b.fill([3, 4], 0.0), *xs, "add"),
    given([[1, 2], [0, 3], [1, 2]]),
    drawn(3),
)
case(
    "update_slice-run-time",
    calling("update_slice"),
    drawn(4, 5),
    drawn(2, 3, seed=1),
    given([1, 2]),
)
case(
    "update_slice-rows",
    lambda b, x, u, i: b.update_slice(x, u, [i, 0]),
    drawn("t", 3),
    drawn(1, 3, seed=1),
    given(3),
)
case(
    "update_slice-open",
    calling("update_slice", [1, 0, 0]),
    drawn("t", "n", 3),
    drawn(2, "n", 3, seed=1),
)
case("one_hot", lambda b, i: b.cast(b.one_hot(i, 4), "float32"), given([[0, 3], [-1, 7]]))
case(
    "wrap_indices",
    lambda b, x, i: b.gather(x, b.wrap_indices(i, 4)),
    drawn(4, 2),
    given([-1, 2, -4]),
)
for t in ("bool", "float32", "int32"):
    case(f"nonzero-{t}", calling("nonzero"), given([[0, 2, 0], [-1, 0, 3]], t))
for t in ("float32", "int32", "int64", "uint8"):
    case(f"top_k-{t}", calling("top_k", 4), drawn(3, 9, dtype=t))
case("top_k-run-time", calling("top_k"), drawn("n", 6), given(2))
BOXES = [[0, 0, 2, 2], [2.1, 2, 0.1, 0], [5, 5, 6, 7], [0, 1, 2, 3], [5, 5.2, 6, 7], [9, 9, 10, 10]]
SCORED = given(BOXES, "float32"), given([0.6, 0.9, 0.3, 0.5, 0.8, 0.1], "float32")
for most, iou, least in ((9, 0.5, 0.2), (2, 0.5, 0.0), (9, 0.2, -math.inf)):
    case(f"nms-{most}-{iou}", calling("non_max_suppression", most, iou, least), *SCORED)
case(
    "nms-run-time",
    calling("non_max_suppression"),
    *SCORED,
    given(3),
    given(0.5, "float32"),
    given(0.2, "float32"),
)

# Products
for left in (False, True):
    for right in (False, True):
        x, y = (3, 4)[:: -1 if left else 1], (4, 5)[:: -1 if right else 1]
        product = calling("matmul", left, right)
        case(f"matmul-{left}-{right}", product, drawn(*x), drawn(*y, seed=1))
        case(f"matmul-batched-{left}-{right}", product, drawn("n", 1, *x), drawn(3, *y, seed=1))
for t in ("float16", "float64", "int32", "int64"):
    case(f"matmul-{t}", calling("matmul"), drawn(3, 4, dtype=t), drawn(4, 2, dtype=t, seed=1))
case("matmul-vectors", calling("matmul"), drawn(4), drawn(4, seed=1))
case("matmul-rank7", calling("matmul"), drawn(2, 1, 2, 1, 2, 3, 4), drawn(2, 1, 2, 1, 4, 2, seed=1))
case("matmul-constant-right", lambda b, x: b.matmul(x, weights(b, 4, 5)), drawn("n", 3, 4))
case("matmul-constant-left", lambda b, x: b.matmul(weights(b, 5, 3), x), drawn(2, 3, 4))
for shape in ((4,), (3, 4), ("n", 4), (2, 3, 4), ("n", "t", 4)):
    case(f"dense-{shape}", lambda b, x: b.dense(x, weights(b, 5, 4), weights(b, 5)), drawn(*shape))
case("dense-no-bias", lambda b, x: b.relu(b.dense(x, weights(b, 5, 4))), drawn(3, 4))
for t in ("float32", "int32"):
    case(
        f"dense-run-time-{t}",
        calling("dense"),
        drawn(3, 4, dtype=t),
        drawn(5, 4, dtype=t, seed=1),
        drawn(5, dtype=t),
    )
for equation, shapes in (
    ("bqhd,bkhd->bhqk", [(2, 3, 2, 4), (2, 5, 2, 4)]),
    ("abc,cde->abde", [("n", "t", 4), (4, 2, 3)]),
    ("...ii->...i", [(2, 3, 3)]),
):
    operands = [drawn(*shape, seed=i) for i, shape in enumerate(shapes)]
    case(f"einsum-{equation}", lambda b, *xs, e=equation: b.einsum(e, xs), *operands)


# Windows, in both layouts
def spatial(name, build, *shapes, dtype="float32"):
    """`build` also takes `channels_last`; the shapes are given channels last."""
    for last in (True, False):
        laid_out = [s if last else [s[i] for i in to_channels_first(len(s))] for s in shapes]
        case(
            f"{name}-{'last' if last else 'first'}",
            lambda b, *values, last=last: build(b, *values, channels_last=last),
            *[drawn(*shape, dtype=dtype, seed=i) for i, shape in enumerate(laid_out)],
        )


def convolution(name, shape, filters, bias=True, dtype="float32", **attrs):
    def build(b, x, channels_last):
        w = weights(b, *filters, dtype=dtype)
        w = w if channels_last else b.const(w.array.transpose(to_channels_first(w.rank)))
        offsets = weights(b, filters[0], dtype=dtype) if bias else None
        return b.conv(x, w, offsets, channels_last=channels_last, **attrs)

    spatial(name, build, shape, dtype=dtype)


IMAGE, OPEN_IMAGE, LINE, VOLUME = (2, 7, 6, 4), ("n", "h", "w", 4), (2, 9, 4), (1, 5, 4, 6, 4)
convolution("conv-valid", IMAGE, (5, 3, 2, 4), bias=False)
convolution("conv-same-strided", IMAGE, (5, 3, 3, 4), strides=(2, 2), padding="same")
convolution("conv-uneven", IMAGE, (5, 2, 3, 4), strides=(1, 3), padding=[(2, 0), (1, 3)])
convolution("conv-dilated", IMAGE, (5, 3, 2, 4), dilations=(2, 3), padding="same")
convolution("conv-dilated-strided", IMAGE, (5, 2, 2, 4), dilations=(2, 2), strides=(2, 1))
convolution("conv-grouped", IMAGE, (6, 3, 3, 2), groups=2, padding="same")
convolution("conv-depthwise", IMAGE, (4, 3, 3, 1), groups=4, strides=(2, 2), padding="same")
convolution("conv-depthwise-times-2", IMAGE, (8, 2, 3, 1), groups=4, dilations=(2, 1))
convolution("conv-open", OPEN_IMAGE, (5, 3, 3, 4), strides=(2, 2), padding="same")
convolution(
    "conv-open-dilated", OPEN_IMAGE, (5, 3, 2, 4), strides=(2, 2), dilations=(2, 2), padding="same"
)
convolution("conv-open-wide-stride", OPEN_IMAGE, (5, 2, 2, 4), strides=(4, 6), padding="same")
convolution("conv-1d", LINE, (5, 3, 4), strides=(2,), padding="same")
convolution("conv-1d-depthwise", LINE, (4, 3, 1), groups=4, dilations=(2,), padding=[(4, 0)])
convolution("conv-3d", VOLUME, (3, 2, 3, 2, 4), strides=(2, 1, 2), padding="same")
convolution("conv-3d-grouped", VOLUME, (4, 2, 2, 2, 2), groups=2, dilations=(2, 1, 1))
for t in ("float16", "float64"):
    convolution(f"conv-{t}", IMAGE, (5, 3, 3, 4), dtype=t)
spatial("conv-run-time-weights", lambda b, x, w, **k: b.conv(x, w, **k), IMAGE, (5, 3, 2, 4))
for name, shape, filters, attrs in (
    ("valid", IMAGE, (3, 3, 2, 4), {"strides": (2, 2), "bias": False}),
    ("same", IMAGE, (3, 3, 3, 4), {"strides": (2, 2), "padding": [(0, 1), (0, 1)]}),
    ("cropped", IMAGE, (3, 4, 3, 4), {"strides": (2, 3), "padding": [(2, 1), (1, 0)]}),
    ("extended", IMAGE, (3, 2, 3, 4), {"strides": (3, 2), "padding": [(0, -2), (1, -1)]}),
    ("extended-far", IMAGE, (3, 2, 2, 4), {"strides": (2, 1), "padding": [(-1, -3), (0, -1)]}),
    ("dilated", IMAGE, (3, 3, 2, 4), {"dilations": (2, 3), "strides": (1, 2)}),
    ("grouped", IMAGE, (6, 3, 2, 2), {"groups": 2, "strides": (2, 2)}),
    ("depthwise", IMAGE, (4, 2, 2, 1), {"groups": 4, "strides": (2, 2)}),
    ("open", OPEN_IMAGE, (3, 3, 3, 4), {"strides": (2, 2), "padding": [(1, 0), (0, 1)]}),
    ("1d", LINE, (3, 4, 4), {"strides": (2,), "padding": [(1, 1)]}),
    ("3d", VOLUME, (2, 2, 3, 2, 4), {"strides": (2, 1, 2)}),
):
    convolution(f"transposed_conv-{name}", shape, filters, transposed=True, **attrs)
spatial(
    "transposed_conv-run-time-weights",
    lambda b, x, w, **k: b.conv(x, w, transposed=True, **k),
    IMAGE,
    (5, 3, 2, 4),
)
for op in ("max_pool", "avg_pool"):
    for name, shape, kernel, attrs in (
        ("valid", IMAGE, (2, 3), {"strides": (2, 1)}),
        ("same", IMAGE, (3, 3), {"strides": (2, 2), "padding": "same"}),
        ("explicit", IMAGE, (3, 3), {"strides": (2, 2), "padding": [(2, 0), (1, 1)]}),
        ("dilated", IMAGE, (2, 3), {"dilations": (2, 2), "padding": "same"}),
        ("dilated-wide", IMAGE, (2, 2), {"dilations": (4, 3), "padding": [(2, 2), (3, 0)]}),
        ("whole", IMAGE, (7, 6), {}),
        ("open", OPEN_IMAGE, (3, 3), {"strides": (2, 2), "padding": "same"}),
        ("open-wide-stride", OPEN_IMAGE, (2, 2), {"strides": (4, 6), "padding": "same"}),
        ("1d", LINE, (3,), {"strides": (2,), "padding": "same"}),
        ("3d", VOLUME, (2, 3, 2), {"strides": (2, 1, 2), "padding": "same"}),
    ):
        spatial(
            f"{op}-{name}",
            lambda b, x, o=op, k=kernel, a=attrs, **c: getattr(b, o)(x, k, **a, **c),
            shape,
        )
for t in ("int8", "int32", "float64"):
    spatial(
        f"max_pool-{t}",
        lambda b, x, **k: b.max_pool(x, (2, 2), padding="same", **k),
        IMAGE,
        dtype=t,
    )
for mode in ("nearest", "linear"):
    for coordinates in ("asymmetric", "half_pixel", "align_corners"):
        for name, shape, size in (
            ("doubled", IMAGE, [14, 12]), ("uneven", IMAGE, [13, 4]), ("to-one", IMAGE, [1, 3]),
            ("open", OPEN_IMAGE, [5, 9]),
        ):  # fmt: skip
            spatial(
                f"resize-{mode}-{coordinates}-{name}",
                lambda b, x, how=(size, mode, coordinates), **k: b.resize(x, *how, **k),
                shape,
            )
    case(
        f"resize-{mode}-run-time",
        calling("resize", mode, "half_pixel"),
        drawn(*IMAGE),
        given([9, 5]),
    )
    spatial(
        f"resize-{mode}-1d", lambda b, x, m=mode, **k: b.resize(x, [13], m, "half_pixel", **k), LINE
    )
    spatial(
        f"resize-{mode}-3d",
        lambda b, x, m=mode, **k: b.resize(x, [7, 8, 3], m, "asymmetric", **k),
        VOLUME,
    )
case(
    "resize-uint8", calling("resize", [9, 9], "nearest", "asymmetric"), drawn(*IMAGE, dtype="uint8")
)
for name, shape in (("image", IMAGE), ("line", LINE)):
    for radius, beta in ((1, 0.75), (2, 0.5)):
        spatial(
            f"lrn-{name}-{radius}",
            lambda b, x, r=radius, beta=beta, **k: b.local_response_norm(x, r, 1.5, 0.3, beta, **k),
            shape,
        )

# Normalisation
for op in ("softmax", "log_softmax"):
    for axis in (0, 1, -1):
        case(f"{op}-{axis}", calling(op, axis), drawn("n", 3, 4))
    for t in FLOATS:
        case(f"{op}-far-{t}", calling(op), drawn(3, 5, dtype=t, low=90, high=110))
for name, shape, axes, scale, offset in (
    ("last", ("n", "t", 6), [-1], (6,), (6,)),
    ("plain", (2, 3, 6), [-1], None, None),
    ("scale-only", (2, 3, 6), [1, 2], (3, 6), None),
    ("offset-only", (2, 3, 6), [-1], None, (6,)),
    ("narrow-scale", (2, 3, 6), [1, 2], (6,), (3, 1)),
    ("outer-scale", (2, 3, 6), [-1], (3, 1), (1, 3, 1)),
    ("middle", (2, 5, 3), [1], (5, 1), (5, 1)),
    ("open-axis", (2, "t"), [1], None, None),
    ("instance-last", ("n", 4, 5, 3), [1, 2], (3,), (3,)),
    ("instance-first", ("n", 3, 4, 5), [2, 3], (3, 1, 1), (3, 1, 1)),
    ("instance-plain", (2, 3, "h", 5), [2, 3], None, None),
    ("groups", (2, 4, 5, 2, 3), [1, 2, 4], (2, 3), (2, 3)),
):
    case(
        f"layer_norm-{name}",
        lambda b, x, axes=axes, s=scale, o=offset: b.layer_norm(
            x, s and weights(b, *s), o and weights(b, *o, seed=8), axes, 1e-3
        ),
        drawn(*shape),
    )
case(
    "layer_norm-run-time",
    calling("layer_norm", [-1], 1e-5),
    drawn(3, 6),
    drawn(6, seed=1),
    drawn(6, seed=2),
)
case(
    "layer_norm-off-centre",
    calling("layer_norm", None, None, [-1], 1e-5),
    drawn(3, 16, low=30, high=34),
)
case(
    "batch_norm",
    calling("batch_norm", 1e-3, 1),
    drawn(2, 3, 4),
    *[drawn(3, low=0.5, seed=i) for i in range(4)],
)
for name, shape, axes, scale in (
    ("last", ("n", "t", 6), [-1], (6,)),
    ("plain", (2, 3, 6), [-1], None),
    ("two-axes", (2, 3, 6), [1, 2], (3, 6)),
    ("middle", (2, 3, 4, 5), [1], (3, 1, 1)),
):
    case(
        f"rms_norm-{name}",
        lambda b, x, axes=axes, s=scale: b.rms_norm(x, s and weights(b, *s), axes, 1e-3),
        drawn(*shape),
    )
case("rms_norm-run-time", calling("rms_norm", [-1], 1e-5), drawn(3, 6), drawn(6, seed=1))
case("rms_norm-zeros", calling("rms_norm", None, [-1], 1e-5), given([[0, 0, 0]], "float32"))

# Attention
SEEN = given([[1, 0, 1, 1, 0], [1, 1, 1, 0, 1], [1, 0, 0, 0, 0]], "bool")
for name, heads, mask, keywords in (
    ("plain", 4, [], {}),
    ("scaled", 4, [], {"scale": 0.3}),
    ("grouped", 2, [], {}),
    ("one-group", 1, [], {}),
    ("additive-mask", 4, [drawn(2, 1, 1, 5, seed=3)], {}),
    ("bool-mask", 2, [SEEN], {}),
    ("top-left", 4, [], {"causal": "top_left"}),
    ("bottom-right", 2, [SEEN], {"causal": "bottom_right"}),
    ("soft-cap", 2, [drawn(4, 3, 5, seed=3)], {"soft_cap": 1.5}),
):
    operands = drawn(2, 4, 3, 6), drawn(2, heads, 5, 6, seed=1), drawn(2, heads, 5, 7, seed=2)
    case(f"attention-{name}", calling("attention", **keywords), *operands, *mask)
case(
    "attention-open",
    calling("attention", causal="bottom_right"),
    drawn("n", 4, "t", 3),
    *[drawn("n", 2, "h", 3, seed=seed) for seed in (1, 2)],
)
case(
    "attention-float16",
    calling("attention", causal="top_left"),
    *[drawn(1, 2, 3, 4, dtype="float16", low=-1, high=1, seed=seed) for seed in range(3)],
)

# Quantisation
WHOLE = mn.Quantization((0.02,), (3,))
PER_AXIS = mn.Quantization((0.02, 0.5, 0.01), (0, 0, 0), axis=1)
for t in ("int8", "uint8", "int16"):
    q = WHOLE.replace(zero_points=(0,)) if t == "int16" else WHOLE
    case(f"quantize-{t}", calling("quantize", t, q), drawn(4, 9))
    case(
        f"dequantize-{t}",
        calling("dequantize"),
        drawn(4, 9, dtype=t, low=-99, high=99)._replace(quantization=q),
    )
case(
    "quantize-per-axis", lambda b, x: b.dequantize(b.quantize(x, "int8", PER_AXIS)), drawn(2, 3, 4)
)
for name, data in {
    "signed": drawn("n", 9),
    "positive": given([[0.5, 3, 1.25]], "float32"),
    "zeros": given([[0, 0, 0]], "float32"),
}.items():
    case(f"dynamic_quantize-{name}", calling("dynamic_quantize"), data)
case("quantize-round-trip", lambda b, x: b.dequantize(b.quantize(x, "int8", WHOLE)), drawn("n", 9))
case("dequantize-float16", calling("dequantize"), drawn(4, 9, dtype="float16"))
for t in ("int8", "int32"):
    stored = sample((2, 3), t, -100, 100)
    case(
        f"dequantize-weights-{t}",
        lambda b, x, w=stored: b.add(x, b.dequantize(b.const(w), PER_AXIS)),
        drawn(2, 3),
    )
case("fake_quant", calling("fake_quant", WHOLE, (-128, 127)), drawn(4, 9))
case(
    "fake_quant-4-bit", calling("fake_quant", mn.Quantization((0.25,), (7,)), (1, 15)), drawn(4, 9)
)
case("fake_quant-per-axis", calling("fake_quant", PER_AXIS, (-127, 127)), drawn(2, 3, 4))


# Recurrence and control flow
def lstm(b, x, h=None, c=None, **attrs):
    h, c = (h, c) if h else [b.fill([b.dim(x, 1), 4], 0.0)] * 2
    return b.lstm(x, h, c, weights(b, 16, 3), weights(b, 16, 4, seed=8), weights(b, 16), **attrs)


def rounded_lstm(b, x):
    states = [b.fill([2, 4], 0.0)] * 2
    operands = weights(b, 16, 3), weights(b, 16, 4, seed=8), weights(b, 16)
    scales = {"hidden": mn.Quantization(2**-7), "cell": mn.Quantization(2**-12)}
    return b.apply(mn.ops.RoundedLSTM, x, *states, *operands, **scales)


def gru(b, x, h, **attrs):
    biases = weights(b, 12), weights(b, 12, seed=9)
    return b.gru(x, h, weights(b, 12, 3), weights(b, 12, 4, seed=8), *biases, **attrs)


for time, batch in ((5, 2), ("t", "n"), (1, 2)):
    x, h, c = drawn(time, batch, 3), drawn(batch, 4, seed=1), drawn(batch, 4, seed=2)
    for reverse in (False, True):
        name = f"{time}-steps-{'backwards' if reverse else 'forwards'}"
        case(f"lstm-{name}", lambda b, *xs, r=reverse: lstm(b, *xs, reverse=r), x, h, c)
        for after in (False, True):
            attrs = {"reverse": reverse, "reset_after": after}
            case(f"gru-{name}-{after}", lambda b, *xs, a=attrs: gru(b, *xs, **a), x, h)
    case(f"lstm-{time}-steps-from-zero", lambda b, x: lstm(b, x)[0], x)
case("rounded-lstm", lambda b, x: rounded_lstm(b, x), drawn(5, 2, 3))
case("lstm-last-state", lambda b, x: lstm(b, x)[1], drawn(5, 2, 3))
case(
    "recur-with-lengths",
    lambda b, x, h, n: b.recur(lambda b, x, h: [b.tanh(b.add(x, h))], x, [h], True, n),
    drawn("t", 2, 3), drawn(2, 3, seed=1), given([5, 2]),
)  # fmt: skip


def branches(b, flag, x, y):
    return b.cond(flag, lambda b: [b.add(x, y), x, b.const(1)], lambda b: [b.neg(y), y, b.const(2)])


def ragged_branches(b, flag, x):
    return b.cond(flag, lambda b: [b.concat([x, x], 0)], lambda b: [b.relu(x)])


def counting(b, count, x):
    step = lambda b, i, total: [b.add(i, 1), b.add(b.mul(total, 0.5), x)]  # noqa: E731
    return b.while_loop(lambda b, i, _: b.less(i, count), step, [b.const(0), x])


def growing(b, count, x):
    step = lambda b, rows: [b.concat([rows, b.neg(rows)], 0)]  # noqa: E731
    return b.while_loop(lambda b, rows: b.less(b.dim(rows, 0), count), step, [x])


def swapping(b, count, x, y):
    step = lambda b, i, x, y, _: [b.add(i, 2), y, x, x]  # noqa: E731
    return b.while_loop(lambda b, i, *_: b.less(i, count), step, [b.const(1), x, y, y])


def nested(b, count, x):
    def step(b, i, total):
        is_even = b.equal(b.floor_mod(i, 2), 0)
        inner = b.cond(is_even, lambda b: counting(b, i, total)[1:], lambda b: [b.sub(total, x)])
        return [b.add(i, 1), *inner]

    return b.while_loop(lambda b, i, _: b.less(i, count), step, [b.const(0), x])[1]


for flag in (True, False):
    case(f"if-{flag}", branches, given(flag, "bool"), drawn("n", 3), drawn("n", 3, seed=1))
    case(f"if-ragged-{flag}", ragged_branches, given(flag, "bool"), drawn(2, 3))
for count in (-1, 0, 4):
    case(f"while-{count}", counting, given(count), drawn("n", 3))
case("while-growing", growing, given(7), drawn(1, 3))
case("while-swapping", swapping, given(6), drawn(2, 3), drawn(2, 3, seed=1))
case("while-nested", nested, given(5), drawn(2, 3))

# Outputs that no node of their own makes
case("output-is-input", lambda b, x: [x, b.neg(x)], drawn(2, 3))
case("output-is-constant", lambda b, x: [b.neg(x), weights(b, 2)], drawn(2, 3))
case("output-twice", lambda b, x: [b.neg(x)] * 2, drawn(2, 3))
case("output-feeds-another", lambda b, x: [(y := b.neg(x)), b.relu(y)], drawn(2, 3))
case("input-unused", lambda b, x, y: b.neg(y), drawn(2, 3), drawn(4))
