"""What the whole model does with its resource variables."""

from __future__ import annotations

from moco_nb.importers.tflite.model import Model, Operator
from moco_nb.importers.tflite.tensors import constant, entry
from moco_nb.ir import Constant

_ACCESSES = ("READ_VARIABLE", "ASSIGN_VARIABLE")


class Variables:
    def __init__(self, model: Model) -> None:
        self._model = model
        self.are_plain = True
        """No branch, loop or other op can reach a variable."""
        self._changing: set[str] = set()
        self._initial: dict[str, tuple[int, int]] = {}
        callers = [o for operators in model.operators for o in operators if o.subgraphs]
        initialisers = {i for o in callers if o.op.name == "CALL_ONCE" for i in o.subgraphs}
        regions = {index for operator in callers for index in operator.subgraphs} - initialisers
        for index, operators in enumerate(model.operators):
            handles = {
                tensor: self.name(o)
                for o in operators
                if o.op.name == "VAR_HANDLE"
                for tensor in o.outputs
            }
            for operator in operators if handles else ():
                if handles.keys().isdisjoint(operator.inputs):
                    continue
                variable = handles.get(operator.inputs[0])
                if index in regions or operator.op.name not in _ACCESSES or variable is None:
                    self.are_plain = False
                elif operator.op.name == "ASSIGN_VARIABLE" and index in initialisers:
                    self._initial[variable] = index, operator.inputs[-1]
                elif operator.op.name == "ASSIGN_VARIABLE":
                    self._changing.add(variable)

    @staticmethod
    def name(handle: Operator) -> str:
        parts = handle.attrs.get("container"), handle.attrs.get("shared_name") or "variable"
        return "/".join(filter(None, parts))

    def unchanging(self, variable: str) -> Constant | None:
        """The value of a variable that is given a constant at the start, and nothing later."""
        if variable in self._changing or variable not in self._initial:
            return None
        subgraph, index = self._initial[variable]
        tensor = entry(self._model.subgraph(subgraph)["tensors"], index, "tensor")
        return constant(tensor, self._model.buffer(tensor["buffer"]))
