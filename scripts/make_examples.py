"""Trains the bundled digit classifier and writes the files of `moco_nb.examples`.

    python scripts/make_examples.py

The data is the copy that scikit-learn ships of "Optical Recognition of Handwritten Digits", by
E. Alpaydin and C. Kaynak (UCI Machine Learning Repository, 1998, CC BY 4.0).
"""

from pathlib import Path

import numpy as np
import onnx
import tensorflow as tf
from onnx import helper, numpy_helper
from sklearn.datasets import load_digits

FOLDER = Path(__file__).parent.parent / "moco_nb" / "examples"
HELD_OUT, CALIBRATION = 500, 100
STEPS, BATCH = 1500, 64
EPSILON = 1e-3
INK_LEVELS = 16
FILTERS = {
    "conv1": (3, 3, 1, 24),
    "block/depthwise": (3, 3, 24, 1),
    "block/pointwise": (1, 1, 24, 24),
    "conv2": (3, 3, 24, 48),
}
FEATURES, CLASSES = 2 * 2 * 48, 10
STATISTICS = ("gamma", "beta", "mean", "variance")

Weights = dict[str, np.ndarray]


def initial_weights(rng: np.random.Generator) -> Weights:
    weights = {
        "dense/weights": rng.normal(0, FEATURES**-0.5, (FEATURES, CLASSES)),
        "dense/bias": np.zeros(CLASSES),
    }
    for scope, shape in FILTERS.items():
        channels = shape[2 if "depthwise" in scope else 3]
        weights[f"{scope}/weights"] = rng.normal(0, (2 * channels / np.prod(shape)) ** 0.5, shape)
        for name, start in zip(STATISTICS, (1, 0, 0, 1)):
            weights[f"{scope}/{name}"] = np.full(channels, start)
    return {name: array.astype(np.float32) for name, array in weights.items()}


def network(images: tf.Tensor, weights: dict, training: bool = False) -> tf.Tensor:
    """The logits. Training takes variables, and updates their batch statistics."""

    def read(scope: str, name: str) -> tf.Tensor:
        return tf.convert_to_tensor(weights[f"{scope}/{name}"], name=name)

    def layer(x: tf.Tensor, scope: str, activation=tf.nn.relu) -> tf.Tensor:
        with tf.name_scope(scope):
            raw = tf.raw_ops
            conv = raw.DepthwiseConv2dNative if "depthwise" in scope else raw.Conv2D
            x = conv(input=x, filter=read(scope, "weights"), strides=[1] * 4, padding="SAME")
            x, mean, variance = tf.compat.v1.nn.fused_batch_norm(
                x,
                *(read(scope, name) for name in STATISTICS),
                epsilon=EPSILON,
                is_training=training,
                exponential_avg_factor=0.05 if training else 1.0,
                name="FusedBatchNorm",
            )
            if training:
                weights[f"{scope}/mean"].assign(mean)
                weights[f"{scope}/variance"].assign(variance)
            return activation(x) if activation else x

    x = layer(images, "conv1")
    branch = layer(layer(x, "block/depthwise", tf.nn.relu6), "block/pointwise", None)
    with tf.name_scope("block"):
        x = tf.nn.relu(tf.add(x, branch))
    x = layer(tf.nn.max_pool2d(x, 2, 2, "VALID", name="pool1/MaxPool"), "conv2")
    x = tf.nn.avg_pool2d(x, 2, 2, "VALID", name="pool2/AvgPool")
    x = tf.reshape(x, [-1, FEATURES], name="flatten/Reshape")
    with tf.name_scope("dense"):
        return tf.nn.bias_add(tf.matmul(x, read("dense", "weights")), read("dense", "bias"))


def train(images: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> Weights:
    variables = {name: tf.Variable(array) for name, array in initial_weights(rng).items()}
    learnt = [v for name, v in variables.items() if not name.endswith(("mean", "variance"))]
    optimizer = tf.keras.optimizers.Adam(tf.keras.optimizers.schedules.CosineDecay(5e-3, STEPS))

    @tf.function
    def step(x: tf.Tensor, y: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            wanted = tf.one_hot(y, CLASSES, 0.955, 0.005)
            losses = tf.nn.softmax_cross_entropy_with_logits(wanted, network(x, variables, True))
            loss = tf.reduce_mean(losses)
        optimizer.apply_gradients(zip(tape.gradient(loss, learnt), learnt))

    for _ in range(STEPS):
        chosen = rng.integers(len(images), size=BATCH)
        noise = rng.normal(0, 0.1, images[chosen].shape).astype(np.float32)
        step(images[chosen] + noise, labels[chosen])
    return {name: variable.numpy() for name, variable in variables.items()}


def graph_def(weights: Weights) -> bytes:
    with tf.Graph().as_default() as graph:
        images = tf.compat.v1.placeholder(tf.float32, [None, 8, 8, 1], "images")
        tf.nn.softmax(network(images, weights), name="probabilities")
    return graph.as_graph_def().SerializeToString(deterministic=True)


def onnx_model(weights: Weights) -> bytes:
    nodes, arrays = [], {"zero": np.float32(0), "six": np.float32(6)} | weights

    def node(op: str, scope: str, *inputs: str, **attrs: object) -> str:
        name = f"{scope}/{op}"
        nodes.append(helper.make_node(op, inputs, [name], name, **attrs))
        return name

    def layer(x: str, scope: str) -> str:
        size, _, channels, _ = FILTERS[scope]
        groups, order = (channels, (2, 3, 0, 1)) if "depthwise" in scope else (1, (3, 2, 0, 1))
        kernel = f"{scope}/weights"
        arrays[kernel] = weights[kernel].transpose(order)
        x = node("Conv", scope, x, kernel, group=groups, pads=[size // 2] * 4)
        statistics = [f"{scope}/{name}" for name in STATISTICS]
        return node("BatchNormalization", scope, x, *statistics, epsilon=EPSILON)

    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    x = node("Relu", "conv1", layer("images", "conv1"))
    branch = node("Clip", "block/depthwise", layer(x, "block/depthwise"), "zero", "six")
    x = node("Relu", "block", node("Add", "block", x, layer(branch, "block/pointwise")))
    x = node("Relu", "conv2", layer(node("MaxPool", "pool1", x, **window), "conv2"))
    x = node("Flatten", "flatten", node("AveragePool", "pool2", x, **window))
    by_position = weights["dense/weights"].reshape(4, -1, CLASSES)
    arrays["dense/weights"] = by_position.transpose(1, 0, 2).reshape(FEATURES, CLASSES)
    x = node("Gemm", "dense", x, "dense/weights", "dense/bias")
    nodes.append(helper.make_node("Softmax", [x], ["probabilities"], "probabilities"))
    graph = helper.make_graph(
        nodes,
        "digits",
        [helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, ["batch", 1, 8, 8])],
        [helper.make_tensor_value_info("probabilities", onnx.TensorProto.FLOAT, ["batch", 10])],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in arrays.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    onnx.checker.check_model(model, full_check=True)
    return model.SerializeToString(deterministic=True)


def main() -> None:
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.experimental.enable_op_determinism()
    rng, digits = np.random.default_rng(0), load_digits()
    images = (digits.images[..., None] / INK_LEVELS).astype(np.float32)
    held_out, calibration, training = np.split(
        rng.permutation(len(images)), [HELD_OUT, HELD_OUT + CALIBRATION]
    )
    weights = train(images[training], digits.target[training], rng)
    (FOLDER / "digits.pb").write_bytes(graph_def(weights))
    (FOLDER / "digits.onnx").write_bytes(onnx_model(weights))
    labels = digits.target[held_out]
    np.savez_compressed(
        FOLDER / "digits.npz",
        images=images[held_out],
        labels=labels,
        calibration=images[calibration],
    )
    guesses = np.argmax(network(images[held_out], weights), axis=1)
    print(f"Held-out accuracy: {np.mean(guesses == labels):.1%}")


if __name__ == "__main__":
    main()
