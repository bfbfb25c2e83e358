"""The signatures of a SavedModel or a live module, several at a time."""

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import moco_nb as mn
from tests.support import assert_close, sample

TOKENS, HIDDEN = np.int32([[3, 0, 499]]), sample((2, 64))


class Tied(tf.Module):
    """The table that embeds tokens also scores them."""

    def __init__(self):
        self.table = tf.Variable(sample((500, 64), seed=1))

    @tf.function(input_signature=[tf.TensorSpec([None, 3], tf.int32, "tokens")])
    def embed(self, tokens):
        return {"y": tf.gather(self.table, tokens)}

    @tf.function(input_signature=[tf.TensorSpec([None, 64], name="hidden")])
    def score(self, hidden):
        return {"y": tf.matmul(hidden, self.table, transpose_b=True)}


@pytest.fixture(scope="module")
def module():
    return Tied()


@pytest.fixture(scope="module", params=["live", "saved", "loaded"])
def source(request, module, tmp_path_factory):
    if request.param == "live":
        return module
    folder = str(tmp_path_factory.mktemp("tied"))
    tf.saved_model.save(module, folder, {"embed": module.embed, "score": module.score})
    return folder if request.param == "saved" else tf.saved_model.load(folder)


@pytest.mark.parametrize("signature", ["*", ["score", "embed"]])
def test_signatures_share_one_file_and_one_table(module, source, signature):
    result = mn.convert(source, signature=signature, inputs={"hidden": [2, 64]})
    runtime = Interpreter(model_content=bytes(result))
    got = [
        runtime.get_signature_runner("embed")(tokens=TOKENS)["y"],
        runtime.get_signature_runner("score")(hidden=HIDDEN)["y"],
    ]
    assert_close(got, [module.embed(TOKENS)["y"], module.score(HIDDEN)["y"]])
    assert result.nbytes < 1.1 * module.table.numpy().nbytes and not result.notes
    assert result.signatures["score"].graph.inputs[0].shape == (2, 64)


def test_the_signature_that_is_not_chosen_is_named(source):
    (note,) = mn.convert(source, signature="score").notes
    assert "left out: 'embed'" in note


def test_with_no_default_the_message_offers_all(source):
    with pytest.raises(mn.UsageError, match=r"'embed', 'score'.*'\*'"):
        mn.load(source)
