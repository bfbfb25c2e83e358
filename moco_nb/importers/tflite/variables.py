"""What the whole model does with its resource variables."""

from __future__ import annotations

from moco_nb.importers.tflite.model import Model, Operator

_ACCESSES = ("READ_VARIABLE", "ASSIGN_VARIABLE")


class Variables:
    def __init__(self, model: Model) -> None:
        self.are_plain = True
        """No branch, loop or other op can reach a variable."""
        self.changing: set[str] = set()
        """The variables that some signature assigns."""
        callers = [o for operators in model.operators for o in operators if o.subgraphs]
        self.initialisers = {i for o in callers if o.op.name == "CALL_ONCE" for i in o.subgraphs}
        """The subgraphs that run once, before the first call."""
        regions = {i for operator in callers for i in operator.subgraphs} - self.initialisers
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
                elif operator.op.name == "ASSIGN_VARIABLE" and index not in self.initialisers:
                    self.changing.add(variable)

    @staticmethod
    def name(handle: Operator) -> str:
        parts = handle.attrs.get("container"), handle.attrs.get("shared_name") or "variable"
        return "/".join(filter(None, parts))
