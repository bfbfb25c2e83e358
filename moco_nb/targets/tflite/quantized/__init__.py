"""Turns float operators between DEQUANTIZE and QUANTIZE into integer kernels.

This runs on TFL ops, after legalization, so the reshapes, pads and transposes that it adds are
ops like any other. Whatever has no exact integer kernel stays in float, which is still right.
"""

from __future__ import annotations

from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.ir import Graph
from moco_nb.rewrite import GraphPass, Log, Pass
from moco_nb.targets.integer_kernels import IntegerKernels
from moco_nb.targets.tflite.quantized.padding import pad_as_reals

__all__ = ["integer_kernels", "pad_as_reals"]


def integer_kernels(kernels: IntegerKernels, hybrid: bool) -> Pass:
    """The pass that fuses the kernels of one runtime.

    Hybrid kernels round their inputs at run time, which changes the results. So they are used only
    with `hybrid`, or if the source had them.
    """

    def run(graph: Graph, log: Log) -> Graph:
        if graph.ops.isdisjoint([tfl["QUANTIZE"], tfl["DEQUANTIZE"]]):
            return graph
        from moco_nb.targets.tflite.quantized.fusion import fusion_rules  # float models need none

        return fusion_rules(kernels, hybrid or graph.provenance.is_hybrid).run(graph, log)

    return GraphPass("integer_kernels", "Turns quantised ops into integer kernels.", run)
