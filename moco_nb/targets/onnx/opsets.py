"""Chooses the opset to write, and leaves out of a profile the kernels that the opset predates."""

from __future__ import annotations

from moco_nb.canonical import ops
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.ir import Graph, Node
from moco_nb.ir.dtypes import FLOATS
from moco_nb.rewrite import Log
from moco_nb.targets.onnx.quantization import opset_for_quantization
from moco_nb.targets.profile import Profile, kernel_table

OPSETS = range(13, 29)
DEFAULT_OPSET = 18

_CONVERSIONS = ops.Quantize, ops.Dequantize, onnx["DequantizeLinear"]
_FROM_OPSET_14 = kernel_table({"Add Sub Mul Div": "int8 uint8 int16 uint16", "CumSum": "float16"})
"""The dtypes that these operators did not take before."""


def needed_opset(graph: Graph, log: Log) -> int:
    """The default opset, or a later one without which some node could not keep its form."""
    if graph.ops.isdisjoint((*_CONVERSIONS, ops.Bitcast)):
        return DEFAULT_OPSET
    neediest = max(graph.walk(), key=_opset_for)
    if (needed := _opset_for(neediest)) > DEFAULT_OPSET:
        log.notes.append(f"The opset is {needed}, which {neediest.name!r} needs.")
    return needed


def _opset_for(node: Node) -> int:
    dtypes = {value.type.dtype for value in (*node.inputs[:1], *node.outputs) if value}
    reads_float_bits = node.op is ops.Bitcast and dtypes & FLOATS
    return 26 if reads_float_bits else max(DEFAULT_OPSET, opset_for_quantization(node))


def at_opset(profile: Profile, opset: int) -> Profile:
    """The profile with this opset, and with only the dtypes that its operators take."""
    kernels = dict(profile.kernels)
    for operator in _FROM_OPSET_14.keys() & kernels if opset < 14 else ():
        dtypes = kernels[operator].dtypes.difference(_FROM_OPSET_14[operator].split())
        kernels[operator] = kernels[operator]._replace(dtypes=dtypes)
    return profile._replace(opset=opset, kernels=kernels)
