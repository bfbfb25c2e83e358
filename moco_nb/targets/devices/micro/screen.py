"""Finds the operators of a final graph that TFLite Micro cannot start, or would get wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeAlias

from moco_nb.canonical.lowerings.detection import DETECTION
from moco_nb.errors import NotOnDevice
from moco_nb.ir import Graph, Node, Value
from moco_nb.ir.dims import shape_text
from moco_nb.ir.graph import Rejection
from moco_nb.options import Options
from moco_nb.rewrite import GraphPass, Log, Pass
from moco_nb.targets.devices.micro.kernels import CUSTOM_OPERATORS, KERNELS, MOST_JOINED, QUANTIZED
from moco_nb.targets.devices.retyping import set_aside
from moco_nb.targets.memory.kernels import detection_options
from moco_nb.targets.profile import Profile, kernel_table
from moco_nb.targets.screening import Support, why_unsupported
from moco_nb.targets.tflite.operands import is_empty

Demands: TypeAlias = dict[str, Callable[[Node], bool]]
RUNTIME = "TFLite Micro"
ON_VARIABLES = "CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE"
_DATA_POSITIONS = {"SPLIT": 1, "SELECT_V2": 1, "FILL": 1, "TRANSPOSE_CONV": 2}
_CUT = "Cut the graph before or after it with inputs= and outputs= (--input, --output)"
_USE_INTEGERS = (
    "Give quantize='int8' or 'int16x8' with calibration=, or leave quantize= out for float32."
)


def _data(node: Node) -> Value:
    """The operand whose dtype picks the kernel."""
    data: Value = node.inputs[_DATA_POSITIONS.get(node.op.name, 0)]
    return data


def _constant(*positions: int) -> Demands:
    return {"constant sizes and axes": lambda node: all(node.inputs[i].const for i in positions)}


def _dtypes(node: Node) -> tuple[str, str]:
    return node.inputs[0].dtype, node.output.dtype


def _is_per_tensor(node: Node) -> bool:
    each = (value.type.quantization for value in (*node.inputs, *node.outputs))
    return all(quantization.axis is None for quantization in each if quantization)


def _has_weights_like_data(node: Node) -> bool:
    return bool((_data(node).dtype == "float32") == (node.inputs[1].dtype == "float32"))


_CONSTRAINTS: dict[str, Demands] = kernel_table(
    {
        "PAD PADV2 MIRROR_PAD RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR BROADCAST_TO": _constant(1),
        "CAST": {"a dtype other than uint8": lambda node: "uint8" not in _dtypes(node)},
        "STRIDED_SLICE": _constant(1, 2, 3),
        "FILL SPLIT": _constant(0),
        "ARG_MAX ARG_MIN": {"an int32 result": lambda node: node.output.dtype == "int32"},
        "GATHER GATHER_ND": {"int32 indices": lambda node: node.inputs[1].dtype == "int32"},
        "CONCATENATION": {f"at most {MOST_JOINED} inputs": lambda n: len(n.inputs) <= MOST_JOINED},
        "CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV BATCH_MATMUL": {
            "float weights for float data": _has_weights_like_data
        },
        "DEQUANTIZE": {"one scale for the tensor": _is_per_tensor},
        "QUANTIZE": {
            "one scale for the tensor": _is_per_tensor,
            "int8 opposite uint8": lambda n: "uint8" not in _dtypes(n) or "int8" in _dtypes(n),
        },
    }
)
_EVERY_DTYPE = KERNELS["RESHAPE"].dtypes
_SUPPORT = {
    name: Support(_EVERY_DTYPE, kernel.max_rank, _CONSTRAINTS.get(name, {}))
    for name, kernel in KERNELS.items()
}


def screen(graph: Graph, options: Options) -> dict[Node, Rejection]:
    """There is no CPU to fall to, so every rejection is fatal."""
    found = dict(_open_inputs(graph)) or dict(_open_results(graph))
    for node in graph.walk():
        if node.op.name == "CUSTOM":
            rejection = _why_not_custom(node, options)
        else:
            rejection = None if node in found else _why_not_built_in(node)
        found |= {node: rejection} if rejection else {}
    return {node: rejection._replace(is_fatal=True) for node, rejection in found.items()}


def refuse_open_inputs(profile: Profile, options: Options) -> Pass:
    """The pass for `Rewrites.late`. Later ones would calibrate in vain, and blame other nodes."""

    def run(graph: Graph, _: Log) -> Graph:
        found = {node: NotOnDevice(why.reason, why.way_out) for node, why in _open_inputs(graph)}
        if not found:
            return graph
        return graph.replace(
            nodes=[set_aside(n, found[n]) if n in found else n for n in graph.nodes]
        )

    return GraphPass("refuse_open_inputs", "Refuses inputs whose sizes are not fixed.", run)


def _open_inputs(graph: Graph) -> Iterator[tuple[Node, Rejection]]:
    """The first reader of each input that has an open size."""
    unfixed = [value for value in graph.inputs if not value.is_static]
    shapes = ", ".join(f"{x.name!r} {shape_text(x.type.shape)}" for x in unfixed)
    way_out = f"Fix the sizes of {shapes} with inputs= (--input)."
    for x in unfixed:
        reason = f"{RUNTIME} needs fixed sizes, and {x.name!r} has open ones"
        for reader in (graph.consumers.get(x) or graph.nodes)[:1]:
            yield reader, Rejection(reason, way_out)


def _open_results(graph: Graph) -> Iterator[tuple[Node, Rejection]]:
    """The nodes at which a size that is not fixed first appears. The later ones only inherit it."""
    way_out = f"{_CUT}, or fix the inputs that decide it with constants= (--const)."
    for node in graph.walk():
        if _are_static(node.inputs) and not _are_static(node.outputs):
            reason = f"{RUNTIME} needs fixed sizes, and the result's size depends on the data"
            yield node, Rejection(reason, way_out)
        elif not all(_are_static(region.inputs) for region in node.regions):
            reason = f"{RUNTIME} needs fixed sizes, and the loop's state changes its size"
            yield node, Rejection(reason, way_out)


def _are_static(values: tuple[Value | None, ...]) -> bool:
    return all(value.is_static for value in values if value)


def _why_not_built_in(node: Node) -> Rejection | None:
    name = node.op.name
    if name in ON_VARIABLES or not _are_static((*node.inputs, *node.outputs)):
        return None
    if any(map(is_empty, node.outputs)):
        way_out = "Leave that output out with outputs= (--output)."
        return Rejection(f"{RUNTIME} takes no tensor without elements", way_out)
    if name == "DEQUANTIZE" and node.inputs[0].const:
        lack = f"{RUNTIME} has no kernels for float data with {node.inputs[0].dtype} weights"
        return Rejection(lack, _USE_INTEGERS)
    reason = why_unsupported(node, _SUPPORT, RUNTIME) or _why_not_this_data(node)
    return Rejection(reason, f"{_CUT}, and compute it in the firmware.") if reason else None


def _why_not_custom(node: Node, options: Options) -> Rejection | None:
    code = node.attrs["custom_code"]
    if code == "CIRCULAR_BUFFER":
        reason = f"{code} keeps its state in its result, which would not last until the next call"
        return Rejection(reason, f"{_CUT}, and keep the buffer in the firmware.")
    if code not in CUSTOM_OPERATORS and {code, node.name}.isdisjoint(options.custom_ops):
        way_out = f"{_CUT}, or if the firmware registers a kernel, give custom_ops=[{code!r}]."
        return Rejection(f"{RUNTIME} has no kernel for the custom operator {code}", way_out)
    if _are_static(node.inputs) and not _are_static(node.outputs):
        reason = f"{RUNTIME} needs fixed sizes, and the file gives none for the results of {code}"
        return Rejection(reason, "Give their types with hints=.")
    if code == DETECTION:
        given = detection_options(node)
        if given["max_classes_per_detection"] > 1 and not given.get("use_regular_nms"):
            reason = f"{RUNTIME} writes past the results of {code} if a box has several classes"
            return Rejection(reason, f"{_CUT}, or export with max_classes_per_detection=1.")
    return None


def _why_not_this_data(node: Node) -> str | None:
    """The dtype that picks the kernel may be only some of those that its operands have."""
    name, kernel = node.op.name, KERNELS[node.op.name]
    if node.regions:
        return None
    for value in (_data(node), node.output) if name == "CAST" else (_data(node),):
        is_quantized = value.type.quantization and name in QUANTIZED.get(value.dtype, ())
        if not is_quantized and value.dtype not in kernel.dtypes:
            return f"{RUNTIME} has no {name} for {value.dtype}"
    limit = kernel.max_broadcast_rank
    if node.output.rank > limit and any(x.shape != node.output.shape for x in node.inputs):
        return f"{RUNTIME}'s {name} broadcasts only up to rank {limit}"
    return None
