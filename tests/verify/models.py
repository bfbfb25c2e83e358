"""Small networks with named layers, and ways to break one layer."""

import numpy as np

import moco_nb as mn
from moco_nb.ir import Value
from tests.support import sample


def _weights(b, *shape):
    fan_in = np.prod(shape[1:])
    return b.const(sample(shape, low=-1, high=1, seed=len(b.nodes)) * np.float32(2 / fan_in**0.5))


def _named(value, name):
    value.name = name
    return value


def residual(size=6):
    """Channels, height and width are equal, so that a wrong axis leaves every shape valid."""
    b = mn.Builder()
    x = b.input("x", "float32", ["batch", size, size, size])
    for i in range(4):
        y = b.conv(x, _weights(b, size, 3, 3, size), _weights(b, size), padding="same")
        y = _named(b.tanh(_named(y, f"conv{i}")), f"tanh{i}")
        y = _named(b.softmax(y, 3), f"softmax{i}")
        x = _named(b.add(x, y), f"add{i}")
    return b.graph({"y": b.dense(b.reduce_mean(x, [1, 2]), _weights(b, 5, size))})


def attention(size=8):
    b = mn.Builder()
    x = b.input("x", "float32", [2, size, size])
    for i in range(4):
        keys = _named(b.dense(x, _weights(b, size, size)), f"dense{i}")
        scores = _named(b.softmax(b.matmul(x, keys, False, True), 2), f"softmax{i}")
        x = _named(b.tanh(b.add(x, b.matmul(scores, x))), f"tanh{i}")
    return b.graph({"y": x})


def _with(graph, old, new):
    return graph.replace(nodes=[new if node is old else node for node in graph.nodes])


def with_changed_weight(graph, random):
    """The graph, the node and the channel."""
    node = random.choice([n for n in graph.nodes if n.op.name in ("Conv", "Dense")])
    weights = node.inputs[1].array.copy()
    place = tuple(random.randrange(size) for size in weights.shape)
    weights[place] += 0.5
    inputs = (node.inputs[0], Value.constant(weights), *node.inputs[2:])
    return _with(graph, node, node.replace(inputs=inputs)), node.name, place[0]


def with_wrong_axis(graph, random):
    node = random.choice([node for node in graph.nodes if node.op.name == "Softmax"])
    return _with(graph, node, node.replace(attrs={"axis": 1})), node.name, None


def one_op(build, *shapes, dtype="float32"):
    b = mn.Builder()
    inputs = [b.input(f"x{i}", dtype, shape) for i, shape in enumerate(shapes)]
    return b.graph({"y": build(b, *inputs)})


def as_file(graph, to="onnx", **keywords):
    return bytes(mn.convert(graph, to=to, **keywords))
