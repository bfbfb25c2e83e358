"""Custom, Flex and StableHLO operators in TFLite files, against LiteRT or their definition."""

import struct

import numpy as np
import pytest
import tensorflow as tf
import torch
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

import moco_nb as mn
from tests.support import RUN, assert_close, op_names, run_tflite, sample
from tests.tflite_import.files import File, make

DETECTION = "TFLite_Detection_PostProcess"


class Fed(np.ndarray):
    """An operand that is an input. Any other is a constant."""


def fed(*shape, **how):
    return sample(shape, seed=sum(shape), **how).view(Fed)


def single(name, operands, results, options=None, regions=(), **fields):
    """A file of one operator, and its inputs. `results` are shapes, or pairs of shape and dtype."""
    f = File()
    inputs = [
        f.input(f"x{i}", x.shape, x.dtype.name) if isinstance(x, Fed) else f.constant(f"w{i}", x)
        for i, x in enumerate(operands)
    ]
    types = [each if isinstance(each, tuple) else (each,) for each in results]
    outputs = [f.output(f"y{i}", *each) for i, each in enumerate(types)]
    if not hasattr(schema.BuiltinOperator, name):
        data = options if isinstance(options, bytes) else bytes(flexbuffers.Dumps(options or {}))
        f.operator("CUSTOM", inputs, outputs, custom=name).customOptions = list(data)
        f.model.operatorCodes[0].version = fields.get("version", 1)
    elif hasattr(schema.BuiltinOptions2, options or ""):
        operator = f.operator(name, inputs, outputs)
        operator.builtinOptions2Type = getattr(schema.BuiltinOptions2, options)
        operator.builtinOptions2 = make(options, **fields)
    else:
        f.operator(name, inputs, outputs, options, **fields)
    for op, shape, count in regions:
        f.subgraph()
        arguments = [f.input(f"p{i}", shape) for i in range(count)]
        f.operator(op, arguments, [f.output("r", shape)])
    return bytes(f), [np.asarray(x) for x in operands if isinstance(x, Fed)]


def assert_built_in(file, feeds, want, tolerance=2e-5, targets=("tflite", "onnx")):
    """Every target gives this with its own operators."""
    for to in targets:
        kept = ["keep_operators", "custom_operators"] if to == "tflite" else []
        result = mn.convert(file, to=to, skip_passes=kept)
        assert not [
            name for name in op_names(result.graph) if name.startswith(("CUSTOM", "STABLE"))
        ]
        assert_close(RUN[to](bytes(result), feeds), want, tolerance)


X, ZERO, ROWS = fed(5, 4), np.array(0, "float32"), np.int32([[0], [3], [3]])
SCATTER = {"updateWindowDims": [1], "insertedWindowDims": [0], "scatterDimsToOperandDims": [0]}
SCATTER |= {"indexVectorDim": 1, "updateComputationSubgraphIndex": 1}
WINDOW = {"windowDimensions": [2, 2], "windowStrides": [1, 2], "baseDilations": [2, 1]}
WINDOW |= {"windowDilations": [2, 1], "padding": [1, 0, 0, 1], "bodySubgraphIndex": 1}
AUDIO = {"window_size": 320, "stride": 160, "magnitude_squared": True}
MFCC = {"dct_coefficient_count": 13, "filterbank_channel_count": 20}
MFCC |= {"lower_frequency_limit": 20.5, "upper_frequency_limit": 4000.0}


def region(op):
    return [(f"STABLEHLO_{op}", [], 2)]


def random_bits(algorithm, size, dtype):
    state = np.uint64([2**63 + 5, 2**32 - 2, 7][:size]).view(Fed)
    results = [([size], "uint64"), ([3, 3], dtype)]
    return single(
        "STABLEHLO_RNG_BIT_GENERATOR",
        [state],
        results,
        "StablehloRngBitGeneratorOptions",
        algorithm=algorithm,
    )


def transposed(padding, kernel, size):
    operands = [fed(1, 4, 4, 3), sample([2, kernel, kernel, 3]), sample([2])]
    return single(
        "Convolution2DTransposeBias",
        operands,
        [[1, size, size, 2]],
        struct.pack("<3i", padding, 2, 2),
    )


IN_LITERT = {
    **{
        f"scatter {op}": single(
            "STABLEHLO_SCATTER",
            [X, ROWS, fed(3, 4)],
            [[5, 4]],
            "StablehloScatterOptions",
            region(op),
            **SCATTER,
        )
        for op in ("ADD", "MAXIMUM", "MULTIPLY")
    },
    **{
        f"window {op}": single(
            "STABLEHLO_REDUCE_WINDOW",
            [X, ZERO + 0.5],
            [[8, 2]],
            "StablehloReduceWindowOptions",
            region(op),
            **WINDOW,
        )
        for op in ("ADD", "MINIMUM")
    },
    "REDUCE_WINDOW": single(
        "REDUCE_WINDOW",
        [X, ZERO, *np.int64([[2, 2], [1, 2], [2, 1]])],
        [[3, 2]],
        "ReduceWindowOptions",
        reduceFunction=4,
    ),
    "pad": single(
        "STABLEHLO_PAD",
        [X, ZERO + 2],
        [[9, 5]],
        "StablehloPadOptions",
        edgePaddingLow=[1, -1],
        edgePaddingHigh=[-1, 2],
        interiorPadding=[1, 0],
    ),
    "gather": single(
        "STABLEHLO_GATHER",
        [X, np.int32([[4, 1], [0, 9]]).view(Fed)],
        [[2, 2, 3]],
        "StablehloGatherOptions",
        offsetDims=[1, 2],
        collapsedSliceDims=[],
        startIndexMap=[0, 1],
        indexVectorDim=1,
        sliceSizes=[2, 3],
    ),
    "and": single("STABLEHLO_AND", [fed(3, dtype="int32"), np.int32([5, -1, 6])], [([3], "int32")]),
    "case": single(
        "STABLEHLO_CASE",
        [np.array(1, "int32").view(Fed), X],
        [[5, 4]],
        "StablehloCaseOptions",
        [("NEG", [5, 4], 1), ("ABS", [5, 4], 1)],
        branchSubgraphIndices=[1, 2],
    ),
    "Philox": random_bits(1, 3, "uint32"),
    "Philox, short state": random_bits(0, 2, "uint64"),
    "Threefry": random_bits(2, 2, "uint32"),
    **{
        f"soft suppression up to {iou}": single(
            "NON_MAX_SUPPRESSION_V5",
            [fed(40, 4), fed(40, low=0), np.array(30, "int32"), *np.float32([iou, 0.3, 0.25])],
            [([30], "int32"), [30], ([], "int32")],
        )
        for iou in (0.2, 1)
    },
    "rows by key": single(
        "HASHTABLE_LOOKUP",
        [np.int32([7, 3, -2]).view(Fed), np.int32([-2, 5, 7]), sample([3, 2])],
        [[3, 2], ([3], "uint8")],
    ),
    **{
        f"bags {combiner}": single(
            "EMBEDDING_LOOKUP_SPARSE",
            [
                np.int32([1, 3, 0]).view(Fed),
                np.int32([[0, 0], [2, 0], [2, 1]]),
                np.int32([3, 2]),
                fed(3, low=1),
                sample([4, 3]),
            ],
            [[3, 3]],
            "EmbeddingLookupSparseOptions",
            combiner=combiner,
        )
        for combiner in range(3)
    },
    "basic LSTM": single(
        "LSTM",
        [fed(2, 3), fed(2, 4), sample([16, 7]) / 4, sample([16]), fed(2, 4) / 2],
        [[2, 4], [2, 4], [2, 7], [2, 16]],
        "LSTMOptions",
        kernelType=1,
        fusedActivationFunction=4,
    ),
    "spectrogram": single("AudioSpectrogram", [fed(1000, 2)], [[]], AUDIO),
    **{
        f"Mfcc at {rate}": single(
            "Mfcc", [fed(1, 3, 257, low=0), np.int32([rate]).view(Fed)], [[]], MFCC
        )
        for rate in (16000, 8000, 4000)
    },
    **{
        f"Hadamard {size}": single(
            "aeq.hadamard_rotation",
            [fed(1, 3, 1024)],
            [[1, 3, 1024]],
            {"hadamard_size": size, "random_binary_vector": [1] * size},
        )
        for size in (4, 512)
    },
    "attention": single(
        "odml.scaled_dot_product_attention",
        [fed(1, 3, 4, 8), fed(1, 5, 2, 8), fed(1, 5, 2, 8) * 2, fed(1, 1, 3, 5)],
        [[1, 3, 4, 8]],
        {"scale": 0.25, "logit_cap": 2.0},
    ),
    "transposed, same": transposed(1, 3, 8),
    "transposed, wide": transposed(1, 4, 8),
    "transposed, valid": transposed(2, 3, 9),
}


@pytest.mark.parametrize("name", IN_LITERT)
def test_as_in_litert(name):
    file, feeds = IN_LITERT[name]
    want = run_tflite(file, feeds)
    assert_built_in(file, feeds, want)
    assert_close(run_tflite(bytes(mn.convert(file)), feeds), want)


def test_shuffled_weights():
    def scaled(scale, zero):
        return {"quantization": make("QuantizationParameters", scale=[scale], zeroPoint=[zero])}

    f, weights, bias = File(), sample([8, 32], "uint8", 1, 255), sample([8], "int32", -999, 999)
    inputs = [
        f.input("x", [4, 32], "uint8", **scaled(2**-7, 128)),
        f.tensor("w", [8, 32], "uint8", buffer=f.buffer(weights.tobytes()), **scaled(2**-8, 128)),
        f.tensor("b", [8], "int32", buffer=f.buffer(bias.tobytes()), **scaled(2**-15, 0)),
    ]
    outputs = [f.output("y", [4, 8], "int16", **scaled(2**-12, 0)), f.tensor("s", [4, 32], "uint8")]
    f.operator("FULLY_CONNECTED", inputs, outputs, "FullyConnectedOptions", weightsFormat=1)
    feeds = [sample([4, 32], "uint8", 0, 255)]
    (want,) = run_tflite(bytes(f), feeds)
    for to in RUN.keys() - {"circle"}:
        (got,) = RUN[to](bytes(mn.convert(bytes(f), to)), feeds)
        assert want.std() > 100 and np.abs(got - want).max() <= 1


def test_a_steady_signal_keeps_its_quiet_bins():
    file, _ = IN_LITERT["spectrogram"]
    feeds = [np.full([1000, 2], 0.7, "float32")]
    (want,), (got,) = run_tflite(file, feeds), RUN["onnx"](bytes(mn.convert(file, "onnx")), feeds)
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-22)


WITHOUT_KERNEL = {
    "reshape": (single("STABLEHLO_RESHAPE", [X], [[2, 10]]), lambda x: x.reshape(2, 10)),
    "broadcast": (
        single(
            "STABLEHLO_BROADCAST_IN_DIM",
            [X],
            [[4, 2, 5]],
            "StablehloBroadcastInDimOptions",
            broadcastDimensions=[2, 0],
        ),
        lambda x: np.stack([x.T] * 2, 1),
    ),
    "reduce": (
        single(
            "STABLEHLO_REDUCE",
            [X, ZERO],
            [[5]],
            "StablehloReduceOptions",
            region("MAXIMUM"),
            dimensions=[1],
            bodySubgraphIndex=1,
        ),
        lambda x: x.max(1, initial=0),
    ),
    "compare": (
        single(
            "STABLEHLO_COMPARE",
            [X, X * 0 + 1],
            [([5, 4], "bool")],
            "StablehloCompareOptions",
            comparisonDirection=5,
        ),
        np.less,
    ),
    "product": (
        single(
            "STABLEHLO_DOT_GENERAL",
            [X, fed(5, 2)],
            [[4, 2]],
            "StablehloDotGeneralOptions",
            lhsContractingDimensions=[0],
            rhsContractingDimensions=[0],
        ),
        lambda x, y: x.T @ y,
    ),
}


@pytest.mark.parametrize("name", WITHOUT_KERNEL)
def test_stablehlo_that_litert_lacks(name):
    (file, feeds), function = WITHOUT_KERNEL[name]
    assert_built_in(file, feeds, [function(*feeds)])


def detector(scores, **changes):
    options = {"max_detections": 6, "max_classes_per_detection": 1, "num_classes": 3}
    options |= {"nms_score_threshold": 0.25, "nms_iou_threshold": 0.2}
    options |= {f"{axis}_scale": scale for axis, scale in zip("yxhw", (10.0, 8.0, 5.0, 4.0))}
    operands = [fed(1, 30, 6), scores.view(Fed), sample([30, 4], low=0.1, high=0.6)]
    return single(DETECTION, operands, [[]] * 4, options | changes)


ODDS = sample([1, 30, 4], low=0, high=1)
SCORES = {"many": ODDS, "ties": np.round(ODDS * 4) / 4, "few": ODDS * 0.254, "none": ODDS * 0}
KINDS = {
    "fast": {},
    "no background": {"num_classes": 4},
    "regular": {"use_regular_nms": True},
    "one of each": {"use_regular_nms": True, "detections_per_class": 1},
    "two classes": {"max_classes_per_detection": 2},
}


@pytest.mark.parametrize("scores", SCORES)
@pytest.mark.parametrize("kind", KINDS)
def test_detections(kind, scores):
    if (kind, scores) == ("two classes", "ties"):
        pytest.skip("LiteRT leaves the order of equal classes to std::partial_sort.")
    file, feeds = detector(SCORES[scores], **KINDS[kind])
    want = run_tflite(file, feeds)
    for rows in want[:3]:  # LiteRT leaves these as they were in its memory.
        rows[:, int(want[3][0]) * (1 + (kind == "two classes")) :] = 0
    assert (want[3] > 0) == (scores != "none")
    for to in ("onnx", "circle"):
        assert_close(RUN[to](bytes(mn.convert(file, to=to)), feeds), want)
    assert op_names(mn.convert(file).graph) == ["CUSTOM"]
    assert mn.convert(file, to="onnx").verify(dict(zip(("x0", "x1"), feeds))).verdict in (
        "match",
        "inconclusive",
    )


IMAGE = fed(1, 6, 4, 3)
POOL = struct.pack("<10i", 1, 2, 3, 2, 3, *[0] * 5)


def test_mediapipe_pools_and_unpools():
    planes = torch.tensor(np.asarray(IMAGE)).permute(0, 3, 1, 2)
    maxima, places = torch.nn.functional.max_pool2d(planes, (3, 2), return_indices=True)
    spread = torch.nn.functional.max_unpool2d(maxima, places, (3, 2))
    within = places // 4 % 3 * 2 + places % 2 + 0.1
    maxima, within, spread = (
        x.permute(0, 2, 3, 1).contiguous().numpy() for x in (maxima, within, spread)
    )
    assert_built_in(
        *single("MaxPoolingWithArgmax2D", [IMAGE], [[1, 2, 2, 3]] * 2, POOL), [maxima, within]
    )
    flat = (places.permute(0, 2, 3, 1).numpy() * 3 + np.arange(3)).astype("int32", order="C")
    for indices in within, flat:
        operands = [maxima.view(Fed), indices.view(Fed)]
        assert_built_in(*single("MaxUnpooling2D", operands, [[1, 6, 4, 3]], POOL), [spread])


def sampled(points, outside):
    """The image at these (x, y), by PyTorch."""
    grid = torch.tensor(np.float32(points / [3, 5] * 2 - 1))
    planes = torch.tensor(np.asarray(IMAGE)).permute(0, 3, 1, 2)
    found = torch.nn.functional.grid_sample(planes, grid, padding_mode=outside, align_corners=True)
    return found.permute(0, 2, 3, 1).numpy()


def test_warps():
    points, pixels = fed(1, 6, 4, 2, low=-2, high=7), np.stack(np.meshgrid(range(4), range(6)), -1)
    assert_built_in(
        *single("Resampler", [IMAGE, points], [[1, 6, 4, 3]]), [sampled(points, "zeros")]
    )
    want = sampled(pixels - points[..., ::-1], "border")
    assert_built_in(*single("DenseImageWarp", [IMAGE, points], [[1, 6, 4, 3]]), [want])


def test_a_crop_around_landmarks():
    """The corners of a square that stands on its tip are those of the crop."""
    corners = np.float32([[[1.5, 1.5, 7], [3, 3, 7], [1.5, 4.5, 7], [0, 3, 7]]]) + np.array(
        [0.5, 0, 0]
    )
    options = {"left_rotation_idx": 0, "right_rotation_idx": 1, "subset_idxs": [0, 1, 2, 3]}
    size = {"output_width": 2, "output_height": 3}
    matrix = np.eye(4, dtype=np.float32)[None]
    matrix[0, :2] = [[0.75, -0.5, 0, 2], [0.75, 0.5, 0, 1.5]]
    operands = [np.float32(corners).view(Fed)]
    assert_built_in(
        *single("Landmarks2TransformMatrix", operands, [[1, 4, 4]], options | size, version=2),
        [matrix],
    )
    own = np.float32([[[0, 0, 7], [2, 0, 7], [2, 3, 7], [0, 3, 7]]]).view(Fed)
    assert_built_in(
        *single("TransformLandmarks", [own, matrix.view(Fed)], [[1, 4, 3]], version=2), [corners]
    )
    centres = (np.stack(np.meshgrid(range(2), range(3)), -1)[None] + 0.5) @ matrix[0, :2, :2].T
    want = sampled(centres + matrix[0, :2, 3] - 0.5, "zeros")
    assert_built_in(
        *single(
            "TransformTensorBilinear", [IMAGE, matrix.view(Fed)], [[1, 3, 2, 3]], size, version=2
        ),
        [want],
    )


def with_flex(function, *specs):
    concrete = tf.function(function).get_concrete_function(*specs)
    peer = tf.lite.TFLiteConverter.from_concrete_functions([concrete], tf.Module())
    peer.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]
    peer._experimental_lower_tensor_list_ops = False
    return peer.convert()


def running_rows(x):
    return tf.scan(lambda h, row: tf.tanh(h + row), x)


FLEX = {
    "erf": lambda x: tf.math.erf(x) * x,
    "attributes": lambda x: tf.nn.max_pool3d(x[None, :, :, None, None], [1, 2, 1], 1, "SAME"),
    "lists": running_rows,
}


@pytest.mark.parametrize("name", FLEX)
def test_flex_ops_become_built_ins(name):
    file, x = with_flex(FLEX[name], tf.TensorSpec([None, None])), np.asarray(X)
    assert any(n.attrs.get("custom_code", "").startswith("Flex") for n in mn.load(file).walk())
    assert b"Flex" not in bytes(mn.convert(file))
    assert_built_in(file, [x], [FLEX[name](tf.constant(x))])


def test_a_flex_op_with_no_lowering_stays_or_is_named():
    file = with_flex(lambda x: tf.strings.as_string(x), tf.TensorSpec([2]))
    assert b"FlexAsString" in bytes(mn.convert(file))
    with pytest.raises(mn.Unsupported, match="Flex op, and TensorFlow's AsString"):
        mn.convert(file, to="onnx")


def test_a_hash_table():
    module = tf.Module()
    entries = tf.lookup.KeyValueTensorInitializer(np.int64([7, 2]), ["seven", "two"])
    module.table = tf.lookup.StaticHashTable(entries, "none")
    module.f = tf.function(module.table.lookup).get_concrete_function(tf.TensorSpec([3], tf.int64))
    file = tf.lite.TFLiteConverter.from_concrete_functions([module.f], module).convert()
    for to in ("tflite", "onnx"):
        (words,) = RUN[to](bytes(mn.convert(file, to=to)), [np.int64([2, 3, 7])])
        assert words.astype(str).tolist() == ["two", "none", "seven"]


def test_a_compiled_file_is_called_what_it_is():
    file, _ = single("edgetpu-custom-op", [X], [[5, 4]], b"code")
    with pytest.raises(mn.Unsupported, match="Edge TPU compiler\nConvert the file from which"):
        mn.convert(file, to="onnx")
    with pytest.raises(mn.Unsupported, match="compiled by Vela"):
        mn.load(single("ethos-u", [X], [[5, 4]], b"code")[0])
