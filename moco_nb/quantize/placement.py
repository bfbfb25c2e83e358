"""Decides which nodes are to run on integers, and why each of the others stays in float."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator

from moco_nb.canonical import Trait, ops, ops_with
from moco_nb.ir import Graph, Node, Value
from moco_nb.ir.dtypes import INTEGERS
from moco_nb.ir.graph import reachable
from moco_nb.quantize import operators
from moco_nb.quantize.loops import loops_of
from moco_nb.quantize.operators import IntegerTarget, data_inputs, is_matrix, is_real
from moco_nb.quantize.plan import Plan
from moco_nb.quantize.weight_only import MATRIX_READERS
from moco_nb.targets.integer_notes import NO_KERNEL
from moco_nb.targets.patterns import is_kept_float

_ROUNDING = ops_with(Trait.ROUNDING) | ops_with(Trait.WHOLE_DIVISION)
_RECURRENT = ops.LSTM, ops.GRU


def float_reasons(plan: Plan) -> dict[Value, str]:
    """For the first output of each float node, what completes "It runs in float, as ..."."""
    graph, target, uncalibrated = plan.graph, plan.target, uncalibrated_nodes(plan)
    kept = [node for node in graph.walk() if is_kept_float(node, plan.options)]
    kept_weights = {value for node in kept for value in node.inputs if value and value.const}
    float_outputs = set(graph.outputs) - plan.signatures.output_dtypes.keys()
    concats = (node for node in last_nodes(graph, float_outputs) if node.op is ops.Concat)
    recurrent = (node for node in graph.nodes if node.regions or node.op in _RECURRENT)
    stored = {node.inputs[1] for node in graph.nodes if operators.has_weights(node)}
    in_float = (node for node in uncalibrated if node.op in MATRIX_READERS)
    stored.update(value for node in in_float for value in node.inputs if is_matrix(value))
    tied = (node for node in graph.nodes if not stored.isdisjoint(data_inputs(node)))
    with_kept_weights = (node for node in graph.nodes if weights_of(node) in kept_weights)
    expanded = {n.output for n in graph.nodes if n.op is ops.Dequantize and n.inputs[0].const}
    given = (node for node in graph.nodes if {node.output, weights_of(node)} & expanded)
    real = {n for n in graph.nodes if all(map(is_real, (*n.outputs, *data_inputs(n))))}

    loops = list(loops_of(*plan.signatures.graphs.values()))
    carrying = {y for loop in loops for y in (loop.node.output, *loop.sequences())}
    carrying.update(node.output for loop in loops for node in loop.choices())

    def has_kernel(node: Node) -> bool:
        is_real_kernel = node in real and plan.target_of(node.output).has_kernel(node)
        return is_real_kernel or node.output in carrying

    # Beside float norms, the residual sums of an int16 model are still to be integers.
    light = _only_read_in_float(graph, target, carrying.union(plan.stream))
    if plan.options.device == "npu":  # Every float op falls to the CPU, so few are worth it.
        light = {node for node in light if _guards_against_zero(graph, node)}
    groups = {
        "keep_float= asks for that": kept,
        "keep_float= names another user of the same weights": with_kept_weights,
        "custom operators are left as they are": (n for n in graph.nodes if not n.op.is_canonical),
        "loops, branches and recurrent layers are not calibrated": recurrent,
        "the samples cannot be run past a custom operator": uncalibrated,
        "no integer kernel takes the weights as the source stores them": given,
        "sizes and coordinates must be exact": _exact_nodes(graph),
        "a detector's boxes and class numbers must be exact": (
            node
            for node in graph.nodes
            if plan.signatures.detection_steps.intersection(node.sources)
        ),
        "norms, attention and residual streams need the precision": (
            node for node in graph.nodes if node.output in plan.stream
        ),
        NO_KERNEL: (n for n in graph.nodes if not has_kernel(n)),
        "rounding gains nothing before a float operator": light,
        "the parts of an output keep their own scales": concats,
        "tied weights are stored once, in the form for a layer": tied,
    }
    # A node that is in several groups gets the first one's reason.
    return {node.output: reason for reason, nodes in reversed(groups.items()) for node in nodes}


def range_owners(graph: Graph, floats: Container[Value]) -> dict[Value, Value]:
    """For each tensor of which only a selection or a clamp is read, the later tensor that is.

    The earlier one can take the later one's range, since saturating early does no harm.
    """
    owners: dict[Value, Value] = {}
    for node in reversed([node for node in graph.nodes if node.output not in floats]):
        if node.op is ops.FakeQuant:
            owners.pop(node.output, None)
        elif node.op not in operators.NO_ARITHMETIC or len(node.outputs) > 1:
            continue
        for value in data_inputs(node):
            if operators.sole_reader(graph, value) is node and not value.const:
                owners[value] = owners.get(node.output, node.output)
    return owners


def weights_of(node: Node) -> Value | None:
    """The weights of a layer, or the table of a lookup."""
    position = 1 if node.op in operators.WEIGHTED else 0
    return node.inputs[position] if position or operators.is_table_lookup(node) else None


def uncalibrated_nodes(plan: Plan) -> list[Node]:
    """The nodes whose tensors calibration does not see, those inside loops and branches too."""
    unreachable = plan.signatures.unreachable if plan.options.calibration is not None else ()
    inner = [part for node in plan.graph.nodes for region in node.regions for part in region.walk()]
    return [n for n in plan.graph.nodes if n.op in _RECURRENT or n.output in unreachable] + inner


def last_nodes(graph: Graph, outputs: Iterable[Value]) -> Iterator[Node]:
    """The nodes whose results reach these outputs with nothing but data movement on the way."""
    wanted = set(outputs)
    for node in reversed(graph.nodes):
        if not wanted.isdisjoint(node.outputs):
            yield node
            if node.op in operators.MOVES or node.op is ops.Concat:
                wanted.update(data_inputs(node))


def _only_read_in_float(graph: Graph, target: IntegerTarget, carrying: set[Value]) -> set[Node]:
    """The light arithmetic that only ops without an integer kernel read, as in log(1 + exp(x))."""
    floating: set[Node] = set()
    for node in reversed(graph.nodes):
        readers = graph.consumers.get(node.output, ())
        is_light = target.is_light(node.op) and graph.use_counts[node.output] == len(readers)
        is_float = not target.has_kernel(node) or (is_light and floating.issuperset(readers))
        if is_float and node.output not in carrying and all(map(is_real, node.outputs)):
            floating.add(node)
    return floating


def _guards_against_zero(graph: Graph, node: Node) -> bool:
    """Whether the node adds an epsilon, which rounding would take away again."""
    readers = {reader.op for reader in graph.consumers.get(node.output, ())}
    is_shift = node.op is ops.Add and any(x.const for x in node.inputs)
    return is_shift and not readers.isdisjoint([ops.Div, ops.Log, ops.Rsqrt, ops.Pow])


def _exact_nodes(graph: Graph) -> set[Node]:
    """The arithmetic on sizes and coordinates, where a small error would become a whole step."""
    sizes: set[Value] = set()
    for node in graph.nodes:
        if node.op is ops.BroadcastTo and is_real(node.output) and node.inputs[0].const:
            continue  # Only its shape comes from sizes, as a first state's does.
        if node.op is ops.ShapeOf or all(v.const or v in sizes for v in node.inputs if v):
            sizes.update(node.outputs)
    exact = {graph.producers[value] for value in sizes}
    rounding = {node for node in graph.nodes if _makes_whole(node)} - exact
    source_ops = {node.name for node in rounding if node.op is not ops.Cast}
    between = {node for node in graph.nodes if node.op.family not in ("convolution", "linear")}

    def feeding(node: Node) -> set[Node]:
        return between.intersection(map(graph.producers.get, filter(is_real, node.inputs)))

    return exact.union(reachable(rounding, feeding), (n for n in between if n.name in source_ops))


def _makes_whole(node: Node) -> bool:
    rounds = node.op in _ROUNDING or (node.op is ops.Cast and node.output.dtype in INTEGERS)
    return rounds and is_real(node.inputs[0])
