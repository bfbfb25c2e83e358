"""The reasons for which XNNPACK leaves an op, held against what the real delegate does."""

from contextlib import suppress

import ai_edge_litert
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.formats.files import joined
from moco_nb.formats.flatbuffer_schema import schema
from moco_nb.ir import Graph, Model, Node, Quantization, TensorType, Value
from moco_nb.targets.profiles import xnnpack
from moco_nb.targets.tflite.writer import write_model

DTYPES = "float32", "float16", "int8", "uint8", "int16", "int32"
IMAGE = 1, 4, 4, 4
WINDOW = {"padding": "SAME", "stride_h": 1, "stride_w": 1}
POOL = {**WINDOW, "filter_height": 2, "filter_width": 2}
DEPTHWISE = {**WINDOW, "depth_multiplier": 1}


def scaled(dtype, scale=0.5, zero=0):
    return Quantization([scale], [zero]) if dtype in ("int8", "uint8", "int16") else None


def tensor(dtype="float32", shape=IMAGE, scale=0.5, zero=0):
    return Value(TensorType(dtype, shape, scaled(dtype, scale, zero)))


def weights(dtype, *shape, zero=0):
    return Value.constant(np.ones(shape, dtype), "", scaled(dtype, zero=zero))


def bias(dtype):
    if dtype.startswith("float"):
        return weights(dtype, 4)
    return Value.constant(np.zeros(4, "int32"), "", Quantization([0.25], [0]))


def ints(*numbers, dtype="int32"):
    return Value.constant(np.array(numbers, dtype))


def node(op, inputs, *outputs, **attrs):
    return Node(tfl[op], tuple(inputs), outputs or (tensor(),), attrs)


def usual(op, dtype):
    """A node that the delegate takes, if it takes the dtype."""
    x, y, zeros, ones = tensor(dtype), tensor(dtype), ints(0, 0, 0, 0), ints(1, 1, 1, 1)
    kernel, layer = weights(dtype, 4, 1, 1, 4), {"keep_num_dims": True}
    binary = "ADD SUB MUL DIV MAXIMUM MINIMUM SQUARED_DIFFERENCE BATCH_MATMUL"
    forms = {
        binary: ([x, tensor(dtype)], [y], {}),
        "AVERAGE_POOL_2D MAX_POOL_2D": ([x], [y], POOL),
        "CAST DEQUANTIZE": ([x], [tensor()], {}),
        "QUANTIZE": ([x], [tensor("int8")], {}),
        "CONCATENATION": ([x, x], [tensor(dtype, (2, 4, 4, 4))], {}),
        "CONV_2D": ([x, kernel, bias(dtype)], [y], WINDOW),
        "DEPTHWISE_CONV_2D": ([x, weights(dtype, 1, 1, 1, 4), bias(dtype)], [y], DEPTHWISE),
        "TRANSPOSE_CONV": ([ints(*IMAGE), kernel, x], [y], WINDOW),
        "FULLY_CONNECTED": ([x, weights(dtype, 4, 4), bias(dtype)], [y], layer),
        "DEPTH_TO_SPACE": ([x], [tensor(dtype, (1, 8, 8, 1))], {"block_size": 2}),
        "SPACE_TO_DEPTH": ([x], [tensor(dtype, (1, 2, 2, 16))], {"block_size": 2}),
        "LEAKY_RELU": ([x], [y], {"alpha": 0.25}),
        "MEAN SUM REDUCE_MAX REDUCE_MIN": ([x, ints(0)], [y], {"keep_dims": True}),
        "PAD": ([x, ints(*[[0, 0]] * 4)], [y], {}),
        "PRELU": ([x, weights(dtype, 4)], [y], {}),
        "RESHAPE": ([x, ints(*IMAGE)], [y], {}),
        "RESIZE_BILINEAR": ([x, ints(4, 4)], [y], {}),
        "SLICE": ([x, zeros, ints(1, 4, 4, -1)], [y], {}),
        "SOFTMAX": ([x], [y], {"beta": 1.0}),
        "SPLIT": ([ints(3), x], [tensor(dtype, (1, 4, 4, 2)) for _ in "ab"], {"num_splits": 2}),
        "STRIDED_SLICE": ([x, zeros, ints(*IMAGE), ones], [y], {}),
        "TRANSPOSE": ([x, ints(0, 2, 1, 3)], [y], {}),
    }
    found = (form for names, form in forms.items() if op in names.split())
    inputs, outputs, attrs = next(found, ([x], [y], {}))
    return node(op, inputs, *outputs, **attrs)


def changed(op, dtype="float32", operands=(), output=None, **attrs):
    old = usual(op, dtype)
    inputs = [dict(operands).get(position, value) for position, value in enumerate(old.inputs)]
    return node(op, inputs, *([output] if output else old.outputs), **{**old.attrs, **attrs})


def is_delegated(only):
    inputs = dict.fromkeys(value for value in only.inputs if value and not value.const)
    for number, value in enumerate([*inputs, *only.outputs]):
        value.name = f"t{number}"
    model = Model.of(Graph(inputs, [only], only.outputs, dialect="tfl"))
    interpreter = Interpreter(model_content=joined(write_model(model, schema("tflite"))))
    with suppress(RuntimeError):  # LiteRT's own kernels lack some of the dtypes too.
        interpreter.allocate_tensors()
    return interpreter._get_ops_details()[-1]["op_name"] == "DELEGATE"


@pytest.mark.parametrize("op", [op for op in xnnpack.RULES if "VARIABLE" not in op])
def test_the_dtypes_that_it_takes(op):
    if op in ("BATCH_MATMUL", "CAST") and ai_edge_litert.__version__.startswith("2.4."):
        pytest.skip("The rules are those of LiteRT 2.5, which changed this op.")
    dtypes = DTYPES[2:] if op == "DEQUANTIZE" else DTYPES
    taken = [dtype for dtype in dtypes if is_delegated(usual(op, dtype))]
    assert taken
    assert [dtype for dtype in dtypes if not xnnpack.refusal(usual(op, dtype))] == taken


SHAPE, DEEP, NONE = tensor("int32", [4]), (1,) * 7, (0, 4)
REFUSED = [
    ("no EXPAND_DIMS", node("EXPAND_DIMS", [tensor(shape=(4, 4, 4)), ints(0)])),
    ("no SQUEEZE", node("SQUEEZE", [tensor()], tensor(shape=(4, 4, 4)))),
    ("7 axes", node("ABS", [tensor(shape=DEEP)], tensor(shape=DEEP))),
    ("empty", node("ABS", [tensor(shape=NONE)], tensor(shape=NONE))),
    ("quantised, with one", changed("RESHAPE", "int8", {0: Value(TensorType("int8", IMAGE))})),
    ("cannot fuse TANH", changed("ADD", fused_activation_function="TANH")),
    ("rescales by 500", changed("ADD", "int8", output=tensor("int8", scale=0.001))),
    ("rescales by 2.5e-06", changed("MUL", "int8", output=tensor("int8", scale=1e5))),
    ("rescales by 500", changed("QUANTIZE", "int8", output=tensor("int8", scale=0.001))),
    ("slope is 0", changed("LEAKY_RELU", alpha=0.0)),
    ("rescales by 0.001", changed("LEAKY_RELU", "int8", alpha=0.001)),
    ("cast constants", changed("CAST", operands={0: weights("float16", *IMAGE)})),
    ("slopes to be constant", changed("PRELU", operands={1: tensor(shape=[4])})),
    ("joins 6", node("CONCATENATION", [tensor()] * 6, tensor(shape=(6, 4, 4, 4)))),
    ("quantised differently", changed("CONCATENATION", "uint8", {1: tensor("uint8", zero=1)})),
    (
        "makes 8 parts",
        node(
            "SPLIT",
            [ints(0), tensor(shape=[8])],
            *[tensor(shape=[1]) for _ in range(8)],
            num_splits=8,
        ),
    ),
    ("shape to be constant", changed("RESHAPE", operands={1: SHAPE})),
    ("shape [-1]", changed("RESHAPE", operands={1: ints(-1)}, output=tensor(shape=[64]))),
    ("quantised differently", changed("RESHAPE", "int8", output=tensor("int8", zero=1))),
    ("axes to be constant", changed("MEAN", operands={1: tensor("int32", [1])})),
    ("reduces no axis", changed("SUM", operands={1: ints()})),
    ("only int32", changed("PAD", operands={1: ints(*[[0, 0]] * 4, dtype="int64")})),
    ("start to be constant", changed("SLICE", operands={1: SHAPE})),
    ("result is empty", changed("SLICE", operands={2: ints(1, 4, 4, 0)})),
    ("strides are [1, 2, 1, 1]", changed("STRIDED_SLICE", operands={3: ints(1, 2, 1, 1)})),
    ("drops an axis", changed("STRIDED_SLICE", shrink_axis_mask=1)),
    ("every axis", changed("STRIDED_SLICE", operands={1: ints(0), 2: ints(1), 3: ints(1)})),
    ("order to be constant", changed("TRANSPOSE", operands={1: SHAPE})),
    ("size to be constant", changed("RESIZE_BILINEAR", operands={1: tensor("int32", [2])})),
    ("beta is 2", changed("SOFTMAX", beta=2.0)),
    ("stride of 3", changed("MAX_POOL_2D", stride_h=3)),
    ("stand-in", changed("SPACE_TO_DEPTH", operands={0: tensor(shape=(1, None, None, 4))})),
    ("no bias", changed("CONV_2D", operands={2: None})),
    ("weights to be constant", changed("CONV_2D", operands={1: tensor(shape=(4, 1, 1, 4))})),
    ("four axes", changed("CONV_2D", output=tensor(shape=()))),
    ("channels is open", changed("CONV_2D", operands={0: tensor(shape=(1, 4, 4, None))})),
    ("int8 weights", changed("DEPTHWISE_CONV_2D", operands={1: weights("int8", 1, 1, 1, 4)})),
    ("output shape to be", changed("TRANSPOSE_CONV", operands={0: SHAPE})),
    (
        "longer than its kernel",
        changed("TRANSPOSE_CONV", operands={0: ints(1, 8, 4, 4)}, stride_h=2),
    ),
    ("weights to be constant", changed("FULLY_CONNECTED", operands={1: tensor(shape=(4, 4))})),
    ("bias to be constant", changed("FULLY_CONNECTED", operands={2: tensor(shape=[4])})),
    ("zero point", changed("FULLY_CONNECTED", "int8", {1: weights("int8", 4, 4, zero=1)})),
    ("int8 into float32", changed("FULLY_CONNECTED", "int8", output=tensor())),
    ("zero point", changed("BATCH_MATMUL", "int8", {1: tensor("int8", zero=1)})),
]


@pytest.mark.parametrize(("words", "refused"), REFUSED, ids=lambda x: getattr(x, "op", x))
def test_each_limit_is_real_and_is_named(words, refused):
    assert not is_delegated(refused)
    assert words in (xnnpack.refusal(refused) or "")


@pytest.mark.parametrize(
    ("op", "shape"),
    [("CONV_2D", (4, 1, 1, 4)), ("FULLY_CONNECTED", (4, 4)), ("BATCH_MATMUL", (4, 4))],
)
def test_it_takes_int8_weights_with_float_data(op, shape):
    hybrid = changed(op, operands={1: weights("int8", *shape)})
    assert is_delegated(hybrid)
    assert xnnpack.refusal(hybrid) is None


def test_weights_that_are_unpacked_from_constants_count_as_constants():
    unpacking = node("DEQUANTIZE", [weights("float16", 4, 4)], tensor(shape=(4, 4)))
    layer = changed("FULLY_CONNECTED", operands={1: unpacking.output})
    assert xnnpack.unpacks_constant(unpacking, ())
    assert not xnnpack.unpacks_constant(usual("DEQUANTIZE", "int8"), ())
    assert xnnpack.refusal(layer, {unpacking.output}) is None
