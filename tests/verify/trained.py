"""Small networks trained on the bundled digits, each with a task on which to judge it."""

from typing import NamedTuple

import numpy as np

import moco_nb as mn
from moco_nb import examples
from tests.support import run_onnx, run_tflite

_TRAINING = 250


class Network(NamedTuple):
    name: str
    source: bytes
    """An ONNX file."""
    calibration: np.ndarray
    held_out: np.ndarray
    targets: np.ndarray
    """The class of each held-out sample, or the numbers that the network should give."""

    def loss(self, result):
        """The error rate or the mean squared error, in the result's real runtime."""
        run = run_tflite if result.options.to == "tflite" else run_onnx
        (outputs,) = run(bytes(result), [self.held_out])
        if self.targets.dtype.kind != "f":
            return np.mean(outputs.argmax(-1) != self.targets)
        return np.mean((outputs - self.targets) ** 2)

    @property
    def blind_loss(self):
        """The loss of the best constant answer."""
        if self.targets.dtype.kind != "f":
            return 1 - np.bincount(self.targets).max() / len(self.targets)
        return self.targets.var(axis=0).mean()

    def is_harmed(self, loss, sound_loss):
        """A fault matters if it costs five points of accuracy, or adds half to the error."""
        limit = sound_loss + 0.05 if self.targets.dtype.kind != "f" else 1.5 * sound_loss
        return not loss < limit


def bundled():
    images, labels = examples.digits_samples()
    calibration, images = (x.transpose(0, 3, 1, 2) for x in (examples.digits_calibration(), images))
    return Network("bundled", examples.digits_onnx().read_bytes(), calibration, images, labels)


def train(name, forward, shapes, targets_of, seed, steps=250):
    """`forward(tf, images, *weights)` is trained with Adam on images of shape [batch, 8, 8]."""
    import tensorflow as tf

    images, labels = examples.digits_samples()
    images = images[..., 0]
    targets, random = targets_of(images, labels), np.random.default_rng(seed)
    weights = [
        tf.Variable(random.normal(0, np.prod(shape[:-1] or 100) ** -0.5, shape).astype("float32"))
        for shape in shapes
    ]
    moments = [[tf.Variable(tf.zeros_like(w)) for _ in range(2)] for w in weights]

    @tf.function(autograph=False)
    def step():
        with tf.GradientTape() as tape:
            outputs, wanted = forward(tf, images[:_TRAINING], *weights), targets[:_TRAINING]
            if targets.dtype.kind == "f":
                loss = tf.reduce_mean((outputs - wanted) ** 2)
            else:
                classes = wanted.astype("int32")
                loss = tf.nn.sparse_softmax_cross_entropy_with_logits(classes, outputs)
                loss = tf.reduce_mean(loss)
        for weight, slope, (mean, power) in zip(weights, tape.gradient(loss, weights), moments):
            mean.assign(0.9 * mean + 0.1 * slope)
            power.assign(0.99 * power + 0.01 * slope**2)
            weight.assign(0.999 * weight - 0.01 * mean / (tf.sqrt(power) + 1e-6))

    for _ in range(steps):
        step()
    signature = [tf.TensorSpec([None, 8, 8], name="images")]
    function = tf.function(lambda x: forward(tf, x, *weights), signature, autograph=False)
    source, calibration = bytes(mn.convert(function, to="onnx")), examples.digits_calibration()
    return Network(name, source, calibration[..., 0], images[_TRAINING:], targets[_TRAINING:])


def autoencoder(seed):
    def forward(tf, x, w1, b1, w2, b2, w3, b3):
        code = tf.tanh(tf.nn.relu(tf.reshape(x, [-1, 64]) @ w1 + b1) @ w2 + b2)
        return code @ w3 + b3

    shapes = (64, 48), (48,), (48, 16), (16,), (16, 64), (64,)
    return train("autoencoder", forward, shapes, lambda x, _: x.reshape(-1, 64), seed)


def regressor(seed):
    """Gives the ink of each quarter of the image, on top of a large offset."""

    def forward(tf, x, w1, b1, w2, b2, w3):
        hidden = tf.nn.relu(tf.reshape(x, [-1, 64]) @ w1 + b1)
        return (hidden - tf.tanh(hidden @ w2 + b2)) @ w3 + 20

    def ink(images, _):
        return 20 + images.reshape(-1, 2, 4, 2, 4).sum((2, 4)).reshape(-1, 4) ** 2 / 8

    return train("regressor", forward, [(64, 32), (32,), (32, 32), (32,), (32, 4)], ink, seed)


def attention(seed):
    """Reads the rows of the image as tokens, and gives logits."""

    def forward(tf, x, embedding, places, queries, keys, values, head, bias):
        tokens = x @ embedding + places
        scores = tf.matmul(tokens @ queries, tokens @ keys, transpose_b=True) / 4
        mixed = tf.nn.softmax(scores) @ (tokens @ values)
        return tf.reduce_mean(tf.nn.relu(tf.concat([tokens, mixed], 2)), 1) @ head + bias

    shapes = (8, 16), (8, 16), (16, 16), (16, 16), (16, 16), (32, 10), (10,)
    return train("attention", forward, shapes, lambda _, labels: labels, seed)
