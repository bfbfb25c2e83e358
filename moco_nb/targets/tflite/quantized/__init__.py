"""The passes that turn float operators between DEQUANTIZE and QUANTIZE into integer kernels.

The fusion runs after legalization, so the reshapes, pads and transposes that legalizing adds are
ops like any other. Whatever has no exact integer kernel stays in float, which is still right.
"""

from __future__ import annotations

from moco_nb.canonical import ops
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.ir import Graph
from moco_nb.rewrite import GraphPass, Log, Match, Pass, Replacement, RulePass
from moco_nb.targets.integer_kernels import IntegerKernels

pad_as_reals = RulePass("pad_as_reals", "Restates a quantised pad's fill as a real number.")


@pad_as_reals.rule(ops.Pad)
def real_fill(m: Match) -> Replacement:
    """Canonical pads integers with the integer zero, but TFLite pads them with the real zero.

    So this pads in float, between a QDQ pair that the fusion then removes again.
    """
    x, pads, fill = m.inputs
    quantization = x.type.quantization
    if m.attrs["mode"] != "constant" or quantization is None or quantization.axis is not None:
        return None
    scale, zero_point = quantization.scale, quantization.zero_point
    real = (m.b.cast(fill or 0, "float32") - zero_point) * scale
    return m.b.quantize(m.b.pad(m.b.dequantize(x), pads, real), x.dtype, quantization)


def integer_kernels(kernels: IntegerKernels, hybrid: bool) -> Pass:
    """The pass that fuses the kernels of one runtime.

    Hybrid kernels round their inputs at run time, which changes the results. So they are used only
    with `hybrid`, if the source had them, or for a layer that has the role "hybrid".
    """

    def run(graph: Graph, log: Log) -> Graph:
        if graph.ops.isdisjoint([tfl["QUANTIZE"], tfl["DEQUANTIZE"]]):
            return graph
        from moco_nb.targets.tflite.quantized.fusion import fusion_rules  # float models need none

        return fusion_rules(kernels, hybrid or graph.provenance.is_hybrid).run(graph, log)

    return GraphPass("integer_kernels", "Turns quantised ops into integer kernels.", run)
