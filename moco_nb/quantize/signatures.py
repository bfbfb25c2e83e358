"""Presents the signatures of a model to the quantiser as one graph.

A weight that signatures share is then no different from one that layers share. Only running the
samples needs the signatures apart.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterator, Mapping
from itertools import chain

import numpy as np

from moco_nb.canonical import interpreter, ops
from moco_nb.canonical.lowerings.detection import DETECTION
from moco_nb.ir import Array, Graph, Node, Quantization, Value
from moco_nb.ir.dtypes import SIGNED, SUB_BYTE
from moco_nb.ir.graph import needed
from moco_nb.ir.sharing import ConstantPool
from moco_nb.ir.state import state_positions
from moco_nb.quantize.loops import opened, with_nodes_of
from moco_nb.quantize.operators import WEIGHTED, is_matrix, is_real
from moco_nb.quantize.scales import constant_like


def with_weights_read(
    graphs: Mapping[str, Graph], pool: ConstantPool, keeps_lazy: bool = False
) -> tuple[dict[str, Graph], dict[Value, Value]]:
    """The graphs with one value for each weight, however many nodes and signatures use it.

    Lazy constants are evaluated, which would otherwise happen again for every sample. So are the
    int4 and int2 weights that an integer layer can take as they are. The second result has those
    integers, by their float values. `keeps_lazy` spends time on the matrices, to save memory.
    """
    read, given, first = dict[Value, Value](), {}, dict[Hashable, Value]()
    for graph in graphs.values():
        for node in graph.nodes:
            if (integers := _sub_byte_weights(graph, node)) and integers.const:
                if (key := (pool.key(integers.const), integers.type)) not in first:
                    reals = interpreter.run_node(node, [integers.array])[0]
                    first[key] = constant_like(integers, reals)
                read[node.output], given[first[key]] = first[key], integers
        for value in chain(*(node.inputs for node in graph.walk())):
            if value and value.const and value not in read:
                if (own := pool.key(value.const) if is_matrix(value) else value) not in first:
                    first[own] = value if keeps_lazy and is_matrix(value) else _evaluated(value)
                read[value] = first[own]
    changed = {key: g.map_nodes(lambda n: n.with_inputs(read)) for key, g in graphs.items()}
    return {key: graph.pruned() for key, graph in changed.items()}, given


def _evaluated(value: Value) -> Value:
    if not value.const or not value.const.steps:
        return value
    return constant_like(value, np.asarray(value.array, order="C"), value.type.quantization)


def _sub_byte_weights(graph: Graph, node: Node) -> Value | None:
    """What the node dequantises, if that is a layer's symmetric per-channel sub-byte weights."""
    if node.op is not ops.Dequantize or not (stored := node.inputs[0]).const:
        return None
    given, readers = node.attrs["quantization"], graph.consumers.get(node.output, ())
    if stored.dtype not in SUB_BYTE & SIGNED or not any(r.op in WEIGHTED for r in readers):
        return None
    if given.axis or given.block_size or given.zero_points.any() or given.scales.min() <= 0:
        return None
    per_channel = Quantization(np.broadcast_to(given.scales, stored.shape[:1]), 0, 0)
    return constant_like(stored, stored.const, per_channel)


def _is_detection(node: Node) -> bool:
    return DETECTION in (node.op.name, node.attrs.get("custom_code"))


class Signatures:
    """The float graphs of all signatures, and what of them the samples can be run through.

    A custom operator can be run only if the source's op that it stands for has a lowering. Where
    the samples stop, the tensors that they last reach become extra outputs, which are protected
    and measured like the model's own.
    """

    def __init__(
        self,
        graphs: Mapping[str, Graph],
        imported: Mapping[str, Graph],
        io_dtype: str | tuple[str, str] | None,
        wide_states: Container[Value] = (),
    ) -> None:
        self._originals, self._imported, self._wide_states = graphs, imported, wide_states
        ends = io_dtype if isinstance(io_dtype, tuple) else (io_dtype, io_dtype)
        self._at_inputs, self._at_outputs = (None if end == "float32" else end for end in ends)
        self.graphs: dict[str, Graph] = {}
        """By key, each graph with its extra outputs."""
        self.unreachable: set[Value] = set()
        """The results of the nodes that cannot be run, and of all nodes after those."""
        self.input_dtypes: dict[Value, str] = {}
        """The inputs that `io_dtype` makes integers, each with its dtype."""
        self.output_dtypes: dict[Value, str] = {}
        """The same for the outputs."""
        self.dtypes_by_position: dict[str, list[str | None]] = {}
        """By key, the integer dtype of each output, since one tensor can be several outputs."""
        self.detection_steps = {
            node.name for g in imported.values() for node in g.nodes if _is_detection(node)
        }
        """The names of the source's nodes that decode and choose a detector's boxes."""
        for key, graph in graphs.items():
            self._add(key, graph)
        self.reference = {key: self.runnable(key, graph) for key, graph in self.graphs.items()}
        """By key, the part of each graph that can be run, against which damage is measured."""
        parts = [
            (graph.inputs, graph.nodes, graph.outputs)
            for graph in map(opened, self.graphs.values())
        ]
        self.joined = Graph(*(chain(*each) for each in zip(*parts)))
        """All the graphs side by side."""

    def _add(self, key: str, graph: Graph) -> None:
        """Finds where the samples stop in one signature."""
        reached = {*graph.inputs, *self.runnable(key, graph).producers}
        beyond = [node for node in graph.nodes if node.output not in reached]
        self.unreachable.update(opened(Graph((), beyond, ())).producers)
        read = dict.fromkeys(value for node in beyond for value in node.inputs if is_real(value))
        extra = [value for value in read if value in reached and value not in graph.outputs]
        names = [*graph.output_names, *(value.name for value in extra)]
        self.graphs[key] = graph.replace(outputs=[*graph.outputs, *extra], output_names=names)
        inputs = [self._at_inputs if is_real(x) else None for x in graph.inputs]
        known = [is_real(y) and y not in self.unreachable for y in graph.outputs]
        outputs = [self._at_outputs if is_known else None for is_known in known]
        # A state and its next value have one dtype, so that it can still be fed back.
        for i, j in state_positions(graph).items():
            dtype = "int16" if graph.inputs[i] in self._wide_states else inputs[i]
            inputs[i] = outputs[j] = dtype if known[j] else None
        self.input_dtypes |= {x: dtype for x, dtype in zip(graph.inputs, inputs) if dtype}
        self.output_dtypes |= {y: dtype for y, dtype in zip(graph.outputs, outputs) if dtype}
        self.dtypes_by_position[key] = [*outputs, *[None] * len(extra)]

    def split(self, joined: Graph) -> dict[str, Graph]:
        """The signatures of a joined graph, in which a step has replaced some constants."""
        return {key: with_nodes_of(joined, graph) for key, graph in self.graphs.items()}

    def runnable(self, key: str, graph: Graph) -> Graph:
        """The part of a signature's graph, float or quantised, that the interpreter can run."""
        if all(op.is_canonical for op in graph.ops):
            return graph
        nodes, lost = [], set[Value]()
        for node in graph.nodes:
            parts = [node] if node.op.is_canonical else list(self._meaning(key, node))
            is_known = parts and all(op.is_canonical for op in Graph((), parts, ()).ops)
            if is_known and lost.isdisjoint(node.inputs):
                nodes += parts
            else:
                lost.update(node.outputs)
        outputs = {n: v for n, v in zip(graph.output_names, graph.outputs) if v not in lost}
        return graph.replace(nodes=nodes, outputs=outputs.values(), output_names=outputs)

    def _meaning(self, key: str, custom: Node) -> Iterator[Node]:
        """The Canonical nodes of the source's op, on the custom operator's own tensors."""
        source = next((n for n in self._imported[key].nodes if n.name == custom.name), None)
        if _is_detection(custom):
            return  # Rounding reorders its boxes, so its inputs are the better measure.
        if source and source.lowered and len(source.inputs) == len(custom.inputs):
            own = dict(zip((*source.inputs, *source.outputs), (*custom.inputs, *custom.outputs)))
            for node in needed(source.lowered, source.outputs):
                outputs = tuple([own.get(value, value) for value in node.outputs])
                yield node.with_inputs(own).replace(outputs=outputs)

    def as_recorded(
        self, graphs: Mapping[str, Graph], gains: Mapping[Value, Array]
    ) -> dict[str, Graph]:
        """The graphs without their extra outputs, and with the gains of their equalized tensors."""
        recorded = {}
        for key, original in self._originals.items():
            graph, names = graphs[key], original.output_names
            own = {value.name: gain for value, gain in gains.items() if value in original.producers}
            calibration = graph.calibration._replace(channel_gains=own)
            outputs = graph.outputs[: len(names)]
            graph = graph.replace(outputs=outputs, output_names=names, calibration=calibration)
            is_same = graph.nodes == original.nodes and calibration == original.calibration
            recorded[key] = original if is_same else graph.pruned()
        return recorded

    def float_io_notes(self, key: str) -> list[str]:
        """Names the outputs that `io_dtype` cannot apply to."""
        graph = self._originals[key]
        named = zip(graph.output_names, graph.outputs)
        left = [repr(n) for n, v in named if v in self.unreachable and v.type.dtype == "float32"]
        note = f"These outputs come after a custom operator, so they stay float: {', '.join(left)}."
        return [note] if self._at_outputs and left else []
