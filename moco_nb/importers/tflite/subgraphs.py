"""Turns subgraphs into graphs and regions, with what the runtime keeps between calls as state."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

from moco_nb import limits
from moco_nb.canonical import infer
from moco_nb.canonical.lowerings.tables import table_constant
from moco_nb.dialects.stablehlo.dialect import SHAPED
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.dialects.tfl.lower.recurrent import STATEFUL
from moco_nb.errors import Unsupported
from moco_nb.formats.flatbuffer_reader import damaged
from moco_nb.importers import check_nesting, check_size
from moco_nb.importers.tflite.model_file import ModelFile, Operator
from moco_nb.importers.tflite.sub_byte import saturating
from moco_nb.importers.tflite.tensors import constant_value, entry, initial_state, tensor_type
from moco_nb.ir import Array, Constant, Graph, Node, TensorType, Value
from moco_nb.ir.names import UniqueNames, bare
from moco_nb.ir.state import State, with_state
from moco_nb.ir.types import UNKNOWN

Use = Literal["read", "assign", "restore"]
Arguments = tuple[tuple[int, str], ...]
"""The position of each argument that is a handle, with its variable."""
Keys = Sequence[tuple[str, int]]
"""A signature's names, each with its tensor's index."""
_SHAPED_BY_THE_FILE = {
    "CUSTOM",
    *[f"STABLEHLO_{n.upper()}" for n in (*SHAPED, "rng_bit_generator")],
}


class Call(NamedTuple):
    """How variables pass through a branch or a loop: as values, in place of their handles."""

    handles: Arguments = ()
    variables: tuple[str, ...] = ()
    """The variables whose values are extra arguments."""
    returns_variables: bool = False
    """Whether their values are extra results too, as they are of all but a loop's condition."""


class Accesses(NamedTuple):
    """What a subgraph does with variables, with all that it calls."""

    handles: dict[int, str]
    """The variable that each resource tensor stands for, by the tensor's index."""
    uses: dict[tuple[str, Use], None]
    """Each variable with each way in which it is used, in order. A restore loads a checkpoint."""

    def variables(self, *kinds: Use) -> set[str]:
        """The variables that it uses in any of these ways."""
        return {variable for variable, kind in self.uses if kind in kinds}


class _ChosenAtRunTime(Exception):
    """A handle goes somewhere that it cannot be followed."""


def _handle_arguments(operator: Operator, handles: Mapping[int, str]) -> Arguments:
    """The variables whose handles an op passes to its subgraphs, by their parameters' positions."""
    arguments = operator.inputs[operator.op.name == "IF" :]
    return tuple((position, handles[i]) for position, i in enumerate(arguments) if i in handles)


class Variables:
    """Finds which variable each resource handle stands for, and which variables ever change."""

    def __init__(self, model: ModelFile) -> None:
        self._model = model
        self._found: dict[tuple[int, Arguments], Accesses] = {}
        self._depth = 0
        self.typical_tensors: dict[str, tuple[int, int]] = {}
        """For each variable, the subgraph and index of a tensor that has its type."""
        operators = [operator for listed in model.operators for operator in listed]
        once = [operator for operator in operators if operator.op.name == "CALL_ONCE"]
        self.initialisers = sorted({index for operator in once for index in operator.subgraphs})
        """The subgraphs that run once, before the first call."""
        self.are_followed = any(operator.op.name == "VAR_HANDLE" for operator in operators)
        """Whether there are variables, and it is known which one each handle stands for."""
        called = {index for operator in operators for index in operator.subgraphs}
        signed = {0, *(table["subgraph_index"] for table in model.root["signature_defs"])}
        self.changing: set[str] = set()
        """The variables that some signature assigns, other than from a checkpoint."""
        try:
            for index in sorted(signed | (set(range(len(model.operators))) - called)):
                self.changing |= self.accesses(index, ()).variables("assign")
            for index in self.initialisers:
                self.accesses(index, ())
        except _ChosenAtRunTime:
            self.are_followed = False

    def restores_constants(self, subgraph: int) -> bool:
        """Whether the subgraph loads a checkpoint into variables that are otherwise constants."""
        return not self.accesses(subgraph, ()).variables("restore") <= self.changing

    def accesses(self, subgraph: int, arguments: Arguments) -> Accesses:
        """`arguments` says which of the subgraph's parameters are handles."""
        if not self.are_followed:
            return Accesses({}, {})
        if (key := (subgraph, arguments)) not in self._found:
            if self._depth > limits.NESTING or len(self._found) > limits.NODES:
                raise _ChosenAtRunTime
            self._depth += 1
            self._found[key] = self._follow(subgraph, arguments)
            self._depth -= 1
        return self._found[key]

    def call(self, operator: Operator, handles: Mapping[int, str]) -> tuple[Call, set[str]]:
        """How an op passes variables to its subgraphs, and which of them it may assign."""
        arguments = _handle_arguments(operator, handles)
        uses = [use for index in operator.subgraphs for use in self.accesses(index, arguments).uses]
        call = Call(arguments, tuple(dict(uses)), returns_variables=True)
        return call, {variable for variable, kind in uses if kind != "read"}

    def _follow(self, subgraph: int, arguments: Arguments) -> Accesses:
        parameters = enumerate(self._model.subgraph(subgraph)["inputs"])
        given, from_checkpoint = dict(arguments), set[int]()
        found = Accesses({i: given[at] for at, i in parameters if at in given}, {})
        for operator in self._model.operators[subgraph]:
            name, inputs = operator.op.name, operator.inputs
            is_restore = operator.attrs.get("custom_code", "").startswith("FlexRestore")
            if is_restore or not from_checkpoint.isdisjoint(inputs):
                from_checkpoint.update(operator.outputs)
            if name == "VAR_HANDLE":
                found.handles.update(dict.fromkeys(operator.outputs, _name(operator)))
            elif name in ("READ_VARIABLE", "ASSIGN_VARIABLE"):
                tensors, is_assignment = (*inputs, *operator.outputs), name == "ASSIGN_VARIABLE"
                if (len(inputs), len(tensors)) != (1 + is_assignment, 2):
                    raise damaged(f"a {name} has the wrong number of tensors")
                if inputs[0] not in found.handles:
                    raise _ChosenAtRunTime
                variable = found.handles[inputs[0]]
                self.typical_tensors.setdefault(variable, (subgraph, tensors[1]))
                write: Use = "restore" if tensors[1] in from_checkpoint else "assign"
                found.uses[variable, write if is_assignment else "read"] = None
            elif operator.subgraphs and name != "CALL_ONCE":
                self._follow_call(operator, found)
            elif not found.handles.keys().isdisjoint(inputs):
                raise _ChosenAtRunTime
        return found

    def _follow_call(self, operator: Operator, found: Accesses) -> None:
        """Every branch must give back the same handles, and a loop those that it was given."""
        arguments, is_loop = _handle_arguments(operator, found.handles), operator.op.name == "WHILE"
        returned = [dict(arguments)] if is_loop else []
        for position, subgraph in enumerate(operator.subgraphs):
            inner = self.accesses(subgraph, arguments)
            found.uses.update(inner.uses)
            if position or not is_loop:
                results = enumerate(self._model.subgraph(subgraph)["outputs"])
                returned.append({at: inner.handles[i] for at, i in results if i in inner.handles})
            elif inner.variables("assign", "restore"):  # A loop's condition cannot give them back.
                raise _ChosenAtRunTime
        if any(handles != returned[0] for handles in returned):
            raise _ChosenAtRunTime
        outputs = enumerate(operator.outputs)
        found.handles.update({i: returned[0][at] for at, i in outputs if at in returned[0]})


def _name(handle: Operator) -> str:
    parts = handle.attrs.get("container"), handle.attrs.get("shared_name") or "variable"
    return "/".join(filter(None, parts))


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
        check_nesting(len(self._open) + 1)
        if (index, call) not in self._regions:
            self._open.append(index)
            reader = SubgraphReader(self, index, call=call)
            self._regions[index, call] = reader.read(), reader.size
            self._open.pop()
        return self._regions[index, call]

    @cached_property
    def are_lists_lowered(self) -> bool:
        """Whether every Flex op on lists has a lowering. Otherwise they all stay as they are."""
        from moco_nb.dialects.tf import lower, tf  # noqa: F401  (Most models have no lists.)

        for index, operators in enumerate(self.model.operators):
            tensors = self.model.subgraph(index)["tensors"]
            for operator in operators:
                ends = [i for i in (*operator.inputs, *operator.outputs) if i >= 0]
                code = operator.attrs.get("custom_code", "").removeprefix("Flex")
                is_known = operator.subgraphs or (
                    code.startswith("TensorList") and tf[code].lowering
                )
                if not is_known and any(
                    entry(tensors, i, "tensor")["type"] == "variant" for i in ends
                ):
                    return False
        return True

    @cached_property
    def tables(self) -> dict[int, Constant]:
        """By its number, each hash table that is filled from constants. It is filled only once."""
        found: dict[int, Constant] = {}
        for index in self.variables.initialisers:
            tensors, operators = self.model.subgraph(index)["tensors"], self.model.operators[index]
            numbers = {i: o.attrs.get("table_id") for o in operators for i in o.outputs}
            for operator in operators:
                if operator.op.name == "HASHTABLE_IMPORT" and len(operator.inputs) == 3:
                    handle, *given = operator.inputs
                    keys, values = (
                        constant_value(tensors, i, self.model.buffer, "") for i in given
                    )
                    if keys and values and (number := numbers.get(handle)) is not None:
                        found.setdefault(number, table_constant(keys.array, values.array))
        return found

    @cached_property
    def initial_values(self) -> dict[str, Value]:
        """What the initialisers assign to each resource variable."""
        values: dict[str, Value] = {}
        for index in self.variables.initialisers:
            values |= SubgraphReader(self, index).assignments(values)
        return values


class SubgraphReader:
    """Reads one subgraph, turning its reads and writes of variables into dataflow."""

    def __init__(self, subgraphs: Subgraphs, index: int, call: Call | None = None) -> None:
        """With a `call`, the subgraph is read as a region."""
        self._subgraphs, self._model = subgraphs, subgraphs.model
        self._subgraph = self._model.subgraph(index)
        self._tensors, self._operators = self._subgraph["tensors"], self._model.operators[index]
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

    def read(self, inputs: Keys = (), outputs: Keys = (), cuts: Iterable[str] = ()) -> Graph:
        """An input goes by its signature's key, unless `cuts` calls it by its tensor's name."""
        keys, asked = {index: key for key, index in inputs}, set(map(bare, cuts))
        for index in self._without_handles(self._subgraph["inputs"]):
            tensor = entry(self._tensors, index, "tensor")
            name = self._name(index, None if bare(tensor["name"]) in asked else keys.get(index))
            self._values[index] = Value(tensor_type(tensor), name)
            self._inputs.append(self._values[index])
        for variable in self._call.variables if self._call else ():
            self._values[variable] = Value(name=self._names.claim(variable))
            self._inputs.append(self._values[variable])
        self._add_operators()
        named, unique = self._named_outputs(outputs), UniqueNames()
        if self._call and self._call.returns_variables:
            named += [(variable, self._values[variable]) for variable in self._call.variables]
        results, names = [value for _, value in named], [unique.claim(name) for name, _ in named]
        dialect = "circle" if self._model.format == "circle" else tfl.name
        graph = Graph(self._inputs, self._nodes, results, names, dialect=dialect)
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
        states, inside = [], {}
        for key, (start, first) in self._starts.items():
            states.append(State(start, self._values[key], first))
            if start not in self._inputs:
                inside[start.name] = key if isinstance(key, int) else None
        return with_state(graph.with_provenance(runtime_state=inside), states)

    def _name(self, index: int, name: str | None = None) -> str:
        return self._names.claim(name or self._tensors[index]["name"] or f"tensor_{index}")

    def _value(self, index: int) -> Value:
        if index not in self._values:
            tensor, name = entry(self._tensors, index, "tensor"), self._name(index)
            if tensor["is_variable"]:
                self._values[index] = self._variable_tensor(index, Value(tensor_type(tensor), name))
            elif stored := constant_value(self._tensors, index, self._model.buffer, name):
                self._values[index] = stored
            else:
                raise damaged(f"tensor {name!r} has no data, and is used before any node makes it")
        return self._values[index]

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
        if operator.op.name == "HASHTABLE" and (
            table := self._subgraphs.tables.get(attrs["table_id"])
        ):
            self._values[own_outputs[0]] = Value.constant(table, self._name(own_outputs[0]))
            return
        if operator.subgraphs and any(map(self._is_list, (*operator.inputs, *own_outputs))):
            attrs["has_lists"] = True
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

    def _is_list(self, index: int) -> bool:
        """Whether it is one of TensorFlow's lists, which are inferred as the tensors they hold."""
        is_variant = index >= 0 and entry(self._tensors, index, "tensor")["type"] == "variant"
        return is_variant and self._subgraphs.are_lists_lowered

    def _regions(self, operator: Operator, call: Call) -> tuple[Graph, ...]:
        calls = [call] * len(operator.subgraphs)
        if operator.op.name == "WHILE":
            calls[:1] = [call._replace(returns_variables=False)]
        regions = list(map(self._subgraphs.region, operator.subgraphs, calls))
        self.size += 1 + sum(size for _, size in regions)
        check_size(self.size)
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
        type_, name = UNKNOWN if self._is_list(index) else type_, operator.op.name
        shape = type_.shape
        is_inferred = operator.op.lowering and name not in _SHAPED_BY_THE_FILE
        if name == "CUSTOM" and shape == ():  # Converters give the results of stubs no shape.
            is_inferred = tfl[operator.attrs["custom_code"]].lowering
        if is_inferred or not (shape or self._tensors[index]["has_rank"]):
            shape = None
        elif shape and self._subgraphs.resized:
            shape = TensorType(None, [None] * len(shape)).shape
        value = Value(TensorType.of(type_.dtype, shape, type_.quantization), self._name(index))
        self._values[index] = value
        return value
