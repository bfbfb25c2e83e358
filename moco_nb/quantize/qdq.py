"""Writes a plan out in QDQ form: float ops between Dequantize and Quantize."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator

import numpy as np

from moco_nb.canonical import Builder, interpreter, ops
from moco_nb.errors import Unsupported
from moco_nb.ir import Array, Graph, Node, Quantization, TensorType, Value
from moco_nb.ir.integer_signs import shifted
from moco_nb.ir.state import state_positions
from moco_nb.quantize import operators
from moco_nb.quantize.hybrid_rounding import as_kernel_reads
from moco_nb.quantize.loop_assembly import add_loop
from moco_nb.quantize.loops import is_open
from moco_nb.quantize.plan import Plan
from moco_nb.quantize.scales import (
    LARGEST,
    constant_like,
    quantization_for,
    to_integers,
    without_loss,
)
from moco_nb.quantize.smoothing import without_idle_carriers
from moco_nb.quantize.weight_only import read_stored_weights
from moco_nb.rewrite import Log
from moco_nb.schemes import LayerForm
from moco_nb.targets.integer_notes import HYBRID
from moco_nb.targets.state import as_fed

_NARROWEST_FOR_NEW_BIAS = 64
"""In TFLite Micro, a bias that only corrects would add 3% or more to a narrower layer's arena."""
_LARGEST_BIAS = {"int32": 2**30, "int64": 2**40}
"""By dtype, a size that leaves room in the accumulator for the sum of products."""
_WIDEST_RATIO = 128
"""The largest ratio of an input's scale to the output's. Kernels refuse much more."""
_NARROWEST_RATIO = 2**-30
"""The least ratio of an accumulator's scale to the output's. Kernels take much less as zero."""
LINEAR_TANH = 0.1
"""Up to this size, x itself is about as near to tanh(x) as the result of the int16 kernel."""
_FLOAT_DATA = "the data is float already"


def assemble(plan: Plan) -> dict[str, Assembly]:
    """Quantises the nodes that the plan places on integers, as far as their ranges allow.

    The inputs and outputs stay float, though with `io_dtype` they are rounded as they will be.
    """
    graphs, in_use = plan.signatures.split(plan.graph), dict[Value, Value]()
    done = {key: Assembly(plan, key, graph, in_use) for key, graph in graphs.items()}
    if any(in_use[w] is not plan.weights[w] and plan.graph.use_counts[w] > 1 for w in in_use):
        # One user has widened the scales of shared weights, which the earlier users must follow.
        done = {key: Assembly(plan, key, graph, in_use) for key, graph in graphs.items()}
    stored = {**plan.always_stored, **in_use}
    for key, each in done.items():
        graph = without_idle_carriers(each.graph)
        each.graph = read_stored_weights(stored, plan.target.kernels, graph, Log())
        each.runnable = _with_hybrid_rounding(plan.signatures.runnable(key, each.graph), plan)
    return done


def _with_hybrid_rounding(graph: Graph, plan: Plan) -> Graph:
    """The graph with the rounding that each hybrid kernel does to its data at run time."""
    b, rounded = Builder(), dict[Value, Value]()
    for node in graph.nodes:
        if plan.float_data.get(node.output) == HYBRID and node.role == "hybrid":
            x, stored = node.inputs[0], graph.producers[node.inputs[1]].inputs[0]
            b.name, b.origin = node.name, node.origin
            rounded[x] = rounded.get(x) or as_kernel_reads(b, node, stored, plan.target.kernels)
            node = node.with_inputs({x: rounded[x]})
        b.nodes.append(node)
    return graph.replace(nodes=b.nodes) if rounded else graph


class Assembly:
    """The QDQ form of one float signature. The weights that it reads are entered in `in_use`."""

    def __init__(self, plan: Plan, key: str, source: Graph, in_use: dict[Value, Value]) -> None:
        self._plan, self.source, self._weights_in_use, self.b = plan, source, in_use, Builder()
        self._output_dtypes = plan.signatures.dtypes_by_position[key]
        self.rounded: dict[Value, Value] = {}
        """For each tensor of the float graph that is held as integers, its dequantised value."""
        self.reasons: dict[str, str] = {}
        """By name, why a node computes in float."""
        self._copies: dict[tuple[Value, Quantization, str], Value] = {}
        """Each tensor with each set of parameters and each dtype that it is read with."""
        self._integers: dict[Value, Value] = {}
        """What each dequantised value was made from."""
        self.graph = self.runnable = self._build()
        """`assemble` finishes both. `runnable` is the part that the interpreter can run."""

    def outputs(self, samples: Iterable[list[Array]]) -> Iterator[list[Array]]:
        """Runs the samples, each only once its outputs are asked for."""
        return (interpreter.run(self.runnable, feed) for feed in samples)

    def with_integer_io(self) -> Graph:
        """The graph without the first Quantize and last Dequantize nodes, as `io_dtype` asks."""
        graph, replaced = self.graph, dict[Value, Value]()
        inputs, outputs = list(graph.inputs), list(graph.outputs)
        for index, value in enumerate(inputs):
            if dtype := self._plan.signatures.input_dtypes.get(value):
                (first,) = graph.consumers[value]
                type_ = TensorType.of(dtype, value.shape, first.attrs["quantization"])
                inputs[index] = replaced[first.output] = Value(type_, value.name)
        for index, dtype in enumerate(self._output_dtypes):
            if dtype:
                (integers,) = graph.producers[outputs[index]].inputs
                outputs[index] = replaced.get(integers, integers)
        nodes = [node.with_inputs(replaced) for node in graph.nodes if node.output not in replaced]
        first_state = dict(graph.first_state)
        for x in (x for x in replaced.values() if x.name in first_state):
            first_state[x.name] = as_fed(first_state[x.name], x)
        return graph.replace(inputs=inputs, nodes=nodes, outputs=outputs, first_state=first_state)

    def _build(self) -> Graph:
        graph, b, states = self.source, self.b, self._plan.states
        for value in graph.inputs:
            self._at_boundary(value, value.name, self._plan.signatures.input_dtypes.get(value))
        for node in graph.nodes:
            self.add(node)
        # A state goes first, so that another output of the same tensor need not round it again.
        shared = {j: states.get(graph.inputs[i]) for i, j in state_positions(graph).items()}
        outputs = list(graph.outputs)
        for j in sorted(range(len(outputs)), key=lambda j: not shared.get(j)):
            name, dtype = graph.output_names[j], self._output_dtypes[j]
            outputs[j] = self._at_boundary(outputs[j], name, dtype, shared.get(j))
        return graph.replace(nodes=b.nodes, outputs=outputs)

    def add(self, node: Node) -> None:
        """Emits a node of the float graph, in QDQ form if it has one."""
        if node.output in self.rounded:
            return
        self.b.name, self.b.origin = node.name, node.origin
        if is_open(node):
            add_loop(self, self._plan, node)
        elif reason := self._plan.float_reasons.get(node.output) or self._emit(node):
            self.b.nodes.append(node.with_inputs(self.rounded))
            # Several nodes may have one name. A reason for computing says more than a move's.
            if reason != _FLOAT_DATA or node.name not in self.reasons:
                self._explain(node, reason)

    def _explain(self, node: Node, reason: str) -> None:
        inner = (part for region in node.regions for part in region.walk())
        floats = (n for n in (node, *inner) if any(map(operators.is_real, n.outputs)))
        self.reasons |= {part.name: reason for part in floats}

    def inside(self, body: Graph) -> Assembly:
        """An empty assembly for a loop's body, which enters its weights and reasons in this one."""
        inner = copy.copy(self)
        inner.source, inner.b, inner.rounded, inner._copies = body, Builder(), {}, {}
        return inner

    def hold(self, value: Value, integers: Value) -> None:
        """Lets these integers stand for a tensor of the float graph."""
        self.rounded[value] = self._dequantized(integers, value.name)

    def integers(self, value: Value, quantization: Quantization, dtype: str) -> Value:
        """The integers that stand for a tensor with these parameters."""
        return self._integers[self._read(value, quantization, dtype)]

    def dtype_of(self, value: Value) -> str | None:
        """The dtype in which a tensor is held, if it is rounded."""
        return self._integers[self.rounded[value]].dtype if value in self.rounded else None

    def _at_boundary(
        self, value: Value, name: str, dtype: str | None, demanded: Quantization | None = None
    ) -> Value:
        """An input or an output, rounded if `io_dtype` will make it an integer of this dtype."""
        self.b.name = self.b.origin = name
        if not dtype:
            return self.rounded.get(value, value)
        if not (quantization := demanded or self.quantization(value, dtype)):
            raise Unsupported(
                f"io_dtype={self._plan.options.io_dtype!r} needs a finite range for {name!r}, and "
                "none is known. Give calibration= samples that show one, or leave io_dtype= out."
            )
        rounded = self._read(value, quantization, dtype)
        self.rounded.setdefault(value, rounded)
        return rounded

    def quantization(self, value: Value, dtype: str) -> Quantization | None:
        """The parameters that a value has in this dtype, or would be given."""
        plan, held = self._plan, self._form(self.rounded.get(value, value))
        if value.const:
            low, high = float(value.array.min(initial=0)), float(value.array.max(initial=0))
            return quantization_for(low, high, dtype) if high - low < LARGEST else None
        if not held and value in plan.states:
            held = plan.states[value], plan.target_of(value).dtype
        return (held and without_loss(*held, dtype)) or plan.quantization(value, dtype)

    def _form(self, real: Value) -> tuple[Quantization, str] | None:
        type_ = self._integers.get(real, real).type
        return (type_.quantization, type_.dtype or "") if type_.quantization else None

    def _round(self, real: Value, quantization: Quantization, dtype: str, name: str) -> Value:
        integers = self.b.quantize(real, dtype, quantization)
        if integers.const:
            self.b.nodes.pop()
        return self._dequantized(integers, name)

    def _dequantized(self, integers: Value, name: str) -> Value:
        rounded = self.b.dequantize(integers)
        self._integers[rounded] = integers
        if name:
            integers.name, rounded.name = f"{name}/{integers.dtype}", f"{name}/rounded"
        return rounded

    def _read(self, value: Value, quantization: Quantization, dtype: str) -> Value:
        """The value with these parameters, quantised or requantised if it has others so far."""
        real, key = self.rounded.get(value, value), (value, quantization, dtype)
        if self._form(real) == (quantization, dtype):
            return real
        fill = self.source.producers.get(real)
        if key not in self._copies and fill and fill.op is ops.BroadcastTo and fill.inputs[0].const:
            # A first state of a dynamic size is filled with integers, and not rounded afterwards.
            integers = self.b.redo(fill, self.integers(fill.inputs[0], quantization, dtype))
            self._copies[key] = self._dequantized(integers, value.name)
        if key not in self._copies:
            self._copies[key] = self._round(real, quantization, dtype, value.name)
        return self._copies[key]

    def _emit(self, node: Node) -> str | None:
        """Emits the node's QDQ form, or else gives the reason why it has none that is sound."""
        plan, data = self._plan, operators.data_inputs(node)
        dtype = (target := plan.target_of(node.output)).dtype
        if node.op is ops.FakeQuant:
            self.rounded[node.output] = self._as_learned(node)
            return None
        if node.output in plan.float_data:
            return self._emit_with_float_data(node)
        only_moves = node.op in operators.MOVES or node.op is ops.Concat
        is_float = self.rounded.keys().isdisjoint(data) and not operators.is_table_lookup(node)
        if only_moves and is_float:
            return _FLOAT_DATA
        last = operators.fused_activation(self.source, node, target.kernels)
        last = last if last and plan.is_integer(last) else node
        given = [found for value in data if (found := self.quantization(value, dtype))]
        result = target.fixed_output(node.op) or plan.quantization(last.output, dtype)
        if target.keeps_scale(node.op) or (node.op in operators.CLAMPS and not result):
            result = given[0] if given else None
        if result and node.op in operators.JOINS:
            given = [result] * len(data)
        lacks_weights = node.op in operators.WEIGHTED and node.inputs[1] not in plan.weights
        if not result or len(given) < len(data) or lacks_weights:
            return "no finite range was calibrated or learned"
        if _is_lopsided(node, given, result):
            return "one step of an operand would swamp the result"
        if node.op is ops.Tanh and node.output in plan.recurrent:
            if given[0].scale * 2**15 < LINEAR_TANH:
                self.rounded[node.output] = self._read(data[0], given[0], dtype)
                return None
            # The kernel takes no steps finer than those of its result.
            given = [Quantization(max(given[0].scale, result.scale))]
        inputs = [self._read(value, own, dtype) for value, own in zip(data, given)]
        inputs += node.inputs[len(data) :]
        if node.op in operators.WEIGHTED:
            inputs[1:], finest = self._weights_and_bias(node, given[0].scale, result.scale)
            result = result.replace(scales=max(result.scale, finest))
        self.b.nodes.append(node.replace(inputs=tuple(inputs)))
        if node.output in plan.float_results:
            return None
        if last is not node:
            self.b.nodes.append(last)
        for value in last.outputs:
            name = value.name or f"{last.name}/result"
            self.rounded[value] = self._round(value, result, dtype, name)
        return None

    def _emit_with_float_data(self, node: Node) -> str | None:
        """Emits a layer of which only the weights are rounded. A table is rounded later."""
        reason, data = self._plan.float_data[node.output], node.inputs[0]
        if operators.is_table_lookup(node):
            if data in self._plan.weights:
                self._weights_in_use.setdefault(data, self._plan.weights[data])
            return reason
        _, reals, given = node.inputs
        weights = self._weights_in_use.setdefault(reals, self._plan.weights[reals])
        bias = constant_like(given or Value(), np.array(self._bias(node), np.float32))
        inputs = self.rounded.get(data, data), self.b.dequantize(weights), bias
        self.b.nodes.append(node.replace(inputs=inputs))
        if reason == HYBRID:
            self.b.nodes[-1].role = "hybrid"
        else:
            self._explain(node, reason)
        return None

    def _bias(self, node: Node) -> Array:
        plan, y = self._plan, node.output
        return np.asarray(plan.biases.get(y, operators.Layer(node).bias()) - plan.drift.get(y, 0))

    def _as_learned(self, node: Node) -> Value:
        """Replaces a FakeQuant by real rounding. One of fewer than 8 bits also needs a clamp."""
        learned, (first, last) = self._plan.learned[node.output], node.attrs["levels"]
        dtype = self._plan.target.dtype
        own = learned if dtype == "int8" else shifted(learned, dtype)
        real = self._read(node.inputs[0], own, dtype)
        if last - first == 255:
            return real
        low, high = ((n - 128 - learned.zero_point) * learned.scale for n in (0, last - first))
        return self._round(self.b.clip(real, low, high), own, dtype, node.output.name)

    def _weights_and_bias(
        self, node: Node, input_scale: float, output_scale: float
    ) -> tuple[list[Value], float]:
        """The dequantised weights and bias, and the finest scale that the output can have."""
        plan, layer = self._plan, operators.Layer(node)
        dtype = (form := plan.target_of(node.output).layer_form).bias
        bias = self._bias(node)
        is_narrow = node.op is ops.Dense and layer.outputs < _NARROWEST_FOR_NEW_BIAS
        if plan.options.device == "micro" and is_narrow and not layer.bias().any():
            bias = layer.bias()
        finest = np.maximum(np.abs(bias) / _LARGEST_BIAS[dtype], output_scale * _NARROWEST_RATIO)
        weights = self._weights_in_use.get(layer.weights) or plan.weights[layer.weights]
        weights = _as_layer_takes(layer.weights, weights, finest / input_scale, form)
        self._weights_in_use[layer.weights] = weights
        grid = weights.type.quantization
        assert grid
        grid = grid.replace(scales=grid.scales * np.float32(input_scale), zero_points=0)
        integers = np.rint(bias / grid.scales.astype(np.float64)).astype(dtype)
        constants = weights, constant_like(node.inputs[2] or Value(), integers, grid)
        return list(map(self.b.dequantize, constants)), float(grid.scales.max() / _WIDEST_RATIO)


def _as_layer_takes(reals: Value, rounded: Value, least: Array, form: LayerForm) -> Value:
    """The rounded weights with no scale below `least`, and with only one if they are per-tensor."""
    grid = rounded.type.quantization
    assert grid
    if form.granularity == "tensor":
        least = np.full_like(least, least.max())
        if grid.axis is not None:
            grid = Quantization(grid.scale, grid.zero_point)
            rounded = constant_like(rounded, rounded.const or rounded.array, grid)
    if not (is_too_fine := least > grid.scales).any():
        return rounded
    grid = grid.replace(scales=np.maximum(grid.scales, least[: len(grid.scales)]))
    # Only the channels whose scale has changed are rounded afresh.
    mixed = rounded.array.astype(form.weights)
    mixed[is_too_fine] = to_integers(reals, grid, form.weights).array[is_too_fine]
    return constant_like(rounded, mixed, grid)


def _is_lopsided(node: Node, operands: list[Quantization], result: Quantization) -> bool:
    """Whether one step of an operand swamps the result, as when a mask is added to scores."""
    scales = [operand.scale for operand in operands]
    step = float(np.prod(scales)) if node.op is ops.Mul else max(scales)
    return node.op in operators.ARITHMETIC and step > _WIDEST_RATIO * result.scale
