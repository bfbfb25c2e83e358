"""Turns subgraphs into graphs and regions, with what the runtime keeps between calls as state."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property

from moco_nb import limits
from moco_nb.canonical import infer
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.dialects.tfl.lower.recurrent import STATEFUL
from moco_nb.errors import LimitExceeded, Unsupported
from moco_nb.formats.flatbuffer_reader import damaged
from moco_nb.importers.tflite.model import Model, Operator
from moco_nb.importers.tflite.tensors import constant, entry, initial_state, tensor_type
from moco_nb.importers.tflite.variables import Variables
from moco_nb.ir import Array, Graph, Node, TensorType, Value
from moco_nb.ir.state import State, with_state
from moco_nb.ir.text import UniqueNames

Keys = Sequence[tuple[str, int]]
"""A signature's names, each with its tensor's index."""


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
            self._regions[index] = reader.read(), reader.size
            self._open.pop()
        return self._regions[index]

    @cached_property
    def initial_values(self) -> dict[str, Value]:
        """What the initialisers assign to each resource variable."""
        values: dict[str, Value] = {}
        for index in sorted(self.variables.initialisers):
            values |= SubgraphReader(self, index).assignments(values)
        return values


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
        self._names = UniqueNames(())
        self._values: dict[int, Value] = {}
        self._inputs: list[Value] = []
        self._nodes: list[Node] = []
        self._handles: dict[int, str] = {}
        self._variables: dict[str, Value] = {}
        """The latest value of each resource variable."""
        self._starts: dict[str | int, tuple[Value, Array]] = {}
        """The input and first value of each state, by its variable's name or its tensor's index."""
        self.size = 0

    def read(self, input_keys: Keys = (), output_keys: Keys = ()) -> Graph:
        keys = {index: key for key, index in input_keys}
        for index in self._subgraph["inputs"]:
            tensor = entry(self._tensors, index, "tensor")
            is_named = self._is_named(tensor["name"])
            name = self._name(index, None if is_named else keys.get(index))
            self._values[index] = Value(tensor_type(tensor), name)
            self._inputs.append(self._values[index])
        self._add_operators()
        named, unique = self._named_outputs(output_keys), UniqueNames()
        graph = Graph(
            self._inputs,
            self._nodes,
            [value for _, value in named],
            [unique.claim(name) for name, _ in named],
            dialect="circle" if self._model.format == "circle" else tfl.name,
        )
        return self._with_state(graph) if self._starts else graph

    def assignments(self, earlier: dict[str, Value]) -> dict[str, Value]:
        """Reads an initialiser, and gives the values that it leaves in the variables."""
        self._variables = dict(earlier)
        self._add_operators(is_initialiser=True)
        graph = infer(Graph((), self._nodes, self._variables.values()).pruned())
        return dict(zip(self._variables, graph.outputs))

    def _add_operators(self, is_initialiser: bool = False) -> None:
        for operator in self._operators:
            if not self._add_variable_access(operator, is_initialiser):
                self._add(operator)

    def _named_outputs(self, keys: Keys) -> list[tuple[str, Value]]:
        """The outputs in the subgraph's order. A tensor is an output once for each of its keys."""
        unused: dict[int, list[str]] = {}
        for key, index in keys:
            unused.setdefault(index, []).append(key)
        named = []
        for index in self._subgraph["outputs"]:
            value, own_keys = self._value(index), unused.get(index)
            named.append((own_keys.pop(0) if own_keys else self._tensors[index]["name"], value))
        return named + [(key, self._value(i)) for i, others in unused.items() for key in others]

    def _with_state(self, graph: Graph) -> Graph:
        states = [
            State(start, self._values[key] if isinstance(key, int) else self._variables[key], first)
            for key, (start, first) in self._starts.items()
        ]
        inside = {
            start.name: key if isinstance(key, int) else None
            for key, (start, _) in self._starts.items()
            if start not in self._inputs
        }
        return with_state(graph.replace(metadata={"runtime_state": inside}), states)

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
            value = self._variable_tensor(index, Value(type_, name))
        elif data := constant(tensor, self._model.buffer(tensor["buffer"])):
            value = Value.constant(data, name, type_.quantization)
        else:
            raise damaged(f"tensor {name!r} has no data, and is used before any node makes it")
        self._values[index] = value
        return value

    def _variable_tensor(self, index: int, value: Value) -> Value:
        """A tensor that starts as zeros, and that an op then overwrites in place."""
        if self._is_region:
            self._nodes.append(Node(tfl["READ_VARIABLE"], (), (value,), name=value.name))
        else:
            zeros = initial_state(value.type, self._tensors[index]["shape"])
            self._starts[index] = value, zeros.numpy()
        return value

    def _add_variable_access(self, operator: Operator, is_initialiser: bool) -> bool:
        """Follows a resource variable from write to read, where the order of the two is plain."""
        variables, name = self._subgraphs.variables, operator.op.name
        if not variables.are_plain or self._is_region:
            return False
        if name == "VAR_HANDLE":
            self._handles |= dict.fromkeys(operator.outputs, variables.name(operator))
        elif name == "ASSIGN_VARIABLE" and len(operator.inputs) == 2:
            variable, index = self._variable(operator), operator.inputs[1]
            if variable not in self._variables and not is_initialiser:
                self._start(variable, index)
            self._variables[variable] = self._value(index)
        elif name == "READ_VARIABLE" and len(operator.inputs) == len(operator.outputs) == 1:
            variable, (index,) = self._variable(operator), operator.outputs
            if variable not in self._variables:
                if is_initialiser:
                    raise damaged(f"the variable {variable!r} is read before it has a value")
                self._variables[variable] = self._start(variable, index)
            self._values[index] = self._variables[variable]
        else:
            return False
        return True

    def _start(self, variable: str, index: int) -> Value:
        """A resource variable as the call finds it. The tensor at `index` has its type."""
        tensor = entry(self._tensors, index, "tensor")
        type_, initial = tensor_type(tensor), self._subgraphs.initial_values.get(variable)
        if initial and not initial.const:
            raise Unsupported(f"The variable {variable!r} is computed when the model is loaded.")
        name = self._names.claim(variable)
        if initial and initial.const and variable not in self._subgraphs.variables.changing:
            return Value.constant(initial.const, name, type_.quantization)
        if initial and not type_.shape:  # converters often leave such a tensor's shape out
            type_ = TensorType.of(type_.dtype, initial.shape, type_.quantization)
        first = initial.array if initial else initial_state(type_, tensor["shape"]).numpy()
        self._starts[variable] = (start := Value(type_, name)), first
        return start

    def _variable(self, operator: Operator) -> str:
        if operator.inputs[0] not in self._handles:
            raise damaged(f"a {operator.op.name} has no variable")
        return self._handles[operator.inputs[0]]

    def _add(self, operator: Operator) -> None:
        if not operator.outputs:
            return
        attrs = dict(operator.attrs)
        if operator.intermediates:
            tensors = (entry(self._tensors, i, "tensor") for i in operator.intermediates)
            attrs["intermediates"] = tuple(map(tensor_type, tensors))
        inputs = tuple([None if i == -1 else self._value(i) for i in operator.inputs])
        if inputs and inputs[0] and inputs[0].dtype == "float32":
            self._subgraphs.is_hybrid |= any(v and v.type.quantization for v in inputs)
        outputs = [self._output(operator, index) for index in operator.outputs]
        if positions := self._overwritten(operator):
            attrs["state_inputs"] = positions
            outputs += [self._overwrite(operator.inputs[position]) for position in positions]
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

    def _overwritten(self, operator: Operator) -> tuple[int, ...]:
        """The positions of the inputs that are variable tensors, which this op updates in place."""
        if self._is_region or operator.op.name not in (*STATEFUL, "CUSTOM"):
            return ()
        return tuple(
            position
            for position, index in enumerate(operator.inputs)
            if index != -1 and self._tensors[index]["is_variable"]
        )

    def _overwrite(self, index: int) -> Value:
        """The variable tensor's next value, which is an extra output of the op that updates it."""
        old = self._values[index]
        if index not in self._starts and old in self._inputs:
            self._variable_tensor(index, old)
        type_ = TensorType.of(old.dtype, None, old.type.quantization)
        self._values[index] = Value(type_, self._names.claim(f"{old.name}/updated"))
        return self._values[index]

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
