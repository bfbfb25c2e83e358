"""Tells the user what still computes in float in a model that has quantised activations.

It reads the final graph, so it also finds the ops that legalizing or a kernel's limits left there.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from moco_nb.errors import listed
from moco_nb.ir import Graph, Node, Value
from moco_nb.ir.dtypes import FLOATS
from moco_nb.rewrite import Decision, GraphPass, Log
from moco_nb.targets.integer_kernels import BYTES, SELECTS, IntegerKernels

_QUANTIZE, _DEQUANTIZE = ("QUANTIZE", "QuantizeLinear"), ("DEQUANTIZE", "DequantizeLinear")
_COMPUTE_NOTHING = (*_QUANTIZE, *_DEQUANTIZE, "SHAPE", "Shape", "Identity")
NO_KERNEL = "the runtime has no exact integer kernel for that"
HYBRID = (
    "one scale for all tokens would lose too much; these are hybrid kernels, which have int8 "
    "weights and round each row of their data at run time"
)


def note_float_operators(kernels: IntegerKernels) -> GraphPass:
    """The last pass of every target."""

    def run(graph: Graph, log: Log) -> Graph:
        if graph.calibration.float_reasons is None and not has_quantized_activations(graph):
            return graph
        by_reason: dict[str, list[Node]] = {}
        for node in _float_nodes(graph, kernels):
            reason = float_reason(graph, node)
            if reason.endswith(NO_KERNEL) and kernels.is_slow_in_bytes(node):
                reason = "the runtime's integer kernel is slower (io_dtype= asks for it anyway)"
            by_reason.setdefault(reason, []).append(node)
            text = f"{node.op.name} runs in float, as {reason}."
            log.decisions.append(Decision("note_float_operators", node, text))
        log.notes += [f"Left in float, as {why}: {_listed(own)}." for why, own in by_reason.items()]
        return graph

    description = "Lists the operators of an integer model that compute in float."
    return GraphPass("note_float_operators", description, run)


def float_reason(graph: Graph, node: Node) -> str:
    """The reasons are the quantiser's. Whatever it meant for integers lacks a kernel."""
    reasons = graph.calibration.float_reasons
    if reasons is None:
        return f"the source has it so or {NO_KERNEL}"
    return HYBRID if node.role == "hybrid" else reasons.get(node.name, NO_KERNEL)


def _listed(nodes: list[Node]) -> str:
    counts = [f"{n} {operator}" for operator, n in Counter(node.op.name for node in nodes).items()]
    return f"{', '.join(counts)}, at {listed(dict.fromkeys(repr(node.name) for node in nodes))}"


def has_quantized_activations(graph: Graph) -> bool:
    """A mere change of sign does not count, as a model with only small weights may have one."""
    if any(value.type.quantization for value in graph.inputs):
        return True
    if not any(op.name in _QUANTIZE for op in graph.ops):
        return False
    integers = {node.output for node in graph.walk() if node.op.name in _DEQUANTIZE}
    rounded = [node.inputs[0] for node in graph.walk() if node.op.name in _QUANTIZE]
    return not integers.issuperset(_floats(rounded))


def _floats(values: Iterable[Value | None]) -> list[Value]:
    return [value for value in values if value and value.type.dtype in FLOATS]


def _float_nodes(graph: Graph, kernels: IntegerKernels) -> Iterator[Node]:
    """Leaves out the nodes that only rearrange the float inputs or outputs."""
    moves = kernels.with_role(SELECTS)
    moved_in, moved_out, exempt = set(graph.inputs), set(graph.outputs), set[Node]()
    if kernels.is_qdq:  # The runtime also takes the moves beside a pattern into the integer part.
        moved_in.update(node.output for node in graph.nodes if node.op.name in _DEQUANTIZE)
        moved_out.update(node.inputs[0] for node in graph.nodes if node.op.name in _QUANTIZE)
        exempt.update(_fused_at_load(graph, kernels))
    for node in graph.nodes:
        if node.op.name in moves and moved_in.issuperset(_floats(node.inputs)):
            exempt.add(node)
            moved_in.update(node.outputs)
    for node in reversed(graph.nodes):
        if node.op.name in moves and moved_out.issuperset(node.outputs):
            exempt.add(node)
            moved_out.update(node.inputs)
    for node in graph.walk():
        is_float = _floats(node.outputs) or any(not v.const for v in _floats(node.inputs))
        is_copy = node.op.name == "Sum" and len(node.inputs) == 1
        if is_float and not is_copy and node not in exempt and node.op.name not in _COMPUTE_NOTHING:
            yield node


def _fused_at_load(graph: Graph, kernels: IntegerKernels) -> Iterator[Node]:
    """The nodes of each QDQ pattern that has a kernel, with its bias and activation function."""
    moves = kernels.with_role(SELECTS)

    def integers_behind(value: Value) -> Value | None:
        while (node := graph.producers.get(value)) and node.op.name in moves:
            value = node.inputs[0]
        return node.inputs[0] if node and node.op.name in _DEQUANTIZE else None

    def is_stored(value: Value) -> bool:
        return bool((integers := integers_behind(value)) and integers.const)

    # A layer's matrix product also has a kernel that gives floats, if its bias is integers.
    for layer in (n for n in graph.nodes if n.op.name in ("Gemm", "MatMul")):
        data, readers = integers_behind(layer.inputs[0]), graph.consumers.get(layer.output, ())
        adds = [n for n in readers if n.op.name == "Add" and is_stored(n.inputs[1])]
        has_bias = adds or len(layer.inputs) > 2
        if data and data.dtype in BYTES and has_bias and all(map(is_stored, layer.inputs[1:])):
            yield from (layer, *adds)

    # From each Quantize, walk back over what a kernel absorbs, to the op that would be the kernel.
    for rounding in (node for node in graph.nodes if node.op.name in _QUANTIZE):
        pattern, dtype = [rounding], rounding.output.dtype
        while node := graph.producers.get(pattern[-1].inputs[0]):
            pattern.append(node)
            kernel = kernels.operators.get(node.op.name)
            operands = _floats(node.inputs[:1] if kernel and kernel.keeps_scale else node.inputs)
            if kernel and all(map(integers_behind, operands)) and node.op.name not in moves:
                is_accurate = not kernel.is_accurate or kernel.is_accurate(node, dtype)
                yield from pattern if dtype in kernel.dtypes and is_accurate else ()
                break
            is_bias = node.op.name == "Add" and (integers_behind(y := node.inputs[1]) or y).const
            if not is_bias and node.op.name not in ("Relu", "Clip", *moves):
                break
