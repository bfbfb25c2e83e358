"""Which tensors of a graph depend on which inputs, and what the graph does with each input.

The second decides what values make sense there.
"""

from __future__ import annotations

from collections.abc import Iterable

from moco_nb.canonical import Trait, ops, ops_with
from moco_nb.canonical.lowerings.detection import DETECTION
from moco_nb.ir import Array, Graph, Value
from moco_nb.ir.dtypes import INTEGERS, value_range
from moco_nb.ir.emitter import flattened
from moco_nb.ir.graph import reachable
from moco_nb.targets.memory.kernels import detection_options

_CARRIERS = ops_with(Trait.RESHAPE) | {ops.Cast}
"""Through these, floats may be indices too, as for a Keras embedding."""
_EXPONENT_LIMIT = 4
"""Larger integer powers may overflow, and runtimes differ on what that gives."""


def live_part(graph: Graph) -> Graph:
    """The graph lowered as far as is known, without such things as a batch norm's statistics."""
    nodes = [node for node in flattened(graph.nodes) if not all(v.const for v in node.outputs)]
    return graph.replace(nodes=nodes).pruned()


def reached_from_inputs(graph: Graph) -> set[Value]:
    """The tensors that have a path from any input."""
    readers = graph.consumers
    return {*reachable(graph.inputs, lambda v: [o for n in readers.get(v, ()) for o in n.outputs])}


def varying_with(inputs: Iterable[Value], graph: Graph) -> set[Value]:
    """The tensors that may depend on the values of these inputs, and not only on their shapes."""
    varying = set(inputs)
    for node in flattened(graph.nodes):
        is_fed = node.op is not ops.ShapeOf and not varying.isdisjoint(node.inputs)
        if is_fed or not node.op.is_canonical:
            varying.update(value for value in node.outputs if not value.const)
    return varying


def inner_values(graph: Graph) -> list[Value]:
    """The named tensors of numbers on the way from the graph's inputs to its outputs, in order."""
    part = live_part(graph)
    live = reached_from_inputs(part) & part.use_counts.keys()
    return [
        value
        for value in graph.producers
        if value in live and value.name and not value.const and value.type.nbytes != 0
        if value.type.dtype not in (None, "string", "resource", "variant")
    ]


def is_mask(value: Value) -> bool:
    """Whether an input is a mask of any kind, to go by its name."""
    return "mask" in value.name.lower()


def is_padding_mask(value: Value) -> bool:
    """Whether an input has a row for each sequence, with 1 for a token and 0 for padding."""
    is_integer = value.dtype in INTEGERS and not value.type.quantization
    is_flag = is_integer or "attention" in value.name.lower()
    return is_mask(value) and is_flag and len(value.type.shape or ()) == 2


def is_position(value: Value) -> bool:
    """Whether an input holds position ids."""
    is_integer = value.dtype in ("int32", "int64")
    return "position" in value.name.lower() and is_integer and len(value.type.shape or ()) in (1, 2)


def index_limits(graph: Graph) -> dict[int, int]:
    """By position, each input that ends up as an index, with the shortest axis that it indexes.

    The exponent of an integer power is kept small in the same way.
    """
    limits: dict[Value, int] = {}

    def limit(value: Value | None, length: int) -> None:
        if value and (value.type.dtype in INTEGERS or node.op in _CARRIERS):
            limits[value] = min(length, limits.get(value, length))

    for node in reversed(list(flattened(graph.nodes))):
        if node.op in (ops.Gather, ops.GatherElements, ops.GatherND, ops.ScatterND):
            data, indices = node.inputs[:2]
            if (sizes := data.type.shape) and (shape := indices.type.shape) is not None:
                depth = shape[-1] if shape and isinstance(shape[-1], int) else 0
                for dim in [sizes[node.attrs["axis"]]] if "axis" in node.attrs else sizes[:depth]:
                    limit(indices, dim if isinstance(dim, int) else 1)
        elif node.op is ops.Pow and node.output.type.dtype in INTEGERS:
            limit(node.inputs[1], _EXPONENT_LIMIT)
        elif node.op is ops.ShapeOf:
            continue
        for length in [limits[value] for value in node.outputs if value in limits]:
            for value in node.inputs:
                limit(value, length)
    return {i: limits[value] for i, value in enumerate(graph.inputs) if value in limits}


def calibrated_ranges(graph: Graph) -> dict[int, tuple[float, float]]:
    """By position, the range that each input is quantised to, past which it would only clip."""
    origin = {value: i for i, value in enumerate(graph.inputs)}
    ranges: dict[int, tuple[float, float]] = {}
    for node in flattened(graph.nodes):
        if node.inputs and node.inputs[0] in origin:
            position = origin[node.inputs[0]]
            for value in (node.inputs[0], node.output):
                if (q := value.type.quantization) and q.axis is None:
                    low, high = ((n - q.zero_point) * q.scale for n in value_range(value.dtype))
                    ranges.setdefault(position, (low, high))
            if node.op.family == "shape" or node.op.name in ("Transpose", "TRANSPOSE"):
                origin[node.output] = position
    return ranges


def loop_controls(graph: Graph, results: Iterable[Value] = ()) -> set[int]:
    """The positions of the inputs whose values reach any loop's condition, or these results."""
    reached = set(results)
    for node in reversed(list(flattened(graph.nodes))):
        wanted = {i for i, value in enumerate(node.outputs) if value in reached}
        if node.op is ops.While:
            condition, body = node.regions
            known, wanted = None, wanted | loop_controls(condition, condition.outputs)
            while known != wanted:
                state = [value for i, value in enumerate(body.outputs) if i in wanted]
                known, wanted = wanted, wanted | loop_controls(body, state)
            reached.update(node.inputs[i] for i in wanted)
        elif wanted and node.op is not ops.ShapeOf:
            reached.update(node.inputs)
        elif node.op is ops.If:
            reached.update(node.inputs[1 + i] for r in node.regions for i in loop_controls(r))
    return {i for i, value in enumerate(graph.inputs) if value in reached}


def sample_rates(graph: Graph) -> set[str]:
    """The names of the values that an Mfcc takes as its sample rate."""
    front_ends = (n for n in graph.nodes if n.attrs.get("custom_code", n.op.name) == "Mfcc")
    return {value.name for node in front_ends for value in node.inputs[1:]}


def without_stale_detections(graph: Graph, outputs: list[Array]) -> list[Array]:
    """Zeroes the rows past a detector's count, which TFLite's kernel leaves as they were."""
    arrays = dict(zip(graph.outputs, outputs))
    for node in graph.nodes:
        if node.attrs.get("custom_code") == DETECTION and node.outputs[-1] in arrays:
            options = detection_options(node)
            each = 1 if options.get("use_regular_nms") else options["max_classes_per_detection"]
            used = int(arrays[node.outputs[-1]].item()) * each
            for value in arrays.keys() & node.outputs[:-1]:
                arrays[value] = arrays[value].copy()
                arrays[value][:, used:] = 0
    return [arrays[value] for value in graph.outputs] if len(arrays) == len(outputs) else outputs


def after_suppression(graph: Graph) -> set[Value]:
    """The tensors that depend on which boxes a non-maximum suppression keeps."""
    choosers = (
        node
        for node in live_part(graph).nodes
        if ops.NonMaxSuppression in Graph((), [node], ()).ops
    )
    return varying_with([value for node in choosers for value in node.outputs], graph)
