"""Fits the final operators to TFLite Micro's limits on operands and weights."""

from __future__ import annotations

from moco_nb.canonical import ops
from moco_nb.canonical.lowerings.detection import DETECTION
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.formats.packing import sparse_form
from moco_nb.ir import Graph, Quantization, TensorType, Value
from moco_nb.options import Options
from moco_nb.rewrite import GraphPass, Log, Pass, Replacement
from moco_nb.targets.devices.micro import signed_bytes
from moco_nb.targets.devices.micro.kernels import MOST_JOINED
from moco_nb.targets.legalizer import Rules, TargetMatch, TargetPass
from moco_nb.targets.low_bit import labelled
from moco_nb.targets.memory.kernels import detection_options
from moco_nb.targets.profile import Profile
from moco_nb.targets.tflite.quantization import real_constant
from moco_nb.targets.tflite.quantized.fusion import dequantized

_rules, _blocks, _trimming = Rules(), Rules(), Rules()
widen_blocks = _blocks.as_pass("widen_blocks", "Stores blockwise weights as float32.")
trim_dense_layers = _trimming.as_pass("trim_dense_layers", "Drops reshapes and biases of zeros.")


def fit_to_micro(profile: Profile, options: Options) -> Pass:
    """The pass for `Rewrites.final`."""
    name, description = "fit_to_micro", "Keeps operators within TFLite Micro's limits."
    fitting = TargetPass(name, description, [_rules, signed_bytes.final_rules], profile, options)

    def run(graph: Graph, log: Log) -> Graph:
        return fitting.run(signed_bytes.with_plain_bytes_labelled(graph), log)

    return GraphPass(name, description, run)


@_blocks.rule(ops.Dequantize)
def blockwise_weights(
    m: TargetMatch, x: Value, *, quantization: Quantization | None
) -> Replacement:
    """No kernel reads them, and scaling the blocks on every call would put them in the arena."""
    if not x.const or not quantization or not quantization.block_size:
        return None
    m.note(f"Blockwise weights are widened, since {m.profile.runtime} has no kernels for them.")
    return real_constant(labelled(x, quantization))


@_rules.rule(tfl["CONCATENATION"])
def join_in_groups(m: TargetMatch, *, axis: int) -> Replacement:
    """Joins too many parts in groups, and then the groups."""
    if len(m.inputs) <= MOST_JOINED or not m.output.is_static:
        return None

    def joined(parts: tuple[Value, ...]) -> Value:
        shape = list(m.output.shape)
        shape[axis] = sum(part.static_dim(axis) for part in parts)
        type_ = TensorType.of(m.output.dtype, tuple(shape), m.output.type.quantization)
        return m.emit_all("CONCATENATION", [type_], *parts, axis=axis)[0] if parts[1:] else parts[0]

    groups = [m.inputs[i : i + MOST_JOINED] for i in range(0, len(m.inputs), MOST_JOINED)]
    return m.write("CONCATENATION", *map(joined, groups), **m.attrs)


@_rules.rule(tfl["DEQUANTIZE"])
def weights_in_flash(m: TargetMatch, x: Value) -> Replacement:
    """Stores the weights of a float kernel as float32, so that they take no room in the arena.

    Where `quantize=` asked for just such weights, they stay, and the conversion is refused.
    """
    scheme = m.options.scheme
    if not x.const or (scheme.weights and not scheme.activations):
        return None
    m.note(
        f"Some {x.dtype} weights are stored as float32, since a float kernel reads them and "
        f"{m.profile.runtime} has no kernels that mix the two."
    )
    return real_constant(x)


@_rules.rule(tfl["FULLY_CONNECTED"])
def dense_weights(m: TargetMatch, x: Value, weights: Value) -> Replacement:
    """The kernel would read a source's sparse weights as if they had their zeros."""
    if not sparse_form(weights.const):
        return None
    whole = Value.constant(weights.array, weights.name, weights.type.quantization)
    return m.write("FULLY_CONNECTED", x, whole, *m.inputs[2:], **m.attrs)


@_trimming.rule(tfl["FULLY_CONNECTED"])
def flatten_in_place(m: TargetMatch) -> Replacement:
    """The kernel reads any shape as rows, and each operator costs some 150 bytes of arena."""
    if not (reshape := m.sole_producer(0, tfl["RESHAPE"])) or m.attrs.get("keep_num_dims"):
        return None
    return m.become(m.node.op, reshape.inputs[0], *m.inputs[1:], **m.attrs)


@_trimming.rule(tfl["FULLY_CONNECTED"])
def without_zero_bias(m: TargetMatch, x: Value, weights: Value) -> Replacement:
    """Even a constant tensor costs arena, and this kernel's bias is optional."""
    bias = (*m.inputs, None)[2]
    is_idle = bias and bias.const and not bias.array.any()
    return m.become(m.node.op, x, weights, None, **m.attrs) if is_idle else None


@_rules.rule(tfl["CUSTOM"])
def sized_detections(m: TargetMatch, *, custom_code: str) -> Replacement:
    """Unlike LiteRT's, this kernel of SSD's last step takes only floats and sizes no output."""
    if custom_code != DETECTION:
        return None
    is_quantized = any(x.type.quantization for x in m.inputs)
    if not is_quantized and all(y.type.shape and y.is_static for y in m.node.outputs):
        return None
    options = detection_options(m.node)
    count = options["max_detections"] * options["max_classes_per_detection"]
    shapes = (1, count, 4), (1, count), (1, count), (1,)
    reals = [dequantized(m, x) if x.type.quantization else x for x in m.inputs]
    return m.emit_all("CUSTOM", [TensorType.of("float32", s) for s in shapes], *reals, **m.attrs)
