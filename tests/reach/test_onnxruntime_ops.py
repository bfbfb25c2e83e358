"""What onnxruntime's optimisers and quantisers, and scikit-learn's exporter, leave in a file."""

import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn import datasets, linear_model, neural_network, pipeline, preprocessing

import moco_nb as mn
from tests.onnx_import.models import Fed, assert_matches, fed, real, restart_seeds, row, x
from tests.support import RUN, assert_close, run_onnx

restart_seeds()
HEADS, GROUPS, SIZE = 4, 2, 16


def grouped(count, lengths, room, *more, is_packed=False, **attrs):
    """`count` new tokens, after which the items have these `lengths`, and a cache of `room`."""
    batch = len(lengths)
    widths = [HEADS + 2 * GROUPS] if is_packed else [HEADS, GROUPS, GROUPS]
    new = [x(batch, count, heads * SIZE, opens=(0, 1), low=-1, high=1) for heads in widths]
    past = [None if room is None else x(batch, GROUPS, room, SIZE, opens=(0, 2)) for _ in range(2)]
    sizes = Fed(np.int32(lengths) - 1, (0,)), fed(max(lengths), "int32")
    operands = *new, *[None] * (3 - len(new)), *past, *sizes, *more
    return row(
        "com.microsoft.GroupQueryAttention", *operands, outputs=3, num_heads=HEADS,
        kv_num_heads=GROUPS, **attrs,
    )  # fmt: skip


def turns(width=SIZE // 2):
    angles = real(20, width)
    return np.cos(angles), np.sin(angles)


def packed(*rest, **attrs):
    operands = x(2, 3, 8, opens=(0, 1)), real(8, 24) / 4, real(24), *rest
    return row("com.microsoft.Attention", *operands, outputs=2, num_heads=2, **attrs)


def multi_head(*rest, **attrs):
    parts = [x(2, 3, 8, opens=(0, 1)) for _ in range(3)]
    return row("com.microsoft.MultiHeadAttention", *parts, *rest, outputs=3, num_heads=2, **attrs)


def cache(*front):
    return x(*front, 2, 2, 4, 4, opens=(len(front), len(front) + 2))


PADDED = fed([[0, 1, 1, 1, 1, 1, 1], [1] * 7], "int32")
BYTE = np.uint8(128)
ROWS = {
    "first prompt": grouped(5, [5, 5], 0),
    "no cache": grouped(5, [5], None),
    "padded prompt": grouped(5, [5, 3], 0),
    "one token": grouped(1, [6, 6], 5),
    "uneven batch": grouped(1, [6, 3], 5),
    "spare room": grouped(1, [4, 2], 9),
    "later prompt": grouped(3, [7], 4),
    "packed": grouped(3, [7], 4, is_packed=True),
    "window": grouped(3, [7], 4, local_window_size=2),
    "scale and cap": grouped(3, [7], 4, scale=0.5, softcap=2.0),
    "rotary": grouped(1, [6, 3], 5, *turns(), do_rotary=1),
    "interleaved": grouped(3, [7], 4, *turns(), do_rotary=1, rotary_interleaved=1, is_packed=True),
    "positions": grouped(1, [6, 6], 5, *turns(), fed([[9], [2]]), do_rotary=1),
    "bias": grouped(3, [7], 4, None, None, None, x(1, HEADS, 3, 7, opens=())),
    "sinks": grouped(3, [7], 4, None, None, None, None, real(HEADS)),
    "smooth": grouped(3, [7], 4, smooth_softmax=1),
    "Attention, first": packed(unidirectional=1),
    "Attention, past": packed(PADDED, cache(2), unidirectional=1),
    "Attention, past in both directions": packed(None, cache(2)),
    "MultiHead, past": multi_head(real(24), PADDED, None, cache(), cache(), unidirectional=1),
    "MultiHead, cached cross": row(
        "com.microsoft.MultiHeadAttention", x(2, 3, 8, opens=(0, 1)), cache(), cache(), real(24),
        num_heads=2,
    ),
    "QAttention": row(
        "com.microsoft.QAttention", x(2, 3, 8, opens=(0, 1), dtype="uint8", low=0, high=255),
        real(8, 24, dtype="int8", low=-60, high=60), real(24), 0.01, 0.02, PADDED, BYTE, np.int8(0),
        cache(2), outputs=2, num_heads=2, unidirectional=1,
    ),
    "QEmbedLayerNormalization": row(
        "com.microsoft.QEmbedLayerNormalization", fed([[1, 4, 0]], "int32"),
        fed([[0, 0, 1]], "int32"),
        *[real(*s, dtype="uint8", low=0, high=255) for s in ([5, 8], [4, 8], [2, 8], [8], [8])],
        fed([[1, 1, 0]], "int32"), 0.01, 0.02, 0.03, 0.04, 0.05, *[BYTE] * 5, outputs=2,
    ),
    **{
        f"one score, {transform}": row(
            "ai.onnx.ml.LinearClassifier", x(9, 2, opens=(0,)), outputs=2, coefficients=[1.0, -2.0],
            intercepts=[0.5], classlabels_ints=[4, 7], post_transform=transform,
        )
        for transform in ("NONE", "LOGISTIC")
    },
    "few labels": row(
        "ai.onnx.ml.OneHotEncoder", fed([3, 9, -1]), cats_int64s=[9, 3, 5],
    ),
}  # fmt: skip


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("name", ROWS)
def test_op(name, is_open):
    assert_matches(ROWS[name].model(is_open), ROWS[name].feeds)


@pytest.mark.parametrize("count", [5, 200])
@pytest.mark.parametrize("step", [2, 10**12])
def test_label_encoder(count, step):
    keys = (np.random.default_rng(0).permutation(count) - 3) * step
    asked = np.concatenate([keys, keys + 1, [-(2**63), 2**63 - 1]])
    attrs = {"keys_int64s": keys.tolist(), "values_floats": real(count).tolist()}
    model = row("ai.onnx.ml.LabelEncoder", fed(asked), default_float=7.0, **attrs).model()
    model.opset_import[1].version = 2
    assert_matches(model, [asked])


@pytest.mark.parametrize("scales", [(2,), (2, 256)])
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_dynamically_quantized_lstm(dtype, scales):
    zero = np.full(scales, 128 * (dtype == "uint8"), dtype)
    w, r = (real(2, n, 256, dtype=dtype, low=-60, high=60) + zero.flat[0] for n in (96, 64))
    given = [real(*scales, low=1e-3, high=2e-3), zero, real(*scales, low=1e-3, high=2e-3), zero]
    case = row(
        "com.microsoft.DynamicQuantizeLSTM", x(5, 2, 96, opens=(0, 1), low=-1, high=1), w, r,
        real(2, 512) / 9, None, None, None, None, *given, outputs=3, hidden_size=64,
        direction="bidirectional",
    )  # fmt: skip
    model = case.model(is_open=True)
    assert_matches(model, case.feeds, tolerance=0.02)  # onnxruntime rounds the data to 8 bits.
    for to in ("tflite", "onnx"):
        result = mn.convert(model, to=to)
        assert result.nbytes < model.ByteSize() * 1.25
        assert result.verify().verdict == "match"


FLOWERS, KINDS = datasets.load_iris(return_X_y=True)
FLOWERS = FLOWERS.astype(np.float32)
LABELS = {"numbers": KINDS * 3, "two": KINDS // 2, "names": np.array(["a", "b", "c"])[KINDS]}
CLASSIFIERS = {
    "logistic": linear_model.LogisticRegression,
    "ridge": linear_model.RidgeClassifier,
    "sgd": lambda: linear_model.SGDClassifier("log_loss", random_state=0),
    "network": lambda: neural_network.MLPClassifier([8], solver="lbfgs", random_state=0),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_classifier(kind, labels):
    steps = pipeline.make_pipeline(preprocessing.StandardScaler(), CLASSIFIERS[kind]())
    model = to_onnx(steps.fit(FLOWERS, LABELS[labels]), FLOWERS[:1])
    names, scores = run_onnx(model.SerializeToString(), [FLOWERS])
    is_maps = isinstance(scores, list)
    scores = np.float32([list(each.values()) for each in scores]) if is_maps else scores
    assert len(set(names)) > 1
    for to in ("tflite", "onnx"):
        result = mn.convert(model, to=to)
        got = RUN[to](bytes(result), [FLOWERS])
        assert got[0].astype(str).tolist() == names.astype(str).tolist()
        assert_close(got[1:], [scores])
        assert any("list of maps" in note for note in result.notes) == is_maps
        assert result.verify(FLOWERS).verdict == "match"
