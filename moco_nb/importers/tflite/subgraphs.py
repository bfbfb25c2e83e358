"""Turns subgraphs into graphs and regions.

What a model keeps between runs is never frozen. A state that the user names in `inputs=` becomes an
input, with its next value as one more output. Any other is read by a node that refuses to convert,
or stays inside the fused op that owns it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping

from moco_nb import limits
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.dialects.tfl.lower.recurrent import STATEFUL
from moco_nb.errors import LimitExceeded, UsageError
from moco_nb.formats.flatbuffer_reader import damaged
from moco_nb.importers.tflite.model import Model, Operator
from moco_nb.importers.tflite.tensors import constant, entry, initial_state, tensor_type
from moco_nb.importers.tflite.variables import Variables
from moco_nb.ir import Graph, Node, TensorType, Value
from moco_nb.ir.text import UniqueNames


class Subgraphs:
    """Builds each region once, however many nodes use it."""

    def __init__(self, model: Model, resized: bool) -> None:
        self.model = model
        self.resized = resized
        """Whether the user gave input shapes, which makes every inner shape stale."""
        self.is_hybrid = False
        """Whether any layer so far takes float data with quantised weights."""
        self.variables = Variables(model)
        self._regions: dict[int, tuple[Graph, int]] = {}
        self._open: list[int] = []

    def region(self, index: int) -> tuple[Graph, int]:
        """The graph, and how many nodes it has with those of its own regions."""
        if index in self._open:
            raise damaged(f"subgraph {index} calls itself")
        if len(self._open) >= limits.NESTING:
            raise LimitExceeded(f"Subgraphs are nested more than {limits.NESTING} deep.")
        if index not in self._regions:
            self._open.append(index)
            reader = SubgraphReader(self, index, is_region=True)
            self._regions[index] = reader.read({}, {}), reader.size
            self._open.pop()
        return self._regions[index]


class SubgraphReader:
    def __init__(
        self,
        subgraphs: Subgraphs,
        index: int,
        named_inputs: Collection[str] = (),
        is_region: bool = False,
    ) -> None:
        self._subgraphs, self._model = subgraphs, subgraphs.model
        self._subgraph = self._model.subgraph(index)
        self._tensors, self._operators = self._subgraph["tensors"], self._model.operators[index]
        self._named_inputs = {name.removesuffix(":0") for name in named_inputs}
        self._is_region = is_region
        self._uses = Counter(i for operator in self._operators for i in operator.inputs)
        self._names = UniqueNames(())
        self._values: dict[int, Value] = {}
        self._inputs: list[Value] = []
        self._nodes: list[Node] = []
        self._handles: dict[int, str] = {}
        self._states: dict[str, Value] = {}
        """The latest value of each resource variable and of each explicit state."""
        self._explicit: list[str] = []
        self.size = 0

    def read(self, input_keys: Mapping[int, str], output_keys: Mapping[int, str]) -> Graph:
        """The keys are a signature's names, by tensor index."""
        for index in self._subgraph["inputs"]:
            tensor = entry(self._tensors, index, "tensor")
            is_named = self._is_named(tensor["name"])
            name = self._name(index, None if is_named else input_keys.get(index))
            self._values[index] = Value(tensor_type(tensor), name)
            self._inputs.append(self._values[index])
        for operator in self._operators:
            if not self._add_variable_access(operator):
                self._add(operator)
        indices, unique = self._subgraph["outputs"], UniqueNames(())
        outputs = list(map(self._value, indices))
        names = [output_keys.get(i) or value.name for i, value in zip(indices, outputs)]
        outputs += [self._states[name] for name in self._explicit]
        state = {name: f"{name}/next" for name in self._explicit}
        return Graph(
            self._inputs,
            self._nodes,
            outputs,
            map(unique.claim, [*names, *state.values()]),
            dialect="circle" if self._model.format == "circle" else tfl.name,
            metadata={"state": state} if state else {},
        )

    def _is_named(self, name: str) -> bool:
        return name.removesuffix(":0") in self._named_inputs

    def _name(self, index: int, name: str | None = None) -> str:
        return self._names.claim(name or self._tensors[index]["name"] or f"tensor_{index}")

    def _value(self, index: int) -> Value:
        if index in self._values:
            return self._values[index]
        tensor = entry(self._tensors, index, "tensor")
        name, type_ = self._name(index), tensor_type(tensor)
        if tensor["is_variable"]:
            value = self._state(name, type_)
        elif data := constant(tensor, self._model.buffer(tensor["buffer"])):
            value = Value.constant(data, name, type_.quantization)
        else:
            raise damaged(f"tensor {name!r} has no data, and is used before any node makes it")
        self._values[index] = value
        return value

    def _state(self, name: str, type_: TensorType) -> Value:
        """What an earlier run left behind."""
        value = self._states[name] = Value(type_, name)
        if self._is_named(name):
            self._inputs.append(value)
            self._explicit.append(name)
        else:
            self._nodes.append(Node(tfl["READ_VARIABLE"], (), (value,), {"state": name}, (), name))
        return value

    def _add_variable_access(self, operator: Operator) -> bool:
        """Follows a resource variable from write to read, where the order of the two is plain."""
        variables, name = self._subgraphs.variables, operator.op.name
        if not variables.are_plain or self._is_region:
            return False
        if name == "VAR_HANDLE":
            self._handles |= dict.fromkeys(operator.outputs, variables.name(operator))
        elif name == "ASSIGN_VARIABLE" and len(operator.inputs) == 2:
            self._states[self._variable(operator)] = self._value(operator.inputs[1])
        elif name == "READ_VARIABLE" and len(operator.inputs) == len(operator.outputs) == 1:
            variable, (index,) = self._variable(operator), operator.outputs
            type_ = tensor_type(entry(self._tensors, index, "tensor"))
            if variable not in self._states and (data := variables.unchanging(variable)):
                self._states[variable] = Value.constant(data, variable, type_.quantization)
            self._values[index] = self._states.get(variable) or self._state(variable, type_)
        else:
            return False
        return True

    def _variable(self, operator: Operator) -> str:
        if operator.inputs[0] not in self._handles:
            raise damaged(f"a {operator.op.name} has no variable")
        return self._handles[operator.inputs[0]]

    def _add(self, operator: Operator) -> None:
        if not operator.outputs:
            return
        attrs = dict(operator.attrs)
        owned = self._owned_states(operator)
        explicit = [i for i in owned if self._is_named(self._tensors[i]["name"])]
        if owned and not explicit:
            attrs["variable_inputs"] = tuple(map(operator.inputs.index, owned))
            for index in owned:
                type_ = tensor_type(self._tensors[index])
                zeros = initial_state(type_, self._tensors[index]["shape"])
                self._values[index] = Value.constant(zeros, self._name(index), type_.quantization)
        elif explicit != owned:
            names = ", ".join(repr(self._tensors[index]["name"]) for index in owned)
            raise UsageError(f"Name all of the states {names} in inputs=, or none of them.")
        if operator.intermediates:
            tensors = (entry(self._tensors, i, "tensor") for i in operator.intermediates)
            attrs["intermediates"] = tuple(map(tensor_type, tensors))
        inputs = tuple([None if i == -1 else self._value(i) for i in operator.inputs])
        if inputs and inputs[0] and inputs[0].dtype == "float32":
            self._subgraphs.is_hybrid |= any(v and v.type.quantization for v in inputs)
        outputs = [self._output(operator, index) for index in operator.outputs]
        for state in map(self._value, explicit):
            outputs.append(Value(state.type, self._names.claim(f"{state.name}/next")))
            self._states[state.name] = outputs[-1]
        self._nodes.append(
            Node(
                operator.op, inputs, tuple(outputs), attrs, self._regions(operator), outputs[0].name
            )
        )

    def _regions(self, operator: Operator) -> tuple[Graph, ...]:
        regions = list(map(self._subgraphs.region, operator.subgraphs))
        self.size += 1 + sum(size for _, size in regions)
        if self.size > limits.NODES:
            raise LimitExceeded(f"The model has more than {limits.NODES} nodes.")
        return tuple([graph for graph, _ in regions])

    def _owned_states(self, operator: Operator) -> list[int]:
        """The variable tensors that this op alone reads and writes."""
        if self._is_region or operator.op.name not in (*STATEFUL, "CUSTOM"):
            return []
        return [
            index
            for index in operator.inputs
            if index != -1 and self._uses[index] == 1 and index not in self._values
            if entry(self._tensors, index, "tensor")["is_variable"]
        ]

    def _output(self, operator: Operator, index: int) -> Value:
        """The runtimes work out inner shapes afresh, so files often hold stale ones."""
        type_ = tensor_type(entry(self._tensors, index, "tensor"))
        shape = type_.shape
        is_inferred = operator.op.lowering and operator.op.name != "CUSTOM"
        if is_inferred or not (shape or self._tensors[index]["has_rank"]):
            shape = None
        elif shape and self._subgraphs.resized:
            shape = TensorType(None, [None] * len(shape)).shape
        value = Value(TensorType.of(type_.dtype, shape, type_.quantization), self._name(index))
        self._values[index] = value
        return value
