"""From Canonical to the ONNX dialect, in the forms that onnxruntime runs fastest."""

from __future__ import annotations

from importlib import import_module

from moco_nb.canonical import ops
from moco_nb.dialects.onnx.legalize.site import WRITERS, Site, Writer
from moco_nb.ir import Graph, Node
from moco_nb.ir.dtypes import FLOATS
from moco_nb.rewrite import Legalizer, Log, Match, Replacement, Rule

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
    """The graph that it gives has the opset in `metadata["opset"]`."""

    def __init__(self, opset: int | None, is_dynamic: bool) -> None:
        super().__init__("legalize", "Turns Canonical ops into ONNX's.", "onnx")
        self._asked, self._opset = opset, opset or DEFAULT_OPSET
        self._is_dynamic = is_dynamic
        for roots, writer in WRITERS:
            self.rule(*roots)(self._bind(writer))

    def _bind(self, writer: Writer) -> Rule:
        def rule(m: Match) -> Replacement:
            return writer(Site(m, self._opset, self._is_dynamic), *m.inputs, **m.attrs)

        rule.__name__ = writer.__name__
        return rule

    def run(self, graph: Graph, log: Log) -> Graph:
        if self._asked is None and not graph.ops.isdisjoint((*_CONVERSIONS, ops.Bitcast)):
            neediest = max(graph.walk(), key=_opset_for)
            self._opset = _opset_for(neediest)
            if self._opset > DEFAULT_OPSET:
                log.notes.append(f"The opset is {self._opset}, which {neediest.name!r} needs.")
        return super().run(graph, log).replace(metadata={**graph.metadata, "opset": self._opset})


_CONVERSIONS = ops.Quantize, ops.Dequantize


def _opset_for(node: Node) -> int:
    """The default, or a later one without which the node could not keep its form."""
    dtypes = {value.type.dtype for value in (*node.inputs[:1], *node.outputs) if value}
    if node.op is ops.Bitcast and dtypes & FLOATS:
        return 26
    if node.op in _CONVERSIONS and dtypes & {"int4", "uint4", "int16", "uint16"}:
        return 21
    return DEFAULT_OPSET
