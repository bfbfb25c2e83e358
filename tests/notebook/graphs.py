"""Hand-built graphs of the kinds that are hard to draw."""

import numpy as np

import moco_nb as mn
from moco_nb.ir import Dialect
from tests.support import sample

MARKUP = "<img src=x onerror=alert(1)>"


def residual(blocks, name=lambda block, layer: f"net/block_{block}/{layer}"):
    b = mn.Builder()
    x = b.input("x", "float32", [1, 6, 5, 4])
    for block in range(blocks):
        b.name = b.origin = name(block, "conv")
        y = b.conv(x, b.const(sample([4, 3, 3, 4], seed=block)), padding="same")
        b.name = b.origin = name(block, "relu")
        y = b.relu(y)
        b.name = b.origin = name(block, "add")
        x = b.add(x, y)
    return b.graph({"y": x}, "residual")


def loop():
    b = mn.Builder()
    x, count = b.input("x", "float32", [1, 2]), b.input("count", "int32", [])
    b.name = b.origin = "loop"
    _, y = b.while_loop(
        lambda b, i, y: b.less(i, count),
        lambda b, i, y: [b.add(i, 1), b.tanh(b.dense(y, b.const(sample([2, 2]))))],
        [b.const(0), x],
    )
    return b.graph({"y": y}, "looping")


def opaque(op="Mystery"):
    b = mn.Builder()
    (y,) = b.emit(Dialect("tf")[op], [b.input("x", "float32", [2, 3])], {op: op})
    return b.graph({"y": b.relu(y)}, "opaque")


def named(text, blocks=1):
    """With this text wherever a model can put one."""
    b = mn.Builder()
    x = b.input(f"{text} in", "float32", [text, 3])
    for block in range(blocks):
        b.name = b.origin = f"{text}{block}/{text}" if block else text
        weights = b.const(np.arange(9, dtype="float32").reshape(3, 3))
        weights.name = f"{text} weights {block}"
        x = b.tanh(b.dense(x, weights))
    return b.graph({f"{text} out": x}, text)


def tangle(seed, size):
    """Long edges, fans, unused values, several inputs and outputs, and interleaved scopes."""
    rng, b = np.random.default_rng(seed), mn.Builder()
    values = [b.input(f"x{i}", "float32", [2]) for i in range(rng.integers(1, 16))]
    for index in range(size):
        b.name = (
            f"scope{rng.integers(4) if seed % 2 else index // 9}/{'n' * rng.integers(20)}{index}"
        )
        reach = np.minimum(rng.geometric(rng.choice([0.9, 0.2]), 2), len(values))
        values.append(b.add(values[-reach[0]], values[-reach[1]]))
    return b.graph(values[::-17])


def two_signatures():
    """Both start with the same layer, whose weights each holds in a copy of its own."""
    signatures = {}
    for key in ("encode", "classify"):
        b = mn.Builder()
        x = b.dense(b.input("x", "float32", ["batch", 32]), b.const(sample([32, 32])))
        if key == "classify":
            x = b.dense(x, b.const(sample([5, 32], seed=1)))
        b.name = b.origin = "tanh" if key == "encode" else "softmax"
        y = b.tanh(x) if key == "encode" else b.softmax(x)
        signatures[key] = b.graph({"y": y}, "towers")
    return mn.Model(signatures)


def unfused():
    """The scale cannot be folded into the layer, whose own result is an output too."""
    b = mn.Builder()
    b.name = b.origin = "layer"
    y = b.dense(b.input("x", "float32", [1, 4]), b.const(sample([3, 4])))
    b.name = b.origin = "scale"
    return b.graph({"y": y, "z": b.mul(y, b.const(sample([3], seed=1)))}, "unfused")
