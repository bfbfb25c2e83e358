"""Plants one fault in the final graph of a result, so that it reaches the file."""

import copy
import functools

import numpy as np

import moco_nb as mn
from moco_nb.ir import TensorType, Value

_ATTEMPTS = 300


def _is_weight(value):
    if not (value and value.const and value.array.size > 3):
        return False
    return (
        value.type.quantization or value.dtype.startswith("float") or value.dtype.endswith("int8")
    )


def _with_operand(node, old, new):
    return node.replace(inputs=tuple(new if value is old else value for value in node.inputs))


def _changed_weight(change):
    @functools.wraps(change)
    def plant(node, random):
        if weights := list(filter(_is_weight, node.inputs)):
            old = random.choice(weights)
            new = Value.constant(np.ascontiguousarray(change(old.array.copy(), random)), old.name)
            new.type = old.type
            return _with_operand(node, old, new)
        return None

    return plant


def _some_axis(array, random):
    return random.choice([axis for axis, size in enumerate(array.shape) if size > 1])


@_changed_weight
def dead_channel(array, random):
    channels = np.moveaxis(array, _some_axis(array, random), 0)
    channels[random.randrange(len(channels))] = 128 if array.dtype == np.uint8 else 0
    return array


@_changed_weight
def swapped_channels(array, random):
    channels = np.moveaxis(array, _some_axis(array, random), 0)
    pair = random.sample(range(len(channels)), 2)
    channels[pair] = channels[pair[::-1]]
    return array


@_changed_weight
def wrong_weight(array, random):
    """A few elements become the largest or the smallest."""
    for _ in range(3):
        array.flat[random.randrange(array.size)] = random.choice([array.min(), array.max()])
    return array


@_changed_weight
def wrong_weight_axis(array, random):
    """The elements are stored with two axes swapped, or with one reversed."""
    first, second = _some_axis(array, random), _some_axis(array, random)
    if first == second:
        return np.flip(array, first)
    return array.swapaxes(first, second).reshape(array.shape)


def wrong_scale(node, random):
    """Of a quantised constant, or of a float one, which in ONNX may itself be a scale."""
    constants = [value for value in node.inputs if value and value.const]
    constants = [v for v in constants if v.type.quantization or v.dtype.startswith("float")]
    if not constants:
        return None
    old, factor = random.choice(constants), random.choice([0.25, 0.5, 0.75, 1.5, 2, 4])
    if grid := old.type.quantization:
        new = Value.constant(old.array, old.name)
        grid = grid.replace(scales=tuple(factor * scale for scale in grid.scales))
        new.type = TensorType.of(old.dtype, old.shape, grid)
    else:
        new = Value.constant(np.asarray(old.array * factor, old.array.dtype), old.name)
    return _with_operand(node, old, new)


def wrong_activation_scale(node, random):
    """A TFLite tensor gets a range that is far too narrow or too wide."""
    if not (grid := node.output.type.quantization):
        return None
    grid = grid.replace(scales=(grid.scale * random.choice([0.25, 0.5, 16, 64]),))
    output = Value(TensorType.of(node.output.dtype, node.output.shape, grid), node.output.name)
    return node.replace(outputs=(output, *node.outputs[1:]))


def swapped_operands(node, _):
    first, second, *rest = *node.inputs, None, None
    if not (first and second and first.type.shape == second.type.shape):
        return None
    return node.replace(inputs=(second, first, *rest[:-2]))


def wrong_axis(node, random):
    """Of an op, of a transpose, or of a reduction."""
    if node.op.name == "Softmax" or (node.attrs.get("axis") and node.op.name != "DequantizeLinear"):
        return node.replace(attrs={**node.attrs, "axis": random.randrange(node.output.rank)})
    if "perm" in node.attrs:
        perm = random.sample(list(node.attrs["perm"]), len(node.attrs["perm"]))
        return node.replace(attrs={**node.attrs, "perm": tuple(perm)})
    if flags := [key for key in ("adj_x", "adj_y", "transB") if key in node.attrs]:
        flag = random.choice(flags)
        flipped = type(node.attrs[flag])(not node.attrs[flag])
        return node.replace(attrs={**node.attrs, flag: flipped})
    if node.op.name == "TRANSPOSE":
        order = node.inputs[1].array
        shuffled = np.array(random.sample(list(order), len(order)), order.dtype)
        return _with_operand(node, node.inputs[1], Value.constant(shuffled))
    return None


KINDS = (
    dead_channel,
    swapped_channels,
    wrong_weight,
    wrong_weight_axis,
    wrong_scale,
    wrong_activation_scale,
    swapped_operands,
    wrong_axis,
)


def planted(result, kind, random):
    """The result with a fault of this kind at a random node, and the node, if any can have one."""
    graph = result.graph
    for node in random.sample(graph.nodes, len(graph.nodes)):
        if changed := kind(node, random):
            history, renamed = copy.copy(result.history), dict(zip(node.outputs, changed.outputs))
            nodes = [changed if other is node else other for other in graph.nodes]
            nodes = [n.replace(inputs=tuple(renamed.get(v, v) for v in n.inputs)) for n in nodes]
            history.graph = graph.replace(nodes=nodes)
            return mn.Result({result.signature: history}, result.options), node
    return None, None


def faults_that_matter(network, result, random):
    """Yields a description and a result for faults that harm the network on its held-out task.

    A fault that keeps the file from running is no test of verify(), and is left out.
    """
    sound_loss, seen = network.loss(result), set()
    for kind in random.choices(KINDS, k=_ATTEMPTS):
        faulty, node = planted(result, kind, random)
        if faulty is None or bytes(faulty) in seen:
            continue
        try:
            loss = network.loss(faulty)
        except Exception:  # Each runtime has exceptions of its own.
            continue
        if network.is_harmed(loss, sound_loss):
            seen.add(bytes(faulty))
            yield f"{kind.__name__} at {node.name!r}: loss {sound_loss:.3g} to {loss:.3g}", faulty
