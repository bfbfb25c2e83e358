"""What the whole model does with its resource variables."""

from __future__ import annotations

from moco_nb.importers.tflite.model import Model, Operator

_ACCESSES = ("READ_VARIABLE", "ASSIGN_VARIABLE")


class Variables:
    def __init__(self, model: Model) -> None:
        self.are_plain = True
        """No branch, loop or other op can reach a variable."""
        self.changing: set[str] = set()
        """The variables that some signature assigns, other than from a checkpoint."""
        self._restored: dict[int, set[str]] = {}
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
            from_checkpoint: set[int] = set()
            for operator in operators if handles else ():
                is_restore = operator.attrs.get("custom_code", "").startswith("FlexRestore")
                if is_restore or not from_checkpoint.isdisjoint(operator.inputs):
                    from_checkpoint.update(operator.outputs)
                if handles.keys().isdisjoint(operator.inputs):
                    continue
                variable = handles.get(operator.inputs[0])
                if index in regions or operator.op.name not in _ACCESSES or variable is None:
                    self.are_plain = False
                elif operator.op.name == "ASSIGN_VARIABLE" and index not in self.initialisers:
                    is_restored = operator.inputs[-1] in from_checkpoint
                    kind = self._restored.setdefault(index, set()) if is_restored else self.changing
                    kind.add(variable)

    def restores_constants(self, subgraph: int) -> bool:
        """Whether the subgraph loads a checkpoint into variables that are otherwise constants."""
        return not self._restored.get(subgraph, set()) <= self.changing

    @staticmethod
    def name(handle: Operator) -> str:
        parts = handle.attrs.get("container"), handle.attrs.get("shared_name") or "variable"
        return "/".join(filter(None, parts))
