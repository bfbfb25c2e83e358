"""Damages files of our own making. The only outcomes allowed are a result and a MocoError."""

import random
import shutil
import tempfile
from functools import cache
from pathlib import Path
from unittest.mock import patch

import moco_nb as mn
from moco_nb.errors import InvalidCall
from tests.generated.onnx_graphs import OnnxGrower
from tests.generated.tensorflow_graphs import TensorFlowGrower
from tests.pipeline.models import CONF, CUSTOM, INFO

KINDS = ("graphdef", "onnx", "tflite", "circle", "info", "customop", "checkpoint", "saved_model")
_ORIGINALS = 40
_EDGES = (0, 1, 2, 5, 2**16, 2**31 - 1, 2**31, 2**32 - 2, 2**32 - 1)


def mutated(original, rng):
    data = bytearray(original)
    if rng.random() < 0.05:
        return bytes(data[: rng.randrange(len(data))])
    for _ in range(rng.choice([1, 1, 1, 2, 8])):
        at = rng.randrange(len(data) - 4)
        if rng.random() < 0.2:
            data[at & ~3 : (at & ~3) + 4] = rng.choice(_EDGES).to_bytes(4, "little")
        else:
            data[at] = rng.choice([rng.randrange(256), rng.randrange(8), (data[at] + 4) % 256])
    return bytes(data)


@cache
def _model(kind, number):
    if kind in ("tflite", "circle"):
        return bytes(mn.convert(_model("onnx", number), kind))
    return (OnnxGrower if kind == "onnx" else TensorFlowGrower)(number).grow().model()


@cache
def _saved_model():
    import tensorflow as tf

    module, folder = tf.Module(), tempfile.TemporaryDirectory()
    module.matrix, module.steps = tf.Variable([[1.0, -2.0], [0.5, 3.0]]), tf.Variable(2)

    @tf.function(input_signature=[tf.TensorSpec([None, 2], name="x")])
    def serve(x):
        loop = tf.while_loop(
            lambda i, x: i < module.steps, lambda i, x: (i + 1, x @ module.matrix), (0, x)
        )
        return {"y": loop[1]}

    tf.saved_model.save(module, folder.name, serve)
    return folder


def _convert_damaged(kind, rng):
    to = rng.choice(["tflite", "onnx", "circle"])
    if kind in KINDS[:4]:
        return bytes(mn.convert(mutated(_model(kind, rng.randrange(_ORIGINALS)), rng), to))
    with tempfile.TemporaryDirectory() as folder:
        if kind in ("info", "customop"):
            files = {name: Path(folder, name) for name in ("info", "customop")}
            for (name, path), text in zip(files.items(), (INFO, CONF)):
                path.write_bytes(mutated(text.encode(), rng) if name == kind else text.encode())
            return bytes(mn.convert(CUSTOM.encode(), **files))
        shutil.copytree(_saved_model().name, folder, dirs_exist_ok=True)
        path = rng.choice(
            sorted(Path(folder).glob("variables/*" if kind == "checkpoint" else "saved*"))
        )
        path.write_bytes(mutated(path.read_bytes(), rng))
        return bytes(mn.convert(folder, to))


@patch("moco_nb.ir.lowering.MALFORMED", ())
def check_mutation(kind, seed):
    """A lowering must find a fault by a check, so here no IndexError passes for InvalidModel."""
    try:
        _convert_damaged(kind, random.Random(seed))
    except InvalidCall:  # This one is a bug in a lowering or a rule.
        raise
    except mn.MocoError:
        return ["refused"]
    return ["converted"]
