"""A function marked as implementing an op is inlined only if its body computes that op."""

import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from flatbuffers import flexbuffers

import moco_nb as mn
from tests.support import RUN, assert_close, op_names, run_tflite, sample
from tests.tflite_import.files import unpacked

DETECTION = "TFLite_Detection_PostProcess"
OPTIONS = {
    "max_detections": 4,
    "max_classes_per_detection": 1,
    "num_classes": 3,
    "use_regular_nms": False,
    "nms_score_threshold": 0.25,
    "nms_iou_threshold": 0.5,
    **{f"{axis}_scale": scale for axis, scale in zip("yxhw", (10.0, 8.0, 5.0, 4.0))},
}
ANCHORS = sample([20, 4], low=0.1, high=0.6)
HEADS = [tf.TensorSpec([1, 20, 4], name="boxes"), tf.TensorSpec([1, 20, 4], name="scores")]
FEED = [sample([1, 20, 4], seed=1), sample([1, 20, 4], seed=2)]


def attr(value):
    return tf.compat.v1.AttrValue(**{{bool: "b", int: "i", float: "f"}[type(value)]: value})


def marked(name, body, **attrs):
    marker = tf.compat.v1.NameAttrList(name=name, attr={k: attr(v) for k, v in attrs.items()})
    return tf.function(body, experimental_implements=str(marker), autograph=False)


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    stub = marked(DETECTION, lambda *_: [tf.constant(0.0) for _ in range(4)], **OPTIONS)
    module, folder = tf.Module(), tmp_path_factory.mktemp("detector")
    module.detect = tf.function(
        lambda boxes, scores: stub(boxes, tf.sigmoid(scores), tf.constant(ANCHORS)),
        input_signature=HEADS,
    )
    tf.saved_model.save(module, folder, module.detect)
    peer = Interpreter(
        model_content=tf.lite.TFLiteConverter.from_saved_model(str(folder)).convert()
    )
    found = peer.get_signature_runner()(boxes=FEED[0], scores=FEED[1])
    assert found["output_3"] == 4
    return {"module": module, "saved": folder, "found": [found[key] for key in sorted(found)]}


def tf1_detector():
    with tf.Graph().as_default() as graph:
        _, scores = (tf.compat.v1.placeholder(s.dtype, s.shape, s.name) for s in HEADS)
        tf.sigmoid(scores, "likely"), tf.constant(ANCHORS, name="anchors")
    graph_def, attrs = graph.as_graph_def(), {key: attr(value) for key, value in OPTIONS.items()}
    graph_def.node.add(name="found", op=DETECTION, input=["boxes", "likely", "anchors"], attr=attrs)
    return graph_def


@pytest.mark.parametrize("kind", ["module", "saved", "tf1"])
def test_a_detector_gets_the_real_post_processing(detector, kind):
    source = tf1_detector() if kind == "tf1" else detector[kind]
    result = mn.convert(source)
    assert [value.shape for value in result.graph.outputs] == [x.shape for x in detector["found"]]
    assert_close(run_tflite(bytes(result), FEED), detector["found"])
    for to in ("onnx", "circle"):
        assert_close(RUN[to](bytes(mn.convert(source, to=to)), FEED), detector["found"])
    report = result.verify()
    assert (report.verdict, report.is_import_checked) == ("match", False)
    assert op_names(mn.convert(source, to="circle", custom_ops=DETECTION).graph)[1] == "CUSTOM"


STUBS = {
    "constant": lambda x, y: tf.ones([2, 3]),
    "zeros of a shape": lambda x, y: tf.zeros(tf.shape(x)) + tf.zeros_like(y),
    "passed on": lambda x, y: tf.cast(tf.reshape(x, tf.shape(y)), tf.float32),
    "an argument ignored": lambda x, y: tf.tanh(x),
}
PAIR = [tf.TensorSpec([2, 3], name=name) for name in "xy"]


def calling(function):
    return tf.function(lambda x, y: function(x, y) + 1, input_signature=PAIR, autograph=False)


@pytest.mark.parametrize("body", STUBS.values(), ids=STUBS)
def test_a_fusable_stub_is_a_custom_operator(body):
    function = marked("Blend", body, tfl_fusable_op=True, weight=0.5)
    result = mn.convert(calling(function))
    model = unpacked(bytes(result))
    assert op_names(result.graph) == ["CUSTOM", "ADD"] and result.graph.outputs[0].shape == (2, 3)
    assert model.operatorCodes[0].customCode == b"Blend"
    assert flexbuffers.Loads(bytes(model.subgraphs[0].operators[0].customOptions)) == {
        "weight": 0.5
    }
    for source in calling(function), function.get_concrete_function(*PAIR):
        with pytest.raises(mn.Unsupported, match="a stub for the op 'Blend'"):
            mn.convert(source, to="onnx")


@pytest.mark.parametrize("name", ["addons:Hardshrink", "tftext:Ngrams", "embedding_matmul"])
def test_any_other_stub_is_refused(name):
    function = tf.function(STUBS["zeros of a shape"], experimental_implements=name)
    with pytest.raises(mn.Unsupported, match=f"a stub for the op '{name}'"):
        mn.convert(calling(function))


def test_a_lowering_gives_a_stub_its_meaning(monkeypatch):
    from moco_nb.dialects.tf import tf as dialect

    monkeypatch.setattr(dialect["Blend"], "lowering", None)
    mn.lowering("tf", "Blend")(lambda b, x, y, *, weight: b.add(b.mul(x, weight), y))
    source = calling(marked("Blend", STUBS["constant"], tfl_fusable_op=True, weight=0.5))
    x, y = sample([2, 3]), sample([2, 3], seed=1)
    assert_close(run_tflite(bytes(mn.convert(source)), [x, y]), [x / 2 + y + 1])


@pytest.mark.parametrize("to", ["tflite", "onnx"])
@pytest.mark.parametrize(
    "function",
    [
        marked("Blend", lambda x, y: x * tf.tanh(y), tfl_fusable_op=True),
        marked("addons:DenseImageWarp", lambda x, y: x - tf.cast(y, tf.float32)),
        marked("first", lambda x, y: tf.identity(x)),
    ],
)
def test_a_body_that_computes_is_converted(function, to):
    source, feed = calling(function), [sample([2, 3]), sample([2, 3], seed=1)]
    assert_close(RUN[to](bytes(mn.convert(source, to=to)), feed), [source(*feed)])


def test_a_stub_from_addons_is_the_op_that_it_stands_for():
    name = 'name: "addons:MaxUnpooling2D" attr { key: "padding" value { s: "SAME" } }'
    for key in ("pool_size", "strides"):
        name += f' attr {{ key: "{key}" value {{ list {{ i: [2, 2] }} }} }}'
    unpool = tf.function(lambda x, at: tf.zeros([2, 4, 6, 3]), experimental_implements=name)

    def keep_maxima(x):
        return unpool(*tf.nn.max_pool_with_argmax(x, 2, 2, "SAME"))

    x = sample([2, 4, 6, 3])
    maxima = tf.nn.max_pool2d(x, 2, 2, "SAME").numpy().repeat(2, 1).repeat(2, 2)
    source = tf.function(keep_maxima, input_signature=[tf.TensorSpec(x.shape)])
    for to in ("tflite", "onnx"):
        assert_close(RUN[to](bytes(mn.convert(source, to=to)), [x]), [x * (x == maxima)])


@pytest.mark.filterwarnings("ignore:Quantising leaves")  # Rounding reorders these random scores.
def test_an_integer_detector_decodes_its_boxes_in_float():
    samples = [{"boxes": sample([1, 20, 4], seed=i), "scores": sample([1, 20, 4])} for i in (1, 2)]
    result = mn.convert(tf1_detector(), "onnx", quantize="int8", calibration=samples)
    want = run_tflite(bytes(mn.convert(tf1_detector())), FEED)
    boxes, classes, *_ = RUN["onnx"](bytes(result), FEED)
    assert_close([boxes, classes], want[:2])
