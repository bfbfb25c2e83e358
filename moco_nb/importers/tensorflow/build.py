"""Makes IR nodes from definitions: calls are inlined, and other bodies become regions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from moco_nb.dialects.tf import tf
from moco_nb.dialects.tf.lower.control import forwarded
from moco_nb.errors import InvalidModel, Unsupported, UsageError
from moco_nb.importers import check_nesting, check_size
from moco_nb.importers.tensorflow.dataflow import Body, Definition, Tensor, tensor_name
from moco_nb.importers.tensorflow.scopes import CALLS
from moco_nb.ir import Constant, Graph, Node, Value
from moco_nb.ir.names import UniqueNames, bare
from moco_nb.ir.types import UNKNOWN

Weights: TypeAlias = Mapping[str, Callable[[], Any]]
"""Reads a variable's array or a table's constant, by the name of its node."""

PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
_INDICES_AT = {
    "TensorArrayGatherV3": 1,
    "TensorArrayScatterV3": 1,
    "TensorListGather": 1,
    "TensorListScatterIntoExistingList": 2,
}
"""For each op that gathers from a list or scatters into one, which input holds the indices."""


class GraphBuilder:
    """Collects the nodes of one graph, giving each a name that is not among the `reserved`."""

    def __init__(self, reserved: Iterable[str], weights: Weights) -> None:
        self.nodes: list[Node] = []
        self.placeholders: list[Value] = []
        self.variables: list[Value] = []
        """The constants that are really the first values of variables."""
        self._weights = weights
        self._reserved = set(reserved)
        self._names = UniqueNames(self._reserved)
        self._flows: set[Value] = set()
        """The flow tensors of TensorArrays. Each is declared a float, but here holds the list."""
        self._ranges: dict[Value, tuple[Value, ...]] = {}
        self._depth = self._size = 0

    def run(self, body: Body, arguments: Sequence[Value], caller: str = "") -> list[Value]:
        """Emits the body's nodes. `caller` tells apart the copies of one function's."""
        self._size += len(body.steps)
        check_size(self._size)
        values: dict[Tensor, Value] = dict(zip(body.parameters, arguments))
        for step in body.steps:
            name = self._fresh_name(step.name, caller) if caller else step.name
            inputs = _read(values, step.inputs)
            outputs = self._emit(step, name, inputs, name if body.function else caller)
            for index, value in enumerate(outputs):
                values[step.name, index] = value
        return list(_read(values, body.results))

    def _fresh_name(self, name: str, caller: str) -> str:
        name = self._names.claim(f"{caller}/{name}" if name in self._reserved else name)
        self._reserved.add(name)
        return name

    def _emit(
        self, step: Definition, name: str, inputs: tuple[Value, ...], caller: str
    ) -> Sequence[Value]:
        op = step.op
        if op == "Const":
            return [Value.constant(step.attrs["value"], name)]
        if not caller and name in self._weights:
            data = self._weights[name]()
            self.variables.append(
                Value.constant(data if isinstance(data, Constant) else np.asarray(data), name)
            )
            return self.variables[-1:]
        if op in PLACEHOLDERS:
            if self._depth:
                raise UsageError(f"{name!r} is inside a loop, so it cannot be an input.")
            self.placeholders.append(Value(step.types[0], name))
            return self.placeholders[-1:]
        if op in CALLS:
            results = self.run(step.bodies[0], inputs, name)
            return [self._rename(result, name, index) for index, result in enumerate(results)]
        if op == "NoOp":
            return ()
        arguments = inputs[1:] if op.endswith(("If", "Case")) else inputs
        regions = tuple([self._region(body, arguments, name, caller) for body in step.bodies])
        outputs = tuple([Value(t, tensor_name(name, i)) for i, t in enumerate(step.types)])
        attrs = step.attrs
        if op == "XlaCallModule":
            regions, attrs = (_program_of(attrs),), {}
        elif op in _INDICES_AT and self._counts_up(inputs[_INDICES_AT[op]]):
            attrs = {**attrs, "is_range": True}
        elif op == "Range":
            self._ranges[outputs[0]] = inputs
        if Constant in map(type, attrs.values()):
            attrs = {k: v.numpy() if isinstance(v, Constant) else v for k, v in attrs.items()}
        self._add(Node(tf[op], inputs, outputs, attrs, regions, name))
        return outputs

    def _counts_up(self, indices: Value) -> bool:
        """Whether they are 0, 1, 2..., which need no gather or scatter even at a dynamic size."""
        start_and_step = self._ranges.get(indices, ())[::2]
        return [x.item for x in start_and_step if x.const and x.const.size == 1] == [0, 1]

    def _add(self, node: Node) -> None:
        self.nodes.append(node)
        if node.op.name.startswith("TensorArray"):
            self._flows.update(value for value in node.outputs if value.type is UNKNOWN)
        elif self._flows:
            results = zip(node.outputs, node.regions[-1].outputs) if node.regions else ()
            for value, source in (*forwarded(node), *results):
                if source in self._flows:
                    value.type = UNKNOWN
                    self._flows.add(value)

    def _rename(self, result: Value, call: str, index: int) -> Value:
        """A call's output keeps its name, which signatures and users refer to."""
        value = Value(UNKNOWN, tensor_name(call, index))
        self._add(Node(tf["Identity"], (result,), (value,), name=value.name))
        return value

    def _region(self, body: Body, arguments: Sequence[Value], node: str, caller: str) -> Graph:
        outer, self.nodes = self.nodes, []
        names = (tensor_name(bare(name), index) for name, index in body.parameters)
        parameters = [Value(UNKNOWN, name) for name in names]
        self._flows.update(p for p, given in zip(parameters, arguments) if given in self._flows)
        self._depth += 1
        check_nesting(self._depth)
        results = self.run(body, parameters, node if body.function else caller)
        self._depth -= 1
        region = Graph(parameters, self.nodes, results, name=body.function, dialect="tf")
        self.nodes = outer
        return region


def _program_of(attrs: Mapping[str, Any]) -> Graph:
    """The module of an XlaCallModule. Its inputs take their sizes from the node's."""
    from moco_nb.dialects.stablehlo.reader import read_module  # It needs jaxlib.

    if attrs["dim_args_spec"] or attrs["function_list"]:
        raise Unsupported(
            "The JAX program calls TensorFlow, or was exported before 2024. Export it again "
            "with JAX alone."
        )
    return read_module(attrs["module"].encode(errors="surrogateescape"), attrs["platforms"])


def _read(values: Mapping[Tensor, Value], tensors: Sequence[Tensor]) -> tuple[Value, ...]:
    try:
        return tuple([values[tensor] for tensor in tensors])
    except KeyError as error:
        name = tensor_name(*error.args[0])
        raise InvalidModel(f"{name!r} is read outside its own loop or branch.") from None
