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
from moco_nb.importers.tflite.model_file import ModelFile, Operator
from moco_nb.importers.tflite.sub_byte import saturating
from moco_nb.importers.tflite.tensors import constant_value, entry, initial_state, tensor_type
from moco_nb.importers.tflite.variables import Call, Variables
from moco_nb.ir import Array, Graph, Node, TensorType, Value
from moco_nb.ir.names import UniqueNames, bare
from moco_nb.ir.state import State, with_state

Keys = Sequence[tuple[str, int]]
"""A signature's names, each with its tensor's index."""


class Subgraphs:
    """Builds each region once, however many nodes use it."""

    def __init__(self, model: ModelFile, resized: bool) -> None:
        self.model = model
        self.resized = resized
        """Whether the user gave input shapes, which makes every inner shape stale."""
        self.is_hybrid = False
        """Whether any layer so far takes float data with quantised weights."""
        self.variables = Variables(model)
        self._regions: dict[tuple[int, Call], tuple[Graph, int]] = {}
        self._open: list[int] = []

    def region(self, index: int, call: Call) -> tuple[Graph, int]:
        """The graph, and how many nodes it has with those of its own regions."""
        if index in self._open:
            raise damaged(f"subgraph {index} calls itself")
        if len(self._open) >= limits.NESTING:
            raise LimitExceeded(f"Subgraphs are nested more than {limits.NESTING} deep.")
        if (index, call) not in self._regions:
            self._open.append(index)
            reader = SubgraphReader(self, index, call=call)
            self._regions[index, call] = reader.read(), reader.size
            self._open.pop()
        return self._regions[index, call]

    @cached_property
    def initial_values(self) -> dict[str, Value]:
        """What the initialisers assign to each resource variable."""
        values: dict[str, Value] = {}
        for index in self.variables.initialisers:
            values |= SubgraphReader(self, index).assignments(values)
        return values


class SubgraphReader:
    """Reads one subgraph, turning its reads and writes of variables into dataflow."""

    def __init__(
        self,
        subgraphs: Subgraphs,
        index: int,
        named_inputs: Collection[str] = (),
        call: Call | None = None,
    ) -> None:
        """With a `call`, the subgraph is read as a region."""
        self._subgraphs, self._model = subgraphs, subgraphs.model
        self._subgraph = self._model.subgraph(index)
        self._tensors, self._operators = self._subgraph["tensors"], self._model.operators[index]
        self._named_inputs = {bare(name) for name in named_inputs}
        self._call, self._is_initialiser = call, False
        self._handles = subgraphs.variables.accesses(index, call.handles if call else ()).handles
        self._names = UniqueNames(())
        self._values: dict[int | str, Value] = {}
        """The latest value of each tensor, by its index, and of each resource variable, by name."""
        self._inputs: list[Value] = []
        self._nodes: list[Node] = []
        self._starts: dict[str | int, tuple[Value, Array]] = {}
        """The input and first value of each state, by its variable's name or its tensor's index."""
        self.size = 0

    def read(self, input_keys: Keys = (), output_keys: Keys = ()) -> Graph:
        keys = {index: key for key, index in input_keys}
        for index in self._without_handles(self._subgraph["inputs"]):
            tensor = entry(self._tensors, index, "tensor")
            is_named = bare(tensor["name"]) in self._named_inputs
            name = self._name(index, None if is_named else keys.get(index))
            self._values[index] = Value(tensor_type(tensor), name)
            self._inputs.append(self._values[index])
        for variable in self._call.variables if self._call else ():
            self._values[variable] = Value(name=self._names.claim(variable))
            self._inputs.append(self._values[variable])
        self._add_operators()
        named, unique = self._named_outputs(output_keys), UniqueNames()
        if self._call and self._call.returns_variables:
            named += [(variable, self._values[variable]) for variable in self._call.variables]
        outputs, names = [value for _, value in named], [unique.claim(name) for name, _ in named]
        dialect = "circle" if self._model.format == "circle" else tfl.name
        graph = Graph(self._inputs, self._nodes, outputs, names, dialect=dialect)
        return self._with_state(graph) if self._starts else graph

    def assignments(self, earlier: dict[str, Value]) -> dict[str, Value]:
        """Reads an initialiser, and gives the values that it leaves in the variables."""
        self._values, self._is_initialiser = dict(earlier.items()), True
        self._add_operators()
        left = {name: value for name, value in self._values.items() if isinstance(name, str)}
        return dict(zip(left, infer(Graph((), self._nodes, left.values()).pruned()).outputs))

    def _add_operators(self) -> None:
        for operator in self._operators:
            name, inputs = operator.op.name, operator.inputs
            if not self._subgraphs.variables.are_followed:
                self._add(operator)
            elif name == "READ_VARIABLE":
                self._values[operator.outputs[0]] = self._current(self._handles[inputs[0]])
            elif name == "ASSIGN_VARIABLE":
                if not self._is_initialiser:
                    self._current(self._handles[inputs[0]])  # It is state even if never read.
                self._values[self._handles[inputs[0]]] = self._value(inputs[1])
            elif name not in ("VAR_HANDLE", "CALL_ONCE"):
                self._add(operator)

    def _without_handles(self, indices: Sequence[int]) -> list[int]:
        return [index for index in indices if index not in self._handles]

    def _named_outputs(self, keys: Keys) -> list[tuple[str, Value]]:
        """The outputs in the subgraph's order. A tensor is an output once for each of its keys."""
        unused: dict[int, list[str]] = {}
        for key, index in keys:
            unused.setdefault(index, []).append(key)
        named = []
        for index in self._without_handles(self._subgraph["outputs"]):
            value, own_keys = self._value(index), unused.get(index)
            named.append((own_keys.pop(0) if own_keys else self._tensors[index]["name"], value))
        return named + [(key, self._value(i)) for i, others in unused.items() for key in others]

    def _with_state(self, graph: Graph) -> Graph:
        states = [State(x, self._values[key], first) for key, (x, first) in self._starts.items()]
        inside = {
            start.name: key if isinstance(key, int) else None
            for key, (start, _) in self._starts.items()
            if start not in self._inputs
        }
        return with_state(graph.with_provenance(runtime_state=inside), states)

    def _name(self, index: int, name: str | None = None) -> str:
        return self._names.claim(name or self._tensors[index]["name"] or f"tensor_{index}")

    def _value(self, index: int) -> Value:
        if index in self._values:
            return self._values[index]
        tensor = entry(self._tensors, index, "tensor")
        name = self._name(index)
        if tensor["is_variable"]:
            value = self._variable_tensor(index, Value(tensor_type(tensor), name))
        elif stored := constant_value(self._tensors, index, self._model.buffer, name):
            value = stored
        else:
            raise damaged(f"tensor {name!r} has no data, and is used before any node makes it")
        self._values[index] = value
        return value

    def _variable_tensor(self, index: int, value: Value) -> Value:
        """A tensor that starts as zeros, and that an op then overwrites in place."""
        if self._call:
            self._nodes.append(Node(tfl["READ_VARIABLE"], (), (value,), name=value.name))
        else:
            zeros = initial_state(value.type, self._tensors[index]["shape"])
            self._starts[index] = value, zeros.numpy()
        return value

    def _current(self, variable: str) -> Value:
        """A resource variable's value at this point. Until it is assigned, that is an input."""
        if variable in self._values:
            return self._values[variable]
        initial = None if self._is_initialiser else self._subgraphs.initial_values.get(variable)
        if self._is_initialiser or (initial and not initial.const):
            raise Unsupported(f"The variable {variable!r} is computed when the model is loaded.")
        subgraph, index = self._subgraphs.variables.typical_tensors[variable]
        tensor = entry(self._model.subgraph(subgraph)["tensors"], index, "tensor")
        type_, name = tensor_type(tensor), self._names.claim(variable)
        if initial and initial.const and variable not in self._subgraphs.variables.changing:
            value = Value.constant(initial.const, name, type_.quantization)
        else:
            if initial and not type_.shape:  # Converters often leave this shape out.
                type_ = TensorType.of(type_.dtype, initial.shape, type_.quantization)
            first = initial.array if initial else initial_state(type_, tensor["shape"]).numpy()
            value = Value(type_, name)
            self._starts[variable] = value, first
        self._values[variable] = value
        return value

    def _add(self, operator: Operator) -> None:
        call, assigned = Call(), set[str]()
        if operator.subgraphs:
            call, assigned = self._subgraphs.variables.call(operator, self._handles)
        own_outputs = self._without_handles(operator.outputs)
        if not own_outputs and not assigned:
            return
        attrs = dict(operator.attrs)
        if operator.intermediates:
            tensors = (entry(self._tensors, i, "tensor") for i in operator.intermediates)
            attrs["intermediates"] = tuple(map(tensor_type, tensors))
        indices = self._without_handles(operator.inputs)
        inputs = [None if index == -1 else self._value(index) for index in indices]
        if inputs and inputs[0] and inputs[0].type.dtype == "float32":
            self._subgraphs.is_hybrid |= any(v and v.type.quantization for v in inputs)
        outputs = [self._output(operator, index) for index in own_outputs]
        if positions := self._overwritten(operator):
            attrs["state_inputs"] = positions
            outputs += [self._overwrite(operator.inputs[position]) for position in positions]
        for variable in call.variables:
            inputs.append(self._current(variable))
            outputs.append(Value(name=self._names.claim(f"{variable}/updated")))
            if variable in assigned:
                self._values[variable] = outputs[-1]
        regions, name = self._regions(operator, call), outputs[0].name
        node = Node(operator.op, tuple(inputs), tuple(outputs), attrs, regions, name)
        self._nodes += saturating(node, [self._tensors[i] for i in own_outputs], self._names)

    def _regions(self, operator: Operator, call: Call) -> tuple[Graph, ...]:
        calls = [call] * len(operator.subgraphs)
        if operator.op.name == "WHILE":
            calls[:1] = [call._replace(returns_variables=False)]
        regions = list(map(self._subgraphs.region, operator.subgraphs, calls))
        self.size += 1 + sum(size for _, size in regions)
        if self.size > limits.NODES:
            raise LimitExceeded(f"The model has more than {limits.NODES} nodes.")
        return tuple([graph for graph, _ in regions])

    def _overwritten(self, operator: Operator) -> tuple[int, ...]:
        """The positions of the inputs that are variable tensors, which this op updates in place."""
        if self._call or operator.op.name not in (*STATEFUL, "CUSTOM"):
            return ()
        inputs = enumerate(operator.inputs)
        return tuple(at for at, i in inputs if i != -1 and self._tensors[i]["is_variable"])

    def _overwrite(self, index: int) -> Value:
        """The variable tensor's next value, which is an extra output of the op that updates it."""
        old = self._values[index]
        if index not in self._starts and old in self._inputs:
            self._variable_tensor(index, old)
        type_ = TensorType.of(old.dtype, None, old.type.quantization)
        self._values[index] = Value(type_, self._names.claim(f"{old.name}/updated"))
        return self._values[index]

    def _output(self, operator: Operator, index: int) -> Value:
        """A new value for the tensor. Its shape is left to inference, as files hold stale ones."""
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
