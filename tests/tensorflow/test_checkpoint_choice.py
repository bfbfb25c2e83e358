"""Which checkpoint a .meta file reads, as the files of a training folder come and go."""

import shutil

import pytest
import tensorflow as tf

import moco_nb as mn
from tests.tensorflow.checks import v1


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    """The variable is 10 at step 10, and 900 at step 900."""
    folder = tmp_path_factory.mktemp("training")
    with tf.Graph().as_default(), v1.Session() as session:
        w = v1.Variable(0.0, name="w")
        tf.multiply(v1.placeholder("float32", [], "x"), w, name="y")
        saver = v1.train.Saver()
        for step in (10, 900):
            session.run(w.assign(step))
            saver.save(session, str(folder / "model"), global_step=step)
    return folder


def load(training, folder, meta, files):
    """`files` maps the start of each name to keep to what it becomes."""
    shutil.copy(training / "model-900.meta", folder / meta)
    for old, new in files.items():
        for path in training.glob(f"{old}*"):
            shutil.copy(path, folder / path.name.replace(old, new, 1))
    return mn.load(folder / meta, outputs=["y"])


def same(*names):
    return dict(zip(names, names))


def weights(step, name=None):
    return {
        f"model-{step}.{kind}": f"{name or f'model-{step}'}.{kind}" for kind in ("index", "data")
    }


@pytest.mark.parametrize(
    ("meta", "files", "is_own"),
    [
        ("model-900.meta", same("model", "checkpoint"), True),
        ("model.meta", weights(900) | same("checkpoint"), False),
        ("graph.meta", weights(900, "weights") | same("checkpoint"), False),
        ("graph-900.meta", weights(900), False),
        ("run-20180402.meta", weights(900, "run-20180402.ckpt-900"), False),
    ],
)
def test_the_checkpoint_that_can_only_be_this_graphs_is_read(
    training, tmp_path, meta, files, is_own
):
    graph = load(training, tmp_path, meta, files)
    assert graph.value("w").item == 900
    assert is_own or "the only checkpoint" in mn.convert(graph).notes[0]


@pytest.mark.parametrize(
    ("meta", "files"),
    [
        ("model-900.meta", weights(10)),
        ("model-900.meta", weights(10, "model")),
        ("model-900.meta", weights(10) | same("model-900.data")),
        ("model-900.meta", weights(10) | same("model-900.index")),
        ("best.meta", same("model-10.")),
        ("model.meta", weights(10) | weights(900)),
        ("model.meta", weights(10) | same("model-900.data")),
        ("model.meta", weights(10) | same("checkpoint")),
    ],
)
def test_another_steps_checkpoint_is_never_read(training, tmp_path, meta, files):
    with pytest.raises(mn.InvalidModel, match=f"{meta.removesuffix('meta')}(index|data)"):
        load(training, tmp_path, meta, files)
