"""From Canonical to the ONNX dialect, in the forms that onnxruntime runs fastest."""

from __future__ import annotations

import weakref
from importlib import import_module

from moco_nb.canonical import ops
from moco_nb.ir import Graph, Node
from moco_nb.ir.dtypes import FLOATS
from moco_nb.rewrite import Legalizer, Log, Match, Replacement, Rule
from moco_nb.targets.onnx.site import WRITERS, Site, Target, Writer

OPSETS = range(13, 29)
DEFAULT_OPSET = 18

# An op's rules are tried in the order of these modules.
for _module in (
    "kernels",
    "fusions",
    "elementwise",
    "bits",
    "movement",
    "indexing",
    "spatial",
    "layers",
    "quantization",
    "control",
):
    import_module(f"{__name__}.{_module}")


class OnnxLegalizer(Legalizer):
    """The graph that it gives has the opset that it chose."""

    def __init__(self, opset: int | None, is_dynamic: bool) -> None:
        super().__init__("legalize", "Turns Canonical ops into ONNX's.", "onnx")
        self._asked, self._target = opset, Target(opset or DEFAULT_OPSET, is_dynamic, {})
        for roots, writer in WRITERS:
            self.rule(*roots)(self._bind(writer))

    def _bind(self, writer: Writer) -> Rule:
        legalizer = weakref.proxy(self)  # a cycle would keep the weights in `_target` alive

        def rule(m: Match) -> Replacement:
            return writer(Site(m, legalizer._target), *m.inputs, **m.attrs)

        rule.__name__ = writer.__name__
        return rule

    def run(self, graph: Graph, log: Log) -> Graph:
        if self._asked is None and not graph.ops.isdisjoint((*_CONVERSIONS, ops.Bitcast)):
            neediest = max(graph.walk(), key=_opset_for)
            if (needed := _opset_for(neediest)) > DEFAULT_OPSET:
                self._target = self._target._replace(opset=needed)
                log.notes.append(f"The opset is {needed}, which {neediest.name!r} needs.")
        return super().run(graph, log).replace(opset=self._target.opset)


_CONVERSIONS = ops.Quantize, ops.Dequantize


def _opset_for(node: Node) -> int:
    """The default, or a later one without which the node could not keep its form."""
    dtypes = {value.type.dtype for value in (*node.inputs[:1], *node.outputs) if value}
    if node.op is ops.Bitcast and dtypes & FLOATS:
        return 26
    if node.op in _CONVERSIONS and dtypes & {"int4", "uint4", "int16", "uint16"}:
        return 21
    return DEFAULT_OPSET
